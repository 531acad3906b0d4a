//! Plugins, as their sockets show them. A socket's id is its inode number, which is not reused for a long time.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Actor, CgroupId, Holder, Time, WorkloadName};

/// A process, and the workload or service that it is part of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Party {
    pub actor: Actor,
    /// A host process is named after its cgroup.
    pub name: Arc<WorkloadName>,
    /// The same for all processes of one pod, task or service.
    pub group: Arc<str>,
    pub is_workload: bool,
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.actor, self.name)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum SocketKind {
    /// The kubelet keeps a connection to it, and removes it at each start.
    DevicePlugin,
    /// The kubelet's own, with which device plugins register.
    Kubelet,
    /// The runtime's own, to which NRI plugins connect.
    Nri,
    /// Nomad's client connects to it, and removes its folder when a task ends.
    NomadPlugin,
    #[default]
    Other,
}

impl SocketKind {
    /// Whether the orchestrator removes such files while their listeners live.
    pub fn is_cleared_by_host(self) -> bool {
        matches!(self, Self::DevicePlugin | Self::Kubelet | Self::NomadPlugin)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listener {
    pub id: u64,
    /// The socket's path on the host.
    pub path: String,
    pub kind: SocketKind,
    pub holder: Party,
    /// Its path still leads to it.
    pub is_reachable: bool,
    /// The kubelet runs, and has no connection to this device plugin.
    pub lacks_kubelet: bool,
}

/// An open connection to an NRI socket.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Connection {
    pub id: u64,
    pub socket: String,
    /// Its index and name, as in `00-koordlet_nri`, if its registration was seen.
    pub plugin: Option<String>,
    pub holder: Party,
    /// A hash of the holder's command line, which may hold a secret.
    pub command: u32,
}

/// One look at all watched sockets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sockets {
    /// When it began.
    pub at: Time,
    pub listeners: Vec<Listener>,
    /// Files that nobody listens on.
    pub dead: Vec<(String, SocketKind)>,
    pub connections: Vec<Connection>,
    /// The processes of absent NRI plugins that have not ended.
    pub living: Vec<u32>,
}

/// What a process did to the path of a live listener.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SocketAct {
    Removed,
    RemovalRefused,
    BindFailed,
}

/// A host's path, and where a workload has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mount {
    pub source: PathBuf,
    pub destination: PathBuf,
}

/// One start of a plugin, compared with the mounts that it was promised.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountCheck {
    pub holder: Holder,
    pub name: Arc<WorkloadName>,
    /// Its cgroup, and its first process where starts share a cgroup.
    pub start: (CgroupId, u32),
    pub missing: Vec<Mount>,
    /// The start still runs, so it can be looked at again.
    pub is_of_live_process: bool,
    /// The path that it could not bind for lack of a folder, and the process that tried.
    pub failed_bind: Option<(String, Actor)>,
}
