//! Comparing the state files with what the kubelet has in memory.
//!
//! PodResources has names and no UIDs, and the files have UIDs and no pod names. Pods that have a cgroup
//! can be joined; the others are matched by container name and content.

use std::collections::{BTreeMap, BTreeSet};

use allocguard_core::model::{CpuLedger, CpuSet, Holder, Roster};

use super::checkpoint::DeviceState;
use crate::clients::pod_resources::{Container, Pod};

/// The UIDs known for each namespace and pod name.
pub type Uids<'a> = BTreeMap<(&'a str, &'a str), BTreeSet<&'a str>>;

fn containers(pods: &[Pod]) -> impl Iterator<Item = (&Pod, &Container)> {
    pods.iter().flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)))
}

fn cpus_of(ids: &[u64]) -> CpuSet {
    CpuSet::from_members(ids.iter().copied()).unwrap_or_default()
}

pub fn roster(pods: &[Pod], with_devices: bool) -> Roster {
    let devices = containers(pods).flat_map(|(pod, container)| {
        let name = || (pod.namespace.clone(), pod.name.clone());
        container
            .devices
            .iter()
            .map(move |devices| (name(), container.name.clone(), devices.resource.as_str().into()))
    });
    let members = |pod: &Pod| {
        pod.containers
            .iter()
            .map(|container| (container.name.clone(), !container.cpu_ids.is_empty()))
            .collect()
    };
    Roster {
        pods: pods.iter().map(|pod| ((pod.namespace.clone(), pod.name.clone()), members(pod))).collect(),
        devices: with_devices.then(|| devices.collect()),
    }
}

/// Older kubelets also list ended pods, with what they had. So only pods with a cgroup can disagree.
fn live<'a>(
    pods: &'a [Pod],
    uids: &'a Uids,
) -> impl Iterator<Item = (String, &'a Pod, &'a Container, &'a BTreeSet<&'a str>)> {
    containers(pods).filter_map(|(pod, container)| {
        let known = uids.get(&(&*pod.namespace, &*pod.name))?;
        Some((format!("{}/{}/{}", pod.namespace, pod.name, container.name), pod, container, known))
    })
}

pub fn cpu_disagreement(pods: &[Pod], uids: &Uids, file: &CpuLedger) -> Option<String> {
    let entries = &file.exclusive;
    let stored: BTreeSet<_> = entries.iter().map(|(holder, cpus)| (&*holder.member, cpus)).collect();
    live(pods, uids).find_map(|(name, pod, container, known)| {
        let (own, of_pod) = (cpus_of(&container.cpu_ids), cpus_of(&pod.cpu_ids));
        let mut saved = known.iter().map(|uid| entries.get(&Holder::new(uid, &container.name)));
        // A container that shares its pod's CPUs has an entry inside them, and is listed with none.
        let agrees = match own.is_empty() {
            true => !of_pod.intersects(&file.pool) && saved.any(|entry| entry.is_none_or(|cpus| cpus.is_subset(&of_pod))),
            false => stored.contains(&(&*container.name, &own)),
        };
        let cpus = if own.is_empty() { of_pod } else { own };
        (!agrees).then(|| format!("the kubelet has exclusive CPUs \"{cpus}\" for {name}, and the file does not; a save failed, or it was edited"))
    })
}

pub fn device_disagreement(pods: &[Pod], uids: &Uids, file: &DeviceState) -> Option<String> {
    let stored: BTreeSet<_> = file
        .entries
        .iter()
        .flat_map(|entry| entry.device_ids.iter().map(move |id| (&entry.container, &entry.resource, id)))
        .collect();
    live(pods, uids).find_map(|(name, _, container, _)| {
        let mut held = container.devices.iter().flat_map(|devices| devices.ids.iter().map(move |id| (&container.name, &devices.resource, id)));
        let (_, resource, id) = held.find(|device| !stored.contains(device))?;
        Some(format!("the kubelet has {resource} {id} for {name}, and the file does not; a save failed, or it was edited"))
    })
}

