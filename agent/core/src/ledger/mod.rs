//! The ledger as it was last read, and how far it can be believed.

mod disputes;
pub mod rules;
mod tasks;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use self::disputes::Contest;
use self::rules::{conflict, contradictions, unusable};
pub use self::tasks::PASSING;
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::model::{
    CpuLedger, CpuSet, Event, EventKind, Holder, Ledger, Limit, Reconciler, Resource, Time, Workload,
    WorkloadName,
};
use crate::workloads::Workloads;

/// The fields of the last [`Ledger`] can be read through this.
#[derive(Default)]
pub struct CurrentLedger {
    latest: Ledger,
    /// The last CPU ledger that could be read.
    last_cpus: Option<CpuLedger>,
    /// Every CPU that it gives to someone alone.
    pub exclusive: CpuSet,
    /// The CPUs that are offline, shared on purpose or disputed. Every comparison leaves them out.
    pub ignored: CpuSet,
    /// When the last reading began.
    pub read_at: Option<Time>,
    /// When the last reading began that the authority confirmed.
    pub confirmed_at: Option<Time>,
    /// When the authority last said that nothing had changed. No verdict rests on this, since nothing was read.
    pub reconfirmed_at: Option<Time>,
    /// The ledger holds all that its API had at this time.
    pub api_read_at: Option<Time>,
    /// The kernel's generation for which it is confirmed.
    pub generation: Option<u64>,
    /// It has been confirmed since it last changed.
    pub is_confirmed: bool,
    /// It gives a CPU out twice, so nothing is done towards it.
    pub is_contradictory: bool,
    /// Why it has no say over cpusets, if something else places containers.
    pub why_overruled: Option<String>,
    /// By file: since when it has been in doubt, and whether that has been reported.
    doubts: BTreeMap<String, (Time, bool)>,
    /// By group, for the disputes over running workloads.
    contests: BTreeMap<Arc<str>, Contest>,
    /// Since when each task has run in no known cgroup, and whether that has been reported.
    unlocated: BTreeMap<Holder, (Time, bool)>,
}

impl Deref for CurrentLedger {
    type Target = Ledger;

    fn deref(&self) -> &Ledger {
        &self.latest
    }
}

impl CurrentLedger {
    /// Takes in a ledger that differs from the last. Returns the CPU ledger that this replaces, if any.
    pub fn replace(&mut self, ledger: Ledger) -> Option<CpuLedger> {
        (self.latest, self.generation, self.is_confirmed) = (ledger, None, false);
        if self.cpus.value.is_none() && self.cpus.doubt.is_some() {
            return None;
        }
        self.exclusive = CpuSet::union_of(self.cpus.value.iter().flat_map(|cpus| cpus.exclusive.values()));
        std::mem::replace(&mut self.last_cpus, self.latest.cpus.value.clone())
    }

    pub fn update_ignored(&mut self, online: &CpuSet, shared_on_purpose: &CpuSet) {
        let promised = CpuSet::union_of(self.last_cpus.iter().flat_map(|cpus| [&self.exclusive, &cpus.pool]));
        self.ignored = &(&promised - online) | &self.open_to_all(shared_on_purpose);
    }

    fn open_to_all(&self, shared_on_purpose: &CpuSet) -> CpuSet {
        CpuSet::union_of(self.unsettled_disputes().map(|dispute| &dispute.cpus).chain([shared_on_purpose]))
    }

    pub fn confirm(&mut self, at: Time, generation: Option<u64>) {
        (self.read_at, self.confirmed_at) = (Some(at), Some(at));
        (self.generation, self.is_confirmed) = (generation, true);
    }

    pub fn last_cpus(&self) -> Option<&CpuLedger> {
        self.last_cpus.as_ref()
    }

    pub fn own_cpus(&self, holder: &Holder) -> Option<&CpuSet> {
        self.last_cpus.as_ref()?.exclusive.get(holder)
    }

    pub fn limit_of(&self, holder: &Holder) -> Option<&Limit> {
        self.last_cpus.as_ref()?.limits.get(&holder.group)
    }

    pub fn ignored_for(&self, resource: Resource) -> CpuSet {
        if resource == Resource::Cpus { self.ignored.clone() } else { CpuSet::default() }
    }

    /// Whether the authority applies its ledger itself. Anyone's script applies a ledger file.
    pub fn has_own_writers(&self) -> bool {
        self.api.is_some() || !self.last_cpus().is_some_and(|cpus| cpus.pool_is_a_limit)
    }

    /// Whether graces stand still, because nothing is there to apply the ledger.
    pub fn is_outage(&self) -> bool {
        self.reconciler == Reconciler::Down
    }

    /// Whether this part can be read, agrees with itself, and has the say.
    pub fn is_sound(&self, resource: Resource) -> bool {
        match resource {
            _ if self.why_overruled.is_some() => false,
            Resource::Cpus => self.cpus.usable().is_some() && !self.is_contradictory,
            Resource::Mems => self.mems.usable().is_some(),
        }
    }

