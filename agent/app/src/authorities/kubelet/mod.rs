//! The kubelet as the authority: its state files, checked against its PodResources API.

mod absences;
mod agreement;
mod allocations;
mod authority;
pub mod checkpoint;
pub mod config;
mod csi;
mod device_part;
mod discovery;
mod naming;
mod pods;
mod questions;
mod readiness;
mod recheck;
mod setup;
mod sharing;
mod state_file;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocguard_core::model::{
    CpuLedger, CpuSet, DeviceLedger, Doubt, Holder, Ledger, Mount, Part, Reconciler, Role, Roster, Workload,
};
use anyhow::Result;

pub use self::authority::KIND;
use self::checkpoint::{Checkpoint, CpuState, DeviceState, DraState, MemoryState};
pub use self::discovery::DEFAULT_ROOT;
use self::discovery::{Config, KubeletProcess};
pub use self::setup::SetupMemory;
use self::state_file::StateFile;
use super::devices::Resolver;
use super::koordinator::{self, Koordinator};
use super::{Pace, Reading};
use crate::clients::cri;
use crate::clients::kubernetes::{Api, Server};
use crate::clients::pod_resources::Pod;
use crate::host::clock;
use crate::host::watch::{TEMPORARIES, Watch};
use crate::settings::Settings;

/// How often a read starts again because a file changed in the middle of it.
const READ_ATTEMPTS: u32 = 4;

struct Kubelet {
    fixed_root: Option<PathBuf>,
    root: PathBuf,
    /// It does not follow the root directory.
    plugin_dir: PathBuf,
    process: Option<KubeletProcess>,
    /// Of the last kubelet seen.
    config: Config,
    cpu_file: StateFile<CpuState>,
    memory_file: StateFile<MemoryState>,
    device_file: StateFile<DeviceState>,
    dra_file: StateFile<DraState>,
    last_cpus: Option<CpuLedger>,
    /// Saves of the CPU file since `last_cpus`, or `None` if they could not be counted.
    cpu_saves: Option<u64>,
    /// The CPU file was changed by something other than a save, and the kubelet has not agreed since.
    tampered: bool,
    /// The kubelet's memory has differed from the CPU file since `last_cpus`.
    save_failed: bool,
    /// By the kubelet's last answer: the CPUs that are returning, and how the file differs. Silence changes neither.
    last_word: (CpuSet, Option<String>),
    /// The last question to it failed, which has been logged.
    is_silent: bool,
    rate_limit: questions::RateLimit,
    /// How the device file differs, by the kubelet's last answer.
    device_disagreement: Option<String>,
    allocatable: Option<CpuSet>,
    roster: Option<Roster>,
    reconciler: Option<Reconciler>,
    /// Behind the last reading, if that was sound and no container has come or gone since.
    answers: Option<recheck::Answers>,
    /// By container id.
    containers: BTreeMap<String, Workload>,
    /// By container id.
    mounts: BTreeMap<String, Vec<Mount>>,
    configuration: config::Follower,
    publications: setup::Publications,
    setup_notes: setup::Notes,
    server: Option<Server>,
    api: Option<Api>,
    koordinator: Option<Koordinator>,
    resolver: Resolver,
    /// The device file as it was last looked up on the host, and the result.
    resolved: Option<(Arc<DeviceState>, DeviceLedger)>,
    /// The runtime's socket and the folders for plugins, kept from one container to the next.
    landmarks: Option<(Option<PathBuf>, Vec<PathBuf>)>,
    stock: allocations::Stock,
    sharing: sharing::Sharing,
    readiness: readiness::Readiness,
}

struct Files {
    cpus: Part<Arc<CpuState>>,
    mems: Part<Arc<MemoryState>>,
    devices: Part<Arc<DeviceState>>,
    claims: Part<Arc<DraState>>,
}

