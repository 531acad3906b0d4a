//! Keeping the kernel's policy in step with the subjects, in an order that never refuses too much.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::decisions::Decisions;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{CgroupId, DeviceNumber, Guard, Masks, Mode, PolicyChange, PoolId, SetGuard, Time};
use crate::safety::Safety;
use crate::subjects::Subjects;
use crate::workloads::Tracked;

/// How long after a failed update it is tried again.
const RETRY: Duration = Duration::from_secs(5);

/// What the kernel was last told.
#[derive(Default)]
pub struct Installed {
    pub guards: BTreeMap<CgroupId, Guard>,
    pub pools: BTreeMap<PoolId, SetGuard>,
    masks: Masks,
    devices: BTreeMap<DeviceNumber, bool>,
    armed_for: Option<u64>,
    is_lease_due: bool,
    /// The workloads whose guards the kernel has been told of, and does not have.
    left_out: BTreeSet<CgroupId>,
    /// When the whole policy is to be written anew.
    reset_at: Option<Time>,
}

impl Installed {
    pub fn renew_lease(&mut self) {
        self.is_lease_due = true;
    }

    pub fn on_failure(&mut self, out: &mut Decisions, now: Time) {
        out.worklist.add_node_at(*self.reset_at.get_or_insert(now + RETRY));
    }

    pub fn on_left_out(&mut self, out: &mut Decisions, cgroup: CgroupId, now: Time) {
        self.left_out.insert(cgroup);
        // Retries fall on the same moments, so that each workload has one timer however often it fails.
        let next = Time::from_secs((now.as_secs() / RETRY.as_secs() + 1) * RETRY.as_secs());
        out.worklist.add_at(next, cgroup);
    }

    /// Returns whether the kernel has been told to forget its policy. Every workload has to be judged next.
    pub fn reset_if_due(&mut self, out: &mut Decisions, now: Time) -> bool {
        let is_due = self.reset_at.is_some_and(|at| at <= now);
        if is_due {
            *self = Self::default();
            out.effects
                .extend([PolicyChange::Reset, PolicyChange::Masks(Masks::default())].map(Effect::Policy));
        }
        is_due
    }

    pub fn forget(&mut self, out: &mut Decisions, cgroup: CgroupId) {
        self.left_out.remove(&cgroup);
        if self.guards.remove(&cgroup).is_some() {
            out.effects.push(Effect::Policy(PolicyChange::Workload(cgroup, None)));
        }
    }

    /// Follows the verdicts on the workloads that were `judged`, and on the node too if `with_node`.
    pub fn update(
        &mut self,
        known: &Known,
        subjects: &Subjects,
        out: &mut Decisions,
        judged: &[&Tracked],
        with_node: bool,
    ) {
        let (safety, mut changes) = (&out.safety, Vec::new());
        let generation = known.ledgers.generation().filter(|_| safety.mode() == Mode::Enforce);
        // Fingerprints depend on what is ignored, so the two cannot change one after the other.
        if (generation.is_none() || self.masks.ignored != known.ledgers.ignored)
            && self.armed_for.take().is_some()
        {
            changes.push(PolicyChange::Disarm);
        }
        let masks = subjects.cpus.masks(known, (!with_node).then_some(&self.masks), judged);
        if masks != self.masks {
            self.masks = masks.clone();
            changes.push(PolicyChange::Masks(masks));
        }
        // A device is unguarded before its grants go, and guarded after they come.
        let devices = with_node.then(|| subjects.devices.guarded(known, safety));
        let devices = devices.filter(|devices| *devices != self.devices);
        if let Some(devices) = &devices {
            let kept = |(number, guarded): (&DeviceNumber, &bool)| {
                (*number, *guarded && devices.get(number) == Some(&true))
            };
            changes.extend(self.set_devices(self.devices.iter().map(kept).collect()));
        }
        let pools = || subjects.cpus.pools(known).filter(|_| safety.mode() == Mode::Enforce);
        for (id, deputy) in pools() {
            if with_node || !self.pools.contains_key(&id) {
                let guard = subjects.cpus.pool_guard(known, safety, deputy);
                if self.pools.insert(id, guard.clone()).as_ref() != Some(&guard) {
                    changes.push(PolicyChange::Pool(id, Some(guard)));
                }
            }
        }
        for tracked in judged {
            changes.extend(self.set_guard(tracked.cgroup, guard_of(known, subjects, safety, tracked)));
        }
        if with_node {
            let live: BTreeSet<_> = pools().map(|(id, _)| id).collect();
            let unused = self.pools.extract_if(.., |id, _| !live.contains(id));
            changes.extend(unused.map(|(id, _)| PolicyChange::Pool(id, None)));
        }
        changes.extend(devices.and_then(|devices| self.set_devices(devices)));
        if let Some(generation) = generation.filter(|_| self.armed_for != generation || self.is_lease_due) {
            (self.armed_for, self.is_lease_due) = (Some(generation), false);
            changes.push(PolicyChange::Arm(generation));
        }
        out.effects.extend(changes.into_iter().map(Effect::Policy));
    }

    fn set_guard(&mut self, cgroup: CgroupId, guard: Option<Guard>) -> Option<PolicyChange> {
        let is_missing = self.left_out.remove(&cgroup);
        match (self.guards.get_mut(&cgroup), &guard) {
            (None, None) => return None,
            (Some(installed), Some(guard)) if installed == guard && !is_missing => return None,
            (Some(installed), Some(guard)) => installed.clone_from(guard),
            (None, Some(guard)) => drop(self.guards.insert(cgroup, guard.clone())),
            (Some(_), None) => drop(self.guards.remove(&cgroup)),
        }
        Some(PolicyChange::Workload(cgroup, guard))
    }

    fn set_devices(&mut self, devices: BTreeMap<DeviceNumber, bool>) -> Option<PolicyChange> {
        (devices != self.devices).then(|| {
            self.devices.clone_from(&devices);
            PolicyChange::Devices(devices)
        })
    }
}

fn guard_of(known: &Known, subjects: &Subjects, safety: &Safety, tracked: &Tracked) -> Option<Guard> {
    let (workload, ledger) = (&tracked.workload, known.ledger_of(tracked));
    if !workload.role.is_placed()
        || safety.mode() != Mode::Enforce
        || ledger.awaits_api(workload)
        || known.ledgers.is_left_behind(ledger)
    {
        return None;
    }
    let (cpus, mems) = subjects.cpus.guards(known, safety, tracked);
    Some(Guard {
        cpus,
        mems,
        devices: subjects.devices.guard(known, safety, tracked),
        granted: subjects.devices.granted_to(known, tracked),
        leaf: tracked.state.leaf,
        is_orchestrator: known.ledgers.is_orchestrators_agent(&workload.holder),
    })
}
