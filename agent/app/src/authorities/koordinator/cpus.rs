//! Koordinator's CPU ledger, and where the kubelet's differs from it.

use std::collections::BTreeMap;

use allocguard_core::model::{CpuLedger, CpuSet, Dispute, Holder, Limit};
use serde::Deserialize;

use super::pod::{Allocation, annotation, containers};
use super::{KOORDINATOR, KUBELET};
use crate::clients::kubernetes::{Labels, Pod};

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

    /// `free` are the CPUs that nobody holds.
    fn shared(&self, allocation: &Allocation, free: &CpuSet) -> Limit {
        let is_own =
            |pool: &&Pool| allocation.numa_nodes.is_empty() || allocation.numa_nodes.contains(&pool.node);
        let [own, others] = [true, false].map(|wanted| {
            CpuSet::union_of(self.pools.iter().filter(|pool| is_own(pool) == wanted).map(|pool| &pool.cpuset))
        });
        within(&(free - &self.reserved) - &others, &own)
    }
}

fn within(most: CpuSet, usual: &CpuSet) -> Limit {
    Limit { usual: if usual.intersects(&most) { usual & &most } else { most.clone() }, most }
}

/// `kubelet` is given under its static policy. Its entries stand for the pods that Koordinator leaves to it.
pub fn ledger(
    pods: &[(&Pod, Allocation)],
    topology: &Labels,
    online: &CpuSet,
    kubelet: Option<&CpuLedger>,
) -> CpuLedger {
    let is_overridden =
        |holder: &Holder| pods.iter().any(|(_, one)| one.uid == *holder.group && one.overrides_kubelet());
    let mut exclusive: BTreeMap<_, _> = kubelet.map(|own| own.exclusive.clone()).unwrap_or_default();
    exclusive.retain(|holder, _| !is_overridden(holder));
    let mut lent = CpuSet::default();
    for (pod, allocation, cpus) in pods.iter().filter_map(|(pod, one)| Some((pod, one, one.cpus.as_ref()?))) {
        exclusive.extend(
            containers(pod).map(|container| (Holder::new(&allocation.uid, &container.name), cpus.clone())),
        );
        if !allocation.is_of("LSE") {
            lent = &lent | cpus;
        }
    }
    let pool = online - &CpuSet::union_of(exclusive.values());
    let free = kubelet.map_or(pool.clone(), |own| &pool | &own.returning);
    let report = Report::read(topology);
    let limit = |(pod, allocation): &(&Pod, Allocation)| {
        let limit = match allocation.qos_class.as_deref() {
            Some("LS") => report.shared(allocation, &free),
            Some("SYSTEM") => within(free.clone(), &report.system),
            class if class == Some("BE") || pod.status.qos_class == "BestEffort" => {
                within(&free | &lent, &(online - &report.reserved))
            }
            _ if let Some(kubelet) = kubelet => within(free.clone(), &kubelet.pool),
            _ => report.shared(allocation, &free),
        };
        (allocation.uid.as_str().into(), limit)
    };
    let has_entry = |uid: &str| exclusive.keys().any(|holder| *holder.group == *uid);
    let limits = pods.iter().filter(|(_, one)| !has_entry(&one.uid)).map(limit).collect();
    CpuLedger { pool, pool_is_a_limit: true, exclusive, limits, ..kubelet.cloned().unwrap_or_default() }
}

/// At most one for each pod.
pub fn disputes(pods: &[(&Pod, Allocation)], kubelet: &CpuLedger) -> Vec<Dispute> {
    let dispute = |(pod, allocation): &(&Pod, Allocation)| {
        let holders =
            || pod.spec.containers.iter().map(|container| Holder::new(&allocation.uid, &container.name));
        let holder = holders().find(|holder| kubelet.exclusive.get(holder) != allocation.cpus.as_ref())?;
        let cpus = CpuSet::union_of(
            holders().filter_map(|holder| kubelet.exclusive.get(&holder)).chain(&allocation.cpus),
        );
        let claims =
            [(KOORDINATOR, allocation.cpus.clone()), (KUBELET, kubelet.exclusive.get(&holder).cloned())];
        Some(Dispute { holder, claims: claims.map(|(who, cpus)| (who.to_owned(), cpus)), cpus })
    };
    pods.iter().filter(|(_, allocation)| allocation.overrides_kubelet()).filter_map(dispute).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(name: &str, class: &str, status: &str) -> Pod {
        let annotations = json!({"scheduling.koordinator.sh/resource-status": status});
        let metadata =
            json!({"uid": name, "labels": {"koordinator.sh/qosClass": class}, "annotations": annotations});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"containers": [{"name": "main"}]}}))
            .unwrap()
    }

    fn allocated(pods: &[Pod]) -> Vec<(&Pod, Allocation)> {
        pods.iter().map(|pod| (pod, Allocation::of(pod))).collect()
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
        let found = ledger(&allocated(&pods), &topology, &"0-7".parse().unwrap(), None);
        let limits: Vec<_> =
            found.limits.iter().map(|(uid, limit)| format!("{uid} {} {}", limit.most, limit.usual)).collect();
        assert_eq!(limits, ["be 0-1,3-7 1,3-7", "ls 1,4-7 1,4-6", "numa 4-7 4-6", "system 0-1,4-7 1"]);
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
        let found = disputes(&allocated(&pods), &CpuLedger { exclusive, ..CpuLedger::default() });
        let found: Vec<_> = found.iter().map(|one| format!("{} {}", one.holder.group, one.cpus)).collect();
        assert_eq!(found, ["other 2-3", "unpinned 6", "ls 4"]);
    }
}