impl Kubelet {
    fn new(settings: &Settings) -> Result<Self> {
        let root = settings.kubelet_root.clone();
        let beside_root = root.as_ref().map(|root| root.join("device-plugins")).filter(|dir| dir.exists());
        let server = Server::find(settings.kubeconfig.as_deref(), &settings.node_name())?;
        Ok(Self {
            plugin_dir: settings
                .device_plugin_dir
                .clone()
                .or(beside_root)
                .unwrap_or_else(|| Path::new(DEFAULT_ROOT).join("device-plugins")),
            root: root.clone().unwrap_or_else(discovery::likely_root),
            fixed_root: root,
            process: None,
            config: Config::default(),
            cpu_file: StateFile::default(),
            memory_file: StateFile::default(),
            device_file: StateFile::default(),
            dra_file: StateFile::default(),
            last_cpus: None,
            cpu_saves: None,
            tampered: false,
            save_failed: false,
            last_word: Default::default(),
            is_silent: false,
            rate_limit: Default::default(),
            device_disagreement: None,
            allocatable: None,
            roster: None,
            reconciler: None,
            answers: None,
            containers: BTreeMap::new(),
            resolver: Resolver::new(settings.cdi_dirs()),
            resolved: None,
            landmarks: None,
            stock: Default::default(),
            sharing: Default::default(),
            readiness: Default::default(),
            mounts: BTreeMap::new(),
            configuration: config::Follower::new(
                settings.kubelet_config.as_ref().map(std::path::absolute).transpose()?,
            ),
            publications: Default::default(),
            setup_notes: Default::default(),
            koordinator: Koordinator::new(settings, server.as_ref().map(|server| &*server.node))?,
            api: server.clone().map(|server| Api::follow(server, koordinator::is_read)),
            server,
        })
    }

    fn has_containers(&self) -> bool {
        !self.containers.is_empty()
    }

    fn cpu_path(&self) -> PathBuf {
        self.root.join("cpu_manager_state")
    }

    fn memory_path(&self) -> PathBuf {
        self.root.join("memory_manager_state")
    }

    fn device_path(&self) -> PathBuf {
        self.plugin_dir.join("kubelet_internal_checkpoint")
    }

    fn dra_path(&self) -> PathBuf {
        self.root.join("dra_manager_state")
    }

    fn socket(&self) -> PathBuf {
        self.root.join("pod-resources/kubelet.sock")
    }

    fn runtime_socket(&self) -> Option<PathBuf> {
        self.config.runtime_socket()
    }

    /// The folders that only a plugin has reason to mount. Runtimes resolve links in a mount's source.
    fn plugin_dirs(&self) -> Vec<PathBuf> {
        let roots = [self.root.clone(), DEFAULT_ROOT.into()]
            .into_iter()
            .flat_map(|root| [root.join("plugins_registry"), root]);
        let named = roots.chain([self.plugin_dir.clone()]);
        let all = named.flat_map(|folder| [folder.canonicalize().ok(), Some(folder)]).flatten();
        BTreeSet::from_iter(all).into_iter().collect()
    }

