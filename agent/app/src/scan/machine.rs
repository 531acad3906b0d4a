//! A few values that change when much else does, so that a patrol would not be enough.

use std::fs;

use allocguard_core::model::{CpuSet, Resource};

use crate::host::cgroups::Hierarchy;
use crate::host::cpusets;

#[derive(Default, PartialEq)]
pub struct Machine {
    pub online: Option<CpuSet>,
    /// A cpuset partition takes its CPUs out of the root's.
    of_root: Option<CpuSet>,
    /// The kernel's count rises whenever a device comes, goes or changes its driver.
    uevents: Option<String>,
}

impl Machine {
    pub fn read(hierarchy: &Hierarchy) -> Self {
        Self {
            online: cpusets::online_cpus(),
            of_root: cpusets::read_list(hierarchy.effective_file(&hierarchy.root, Resource::Cpus)),
            uevents: fs::read_to_string("/sys/kernel/uevent_seqnum").ok(),
        }
    }
}
