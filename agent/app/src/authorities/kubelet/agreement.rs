//! Comparing the state files with what the kubelet has in memory.
//!
//! PodResources has names and no UIDs, and the files have UIDs and no pod names. Pods that have a cgroup
//! can be joined; the others are matched by container name and content.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use allocguard_core::model::{CpuLedger, CpuSet, GroupId, Holder, Roster, Workload};

use super::checkpoint::DeviceState;
use crate::clients::pod_resources::{Container, Pod};

/// The UIDs of the containers that have been named, by namespace and pod name.
#[derive(Default)]
pub struct Uids(HashMap<String, HashMap<String, Vec<GroupId>>>);

impl Uids {
    pub fn of<'a>(containers: impl Iterator<Item = &'a Workload>) -> Self {
        let mut uids = Self::default();
        for Workload { name, holder, .. } in containers {
            if let Some((namespace, pod)) = name.pod_name() {
                let known = uids.0.entry(namespace).or_default().entry(pod).or_default();
                known.extend(Some(holder.group.clone()).filter(|uid| !known.contains(uid)));
            }
        }
        uids
    }

    fn of_pod(&self, pod: &Pod) -> Option<&[GroupId]> {
        Some(self.0.get(&pod.namespace)?.get(&pod.name)?)
    }
}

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

fn name_of(pod: &Pod, container: &Container) -> String {
    format!("{}/{}/{}", pod.namespace, pod.name, container.name)
}

/// Older kubelets also list ended pods, with what they had. So only pods with a cgroup can disagree.
pub fn cpu_disagreement(pods: &[Pod], uids: &Uids, file: &CpuLedger) -> Option<String> {
    let entries = &file.exclusive;
    let stored: BTreeSet<_> = entries.iter().map(|(holder, cpus)| (cpus, &*holder.member)).collect();
    let by_holder: HashMap<_, _> =
        entries.iter().map(|(holder, cpus)| ((&*holder.group, &*holder.member), cpus)).collect();
    containers(pods).find_map(|(pod, container)| {
        let (known, own, of_pod) = (uids.of_pod(pod)?, cpus_of(&container.cpu_ids), cpus_of(&pod.cpu_ids));
        let mut saved = known.iter().map(|uid| by_holder.get(&(&**uid, &*container.name)));
        // A container that shares its pod's CPUs has an entry inside them, and is listed with none.
        let agrees = match own.is_empty() {
            true => !of_pod.intersects(&file.pool) && saved.any(|entry| entry.is_none_or(|cpus| cpus.is_subset(&of_pod))),
            false => stored.contains(&(&own, &*container.name)),
        };
        let cpus = if own.is_empty() { of_pod } else { own };
        (!agrees).then(|| format!("the kubelet has exclusive CPUs \"{cpus}\" for {}, and the file does not; a save failed, or it was edited", name_of(pod, container)))
    })
}

/// The same for devices.
pub fn device_disagreement(pods: &[Pod], uids: &Uids, file: &DeviceState) -> Option<String> {
    let stored: BTreeSet<_> = file
        .entries
        .iter()
        .flat_map(|entry| entry.device_ids.iter().map(move |id| (id, &entry.container, &entry.resource)))
        .collect();
    containers(pods).find_map(|(pod, container)| {
        let mut held = container
            .devices
            .iter()
            .flat_map(|devices| devices.ids.iter().map(move |id| (id, &container.name, &devices.resource)));
        let (id, _, resource) = held.find(|device| !stored.contains(device))?;
        uids.of_pod(pod)?;
        Some(format!(
            "the kubelet has {resource} {id} for {}, and the file does not; a save failed, or it was edited",
            name_of(pod, container)
        ))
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
    let with_cpus = containers(pods).filter(|(_, container)| !container.cpu_ids.is_empty());
    let listed: BTreeSet<_> =
        with_cpus.map(|(_, container)| (cpus_of(&container.cpu_ids), &*container.name)).collect();
    let by_content =
        entries.iter().filter(|(holder, cpus)| listed.contains(&((*cpus).clone(), &*holder.member)));
    let listed_whole: BTreeSet<_> =
        pods.iter().filter(|pod| !pod.cpu_ids.is_empty()).map(|pod| cpus_of(&pod.cpu_ids)).collect();
    let whole = pod_cpus.iter().map(|(uid, cpus)| (&**uid, cpus));
    let by_whole = whole.clone().filter(|(_, cpus)| listed_whole.contains(cpus)).map(|(uid, _)| uid);
    let active: BTreeSet<&str> = by_content.map(|(holder, _)| &*holder.group).chain(by_whole).collect();
    // Mostly the content has accounted for every entry.
    let by_name = LazyCell::new(|| {
        BTreeSet::from_iter(pods.iter().filter_map(|pod| uids.of_pod(pod)).flatten().map(|uid| &**uid))
    });
    let held = entries.iter().map(|(holder, cpus)| (&*holder.group, cpus)).chain(whole);
    CpuSet::union_of(
        held.filter(|(uid, _)| !active.contains(uid) && !by_name.contains(uid)).map(|(_, cpus)| cpus),
    )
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
        let holder = Holder::new("uid-a", "app");
        let name = allocguard_core::model::WorkloadName::of_pod("n", "a", &holder);
        let uids = Uids::of([&Workload::new(holder, name)].into_iter());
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
            returning_cpus(&without_cgroups, &Uids::default(), &entries.into(), &whole.into()),
            "2-3,6-7".parse().unwrap()
        );
    }
}
