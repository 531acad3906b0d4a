//! The authorities. Each yields a ledger, names for cgroups, and the files that make the ledger stale.

pub mod bundle;
pub mod cdi;
pub mod devices;
pub mod file;
pub mod koordinator;
pub mod kubelet;
pub mod nomad;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocguard_core::model::{CpuSet, Ledger, Mount, Role, Setup, Time, Workload, WorkloadName};
use anyhow::Result;

use self::file::FileSource;
use self::kubelet::Kubelet;
use self::nomad::Nomad;
use crate::clients::cri;
use crate::clients::nomad::LocalClient;
use crate::host::watch::Watch;
use crate::settings::Settings;

pub enum Source {
    Kubelet(Box<Kubelet>),
    Nomad(Box<Nomad>),
    File(Box<FileSource>),
}

/// What a cgroup is to a source.
pub enum Recognition {
    NotAWorkload,
    /// A container that cannot be named yet, and so cannot be judged.
    Unnamed,
    Workload(Box<Workload>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Thorough,
    /// Refusals wait for the reading, so what no changed file concerns may be taken over from the last.
    Urgent,
}

pub struct Reading {
    pub ledger: Ledger,
    pub setup: Option<Setup>,
    /// The authority stands behind it, so the kernel may refuse by it.
    pub vouched: bool,
    /// When a file behind it last changed.
    pub changed_at: Time,
    /// When the last full read of an API behind it began.
    pub api_read_at: Option<Time>,
}

impl Source {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(match &settings.ledger {
            Some(path) => Self::File(FileSource::new(std::path::absolute(path)?).into()),
            None if Self::is_nomads(settings) => Self::Nomad(Nomad::new(settings)?.into()),
            None => Self::Kubelet(Kubelet::new(settings)?.into()),
        })
    }

    fn is_nomads(settings: &Settings) -> bool {
        settings.nomad.unwrap_or_else(|| {
            settings.kubelet_root.is_none() && !Kubelet::runs_here() && Nomad::is_indicated()
        })
    }

    /// An agent that starts before its orchestrator waits for a kubelet, until a Nomad client comes instead.
    pub fn reconsider(&mut self, settings: &Settings) {
        if matches!(self, Self::Kubelet(kubelet) if kubelet.is_absent()) && Self::is_nomads(settings) {
            match Nomad::new(settings) {
                Ok(nomad) => {
                    tracing::info!("found a Nomad client");
                    *self = Self::Nomad(nomad.into());
                }
                Err(error) => tracing::warn!("cannot follow Nomad: {error:#}"),
            }
        }
    }

    /// Looks for the authority, and returns the files to watch. Call this before each read.
    pub fn locate(&mut self) -> Vec<PathBuf> {
        match self {
            Self::Kubelet(kubelet) => kubelet.locate(),
            Self::Nomad(_) => Vec::new(),
            Self::File(file) => file.locate(),
        }
    }

    pub async fn read(&mut self, watch: &mut Watch, pace: Pace) -> Reading {
        match self {
            Self::Kubelet(kubelet) => kubelet.read(watch, pace).await,
            Self::Nomad(nomad) => {
                // It has no files, but the source before it may have had a change waiting.
                watch.settle();
                nomad.read().await
            }
            Self::File(file) => file.read(watch).await,
        }
    }

    /// Returns when an API has something new for the next read.
    pub async fn api_changed(&mut self) {
        match self {
            Self::Kubelet(kubelet) => {
                if let Some(api) = &mut kubelet.api {
                    return api.changed().await;
                }
            }
            Self::Nomad(nomad) => return nomad.api.changed().await,
            Self::File(_) => {}
        }
        std::future::pending().await
    }

    /// For a command that looks once, and so cannot catch up with an API later.
    pub async fn wait_for_api(&mut self) {
        if let Some(api) = self.kubelet().and_then(|kubelet| kubelet.api.as_mut()) {
            api.first_answer().await;
        }
    }

    pub fn kubelet(&mut self) -> Option<&mut Kubelet> {
        if let Self::Kubelet(kubelet) = self { Some(kubelet) } else { None }
    }

    pub fn read_afresh(&self) {
        match self {
            Self::Kubelet(kubelet) if let Some(api) = &kubelet.api => api.read_afresh(),
            Self::Nomad(nomad) => nomad.api.read_afresh(),
            _ => {}
        }
    }

    /// The authorities that may have made more promises than the ledger has, each with why.
    pub fn unchecked(&self, settings: &Settings) -> Vec<(&'static str, String)> {
        let Self::Kubelet(kubelet) = self else {
            let has_pods = matches!(self, Self::Nomad(_)) && settings.nomad.is_none() && Kubelet::runs_here();
            let why = "the kubelet's pods, since Nomad is the source; see --nomad";
            return Vec::from_iter(has_pods.then(|| ("kubelet", why.to_owned())));
        };
        let koordinator = kubelet.unchecked_koordinator();
        let has_nomad = settings.nomad.is_none() && LocalClient::find().is_some();
        let nomad =
            has_nomad.then(|| "Nomad's tasks, since the kubelet is the source; see --nomad".to_owned());
        [("koordinator", koordinator), ("nomad", nomad)]
            .into_iter()
            .filter_map(|(name, why)| Some((name, why?)))
            .collect()
    }

    /// Its root, and its folder for device plugins. A node with a ledger file may have a kubelet too.
    pub fn kubelet_folders(&self) -> (PathBuf, PathBuf) {
        match self {
            Self::Kubelet(kubelet) => kubelet.folders(),
            _ => (kubelet::DEFAULT_ROOT.into(), Path::new(kubelet::DEFAULT_ROOT).join("device-plugins")),
        }
    }

