//! When each workload is next to be looked at. A new pool puts all shared containers on it, and each round
//! asks what is due, so that must not take a pass over all of them.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{CgroupId, Time};

#[derive(Default)]
pub struct Agenda {
    by_cgroup: BTreeMap<CgroupId, Time>,
    by_time: BTreeSet<(Time, CgroupId)>,
}

impl Agenda {
    /// Of two times for one cgroup, the earlier stands.
    pub fn add(&mut self, cgroup: CgroupId, at: Time) {
        let due = self.by_cgroup.entry(cgroup).or_insert(at);
        self.by_time.remove(&(*due, cgroup));
        *due = at.min(*due);
        self.by_time.insert((*due, cgroup));
    }

    pub fn has(&self, cgroup: CgroupId) -> bool {
        self.by_cgroup.contains_key(&cgroup)
    }

    pub fn next_due(&self) -> Option<Time> {
        self.by_time.first().map(|(at, _)| *at)
    }

    pub fn take_due(&mut self, now: Time) -> BTreeSet<CgroupId> {
        let mut due = BTreeSet::new();
        while let Some((_, cgroup)) = self.by_time.first().copied().filter(|(at, _)| *at <= now) {
            self.by_time.pop_first();
            self.by_cgroup.remove(&cgroup);
            due.insert(cgroup);
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cgroup_is_due_once_at_its_earliest_time() {
        let (mut agenda, at) = (Agenda::default(), Time::from_secs);
        for (cgroup, seconds) in [(1, 5), (1, 2), (1, 9), (2, 3), (3, 4)] {
            agenda.add(CgroupId(cgroup), at(seconds));
        }
        assert_eq!(agenda.next_due(), Some(at(2)));
        assert_eq!(agenda.take_due(at(1)), [].into());
        assert_eq!(agenda.take_due(at(3)), [1, 2].map(CgroupId).into());
        assert!(!agenda.has(CgroupId(1)) && agenda.has(CgroupId(3)));
        assert_eq!(agenda.take_due(at(10)), [CgroupId(3)].into());
        assert_eq!(agenda.next_due(), None);
    }
}
