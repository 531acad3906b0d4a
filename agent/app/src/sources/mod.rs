//! The authorities. Each yields a ledger, names for cgroups, and the files that make the ledger stale.

pub mod cdi;
pub mod devices;
pub mod file;
pub mod koordinator;
pub mod kubelet;
mod watch;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use allocguard_core::model::{CpuSet, Ledger, Time, Workload};
use anyhow::Result;

use self::file::FileSource;
use self::koordinator::Koordinator;
use self::kubelet::Kubelet;
pub use self::watch::{TEMPORARIES, Watch, WatchedFile};
use crate::settings::Settings;

pub enum Source {
    Kubelet(Box<Kubelet>),
    File(Box<FileSource>),
}

/// What a cgroup is to a source.
pub enum Recognition {
    NotAWorkload,
    /// A container that cannot be named yet, and so cannot be judged.
    Unnamed,
    Workload(Box<Workload>),
}

pub struct Reading {
    pub ledger: Ledger,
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
            None => Self::Kubelet(Kubelet::new(settings)?.into()),
        })
    }

    /// Looks for the authority, and returns the files to watch. Call this before each read.
    pub fn locate(&mut self) -> Vec<PathBuf> {
        match self {
            Self::Kubelet(kubelet) => kubelet.locate(),
            Self::File(file) => file.locate(),
        }
    }

    pub async fn read(&mut self, watch: &mut Watch) -> Reading {
        match self {
            Self::Kubelet(kubelet) => kubelet.read(watch).await,
            Self::File(file) => file.read(watch),
        }
    }

    fn koordinator(&self) -> Option<&Koordinator> {
        match self {
            Self::Kubelet(kubelet) => kubelet.koordinator.as_ref(),
            Self::File(_) => None,
        }
    }

    /// Returns when an API has something new for the next read.
    pub async fn api_changed(&mut self) {
        if let Self::Kubelet(kubelet) = self
            && let Some(koordinator) = &mut kubelet.koordinator
        {
            return koordinator.api.changed().await;
        }
        std::future::pending().await
    }

    pub fn read_afresh(&self) {
        self.koordinator().inspect(|koordinator| koordinator.api.read_afresh());
    }

    /// Why there may be more promises than the ledger has.
    pub fn unchecked(&self) -> Option<String> {
        let Self::Kubelet(kubelet) = self else { return None };
        kubelet.koordinator.as_ref()?.unchecked(kubelet.has_containers())
    }

    /// Its root, and its folder for device plugins. A node with a ledger file may have a kubelet too.
    pub fn kubelet_folders(&self) -> (PathBuf, PathBuf) {
        match self {
            Self::Kubelet(kubelet) => kubelet.folders(),
            Self::File(_) => {
                (kubelet::DEFAULT_ROOT.into(), Path::new(kubelet::DEFAULT_ROOT).join("device-plugins"))
            }
        }
    }

    /// What a path of the workload in this cgroup, or else of a host process, is on the host.
    pub fn host_path(&self, workload: Option<&str>, path: &Path) -> Option<PathBuf> {
        match (self, workload) {
            (Self::Kubelet(kubelet), Some(cgroup_path)) => kubelet.host_path(cgroup_path, path),
            _ => Some(path.to_owned()),
        }
    }

    /// With `ask_runtime`, it may wait for the container runtime.
    pub async fn recognise(&mut self, cgroup_path: &str, ask_runtime: bool) -> Recognition {
        match self {
            Self::Kubelet(kubelet) => kubelet.recognise(cgroup_path, ask_runtime).await,
            Self::File(file) => file.recognise(cgroup_path),
        }
    }

    /// The CPUs that the orchestrator last gave this cgroup, where that can be asked.
    pub async fn last_sent(&self, cgroup_path: &str) -> Option<CpuSet> {
        match self {
            Self::Kubelet(kubelet) => kubelet.last_sent(cgroup_path).await,
            Self::File(_) => None,
        }
    }

    pub fn forget(&mut self, cgroup_path: &str) {
        if let Self::Kubelet(kubelet) = self {
            kubelet.forget(cgroup_path);
        }
    }

    /// By resource, when its plugin was first seen ready. An agent passes this on to the next.
    pub fn first_ready(&mut self) -> Option<&mut BTreeMap<String, Time>> {
        match self {
            Self::Kubelet(kubelet) => Some(&mut kubelet.readiness.first_ready),
            Self::File(_) => None,
        }
    }

    /// Whether the ledger itself says which cgroups are workloads, so that a new one changes the answer.
    pub fn names_by_ledger(&self) -> bool {
        matches!(self, Self::File(_))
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
            Self::File(file) => Ok(file.describe()),
        }
    }
}
