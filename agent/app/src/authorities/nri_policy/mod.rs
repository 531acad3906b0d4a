//! The NRI resource policies, topology-aware and balloons: their cache, laid over the kubelet's ledger.
//!
//! They save a grant before it is applied, and often move shared containers with no save. So of a shared container
//! only an outsider's write is held to the record. The plugin's own must merely keep off exclusive CPUs.

mod cache;

use std::collections::BTreeMap;

use allocguard_core::model::{CpuSet, Doubt, Limit, Role, Terms, Workload};
use anyhow::Result;
use async_trait::async_trait;

use self::cache::{Cache, Placement};
use super::secondary::{Demand, Promises, Saved, is_connected, laid_over_the_kubelet};
use super::{Authority, Kind, News, Pace, Reading, Recognition};
use crate::host::cgroups::Hierarchy;
use crate::host::cpusets;
use crate::host::watch::Watch;

pub const KIND: Kind = Kind {
    name: "nri-policy",
    title: "the NRI resource policy",
    covers: "each container's CPUs and memory nodes",
    start: |surroundings| Ok(Box::new(NriPolicy::new(surroundings)?)),
    setting: |settings| settings.nri_policy,
    base: Some("kubelet"),
    terms: Terms { is_open_to_nri: true, moves_memory_unrecorded: true, ..Kind::SECONDARY.terms },
    ..Kind::SECONDARY
};

const CACHE: &str = "/var/lib/nri-resource-policy/cache";
const NAMES: [&str; 4] = ["resource-manager", "resource-policy", "topology-aware", "balloons"];

struct NriPolicy {
    cache: Saved<Cache>,
    /// The kubelet's, by id.
    containers: BTreeMap<String, Workload>,
    is_here: bool,
    hierarchy: Hierarchy,
    demand: Demand,
}

/// Where a container may be, unless that is just its own CPUs. `free` are those that nobody has alone.
fn limit(placement: &Placement, free: &CpuSet, online: &CpuSet) -> Option<Limit> {
    let Placement { cpus, exclusive, is_in_a_balloon, .. } = placement;
    let recorded = cpus.as_ref()?;
    let usual =
        |most: &CpuSet| Some(recorded & most).filter(|kept| !kept.is_empty()).unwrap_or_else(|| most.clone());
    // A balloon can grow and move with no save.
    if *is_in_a_balloon {
        return Some(Limit { unrecorded: online.clone(), ..Limit::within(recorded.clone()) });
    }
    match exclusive {
        Some(own) if placement.shares_too => {
            let least = if placement.hides_threads { CpuSet::default() } else { own.clone() };
            Some(Limit { least, unrecorded: free.clone(), ..Limit::within(own | &(recorded & free)) })
        }
        Some(own) => {
            placement.hides_threads.then(|| Limit { usual: usual(own), ..Limit::within(own.clone()) })
        }
        None => Some(Limit { unrecorded: free.clone(), ..Limit::within(usual(free)) }),
    }
}

impl NriPolicy {
    fn new(surroundings: &super::Surroundings) -> Result<Self> {
        let (containers, is_here, demand) = Default::default();
        let (cache, hierarchy) = (Saved::read(CACHE.into(), Cache::parse), surroundings.hierarchy()?);
        Ok(Self { cache, containers, is_here, hierarchy, demand })
    }

    fn placements(&self) -> impl Iterator<Item = (&Workload, Option<&Placement>)> {
        let cached = |id: &String| self.cache.value.as_ref()?.containers.get(id);
        self.containers.iter().map(move |(id, workload)| (workload, cached(id)))
    }
}

#[async_trait(?Send)]
impl Authority for NriPolicy {
    fn describe(&self) -> Result<String> {
        Ok(KIND.title.to_owned()
            + &self.cache.value.as_ref().map(|cache| format!(" {}", cache.policy)).unwrap_or_default())
    }

