//! The parts of a NodeResourceTopology object that allocguard reads.

use allocguard_core::model::{Amounts, Published, Quantity, TopologyPolicy};
use serde::Deserialize;

use super::pod::{Labels, Metadata};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct Topology {
    /// Koordinator's.
    pub annotations: Labels,
    pub published: Published,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Object {
    metadata: Metadata,
    topology_policies: Option<Vec<String>>,
    attributes: Option<Vec<Attribute>>,
    zones: Option<Vec<Zone>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Attribute {
    name: String,
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Zone {
    name: String,
    r#type: String,
    resources: Option<Vec<Resource>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resource {
    name: String,
    capacity: Option<Quantity>,
    allocatable: Option<Quantity>,
}

/// The earlier form. Some of its names leave the scope open.
fn from_name(name: &str) -> TopologyPolicy {
    let level = |suffix, scope| Some((name.strip_suffix(suffix)?, scope));
    let (policy, scope) =
        level("PodLevel", "pod").or(level("ContainerLevel", "container")).unwrap_or((name, ""));
    match policy {
        "None" => TopologyPolicy::new("none", scope),
        "BestEffort" => TopologyPolicy::new("best-effort", scope),
        "Restricted" => TopologyPolicy::new("restricted", scope),
        "SingleNUMANode" => TopologyPolicy::new("single-numa-node", scope),
        _ => TopologyPolicy::default(),
    }
}

impl From<Object> for Topology {
    fn from(Object { metadata, topology_policies, attributes, zones }: Object) -> Self {
        let mut policy =
            topology_policies.iter().flatten().next().map(|name| from_name(name)).unwrap_or_default();
        // They win, as they do in the scheduler.
        for Attribute { name, value } in attributes.into_iter().flatten() {
            match &*name {
                "topologyManagerPolicy" => policy.policy = Some(value),
                "topologyManagerScope" => policy.scope = Some(value),
                _ => {}
            }
        }
        let amounts = |Resource { name, capacity, allocatable }| (name, Amounts { capacity, allocatable });
        let zone = |zone: Zone| {
            let node = zone.name.strip_prefix("node-").filter(|_| zone.r#type == "Node")?.parse().ok()?;
            Some((node, zone.resources.into_iter().flatten().map(amounts).collect()))
        };
        let annotations = metadata.annotations.into_iter().filter(|(key, _)| key.contains("koordinator.sh/"));
        let zones = zones.into_iter().flatten().filter_map(zone).collect();
        Self { annotations: annotations.collect(), published: Published { policy, zones } }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_forms_give_the_policy() {
        let scope = json!([{"name": "topologyManagerScope", "value": "container"}]);
        for (names, attributes, expected) in [
            (json!(["SingleNUMANodePodLevel"]), json!(null), "single-numa-node with scope pod"),
            (json!(["BestEffortContainerLevel"]), json!([]), "best-effort with scope container"),
            (json!(["Restricted"]), json!(null), "restricted"),
            (json!(["RestrictedPodLevel"]), scope, "restricted with scope container"),
            (json!(null), json!([{"name": "topologyManagerPolicy", "value": "none"}]), "none"),
            (json!(["Other"]), json!(null), "an unknown policy"),
        ] {
            let object = json!({"topologyPolicies": names, "attributes": attributes});
            assert_eq!(
                serde_json::from_value::<Topology>(object).unwrap().published.policy.to_string(),
                expected
            );
        }
    }
}
