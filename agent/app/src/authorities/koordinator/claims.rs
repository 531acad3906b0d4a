//! Where each class of pod may run.

use std::collections::BTreeMap;

use allocguard_core::model::{Claim, ClaimedCpus, CpuSet, GroupId, Rank};
use serde::Deserialize;

use super::pod::{Allocation, annotation, containers};
use crate::clients::kubernetes::{Container, Labels, Pod};

pub const POOLS: &str = "node.koordinator.sh/cpu-shared-pools";

#[derive(Deserialize)]
struct Pool {
    #[serde(default)]
    node: u32,
    #[serde(alias = "cpu")]
    cpuset: CpuSet,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reserved {
    #[serde(rename = "reservedCPUs", alias = "cpuset")]
    cpus: CpuSet,
    #[serde(rename = "cpusetExclusive")]
    is_exclusive: Option<bool>,
}

/// What koordlet reports about the node. The report lags, so a CPU that it does not list is not forbidden.
struct Report {
    pools: Vec<Pool>,
    reserved: CpuSet,
    system: CpuSet,
}

impl Report {
    fn read(annotations: &Labels) -> Self {
        let reserved = ["node.koordinator.sh/reservation", "node.koordinator.sh/system-qos-resource"]
            .map(|key| annotation::<Reserved>(annotations, key).unwrap_or_default());
        Self {
            system: reserved[1].cpus.clone(),
            pools: annotation(annotations, POOLS).unwrap_or_default(),
            reserved: CpuSet::union_of(
                reserved.iter().filter(|one| one.is_exclusive != Some(false)).map(|one| &one.cpus),
            ),
        }
    }

    /// A pod that is bound to NUMA nodes also stays off the other nodes' pools.
    fn latency_sensitive(&self, allocation: &Allocation) -> ClaimedCpus {
        let is_own =
            |pool: &&Pool| allocation.numa_nodes.is_empty() || allocation.numa_nodes.contains(&pool.node);
        let [own, others] = [true, false].map(|wanted| {
            CpuSet::union_of(self.pools.iter().filter(|pool| is_own(pool) == wanted).map(|pool| &pool.cpuset))
        });
        ClaimedCpus::Shared {
            barred: &self.reserved | &others,
            may_borrow: false,
            usual: own,
            avoided: CpuSet::default(),
        }
    }

    fn claim(&self, pod: &Pod, allocation: &Allocation) -> Claim {
        let none = CpuSet::default;
        let best_effort = || ClaimedCpus::Shared {
            barred: none(),
            may_borrow: true,
            usual: none(),
            avoided: self.reserved.clone(),
        };
        let (cpus, rank) = match (&allocation.cpus, allocation.qos_class.as_deref()) {
            (Some(cpus), class) => (
                ClaimedCpus::Exclusive { cpus: cpus.clone(), is_lent: class != Some("LSE") },
                Rank::Overrides,
            ),
            (None, Some("LS")) => (self.latency_sensitive(allocation), Rank::Overrides),
            (None, Some("BE")) => (best_effort(), Rank::Overrides),
            (None, Some("SYSTEM")) => (
                ClaimedCpus::Shared {
                    barred: none(),
                    may_borrow: false,
                    usual: self.system.clone(),
                    avoided: none(),
                },
                Rank::YieldsToEntry,
            ),
            (None, _) if pod.status.qos_class == "BestEffort" => (best_effort(), Rank::YieldsToEntry),
            (None, _) => (self.latency_sensitive(allocation), Rank::YieldsToLedger),
        };
        // koordlet's suppression writes every container of that class, whatever its label says.
        let cpus = match cpus {
            ClaimedCpus::Shared { usual, .. } if pod.status.qos_class == "BestEffort" => {
                ClaimedCpus::Shared {
                    barred: none(),
                    may_borrow: true,
                    usual,
                    avoided: self.reserved.clone(),
                }
            }
            cpus => cpus,
        };
        let name = |container: &Container| container.name.as_str().into();
        let members: Vec<_> = pod.spec.containers.iter().map(name).collect();
        Claim {
            passing_members: containers(pod).skip(members.len()).map(name).collect(),
            members,
            cpus,
            rank,
        }
    }
}

/// `topology` has the annotations of the node's NodeResourceTopology object.
pub fn of(pods: &[(&Pod, Allocation)], topology: Option<&Labels>) -> BTreeMap<GroupId, Claim> {
    let report = Report::read(topology.unwrap_or(&Labels::new()));
    pods.iter()
        .map(|(pod, allocation)| (allocation.uid.as_str().into(), report.claim(pod, allocation)))
        .collect()
}

#[cfg(test)]
mod tests {
    use allocguard_core::model::{CpuLedger, Holder, Ledger, Overlay, Part};
    use serde_json::json;

