//! Gathering how the node is set up: configuration, NUMA nodes, and what the API says of both.

use std::collections::BTreeMap;
use std::fs;

use allocguard_core::model::{
    Config, CpuSet, Holder, Key, Placed, PolicyShift, Reconciler, RejectionCause, SavedPolicy, Setup, Time,
    TopologyPolicy, Zone, Zones,
};
use serde::{Deserialize, Serialize};

use super::absences::Absences;
use super::checkpoint::CpuState;
use super::{Files, Kubelet, config, nature, pods};
use crate::clients::kubernetes::{Snapshot, Topology};
use crate::clients::pod_resources::{Allocatable, Near};
use crate::clients::{Asked, cri};
use crate::host::{clock, cpusets};

/// The published policy over time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Publications {
    last: TopologyPolicy,
    shift: Option<PolicyShift>,
    /// The pods have not been listed since.
    awaits_pods: bool,
}

/// What an agent passes on to the next, and to `check`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SetupHistory {
    pub(super) config: config::LastKubelet,
    pub(super) publications: Publications,
}

/// What is carried from one reading of a kubelet to the next.
#[derive(Default)]
pub struct Notes {
    absences: Absences,
    /// The kubelet's last answer, for while a newer one is kept back.
    zones: Zones,
    /// `Some(None)` if the runtime has been asked, and could not tell.
    runtime_names_driver: Option<Option<bool>>,
    driver_question: Asked<Option<bool>>,
}

fn zones(allocatable: Option<&Allocatable>) -> Zones {
    let mut zones: Zones = cpusets::numa_nodes()
        .into_iter()
        .map(|(node, cpus)| (node, Zone { cpus, ..Zone::default() }))
        .collect();
    let Some(Allocatable { devices, cpu_ids, memory }) = allocatable else { return zones };
    let cpus = CpuSet::from_members(cpu_ids.iter().copied()).unwrap_or_default();
    let devices = devices.iter().map(|one| (&one.resource, one.ids.len() as u64, &one.near));
    let amounts = devices.chain(memory.iter().map(|one| (&one.kind, one.bytes, &one.near)));
    for (node, zone) in &mut zones {
        zone.allocatable
            .extend((!cpus.is_empty()).then(|| ("cpu".to_owned(), (&cpus & &zone.cpus).len() as u64)));
        for (resource, amount, near) in amounts.clone() {
            let Some(Near { nodes }) = near.as_ref().filter(|near| !near.nodes.is_empty()) else { continue };
            let total = zone.allocatable.entry(resource.clone()).or_default();
            if nodes.iter().any(|near| near.id == i64::from(*node)) {
                *total = total.saturating_add(amount);
            }
        }
    }
    zones
}

impl Kubelet {
    /// Whether the kubelet's allocatable amounts by NUMA node are of use.
    pub(super) fn needs_zones(&self) -> bool {
        let is_published = |snapshot: &Snapshot| {
            snapshot.topology.as_ref().is_some_and(|one| !one.published.zones.is_empty())
        };
        self.configuration.last_kubelet.running.policy().policy.as_deref() == Some("restricted")
            || self.api.as_ref().is_some_and(|api| is_published(&api.snapshot()))
    }

