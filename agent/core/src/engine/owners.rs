//! The owners of exclusive CPUs: who they are, and what has become of their entries and their CPUs.

use std::collections::BTreeMap;

use super::Engine;
use super::findings::Scope;
use super::node::Tracked;
use crate::model::{CgroupId, CpuSet, Listing, Request, Resource, Time, Workload};
use crate::rules::cpu;

impl Engine {
    /// A container that was created on just the CPUs that it asked for had an entry, whether or not this run
    /// has seen it. A pool of that size is no such sign.
    pub(super) fn first_own_cpus(&self, workload: &Workload) -> Option<CpuSet> {
        let cpus = workload.initial_cpus.as_ref()? - &workload.added_cpus;
        let is_own = workload.whole_cpus == Some(cpus.len())
            && self.last_cpus().is_some_and(|cpus| !cpus.pool_is_a_limit)
            && (self.own_cpus(&workload.holder).is_some()
                || self.pool.open(Time::ZERO).all(|pool| pool.least != cpus));
        is_own.then_some(cpus)
    }

    pub(super) fn recall_entitlement(&mut self, workload: &Workload) {
        if let Some(cpus) = self.first_own_cpus(workload) {
            self.entitled.entry(workload.holder.clone()).or_insert(cpus);
        }
    }

    /// The kubelet gives a running container other CPUs only when it has lost its state.
    fn keeps_owners_in_place(&self) -> bool {
        self.ledger.api.is_none() && self.has_own_writers()
    }

    pub(super) fn index_owners(&mut self) {
        let (mut owners, mut vacating) = (BTreeMap::<u32, Vec<CgroupId>>::new(), CpuSet::default());
        let mut workloads = std::mem::take(&mut self.node.workloads);
        for (cgroup, tracked) in workloads.iter_mut().filter(|(_, tracked)| tracked.is_judged()) {
            let own = self.own_cpus(&tracked.workload.holder);
            own.into_iter()
                .flat_map(CpuSet::iter)
                .for_each(|cpu| owners.entry(cpu).or_default().push(*cgroup));
            if (own.is_some() || !tracked.held.is_empty()) && self.keeps_owners_in_place() {
                vacating = &vacating | &follow_entry(tracked, own);
            }
        }
        self.node.workloads = workloads;
        for (cgroup, tracked) in self.node.workloads.iter().filter(|(_, tracked)| tracked.state.is_at_work) {
            self.sandboxs_cpus(tracked).iter().for_each(|cpu| owners.entry(cpu).or_default().push(*cgroup));
        }
        (self.node.owners, self.node.owners_stale, self.node.vacating) = (owners, false, vacating);
        self.node.exclusive =
            CpuSet::union_of(self.last_cpus().iter().flat_map(|cpus| cpus.exclusive.values()));
    }

    pub(super) fn judge_cpu_health(&mut self, cgroup: CgroupId, now: Time) {
        let Some(tracked) = self.node.workloads.get(&cgroup).filter(|_| !self.is_in_doubt(Resource::Cpus))
        else {
            return;
        };
        let (name, holder, effective) =
            (tracked.name(), &tracked.workload.holder, &tracked.state.cpus.effective);
        let mut faults = Vec::new();
        if tracked.is_judged() {
            match (self.own_cpus(holder), self.entitled.get(holder)) {
                (Some(given), _) => {
                    faults.extend(cpu::offline(name, given, &self.node.online, effective));
                    let left =
                        tracked.home.as_ref().filter(|home| *home != given && self.keeps_owners_in_place());
                    faults.extend(left.map(|home| cpu::owner_moved(name, home, given)));
                }
                (None, Some(had)) if self.is_still_expected(tracked) => {
                    faults.push(cpu::entitlement_lost(name, had, effective))
                }
                (None, None)
                    if self.ledger.roster.is_some()
                        && self.ledger.api.is_none()
                        && self.is_still_expected(tracked) =>
                {
                    let fault = match (self.request_of(holder), tracked.workload.whole_cpus) {
                        (Some(Request { exclusive_cpus: 0, .. }), _) | (None, None) => None,
                        (Some(spec), _) => Some(cpu::entitled_by_spec(name, spec.exclusive_cpus, effective)),
                        (None, Some(count)) => Some(cpu::never_seen_exclusive(name, count, effective)),
                    };
                    faults.extend(fault.filter(|_| self.may_act_on(Resource::Cpus)));
                }
                _ => {}
            }
            let affinity = tracked.state.inherited_affinity.as_ref();
            faults.extend(affinity.map(|affinity| cpu::affinity_narrowed(name, effective, affinity)));
        }
        self.findings.set(Scope::CpuHealth(cgroup), faults, now);
    }

    /// Whether a workload whose entry has gone ought to have one, as opposed to being on its way out.
    fn is_still_expected(&self, tracked: &Tracked) -> bool {
        if let Some(api) = &self.ledger.api {
            let holder = &tracked.workload.holder;
            return api.groups.contains(&holder.group) && !self.is_disputed(holder);
        }
        match &self.ledger.roster {
            Some(_) => self.ledger_confirmed && tracked.listing == Listing::Listed { has_cpus: false },
            // With no kubelet to ask, CPUs that went to another pod mean a forced deletion.
            None => self
                .entitled
                .get(&tracked.workload.holder)
                .is_some_and(|had| !had.intersects(&self.node.exclusive)),
        }
    }
}

/// Returns the CPUs that it still runs on, though they are no longer its own.
fn follow_entry(tracked: &mut Tracked, own: Option<&CpuSet>) -> CpuSet {
    let none = CpuSet::default();
    let former = &(&tracked.held & &tracked.state.cpus.effective) - own.unwrap_or(&none);
    tracked.held = &former | own.unwrap_or(&none);
    if let Some(own) = own
        && tracked.home.as_ref().is_none_or(|home| home.is_subset(own) || own.is_subset(home))
    {
        tracked.home = Some(own.clone());
    }
    former
}