    /// What a path of the workload in this cgroup, or else of a host process, is on the host.
    pub fn host_path(&self, workload: Option<&str>, path: &Path) -> Option<PathBuf> {
        match (self, workload) {
            (Self::Kubelet(kubelet), Some(cgroup_path)) => {
                bundle::host_path(kubelet.given_mounts(cgroup_path)?, path)
            }
            (Self::Nomad(nomad), Some(cgroup_path)) => nomad.host_path(cgroup_path, path),
            _ => Some(path.to_owned()),
        }
    }

    /// The workload that this process is part of. On cgroup v1 many tasks share the pool's cgroup.
    pub fn member_of(&self, workload: &Workload, pid: i32) -> Workload {
        let member = match self {
            Self::Nomad(nomad) if workload.role == Role::Pool => nomad.member_of(workload, pid),
            _ => None,
        };
        member.unwrap_or_else(|| workload.clone())
    }

    /// The first process of each plugin in that cgroup.
    pub fn pooled_plugins(&self) -> Vec<i32> {
        if let Self::Nomad(nomad) = self { nomad.pooled_plugins() } else { Vec::new() }
    }

    /// The folders of Nomad's CSI plugins.
    pub fn nomad_folders(&self) -> Vec<PathBuf> {
        if let Self::Nomad(nomad) = self { nomad.socket_folders() } else { Vec::new() }
    }

    /// The sets of mounts of which a plugin must have one. `None` if that is not known yet.
    pub fn promised_mounts(&self, workload: &Workload) -> Option<Vec<Vec<Mount>>> {
        match self {
            Self::Nomad(nomad) if workload.name.task.is_some() => nomad.promised_mounts(&workload.holder),
            Self::Kubelet(kubelet) => {
                let mounts = kubelet.promised_mounts(workload.name.cgroup.as_ref()?);
                Some(if mounts.is_empty() { Vec::new() } else { vec![mounts] })
            }
            _ => Some(Vec::new()),
        }
    }

    /// What the runtime was asked to mount, if its bundle was read.
    pub fn given_mounts(&self, cgroup_path: &str) -> Option<&[Mount]> {
        match self {
            Self::Kubelet(kubelet) => kubelet.given_mounts(cgroup_path).filter(|mounts| !mounts.is_empty()),
            Self::Nomad(nomad) => nomad.given_mounts(cgroup_path),
            Self::File(_) => None,
        }
    }

    /// The name of a workload that may have gone before its ledger entry was read.
    pub fn latest_name(&self, workload: &Workload) -> Arc<WorkloadName> {
        let (Self::Nomad(nomad), WorkloadName { cgroup, container_id, .. }) =
            (self, (*workload.name).clone())
        else {
            return workload.name.clone();
        };
        Arc::new(WorkloadName { cgroup, container_id, ..nomad.name(&workload.holder) })
    }

    /// With `ask_runtime`, it may wait for the container runtime.
    pub async fn recognise(&mut self, cgroup_path: &str, ask_runtime: bool) -> Recognition {
        match self {
            Self::Kubelet(kubelet) => kubelet.recognise(cgroup_path, ask_runtime).await,
            Self::Nomad(nomad) => nomad.recognise(cgroup_path),
            Self::File(file) => file.recognise(cgroup_path),
        }
    }

    /// The CPUs that the orchestrator last gave this cgroup, where that can be asked.
    pub async fn last_sent(&self, cgroup_path: &str) -> Option<CpuSet> {
        match self {
            Self::Kubelet(kubelet) => kubelet.last_sent(cgroup_path).await,
            _ => None,
        }
    }

    pub async fn runtime_is_down(&self) -> bool {
        let Self::Kubelet(kubelet) = self else { return false };
        let Some(socket) = kubelet.runtime_socket() else { return true };
        !cri::is_up(&socket).await
    }

    /// The entries of a ledger file for which `has_cgroup` is false.
    pub fn absent_entries(&self, has_cgroup: impl Fn(&str) -> bool) -> Vec<file::Absent> {
        if let Self::File(file) = self { file.absent(has_cgroup) } else { Vec::new() }
    }

    pub fn forget(&mut self, cgroup_path: &str) {
        match self {
            Self::Kubelet(kubelet) => kubelet.forget(cgroup_path),
            Self::Nomad(nomad) => nomad.forget(cgroup_path),
            Self::File(_) => {}
        }
    }

    /// Whether the ledger itself says which cgroups are workloads, so that a new one changes the answer.
    pub fn names_by_ledger(&self) -> bool {
        !matches!(self, Self::Kubelet(_))
    }

    /// Whether that answer may have changed since the last round.
    pub fn has_new_names(&mut self, watch: &mut Watch) -> bool {
        match self {
            Self::Kubelet(_) => false,
            Self::Nomad(nomad) => nomad.has_new_names(),
            Self::File(_) => {
                watch.check_routes();
                watch.has_changed()
            }
        }
    }

    /// Whether this user may not read the ledger, which is no fault of the node.
    pub fn is_denied(&mut self) -> bool {
        let denied = |path: &PathBuf| {
            crate::text::read(path).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
        };
        self.locate()
            .iter()
            .filter(|path| path.extension().is_none_or(|extension| extension != "sock"))
            .any(denied)
    }

    /// What was found, for people, or else what was looked for.
    pub fn describe(&self) -> Result<String> {
        match self {
            Self::Kubelet(kubelet) => kubelet.describe(),
            Self::Nomad(nomad) => nomad.describe(),
            Self::File(file) => Ok(file.describe()),
        }
    }
}
