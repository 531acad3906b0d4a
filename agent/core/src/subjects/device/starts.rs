//! Pods that start while their device plugin is away: holding them, or reporting that they got through.
//!
//! The kubelet does not wait for the agent. So a hold is in the kernel from the moment that a pod without a
//! running container has a device that is not ready, and its time begins to run when the start is first tried.

use std::collections::BTreeMap;

use super::rules::start;
use super::{Devices, is_in_doubt, owner_of};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::ledger::CurrentLedger;
use crate::messages::Effect;
use crate::model::{Action, DeviceAllocation, Fault, GroupId, Mode, PolicyChange, ResourceName, Rule, Time};
use crate::safety::Safety;
use crate::workloads::Tracked;

#[derive(Default)]
pub struct Holds {
    /// By group, when its start was first refused. An entry outlives its hold, which is not given twice.
    first_attempts: BTreeMap<GroupId, Time>,
    /// What the kernel was last told.
    installed: BTreeMap<GroupId, Time>,
    /// The kernel may have other holds than it was told.
    is_unsure: bool,
}

/// By resource. Starting too early is a fault for as long as that container runs.
pub type Verdicts = BTreeMap<ResourceName, Fault>;

pub fn is_waiting(allocation: &DeviceAllocation) -> bool {
    allocation.outage.is_some_and(|outage| outage.until.is_none())
}

/// A hold refuses a pod's first cgroup, which the kubelet tries again. Nomad would count a failed task.
fn can_hold(ledger: &CurrentLedger) -> bool {
    ledger.runner().is_none()
}

fn hold_mode(known: &Known, safety: &Safety, allocation: &DeviceAllocation) -> Mode {
    let owner = owner_of(known, allocation);
    match owner.namespace {
        Some(_) => safety.mode_of(Rule::DeviceNotReady, &owner),
        None => safety.mildest_mode_of(Rule::DeviceNotReady),
    }
}

impl Devices {
    /// `pod_cgroup` is the name of the pod's cgroup, or just its UID.
    pub fn on_held(&mut self, out: &mut Decisions, pod_cgroup: &str, at: Time) {
        let name = pod_cgroup.trim_end_matches(".slice").replace('_', "-");
        if let Some(group) = self.grants.keys().find(|group| name.ends_with(&group.replace('_', "-"))) {
            let first = self.holds.first_attempts.entry(group.clone()).or_insert(at);
            *first = at.min(*first);
            out.worklist.add_node();
        }
    }

    /// When each held pod first tried to start. The next agent carries on from that.
    pub fn held_since(&self) -> &BTreeMap<GroupId, Time> {
        &self.holds.first_attempts
    }

    pub fn forget_installed_holds(&mut self) {
        self.holds.is_unsure = true;
    }

    pub(super) fn judge_holds(&mut self, known: &Known, out: &mut Decisions) {
        let now = known.now;
        let ledgers = known.ledgers.iter().filter(|ledger| can_hold(ledger) && ledger.base.is_none());
        let waiting: Vec<_> = (ledgers.clone().filter_map(|ledger| ledger.devices.usable()))
            .flat_map(|devices| &devices.allocations)
            .filter(|one| is_waiting(one) && !known.workloads.group_runs(&one.holder.group))
            .collect();
        if ledgers.clone().all(|ledger| ledger.devices.doubt.is_none()) {
            let attempts = &mut self.holds.first_attempts;
            attempts.retain(|group, _| waiting.iter().any(|allocation| allocation.holder.group == *group));
        }
        let (mut holds, mut faults, mut ends) = (BTreeMap::new(), Vec::new(), Vec::new());
        for allocation in waiting
            .into_iter()
            .filter(|allocation| hold_mode(known, &out.safety, allocation) == Mode::Enforce)
        {
            let attempt = self.holds.first_attempts.get(&allocation.holder.group);
            let until = *attempt.unwrap_or(&known.caught_up) + known.settings.longest_hold;
            if now < until {
                holds.insert(allocation.holder.group.clone(), until);
                faults
                    .extend(attempt.map(|_| {
                        start::held(&owner_of(known, allocation), allocation, known.booted + until)
                    }));
                ends.extend(attempt.map(|_| until));
            }
        }
        ends.into_iter().for_each(|until| out.worklist.add_node_at(until));
        out.findings.set(Scope::Holds, faults, now);
        if std::mem::take(&mut self.holds.is_unsure) || holds != self.holds.installed {
            self.holds.installed.clone_from(&holds);
            out.effects.push(Effect::Policy(PolicyChange::Holds(holds)));
        }
    }

    /// A start is too early if the whole pod began within an outage. A container that restarts in a pod
    /// that was running is not.
    pub(super) fn judge_start(&mut self, known: &Known, out: &mut Decisions, tracked: &Tracked) {
        let (holder, created_at) = (&tracked.workload.holder, tracked.workload.created_at);
        let own = self.allocations_of(known, &holder.group).filter(|allocation| allocation.holder == *holder);
        let (mut verdicts, mut needs_word) = (Verdicts::new(), false);
        for allocation in own.filter(|_| tracked.is_judged() && !is_in_doubt(known, tracked)) {
            let began = known.workloads.members(&holder.group).map(|member| member.workload.created_at).min();
            let Some(outage) = allocation.outage.filter(|outage| Some(outage.from) < began) else { continue };
            if Some(created_at) < outage.until.or(known.ledger_of(tracked).confirmation.read_at) {
                let would_hold = can_hold(known.ledger_of(tracked))
                    && hold_mode(known, &out.safety, allocation) < Mode::Enforce;
                let action = if would_hold { Action::WouldHold } else { Action::None };
                let fault = start::too_early(tracked.name(), allocation, outage.inferred).with_action(action);
                verdicts.insert(allocation.resource.clone(), fault);
            } else {
                needs_word |= outage.until.is_none();
            }
        }
        if needs_word {
            out.effects.push(Effect::ConfirmLedger);
        }
        if !verdicts.is_empty() {
            self.workloads.entry(tracked.cgroup).or_default().started_early.extend(verdicts);
        }
        let own = self.workloads.get(&tracked.cgroup).filter(|_| tracked.state.running);
        let faults = own.into_iter().flat_map(|own| own.started_early.values().cloned());
        out.findings.set(Scope::Start(tracked.cgroup), faults.collect(), known.now);
    }
}
