//! Comparing the state files with what the kubelet has in memory.
//!
//! PodResources has names and no UIDs, and the files have UIDs and no pod names. Pods that have a cgroup
//! can be joined; the others are matched by container name and content.

use std::collections::{BTreeMap, BTreeSet};

use allocguard_core::model::{CpuSet, Holder, Roster};

use super::checkpoint::DeviceState;
use crate::clients::pod_resources::{Container, Pod};

/// The UIDs known for each namespace and pod name.
pub type Uids<'a> = BTreeMap<(&'a str, &'a str), BTreeSet<&'a str>>;

fn containers(pods: &[Pod]) -> impl Iterator<Item = (&Pod, &Container)> {
    pods.iter().flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)))
}

fn cpus_of(container: &Container) -> CpuSet {
    CpuSet::from_members(container.cpu_ids.iter().copied()).unwrap_or_default()
}

pub fn roster(pods: &[Pod]) -> Roster {
    let members = |pod: &Pod| {
        pod.containers
            .iter()
            .map(|container| (container.name.clone(), !container.cpu_ids.is_empty()))
            .collect()
    };
    Roster {
        pods: pods.iter().map(|pod| ((pod.namespace.clone(), pod.name.clone()), members(pod))).collect(),
    }
}

/// Older kubelets also list ended pods, with what they had. So only pods with a cgroup can disagree.
fn live<'a>(
    pods: &'a [Pod],
    uids: &'a Uids,
) -> impl Iterator<Item = (String, &'a Container, &'a BTreeSet<&'a str>)> {
    containers(pods).filter_map(|(pod, container)| {
        let known = uids.get(&(&*pod.namespace, &*pod.name))?;
        Some((format!("{}/{}/{}", pod.namespace, pod.name, container.name), container, known))
    })
}

pub fn cpu_disagreement(pods: &[Pod], uids: &Uids, entries: &BTreeMap<Holder, CpuSet>) -> Option<String> {
    let stored: BTreeSet<_> = entries.iter().map(|(holder, cpus)| (&*holder.member, cpus)).collect();
    live(pods, uids).find_map(|(name, container, known)| {
        let cpus = cpus_of(container);
        let mut own = known.iter().map(|uid| entries.get(&Holder::new(uid, &container.name)));
        let agrees = if cpus.is_empty() { own.any(|entry| entry.is_none()) } else { stored.contains(&(&*container.name, &cpus)) };
        (!agrees).then(|| format!("the kubelet has exclusive CPUs \"{cpus}\" for {name}, and the file does not; a save failed, or it was edited"))
    })
}

pub fn device_disagreement(pods: &[Pod], uids: &Uids, file: &DeviceState) -> Option<String> {
    let stored: BTreeSet<_> = file
        .entries
        .iter()
        .flat_map(|entry| entry.device_ids.iter().map(move |id| (&entry.container, &entry.resource, id)))
        .collect();
    live(pods, uids).find_map(|(name, container, _)| {
        let mut held = container.devices.iter().flat_map(|devices| devices.ids.iter().map(move |id| (&container.name, &devices.resource, id)));
        let (_, resource, id) = held.find(|device| !stored.contains(device))?;
        Some(format!("the kubelet has {resource} {id} for {name}, and the file does not; a save failed, or it was edited"))
    })
}

/// The CPUs of pods that the kubelet no longer counts as holding any. It may have released them already.
pub fn returning_cpus(pods: &[Pod], uids: &Uids, entries: &BTreeMap<Holder, CpuSet>) -> CpuSet {
    let listed: BTreeSet<_> =
        containers(pods).map(|(_, container)| (&*container.name, cpus_of(container))).collect();
    let by_content =
        entries.iter().filter(|(holder, cpus)| listed.contains(&(&*holder.member, (*cpus).clone())));
    let by_name = pods.iter().filter_map(|pod| uids.get(&(&*pod.namespace, &*pod.name))).flatten().copied();
    let active: BTreeSet<&str> = by_content.map(|(holder, _)| &*holder.group).chain(by_name).collect();
    CpuSet::union_of(
        entries.iter().filter(|(holder, _)| !active.contains(&*holder.group)).map(|(_, cpus)| cpus),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(name: &str, cpu_ids: &[u64]) -> Pod {
        let container = Container { name: "app".into(), cpu_ids: cpu_ids.into(), devices: Vec::new() };
        Pod { name: name.into(), namespace: "n".into(), containers: vec![container] }
    }

    #[test]
    fn only_pods_with_a_cgroup_can_disagree() {
        let uids = Uids::from([(("n", "a"), BTreeSet::from(["uid-a"]))]);
        let entries = BTreeMap::from([(Holder::new("uid-a", "app"), "2-3".parse().unwrap())]);
        assert_eq!(cpu_disagreement(&[pod("a", &[3, 2]), pod("finished", &[1])], &uids, &entries), None);
        assert!(cpu_disagreement(&[pod("a", &[1, 2])], &uids, &entries).is_some());
        assert!(cpu_disagreement(&[pod("a", &[])], &uids, &entries).is_some());
    }

    #[test]
    fn the_cpus_of_an_unlisted_pod_are_returning() {
        let entries = [("new", "1"), ("gone", "2-3")]
            .map(|(uid, cpus)| (Holder::new(uid, "app"), cpus.parse().unwrap()));
        assert_eq!(
            returning_cpus(&[pod("no-cgroup-yet", &[1])], &Uids::new(), &entries.into()).to_string(),
            "2-3"
        );
    }
}
