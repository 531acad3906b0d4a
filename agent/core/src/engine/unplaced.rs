//! Work that no container's cpuset binds: in a sandbox of gVisor or Kata, or in a cgroup that a pod has made.
//!
//! It is only reported. Nothing promises it a value, so there is none to refuse others by or to put back.

use super::cpusets::SETTLE;
use super::findings::Scope;
use super::node::Tracked;
use super::{Effect, Engine};
use crate::model::{CgroupId, CpuSet, Fault, Holder, Resource, Role, Time};
use crate::rules::cpu;

impl Engine {
    /// The exclusive CPUs of a pod's containers, if this sandbox works in their stead.
    pub(super) fn sandboxs_cpus(&self, tracked: &Tracked) -> CpuSet {
        let group = &tracked.workload.holder.group;
        let stands_in = tracked.workload.role == Role::Sandbox
            && !self.node.members(group).any(|(_, member)| member.is_judged());
        let entries = self.last_cpus().filter(|_| stands_in).into_iter();
        let entries = entries.flat_map(|cpus| cpus.exclusive.range(Holder::new(group, "")..));
        CpuSet::union_of(entries.take_while(|(holder, _)| holder.group == *group).map(|(_, cpus)| cpus))
    }

    pub(super) fn judge_unplaced(&mut self, cgroup: CgroupId, now: Time) {
        let Some(tracked) = self.node.workloads.get(&cgroup).filter(|_| !self.is_in_doubt(Resource::Cpus))
        else {
            return;
        };
        let found = if tracked.state.is_at_work { self.unplaced_faults(cgroup, tracked) } else { Vec::new() };
        let (due, waiting): (Vec<_>, Vec<_>) = found.into_iter().partition(|(_, at)| *at <= tracked.state.at);
        let next = waiting.into_iter().map(|(_, at)| at).min();
        self.effects.extend(next.map(|at| Effect::Observe(cgroup, at)));
        if let Some(tracked) = self.node.workloads.get_mut(&cgroup) {
            tracked.placement_mut(Resource::Cpus).undecided = next.is_some();
        }
        self.findings.set(
            Scope::Cpuset(cgroup, Resource::Cpus),
            due.into_iter().map(|(fault, _)| fault).collect(),
            now,
        );
    }

    /// Each with when it counts. Kata's cgroup follows its containers' updates, so it has their grace.
    fn unplaced_faults(&self, cgroup: CgroupId, tracked: &Tracked) -> Vec<(Fault, Time)> {
        let (name, effective, own) =
            (tracked.name(), &tracked.state.cpus.effective, self.sandboxs_cpus(tracked));
        let lent =
            self.limit_of(&tracked.workload.holder).map(|limit| limit.most.clone()).unwrap_or_default();
        let allowed = &(&self.node.online - &self.node.exclusive) | &own;
        let writer = tracked.placement(Resource::Cpus).last_writer.as_ref().map(|(writer, _)| writer);
        // A runtime that is about to become the pause process has several threads too.
        let settled = tracked.running_since + SETTLE;
        let double_pin = |(owner, cpus): (CgroupId, CpuSet)| {
            let owner = self.node.workloads.get(&owner)?;
            let fault = cpu::unplaced_work(name, (owner.name(), &cpus), (&allowed, effective));
            Some((fault.by(writer), settled.max(owner.workload.created_at + self.ledger.grace)))
        };
        let victims = self.node.victims(cgroup, &(effective - &lent), Some(effective));
        let mut faults: Vec<_> = victims.into_iter().filter_map(double_pin).collect();
        let containers = self.ledger.roster.as_ref().and_then(|roster| roster.containers_of(name));
        let is_all_exclusive = containers.is_some_and(|all| all.values().all(|has_cpus| *has_cpus));
        let is_off = !own.is_empty() && !(effective - &self.node.ignored).is_subset(&own);
        if faults.is_empty() && is_all_exclusive && is_off {
            let fault = cpu::sandbox_off_its_cpus(name, &own, effective).by(writer);
            faults.push((fault, settled + self.ledger.grace));
        }
        faults
    }

    /// What cannot be checked of such work, described for people.
    pub fn unchecked_work(&self) -> impl Iterator<Item = String> {
        let working = self.node.workloads.values().filter(|tracked| tracked.state.is_at_work);
        working.map(|tracked| {
            format!("the memory nodes and device nodes of {}, which is no container", tracked.name())
        })
    }
}
