//! Judging devices from where their owner stands: is the node there, and would an open be let through?

use std::collections::BTreeSet;
use std::time::Duration;

use super::suspicions::{SECOND_LOOK, Suspicions};
use crate::engine::brake::Matter;
use crate::engine::findings::Scope;
use crate::engine::node::Tracked;
use crate::engine::restraint::Fight;
use crate::engine::{Effect, Engine};
use crate::model::{
    Action, CgroupId, DeviceNode, DeviceNumber, Event, EventKind, Fault, Inside, Listing, Mode, NodeView,
    Passage, Permissions, Rule, Time,
};
use crate::rules::device::access;

/// A repair also fails if the device is revoked again before it is verified, so the first retry comes soon.
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const UNREADABLE_FILTER: &str = "a device filter that allocguard cannot read";

#[derive(Default)]
pub struct Memory {
    pub suspicions: Suspicions,
    pub unchecked: BTreeSet<String>,
    /// Devices on which its opens have failed. That stands in for a filter that cannot be read.
    denied: BTreeSet<DeviceNumber>,
    /// The revocations that a repair is under way for.
    repairing: Option<Vec<Fault>>,
    no_repair_before: Time,
    pause: Duration,
    fight: Fight,
}

impl Engine {
    /// The nodes that this workload must be able to open. Answer with [`crate::engine::Input::Inspected`].
    pub fn nodes_to_inspect(&self, cgroup: CgroupId) -> Vec<DeviceNode> {
        let tracked = self.node.workloads.get(&cgroup);
        let Some(tracked) =
            tracked.filter(|tracked| tracked.is_judged() && tracked.listing != Listing::Departed)
        else {
            return Vec::new();
        };
        let (holder, asked_for) = (&tracked.workload.holder, &tracked.workload.initial_devices);
        let sound = self
            .allocations_of(&holder.group)
            .filter(|one| !self.devices.health.troubled.contains(&one.holder));
        let was_asked_for = |node: &DeviceNode| node.number.is_some_and(|number| asked_for.contains(&number));
        let own = sound.flat_map(|allocation| {
            // A spec may have gained nodes since the runtime applied it.
            let was_applied = allocation.resolved_by_runtime && allocation.handed_out().any(was_asked_for);
            // Only the bundle says which container uses a claim of the whole pod.
            let is_own = move |node: &&DeviceNode| {
                node.number.is_some()
                    && (allocation.holder == *holder
                        || (allocation.holder.member.is_empty() && was_asked_for(node)))
            };
            allocation.handed_out().filter(is_own).map(move |node| DeviceNode {
                optional: node.optional || (was_applied && !was_asked_for(node)),
                ..node.clone()
            })
        });
        own.collect()
    }

    pub(in crate::engine) fn on_denied(
        &mut self,
        cgroup: CgroupId,
        number: DeviceNumber,
        wanted: Permissions,
        now: Time,
    ) {
        let is_own = |node: &DeviceNode| node.number == Some(number) && node.permissions.covers(wanted);
        if self.nodes_to_inspect(cgroup).iter().any(is_own)
            && let Some(tracked) = self.node.workloads.get_mut(&cgroup)
        {
            tracked.devices.reach.denied.insert(number);
            self.effects.push(Effect::Observe(cgroup, now));
        }
    }

    /// The device has been opened, so whatever denied it is gone.
    pub(super) fn note_passage(&mut self, cgroup: CgroupId, number: DeviceNumber) {
        if let Some(tracked) = self.node.workloads.get_mut(&cgroup) {
            tracked.devices.reach.denied.remove(&number);
        }
    }