    /// Asks the kubelet first: its answer waits for a save that is under way. If no file changes between
    /// that question and the end of the reading, both describe the same moment.
    async fn take_reading(&mut self, watch: &mut Watch, pace: Pace) -> Reading {
        // Only a node whose allocations are in the API has to wait for it.
        if let Some(api) =
            self.api.as_mut().filter(|_| self.koordinator.as_ref().is_some_and(|one| one.is_in_use))
        {
            api.first_answer().await;
        }
        let mut attempts = 1;
        let (answer, files, is_steady) = loop {
            watch.settle();
            let answer = self.ask().await;
            let files = self.read_files();
            let is_steady = !watch.has_changed();
            if is_steady || attempts == READ_ATTEMPTS {
                break (answer, files, is_steady);
            }
            attempts += 1;
        };
        let changes = watch.take_changes(&self.cpu_path());
        self.cpu_saves =
            self.cpu_saves.filter(|_| is_steady && !changes.unseen).map(|saves| saves + changes.saves);
        self.save_failed |= watch.take_changes(&self.root.join(TEMPORARIES)).tampered;
        self.tampered |= changes.tampered && self.process.is_some();
        self.note_reconciler(answer.is_some() || self.rate_limit.hid_pods).await;
        let pods = answer.filter(|_| is_steady);
        if let Some(pods) = &pods {
            self.roster = Some(agreement::roster(pods));
        }
        let health = (clock::now(), self.ask_health(&files.devices).await);
        let setup = self.setup(&files, health.1.as_ref()).await;
        let answers = pods.as_deref().map(|pods| recheck::Answers::of(pods, health.1.as_ref()));
        let answers = answers.filter(|_| !self.rate_limit.was_met());
        let mut ledger = Ledger {
            other_placer: files.claims.value.as_deref().and_then(allocations::cpu_driver),
            api: None,
            cpus: self.cpu_part(files.cpus, pods.as_deref()),
            mems: self.memory_part(files.mems),
            devices: self.device_part((files.devices, files.claims), pods.as_deref(), health, pace),
            roster: self.roster.clone(),
            reconciler: self.reconciler.unwrap_or_default(),
            grace: 2 * self.config.reconcile_period(),
        };
        let api = self.koordinator.as_mut().zip(self.api.as_ref()).and_then(|(koordinator, api)| {
            let read_at = koordinator.add_to(&mut ledger, &api.snapshot());
            if koordinator.is_in_use {
                api.treat_as_ledger();
            }
            read_at
        });
        let doubts = [&ledger.cpus.doubt, &ledger.mems.doubt, &ledger.devices.doubt];
        self.answers = answers.filter(|_| doubts.iter().all(|doubt| doubt.is_none()) && api.is_none());
        let changed_at = self.cpu_file.modified.max(self.device_file.modified).max(api.unwrap_or_default());
        Reading {
            ledger,
            setup: Some(setup),
            vouched: is_steady && (pods.is_some() || !self.is_present()),
            changed_at,
            api_read_at: api,
        }
    }

    fn read_files(&mut self) -> Files {
        let (cpus, mems, devices) = (self.cpu_path(), self.memory_path(), self.device_path());
        let claims = self.dra_path();
        Files {
            claims: self
                .dra_file
                .read(&claims, |file| if let Checkpoint::Dra(state) = file { Some(state) } else { None }),
            cpus: self
                .cpu_file
                .read(&cpus, |file| if let Checkpoint::Cpu(state) = file { Some(state) } else { None }),
            mems: self
                .memory_file
                .read(&mems, |file| if let Checkpoint::Memory(state) = file { Some(state) } else { None }),
            devices: self
                .device_file
                .read(&devices, |file| if let Checkpoint::Device(state) = file { Some(state) } else { None }),
        }
    }

    async fn note_reconciler(&mut self, answered: bool) {
        // With no trace of a kubelet there is no outage either: the files are all there is.
        let socket = std::fs::metadata(self.socket()).ok();
        let is_down = match self.runtime_socket() {
            _ if !answered => socket.is_some() || self.roster.is_some(),
            Some(runtime) => !cri::is_up(&runtime).await,
            None => false,
        };
        self.reconciler = Some(match self.reconciler {
            _ if is_down => Reconciler::Down,
            Some(Reconciler::Down) => Reconciler::UpSince(clock::now()),
            Some(up) => up,
            None => Reconciler::UpSince(socket.as_ref().map(clock::modified).unwrap_or_default()),
        });
    }

    /// Whether a kubelet is known to be there, though it may not have answered.
    fn is_present(&self) -> bool {
        self.process.is_some() || self.rate_limit.hid_pods
    }

