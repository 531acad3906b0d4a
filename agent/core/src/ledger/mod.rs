//! The ledgers of all the node's authorities, and how far each can be believed.
//!
//! Each workload is judged by one ledger, so a doubt about one authority leaves the others' workloads guarded.

mod change;
mod current;
mod disputes;
mod overlaps;
mod overlay;
pub mod rules;
mod saves;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use self::change::{Change, differences};
pub use self::current::{Confirmation, CurrentLedger};
use self::rules::unusable;
pub use self::saves::{Answer, SavedCpus, Saves};
pub use self::tasks::PASSING;
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::model::{
    AuthorityId, CpuSet, Event, EventKind, Fault, Holder, Ledger, Time, Workload, WorkloadName,
};
use crate::workloads::{Tracked, Workloads};

#[derive(Default)]
pub struct Ledgers {
    /// In the order of their authorities' ids. An overlay is here as it comes out when joined with its base.
    all: Vec<CurrentLedger>,
    /// Stands in for a ledger that has not been read.
    none: CurrentLedger,
    /// Each overlay as its authority gave it.
    overlays: BTreeMap<AuthorityId, Ledger>,
    /// Every CPU that some authority gives to someone alone.
    pub exclusive: CpuSet,
    /// The same, without the authorities that are only watched.
    pub exclusive_in_force: CpuSet,
    /// The CPUs that are offline or shared on purpose.
    pub ignored: CpuSet,
    /// The CPUs about which two authorities disagree. No repair moves a workload onto one.
    pub contested: CpuSet,
    /// By file: since when it has been in doubt, and whether that has been reported.
    doubts: BTreeMap<String, (Time, bool)>,
}

impl Ledgers {
    pub fn iter(&self) -> impl Iterator<Item = &CurrentLedger> + Clone {
        self.all.iter()
    }

    pub fn get(&self, authority: AuthorityId) -> &CurrentLedger {
        self.all.iter().find(|ledger| ledger.authority == authority).unwrap_or(&self.none)
    }

    pub fn get_mut(&mut self, authority: AuthorityId) -> &mut CurrentLedger {
        let place = self.all.partition_point(|ledger| ledger.authority < authority);
        if self.all.get(place).is_none_or(|ledger| ledger.authority != authority) {
            self.all.insert(place, CurrentLedger::new(authority));
        }
        &mut self.all[place]
    }

    /// The ledger of the authority that lays its claims over this one's.
    pub fn overlay_on(&self, base: AuthorityId) -> Option<&CurrentLedger> {
        self.all.iter().find(|ledger| ledger.base == Some(base))
    }

    /// Whether an API can promise this ledger's workloads something new at any time, which the kernel would not see.
    pub fn is_under_an_api(&self, ledger: &CurrentLedger) -> bool {
        ledger.api.is_some() || self.overlay_on(ledger.authority).is_some()
    }

    /// Parts of the names of the plugin that places this ledger's workloads, if its allocations are read.
    pub fn placer_read_for(&self, ledger: &CurrentLedger) -> &[String] {
        let base = ledger.base.unwrap_or(ledger.authority);
        let mut overlays = self.overlays.values().filter_map(|own| own.overlay.as_ref());
        overlays.find(|overlay| overlay.base == base).map_or(&[], |overlay| &overlay.placer)
    }

    /// Whether the first of two authorities that promise one thing has to leave the guarding of it to the second.
    pub fn yields(&self, first: AuthorityId, second: AuthorityId) -> bool {
        self.get(first).is_only_watched && !self.get(second).is_only_watched
    }

    /// The authority by whose ledger this workload is judged.
    pub fn judge_of(&self, workload: &Workload) -> AuthorityId {
        let overlay = self.overlay_on(workload.authority);
        let claiming = overlay.filter(|overlay| !overlay.left_to_base.contains(&workload.holder.group));
        claiming.map_or(workload.authority, |overlay| overlay.authority)
    }

