//! The authorities that are followed on this node, as one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use allocguard_core::model::{AuthorityId, Workload};
use anyhow::{Result, anyhow};
use futures_util::future::select_all;

use super::devices::declared_stock;
use super::kind::Standing;
use super::{Authority, KINDS, Kind, News, Pace, Reading, Recognition, Surroundings, kubelet};
use crate::clients::kubernetes::Server;
use crate::host::watch::{Watch, WatchedPaths};
use crate::settings::Settings;
use crate::starts::Starts;

pub struct Authorities {
    /// The files of all of them.
    pub watch: Watch,
    surroundings: Surroundings,
    followed: BTreeMap<AuthorityId, Box<dyn Authority>>,
    /// The settings have chosen one, so no other is looked for.
    is_fixed: bool,
    /// The authorities that are not followed, and of which a cgroup has been seen since they were last looked for.
    suspected: BTreeSet<AuthorityId>,
    /// The authorities that are here and could not be started, each with why.
    failures: BTreeMap<AuthorityId, String>,
    /// An authority has been started since [`Self::take_new_names`] was last called.
    has_newcomer: bool,
    /// What earlier agents have seen, kept for an authority that comes later.
    recalled: Starts,
}

/// Choosing whom to follow.
impl Authorities {
    /// With no sign of any authority, the agent waits for a kubelet.
    pub fn start(settings: &Settings) -> Result<Self> {
        let chosen = KINDS.into_iter().find(|kind| (kind.is_chosen)(settings));
        let (followed, suspected, failures) = Default::default();
        let (watch, surroundings, is_fixed) = (Watch::new()?, Surroundings::new(settings), chosen.is_some());
        let mut all = Self {
            watch,
            surroundings,
            followed,
            is_fixed,
            suspected,
            failures,
            has_newcomer: false,
            recalled: Starts::default(),
        };
        let mut independent = KINDS.into_iter().filter(|kind| kind.base.is_none());
        let is_first = |kind: &&Kind| (kind.is_hinted)(settings) || (kind.runs_here)(&all.surroundings);
        let first = chosen.or_else(|| independent.find(is_first)).unwrap_or(&kubelet::KIND);
        all.followed.insert(first.id(), (first.start)(&all.surroundings)?);
        for kind in
            KINDS.into_iter().filter(|kind| kind.base == Some(first.name) && (kind.is_hinted)(settings))
        {
            all.followed.insert(kind.id(), (kind.start)(&all.surroundings)?);
        }
        // The search for the first has passed over those before it in the list.
        all.suspected.extend(independent.map(Kind::id));
        Ok(all)
    }

    pub fn recall(&mut self, starts: &Starts) {
        self.iter_mut().for_each(|authority| authority.recall(starts));
        self.recalled.clone_from(starts);
    }

    /// What the next agent should know of the authorities.
    pub fn starts(&self) -> Starts {
        let mut starts = self.recalled.clone();
        self.iter().for_each(|authority| authority.pass_on(&mut starts));
        starts
    }

    /// Starts to follow the authorities that have come. An agent may well start before its orchestrator.
    fn reconsider(&mut self) {
        let is_waiting = self.followed.values().all(|authority| authority.is_absent());
        for kind in KINDS {
            let is_worth_asking = self.suspected.remove(&kind.id()) || is_waiting || kind.base.is_some();
            if is_worth_asking && self.may_add(kind) {
                match (kind.runs_here)(&self.surroundings) {
                    true => self.add(kind),
                    false => drop(self.failures.remove(&kind.id())),
                }
            }
        }
    }

    fn may_add(&self, kind: &Kind) -> bool {
        let has_base = kind.base.is_none_or(|base| self.followed.contains_key(&Kind::id_of(base)));
        !self.is_fixed && has_base && !self.followed.contains_key(&kind.id())
    }

    fn add(&mut self, kind: &Kind) {
        match (kind.start)(&self.surroundings) {
            Ok(mut authority) => {
                authority.recall(&self.recalled);
                tracing::info!("found {}", kind.title);
                self.failures.remove(&kind.id());
                self.followed.insert(kind.id(), authority);
                self.has_newcomer = true;
            }
            Err(error) => {
                let why = format!("the promises of {}, which cannot be followed: {error:#}", kind.title);
                if self.failures.insert(kind.id(), why.clone()).is_none() {
                    tracing::warn!("not checked: {why}");
                }
            }
        }
    }

    /// One that was only waited for gives way to one that is really here.
    fn drop_the_absent(&mut self) {
        let is_real = |(id, authority): (&AuthorityId, &dyn Authority)| {
            Kind::of(*id).base.is_none() && !authority.is_absent()
        };
        if self.followed.iter().map(|(id, authority)| (id, &**authority)).any(is_real) {
            let settings = &self.surroundings.settings;
            self.followed
                .retain(|id, authority| !authority.is_absent() || (Kind::of(*id).is_hinted)(settings));
            let ids = BTreeSet::from_iter(self.ids());
            self.followed
                .retain(|id, _| Kind::of(*id).base.is_none_or(|base| ids.contains(&Kind::id_of(base))));
        }
    }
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
        let Some(authority) = self.followed.get_mut(&id) else { return Reading::default() };
        let mut reading = authority.read(&mut self.watch, pace);
        (reading.ledger.title, reading.ledger.terms) = (Kind::of(id).title.to_owned(), Kind::of(id).terms);
        if let Some(devices) = &mut reading.ledger.devices.value {
            devices.stock.extend(declared_stock(&self.surroundings.settings.managed_devices));
        }
        reading
    }

    /// Returns when a task of any authority has brought something.
    pub async fn news(&mut self) -> News {
        select_all(self.iter_mut().map(|authority| authority.news())).await.0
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
    pub fn recognise(&mut self, cgroup_path: &str, may_ask: bool) -> Recognition {
        for (id, authority) in &mut self.followed {
            match authority.recognise(cgroup_path, may_ask) {
                Recognition::NotAWorkload => {}
                Recognition::Unnamed => return Recognition::Unnamed,
                Recognition::Workload(mut workload) => {
                    workload.authority = *id;
                    let is_shown = |kind: &&Kind| {
                        (kind.is_shown_by)(&self.surroundings, &workload) && self.may_add(kind)
                    };
                    KINDS.into_iter().find(is_shown).into_iter().for_each(|kind| self.add(kind));
                    return Recognition::Workload(workload);
                }
            }
        }
        let owners = KINDS.into_iter().filter(|kind| (kind.may_own)(cgroup_path) && self.may_add(kind));
        let owners: Vec<_> = owners.map(Kind::id).collect();
        self.suspected.extend(owners);
        Recognition::NotAWorkload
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

    /// What was looked for in vain, for each authority that is followed and cannot be found.
    pub fn missing(&self) -> Vec<String> {
        self.iter().filter_map(|authority| Some(authority.describe().err()?.to_string())).collect()
    }

    /// The promises that the ledgers may lack, each with a name and why.
    pub fn unchecked(&self, has_workloads: impl Fn(AuthorityId) -> bool) -> Vec<(&'static str, String)> {
        let why = |kind: &'static Kind| {
            let standing = Standing {
                is_followed: self.followed.contains_key(&kind.id()),
                has_workloads: has_workloads(Kind::id_of(kind.base.unwrap_or(kind.name))),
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
