//! Who ran on the exclusive CPUs: what the kernel's counters say, and what is made of that.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Actor, CgroupId, CpuSet, Time, WorkloadName};

/// One CPU's totals since the boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CpuTime {
    pub idle: Duration,
    /// Sampled at each tick, so it only shows that the counters move.
    pub working: Duration,
    /// Hard and soft.
    pub interrupts: Duration,
    pub hard_interrupts: Duration,
}

/// A reading of the counters, which ends one window of time and begins the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CpuTimes {
    pub at: Time,
    /// By the CPU's number.
    pub cpus: Vec<Option<CpuTime>>,
    /// The kernel times interrupts, and leaves them out of each task's time.
    pub are_interrupts_timed: bool,
    /// How often each busy interrupt came to a CPU in the window.
    pub interrupts: Vec<(u32, Interrupt, u64)>,
    /// Given if context switches were traced throughout the window.
    pub stays: Option<Vec<Stays>>,
    /// The CPUs that the host has been told to keep off.
    pub set_apart: CpuSet,
    /// Someone is looking on, so even small amounts are to be named.
    pub is_watched: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interrupt {
    pub number: u32,
    /// The names of its handlers.
    pub name: String,
    /// The kernel itself places some, such as those of an NVMe disk's queues.
    pub is_movable: bool,
    /// The PCI functions that raise it.
    pub functions: Vec<String>,
}

impl Interrupt {
    /// Whether it goes to a process that drives the device itself.
    pub fn is_vfio(&self) -> bool {
        self.name.starts_with("vfio-")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Runner {
    pub actor: Actor,
    pub workload: Option<CgroupId>,
    pub is_kernel: bool,
    /// What it handles, if it is an interrupt's thread.
    pub interrupt: Option<Interrupt>,
}

/// The traced visits of one program to one CPU, in one window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stays {
    pub runner: Runner,
    pub cpu: u32,
    pub ran: Duration,
    pub count: u64,
    pub longest: Duration,
}

/// What one thread did in a window, by its own counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ThreadRun {
    pub runner: Runner,
    /// Where it was at the end.
    pub cpu: u32,
    pub ran: Duration,
    pub waited: Duration,
    /// What the children ran that its process has reaped.
    pub children_ran: Duration,
    pub affinity: CpuSet,
    /// It has been on no other CPU.
    pub has_stayed: bool,
    /// It was running or waiting on this CPU both at the beginning and at the end.
    pub was_runnable: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IntruderKind {
    Workload,
    Host,
    Interrupt,
    Kernel,
    #[default]
    Unattributed,
}

/// What tells intruders apart. Most processes are short-lived, so the pid is no part of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Intruder {
    pub kind: IntruderKind,
    /// A program's short name, or an interrupt's handlers.
    pub name: String,
    /// The workload's name, or else the systemd unit or the cgroup.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub of: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interrupt: Option<u32>,
}

impl std::fmt::Display for Intruder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.interrupt, &self.of) {
            (Some(number), _) => write!(f, "interrupt {number} ({})", self.name),
            (None, Some(whole)) => write!(f, "{} in {whole}", self.name),
            (None, None) if self.kind == IntruderKind::Unattributed => f.write_str("unattributed"),
            (None, None) => f.write_str(&self.name),
        }
    }
}

/// The time that one intruder has taken on some CPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Intrusion {
    #[serde(flatten)]
    pub intruder: Intruder,
    pub cpus: CpuSet,
    /// Of its latest process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// Of one CPU, in the last ten seconds or less.
    pub percent: f64,
    pub total_us: u64,
    /// How often it came, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest_us: Option<u64>,
    /// The times are worked out from the count.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
}

impl Intrusion {
    /// One entry for each intruder, the worst first.
    pub fn ranked<'a>(all: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        let mut sums = std::collections::BTreeMap::<&Intruder, Self>::new();
        for one in all {
            sums.entry(&one.intruder).and_modify(|sum| sum.add(one)).or_insert_with(|| one.clone());
        }
        let mut sums: Vec<_> = sums.into_values().collect();
        sums.sort_by(|one, other| {
            other.percent.total_cmp(&one.percent).then(other.total_us.cmp(&one.total_us))
        });
        sums
    }

    fn add(&mut self, other: &Self) {
        self.cpus = &self.cpus | &other.cpus;
        self.percent += other.percent;
        self.total_us += other.total_us;
        self.count = self.count.into_iter().chain(other.count).reduce(|one, other| one + other);
        self.longest_us = self.longest_us.max(other.longest_us);
        self.is_estimate |= other.is_estimate;
    }
}

/// Whether an owner of exclusive CPUs has been alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Solitude {
    /// There are several if they have these CPUs together.
    pub owners: Vec<Arc<WorkloadName>>,
    pub cpus: CpuSet,
    /// For how long its CPUs have been measured, up to the time for which intruders are remembered. While this is 0, nothing is known.
    pub measured_ms: u64,
    /// The owner also runs elsewhere or has no counter of its own, so only what can be named is counted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
    /// One for each intruder and CPU.
    pub intrusions: Vec<Intrusion>,
}

/// A change of where the kernel does some of its work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Steering {
    /// Such as "interrupt 24 (eth0-rx-1)".
    pub what: String,
    pub file: String,
    /// `None` if the mask was too long to keep.
    pub cpus: Option<CpuSet>,
    pub actor: Actor,
}
