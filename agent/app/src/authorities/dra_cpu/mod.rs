//! The DRA driver for CPUs, `dra.cpu`: the CDI spec that it writes for each claim, laid over the kubelet's ledger.
//! It keeps all other containers off the claimed CPUs.

mod records;

use std::collections::BTreeMap;
use std::path::PathBuf;

use allocguard_core::model::{CpuSet, Doubt, Limit, Role, Terms, Workload};
use anyhow::Result;
use async_trait::async_trait;

use self::records::{ByClaim, parse_pods, parse_spec, variables};
use super::secondary::{Demand, Promises, Saved, is_connected, laid_over_the_kubelet};
use super::{Authority, Kind, News, Pace, Reading, Recognition, Surroundings};
use crate::host::cgroups::Hierarchy;
use crate::host::cpusets;
use crate::host::watch::Watch;

pub const KIND: Kind = Kind {
    name: "dra-cpu",
    title: "the DRA driver for CPUs",
    covers: "its claims, and the pool that they leave",
    start: |surroundings| Ok(Box::new(DraCpu::new(surroundings)?)),
    setting: |settings| settings.dra_cpu,
    base: Some("kubelet"),
    terms: Terms { is_open_to_nri: true, ..Kind::SECONDARY.terms },
    ..Kind::SECONDARY
};

pub const DRIVER: &str = "dra.cpu";
const NAMES: [&str; 2] = [DRIVER, "dracpu"];

struct DraCpu {
    cdi_folders: Vec<PathBuf>,
    /// By prepared claim, the UIDs of the pods for which the kubelet has it.
    pods: Option<Saved<ByClaim<Vec<String>>>>,
    specs: ByClaim<Saved<ByClaim<CpuSet>>>,
    /// By id, each container with the CPUs that its variables name. A pod can set those too. They are `None`
    /// while its bundle cannot be read.
    containers: BTreeMap<String, (Workload, Option<ByClaim<CpuSet>>)>,
    is_here: bool,
    hierarchy: Hierarchy,
    demand: Demand,
}

impl DraCpu {
    fn new(surroundings: &Surroundings) -> Result<Self> {
        let (pods, specs, containers, is_here, demand) = Default::default();
        let (cdi_folders, hierarchy) = (surroundings.settings.cdi_dirs(), surroundings.hierarchy()?);
        Ok(Self { cdi_folders, pods, specs, containers, is_here, hierarchy, demand })
    }

    fn prepared(&self) -> impl Iterator<Item = (&String, &Vec<String>)> {
        self.pods.iter().flat_map(|pods| &pods.value).flatten()
    }

    /// Version 0.1 keeps all claims in one file.
    fn spec_path(&self, claim: &str) -> PathBuf {
        let names = [format!("dra.k8s.io-cpu_claim-{claim}.json"), format!("{DRIVER}.json")];
        let paths: Vec<_> = names
            .iter()
            .flat_map(|name| self.cdi_folders.iter().rev().map(move |folder| folder.join(name)))
            .collect();
        paths.iter().find(|path| path.exists()).or(paths.first()).cloned().unwrap_or_default()
    }

    fn refresh_specs(&mut self) {
        let mut before = std::mem::take(&mut self.specs);
        let current = |(claim, _): (&String, _)| {
            let known = before.remove(claim).filter(|spec| spec.value.is_some());
            let mut spec = known.unwrap_or_else(|| Saved::read(self.spec_path(claim), parse_spec));
            spec.refresh();
            (claim.clone(), spec)
        };
        self.specs = self.prepared().map(current).collect();
    }

