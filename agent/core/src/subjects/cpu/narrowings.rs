//! Which workloads hold a value of allocguard's. These are kept apart so that an event needs no pass over the node.

use std::collections::BTreeSet;

use crate::model::CgroupId;

#[derive(Default)]
pub struct Narrowings {
    /// Until the next tick, also some that no longer hold one.
    all: BTreeSet<CgroupId>,
    fresh: BTreeSet<CgroupId>,
}

impl Narrowings {
    /// Call this whenever a workload is given such a value, even if it had one.
    pub fn add(&mut self, cgroup: CgroupId) {
        self.all.insert(cgroup);
        self.fresh.insert(cgroup);
    }

    pub fn remove(&mut self, cgroup: CgroupId) {
        self.all.remove(&cgroup);
        self.fresh.remove(&cgroup);
    }

    pub fn all(&self) -> &BTreeSet<CgroupId> {
        &self.all
    }

    /// Returns the workloads that were added since this was last called.
    pub fn take_fresh(&mut self) -> BTreeSet<CgroupId> {
        std::mem::take(&mut self.fresh)
    }
}
