//! Deriving the kernel's policy. The kernel refuses only what the engine would call wrong.

use std::collections::{BTreeMap, BTreeSet};

use super::node::Tracked;
use super::{Effect, Engine};
use crate::model::{
    CgroupId, CpuSet, DeviceGuard, DeviceNumber, Guard, Mode, PolicyChange, Resource, Role, Rule, SetGuard,
    Time,
};

/// What the kernel was last told.
#[derive(Default)]
pub struct Installed {
    protected: CpuSet,
    ignored: CpuSet,
    devices: BTreeMap<DeviceNumber, bool>,
    armed_for: Option<u64>,
    lease_due: bool,
}

impl Installed {
    pub fn renew_lease(&mut self) {
        self.lease_due = true;
    }
}

impl Engine {
    pub(super) fn update_kernel(&mut self, dirty: &BTreeSet<CgroupId>, sweep: bool, now: Time) {
        let mut changes = Vec::new();
        let generation = self.generation.filter(|_| self.mode() == Mode::Enforce);
        // Fingerprints depend on what is ignored, so the two cannot change one after the other.
        if (generation.is_none() || self.kernel.ignored != self.node.ignored)
            && self.kernel.armed_for.take().is_some()
        {
            changes.push(PolicyChange::Disarm);
        }
        let guards: Vec<_> = dirty
            .iter()
            .filter_map(|id| Some((*id, self.guard(self.node.workloads.get(id)?, now))))
            .collect();
        let protected = self.protected(dirty, sweep, now);
        if (&protected, &self.node.ignored) != (&self.kernel.protected, &self.kernel.ignored) {
            (self.kernel.protected, self.kernel.ignored) = (protected.clone(), self.node.ignored.clone());
            changes.push(PolicyChange::Masks { protected, ignored: self.node.ignored.clone() });
        }
        // A device is unguarded before its grants go, and guarded after they come.
        let devices = sweep.then(|| self.guarded_devices()).filter(|devices| *devices != self.kernel.devices);
        if let Some(devices) = &devices {
            let kept = |(number, guarded): (&DeviceNumber, &bool)| {
                (*number, *guarded && devices.get(number) == Some(&true))
            };
            self.set_devices(self.kernel.devices.iter().map(kept).collect(), &mut changes);
        }
        for (cgroup, guard) in guards {
            if let Some(tracked) =
                self.node.workloads.get_mut(&cgroup).filter(|tracked| tracked.guard != guard)
            {
                tracked.guard.clone_from(&guard);
                changes.push(PolicyChange::Workload(cgroup, guard));
            }
        }
        devices.into_iter().for_each(|devices| self.set_devices(devices, &mut changes));
        if let Some(generation) =
            generation.filter(|_| self.kernel.armed_for != generation || self.kernel.lease_due)
        {
            (self.kernel.armed_for, self.kernel.lease_due) = (Some(generation), false);
            changes.push(PolicyChange::Arm(generation));
        }
        self.effects.extend(changes.into_iter().map(Effect::Policy));
    }

    fn set_devices(&mut self, devices: BTreeMap<DeviceNumber, bool>, changes: &mut Vec<PolicyChange>) {
        if devices != self.kernel.devices {
            self.kernel.devices.clone_from(&devices);
            changes.push(PolicyChange::Devices(devices));
        }
    }

    fn guarded_devices(&self) -> BTreeMap<DeviceNumber, bool> {
        let trusted = self.ledger.devices.doubt.is_none();
        self.devices
            .managed
            .iter()
            .map(|(number, device)| (*number, trusted && self.is_refusable(device)))
            .collect()
    }

    /// Exclusive CPUs that no shared workload can rightly be given. Between sweeps this only shrinks.
    fn protected(&self, dirty: &BTreeSet<CgroupId>, sweep: bool, now: Time) -> CpuSet {
        let shared = dirty
            .iter()
            .filter_map(|id| self.node.workloads.get(id))
            .filter(|tracked| self.is_shared(tracked));
        let ranges = shared.flat_map(|tracked| tracked.placement(Resource::Cpus).history.open(now));
        let possible = CpuSet::union_of(ranges.filter(|range| !range.is_exact()).map(|range| &range.most));
        (if sweep { &self.node.exclusive } else { &self.kernel.protected }) - &possible
    }

    fn is_shared(&self, tracked: &Tracked) -> bool {
        tracked.is_judged()
            && tracked.workload.role != Role::InPool
            && self.own_cpus(&tracked.workload.holder).is_none()
    }

    fn guard(&self, tracked: &Tracked, now: Time) -> Option<Guard> {
        if tracked.workload.role == Role::Sandbox || self.mode() != Mode::Enforce || self.awaits_api(tracked)
        {
            return None;
        }
        let guards_devices = self.mode_for(Rule::DeviceForeign, tracked) == Mode::Enforce
            && !self.may_open_any_device(tracked)
            && !self.may_precede_a_plugin(tracked);
        Some(Guard {
            cpus: self.set_guard(tracked, Resource::Cpus, now).unwrap_or_default(),
            mems: self.set_guard(tracked, Resource::Mems, now).unwrap_or_default(),
            devices: match (guards_devices, tracked.state.running) {
                (false, _) => DeviceGuard::Off,
                (true, false) => DeviceGuard::OnceStarted,
                (true, true) => DeviceGuard::On,
            },
            granted: self.granted_devices(tracked),
            spares_orchestrator: self.ledger.api.is_some(),
            is_orchestrator: self
                .ledger
                .api
                .as_ref()
                .is_some_and(|api| api.agents.contains(&tracked.workload.holder.group)),
        })
    }

    fn set_guard(&self, tracked: &Tracked, resource: Resource, now: Time) -> Option<SetGuard> {
        let placement = tracked.placement(resource);
        placement.history.current().filter(|_| tracked.is_judged() && self.may_act_on(resource))?;
        let enforces = |rule| self.mode_for(rule, tracked) == Mode::Enforce;
        let drift = if resource == Resource::Cpus { Rule::CpuDrift } else { Rule::MemsDrift };
        let only_protected = !enforces(drift) || placement.history.open(now).any(|range| !range.is_exact());
        let usable = match resource {
            Resource::Cpus => enforces(Rule::CpuDoublePin) && (!only_protected || self.is_shared(tracked)),
            Resource::Mems => !only_protected,
        };
        if !usable {
            return None;
        }
        // Writing again what is there, or what the runtime has stored, changes nothing and is never refused.
        let file = tracked.state.file(resource);
        let stored = placement.delivered.as_ref().or(tracked.workload.initial(resource));
        let promised =
            placement.history.open(now).map(|range| range.target()).filter(|target| !target.is_empty());
        let exact = placement.history.open(now).filter(|range| range.is_exact()).map(|range| &range.most);
        let ignored = self.ignored_for(resource);
        let values = exact.chain(promised.last()).chain(stored).chain([&file.configured]);
        let mut permitted: BTreeSet<_> = values.map(|value| value - &ignored).collect();
        let all = if resource == Resource::Cpus { &self.node.online } else { &self.node.memory_nodes };
        if permitted.contains(&(all - &ignored)) {
            // An empty value is another way to say "all".
            permitted.insert(CpuSet::default());
        }
        Some(SetGuard { permitted, only_protected })
    }
}
