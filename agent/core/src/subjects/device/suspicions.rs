//! Faults that count only when a second look shows them too: hotplug and runtimes pass through bad states.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::{Fault, Rule, Time};

pub const SECOND_LOOK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Suspicions {
    /// When each was first seen, and whether it has lasted.
    faults: BTreeMap<(Rule, String), (Time, bool)>,
}

impl Suspicions {
    /// Takes all that a look at `at` showed, and returns what has lasted.
    pub fn lasting(&mut self, mut faults: Vec<Fault>, at: Time) -> Vec<Fault> {
        let before = std::mem::take(&mut self.faults);
        faults.retain(|fault| {
            let key = (fault.rule, fault.about.clone());
            let since = before.get(&key).map_or(at, |(since, _)| *since);
            let has_lasted = since + SECOND_LOOK <= at;
            self.faults.insert(key, (since, has_lasted));
            has_lasted
        });
        faults
    }

    pub fn is_waiting(&self) -> bool {
        self.faults.values().any(|(_, has_lasted)| !has_lasted)
    }
}
