//! The owners of exclusive CPUs: who they are, who reaches them, and what has become of their entries and their CPUs.

use std::collections::BTreeMap;

use super::case::{Case, CaseMut};
use super::pinning::Pinning;
use super::{Cpus, NodeCpus, rules, with_pinnings};
use crate::findings::Scope;
use crate::known::Known;
use crate::ledger::CurrentLedger;
use crate::messages::Effect;
use crate::model::{CgroupId, CpuSet, Fault, Listing, Request, Resource, Role, Rule};
use crate::workloads::Tracked;

/// The kubelet gives a running container other CPUs only when it has lost its state.
fn keeps_owners_in_place(ledger: &CurrentLedger) -> bool {
    ledger.api.is_none() && ledger.terms.entries_are_for_life
}

/// Returns the CPUs that a workload still runs on, though they are no longer its own.
fn follow_entry(pinning: &mut Pinning, effective: &CpuSet, own: Option<&CpuSet>) -> CpuSet {
    let none = CpuSet::default();
    let former = &(&pinning.held & effective) - own.unwrap_or(&none);
    pinning.held = &pinning.held | own.unwrap_or(&none);
    if let Some(own) = own
        && pinning.home.as_ref().is_none_or(|home| home.is_subset(own) || own.is_subset(home))
    {
        pinning.home = Some(own.clone());
    }
    former
}

impl Cpus {
    pub(super) fn index_owners(&mut self, known: &Known) {
        let (mut owners, mut vacating) = (BTreeMap::<u32, Vec<CgroupId>>::new(), CpuSet::default());
        let mut add =
            |cpus: &CpuSet, owner| cpus.iter().for_each(|cpu| owners.entry(cpu).or_default().push(owner));
        for (tracked, pinning) in with_pinnings(known, &mut self.pinnings) {
            if tracked.is_judged() && (pinning.pool.is_none() || !pinning.held.is_empty()) {
                let own = known.ledger_of(tracked).own_cpus(tracked.holder());
                own.into_iter().for_each(|own| add(own, tracked.cgroup));
                if (own.is_some() || !pinning.held.is_empty())
                    && keeps_owners_in_place(known.ledger_of(tracked))
                {
                    vacating = &vacating | &follow_entry(pinning, &tracked.state.cpus.effective, own);
                }
            }
            if tracked.state.is_at_work {
                add(&known.sandboxs_cpus(tracked), tracked.cgroup);
            }
        }
        (self.node.owners, self.node.are_owners_stale, self.node.vacating) = (owners, false, vacating);
    }

    /// Forgets the CPUs that owners have left. That waits for the tick, since a round's ledger comes before its states.
    pub(super) fn forget_vacated(&mut self, known: &Known) {
        for (tracked, pinning) in with_pinnings(known, &mut self.pinnings) {
            if !pinning.held.is_empty()
                && tracked.is_judged()
                && keeps_owners_in_place(known.ledger_of(tracked))
            {
                let own = known.ledger_of(tracked).own_cpus(tracked.holder());
                let kept = CpuSet::union_of(own.into_iter().chain([&tracked.state.cpus.effective]));
                pinning.held = &pinning.held & &kept;
            }
        }
    }

    /// The CPUs on which this workload can run, though another holds them exclusively.
    pub fn intrusion_of(&self, known: &Known, tracked: &Tracked) -> CpuSet {
        let victims = self.node.victims(known, tracked, &tracked.state.cpus.effective);
        CpuSet::union_of(victims.iter().map(|(_, cpus)| cpus))
    }
}

impl NodeCpus {
    /// The running owners that `value` reaches, each with the CPUs concerned, apart from those lent to this workload.
    pub(super) fn victims(
        &self,
        known: &Known,
        tracked: &Tracked,
        value: &CpuSet,
    ) -> Vec<(CgroupId, CpuSet)> {
        match known.ledger_of(tracked).limit_of(tracked.holder()) {
            _ if tracked.workload.role == Role::InPool => Vec::new(),
            Some(limit) => self.owners_in(known, tracked, &(value - &limit.most), None),
            None => {
                self.owners_in(known, tracked, value, known.ledger_of(tracked).own_cpus(tracked.holder()))
            }
        }
    }

