//! What was refused, repaired or held, and what would have been.

use std::collections::BTreeMap;

use allocguard_core::model::{Mode, Modes, WorkloadName};
use serde::{Deserialize, Serialize};

use crate::audit::Stored;
use crate::text::{date, parse_name};

#[derive(Serialize)]
pub struct Row {
    pub workload: String,
    pub rule: String,
    pub action: String,
    pub count: u64,
    pub last: String,
}

#[derive(Default)]
struct Tally {
    workload: WorkloadName,
    /// By id, the highest count of each finding that is still open.
    open: BTreeMap<String, u64>,
    resolved: u64,
    last: String,
}

/// By workload, rule and action.
#[derive(Default)]
pub struct Actions(BTreeMap<[String; 3], Tally>);

impl Actions {
    /// Takes in one record of a finding. Any of its records can have an action that the last one lacks.
    pub fn take(&mut self, finding: &Stored) {
        let counted = finding.0.get("actions").and_then(|all| BTreeMap::<String, u64>::deserialize(all).ok());
        let counted =
            counted.unwrap_or_else(|| [(finding.text("action").to_owned(), finding.number("count"))].into());
        for (action, count) in counted.into_iter().filter(|(action, _)| action != "none") {
            let [workload, rule, id] =
                ["workload.name", "rule", "id"].map(|path| finding.text(path).to_owned());
            let tally = self.0.entry([workload, rule, action]).or_insert_with(|| Tally {
                workload: finding
                    .0
                    .get("workload")
                    .and_then(|name| WorkloadName::deserialize(name).ok())
                    .unwrap_or_default(),
                ..Tally::default()
            });
            let count = tally.open.remove(&id).unwrap_or(0).max(count);
            match finding.text("state") {
                "open" => drop(tally.open.insert(id, count)),
                _ => tally.resolved += count,
            }
            if !finding.text("time").is_empty() {
                tally.last = date(finding.time());
            }
        }
    }

    /// The rules and workloads on which `enforce` would have acted, with the overrides of these `modes` in place.
    pub fn that_enforce_would_take(&self, modes: Modes) -> impl Iterator<Item = (&str, &WorkloadName)> {
        let modes = Modes { default: Mode::Enforce, ..modes };
        let taken = self.0.iter().filter(move |([_, rule, action], tally)| {
            let mode = parse_name(rule).map_or(Mode::Enforce, |rule| modes.of(rule, Some(&tally.workload)));
            action.starts_with("would-") && mode != Mode::Audit
        });
        taken.map(|([_, rule, _], tally)| (&**rule, &tally.workload))
    }

    pub fn rows(self) -> Vec<Row> {
        let row = |([workload, rule, action], tally): ([String; 3], Tally)| Row {
            workload,
            rule,
            action,
            count: tally.resolved + tally.open.values().sum::<u64>(),
            last: tally.last,
        };
        self.0.into_iter().map(row).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_action_of_a_finding_counts_once_also_without_the_field_for_it() {
        let mut actions = Actions::default();
        for record in [
            json!({"id": "a", "state": "open", "action": "would-refuse", "count": 1}),
            json!({"id": "a", "state": "resolved", "action": "none", "count": 6}),
            json!({"id": "b", "state": "open", "action": "would-refuse", "actions": {"would-refuse": 1}}),
            json!({"id": "b", "state": "resolved", "action": "none", "actions": {"would-refuse": 5, "repaired": 2}}),
        ] {
            actions.take(&Stored(record));
        }
        let rows: Vec<_> = actions.rows().into_iter().map(|row| (row.action, row.count)).collect();
        assert_eq!(rows, [("repaired".into(), 2), ("would-refuse".into(), 6)]);
    }
}