    /// Takes in what an authority has now. Returns the ledgers that this has changed.
    pub fn replace(&mut self, authority: AuthorityId, ledger: Ledger, online: &CpuSet) -> Vec<Change> {
        if let Some(base) = ledger.overlay.as_ref().map(|overlay| overlay.base) {
            if self.overlays.get(&authority) == Some(&ledger) {
                return Vec::new();
            }
            self.overlays.insert(authority, ledger);
            // The base's own ledger is the same, but it may judge other workloads than before.
            let earlier = self.get(base).last_cpus().cloned();
            let joined = self.join_overlays(online);
            return [Change { authority: base, earlier, groups: None, pods: Some(Vec::new()) }]
                .into_iter()
                .chain(joined)
                .collect();
        }
        let current = self.get_mut(authority);
        if ledger == **current {
            return Vec::new();
        }
        current.confirmation.withdraw();
        let change = current.replace(ledger);
        [change].into_iter().chain(self.join_overlays(online)).collect()
    }

    /// Forgets an authority that has no workloads.
    pub fn remove(&mut self, authority: AuthorityId) {
        self.all.retain(|ledger| ledger.authority != authority);
        self.overlays.remove(&authority);
    }

    /// An overlay rests on its base, so it is confirmed when that is.
    pub fn confirm(&mut self, authority: AuthorityId, change: impl Fn(&mut Confirmation)) {
        let rests_on_it = |ledger: &&mut CurrentLedger| ledger.base.unwrap_or(ledger.authority) == authority;
        self.all.iter_mut().filter(rests_on_it).for_each(|ledger| change(&mut ledger.confirmation));
    }

    /// The files of an authority that is down are confirmed too, but that is no word from it.
    pub fn hear(&mut self, authority: AuthorityId, at: Time) {
        if !self.get(authority).is_outage() {
            self.confirm(authority, |confirmation| confirmation.heard_at = Some(at));
        }
    }

    /// The generation for which the kernel may refuse. The kernel finds it stale unless all that are confirmed agree on it.
    pub fn generation(&self) -> Option<u64> {
        let in_force = self.all.iter().filter(|ledger| !ledger.is_only_watched);
        in_force.filter_map(|ledger| ledger.confirmation.generation).min()
    }

    /// Whether this ledger has to be kept out of the kernel's policy, because that is armed for the others.
    pub fn is_left_behind(&self, ledger: &CurrentLedger) -> bool {
        ledger.confirmation.generation.is_none() && self.generation().is_some()
    }

    /// Call this whenever a ledger or the `online` CPUs have changed.
    pub fn sum_up(&mut self, online: &CpuSet, shared_on_purpose: &CpuSet) {
        // An overlay has those of its base's entries that count, unless it is in doubt and so out of date.
        let is_superseded = |ledger: &CurrentLedger| {
            self.overlay_on(ledger.authority).is_some_and(|one| one.cpus.value.is_some())
        };
        let counted = self.all.iter().filter(|ledger| !is_superseded(ledger));
        let in_force = counted.clone().filter(|ledger| !ledger.is_only_watched);
        let in_force = CpuSet::union_of(in_force.map(|ledger| &ledger.exclusive));
        self.exclusive = CpuSet::union_of(counted.map(|ledger| &ledger.exclusive));
        self.exclusive_in_force = in_force;
        let parts = self.all.iter().filter_map(CurrentLedger::last_cpus);
        let shared = parts.flat_map(|cpus| cpus.pins.values().map(|pin| &pin.most).chain([&cpus.pool]));
        self.ignored = &(&CpuSet::union_of(shared.chain([&self.exclusive])) - online) | shared_on_purpose;
        for ledger in &mut self.all {
            ledger.ignored = &self.ignored | &ledger.disputed_cpus();
        }
    }