    fn uids(&self) -> agreement::Uids<'_> {
        let mut uids = agreement::Uids::new();
        for Workload { name, .. } in self.containers.values() {
            if let (Some(namespace), Some(pod), Some(uid)) = (&name.namespace, &name.pod, &name.pod_uid) {
                uids.entry((namespace, pod)).or_default().insert(uid);
            }
        }
        uids
    }

    fn disagreement(&self, path: &Path, cause: String) -> Doubt {
        Doubt { patience: self.config.reconcile_period(), ..Doubt::new(path.display(), cause) }
    }

    /// With no kubelet to ask, as after its crash, these are at least the CPUs that it gave to containers.
    fn cpus_to_account_for(&self) -> CpuSet {
        self.allocatable.clone().unwrap_or_else(|| {
            let placed = self.containers.values().filter(|container| container.role == Role::Ordinary);
            CpuSet::union_of(placed.filter_map(|container| container.initial_cpus.as_ref()))
        })
    }

    fn cpu_part(&mut self, file: Part<Arc<CpuState>>, pods: Option<&[Pod]>) -> Part<CpuLedger> {
        let Some(state) = file.value else { return Part { value: None, doubt: file.doubt } };
        self.cpu_file.expected = state.policy == "static";
        if !self.cpu_file.expected {
            return Part::default();
        }
        let holder = |entry: &checkpoint::CpuEntry| {
            let by_id =
                entry.container_id.as_ref().and_then(|id| self.containers.get(id)).map(|found| &found.name);
            let (uid, name) =
                by_id.map_or((&entry.pod_uid, &entry.container), |name| (&name.pod_uid, &name.container));
            Holder::new(
                uid.as_ref().or(entry.container_id.as_ref()).map_or("", |uid| uid),
                name.as_deref().unwrap_or_default(),
            )
        };
        let exclusive: BTreeMap<_, _> =
            state.entries.iter().map(|entry| (holder(entry), entry.cpus.clone())).collect();
        let mut cpus = CpuLedger { pool: state.shared_cpus.clone(), exclusive, ..CpuLedger::default() };
        let last = self.last_cpus.take();
        let is_new = last.as_ref().is_some_and(|last| !cpus.allocates_as(last));
        cpus.follow(&last.unwrap_or_default(), self.cpu_saves.replace(0), self.cpu_file.modified);
        let accounted =
            CpuSet::union_of(cpus.exclusive.values().chain(state.pod_cpus.values()).chain([&cpus.pool]));
        let lost = &self.cpus_to_account_for() - &accounted;
        self.last_word = match (pods, self.is_present()) {
            (Some(pods), _) => {
                let uids = self.uids();
                let returning = agreement::returning_cpus(pods, &uids, &cpus.exclusive, &state.pod_cpus);
                (returning, agreement::cpu_disagreement(pods, &uids, &cpus))
            }
            (None, true) => (&self.last_word.0 - &cpus.pool, self.last_word.1.take().filter(|_| !is_new)),
            (None, false) => Default::default(),
        };
        let disagreement;
        (cpus.returning, disagreement) = self.last_word.clone();
        self.tampered &= self.process.is_some() && (pods.is_none() || disagreement.is_some());
        // Between the two saves of one change, CPUs are nowhere. If that lasts, the second has failed.
        let is_behind = disagreement.is_some() || (!lost.is_empty() && !is_new);
        if std::mem::replace(&mut self.save_failed, is_behind) || is_behind {
            cpus.note_failed_save(clock::now());
        }
        let path = self.cpu_path();
        let doubt = match disagreement {
            Some(cause) => Some(self.disagreement(&path, cause)),
            None if !lost.is_empty() => {
                Some(self.disagreement(&path, format!("CPUs {lost} are neither in the pool nor in an entry")))
            }
            None if accounted.is_empty() => Some(self.disagreement(&path, "it lists no CPUs".to_owned())),
            None if self.tampered => Some(
                self.disagreement(&path, "it was edited, and the kubelet has not confirmed it".to_owned()),
            ),
            None => None,
        };
        self.last_cpus = Some(cpus.clone());
        Part { value: Some(cpus), doubt }
    }

    fn memory_part(&mut self, file: Part<Arc<MemoryState>>) -> Part<BTreeMap<Holder, CpuSet>> {
        let value = file.value.map(|state| {
            self.memory_file.expected = !state.entries.is_empty();
            let placed = state.entries.iter().filter(|entry| !entry.mems.is_empty());
            placed.map(|entry| (Holder::new(&entry.pod_uid, &entry.container), entry.mems.clone())).collect()
        });
        Part { value, doubt: file.doubt }
    }
}
