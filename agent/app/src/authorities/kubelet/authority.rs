//! What the rest of the agent asks of the kubelet.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use allocguard_core::model::{Actor, CpuSet, Mount, Reconciler, Terms, Workload};
use anyhow::{Result, ensure};
use async_trait::async_trait;

use super::discovery::KubeletProcess;
use super::naming::{self, ContainerCgroup};
use super::{Kubelet, SetupHistory};
use crate::authorities::{Authority, Kind, News, Pace, Reading, Recognition, bundle};
use crate::clients::cri;
use crate::clients::kubernetes::Server;
use crate::host::watch::{TEMPORARIES, Watch, WatchedName};
use crate::starts::Starts;

pub const KIND: Kind = Kind {
    name: "kubelet",
    title: "the kubelet",
    start: |surroundings| Ok(Box::new(Kubelet::new(surroundings)?)),
    runs_here: |_| KubeletProcess::find().is_some(),
    is_hinted: |settings| settings.kubelet_root.is_some(),
    may_own: |path| path.contains("kubepods"),
    units: &UNITS,
    terms: Terms { entries_are_for_life: true, pins_at_creation: true, is_open_to_nri: true, ..Terms::NONE },
    can_hold_starts: true,
    proof: "its PodResources API answers",
    ..Kind::USUAL
};

const UNITS: [&str; 7] = [
    "kubelet.service",
    "k3s.service",
    "k3s-agent.service",
    "rke2-server.service",
    "rke2-agent.service",
    "k0sworker.service",
    "snap.microk8s.daemon-kubelite.service",
];

#[async_trait(?Send)]
impl Authority for Kubelet {
    fn describe(&self) -> Result<String> {
        let root = self.root.display();
        match &self.process {
            Some(process) => Ok(format!("kubelet, pid {}, in {root}", process.pid)),
            None => {
                let found = self.cpu_file.exists
                    || self.memory_file.exists
                    || self.device_file.exists
                    || self.dra_file.exists;
                ensure!(
                    found,
                    "no kubelet runs, {root} holds no state and no other authority runs; give --kubelet-root, NOMAD_ADDR or --ledger"
                );
                Ok(format!("state files in {root}, with no kubelet running"))
            }
        }
    }

    fn read(&mut self, watch: &mut Watch, pace: Pace) -> Reading {
        self.take_reading(watch, pace)
    }

    fn recognise(&mut self, cgroup_path: &str, may_ask: bool) -> Recognition {
        let unplaced = |containers: &BTreeMap<_, _>| naming::unplaced(cgroup_path, containers.values());
        let Some(cgroup) = ContainerCgroup::parse(cgroup_path) else {
            return unplaced(&self.containers);
        };
        let (socket, folders) =
            self.landmarks.take().unwrap_or_else(|| (self.runtime_socket(), self.plugin_dirs()));
        let workload = match (cgroup.read_bundle(socket.as_deref(), &folders), &socket) {
            (None, Some(socket)) if may_ask && self.reconciler != Some(Reconciler::Down) => {
                match self.runtime.name(&cgroup, socket, &folders) {
                    Err(naming::Unnamed::Denied) => return unplaced(&self.containers),
                    answer => answer.ok().map(|found| (found, Vec::new())),
                }
            }
            (workload, _) => workload,
        };
        self.landmarks = workload.is_some().then_some((socket, folders));
        let Some((mut workload, mounts)) = workload else { return Recognition::Unnamed };
        // A pod can name any CPUs there, so only those count that the kubelet never hands out.
        if let Some(allocatable) = &self.allocatable {
            workload.added_cpus = &workload.added_cpus - allocatable;
        }
        (self.answers, self.uids) = Default::default();
        self.mounts.insert(cgroup.id.to_owned(), mounts);
        self.containers.insert(cgroup.id.to_owned(), workload.clone());
        Recognition::Workload(workload.into())
    }

    fn locate(&mut self) -> Vec<PathBuf> {
        self.landmarks = None;
        if !self.process.as_ref().is_some_and(KubeletProcess::is_alive) {
            let restarted = self.process.is_some();
            self.process = KubeletProcess::find();
            if let Some(process) = &self.process {
                self.root = self.fixed_root.clone().unwrap_or_else(|| process.root());
                self.config = process.config();
                self.allocatable = None;
                self.setup_notes = Default::default();
                tracing::info!("found a kubelet, pid {}, with root {}", process.pid, self.root.display());
            }
            if restarted {
                self.reconciler = Some(Reconciler::Down);
            }
        }
        // A starting kubelet makes its socket anew. A save begins with a temporary file, named with a dot.
        let temporaries = [&self.root, &self.plugin_dir].map(|dir| dir.join(TEMPORARIES));
        [self.cpu_path(), self.memory_path(), self.device_path(), self.dra_path(), self.socket()]
            .into_iter()
            .chain(temporaries)
            .collect()
    }

