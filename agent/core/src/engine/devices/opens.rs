//! Judging who opens a managed device, or has it open.

use crate::engine::findings::Scope;
use crate::engine::node::Tracked;
use crate::engine::{Effect, Engine};
use crate::model::{
    Action, Actor, CgroupId, DeviceNumber, DeviceOpen, Event, EventKind, Fault, Listing, Outcome, Time,
};
use crate::rules::device::access::{Access, foreign};

impl Engine {
    fn foreign_access(
        &self,
        cgroup: CgroupId,
        number: DeviceNumber,
        access: (&Actor, Access),
    ) -> Option<Fault> {
        let (tracked, device) = (self.node.workloads.get(&cgroup)?, self.devices.managed.get(&number)?);
        let is_granted = self.is_granted(tracked, number, device);
        // A former owner that lives on beside the new one is reported, though never refused.
        let has_outstayed = !device.holders.is_empty()
            && !self.is_allocated(tracked, number, device)
            && tracked.devices.ever_granted.contains(&number)
            && (self.ledger.roster.is_none() || tracked.listing != Listing::Unknown);
        let in_order = self.ledger.devices.doubt.is_some()
            || self.may_open_any_device(tracked)
            || (is_granted && !has_outstayed);
        let action = match access.1 {
            Access::Attempted => Action::Refused,
            _ if in_order => return None,
            Access::Opened
                if self.is_refusable(device) && !is_granted && !self.may_precede_a_plugin(tracked) =>
            {
                Action::WouldRefuse
            }
            _ => Action::None,
        };
        let owner = device.holders.last().map(|holder| self.node.name_of(holder));
        Some(foreign(tracked.name(), owner.as_ref(), (number, &device.host_path), access).with_action(action))
    }

    /// An open that is read late may have been right by an entry that has come and gone unseen. The kubelet
    /// drops no entry of a pod that it still lists.
    fn predates_ledger(&self, open: &DeviceOpen) -> bool {
        let tracked = open.workload.and_then(|cgroup| self.node.workloads.get(&cgroup));
        open.outcome != Outcome::Refused
            && self.ledger.devices.value.as_ref().is_some_and(|devices| open.at < devices.changed_at)
            && tracked.is_some_and(|tracked| tracked.listing == Listing::Unknown)
    }

    pub(in crate::engine) fn on_open(&mut self, open: DeviceOpen, now: Time) {
        if self.all_dirty {
            self.update_listings();
            self.index_devices();
        }
        let judged = open.workload.filter(|_| !self.predates_ledger(&open));
        let DeviceOpen { workload, device, outcome, actor, .. } = open;
        if let Some(cgroup) = workload.filter(|_| outcome != Outcome::Refused) {
            self.note_passage(cgroup, device);
        }
        let access = if outcome == Outcome::Refused { Access::Attempted } else { Access::Opened };
        if let Some(cgroup) = judged
            && let Some(fault) = self.foreign_access(cgroup, device, (&actor, access))
        {
            self.findings.strike(Scope::Descriptors(cgroup), fault, 1, now);
            return;
        }
        let name = workload.and_then(|cgroup| self.node.workloads.get(&cgroup)).map(Tracked::name);
        let file = self.devices.managed.get(&device).map(|device| device.host_path.clone());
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
        self.effects.push(Effect::from(event));
    }

    pub(in crate::engine) fn on_descriptors(
        &mut self,
        cgroup: CgroupId,
        mut descriptors: Vec<(DeviceNumber, Actor)>,
    ) {
        // One that is in order now may be closed by the time that it is not.
        descriptors
            .retain(|(number, actor)| self.foreign_access(cgroup, *number, (actor, Access::Holds)).is_some());
        if let Some(tracked) = self.node.workloads.get_mut(&cgroup) {
            tracked.devices.descriptors = descriptors;
            self.dirty.insert(cgroup);
        }
    }

    pub(in crate::engine) fn judge_descriptors(&mut self, cgroup: CgroupId, now: Time) {
        let Some(tracked) = self.node.workloads.get(&cgroup).filter(|_| self.ledger.devices.doubt.is_none())
        else {
            return;
        };
        let held = tracked.devices.descriptors.iter().filter(|_| tracked.state.running);
        let faults = held
            .filter_map(|(number, actor)| self.foreign_access(cgroup, *number, (actor, Access::Holds)))
            .collect();
        self.findings.set(Scope::Descriptors(cgroup), faults, now);
    }
}
