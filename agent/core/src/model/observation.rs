//! What is so on the node, and what has just happened there.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Actor, CgroupId, CgroupPath, CpuSet, DeviceNumber, Resource, Time};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    /// allocguard has refused the call.
    Refused,
    /// The call has failed with this error number, for the kernel's own reasons.
    Failed(i32),
}

impl Outcome {
    pub fn errno(self) -> i32 {
        const EPERM: i32 = 1;
        match self {
            Self::Done => 0,
            Self::Refused => EPERM,
            Self::Failed(errno) => errno,
        }
    }
}

/// On whose account a cpuset was written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// Neither the orchestrator, nor the runtime or systemd.
    #[default]
    Stranger,
    /// The runtime or systemd, which anyone can ask.
    Runtime,
    /// The orchestrator or one of its plugins, or the runtime with no one else to have asked it.
    Orchestrator,
}

/// A cgroup above a workload that lacks some of what the workload's own file asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParentLimit {
    pub cgroup: CgroupPath,
    pub value: CpuSet,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CpusetFile {
    /// The value in the runtime's leaf if that has one, or else the workload's own. Empty means "as the parent".
    pub configured: CpuSet,
    /// Where the processes can run, with any partition inside the workload.
    pub effective: CpuSet,
    /// The value in the workload's own cgroup, if both that and the leaf have one.
    pub outer: Option<CpuSet>,
    /// It is looked for only where it may break a promise.
    pub limit: Option<Arc<ParentLimit>>,
    /// On cgroup v1, what the parent has. The kernel takes no value with more.
    pub ceiling: Option<CpuSet>,
}

impl CpusetFile {
    pub fn new(configured: CpuSet, effective: CpuSet) -> Self {
        Self { configured, effective, outer: None, limit: None, ceiling: None }
    }

    /// As much of a shared value as the file can take, unless that is nothing.
    pub fn fitted(&self, value: &CpuSet) -> CpuSet {
        let fitted = self.ceiling.as_ref().map(|ceiling| ceiling & value);
        fitted.filter(|fitted| !fitted.is_empty()).unwrap_or_else(|| value.clone())
    }

    /// Whether either file has this value.
    pub fn has(&self, value: &CpuSet) -> bool {
        self.configured == *value || self.outer.as_ref() == Some(value)
    }

    /// Whether both files have this value.
    pub fn holds(&self, value: &CpuSet) -> bool {
        self.configured == *value && self.outer.as_ref().is_none_or(|outer| outer == value)
    }
}

/// One file, or one property of a unit, that a repair has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileChange {
    /// The workload that was being repaired.
    pub workload: CgroupId,
    pub cgroup: CgroupPath,
    pub file: String,
    pub previous: String,
    pub value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CgroupState {
    /// When the reading began.
    pub at: Time,
    /// It holds a process other than the runtime that is building it.
    pub running: bool,
    pub cpus: CpusetFile,
    pub mems: CpusetFile,
    /// All that its threads may run on, where a mask from outside makes that less than the cpuset.
    pub inherited_affinity: Option<CpuSet>,
    /// The cgroup inside it where its runtime keeps the processes.
    pub leaf: Option<CgroupId>,
    /// It is no container, and holds more than an idle pause process. Only then are its cpusets read.
    pub is_at_work: bool,
}

impl CgroupState {
    pub fn file(&self, resource: Resource) -> &CpusetFile {
        match resource {
            Resource::Cpus => &self.cpus,
            Resource::Mems => &self.mems,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CpusetWrite {
    pub at: Time,
    /// A workload's leaf counts as the workload.
    pub cgroup: CgroupId,
    pub cgroup_path: String,
    /// The workload that `cgroup` is, or is nested in.
    pub workload: Option<CgroupId>,
    pub resource: Resource,
    /// The value as it was written.
    pub text: String,
    /// `None` if the text is invalid or was too long to keep.
    pub value: Option<CpuSet>,
    pub outcome: Outcome,
    pub actor: Actor,
    pub origin: Origin,
    /// The processes are in a leaf below the cgroup that was written to.
    pub is_outer: bool,
    /// What the file held before, if that is known.
    pub previous: Option<CpuSet>,
    /// The cgroup is no workload, but has some inside it or may turn out to be one.
    pub is_near_workloads: bool,
    /// It was made before the agent's start, under a ledger that is not known.
    pub is_past_judging: bool,
    /// If the same program wrote the same to this file last, the number by which the kernel knows such a write.
    #[serde(skip)]
    pub repeat: Option<u64>,
}

impl CpusetWrite {
    /// How long after the change its `at` may be. A writer can lose its CPU between the change and the hook.
    pub const LONGEST_DELAY: Duration = Duration::from_secs(1);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceOpen {
    pub at: Time,
    /// `None` for a host process.
    pub workload: Option<CgroupId>,
    pub device: DeviceNumber,
    pub outcome: Outcome,
    /// The workload's own device filter denies it too, so nothing could have been reached.
    #[serde(default)]
    pub is_filtered: bool,
    /// It was made before the agent's start, under a ledger that is not known.
    #[serde(default)]
    pub is_past_judging: bool,
    pub actor: Actor,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskMove {
    pub pid: u32,
    /// The workload that the task has joined.
    pub workload: CgroupId,
    /// The workload that it left, if any, and the very cgroup that it was in.
    pub from: Option<(CgroupId, CgroupId)>,
    pub actor: Actor,
}
