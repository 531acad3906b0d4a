//! The tasks of an orchestrator whose own daemon on the node, such as Nomad's client, applies what its servers record.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Holder, WorkloadName};

/// The API behind such a daemon lists every workload, so one that the API lacks is promised nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskRunner {
    /// How the daemon's process name begins. While that is not known it is empty, and any writer may be the daemon.
    pub program: String,
    /// The same for the programs that write for it, or ask for a write, unless another program has asked them.
    #[serde(default)]
    pub helpers: Vec<String>,
    /// The tasks of the live groups.
    pub tasks: BTreeMap<Holder, Task>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub name: Arc<WorkloadName>,
    /// The servers' record says so. That record trails the node.
    pub is_running: bool,
    /// Its processes were found in a cgroup that is judged.
    pub is_located: bool,
    /// Why else it cannot be judged, as a clause that follows its name.
    #[serde(default)]
    pub obstacle: Option<String>,
    /// The host's path on which it is to listen, unless it is on its way out.
    pub socket: Option<String>,
}
