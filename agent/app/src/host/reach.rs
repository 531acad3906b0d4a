//! Host tasks and interrupts that can run on exclusive CPUs. No orchestrator promises to keep them off.

use std::collections::BTreeSet;

use allocguard_core::model::CpuSet;
use serde::Serialize;

use super::{interrupts, processes, threads};

#[derive(Serialize)]
pub struct Reach {
    /// `task` or `irq`.
    pub kind: &'static str,
    pub id: i32,
    pub name: String,
    pub cpus: CpuSet,
    #[serde(skip)]
    pub is_kernels: bool,
}

/// Leaves out `workload_pids`, and kernel threads that are bound to one CPU by design.
pub fn onto(exclusive: &CpuSet, workload_pids: &BTreeSet<i32>) -> Vec<Reach> {
    let tasks = processes::all().filter(|pid| !workload_pids.contains(pid)).filter_map(|pid| {
        let stat = threads::stat(pid).filter(|stat| !threads::is_bound(stat.flags))?;
        let masks: Vec<_> = processes::threads(pid).filter_map(processes::affinity).collect();
        let (cpus, is_kernels) = (&CpuSet::union_of(&masks) & exclusive, threads::is_kernels(stat.flags));
        Some(Reach { kind: "task", id: pid, name: stat.comm, cpus, is_kernels })
    });
    let interrupts = interrupts::all().filter_map(|number| {
        let (name, cpus) = (interrupts::name(number)?, &interrupts::affinity(number)? & exclusive);
        Some(Reach { kind: "irq", id: number.cast_signed(), name, cpus, is_kernels: true })
    });
    tasks.chain(interrupts).filter(|one| !one.cpus.is_empty()).collect()
}
