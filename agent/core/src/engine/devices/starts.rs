//! Pods that start while their device plugin is away: holding them, or reporting that they got through.
//!
//! The kubelet does not wait for the agent. So a hold is in the kernel from the moment that a pod without a
//! running container has a device that is not ready, and its time begins to run when the start is first tried.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::engine::findings::Scope;
use crate::engine::{Effect, Engine};
use crate::model::{Action, CgroupId, DeviceAllocation, Fault, Mode, PolicyChange, Rule, Time};
use crate::rules::device::start;

#[derive(Default)]
pub struct Memory {
    /// By group, when its start was first refused. An entry outlives its hold, which is not given twice.
    first_attempts: BTreeMap<Arc<str>, Time>,
    /// What the kernel was last told.
    holds: BTreeMap<Arc<str>, Time>,
}

/// By resource. Starting too early is a fault for as long as that container runs.
pub type Verdicts = BTreeMap<String, Fault>;

fn is_waiting(allocation: &DeviceAllocation) -> bool {
    allocation.outage.is_some_and(|outage| outage.until.is_none())
}

impl Engine {
    /// `pod_cgroup` is the name of the pod's cgroup, or just its UID.
    pub(in crate::engine) fn on_held(&mut self, pod_cgroup: &str, at: Time) {
        let name = pod_cgroup.trim_end_matches(".slice").replace('_', "-");
        if let Some(group) = self.devices.grants.keys().find(|group| name.ends_with(&group.replace('_', "-")))
        {
            let first = self.devices.starts.first_attempts.entry(group.clone()).or_insert(at);
            *first = at.min(*first);
            self.all_dirty = true;
        }
    }

    /// When each held pod first tried to start. The next agent carries on from that.
    pub fn held_since(&self) -> &BTreeMap<Arc<str>, Time> {
        &self.devices.starts.first_attempts
    }

    pub(super) fn judge_starts(&mut self, now: Time) {
        let is_trusted = self.ledger.devices.doubt.is_none();
        let waiting: Vec<_> = (self.ledger.allocations().iter())
            .filter(|one| {
                is_trusted && self.can_hold() && is_waiting(one) && !self.node.group_runs(&one.holder.group)
            })
            .collect();
        if is_trusted {
            let attempts = &mut self.devices.starts.first_attempts;
            attempts.retain(|group, _| waiting.iter().any(|allocation| allocation.holder.group == *group));
        }
        let (mut holds, mut faults, mut ends) = (BTreeMap::new(), Vec::new(), Vec::new());
        for allocation in waiting.into_iter().filter(|allocation| self.hold_mode(allocation) == Mode::Enforce)
        {
            let attempt = self.devices.starts.first_attempts.get(&allocation.holder.group);
            let until = *attempt.unwrap_or(&self.caught_up) + self.settings.longest_hold;
            if now < until {
                holds.insert(allocation.holder.group.clone(), until);
                faults.extend(
                    attempt.map(|_| start::held(&self.owner_of(allocation), allocation, self.booted + until)),
                );
                ends.extend(attempt.map(|_| until));
            }
        }
        ends.into_iter().for_each(|until| self.wake_at(until, None));
        self.findings.set(Scope::Holds, faults, now);
        if holds != self.devices.starts.holds {
            self.devices.starts.holds.clone_from(&holds);
            self.effects.push(Effect::Policy(PolicyChange::Holds(holds)));
        }
    }

    /// A hold refuses a pod's first cgroup, which the kubelet tries again. Nomad would count a failed task.
    fn can_hold(&self) -> bool {
        self.client().is_none()
    }

    fn hold_mode(&self, allocation: &DeviceAllocation) -> Mode {
        match &self.owner_of(allocation).namespace {
            _ if self.disarmed => Mode::Audit,
            Some(namespace) => self.settings.modes.of(Rule::DeviceNotReady, Some(namespace)),
            None => self.settings.modes.mildest_of(Rule::DeviceNotReady),
        }
    }

    /// A start is too early if the whole pod began within an outage. A container that restarts in a pod
    /// that was running is not.
    pub(in crate::engine) fn judge_start(&mut self, cgroup: CgroupId, now: Time) {
        let Some(tracked) = self.node.workloads.get(&cgroup) else { return };
        let (holder, created_at) = (&tracked.workload.holder, tracked.workload.created_at);
        let own = self.allocations_of(&holder.group).filter(|allocation| allocation.holder == *holder);
        let (mut verdicts, mut needs_word) = (Verdicts::new(), false);
        for allocation in own.filter(|_| tracked.is_judged() && self.ledger.devices.doubt.is_none()) {
            let began = self.node.members(&holder.group).map(|(_, member)| member.workload.created_at).min();
            let Some(outage) = allocation.outage.filter(|outage| Some(outage.from) < began) else { continue };
            if Some(created_at) < outage.until.or(self.read_at) {
                let would_hold = self.can_hold() && self.hold_mode(allocation) < Mode::Enforce;
                let action = if would_hold { Action::WouldHold } else { Action::None };
                let fault = start::too_early(tracked.name(), allocation, outage.inferred).with_action(action);
                verdicts.insert(allocation.resource.clone(), fault);
            } else {
                needs_word |= outage.until.is_none();
            }
        }
        if needs_word {
            self.effects.push(Effect::ConfirmLedger);
        }
        let Some(tracked) = self.node.workloads.get_mut(&cgroup) else { return };
        tracked.devices.started_early.extend(verdicts);
        let faults =
            tracked.devices.started_early.values().filter(|_| tracked.state.running).cloned().collect();
        self.findings.set(Scope::Start(cgroup), faults, now);
    }
}
