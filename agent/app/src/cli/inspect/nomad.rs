//! Saved answers of Nomad's API, and what `nomad alloc status -json` and `nomad operator client-state` print.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;

use super::Content;
use crate::clients::nomad::Allocation;
use crate::text::parse_json;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ClientState {
    allocations: BTreeMap<String, Stored>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Stored {
    alloc: Allocation,
}

/// `None` if it is none of these.
pub fn recognise(json: &str) -> Option<Result<Content>> {
    let has = |key: &str| json.contains(&format!("\"{key}\""));
    let (text, is_list) = (json.trim(), json.trim_start().starts_with('['));
    let allocations = match has("ClientStatus") && has("TaskGroup") {
        _ if !text.starts_with(['[', '{']) => return None,
        true if is_list => parse_json(json),
        true if has("Alloc") => parse_json(json)
            .map(|state: ClientState| state.allocations.into_values().map(|stored| stored.alloc).collect()),
        true => parse_json(json).map(|one| vec![one]),
        false if has("NodeResources") => return Some(parse_json(json).map(Content::NomadNode)),
        false if is_list && text.trim_matches(['[', ']']).trim().is_empty() => parse_json(json),
        false => return None,
    };
    Some(allocations.map(|allocations| Content::NomadAllocations { allocations }))
}