/// The CPUs of pods that the kubelet no longer counts as holding any. It may have released them already.
///
/// `pod_cpus` are the file's CPUs of whole pods, by UID.
pub fn returning_cpus(
    pods: &[Pod],
    uids: &Uids,
    entries: &BTreeMap<Holder, CpuSet>,
    pod_cpus: &BTreeMap<String, CpuSet>,
) -> CpuSet {
    let listed: BTreeSet<_> =
        containers(pods).map(|(_, container)| (&*container.name, cpus_of(&container.cpu_ids))).collect();
    let by_content =
        entries.iter().filter(|(holder, cpus)| listed.contains(&(&*holder.member, (*cpus).clone())));
    let listed_whole: BTreeSet<_> = pods.iter().map(|pod| cpus_of(&pod.cpu_ids)).collect();
    let whole = pod_cpus.iter().map(|(uid, cpus)| (&**uid, cpus));
    let by_whole = whole.clone().filter(|(_, cpus)| listed_whole.contains(cpus)).map(|(uid, _)| uid);
    let by_name = pods.iter().filter_map(|pod| uids.get(&(&*pod.namespace, &*pod.name))).flatten().copied();
    let active: BTreeSet<&str> =
        by_content.map(|(holder, _)| &*holder.group).chain(by_whole).chain(by_name).collect();
    let held = entries.iter().map(|(holder, cpus)| (&*holder.group, cpus)).chain(whole);
    CpuSet::union_of(held.filter(|(uid, _)| !active.contains(uid)).map(|(_, cpus)| cpus))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(name: &str, cpu_ids: &[u64]) -> Pod {
        let container = Container { name: "app".into(), cpu_ids: cpu_ids.into(), devices: Vec::new() };
        Pod { name: name.into(), namespace: "n".into(), containers: vec![container], cpu_ids: Vec::new() }
    }

    /// Its container shares the CPUs that it has as a whole.
    fn whole_pod(name: &str, cpu_ids: &[u64]) -> Pod {
        Pod { cpu_ids: cpu_ids.into(), ..pod(name, &[]) }
    }

    fn agrees(pods: &[Pod], pool: &str, entry: Option<&str>) -> bool {
        let uids = Uids::from([(("n", "a"), BTreeSet::from(["uid-a"]))]);
        let exclusive =
            entry.iter().map(|cpus| (Holder::new("uid-a", "app"), cpus.parse().unwrap())).collect();
        let file = CpuLedger { pool: pool.parse().unwrap(), exclusive, ..CpuLedger::default() };
        cpu_disagreement(pods, &uids, &file).is_none()
    }

    #[test]
    fn only_pods_with_a_cgroup_can_disagree() {
        assert!(agrees(&[pod("a", &[3, 2]), pod("finished", &[1])], "0-1", Some("2-3")));
        assert!(!agrees(&[pod("a", &[1, 2])], "0-1", Some("2-3")));
        assert!(!agrees(&[pod("a", &[])], "0-1", Some("2-3")));
    }

    #[test]
    fn an_entry_may_lie_inside_the_cpus_of_its_pod() {
        let pods = [whole_pod("a", &[2, 3])];
        assert!(agrees(&pods, "0-1", Some("2-3")) && agrees(&pods, "0-1", Some("3")));
        assert!(!agrees(&pods, "0", Some("1-2")));
        assert!(!agrees(&pods, "0-3", None), "no save has got through");
    }

    #[test]
    fn the_cpus_of_an_unlisted_pod_are_returning() {
        let entries = [("new", "1"), ("gone", "2-3"), ("new-whole", "4"), ("gone-whole", "6")]
            .map(|(uid, cpus)| (Holder::new(uid, "app"), cpus.parse().unwrap()));
        let whole = [("new-whole", "4-5"), ("gone-whole", "6-7")]
            .map(|(uid, cpus)| (uid.to_owned(), cpus.parse().unwrap()));
        let without_cgroups = [pod("new", &[1]), whole_pod("new-whole", &[4, 5])];
        assert_eq!(
            returning_cpus(&without_cgroups, &Uids::new(), &entries.into(), &whole.into()),
            "2-3,6-7".parse().unwrap()
        );
    }
}