    fn look_at_base(&mut self, kubelet: &dyn Authority, nri_plugins: &[String]) {
        let placed = kubelet.containers().into_iter().filter(|(_, one)| one.role == Role::Ordinary);
        self.containers = placed.map(|(id, workload)| (id.to_owned(), workload.clone())).collect();
        // Its cache stays when it is removed, and its promises stand until the kubelet takes its place.
        let has_promises =
            !kubelet.places_containers() && self.placements().any(|(_, cached)| cached.is_some());
        self.is_here = has_promises || is_connected(nri_plugins, &NAMES);
    }

    fn read(&mut self, _watch: &mut Watch, _pace: Pace) -> Reading {
        let (mut promises, online) = (Promises::begin(), cpusets::online_cpus().unwrap_or_default());
        self.cache.refresh();
        promises.note_save(self.cache.changed_at);
        // A grant is saved before the container's CPUs are, and without `pinCPU` those stay empty.
        let pinned = |workload: &Workload, cached: &Placement| Placement {
            cpus: cached.cpus.clone().or_else(|| workload.initial_cpus.clone()),
            ..cached.clone()
        };
        let all: Vec<_> =
            self.placements().map(|(one, cached)| (one, cached.map(|cached| pinned(one, cached)))).collect();
        let runs = |workload: &Workload| {
            workload.name.cgroup.as_ref().is_some_and(|path| self.hierarchy.is_populated(path))
        };
        let mut ended = Vec::new();
        for (workload, placement) in &all {
            let own =
                placement.iter().filter(|one| one.cpus.is_some()).find_map(|one| one.exclusive.as_ref());
            match own {
                Some(own) if runs(workload) => promises.pin(&workload.holder, own, true),
                Some(_) => ended.push(&workload.name),
                None => {}
            }
        }
        let free = &online - &CpuSet::union_of(promises.cpus.exclusive.values());
        for (Workload { holder, name, .. }, placement) in &all {
            promises.list(&holder.group);
            let limit = match placement {
                _ if ended.contains(&name) => continue,
                Some(placement) if placement.is_left_alone => None,
                Some(placement) => limit(placement, &free, &online),
                // It has come while the plugin was away.
                None => Some(Limit::within(free.clone())),
            };
            promises
                .cpus
                .pins
                .extend(limit.filter(|limit| !limit.most.is_empty()).map(|limit| (holder.clone(), limit)));
            promises
                .mems
                .extend(placement.as_ref().and_then(|one| Some((holder.clone(), one.mems.clone()?))));
            if let Some(mistake) = placement.as_ref().and_then(|one| one.mistake.as_ref()) {
                promises.doubt(&holder.group, Doubt::new(format!("The record of {name}"), mistake));
            }
        }
        laid_over_the_kubelet(promises, &NAMES, self.cache.doubt())
    }

    /// Its pods are the kubelet's workloads.
    fn recognise(&mut self, _cgroup_path: &str, _may_ask: bool) -> Recognition {
        Recognition::NotAWorkload
    }

    fn is_as_last_read(&mut self) -> bool {
        self.cache.is_current()
    }

    async fn news(&mut self) -> News {
        self.demand.news().await
    }

    fn read_afresh(&self) {
        self.demand.make();
    }

    fn is_absent(&mut self) -> bool {
        !self.is_here
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_record_never_reaches_anothers_cpus() {
        let set = |list: &str| list.parse::<CpuSet>().unwrap();
        let of = |placement: Placement| {
            let found =
                limit(&Placement { cpus: Some(set("0-3")), ..placement }, &set("0-1,6-7"), &set("0-7"))?;
            Some([found.least, found.most, found.unrecorded].map(|cpus| cpus.list()).join(" "))
        };
        let owner = || Placement { exclusive: Some(set("4-5")), ..Placement::default() };
        assert_eq!(of(Placement::default()).unwrap(), " 0-1 0-1,6-7");
        assert_eq!(of(owner()), None);
        assert_eq!(of(Placement { shares_too: true, ..owner() }).unwrap(), "4-5 0-1,4-5 0-1,6-7");
        assert_eq!(of(Placement { hides_threads: true, ..owner() }).unwrap(), " 4-5 ");
        assert_eq!(of(Placement { is_in_a_balloon: true, ..Placement::default() }).unwrap(), " 0-3 0-7");
    }
}
