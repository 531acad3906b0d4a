//! Judging who opens a managed device, or has it open.

use super::grants::may_gain_devices;
use super::rules::access::{Access, by_possible_observer, foreign};
use super::{Devices, is_in_doubt};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{
    Action, Actor, CgroupId, DeviceNumber, DeviceOpen, Event, EventKind, Fault, Listing, Outcome,
};
use crate::workloads::Tracked;

/// An open that is read late may have been right by an entry that has come and gone unseen. The kubelet
/// drops no entry of a pod that it still lists.
fn predates_ledger(known: &Known, tracked: &Tracked, open: &DeviceOpen) -> bool {
    open.outcome != Outcome::Refused
        && known.ledger_of(tracked).devices.value.as_ref().is_some_and(|devices| open.at < devices.changed_at)
        && tracked.listing == Listing::Unknown
}

impl Devices {
    fn foreign_access(
        &self,
        known: &Known,
        tracked: &Tracked,
        number: DeviceNumber,
        access: (&Actor, Access),
    ) -> Option<Fault> {
        let device = self.managed.get(&number)?;
        let is_granted = self.is_granted(tracked, number, device);
        let observer = self.observer(known, tracked).filter(|_| device.is_gpu);
        // A former owner that lives on beside the new one is reported, though never refused.
        let has_outstayed = !device.holders.is_empty()
            && !self.is_allocated(tracked, number, device)
            && self.was_ever_granted(tracked, number)
            && (known.ledger_of(tracked).roster.is_none() || tracked.listing != Listing::Unknown);
        let in_order = is_in_doubt(known, tracked)
            || device.is_in_doubt(known)
            || self.may_open_any_device(known, tracked)
            || observer.is_some_and(|observer| !observer.is_in_question(known, tracked))
            || (is_granted && !has_outstayed);
        let action = match access.1 {
            Access::Attempted => Action::Refused,
            _ if in_order => return None,
            _ if observer.is_some() => Action::None,
            Access::Opened
                if device.is_refusable(known) && !is_granted && !may_gain_devices(known, tracked) =>
            {
                Action::WouldRefuse
            }
            _ => Action::None,
        };
        let owner = device.holders.last().map(|holder| known.name_of(holder));
        let fault =
            foreign(tracked.name(), owner.as_ref(), (number, &device.host_path), access).with_action(action);
        Some(match observer.filter(|_| action == Action::None) {
            Some(observer) => by_possible_observer(fault, observer.plumbing),
            None => fault,
        })
    }

    fn is_doubtful(&self, known: &Known, number: DeviceNumber) -> bool {
        self.managed.get(&number).is_some_and(|device| device.is_in_doubt(known))
    }

    pub fn on_open(&mut self, known: &Known, out: &mut Decisions, open: DeviceOpen) {
        // ROCm and NVML ask about every GPU. The kernel runs all filters, so ours is asked even after another has denied.
        if open.is_filtered {
            return;
        }
        let tracked = open.workload.and_then(|cgroup| known.workloads.get(cgroup));
        let judged =
            tracked.filter(|tracked| !open.is_past_judging && !predates_ledger(known, tracked, &open));
        let DeviceOpen { workload, device, outcome, actor, is_past_judging, .. } = open;
        if let Some(cgroup) = workload.filter(|_| outcome != Outcome::Refused && !is_past_judging) {
            self.note_passage(cgroup, device);
        }
        let access = if outcome == Outcome::Refused { Access::Attempted } else { Access::Opened };
        if let Some(tracked) = judged
            && let Some(fault) = self.foreign_access(known, tracked, device, (&actor, access))
        {
            return out.findings.strike(Scope::Descriptors(tracked.cgroup), fault, 1, known.now);
        }
        if tracked.is_some_and(|own| {
            is_past_judging && self.foreign_access(known, own, device, (&actor, access)).is_some()
        }) {
            out.effects.push(Effect::UnjudgedAct);
        }
        let file = self.managed.get(&device).map(|device| device.host_path.to_string());
        let verb = if outcome == Outcome::Done { "opened" } else { "failed to open" };
        let message = format!("{actor} {verb} {} ({device}).", file.as_deref().unwrap_or("a device"));
        let (observed, errno) = (Some(device.to_string()), Some(outcome.errno()));
        let event = Event::new(EventKind::DeviceOpen, message, tracked.map(Tracked::name));
        let unjudged = is_past_judging && tracked.is_some();
        out.record(Event { actor: Some(actor), file, observed, errno, unjudged, ..event });
    }

    pub fn on_descriptors(
        &mut self,
        known: &Known,
        out: &mut Decisions,
        cgroup: CgroupId,
        mut descriptors: Vec<(DeviceNumber, Actor)>,
    ) {
        let Some(tracked) = known.workloads.get(cgroup) else { return };
        // One that is in order now may be closed by the time that it is not.
        descriptors.retain(|(number, actor)| {
            self.foreign_access(known, tracked, *number, (actor, Access::Holds)).is_some()
        });
        if !descriptors.is_empty() || self.workloads.contains_key(&cgroup) {
            self.workloads.entry(cgroup).or_default().descriptors = descriptors;
        }
        out.worklist.add(cgroup);
    }

    pub(super) fn judge_descriptors(&self, known: &Known, out: &mut Decisions, tracked: &Tracked) {
        let own = self.workloads.get(&tracked.cgroup).filter(|_| tracked.state.running);
        let held = own.into_iter().flat_map(|own| &own.descriptors);
        // Under doubt, open findings stay open: unchecked is not clean.
        if is_in_doubt(known, tracked) || held.clone().any(|(number, _)| self.is_doubtful(known, *number)) {
            return;
        }
        let faults = held.filter_map(|(number, actor)| {
            self.foreign_access(known, tracked, *number, (actor, Access::Holds))
        });
        out.findings.set(Scope::Descriptors(tracked.cgroup), faults.collect(), known.now);
    }
}
