//! One authority's ledger as it was last read, with what is known of its trust.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use super::change::{Change, changed_groups, changed_pods};
use super::disputes::Contest;
use super::rules::{Contradiction, contradictions, pins_on_owners};
use crate::model::{
    AuthorityId, CpuLedger, CpuSet, Doubt, GroupId, Holder, Ledger, Limit, Reconciler, Resource, Time,
    Workload,
};
use crate::workloads::Workloads;

/// The fields of the last [`Ledger`] can be read through this.
#[derive(Default)]
pub struct CurrentLedger {
    pub authority: AuthorityId,
    /// For an overlay, the authority that runs its workloads.
    pub base: Option<AuthorityId>,
    /// For an overlay, the groups that the base's ledger goes on judging.
    pub(super) left_to_base: BTreeSet<GroupId>,
    pub(super) latest: Ledger,
    /// The last CPU ledger that could be read.
    last_cpus: Option<CpuLedger>,
    /// Every CPU that this ledger gives to someone alone.
    pub exclusive: CpuSet,
    /// The CPUs that are offline, shared on purpose or disputed. Every comparison leaves them out.
    pub ignored: CpuSet,
    pub confirmation: Confirmation,
    /// The ledger holds all that its API had at this time.
    pub api_read_at: Option<Time>,
    /// The ledger gives a CPU out twice, so nothing is done towards it.
    pub is_contradictory: bool,
    /// Why the ledger has no say over cpusets, if something else places containers.
    pub why_overruled: Option<String>,
    /// What has been seen of each dispute whose workload runs, by its group.
    pub(super) contests: BTreeMap<GroupId, Contest>,
    /// Since when each task has run in no known cgroup, and whether that has been reported.
    pub(super) unlocated: BTreeMap<Holder, (Time, bool)>,
}

/// Whether and when the authority has stood behind its ledger.
#[derive(Clone, Copy, Default)]
pub struct Confirmation {
    /// When the last reading began.
    pub read_at: Option<Time>,
    /// When the last reading began that the authority confirmed.
    pub confirmed_at: Option<Time>,
    /// When the authority last confirmed it, or said that nothing had changed. No verdict rests on this.
    pub heard_at: Option<Time>,
    /// The kernel's generation for which the ledger is confirmed.
    pub generation: Option<u64>,
    /// The ledger has been confirmed since it last changed.
    pub is_current: bool,
}

impl Confirmation {
    pub fn grant(&mut self, at: Time, generation: Option<u64>) {
        (self.read_at, self.confirmed_at) = (Some(at), Some(at));
        (self.generation, self.is_current) = (generation, true);
    }

    pub(super) fn withdraw(&mut self) {
        (self.generation, self.is_current) = (None, false);
    }
}

impl Deref for CurrentLedger {
    type Target = Ledger;

    fn deref(&self) -> &Ledger {
        &self.latest
    }
}

impl CurrentLedger {
    pub(super) fn new(authority: AuthorityId) -> Self {
        Self { authority, ..Self::default() }
    }

    pub(super) fn replace(&mut self, ledger: Ledger) -> Change {
        let (groups, pods) = (changed_groups(&self.latest, &ledger), changed_pods(&self.latest, &ledger));
        self.latest = ledger;
        let mut earlier = None;
        if self.cpus.value.is_some() || self.cpus.doubt.is_none() {
            let entries = self.cpus.value.iter().flat_map(|cpus| cpus.exclusive.values());
            self.exclusive = CpuSet::union_of(entries);
            earlier = std::mem::replace(&mut self.last_cpus, self.latest.cpus.value.clone());
        }
        Change { authority: self.authority, earlier, groups, pods }
    }

    pub fn last_cpus(&self) -> Option<&CpuLedger> {
        self.last_cpus.as_ref()
    }

    pub fn own_cpus(&self, holder: &Holder) -> Option<&CpuSet> {
        self.last_cpus.as_ref()?.exclusive.get(holder)
    }

    pub fn limit_of(&self, holder: &Holder) -> Option<&Limit> {
        let cpus = self.last_cpus.as_ref()?;
        cpus.pins.get(holder).or_else(|| cpus.limits.get(&holder.group))
    }

