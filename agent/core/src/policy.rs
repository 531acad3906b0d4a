//! Keeping the kernel's policy in step with the subjects, in an order that never refuses too much.

use std::collections::BTreeMap;

use crate::decisions::Decisions;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{CgroupId, DeviceNumber, Guard, Masks, Mode, PolicyChange};
use crate::safety::Safety;
use crate::subjects::Subjects;
use crate::workloads::Tracked;

/// What the kernel was last told.
#[derive(Default)]
pub struct Installed {
    pub guards: BTreeMap<CgroupId, Guard>,
    masks: Masks,
    devices: BTreeMap<DeviceNumber, bool>,
    armed_for: Option<u64>,
    is_lease_due: bool,
}

impl Installed {
    pub fn renew_lease(&mut self) {
        self.is_lease_due = true;
    }

    pub fn forget(&mut self, out: &mut Decisions, cgroup: CgroupId) {
        if self.guards.remove(&cgroup).is_some() {
            out.effects.push(Effect::Policy(PolicyChange::Workload(cgroup, None)));
        }
    }

    /// Follows the verdicts on the workloads that were `judged`, which are all of them if `is_whole_node`.
    pub fn update(
        &mut self,
        known: &Known,
        subjects: &Subjects,
        out: &mut Decisions,
        judged: &[&Tracked],
        is_whole_node: bool,
    ) {
        let (safety, mut changes) = (&out.safety, Vec::new());
        let generation = known.ledger.generation.filter(|_| safety.mode() == Mode::Enforce);
        // Fingerprints depend on what is ignored, so the two cannot change one after the other.
        if (generation.is_none() || self.masks.ignored != known.ledger.ignored)
            && self.armed_for.take().is_some()
        {
            changes.push(PolicyChange::Disarm);
        }
        let masks = subjects.cpus.masks(known, (!is_whole_node).then_some(&self.masks), judged);
        if masks != self.masks {
            self.masks = masks.clone();
            changes.push(PolicyChange::Masks(masks));
        }
        // A device is unguarded before its grants go, and guarded after they come.
        let devices = is_whole_node.then(|| subjects.devices.guarded(known, safety));
        let devices = devices.filter(|devices| *devices != self.devices);
        if let Some(devices) = &devices {
            let kept = |(number, guarded): (&DeviceNumber, &bool)| {
                (*number, *guarded && devices.get(number) == Some(&true))
            };
            changes.extend(self.set_devices(self.devices.iter().map(kept).collect()));
        }
        for tracked in judged {
            changes.extend(self.set_guard(tracked.cgroup, guard_of(known, subjects, safety, tracked)));
        }
        changes.extend(devices.and_then(|devices| self.set_devices(devices)));
        if let Some(generation) = generation.filter(|_| self.armed_for != generation || self.is_lease_due) {
            (self.armed_for, self.is_lease_due) = (Some(generation), false);
            changes.push(PolicyChange::Arm(generation));
        }
        out.effects.extend(changes.into_iter().map(Effect::Policy));
    }

    fn set_guard(&mut self, cgroup: CgroupId, guard: Option<Guard>) -> Option<PolicyChange> {
        match (self.guards.get_mut(&cgroup), &guard) {
            (None, None) => return None,
            (Some(installed), Some(guard)) if installed == guard => return None,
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
    let workload = &tracked.workload;
    if !workload.role.is_placed() || safety.mode() != Mode::Enforce || known.ledger.awaits_api(workload) {
        return None;
    }
    let [cpus, mems] = subjects.cpus.guards(known, safety, tracked);
    Some(Guard {
        cpus,
        mems,
        devices: subjects.devices.guard(known, safety, tracked),
        granted: subjects.devices.granted_to(tracked),
        leaf: tracked.state.leaf,
        is_orchestrator: known.ledger.is_orchestrators_agent(&workload.holder),
    })
}