    /// While the kubelet's answer `is_awaited`, its last one stands.
    pub(super) fn setup(
        &mut self,
        files: &Files,
        allocatable: Option<&Allocatable>,
        is_awaited: bool,
    ) -> Setup {
        // The device manager listens only after the CPU and memory managers have accepted their checkpoints.
        let sockets =
            [self.plugin_dir.join("kubelet.sock"), "/var/lib/kubelet/device-plugins/kubelet.sock".into()];
        let up_at = sockets
            .iter()
            .flat_map(fs::metadata)
            .map(|socket| clock::modified(&socket))
            .max()
            .unwrap_or_default();
        let mut config =
            self.configuration.look(self.process.as_ref(), up_at, &self.root, self.server.as_ref());
        let saved = |path: std::path::PathBuf, policy: &String| SavedPolicy {
            file: path.display().to_string(),
            policy: policy.clone(),
        };
        let cpus = files.cpus.value.as_ref();
        config.cpu_checkpoint = cpus.map(|state| saved(self.cpu_path(), &state.policy));
        config.memory_checkpoint =
            files.mems.value.as_ref().map(|state| saved(self.memory_path(), &state.policy));
        let awaits_save = cpus.is_some_and(|state| self.add_saved_cpus(&mut config, state));
        let is_before_first_kubelet =
            self.process.is_none() && self.configuration.last_kubelet.running.started.is_zero();
        self.configuration.habits.apply(&mut config, |policy| {
            let saved =
                if policy == Key::CpuPolicy { self.cpu_file.modified } else { self.memory_file.modified };
            is_before_first_kubelet && saved.is_zero()
        });
        let awaits_runtime = self.leave_driver_to_runtime(&mut config);
        let limited = self.rate_limit.conclude(clock::now());

        let running = &self.configuration.last_kubelet.running;
        let mut setup = Setup {
            config,
            is_settling: self.configuration.is_settling()
                || awaits_save
                || awaits_runtime
                || (self.rate_limit.was_met() && limited.is_none()),
            policy: running.policy(),
            earlier_policy: running.earlier_policy.clone(),
            steady_since: up_at.max(self.device_file.modified),
            unchecked: self.configuration.unchecked().chain(limited).chain(self.claims.unchecked()).collect(),
            ..Setup::default()
        };
        let is_strict = matches!(setup.policy.policy.as_deref(), Some("restricted" | "single-numa-node"));
        if is_strict || self.needs_zones() {
            if allocatable.is_some()
                || !(is_awaited || self.rate_limit.was_met())
                || self.setup_notes.zones.is_empty()
            {
                self.setup_notes.zones = zones(allocatable);
            }
            setup.zones.clone_from(&self.setup_notes.zones);
        }
        if is_strict && setup.zones.len() > 1 {
            setup.placed = self.placed(files, running.policy_since);
        }
        self.add_api(&mut setup, files);
        setup
    }

    /// Returns whether the file is to be looked at again soon, since a save may be under way.
    fn add_saved_cpus(&mut self, config: &mut Config, state: &CpuState) -> bool {
        let all = state.all_cpus();
        let Some(online) = cpusets::online_cpus().filter(|_| !all.is_empty()) else { return false };
        let absent = &online - &all;
        let recent = self.setup_notes.absences.follow(&absent, self.cpu_file.modified, clock::now());
        config.cpus_in_transit.clone_from(&recent);
        if !absent.is_empty() {
            // Where this kubelet has had them, a save has failed if they stay away. That makes the ledger unusable.
            config.cpus_in_transit = &recent | &(&absent & &self.cpus_to_account_for());
        }
        // What it does not offer is reserved, though perhaps as an amount. CPUs can have come and gone since its
        // start, so the file is the better witness wherever that has the reserved ones.
        let names_cpus =
            config.on_disk.get(&Key::ReservedCpus).is_some_and(|setting| !setting.value.is_empty());
        if let Some(offered) = self.allocatable.as_ref().filter(|offered| names_cpus && !offered.is_empty()) {
            let known = if all.is_subset(offered) { &online } else { &all };
            config.running.entry(Key::ReservedCpus).or_insert_with(|| (known - offered).to_string());
        }
        config.saved_cpus = Some((state.shared_cpus.clone(), all));
        config.online = Some(online);
        !recent.is_empty()
    }

    /// A kubelet takes the cgroup driver from a runtime that names one, and its /configz may show either.
    /// Returns whether the runtime's first answer is still to come.
    pub(super) fn leave_driver_to_runtime(&mut self, config: &mut Config) -> bool {
        let both = config.on_disk.get(&Key::CgroupDriver).zip(config.running.get(&Key::CgroupDriver));
        let differs = both.is_some_and(|(on_disk, running)| on_disk.value != *running);
        let Some(socket) = differs.then(|| self.runtime_socket()).flatten() else { return false };
        let Notes { runtime_names_driver: known, driver_question: question, .. } = &mut self.setup_notes;
        *known = question.take().or(*known);
        if known.flatten().is_none() && !question.is_pending() && self.reconciler != Some(Reconciler::Down) {
            *question = Asked::new(async move { cri::names_cgroup_driver(&socket).await });
        }
        if known.flatten() != Some(false) {
            config.running.remove(&Key::CgroupDriver);
        }
        known.is_none() && question.is_pending()
    }