    use super::*;

    fn pod(name: &str, class: &str, status: &str) -> Pod {
        let annotations = json!({"scheduling.koordinator.sh/resource-status": status});
        let metadata =
            json!({"uid": name, "labels": {"koordinator.sh/qosClass": class}, "annotations": annotations});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"containers": [{"name": "main"}]}}))
            .unwrap()
    }

    /// The ledger by which the core judges these pods, on a node with CPUs 0-7.
    fn joined(pods: &[Pod], topology: Option<&Labels>, kubelets: Option<CpuLedger>) -> Ledger {
        let pods: Vec<_> = pods.iter().map(|pod| (pod, Allocation::of(pod))).collect();
        let overlay = Overlay { claims: of(&pods, topology), ..Overlay::default() };
        let base = Ledger { cpus: Part { value: kubelets, doubt: None }, ..Ledger::default() };
        overlay.laid_over(&base, &"0-7".parse().unwrap())
    }

    #[test]
    fn each_class_has_its_own_limit() {
        let pods = [
            pod("lse", "LSE", r#"{"cpuset": "2"}"#),
            pod("lsr", "LSR", r#"{"cpuset": "3"}"#),
            pod("ls", "LS", ""),
            pod("numa", "LS", r#"{"numaNodeResources": [{"node": 1, "resources": {"cpu": "1"}}]}"#),
            pod("be", "BE", "null"),
            pod("system", "SYSTEM", "{}"),
        ];
        // The report has not heard yet that CPU 7 is free again.
        let topology = Labels::from([
            (POOLS.into(), r#"[{"node": 0, "cpuset": "1"}, {"node": 1, "cpuset": "4-6"}]"#.into()),
            ("node.koordinator.sh/reservation".into(), r#"{"reservedCPUs": "0"}"#.into()),
            (
                "node.koordinator.sh/system-qos-resource".into(),
                r#"{"cpuset": "1", "cpusetExclusive": false}"#.into(),
            ),
        ]);
        let found = joined(&pods, Some(&topology), None).cpus.value.unwrap();
        let limits: Vec<_> =
            found.limits.iter().map(|(uid, limit)| format!("{uid} {} {}", limit.most, limit.usual)).collect();
        assert_eq!(limits, ["be 0-1,3-7 1,3-7", "ls 1,4-7 1,4-6", "numa 4-7 4-6", "system 0-1,4-7 1"]);
    }

    #[test]
    fn one_numa_entry_with_cpus_binds_a_pod_to_all_entries() {
        let nodes = |cpus: &str| {
            let entries =
                json!([{"node": 0, "resources": {"cpu": cpus}}, {"node": 1, "resources": {"memory": "1Gi"}}]);
            Vec::from_iter(
                Allocation::of(&pod("a", "LS", &json!({"numaNodeResources": entries}).to_string()))
                    .numa_nodes,
            )
        };
        assert_eq!([nodes("500m"), nodes("0")], [vec![0, 1], vec![]]);
    }

    #[test]
    fn only_a_pod_that_koordlet_places_can_be_disputed() {
        let pods = [
            pod("same", "LSR", r#"{"cpuset": "1"}"#),
            pod("other", "LSR", r#"{"cpuset": "2"}"#),
            pod("unpinned", "LSE", r#"{"cpuset": "6"}"#),
            pod("ls", "LS", ""),
            pod("shared", "LS", ""),
            pod("plain", "", ""),
        ];
        let entries = [("same", "1"), ("other", "3"), ("ls", "4"), ("plain", "5")];
        let exclusive = entries.map(|(uid, cpus)| (Holder::new(uid, "main"), cpus.parse().unwrap())).into();
        let found =
            joined(&pods, None, Some(CpuLedger { exclusive, ..CpuLedger::default() })).api.unwrap().disputes;
        let found: Vec<_> = found.iter().map(|one| format!("{} {}", one.holder.group, one.cpus)).collect();
        assert_eq!(found, ["ls 4", "other 2-3", "unpinned 6"]);
    }
}
