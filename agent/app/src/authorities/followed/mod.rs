//! The authorities that are followed on this node, as one.

mod choosing;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocguard_core::model::{AuthorityId, Time, Workload};
use anyhow::{Result, anyhow};
use futures_util::FutureExt;
use futures_util::future::select_all;

use super::devices::declared_stock;
use super::kind::Standing;
use super::{Authority, Coverage, KINDS, Kind, News, Pace, Reading, Recognition, Surroundings, kubelet};
use crate::clients::kubernetes::Server;
use crate::host::clock;
use crate::host::watch::{Watch, WatchedPaths};
use crate::starts::Starts;

/// A daemon's cgroup comes before the daemon. After this long, a cgroup that has led to no authority is no sign of one.
const DAEMONS_START: Duration = Duration::from_secs(60);

pub struct Authorities {
    /// The files of all of them.
    pub watch: Watch,
    surroundings: Surroundings,
    followed: BTreeMap<AuthorityId, Box<dyn Authority>>,
    /// The settings have chosen one, so only secondary ones are looked for.
    is_fixed: bool,
    /// There has been a sign of an authority that is not a secondary one.
    has_primary: bool,
    /// The authorities that are not followed, and of which a cgroup has been seen since they were last looked for.
    suspected: BTreeSet<AuthorityId>,
    /// By path, when a cgroup was first taken for a sign of a secondary authority.
    signs: BTreeMap<String, Time>,
    nri_plugins: Vec<String>,
    /// The authorities that are here and could not be started, each with why.
    failures: BTreeMap<AuthorityId, String>,
    /// An authority has been started since [`Self::take_new_names`] was last called.
    has_newcomer: bool,
    /// What earlier agents have seen, kept for an authority that comes later.
    recalled: Starts,
}

/// Reading their ledgers.
impl Authorities {
    pub fn ids(&self) -> impl Iterator<Item = AuthorityId> {
        self.followed.keys().copied()
    }

