//! Measuring how long a new exclusive workload shares its CPUs with workloads that lag behind the ledger.

use std::collections::BTreeMap;

use super::{Effect, Engine};
use crate::model::{CgroupId, Event, EventKind, Time};

#[derive(Default)]
pub struct Windows {
    /// For each lagging workload, the owners that it reaches.
    reached: BTreeMap<CgroupId, Vec<CgroupId>>,
    /// For each owner, since when it has been reached and by how many.
    open: BTreeMap<CgroupId, (Time, usize)>,
}

impl Engine {
    pub(super) fn set_window(&mut self, lagging: CgroupId, owners: Vec<CgroupId>, now: Time) {
        let before = self.windows.reached.remove(&lagging).unwrap_or_default();
        for owner in &owners {
            self.windows.open.entry(*owner).or_insert((now, 0)).1 += 1;
        }
        if !owners.is_empty() {
            self.windows.reached.insert(lagging, owners);
        }
        for owner in before {
            let Some((since, count)) = self.windows.open.remove(&owner) else { continue };
            if count > 1 {
                self.windows.open.insert(owner, (since, count - 1));
            } else if let Some(tracked) = self.node.workloads.get(&owner) {
                let (name, length) = (tracked.name(), now.saturating_sub(since));
                let message = format!(
                    "{name} shared its CPUs for {:.1} s, until the other workloads had moved.",
                    length.as_secs_f64()
                );
                let duration_ms = length.as_millis().try_into().ok();
                self.effects.push(Effect::from(Event {
                    duration_ms,
                    ..Event::new(EventKind::SharedWindow, message, Some(name))
                }));
            }
        }
    }
}