    /// Whether neither a kubelet nor a pod has been seen.
    fn is_absent(&mut self) -> bool {
        self.process.is_none() && self.roster.is_none() && !self.has_containers()
    }

    /// The files are read before the kubelet is asked. A save that is under way ends before its answer, and so is noticed.
    fn ask(&mut self) {
        self.files = self.read_files();
        self.claims.ask(self.server.as_ref(), &self.root, self.files.claims.value.as_deref());
        self.put_question();
    }

    fn ask_again(&mut self) {
        self.put_question_again();
    }

    fn is_asking(&mut self) -> bool {
        self.question.is_pending() || self.runtime.awaits_first_answer() || self.claims.is_asking()
    }

    fn is_as_last_read(&mut self) -> bool {
        self.answers_as_before() && self.resolver.is_host_unchanged()
    }

    fn is_naming(&self) -> bool {
        self.runtime.is_naming()
    }

    async fn news(&mut self) -> News {
        let api_changed = async {
            match &mut self.api {
                Some(api) => api.changed().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = self.question.arrival() => News::Answer,
            news = self.runtime.news() => news,
            () = api_changed => News::Change,
            () = self.claims.changed() => News::Change,
        }
    }

    fn configuration_files(&self) -> Vec<WatchedName> {
        self.configuration.watched()
    }

    fn note_configuration_write(&mut self, name: &str, writer: Actor) {
        self.configuration.note_write(name, writer);
    }

    fn places_containers(&self) -> bool {
        self.cpu_file.expected
    }

    fn containers(&self) -> Vec<(&str, &Workload)> {
        self.containers.iter().map(|(id, workload)| (&**id, workload)).collect()
    }

    fn bundle_of(&self, container: &Workload) -> Option<bundle::Bundle> {
        let cgroup = ContainerCgroup::parse(container.name.cgroup.as_ref()?)?;
        Some(bundle::Bundle::read(cgroup.bundles(self.runtime_socket().as_deref()))?.0)
    }

    fn forget(&mut self, cgroup_path: &str) {
        if let Some(cgroup) = ContainerCgroup::parse(cgroup_path) {
            (self.answers, self.uids) = Default::default();
            self.containers.remove(cgroup.id);
            self.mounts.remove(cgroup.id);
            self.runtime.forget(cgroup.id);
        }
    }

    fn recall(&mut self, Starts { first_ready, setup, .. }: &Starts) {
        self.readiness.first_ready.clone_from(first_ready);
        (self.configuration.last_kubelet, self.publications) =
            (setup.config.clone(), setup.publications.clone());
    }

    fn pass_on(&self, starts: &mut Starts) {
        starts.first_ready.clone_from(&self.readiness.first_ready);
        starts.setup = SetupHistory {
            config: self.configuration.last_kubelet.clone(),
            publications: self.publications.clone(),
        };
    }

    fn silent_peer(&self) -> Option<&'static str> {
        let who =
            if self.runtime.is_down() && !self.is_silent { "the container runtime" } else { KIND.title };
        (self.reconciler == Some(Reconciler::Down)).then_some(who)
    }

    /// The CPUs that the kubelet last sent for this cgroup, by the runtime's account.
    async fn last_sent(&self, cgroup_path: &str) -> Option<CpuSet> {
        let container =
            cri::container(&self.runtime_socket()?, ContainerCgroup::parse(cgroup_path)?.id).await.ok()?;
        container.cpus()?.parse().ok().filter(|cpus: &CpuSet| !cpus.is_empty())
    }

    async fn runtime_is_down(&self) -> bool {
        let Some(socket) = self.runtime_socket() else { return true };
        !cri::is_up(&socket).await
    }

    fn cluster(&self) -> Option<Server> {
        self.server.clone()
    }

    fn kubelet_folders(&self) -> Option<(PathBuf, PathBuf)> {
        Some((self.root.clone(), self.plugin_dir.clone()))
    }

    fn host_path(&self, cgroup_path: &str, path: &Path) -> Option<PathBuf> {
        bundle::host_path(self.bundles_mounts(cgroup_path)?, path)
    }

    fn promised_mounts(&self, workload: &Workload) -> Option<Vec<Vec<Mount>>> {
        let mounts = self.plugins_mounts(workload.name.cgroup.as_ref()?);
        Some(if mounts.is_empty() { Vec::new() } else { vec![mounts] })
    }

    fn given_mounts(&self, cgroup_path: &str) -> Option<&[Mount]> {
        self.bundles_mounts(cgroup_path).filter(|mounts| !mounts.is_empty())
    }
}