    pub fn kinds(&self) -> impl Iterator<Item = &'static Kind> {
        self.ids().map(Kind::of)
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Authority> {
        self.followed.values().map(|authority| &**authority)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Authority>> {
        self.followed.values_mut()
    }

    pub fn get(&self, id: AuthorityId) -> Option<&dyn Authority> {
        self.followed.get(&id).map(|authority| &**authority)
    }

    pub fn get_mut(&mut self, id: AuthorityId) -> Option<&mut Box<dyn Authority>> {
        self.followed.get_mut(&id)
    }

    /// The files whose change makes a ledger stale.
    pub fn locate(&mut self) -> Vec<PathBuf> {
        let mut files: Vec<_> = self.iter_mut().flat_map(|authority| authority.locate()).collect();
        let before = BTreeSet::from_iter(self.ids());
        self.reconsider();
        let newcomers = self.followed.iter_mut().filter(|(id, _)| !before.contains(id));
        files.extend(newcomers.flat_map(|(_, authority)| authority.locate()));
        self.drop_the_absent();
        files
    }

    /// Watches the ledgers' files as they are now.
    pub fn follow_files(&mut self) -> WatchedPaths {
        let files = self.locate();
        self.watch.follow_routes(&files)
    }

    pub fn read(&mut self, id: AuthorityId, pace: Pace) -> Reading {
        let kind = Kind::of(id);
        if kind.base.is_some() {
            self.show_bases();
        }
        let Some(authority) = self.followed.get_mut(&id) else { return Reading::default() };
        let mut reading = authority.read(&mut self.watch, pace);
        let (is_only_watched, ledger) = (self.is_only_watched(kind), &mut reading.ledger);
        (ledger.name, ledger.title) = (kind.name.to_owned(), kind.title.to_owned());
        (ledger.terms, ledger.is_only_watched) = (kind.terms, is_only_watched);
        if let Some(devices) = ledger.devices.value.as_mut().filter(|_| !is_only_watched) {
            devices.stock.extend(declared_stock(&self.surroundings.settings.managed_devices));
        }
        reading
    }

    /// Returns when a task of any authority has brought something.
    pub async fn news(&mut self) -> News {
        let never = std::future::pending().boxed_local();
        select_all(self.iter_mut().map(|authority| authority.news()).chain([never])).await.0
    }

    /// Whether each has answered or failed to, of those that no reading waits for.
    pub fn have_answered(&self) -> bool {
        self.iter().all(|authority| authority.has_answered())
    }

    /// Returns whether one of those was still to come, and news has come before the `deadline`.
    pub async fn wait_for_an_answer(&mut self, deadline: Time) -> bool {
        let rest = deadline.saturating_sub(clock::now());
        !self.have_answered() && !rest.is_zero() && tokio::time::timeout(rest, self.news()).await.is_ok()
    }

    /// Waits for the Kubernetes API's first answer, for a command that looks once and cannot catch up later.
    pub async fn wait_for_api(&self) {
        if let Some((_, api)) = self.surroundings.kubernetes() {
            api.clone().first_answer().await;
        }
    }

    /// Whether the Kubernetes API has listed the node's pods, or there is no API to ask.
    pub fn has_heard_api(&self) -> bool {
        self.surroundings
            .kubernetes()
            .is_none_or(|(_, api)| api.has_been_tried() && api.snapshot().read_at.is_some())
    }

    /// Reads each ledger once, and waits for the answers that this needs. It is for use outside the agent's rounds.
    pub async fn read_all(&mut self) -> Vec<(AuthorityId, Reading)> {
        self.follow_files();
        self.watch.settle();
        self.iter_mut().for_each(|authority| authority.ask());
        while self.iter_mut().any(|authority| authority.is_asking()) {
            self.news().await;
        }
        self.watch.has_changed();
        Vec::from_iter(self.ids()).into_iter().map(|id| (id, self.read(id, Pace::Thorough))).collect()
    }
}

/// Naming workloads.
impl Authorities {
    /// What a secondary authority runs inside another's workload is that workload's own business.
    pub fn recognise(&mut self, cgroup_path: &str, may_ask: bool, is_in_a_workload: bool) -> Recognition {
        let is_asked = |kind: &Kind| !(kind.is_secondary && is_in_a_workload);
        for (id, authority) in self.followed.iter_mut().filter(|(id, _)| is_asked(Kind::of(**id))) {
            match authority.recognise(cgroup_path, may_ask) {
                Recognition::NotAWorkload => {}
                Recognition::Unnamed => return Recognition::Unnamed,
                Recognition::Workload(mut workload) => {
                    workload.authority = *id;
                    self.disown(cgroup_path, Some(workload.authority));
                    let is_shown = |kind: &&Kind| {
                        (kind.is_shown_by)(&self.surroundings, &workload) && self.may_add(kind)
                    };
                    KINDS.into_iter().find(is_shown).into_iter().for_each(|kind| self.add(kind));
                    return Recognition::Workload(workload);
                }
            }
        }
        if is_in_a_workload {
            self.disown(cgroup_path, None);
        }
        let owners = KINDS
            .into_iter()
            .filter(|kind| is_asked(kind) && (kind.may_own)(cgroup_path) && self.may_add(kind));
        for kind in Vec::from_iter(owners) {
            let mut first_seen = || *self.signs.entry(cgroup_path.to_owned()).or_insert_with(clock::now);
            if !kind.is_secondary || clock::now() < first_seen() + DAEMONS_START {
                self.suspected.insert(kind.id());
            }
        }
        Recognition::NotAWorkload
    }

    /// This cgroup has been removed.
    pub fn forget(&mut self, cgroup_path: &str) {
        self.signs.remove(cgroup_path);
        self.iter_mut().for_each(|authority| authority.forget(cgroup_path));
    }

