//! Plugins, as their sockets show them. A socket's id is its inode number, which is not reused for a long time.

use std::fmt;
use std::sync::Arc;

use super::{Actor, Time, WorkloadName};

/// A process, and the workload or service that it is part of.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Party {
    pub actor: Actor,
    /// For a host process, its cgroup.
    pub name: Arc<WorkloadName>,
    /// The same for all processes of one pod or service.
    pub group: Arc<str>,
    pub is_workload: bool,
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.actor, self.name)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SocketKind {
    /// The kubelet keeps a connection to it, and removes it at each start.
    DevicePlugin,
    /// The kubelet's own, with which device plugins register.
    Kubelet,
    /// The runtime's own, to which NRI plugins connect.
    Nri,
    #[default]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listener {
    pub id: u64,
    /// On the host.
    pub path: String,
    pub kind: SocketKind,
    pub holder: Party,
    /// Its path still leads to it.
    pub is_reachable: bool,
    /// The kubelet runs, and has no connection to this device plugin.
    pub lacks_kubelet: bool,
}

/// An open connection to an NRI socket.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Connection {
    pub id: u64,
    pub socket: String,
    /// Its index and name, as in `00-koordlet_nri`, if its registration was seen.
    pub plugin: Option<String>,
    pub holder: Party,
    /// The holder's command line.
    pub command: String,
}

/// One look at all watched sockets.
#[derive(Clone, Debug, Default, PartialEq)]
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
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SocketAct {
    Removed,
    RemovalRefused,
    BindFailed,
}