    /// The CPUs of the claims that this container really has, and why they may be others.
    fn claimed_by(&self, workload: &Workload, named: Option<&ByClaim<CpuSet>>) -> (CpuSet, Option<Doubt>) {
        let (mut cpus, mut doubt) = (CpuSet::default(), None);
        let of_its_pod =
            self.prepared().filter(|(_, pods)| pods.iter().any(|uid| **uid == *workload.holder.group));
        for (claim, spec) in of_its_pod.filter_map(|(claim, _)| self.specs.get_key_value(claim)) {
            let Some(named) = named else {
                return (
                    cpus,
                    Some(Doubt::new(format!("The bundle of {}", workload.name), "it cannot be read")),
                );
            };
            let Some(stated) = named.get(claim) else { continue };
            // The variable stands in for a spec that was never read, so that nobody is moved onto its CPUs.
            let recorded = spec.value.as_ref().and_then(|spec| spec.get(claim));
            cpus = &cpus | recorded.unwrap_or(stated);
            let lack = || {
                recorded
                    .is_none()
                    .then(|| Doubt::new(self.spec_path(claim).display(), format!("it lacks claim {claim}")))
            };
            doubt = doubt.or_else(|| spec.doubt()).or_else(lack);
        }
        (cpus, doubt)
    }
}

#[async_trait(?Send)]
impl Authority for DraCpu {
    fn describe(&self) -> Result<String> {
        Ok(KIND.title.to_owned())
    }

    fn look_at_base(&mut self, kubelet: &dyn Authority, nri_plugins: &[String]) {
        let Some((root, _)) = kubelet.kubelet_folders() else { return };
        self.pods.get_or_insert_with(|| Saved::read(root.join("dra_manager_state"), parse_pods)).refresh();
        let has_left_a_socket = || root.join("plugins").join(DRIVER).join("dra.sock").exists();
        self.is_here = self.prepared().next().is_some()
            || is_connected(nri_plugins, &NAMES)
            || (!kubelet.places_containers() && has_left_a_socket());
        let mut before = std::mem::take(&mut self.containers);
        for (id, workload) in
            kubelet.containers().into_iter().filter(|(_, one)| self.is_here && one.role == Role::Ordinary)
        {
            let read =
                || (workload.clone(), kubelet.bundle_of(workload).map(|own| variables(own.variables())));
            let known = before.remove(id).filter(|(_, named)| named.is_some());
            self.containers.insert(id.to_owned(), known.unwrap_or_else(read));
        }
    }

    fn read(&mut self, _watch: &mut Watch, _pace: Pace) -> Reading {
        let mut promises = Promises::begin();
        self.refresh_specs();
        self.specs.values().for_each(|spec| promises.note_save(spec.changed_at));
        // Version 0.2 frees a claim's CPUs as soon as its container stops.
        let runs = |workload: &Workload| {
            workload.name.cgroup.as_ref().is_some_and(|path| self.hierarchy.is_populated(path))
        };
        let may_own = |named: &Option<ByClaim<_>>| named.as_ref().is_none_or(|named| !named.is_empty());
        let owners: Vec<_> =
            self.containers.values().filter(|(one, named)| may_own(named) && runs(one)).collect();
        for (workload, named) in &owners {
            let (cpus, doubt) = self.claimed_by(workload, named.as_ref());
            doubt.into_iter().for_each(|doubt| promises.doubt(&workload.holder.group, doubt));
            if !cpus.is_empty() {
                promises.pin(&workload.holder, &cpus, true);
            }
        }
        // Only the driver knows which CPUs it reserves, so a repair goes by those that it has been seen to give.
        let claimed = CpuSet::union_of(promises.cpus.exclusive.values());
        let most = &cpusets::online_cpus().unwrap_or_default() - &claimed;
        let given =
            &CpuSet::union_of(self.containers.values().filter_map(|(one, _)| one.initial_cpus.as_ref()))
                & &most;
        let limit =
            Limit { usual: if given.is_empty() { most.clone() } else { given }, ..Limit::within(most) };
        for (Workload { holder, .. }, _) in self.containers.values() {
            promises.list(&holder.group);
            if !promises.cpus.exclusive.contains_key(holder) && !limit.most.is_empty() {
                promises.cpus.pins.insert(holder.clone(), limit.clone());
            }
        }
        let doubt = self.pods.as_ref().and_then(Saved::doubt).filter(|_| !owners.is_empty());
        laid_over_the_kubelet(promises, &NAMES, doubt)
    }

    /// Its pods are the kubelet's workloads.
    fn recognise(&mut self, _cgroup_path: &str, _may_ask: bool) -> Recognition {
        Recognition::NotAWorkload
    }

    fn is_as_last_read(&mut self) -> bool {
        self.specs.values().all(Saved::is_current)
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
