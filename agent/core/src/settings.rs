//! What the operator has chosen.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{CpuSet, Modes};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub modes: Modes,
    /// Move shared workloads off new exclusive CPUs ahead of the orchestrator.
    pub narrow_early: bool,
    /// CPUs that workloads share on purpose, whatever the ledger says.
    pub shared_cpus: CpuSet,
    /// A ledger that disagrees with more workloads than this at once pulls the brake.
    pub action_limit: usize,
    /// In `enforce`, also refuse managed devices that are allocated to nobody.
    pub refuse_unallocated: bool,
    /// Whether a pod that is a node agent by its spec may open any GPU.
    pub observers: bool,
    pub longest_hold: Duration,
    /// How long the kernel refuses after an authority last confirmed its ledger.
    #[serde(skip)]
    pub lease: Duration,
    /// How long a plugin may be away before it counts as lost.
    pub plugin_grace: Duration,
    /// In `enforce`, keep only one connection of each NRI plugin.
    pub end_nri_duplicates: bool,
    /// In `enforce`, refuse to remove another's live socket.
    pub refuse_takeover: bool,
    /// How often the topology exporter publishes.
    pub topology_period: Duration,
    /// Also record the cpuset writes that change nothing or concern nobody.
    #[serde(default)]
    pub log_all_writes: bool,
    /// How long one intruder may keep an owner waiting, in any ten seconds.
    #[serde(default = "usual_intrusion_threshold")]
    pub intrusion_threshold: Duration,
    /// In `repair` and `enforce`, keep the host's work off exclusive CPUs.
    #[serde(default)]
    pub fence: bool,
    /// Makes finding ids unique to this run.
    pub id_prefix: String,
}

fn usual_intrusion_threshold() -> Duration {
    Duration::from_millis(500)
}

impl Default for Settings {
    fn default() -> Self {
        let (modes, shared_cpus) = Default::default();
        Self {
            modes,
            narrow_early: true,
            shared_cpus,
            action_limit: 8,
            refuse_unallocated: false,
            observers: true,
            longest_hold: Duration::from_secs(300),
            lease: Duration::from_secs(3600),
            plugin_grace: Duration::from_secs(10),
            end_nri_duplicates: true,
            refuse_takeover: false,
            topology_period: Duration::from_secs(60),
            log_all_writes: false,
            intrusion_threshold: usual_intrusion_threshold(),
            fence: false,
            id_prefix: "0".to_owned(),
        }
    }
}