    pub fn is_in_doubt(&self, resource: Resource) -> bool {
        let doubt = if resource == Resource::Cpus { &self.cpus.doubt } else { &self.mems.doubt };
        doubt.is_some() || self.why_overruled.is_some()
    }

    /// Each part's name, and whether it can be believed.
    pub fn parts(&self) -> [(&'static str, bool); 3] {
        let cpus = self.cpus.doubt.is_none() && !self.is_contradictory;
        [("cpus", cpus), ("memory", self.mems.doubt.is_none()), ("devices", self.devices.doubt.is_none())]
    }

    /// Whether the ledger may lack what its API knew at that time.
    pub fn api_predates(&self, time: Time) -> bool {
        self.api.is_some() && self.api_read_at.is_none_or(|at| at < time)
    }

    /// Whether the API may have promised this workload something that has not been read yet.
    pub fn awaits_api(&self, workload: &Workload) -> bool {
        self.api.as_ref().is_some_and(|api| !api.groups.contains(&workload.holder.group))
            && self.api_predates(workload.created_at)
    }

    pub fn is_orchestrators_agent(&self, holder: &Holder) -> bool {
        self.api.as_ref().is_some_and(|api| api.agents.contains(&holder.group))
    }

    pub fn name_of(&self, holder: &Holder, workloads: &Workloads) -> Arc<WorkloadName> {
        if let Some(tracked) = workloads.find(holder).filter(|tracked| tracked.workload.role.is_placed()) {
            return tracked.name().clone();
        }
        if let Some(task) = self.task(holder) {
            return task.name.clone();
        }
        Arc::new(match workloads.members(&holder.group).next().map(|sibling| &**sibling.name()) {
            Some(WorkloadName { namespace: Some(namespace), pod: Some(pod), .. }) => {
                WorkloadName::of_pod(namespace, pod, holder)
            }
            _ => WorkloadName { name: holder.group.to_string(), ..WorkloadName::default() },
        })
    }

    /// `placer` describes what else seems to place containers, if anything does.
    pub fn note_other_placer(&mut self, out: &mut Decisions, placer: Option<String>) {
        // The first reason stands for as long as there is any.
        if placer.is_some() != self.why_overruled.is_some() {
            self.why_overruled = placer.map(|placer| {
                format!("cpusets, since {placer} and allocguard does not read its allocations")
            });
            if let Some(why) = &self.why_overruled {
                out.record(Event::new(EventKind::CpusetsUnchecked, format!("Not checked: {why}."), None));
            }
        }
    }

    /// Whether something else can take the placing of containers from this authority. A ledger file is the operator's own word.
    pub fn can_be_overruled(&self) -> bool {
        self.api.is_some()
            || self.cpus.value.as_ref().map_or(self.roster.is_some(), |cpus| !cpus.pool_is_a_limit)
    }

    /// What looks wrong with the ledger but may yet pass, described for people.
    pub fn undecided(&self) -> impl Iterator<Item = String> {
        let doubts =
            self.doubts.iter().filter(|(_, (_, is_reported))| !is_reported).map(|(file, _)| file.clone());
        doubts.chain(self.unreported_disputes()).chain(self.missed_tasks())
    }

    /// Reports the doubts that have lasted, and what the ledger gives out twice.
    pub fn judge(
        &mut self,
        workloads: &Workloads,
        shared_on_purpose: &CpuSet,
        out: &mut Decisions,
        now: Time,
    ) {
        self.judge_disputes(workloads, out, now);
        self.note_unlocated(out, now);
        let Ledger { cpus, mems, devices, .. } = &self.latest;
        let doubts = || [&cpus.doubt, &mems.doubt, &devices.doubt].into_iter().flatten();
        self.doubts.retain(|file, _| doubts().any(|doubt| doubt.file == *file));
        let mut faults = Vec::new();
        for doubt in doubts() {
            let (since, is_reported) = self.doubts.entry(doubt.file.clone()).or_insert((now, false));
            let due = *since + doubt.patience;
            *is_reported |= due <= now;
            match is_reported {
                true => faults.push(unusable(doubt)),
                false => out.worklist.add_node_at(due),
            }
        }
        let is_live = |holder: &Holder| {
            workloads.find(holder).is_some_and(|tracked| tracked.state.running)
                || self.task(holder).is_some_and(|task| task.is_running)
        };
        let mut found = cpus.value.as_ref().map(|cpus| contradictions(cpus, is_live)).unwrap_or_default();
        found.retain(|found| !found.cpus.is_subset(&self.open_to_all(shared_on_purpose)));
        faults.extend(found.iter().map(|found| conflict(found, |holder| self.name_of(holder, workloads))));
        self.is_contradictory = !found.is_empty() || self.has_unsettled_contest();
        out.findings.set(Scope::Ledger, faults, now);
    }
}
