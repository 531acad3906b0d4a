//! What each cgroup's cpuset files hold, so that a write that changes nothing can be told from one that does.

use std::collections::BTreeMap;

use allocguard_core::model::{CgroupId, CpuSet, Resource, Time};

use super::Inventory;
use crate::host::{clock, cpusets};

#[derive(Default)]
pub struct Values {
    /// A file that is not here is empty, as most are. `None` stands for a value that is not known.
    files: BTreeMap<(CgroupId, Resource), Option<CpuSet>>,
    /// When the reading of all files began and ended. What a write before its end replaced is not known.
    read_at: Option<(Time, Time)>,
}

impl Values {
    pub fn are_read(&self) -> bool {
        self.read_at.is_some()
    }

    /// Call this after lost events.
    pub fn forget_all(&mut self) {
        *self = Self::default();
    }

    pub fn read_all(&mut self, inventory: &Inventory) {
        let began = clock::now();
        for (id, cgroup) in &inventory.tree.live {
            let directory = inventory.hierarchy.directory(&cgroup.path);
            for resource in Resource::BOTH {
                let value = cpusets::read_list(inventory.hierarchy.configured_file(&directory, resource));
                self.files.extend(
                    value.filter(|value| !value.is_empty()).map(|value| ((*id, resource), Some(value))),
                );
            }
        }
        self.read_at = Some((began, clock::now()));
    }

    pub fn get(&self, file: (CgroupId, Resource), at: Time) -> Option<CpuSet> {
        self.read_at.filter(|(_, ended)| *ended <= at)?;
        self.files.get(&file).map_or_else(|| Some(CpuSet::default()), Clone::clone)
    }

    pub fn set(&mut self, file: (CgroupId, Resource), value: Option<&CpuSet>, at: Time) {
        match value {
            // The reading has seen later writes, whose events may be lost.
            _ if self.read_at.is_none_or(|(began, _)| at < began) => {}
            Some(value) if value.is_empty() => drop(self.files.remove(&file)),
            value => drop(self.files.insert(file, value.cloned())),
        }
    }

    pub fn forget(&mut self, cgroup: CgroupId) {
        Resource::BOTH.into_iter().for_each(|resource| drop(self.files.remove(&(cgroup, resource))));
    }
}