    /// Whether these two groups count as one holder of CPUs.
    pub fn are_one(&self, one: &GroupId, other: &GroupId) -> bool {
        let reserves =
            |holder, taker| self.api.as_ref().is_some_and(|api| api.reservations.get(holder) == Some(taker));
        one == other || reserves(one, other) || reserves(other, one)
    }

    pub fn ignored_for(&self, resource: Resource) -> CpuSet {
        if resource == Resource::Cpus { self.ignored.clone() } else { CpuSet::default() }
    }

    /// Whether the authority applies its ledger itself.
    pub fn has_own_writers(&self) -> bool {
        !self.terms.is_applied_by_anyone
    }

    /// Whether graces stand still, because nothing is there to apply the ledger.
    pub fn is_outage(&self) -> bool {
        self.reconciler == Reconciler::Down
    }

    /// The groups whose own record of CPUs cannot be read.
    pub fn groups_in_doubt(&self) -> impl Iterator<Item = &GroupId> {
        self.api.iter().flat_map(|api| api.unreadable_cpus.keys())
    }

    pub(super) fn cpu_doubts(&self) -> impl Iterator<Item = &Doubt> {
        self.cpus.doubt.iter().chain(self.api.iter().flat_map(|api| api.unreadable_cpus.values()))
    }

    pub(super) fn device_doubts(&self) -> impl Iterator<Item = &Doubt> {
        self.devices.doubt.iter().chain(self.api.iter().flat_map(|api| api.unreadable_devices.values()))
    }

    /// Whether this part can be read, agrees with itself, and has the say over this holder.
    pub fn is_sound(&self, holder: &Holder, resource: Resource) -> bool {
        !self.is_in_doubt(holder, resource)
            && match resource {
                Resource::Cpus => self.cpus.value.is_some() && !self.is_contradictory,
                Resource::Mems => self.mems.value.is_some(),
            }
    }

    pub fn is_in_doubt(&self, holder: &Holder, resource: Resource) -> bool {
        let has_own_doubt =
            || self.api.as_ref().is_some_and(|api| api.unreadable_cpus.contains_key(&holder.group));
        self.is_wholly_in_doubt(resource) || (resource == Resource::Cpus && has_own_doubt())
    }

    pub fn is_wholly_in_doubt(&self, resource: Resource) -> bool {
        let doubt = if resource == Resource::Cpus { &self.cpus.doubt } else { &self.mems.doubt };
        doubt.is_some() || self.why_overruled.is_some()
    }

    pub fn doubts_devices_of(&self, holder: &Holder) -> bool {
        self.devices.doubt.is_some()
            || self.api.as_ref().is_some_and(|api| api.unreadable_devices.contains_key(&holder.group))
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

    /// Whether something else can take the placing of containers from this authority.
    pub fn can_be_overruled(&self) -> bool {
        self.terms.is_open_to_nri
            && (self.api.is_some() || self.cpus.value.is_some() || self.roster.is_some())
    }

    /// Returns what the ledger gives out twice, and notes whether it can still be acted on.
    pub(super) fn find_contradictions(
        &mut self,
        workloads: &Workloads,
        shared_on_purpose: &CpuSet,
    ) -> Vec<Contradiction> {
        let is_live = |holder: &Holder| {
            workloads.find(holder).is_some_and(|tracked| tracked.state.running)
                || self.task(holder).is_some_and(|task| task.is_running)
        };
        let mut found = Vec::new();
        if let Some(cpus) = &self.cpus.value {
            found = contradictions(cpus, is_live);
            found.extend(pins_on_owners(cpus, is_live).filter(|_| !self.terms.overlaps_knowingly));
        }
        found.retain(|found| !found.cpus.is_subset(&(&self.disputed_cpus() | shared_on_purpose)));
        found.retain(|found| {
            found.other.as_ref().is_none_or(|other| !self.are_one(&found.holder.group, &other.group))
        });
        self.is_contradictory = !found.is_empty() || self.has_unsettled_contest();
        found
    }
}
