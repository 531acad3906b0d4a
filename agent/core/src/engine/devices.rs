//! Judging who opens a managed device, and whether allocated devices are there.

use std::collections::BTreeMap;

use super::findings::Scope;
use super::node::{ManagedDevice, Tracked};
use super::{Effect, Engine};
use crate::model::{
    Action, Actor, CgroupId, DeviceNumber, DeviceOpen, Event, EventKind, Fault, Listing, Outcome, Time,
};
use crate::rules::device::{self, Access};

impl Engine {
    pub(super) fn index_devices(&mut self, now: Time) {
        if self.ledger.devices.doubt.is_some() {
            return;
        }
        let mut managed: BTreeMap<DeviceNumber, ManagedDevice> = BTreeMap::new();
        let mut faults = Vec::new();
        let mut grants = Vec::new();
        for allocation in self.ledger.devices.value.iter().flatten() {
            let holder = &allocation.holder;
            let is_live = allocation.standing || self.node.group_runs(&holder.group);
            for node in &allocation.nodes {
                if is_live && !node.present {
                    faults.push(device::missing(
                        &self.node.name_of(holder),
                        &allocation.resource,
                        &node.host_path,
                    ));
                }
                let Some(number) = node.number.filter(|number| !device::is_shared(*number, &node.host_path))
                else {
                    continue;
                };
                grants.extend(
                    self.node.members(&holder.group).map(|(cgroup, _)| (cgroup, number, allocation.standing)),
                );
                if is_live {
                    let new = || ManagedDevice { host_path: node.host_path.clone(), holders: Vec::new() };
                    managed.entry(number).or_insert_with(new).holders.push(holder.clone());
                }
            }
        }
        // A standing grant ends with its entry, so it is not remembered.
        for (cgroup, number, _) in grants.into_iter().filter(|(_, _, standing)| !standing) {
            if let Some(tracked) = self.node.workloads.get_mut(&cgroup) {
                tracked.ever_granted.insert(number);
            }
        }
        self.node.devices = managed;
        self.findings.set(Scope::DeviceNodes, faults, now);
    }

    pub(super) fn is_granted(&self, tracked: &Tracked, number: DeviceNumber, device: &ManagedDevice) -> bool {
        let may_have_left = matches!(tracked.listing, Listing::Departed | Listing::Unknown);
        device.holders.iter().any(|holder| holder.group == tracked.workload.holder.group)
            || tracked.ever_granted.contains(&number)
            || (may_have_left && tracked.workload.initial_devices.contains(&number))
    }

    pub(super) fn may_open_any_device(&self, tracked: &Tracked) -> bool {
        self.node.members(&tracked.workload.holder.group).any(|(_, member)| member.workload.manages_devices)
    }

    fn foreign_access(
        &self,
        cgroup: CgroupId,
        number: DeviceNumber,
        access: (&Actor, Access),
    ) -> Option<Fault> {
        let (tracked, device) = (self.node.workloads.get(&cgroup)?, self.node.devices.get(&number)?);
        let in_order = self.ledger.devices.doubt.is_some()
            || self.is_granted(tracked, number, device)
            || self.may_open_any_device(tracked);
        let action = match access.1 {
            Access::Attempted => Action::Refused,
            _ if in_order => return None,
            Access::Opened if device.is_exclusive() => Action::WouldRefuse,
            _ => Action::None,
        };
        let owner = self.node.name_of(device.holders.last()?);
        Some(device::foreign(tracked.name(), &owner, (number, &device.host_path), access).with_action(action))
    }

    pub(super) fn on_open(&mut self, open: DeviceOpen, now: Time) {
        if self.all_dirty {
            self.index_devices(now);
        }
        let DeviceOpen { workload, device, outcome, actor } = open;
        let access = if outcome == Outcome::Refused { Access::Attempted } else { Access::Opened };
        if let Some(cgroup) = workload
            && let Some(fault) = self.foreign_access(cgroup, device, (&actor, access))
        {
            self.findings.strike(Scope::Descriptors(cgroup), fault, 1, now);
            if outcome == Outcome::Refused {
                self.count_action(cgroup, now);
            }
            return;
        }
        let name = workload.and_then(|cgroup| self.node.workloads.get(&cgroup)).map(Tracked::name);
        let file = self.node.devices.get(&device).map(|device| device.host_path.clone());
        let verb = if outcome == Outcome::Done { "opened" } else { "failed to open" };
        let message = format!("{actor} {verb} {} ({device}).", file.as_deref().unwrap_or("a device"));
        let (observed, errno) = (Some(device.to_string()), Some(outcome.errno()));
        let event = Event {
            actor: Some(actor),
            file,
            observed,
            errno,
            ..Event::new(EventKind::DeviceOpen, message, name)
        };
        self.effects.push(Effect::Event(event));
    }

    pub(super) fn on_descriptors(&mut self, cgroup: CgroupId, mut descriptors: Vec<(DeviceNumber, Actor)>) {
        // One that is in order now may be closed by the time that it is not.
        descriptors
            .retain(|(number, actor)| self.foreign_access(cgroup, *number, (actor, Access::Holds)).is_some());
        if let Some(tracked) = self.node.workloads.get_mut(&cgroup) {
            tracked.descriptors = descriptors;
            self.dirty.insert(cgroup);
        }
    }

    pub(super) fn judge_descriptors(&mut self, cgroup: CgroupId, now: Time) {
        let Some(tracked) = self.node.workloads.get(&cgroup).filter(|_| self.ledger.devices.doubt.is_none())
        else {
            return;
        };
        let held = tracked.descriptors.iter().filter(|_| tracked.state.running);
        let faults = held
            .filter_map(|(number, actor)| self.foreign_access(cgroup, *number, (actor, Access::Holds)))
            .collect();
        self.findings.set(Scope::Descriptors(cgroup), faults, now);
    }
}
