//! The kubelet's configuration, as far as it bears on allocation.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Actor, CpuSet, Quantity};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Key {
    CpuPolicy,
    CpuOptions,
    ReservedCpus,
    KubeCpu,
    SystemCpu,
    KubeMemory,
    SystemMemory,
    MemoryPolicy,
    ReservedMemory,
    TopologyPolicy,
    TopologyScope,
    TopologyOptions,
    CgroupDriver,
}

impl Key {
    /// Its spelling in what a finding's key is made from, which must never change.
    pub fn in_finding_key(self) -> &'static str {
        match self {
            Self::CpuPolicy => "CpuPolicy",
            Self::CpuOptions => "CpuOptions",
            Self::ReservedCpus => "ReservedCpus",
            Self::KubeCpu => "KubeCpu",
            Self::SystemCpu => "SystemCpu",
            Self::KubeMemory => "KubeMemory",
            Self::SystemMemory => "SystemMemory",
            Self::MemoryPolicy => "MemoryPolicy",
            Self::ReservedMemory => "ReservedMemory",
            Self::TopologyPolicy => "TopologyPolicy",
            Self::TopologyScope => "TopologyScope",
            Self::TopologyOptions => "TopologyOptions",
            Self::CgroupDriver => "CgroupDriver",
        }
    }
}

/// Each value has one spelling, and an unset one is empty. A key whose value is not known is left out.
pub type Values = BTreeMap<Key, String>;

/// Whether a list of options, in that spelling, turns this one on.
pub fn has_option(options: &str, name: &str) -> bool {
    options.split(',').any(|option| option.strip_suffix("=true") == Some(name))
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    /// The key or the flag, as it is written.
    #[serde(rename = "key")]
    pub spelling: String,
    pub value: String,
    /// `None` for a default.
    pub file: Option<String>,
    /// Why the kubelet would turn it down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flaw: Option<String>,
    #[serde(skip)]
    pub writer: Option<Actor>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Unreadable {
    pub file: String,
    pub cause: String,
    pub writer: Option<Actor>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedPolicy {
    pub file: String,
    pub policy: String,
}

/// The three views that the node itself has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// What the next kubelet will start with.
    pub on_disk: BTreeMap<Key, Setting>,
    pub unreadable: Option<Unreadable>,
    /// Its `reservedMemory` in all, and the free memory below which it evicts.
    pub memory_totals: Option<(Quantity, Quantity)>,
    /// No kubelet is known to have started from these files.
    pub is_untried: bool,
    /// The values of the last kubelet that came up.
    pub running: Values,
    pub cpu_checkpoint: Option<SavedPolicy>,
    pub memory_checkpoint: Option<SavedPolicy>,
    /// The policies whose checkpoints are deleted before the next kubelet starts.
    pub discarded: Vec<Key>,
    /// The policies whose checkpoints only a boot deletes, as on OpenShift.
    #[serde(default)]
    pub discarded_at_boot: Vec<Key>,
    /// OpenShift's workload partitioning keeps the reserved CPUs out of the checkpoint.
    #[serde(default)]
    pub is_partitioned: bool,
    /// The pool and all the CPUs that the checkpoint has, if that is sound.
    pub saved_cpus: Option<(CpuSet, CpuSet)>,
    /// CPUs that it may lack only because the kubelet is between the two saves of one change.
    #[serde(default)]
    pub cpus_in_transit: CpuSet,
    /// The CPUs that were online when it was read. A list of another moment could make a sound one look wrong.
    #[serde(default)]
    pub online: Option<CpuSet>,
}