    /// The other running owners of CPUs in `value`, each with those CPUs. `own` is what the ledger gives to `tracked`
    /// itself, which members of its group may share.
    pub(super) fn owners_in(
        &self,
        known: &Known,
        tracked: &Tracked,
        value: &CpuSet,
        own: Option<&CpuSet>,
    ) -> Vec<(CgroupId, CpuSet)> {
        let mut reached: BTreeMap<CgroupId, Vec<u64>> = BTreeMap::new();
        for cpu in (&(value & &known.ledgers.exclusive) - &known.ledger_of(tracked).ignored).iter() {
            for owner in self.owners.get(&cpu).into_iter().flatten() {
                let is_sibling = known.workloads.get(*owner).is_some_and(|one| {
                    known.ledger_of(tracked).are_one(&one.holder().group, &tracked.holder().group)
                });
                if !(is_sibling && own.is_some_and(|own| own.iter().any(|own| own == cpu))) {
                    reached.entry(*owner).or_default().push(cpu.into());
                }
            }
        }
        reached
            .into_iter()
            .map(|(owner, cpus)| (owner, CpuSet::from_members(cpus).unwrap_or_default()))
            .collect()
    }
}

impl CaseMut<'_> {
    pub fn judge_entitlement(&mut self) {
        let (case, tracked) = (self.case(), self.tracked);
        if case.is_in_doubt(Resource::Cpus) {
            return;
        }
        let faults = if tracked.is_judged() { case.entitlement_faults() } else { Vec::new() };
        // A container ends before its entry goes, so only a later look shows that it still runs.
        if faults.iter().any(|fault| fault.rule == Rule::EntitlementLost)
            && case.is_entitled()
            && self.node.promises.get(&tracked.judge).is_some_and(|own| tracked.state.at < own.changed_at)
        {
            self.pinning.placement_mut(Resource::Cpus).undecided = true;
            return self.out.effects.push(Effect::Observe(tracked.cgroup, self.known.now));
        }
        self.out.findings.set(Scope::CpuHealth(tracked.cgroup), faults, self.known.now);
    }
}

impl Case<'_> {
    fn entitlement_faults(self) -> Vec<Fault> {
        let Self { ledger, known: Known { online, setup, .. }, tracked, .. } = self;
        let (name, holder, effective) = (tracked.name(), tracked.holder(), &tracked.state.cpus.effective);
        let mut faults = Vec::new();
        match (self.own_cpus(), self.node.entitlement_of(self.tracked)) {
            (Some(given), _) => {
                faults.extend(rules::offline(name, given, online, effective));
                let left =
                    self.pinning.home.as_ref().filter(|home| *home != given && keeps_owners_in_place(ledger));
                faults.extend(left.map(|home| rules::owner_moved(name, home, given)));
            }
            (None, Some(had)) if self.is_still_expected() => {
                faults.push(rules::entitlement_lost(name, had, effective))
            }
            (None, None) if ledger.roster.is_some() && ledger.api.is_none() && self.is_still_expected() => {
                let fault = match (setup.requests.get(holder), tracked.workload.whole_cpus) {
                    (Some(Request { exclusive_cpus: 0, .. }), _) | (None, None) => None,
                    (Some(spec), _) => Some(rules::entitled_by_spec(name, spec.exclusive_cpus, effective)),
                    (None, Some(count)) => Some(rules::never_seen_exclusive(name, count, effective)),
                };
                faults.extend(fault.filter(|_| self.may_act_on(Resource::Cpus)));
            }
            _ => {}
        }
        let affinity = tracked.state.inherited_affinity.as_ref();
        faults.extend(affinity.map(|affinity| rules::affinity_narrowed(name, effective, affinity)));
        faults
    }

    /// Whether a workload whose entry has gone ought to have one, as opposed to being on its way out.
    fn is_still_expected(self) -> bool {
        let (ledger, holder) = (self.ledger, self.tracked.holder());
        match (&ledger.api, &ledger.roster) {
            (Some(api), _) => api.groups.contains(&holder.group) && !ledger.is_disputed(holder),
            (None, Some(_)) => {
                ledger.confirmation.is_current && self.tracked.listing == Listing::Listed { has_cpus: false }
            }
            // With no kubelet to ask, CPUs that went to another pod mean a forced deletion.
            (None, None) => {
                self.node.entitlement_of(self.tracked).is_some_and(|had| !had.intersects(&ledger.exclusive))
            }
        }
    }
}
