//! The one small object that each agent publishes for its node, and that `kubectl allocguard` reads.
//! A reader may be of another release, so names are plain text and every field can be missing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const API_VERSION: &str = "allocguard.internal/v1";
pub const KIND: &str = "GuardedNode";
pub const PATH: &str = "/apis/allocguard.internal/v1/guardednodes";
pub const POOL_LABEL: &str = "allocguard/pool";
/// An object that has not changed is written again within this time.
pub const HEARTBEAT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeState {
    pub version: String,
    /// The agent's, as `NAMESPACE/NAME`. It is empty for one that runs in no pod.
    pub pod: String,
    pub pool: String,
    pub has_stopped: bool,
    /// The one that is configured.
    pub mode: String,
    /// The kernel may refuse.
    pub is_armed: bool,
    pub disarmed_by: Option<String>,
    pub disarm_label: String,
    pub is_braked: bool,
    /// Why the node cannot be called clean, even with no finding.
    pub unchecked: Option<String>,
    /// How many things are not covered, and the first of them.
    pub gaps: usize,
    pub not_covered: Vec<String>,
    /// How many findings are open and not silenced, and the gravest of them.
    pub open: Counts,
    pub findings: Vec<BriefFinding>,
    /// The `seq` of the newest record that is no `event`.
    pub last_seq: u64,
    pub heartbeat: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub critical: usize,
    pub warning: usize,
    pub info: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BriefFinding {
    pub id: String,
    pub rule: String,
    pub severity: String,
    pub action: String,
    pub since: String,
    /// Of the workload at fault, and of the rightful owner.
    pub workloads: Vec<String>,
    /// The actor's.
    pub program: String,
    pub message: String,
}

impl Counts {
    pub fn total(self) -> usize {
        self.critical.saturating_add(self.warning).saturating_add(self.info)
    }
}
