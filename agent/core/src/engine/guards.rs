//! Deriving the kernel's policy. The kernel refuses only what the engine would call wrong.

use std::collections::{BTreeMap, BTreeSet};

use super::brake::Matter;
use super::history::Standing;
use super::node::Tracked;
use super::{Effect, Engine};
use crate::model::{
    CgroupId, CpuSet, DeviceGuard, DeviceNumber, Guard, Masks, Mode, PolicyChange, Resource, Role, Rule,
    SetGuard, Time,
};
use crate::rules::cpu::Range;

/// What the kernel was last told.
#[derive(Default)]
pub struct Installed {
    masks: Masks,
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
        if (generation.is_none() || self.kernel.masks.ignored != self.node.ignored)
            && self.kernel.armed_for.take().is_some()
        {
            changes.push(PolicyChange::Disarm);
        }
        let guards: Vec<_> = dirty
            .iter()
            .filter_map(|id| Some((*id, self.guard(self.node.workloads.get(id)?, now))))
            .collect();
        let masks = self.masks(dirty, sweep, now);
        if masks != self.kernel.masks {
            self.kernel.masks = masks.clone();
            changes.push(PolicyChange::Masks(masks));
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
        let trusted = self.ledger.devices.doubt.is_none() && !self.brake.holds(Matter::Devices);
        self.devices
            .managed
            .iter()
            .map(|(number, device)| (*number, trusted && self.is_refusable(device)))
            .collect()
    }

    /// Between sweeps they only shrink.
    fn masks(&self, dirty: &BTreeSet<CgroupId>, sweep: bool, now: Time) -> Masks {
        let mut masks = self.kernel.masks.clone();
        masks.ignored.clone_from(&self.node.ignored);
        if sweep {
            (masks.protected, masks.lenient) = (self.node.exclusive.clone(), self.node.exclusive.clone());
        }
        let guarded = dirty.iter().filter_map(|id| self.node.workloads.get(id));
        for tracked in guarded.filter(|tracked| tracked.is_judged() && tracked.workload.role != Role::InPool)
        {
            let history = &tracked.placement(Resource::Cpus).history;
            let current = history.current().and_then(limit_in);
            if current.is_some() && !self.is_shared(tracked) {
                continue;
            }
            if let Some(limit) = current.filter(|limit| limit.intersects(&masks.protected)) {
                masks.protected = &masks.protected - &limit;
            }
            for limit in history.open(now).filter_map(limit_in) {
                masks.lenient = &masks.lenient - &limit;
            }
        }
        masks
    }

    fn is_shared(&self, tracked: &Tracked) -> bool {
        tracked.is_judged()
            && tracked.workload.role != Role::InPool
            && self.own_cpus(&tracked.workload.holder).is_none()
    }

    fn guard(&self, tracked: &Tracked, now: Time) -> Option<Guard> {
        if !tracked.workload.role.is_placed() || self.mode() != Mode::Enforce || self.awaits_api(tracked) {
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
            leaf: tracked.state.leaf,
            is_orchestrator: self
                .ledger
                .api
                .as_ref()
                .is_some_and(|api| api.agents.contains(&tracked.workload.holder.group)),
        })
    }

    fn set_guard(&self, tracked: &Tracked, resource: Resource, now: Time) -> Option<SetGuard> {
        let placement = tracked.placement(resource);
        let current =
            placement.history.current().filter(|_| tracked.is_judged() && self.may_act_on(resource))?;
        let enforces = |rule| self.mode_for(rule, tracked) == Mode::Enforce;
        let drift = if resource == Resource::Cpus { Rule::CpuDrift } else { Rule::MemsDrift };
        let only_protected = !enforces(drift) || limit_in(current).is_some();
        let usable = match resource {
            Resource::Cpus => enforces(Rule::CpuDoublePin) && (!only_protected || self.is_shared(tracked)),
            Resource::Mems => !only_protected,
        };
        if !usable {
            return None;
        }
        let (ignored, reconciler, grace) =
            (self.ignored_for(resource), self.ledger.reconciler, self.grace_at(tracked.state.at));
        let stored = placement.delivered.as_ref().or(tracked.workload.initial(resource));
        let mut guard = SetGuard {
            only_protected,
            stored: stored.map(|stored| stored - &ignored),
            // The kernel cannot see an API change its mind.
            spared_until: if self.ledger.api.is_some() {
                Time::MAX
            } else {
                placement.history.unsure_until(reconciler, grace, now)
            },
            ..SetGuard::default()
        };
        let mut permit = |value: &CpuSet, until: Time| {
            let known = guard.permitted.entry(value - &ignored).or_default();
            *known = until.max(*known);
        };
        // Writing again what is there changes nothing, and is never refused. Nor is allocguard's own write.
        let file = tracked.state.file(resource);
        let own = placement.write_pending.as_ref().map(|write| &write.value);
        // An earlier value is soon replaced, and must not outlast its grace if the agent does not live to see that.
        let is_passing = |value: &&CpuSet| {
            stored == Some(*value) && placement.history.standing(value, &ignored, now) == Standing::Earlier
        };
        let present = [&file.configured].into_iter().chain(&file.outer).filter(|value| !is_passing(value));
        present.chain(own).for_each(|value| permit(value, Time::MAX));
        for (range, until) in placement.history.graces(reconciler, grace, now).chain([(current, Time::MAX)]) {
            if !range.least.is_empty() {
                permit(&range.least, until);
            }
            if range != current && limit_in(range).is_some() {
                guard.lenient_until = guard.lenient_until.max(until);
            }
        }
        // An empty value is another way to say "all".
        let all = if resource == Resource::Cpus { &self.node.online } else { &self.node.memory_nodes };
        if let Some(until) = guard.permitted.get(&(all - &ignored)).copied() {
            let known = guard.permitted.entry(CpuSet::default()).or_default();
            *known = until.max(*known);
        }
        Some(guard)
    }
}

/// The CPUs of which a promise surely allows more than one choice.
fn limit_in(range: &Range) -> Option<CpuSet> {
    Some(range.sure()).filter(|sure| *sure != range.least)
}
