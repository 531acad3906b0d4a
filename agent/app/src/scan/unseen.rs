//! Cpusets that have changed with no event. Each is counted as a lost event.

use allocguard_core::model::{CgroupId, CgroupState, CpusetWrite, Resource, Time};

use crate::workloads::{Inventory, Record};

#[derive(Default)]
pub struct Unseen {
    /// Each change, with when the old value was last read, and when the new one first.
    changes: Vec<(CgroupId, Resource, Time, Time)>,
    /// When something last happened that changes cpusets with no event, or that was counted already.
    pub explained_at: Time,
}

impl Unseen {
    /// `state` is about to replace the record's.
    pub fn compare(&mut self, id: CgroupId, record: &Record, state: &CgroupState) {
        let before = &record.state;
        for resource in Resource::BOTH.into_iter().filter(|_| before.running && before.leaf == state.leaf) {
            let (old, new) = (before.file(resource), state.file(resource));
            // A cgroup that loses the controller reads as empty, with no write to it.
            let has_changed =
                (&old.configured, &old.outer) != (&new.configured, &new.outer) && !new.configured.is_empty();
            if has_changed && record.role().is_placed() && record.written_at[resource as usize] < before.at {
                self.changes.push((id, resource, before.at, state.at));
            }
        }
    }

    /// Returns how many changes no event has explained. Call this once all events before `now` have been taken in.
    pub fn take_unexplained(&mut self, inventory: &Inventory, now: Time) -> u64 {
        let due = self.changes.extract_if(.., |(.., seen)| *seen + CpusetWrite::LONGEST_DELAY <= now);
        let unexplained = due.filter(|(cgroup, resource, since, _)| {
            let has_no_event = inventory
                .workloads
                .get(cgroup)
                .is_some_and(|record| record.written_at[*resource as usize] < *since);
            has_no_event && self.explained_at < *since
        });
        unexplained.count() as u64
    }
}
