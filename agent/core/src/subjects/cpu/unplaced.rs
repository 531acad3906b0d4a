//! Work that no container's cpuset binds: in a sandbox of gVisor or Kata, or in a cgroup that a pod has made.
//!
//! It is only reported. Nothing promises it a value, so there is none to refuse others by or to put back.

use super::case::{Case, CaseMut};
use super::rules;
use crate::findings::Scope;
use crate::messages::Effect;
use crate::model::{CgroupId, CpuSet, Fault, Resource, Time};
use crate::workloads::{SETTLE, Tracked};

impl CaseMut<'_> {
    pub fn judge_unplaced(&mut self) {
        if self.case().is_in_doubt(Resource::Cpus) {
            return;
        }
        let Tracked { cgroup, state, .. } = self.tracked;
        let found = if state.is_at_work { self.case().unplaced_faults() } else { Vec::new() };
        let (due, waiting): (Vec<_>, Vec<_>) = found.into_iter().partition(|(_, at)| *at <= state.at);
        let next = waiting.into_iter().map(|(_, at)| at).min();
        self.out.effects.extend(next.map(|at| Effect::Observe(*cgroup, at)));
        self.pinning.placement_mut(Resource::Cpus).undecided = next.is_some();
        let faults = due.into_iter().map(|(fault, _)| fault).collect();
        self.out.findings.set(Scope::Cpuset(*cgroup, Resource::Cpus), faults, self.known.now);
    }
}

impl Case<'_> {
    /// Each fault with the time from which it counts. Kata's cgroup follows its containers' updates, so it has their grace.
    fn unplaced_faults(self) -> Vec<(Fault, Time)> {
        let Self { known, ledger, tracked, .. } = self;
        let (name, effective, own) =
            (tracked.name(), &tracked.state.cpus.effective, known.sandboxs_cpus(tracked));
        let lent = ledger.limit_of(tracked.holder()).map(|limit| limit.most.clone()).unwrap_or_default();
        let allowed = &(&known.online - &known.ledgers.exclusive) | &own;
        let writer = self.pinning.placement(Resource::Cpus).last_writer.as_ref().map(|(writer, _)| &**writer);
        // A runtime that is about to become the pause process has several threads too.
        let settled = tracked.running_since + SETTLE;
        let double_pin = |(owner, cpus): (CgroupId, CpuSet)| {
            let owner = known.workloads.get(owner)?;
            let fault = rules::unplaced_work(name, (owner.name(), &cpus), (&allowed, effective));
            Some((fault.by(writer), settled.max(owner.workload.created_at + ledger.grace)))
        };
        let victims = self.node.owners_in(known, tracked, &(effective - &lent), Some(effective));
        let mut faults: Vec<_> = victims.into_iter().filter_map(double_pin).collect();
        let containers = ledger.roster.as_ref().and_then(|roster| roster.containers_of(name));
        let is_all_exclusive = containers.is_some_and(|all| all.values().all(|has_cpus| *has_cpus));
        let is_off = !own.is_empty() && !(effective - &ledger.ignored).is_subset(&own);
        if faults.is_empty() && is_all_exclusive && is_off {
            faults.push((
                rules::sandbox_off_its_cpus(name, &own, effective).by(writer),
                settled + ledger.grace,
            ));
        }
        faults
    }
}