    fn placed(&self, files: &Files, policy_since: Time) -> BTreeMap<Holder, Placed> {
        let mut placed = BTreeMap::<_, Placed>::new();
        for entry in files.cpus.value.iter().flat_map(|state| &state.entries) {
            if let (Some(uid), Some(container)) = (&entry.pod_uid, &entry.container) {
                placed.entry(Holder::new(uid, container)).or_default().cpus = entry.cpus.clone();
            }
        }
        for entry in files.mems.value.iter().flat_map(|state| &state.entries) {
            let own = placed.entry(Holder::new(&entry.pod_uid, &entry.container)).or_default();
            (own.mems, own.bytes) = (entry.mems.clone(), entry.bytes.clone());
        }
        for entry in files.devices.value.iter().flat_map(|state| &state.entries) {
            let near =
                entry.near.iter().map(|(id, nodes)| ((entry.resource.clone(), id.clone()), nodes.clone()));
            placed.entry(Holder::new(&entry.pod_uid, &entry.container)).or_default().devices.extend(near);
        }
        // A pod's folder is made at its admission, and outlasts a reboot.
        for (holder, own) in &mut placed {
            let made =
                fs::metadata(self.root.join("pods").join(&*holder.group)).and_then(|folder| folder.created());
            own.predates_policy = made.is_ok_and(|made| clock::from_date(made) < policy_since);
        }
        placed
    }

    fn add_api(&mut self, setup: &mut Setup, files: &Files) {
        let Some(snapshot) = self.api.as_ref().map(|api| api.snapshot()) else { return };
        let registered = files.devices.value.iter().flat_map(|state| state.registered.keys());
        self.plugins_resources.extend(registered.cloned());
        let is_from_plugin = |resource: &str| self.plugins_resources.contains(resource);
        setup.pods = nature::of_pods(snapshot.pods.values(), || self.plugin_dirs());
        setup.follows_pods = snapshot.problem.is_none();
        setup.requests = pods::requests(snapshot.pods.values(), is_from_plugin);
        setup.rejected = pods::rejections(snapshot.pods.values());
        let is_current =
            |topology: &&Topology| snapshot.topology_problem.is_none() || **topology == Topology::default();
        setup.published =
            snapshot.topology.as_ref().filter(is_current).map(|topology| topology.published.clone());

        let published = setup.published.as_ref().map(|published| &published.policy);
        let known = &mut self.publications;
        if let Some(to) = published.filter(|policy| **policy != TopologyPolicy::default()) {
            let from = std::mem::replace(&mut known.last, to.clone());
            if from.contradicts(to) {
                known.shift = Some(PolicyShift {
                    from,
                    to: to.clone(),
                    at: clock::now(),
                    earlier_rejections: Default::default(),
                });
                known.awaits_pods = true;
            }
        }
        if let Some(shift) = known.shift.as_mut().filter(|_| known.awaits_pods) {
            let rejected = setup.rejected.iter().filter(|one| one.cause == RejectionCause::Topology);
            shift.earlier_rejections = rejected.map(|one| one.uid.clone()).collect();
            known.awaits_pods = snapshot.read_at.is_none() || snapshot.problem.is_some();
        }
        setup.shift.clone_from(&self.publications.shift);
        let gaps = [
            (
                "pods",
                "pods' specs and rejections, since the Kubernetes API cannot be read",
                &snapshot.problem,
            ),
            ("topology", "the published topology, since it cannot be read", &snapshot.topology_problem),
        ];
        setup.unchecked.extend(gaps.into_iter().filter_map(|(subject, what, why)| {
            Some((subject.to_owned(), format!("{what}: {}", why.as_ref()?)))
        }));
    }
}