    pub(in crate::engine) fn on_inspected(&mut self, cgroup: CgroupId, views: Vec<NodeView>, now: Time) {
        let Some(tracked) =
            self.node.workloads.get_mut(&cgroup).filter(|_| self.ledger.devices.doubt.is_none())
        else {
            return;
        };
        if tracked.devices.reach.repairing.is_some() {
            return;
        }
        let faults = views.iter().filter_map(|view| judge(tracked, view, &views)).collect();
        self.effects.extend(note_unchecked(tracked, &views).into_iter().map(Effect::from));
        let memory = &mut tracked.devices.reach;
        let lasting = memory.suspicions.lasting(faults, now);
        if memory.suspicions.is_waiting() {
            self.effects.push(Effect::Observe(cgroup, now + SECOND_LOOK));
        }
        let (mut revoked, mut faults): (Vec<_>, Vec<_>) =
            lasting.into_iter().partition(|fault| fault.rule == Rule::DeviceRevoked);
        let (is_fighting, is_resting) = (memory.fight.opponent(now).is_some(), now < memory.no_repair_before);
        if is_fighting {
            faults.push(access::revoked_again_and_again(tracked.name()));
        }

        let wanted = self
            .node
            .workloads
            .get(&cgroup)
            .is_some_and(|own| self.mode_for(Rule::DeviceRevoked, own) >= Mode::Repair);
        // The node inside bears the ledger out, and one reload revokes the devices of all containers at once.
        let is_borne_out = views.iter().all(|view| view.node.optional || view.inside != Inside::Unknown);
        if revoked.is_empty() {
            self.brake.agrees(Matter::Devices, cgroup);
        }
        let may_count = wanted && !revoked.is_empty() && !is_fighting && !is_resting;
        let is_admitted = may_count && (is_borne_out || self.brake.admits(Matter::Devices, cgroup, now));
        if may_count && !is_admitted && !self.brake.holds(Matter::Devices) {
            return self.effects.push(Effect::Observe(cgroup, now));
        }
        if !wanted {
            revoked.iter_mut().for_each(|fault| fault.action = Action::WouldRepair);
        } else if is_admitted {
            let is_revoked = |node: &DeviceNode| {
                node.number
                    .is_some_and(|number| revoked.iter().any(|fault| fault.about == number.to_string()))
            };
            let nodes = views.into_iter().map(|view| view.node).filter(is_revoked).collect();
            self.effects.push(Effect::RestoreAccess(cgroup, nodes));
            if let Some(tracked) = self.node.workloads.get_mut(&cgroup) {
                tracked.devices.reach.repairing = Some(revoked);
            }
            return;
        }
        faults.extend(revoked);
        self.findings.set(Scope::Reach(cgroup), faults, now);
        self.dirty.insert(cgroup);
    }

    pub(in crate::engine) fn on_access_restored(&mut self, cgroup: CgroupId, works: bool, now: Time) {
        let Some(memory) = self.node.workloads.get_mut(&cgroup).map(|tracked| &mut tracked.devices.reach)
        else {
            return;
        };
        if works {
            (memory.denied, memory.suspicions, memory.pause) = Default::default();
            memory.fight.undone_by(&Default::default(), now);
        } else {
            memory.pause = (2 * memory.pause).clamp(FIRST_RETRY, LONGEST_RETRY);
            memory.no_repair_before = now + memory.pause;
        }
        let action = if works { Action::Repaired } else { Action::None };
        for fault in memory.repairing.take().into_iter().flatten() {
            self.findings.strike(Scope::Reach(cgroup), fault.with_action(action), 1, now);
        }
        self.effects.push(Effect::Observe(cgroup, now));
        self.dirty.insert(cgroup);
    }

    /// Whether a look at this workload can end or confirm something, even with no node left to inspect.
    pub fn watches_reach(&self, cgroup: CgroupId) -> bool {
        self.findings.has_open(Scope::Reach(cgroup))
            || self.node.workloads.get(&cgroup).is_some_and(|tracked| {
                let memory = &tracked.devices.reach;
                !memory.unchecked.is_empty() || memory.suspicions.is_waiting()
            })
    }
}

fn judge(tracked: &Tracked, view: &NodeView, all: &[NodeView]) -> Option<Fault> {
    let (owner, node, number) = (tracked.name(), &view.node, view.node.number?);
    // A plugin may map several devices to one path, of which the runtime keeps one.
    let is_displaced = |found| {
        all.iter()
            .any(|other| other.node.number == Some(found) && other.node.container_path == node.container_path)
    };
    match (view.inside, &view.passage) {
        (Inside::Absent | Inside::Unknown, _) if node.optional => None,
        (Inside::Absent, _) => Some(access::missing_inside(owner, node)),
        (Inside::Found(found), _) if found != number => {
            (!is_displaced(found)).then(|| access::wrong_inside(owner, node, number, found))
        }
        (_, Passage::Denied(filter, actor)) => {
            Some(access::revoked(owner, node, number, filter).by(actor.as_deref()))
        }
        (_, Passage::Unknown) if tracked.devices.reach.denied.contains(&number) => {
            Some(access::revoked(owner, node, number, UNREADABLE_FILTER))
        }
        _ => None,
    }
}

/// Returns an event for each note that is new.
fn note_unchecked(tracked: &mut Tracked, views: &[NodeView]) -> Vec<Event> {
    let name = tracked.name().clone();
    let hidden = views.iter().any(|view| view.inside == Inside::Unknown);
    let unreadable = views.iter().any(|view| view.passage == Passage::Unknown);
    let notes = [
        hidden.then(|| format!("the device nodes inside {name}: its /dev cannot be seen")),
        unreadable.then(|| format!("whether {name} may open its devices: its device filter cannot be read")),
    ];
    let before =
        std::mem::replace(&mut tracked.devices.reach.unchecked, notes.into_iter().flatten().collect());
    let event = |note| Event::new(EventKind::DeviceUnchecked, format!("Not checked: {note}."), Some(&name));
    tracked.devices.reach.unchecked.difference(&before).map(event).collect()
}
