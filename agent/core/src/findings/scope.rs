//! Where on the node a fault is.

use crate::model::{CgroupId, Resource};

/// The part of the node that one judgement covers completely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Ledger,
    Brake,
    DeviceNodes,
    Holds,
    /// The devices that host processes keep from their owners.
    Lockouts,
    Sockets,
    /// Socket paths that the ledger gives out twice.
    PromisedSockets,
    Mounts,
    NriDuplicates,
    NriPlugins,
    /// Where two authorities disagree.
    Disputes,
    Config,
    Alignment,
    PublishedTopology,
    /// What follows from a change of policy, or from the state of the node, for pods that never ran.
    Admissions,
    Cpuset(CgroupId, Resource),
    /// A workload's CPUs, apart from the value of its file.
    CpuHealth(CgroupId),
    Tasks(CgroupId),
    Descriptors(CgroupId),
    /// A workload's own devices, as it sees them.
    Reach(CgroupId),
    Start(CgroupId),
    /// Who runs on an owner's CPUs.
    Intruders(CgroupId),
}

impl Scope {
    pub fn cgroup(self) -> Option<CgroupId> {
        use Scope::*;
        match self {
            Cpuset(id, _)
            | CpuHealth(id)
            | Tasks(id)
            | Descriptors(id)
            | Reach(id)
            | Start(id)
            | Intruders(id) => Some(id),
            _ => None,
        }
    }

    pub fn all_of(cgroup: CgroupId) -> [Self; 8] {
        let [cpus, mems] = Resource::BOTH.map(|resource| Self::Cpuset(cgroup, resource));
        [
            cpus,
            mems,
            Self::CpuHealth(cgroup),
            Self::Tasks(cgroup),
            Self::Descriptors(cgroup),
            Self::Reach(cgroup),
            Self::Start(cgroup),
            Self::Intruders(cgroup),
        ]
    }
}