    /// A ledger file can come to name a cgroup that was a secondary authority's.
    fn disown(&mut self, cgroup_path: &str, owner: Option<AuthorityId>) {
        let others =
            self.followed.iter_mut().filter(|(id, _)| Kind::of(**id).is_secondary && Some(**id) != owner);
        others.for_each(|(_, authority)| authority.forget(cgroup_path));
    }

    /// Whether a reading is due to look for an authority that is not followed yet.
    pub fn suspects_another(&self) -> bool {
        !self.suspected.is_empty()
    }

    /// Whether cgroups may be recognised otherwise than at the last call.
    pub fn take_new_names(&mut self) -> bool {
        let has_newcomer = std::mem::take(&mut self.has_newcomer);
        self.iter_mut().fold(has_newcomer, |any, authority| authority.has_new_names() | any)
    }

    /// The workload that this process is part of, where many tasks share one cgroup.
    pub fn member_of(&self, workload: &Workload, pid: i32) -> Workload {
        let member = self.get(workload.authority).map(|authority| authority.member_of(workload, pid));
        member.map_or_else(|| workload.clone(), |member| Workload { authority: workload.authority, ..member })
    }
}

/// What they are, for people.
impl Authorities {
    /// What was found, or else what was looked for.
    pub fn describe(&self) -> Result<String> {
        let found: Vec<_> = self.iter().filter_map(|authority| authority.describe().ok()).collect();
        if found.is_empty() { Err(anyhow!(self.missing().join("; "))) } else { Ok(found.join(", and ")) }
    }

    /// What is checked of each secondary authority, and how far.
    pub fn coverage(&self) -> Vec<Coverage> {
        let coverage = |kind: &Kind| Coverage {
            name: kind.name.to_owned(),
            covers: kind.covers.to_owned(),
            is_only_watched: self.is_only_watched(kind),
        };
        self.kinds().filter(|kind| kind.is_secondary).map(coverage).collect()
    }

    /// What was looked for in vain, for each authority that is followed and cannot be found.
    pub fn missing(&self) -> Vec<String> {
        self.iter().filter_map(|authority| Some(authority.describe().err()?.to_string())).collect()
    }

    /// The promises that the ledgers may lack, each with a name and why.
    pub fn unchecked(&self, has_workloads: impl Fn(AuthorityId) -> bool) -> Vec<(&'static str, String)> {
        let why = |kind: &'static Kind| {
            let standing = Standing {
                is_followed: self.followed.contains_key(&kind.id()),
                has_workloads: kind.base.is_some_and(|base| has_workloads(Kind::id_of(base))),
            };
            let own = || (kind.unchecked)(&self.surroundings, standing);
            Some((kind.name, self.failures.get(&kind.id()).cloned().or_else(own)?))
        };
        KINDS.into_iter().filter_map(why).collect()
    }

    pub fn silent_peers(&self) -> Vec<&'static str> {
        self.iter().filter_map(|authority| authority.silent_peer()).collect()
    }

    /// Whether this user may not read a ledger, which is no fault of the node.
    pub fn is_denied(&mut self) -> bool {
        let is_denied = |path: &PathBuf| {
            crate::text::read(path).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
        };
        self.locate()
            .iter()
            .filter(|path| path.extension().is_none_or(|extension| extension != "sock"))
            .any(is_denied)
    }

    /// The Kubernetes API server that findings can be reported to.
    pub fn cluster(&self) -> Option<Server> {
        self.iter().find_map(|authority| authority.cluster())
    }

    /// The kubelet's root, and its folder for device plugins. A kubelet that is not followed may have plugins too.
    pub fn kubelet_folders(&self) -> (PathBuf, PathBuf) {
        let usual =
            || (kubelet::DEFAULT_ROOT.into(), Path::new(kubelet::DEFAULT_ROOT).join("device-plugins"));
        self.iter().find_map(|authority| authority.kubelet_folders()).unwrap_or_else(usual)
    }
}
