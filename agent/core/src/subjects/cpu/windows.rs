//! Measuring how long a new exclusive workload shares its CPUs with workloads that lag behind the ledger.

use std::collections::BTreeMap;

use crate::decisions::Decisions;
use crate::known::Known;
use crate::model::{CgroupId, Event, EventKind, Time};

#[derive(Default)]
pub struct Windows {
    /// For each lagging workload, the owners that it reaches.
    reached: BTreeMap<CgroupId, Vec<CgroupId>>,
    /// For each owner, since when it has been reached and by how many.
    open: BTreeMap<CgroupId, (Time, usize)>,
}

impl Windows {
    /// Notes the `owners` that a lagging workload now reaches, and records each window that this closes.
    pub fn set(&mut self, known: &Known, out: &mut Decisions, lagging: CgroupId, owners: Vec<CgroupId>) {
        let now = known.now;
        let before = self.reached.remove(&lagging).unwrap_or_default();
        for owner in &owners {
            self.open.entry(*owner).or_insert((now, 0)).1 += 1;
        }
        if !owners.is_empty() {
            self.reached.insert(lagging, owners);
        }
        for owner in before {
            let Some((since, count)) = self.open.remove(&owner) else { continue };
            if count > 1 {
                self.open.insert(owner, (since, count - 1));
            } else if let Some(tracked) = known.workloads.get(owner) {
                let (name, length) = (tracked.name(), now.saturating_sub(since));
                let message = format!(
                    "{name} shared its CPUs for {:.1} s, until the other workloads had moved.",
                    length.as_secs_f64()
                );
                let duration_ms = length.as_millis().try_into().ok();
                out.record(Event { duration_ms, ..Event::new(EventKind::SharedWindow, message, Some(name)) });
            }
        }
    }
}
