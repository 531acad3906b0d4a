//! Saved answers of Nomad's API, and what `nomad alloc status -json` and `nomad operator client-state` print.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::ser::Error;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use super::Content;
use crate::clients::nomad::{Allocation, Task};
use crate::text::parse_json;

pub struct Saved {
    pub allocation: Allocation,
    /// Nomad leaves cores and devices out of a list, unless it is asked for them.
    pub has_resources: bool,
}

/// What an allocation has even in a list.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Outline {
    allocated_resources: Option<IgnoredAny>,
    task_states: Option<BTreeMap<String, Option<TaskState>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaskState {
    state: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ClientState<T> {
    allocations: BTreeMap<String, Stored<T>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Stored<T> {
    alloc: T,
}

impl Saved {
    fn new((mut allocation, outline): (Allocation, Outline)) -> Self {
        if allocation.tasks.is_empty() {
            let task = |(name, known): (String, Option<TaskState>)| {
                let state = known.and_then(|known| known.state).unwrap_or_else(|| "pending".to_owned());
                Task { name, state, ..Task::default() }
            };
            allocation.tasks = outline.task_states.into_iter().flatten().map(task).collect();
        }
        Self { allocation, has_resources: outline.allocated_resources.is_some() }
    }
}

/// Cores and devices that are not known are null, since empty ones would say that the task has none.
impl Serialize for Saved {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.has_resources {
            return self.allocation.serialize(serializer);
        }
        let mut fields = serde_json::to_value(&self.allocation).map_err(S::Error::custom)?;
        for task in fields["tasks"].as_array_mut().into_iter().flatten() {
            (task["cores"], task["devices"]) = (Value::Null, Value::Null);
        }
        fields.serialize(serializer)
    }
}

fn has_key(json: &str, key: &str) -> bool {
    json.contains(&format!("\"{key}\""))
}

fn each_allocation<T: DeserializeOwned>(json: &str) -> Result<Vec<T>> {
    if json.trim_start().starts_with('[') {
        parse_json(json)
    } else if has_key(json, "Alloc") {
        let state: ClientState<T> = parse_json(json)?;
        Ok(state.allocations.into_values().map(|stored| stored.alloc).collect())
    } else {
        parse_json(json).map(|one| vec![one])
    }
}

fn has_allocations(json: &str) -> bool {
    (has_key(json, "ClientStatus") && has_key(json, "TaskGroup")) || json.trim() == "[]"
}

pub fn is_answer(json: &str) -> bool {
    has_allocations(json) || has_key(json, "NodeResources")
}

pub fn parse(json: &str) -> Result<Content> {
    if !has_allocations(json) {
        return parse_json(json).map(Content::NomadNode);
    }
    let both = each_allocation(json)?.into_iter().zip(each_allocation(json)?);
    Ok(Content::NomadAllocations { allocations: both.map(Saved::new).collect() })
}
