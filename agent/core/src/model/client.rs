//! An orchestrator's client on the node, such as Nomad's, which applies what its servers have recorded.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Holder, WorkloadName};

/// Its API lists every workload, so one that the API lacks is promised nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Client {
    /// How its process name begins. Empty if that is not known, and any writer may then be the client.
    pub program: String,
    /// Those of the live groups.
    pub tasks: BTreeMap<Holder, Task>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub name: Arc<WorkloadName>,
    /// By the record, which trails the node.
    pub is_running: bool,
    /// Its processes were found in a cgroup that is judged.
    pub is_located: bool,
    /// The host's path on which it is to listen, unless it is on its way out.
    pub socket: Option<String>,
}