    /// Each part's name, and whether it can be believed of every authority.
    pub fn parts(&self) -> [(&'static str, bool); 3] {
        let all = |is_trusted: fn(&CurrentLedger) -> bool| self.all.iter().all(is_trusted);
        [
            ("cpus", all(|one| one.cpu_doubts().next().is_none() && !one.is_contradictory)),
            ("memory", all(|one| one.mems.doubt.is_none())),
            ("devices", all(|one| one.device_doubts().next().is_none())),
        ]
    }

    pub fn is_orchestrators_agent(&self, holder: &Holder) -> bool {
        self.all.iter().flat_map(|ledger| &ledger.api).any(|api| api.agents.contains(&holder.group))
    }

    pub fn name_of(&self, holder: &Holder, workloads: &Workloads) -> Arc<WorkloadName> {
        if let Some(tracked) = workloads.find(holder).filter(|tracked| tracked.workload.role.is_placed()) {
            return tracked.name().clone();
        }
        if let Some(task) = self.all.iter().find_map(|ledger| ledger.task(holder)) {
            return task.name.clone();
        }
        Arc::new(match workloads.members(&holder.group).next().map(|sibling| &**sibling.name()) {
            Some(WorkloadName { namespace: Some(namespace), pod: Some(pod), .. }) => {
                WorkloadName::of_pod(namespace, pod, holder)
            }
            _ => WorkloadName { name: holder.group.to_string(), ..WorkloadName::default() },
        })
    }

    /// Why cpusets are not judged, for each thing that places containers in an authority's stead.
    pub fn overrulings(&self) -> BTreeSet<&String> {
        self.all.iter().filter_map(|ledger| ledger.why_overruled.as_ref()).collect()
    }

    /// `placer` describes what else seems to place this authority's containers, if anything does.
    pub fn note_other_placer(&mut self, authority: AuthorityId, placer: Option<String>, out: &mut Decisions) {
        // The first reason stands for as long as there is any.
        if placer.is_some() == self.get(authority).why_overruled.is_some() {
            return;
        }
        let why = placer
            .map(|placer| format!("cpusets, since {placer} and allocguard does not read its allocations"));
        if let Some(why) = why.as_ref().filter(|why| !self.overrulings().contains(why)) {
            out.record(Event::new(EventKind::CpusetsUnchecked, format!("Not checked: {why}."), None));
        }
        self.get_mut(authority).why_overruled = why;
    }

    /// What looks wrong with a ledger but may yet pass, described for people.
    pub fn undecided(&self) -> impl Iterator<Item = String> {
        let doubts =
            self.doubts.iter().filter(|(_, (_, is_reported))| !is_reported).map(|(file, _)| file.clone());
        doubts.chain(self.all.iter().flat_map(|one| one.unreported_disputes().chain(one.missed_tasks())))
    }

    /// Reports the doubts that have lasted, and what is given out twice.
    pub fn judge(
        &mut self,
        workloads: &Workloads,
        shared_on_purpose: &CpuSet,
        out: &mut Decisions,
        now: Time,
    ) {
        let (mut faults, mut disputes) = (self.lasting_doubts(out, now), Vec::new());
        for place in 0..self.all.len() {
            let ledger = &mut self.all[place];
            ledger.follow_contests(workloads, out, now);
            ledger.note_unlocated(out, now);
            let found = ledger.find_contradictions(workloads, shared_on_purpose);
            let name_of = |holder: &Holder| self.name_of(holder, workloads);
            faults.extend(found.iter().map(|found| rules::conflict(found, name_of)));
            disputes.extend(self.all[place].reported_disputes(name_of));
        }
        let overlaps = self.overlaps(workloads);
        let disputed: Vec<_> = self.all.iter().map(CurrentLedger::disputed_cpus).collect();
        let is_watched = |one: &Tracked| self.get(one.workload.authority).is_only_watched;
        let between_equals = overlaps.iter().filter(|one| is_watched(one.owner) == is_watched(one.other));
        self.contested = CpuSet::union_of(between_equals.map(|overlap| &overlap.cpus).chain(&disputed));
        faults.extend(overlaps.iter().map(rules::overlap));
        let name_of = |holder: &Holder| self.name_of(holder, workloads);
        faults.extend(self.device_overlaps(workloads).iter().map(|one| rules::device_overlap(one, name_of)));
        out.findings.set(Scope::Disputes, disputes, now);
        out.findings.set(Scope::Ledger, faults, now);
    }

    fn lasting_doubts(&mut self, out: &mut Decisions, now: Time) -> Vec<Fault> {
        let before = std::mem::take(&mut self.doubts);
        let mut faults = Vec::new();
        let doubts = self
            .all
            .iter()
            .flat_map(|one| one.cpu_doubts().chain(&one.mems.doubt).chain(one.device_doubts()));
        for doubt in doubts {
            let known = before.get(&doubt.file).copied().unwrap_or((now, false));
            let (since, is_reported) = self.doubts.entry(doubt.file.clone()).or_insert(known);
            let due = *since + doubt.patience;
            *is_reported |= due <= now;
            match is_reported {
                true => faults.push(unusable(doubt)),
                false => out.worklist.add_node_at(due),
            }
        }
        faults
    }
}
