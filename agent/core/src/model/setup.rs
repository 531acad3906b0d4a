//! How a Kubernetes node is set up, and what its pods asked for. Nothing is refused or repaired by it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Config, GroupId, Holder, HostPath, Placed, PolicyShift, Published, ResourceName, Time, TopologyPolicy,
    WorkloadName, Zones,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub config: Config,
    /// A file is being saved, and `config` is from before that.
    pub is_settling: bool,
    /// The one in force.
    pub policy: TopologyPolicy,
    pub earlier_policy: Option<TopologyPolicy>,
    pub zones: Zones,
    /// When the policy or the zones may last have changed.
    pub steady_since: Time,
    pub placed: BTreeMap<Holder, Placed>,
    /// `None` while that cannot be read. With no object, nothing is published.
    pub published: Option<Published>,
    pub shift: Option<PolicyShift>,
    pub requests: BTreeMap<Holder, Request>,
    /// Each pod that the API has.
    #[serde(default)]
    pub pods: BTreeMap<GroupId, PodNature>,
    /// The API is being followed, so a pod that is not among those soon will be.
    #[serde(default)]
    pub follows_pods: bool,
    /// The oldest comes first.
    pub rejected: Vec<Rejection>,
    /// What cannot be checked and why, by a short name for it.
    pub unchecked: BTreeMap<String, String>,
}

/// What a pod's spec says of its business on the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodNature {
    pub agent: Option<NodeAgent>,
    /// A part of the host that it mounts, and that a look at the node's hardware needs.
    pub plumbing: Option<HostPath>,
}

/// Why a pod counts as being there for the node's sake.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeAgent {
    DaemonSet,
    StaticPod,
    /// Its own spec names the node, as that of a daemon which a plugin has started does.
    Pinned,
}

/// What a container's spec entitles it to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// Under the static policy.
    pub exclusive_cpus: usize,
    /// The resources that device plugins hand out.
    pub devices: BTreeSet<ResourceName>,
}

/// A pod that the kubelet has failed at admission.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejection {
    pub uid: String,
    pub pod: Arc<WorkloadName>,
    pub cause: RejectionCause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RejectionCause {
    Topology,
    /// The plugin of this resource had not reported healthy devices.
    PluginAway(String),
}
