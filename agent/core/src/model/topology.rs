//! NUMA nodes: the policy that aligns workloads to them, and what the scheduler is told about them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{CpuSet, Quantity, Time};

/// The topology manager's settings, as the kubelet spells them. `None` is not known, or not published.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopologyPolicy {
    pub policy: Option<String>,
    pub scope: Option<String>,
}

impl TopologyPolicy {
    pub fn new(policy: &str, scope: &str) -> Self {
        let known = |value: &str| (!value.is_empty()).then(|| value.to_owned());
        Self { policy: known(policy), scope: known(scope) }
    }

    /// The kubelet's key, this value and the other's, wherever both are known and differ.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = [&'a str; 3]> {
        [
            ("topologyManagerPolicy", &self.policy, &other.policy),
            ("topologyManagerScope", &self.scope, &other.scope),
        ]
        .into_iter()
        .filter_map(|(key, own, theirs)| Some([key, own.as_deref()?, theirs.as_deref()?]))
        .filter(|[_, own, theirs]| own != theirs)
    }

    pub fn contradicts(&self, other: &Self) -> bool {
        self.differences(other).next().is_some()
    }
}

impl fmt::Display for TopologyPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.policy.as_deref().unwrap_or("an unknown policy"))?;
        self.scope.iter().try_for_each(|scope| write!(f, " with scope {scope}"))
    }
}

/// One NUMA node of the machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Zone {
    pub cpus: CpuSet,
    /// By resource, what the kubelet may hand out here. One that it says nothing about is left out.
    pub allocatable: BTreeMap<String, u64>,
}

pub type Zones = BTreeMap<u32, Zone>;

/// What the kubelet has given to a container or a pod, of the kinds that it aligns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placed {
    pub cpus: CpuSet,
    pub mems: CpuSet,
    /// The amount of each kind of memory.
    pub bytes: BTreeMap<String, u64>,
    /// By resource and id, the NUMA nodes that a device is near.
    pub devices: BTreeMap<(String, String), CpuSet>,
    /// Its pod is older than every kubelet that is known to have had the present policy.
    pub predates_policy: bool,
}

/// The node's NodeResourceTopology object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Published {
    pub policy: TopologyPolicy,
    /// The amounts of each resource on each NUMA node.
    pub zones: BTreeMap<u32, BTreeMap<String, Amounts>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amounts {
    pub capacity: Option<Quantity>,
    pub allocatable: Option<Quantity>,
}

/// The latest change of the published policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolicyShift {
    pub from: TopologyPolicy,
    pub to: TopologyPolicy,
    pub at: Time,
    /// The UIDs of the pods that had been rejected by then.
    pub earlier_rejections: BTreeSet<String>,
}
