//! How a node is tuned for isolation, and what is advised.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{CgroupId, CpuSet, Interrupt, Severity};

#[derive(Clone, Debug, Default)]
pub struct Tuning {
    pub isolcpus: CpuSet,
    pub nohz_full: CpuSet,
    pub rcu_offloaded: CpuSet,
    /// The CPUs of each core.
    pub cores: Vec<CpuSet>,
    /// Each host process's name, and where it can run.
    pub host_processes: Vec<(String, CpuSet)>,
    /// Each with where it may be delivered.
    pub interrupts: Vec<(Interrupt, CpuSet)>,
    /// If irqbalance runs, the CPUs that it keeps off.
    pub irqbalance_ban: Option<CpuSet>,
    pub workqueues: CpuSet,
    /// By interface, where its packets are steered to.
    pub packet_steering: BTreeMap<String, CpuSet>,
    pub owners: BTreeMap<CgroupId, OwnerTuning>,
}

#[derive(Clone, Debug, Default)]
pub struct OwnerTuning {
    /// In how many periods a CFS quota, its own or one above it, has stopped it.
    pub throttled_periods: u64,
    /// Where each of its threads last ran.
    pub thread_cpus: Vec<u32>,
}

/// One line of the review.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Remark {
    pub topic: &'static str,
    pub severity: Severity,
    pub cpus: CpuSet,
    pub message: String,
    pub remedy: String,
}
