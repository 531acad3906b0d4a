//! Host tasks and interrupts that can run on exclusive CPUs. No orchestrator promises to keep them off.

use std::collections::BTreeSet;
use std::fs;

use allocguard_core::model::CpuSet;
use serde::Serialize;

use super::{cpusets, processes};

#[derive(Serialize)]
pub struct Intruder {
    /// `task` or `irq`.
    pub kind: &'static str,
    pub id: i32,
    pub name: String,
    pub cpus: CpuSet,
}

/// Leaves out `workload_pids`, and kernel threads that are bound to one CPU by design.
pub fn intruders(exclusive: &CpuSet, workload_pids: &BTreeSet<i32>) -> Vec<Intruder> {
    const PF_NO_SETAFFINITY: u32 = 0x0400_0000;
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    let tasks = all.filter(|process| !workload_pids.contains(&process.pid)).filter_map(|process| {
        let stat = process.stat().ok().filter(|stat| stat.flags & PF_NO_SETAFFINITY == 0)?;
        let masks: Vec<_> = processes::threads(process.pid).filter_map(processes::affinity).collect();
        Some(Intruder {
            kind: "task",
            id: process.pid,
            name: stat.comm,
            cpus: &CpuSet::union_of(&masks) & exclusive,
        })
    });
    let interrupts = fs::read_dir("/proc/irq").into_iter().flatten().flatten().filter_map(|entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let handlers = fs::read_dir(entry.path()).ok()?.flatten().filter(|handler| handler.path().is_dir());
        let name = handlers
            .map(|handler| handler.file_name().to_string_lossy().into_owned())
            .reduce(|a, b| a + "," + &b)?;
        Some(Intruder {
            kind: "irq",
            id,
            name,
            cpus: &cpusets::read_list(entry.path().join("smp_affinity_list"))? & exclusive,
        })
    });
    tasks.chain(interrupts).filter(|intruder| !intruder.cpus.is_empty()).collect()
}
