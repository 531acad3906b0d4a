//! What is so on the node, and what has just happened there.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CgroupId, CpuSet, DeviceNumber, Resource, Time};

/// The process that did something.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Actor {
    pub pid: u32,
    /// The kernel's short name for the task.
    pub name: Arc<str>,
    pub executable: Arc<str>,
    pub parent: Arc<str>,
    pub parent_pid: u32,
    pub cgroup: Arc<str>,
}

impl Actor {
    /// A sentence of which it is the subject. There is one for each event, so this does without the formatter.
    pub fn sentence(&self, rest: &[&str]) -> String {
        let program = if self.executable.is_empty() { &self.name } else { &self.executable };
        let mut text = String::with_capacity(160);
        for part in [program, " (pid ", itoa::Buffer::new().format(self.pid), ")"].iter().chain(rest) {
            text.push_str(part);
        }
        text
    }
}

impl std::fmt::Display for Actor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.sentence(&[]))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    /// By allocguard.
    Refused,
    /// With this error number, for the kernel's own reasons.
    Failed(i32),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CpusetFile {
    /// Empty means "as the parent".
    pub configured: CpuSet,
    pub effective: CpuSet,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CgroupState {
    /// When the reading began.
    pub at: Time,
    /// It holds a process other than the runtime that is building it.
    pub running: bool,
    pub cpus: CpusetFile,
    pub mems: CpusetFile,
    /// All that its threads may run on, where a mask from outside makes that less than the cpuset.
    pub inherited_affinity: Option<CpuSet>,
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
    pub cgroup: CgroupId,
    pub cgroup_path: String,
    /// The workload that `cgroup` is, or is nested in.
    pub workload: Option<CgroupId>,
    pub resource: Resource,
    /// As it was written.
    pub text: String,
    /// `None` if the text is invalid or was too long to keep.
    pub value: Option<CpuSet>,
    pub outcome: Outcome,
    pub actor: Actor,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceOpen {
    pub at: Time,
    /// `None` for a host process.
    pub workload: Option<CgroupId>,
    pub device: DeviceNumber,
    pub outcome: Outcome,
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
