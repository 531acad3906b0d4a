//! Naming a thread that was seen on an exclusive CPU.

use std::time::Duration;

use allocguard_core::engine::Engine;
use allocguard_core::model::{Actor, CgroupId, Runner};

use super::interrupts::Interrupts;
use crate::host::{processes, threads};
use crate::workloads::Inventory;

/// One that ran for less cannot be the worst in a finding, so its executable and its parents are not looked up.
const WORTH_DESCRIBING: Duration = Duration::from_millis(10);

pub struct Sighting {
    pub cpu: u32,
    pub cgroup: CgroupId,
    pub name: String,
    pub flags: u32,
    pub ran: Duration,
}

pub struct Runners<'a> {
    pub inventory: &'a Inventory,
    pub engine: &'a Engine,
    pub interrupts: &'a mut Interrupts,
}

impl Runners<'_> {
    /// `pid` finds its process, which is not asked of an owner's own thread.
    pub fn describe(&mut self, seen: Sighting, pid: impl FnOnce() -> Option<u32>) -> Runner {
        let (workload, is_kernel) =
            (self.inventory.tree.workload(seen.cgroup), threads::is_kernels(seen.flags));
        if workload.and_then(|id| self.engine.exclusive_cpus_of(id)).is_some_and(|own| own.contains(seen.cpu))
        {
            return Runner { workload, ..Runner::default() };
        }
        let (pid, cgroup) = (pid().unwrap_or(0), self.inventory.tree.path(seen.cgroup));
        // A worker's name in `/proc` ends in what it did last.
        let name = match seen.name.split_once(['-', '+']) {
            Some((worker, _)) if is_kernel && worker.starts_with("kworker/") => worker,
            _ => &seen.name,
        };
        let number = name
            .strip_prefix("irq/")
            .filter(|_| is_kernel)
            .and_then(|rest| rest.split('-').next()?.parse().ok());
        let described = (seen.ran >= WORTH_DESCRIBING && !is_kernel)
            .then(|| processes::describe(pid.cast_signed(), &cgroup));
        let actor = Actor { pid, name: name.into(), cgroup, ..described.flatten().unwrap_or_default() };
        Runner {
            actor,
            workload,
            is_kernel,
            interrupt: number.and_then(|number| self.interrupts.describe(number)),
        }
    }
}
