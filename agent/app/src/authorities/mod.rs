//! The authorities, one folder each. An authority yields a ledger, names for cgroups, and the files that make the ledger stale.

pub mod bundle;
pub mod cdi;
mod choice;
pub mod devices;
pub mod file;
pub mod koordinator;
pub mod kubelet;
pub mod nomad;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocguard_core::model::{Actor, CpuSet, Ledger, Mount, Setup, Time, Workload, WorkloadName};
use anyhow::Result;
use async_trait::async_trait;

pub use self::choice::{reconsider, start, unchecked};
use crate::clients::kubernetes::Server;
use crate::host::watch::{Watch, WatchedName};
use crate::settings::Settings;
use crate::starts::Starts;

/// Where several are on the node, the first is followed.
const KINDS: [&Kind; 3] = [&file::KIND, &kubelet::KIND, &nomad::KIND];

/// How an authority is found, and the terms on which it is followed.
pub struct Kind {
    /// Its row in `doctor`.
    pub name: &'static str,
    /// What a sentence calls it, such as "the kubelet".
    pub title: &'static str,
    /// What it calls its workloads, such as "pods".
    pub workloads: &'static str,
    /// Whether the settings say to follow it, whatever else is on the node.
    pub is_chosen: fn(&Settings) -> bool,
    /// Whether the settings or the environment point at it, though it may not run yet.
    pub is_hinted: fn(&Settings) -> bool,
    pub runs_here: fn(&Settings) -> bool,
    pub start: fn(&Settings) -> Result<Box<dyn Authority>>,
    /// Its ledger says which cgroups are workloads, so a new ledger can change that.
    pub names_by_ledger: bool,
    /// It applies its ledger itself, or has a runtime do so.
    pub has_own_writers: bool,
    /// A start that is refused is tried again, so one can be held until its devices are ready.
    pub can_hold_starts: bool,
    /// What has to be so before it vouches for a [`Reading`].
    pub proof: &'static str,
}

/// What a cgroup is to an authority.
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

/// An entry of the ledger that no cgroup matches.
pub struct Absent {
    pub name: String,
    pub description: String,
    /// It names something that is installed, so it is no typing error.
    pub is_stopped: bool,
}

/// The first four methods are all that an authority must have.
#[async_trait(?Send)]
pub trait Authority {
    fn kind(&self) -> &'static Kind;

    /// What was found, for people, or else what was looked for.
    fn describe(&self) -> Result<String>;

    /// Call `watch.settle()` before the files are read, so that a later change brings another reading.
    async fn read(&mut self, watch: &mut Watch, pace: Pace) -> Reading;

    /// Only if it `may_wait` can it ask a peer, such as the container runtime.
    async fn recognise(&mut self, cgroup_path: &str, may_wait: bool) -> Recognition;

    // How a change is noticed.

    /// Looks for the authority, and returns the files whose change makes the ledger stale. This comes before each read.
    fn locate(&mut self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Whether nothing of it has been seen, so that another authority may take its place.
    fn is_absent(&self) -> bool {
        false
    }

    /// Whether [`Self::recognise`] may answer differently since the last round.
    fn has_new_names(&mut self, _watch: &mut Watch) -> bool {
        false
    }

    /// Whether it stands by the last reading, where that is cheaper to ask than to read anew.
    async fn is_as_last_read(&mut self) -> bool {
        false
    }

    /// Returns when its API has something new for the next read.
    async fn api_changed(&mut self) {
        std::future::pending().await
    }

    /// Waits for its API's first answer, for a command that looks once and cannot catch up later.
    async fn wait_for_api(&mut self) {}

    /// Has its API read anew, since a verdict waits for that.
    fn read_afresh(&self) {}

    /// The files of its own configuration, whose writers are to be named.
    fn configuration_files(&self) -> Vec<WatchedName> {
        Vec::new()
    }

    fn note_configuration_write(&mut self, _name: &str, _writer: Actor) {}

    // What it remembers.

    /// This cgroup has been removed.
    fn forget(&mut self, _cgroup_path: &str) {}

    /// Takes in what earlier agents have seen.
    fn recall(&mut self, _starts: &Starts) {}

    /// What the next agent should know of it.
    fn starts(&self) -> Starts {
        Starts::default()
    }

    // What it does not cover.

    /// Promises that its ledger may lack, each with a name and why.
    fn unchecked(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// The entries of its ledger for whose name `has_cgroup` is false.
    fn absent_entries(&self, _has_cgroup: &dyn Fn(&str) -> bool) -> Vec<Absent> {
        Vec::new()
    }

    // Its runtime and its cluster.

    /// The CPUs that it last gave this cgroup, where that can be asked.
    async fn last_sent(&self, _cgroup_path: &str) -> Option<CpuSet> {
        None
    }

    async fn runtime_is_down(&self) -> bool {
        false
    }

    /// The Kubernetes API server that findings can be reported to.
    fn cluster(&self) -> Option<Server> {
        None
    }

    // Its plugins.

    /// The kubelet's root, and its folder for device plugins. A node under another authority may have a kubelet too.
    fn kubelet_folders(&self) -> (PathBuf, PathBuf) {
        (kubelet::DEFAULT_ROOT.into(), Path::new(kubelet::DEFAULT_ROOT).join("device-plugins"))
    }

    /// Other folders in which its plugins listen.
    fn socket_folders(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// What a path inside the workload of this cgroup is on the host.
    fn host_path(&self, _cgroup_path: &str, path: &Path) -> Option<PathBuf> {
        Some(path.to_owned())
    }

    /// The sets of mounts of which a plugin must have one. `None` if that is not known yet.
    fn promised_mounts(&self, _workload: &Workload) -> Option<Vec<Vec<Mount>>> {
        Some(Vec::new())
    }

    /// What the runtime was asked to mount, if its bundle was read.
    fn given_mounts(&self, _cgroup_path: &str) -> Option<&[Mount]> {
        None
    }

    /// The workload that this process is part of, where many tasks share one cgroup.
    fn member_of(&self, workload: &Workload, _pid: i32) -> Workload {
        workload.clone()
    }

    /// The first process of each plugin in such a cgroup.
    fn pooled_plugins(&self) -> Vec<i32> {
        Vec::new()
    }

    /// The name of a workload that may have gone before its ledger entry was read.
    fn latest_name(&self, workload: &Workload) -> Arc<WorkloadName> {
        workload.name.clone()
    }
}

impl dyn Authority {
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
}
