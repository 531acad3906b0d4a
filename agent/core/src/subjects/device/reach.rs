//! Judging devices from where their owner stands: is the node there, and would an open be let through?

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::rules::access;
use super::suspicions::{SECOND_LOOK, Suspicions};
use super::{Devices, is_in_doubt};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{
    Action, CgroupId, DeviceAllocation, DeviceNode, DeviceNumber, Event, EventKind, Fault, Inside, Listing,
    Mode, NodeView, Passage, Permissions, Rule, Time, WorkloadName,
};
use crate::safety::{Fight, Matter};
use crate::workloads::Tracked;

/// A repair also fails if the device is revoked again before it is verified, so the first retry comes soon.
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const UVM: &str = "/dev/nvidia-uvm";
const UNREADABLE_FILTER: &str = "a device filter that allocguard cannot read";

#[derive(Default)]
pub struct Reach {
    pub suspicions: Suspicions,
    /// Devices on which its opens have failed. That stands in for a filter that cannot be read.
    denied: BTreeSet<DeviceNumber>,
    /// The revocations that a repair is under way for.
    repairing: Option<Vec<Fault>>,
    no_repair_before: Time,
    pause: Duration,
    fight: Fight,
}

impl Devices {
    /// The nodes that this workload must be able to open.
    pub fn nodes_to_inspect(&self, known: &Known, cgroup: CgroupId) -> Vec<DeviceNode> {
        let tracked = known.workloads.get(cgroup);
        let Some(tracked) =
            tracked.filter(|tracked| tracked.is_judged() && tracked.listing != Listing::Departed)
        else {
            return Vec::new();
        };
        let (holder, asked_for) = (&tracked.workload.holder, &tracked.workload.initial_devices);
        let sound =
            self.allocations_of(known, &holder.group).filter(|one| !self.health.is_troubled(&one.holder));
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
        let mut own: Vec<_> = own.collect();
        if tracked.workload.wants_cuda
            && own.iter().any(|node| node.nvidia_minor().is_some())
            && own.iter().all(|node| node.container_path.as_deref() != Some(UVM))
        {
            // No allocation names it, so only its presence can be looked at.
            let (host_path, container_path) = (UVM.into(), Some(UVM.into()));
            own.push(DeviceNode { host_path, container_path, optional: true, ..DeviceNode::default() });
        }
        own
    }

    /// The faults that only all the `views` together show.
    fn judge_views(&self, known: &Known, tracked: &Tracked, views: &[NodeView]) -> Vec<Fault> {
        let is_found = |view: &&NodeView| view.node.number.map(Inside::Found) == Some(view.inside);
        // A plugin hands out nodes for administration too, and a program needs only some of them.
        let shut_out = |allocation: &DeviceAllocation| {
            let is_owned = |node: &DeviceNode| !node.borrowed && node.owned_number().is_some();
            let is_its_own = |view: &&NodeView| {
                allocation.nodes.iter().any(|node| is_owned(node) && node.number == view.node.number)
            };
            let mut own = views.iter().filter(is_found).filter(is_its_own);
            let first = own.next()?;
            let shut = first.shut.filter(|_| own.all(|view| view.shut.is_some()))?;
            Some(access::shut_out(tracked.name(), &first.node, shut))
        };
        let mut faults: Vec<_> =
            self.allocations_of(known, &tracked.holder().group).filter_map(shut_out).collect();
        let lacks_uvm = |view: &NodeView| {
            view.node.optional
                && view.node.container_path.as_deref() == Some(UVM)
                && view.inside == Inside::Absent
        };
        if tracked.workload.wants_cuda
            && views.iter().any(lacks_uvm)
            && views.iter().filter(is_found).any(|view| view.node.nvidia_minor().is_some())
        {
            faults.push(access::no_uvm(tracked.name(), UVM));
        }
        faults
    }

    pub fn on_denied(
        &mut self,
        known: &Known,
        out: &mut Decisions,
        cgroup: CgroupId,
        number: DeviceNumber,
        wanted: Permissions,
    ) {
        let is_own = |node: &DeviceNode| node.number == Some(number) && node.permissions.covers(wanted);
        if self.nodes_to_inspect(known, cgroup).iter().any(is_own) {
            self.workloads.entry(cgroup).or_default().reach.denied.insert(number);
            out.effects.push(Effect::Observe(cgroup, known.now));
        }
    }

    /// The device has been opened, so whatever denied it is gone.
    pub(super) fn note_passage(&mut self, cgroup: CgroupId, number: DeviceNumber) {
        if let Some(own) = self.workloads.get_mut(&cgroup) {
            own.reach.denied.remove(&number);
        }
    }

    pub fn on_inspected(
        &mut self,
        known: &Known,
        out: &mut Decisions,
        cgroup: CgroupId,
        views: Vec<NodeView>,
    ) {
        let Some(tracked) = known.workloads.get(cgroup).filter(|tracked| !is_in_doubt(known, tracked)) else {
            return;
        };
        let mut faults = self.judge_views(known, tracked, &views);
        let (reach, now) = (&mut self.workloads.entry(cgroup).or_default().reach, known.now);
        if reach.repairing.is_some() {
            return;
        }
        faults.extend(views.iter().filter_map(|view| reach.judge(tracked.name(), view, &views)));
        note_unseen(&mut self.unseen, out, tracked, &views);
        let lasting = reach.suspicions.lasting(faults, now);
        if reach.suspicions.is_waiting() {
            out.effects.push(Effect::Observe(cgroup, now + SECOND_LOOK));
        }
        let (mut revoked, mut faults): (Vec<_>, Vec<_>) =
            lasting.into_iter().partition(|fault| fault.rule == Rule::DeviceRevoked);
        let (is_fighting, is_resting) = (reach.fight.opponent(now).is_some(), now < reach.no_repair_before);
        if is_fighting {
            faults.push(access::revoked_again_and_again(tracked.name()));
        }

        let wanted = out.safety.mode_of(Rule::DeviceRevoked, tracked.name()) >= Mode::Repair;
        // The node inside bears the ledger out, and one reload revokes the devices of all containers at once.
        let is_borne_out = views.iter().all(|view| view.node.optional || view.inside != Inside::Unknown);
        if revoked.is_empty() {
            out.safety.brake.agrees(Matter::Devices, cgroup);
        }
        let may_count = wanted && !revoked.is_empty() && !is_fighting && !is_resting;
        let is_admitted = may_count
            && (is_borne_out || out.safety.brake.admits((tracked.judge, Matter::Devices), cgroup, now));
        if may_count && !is_admitted && !out.safety.brake.holds((tracked.judge, Matter::Devices)) {
            return out.effects.push(Effect::Observe(cgroup, now));
        }
        if !wanted {
            revoked.iter_mut().for_each(|fault| fault.action = Action::WouldRepair);
        } else if is_admitted {
            let is_revoked = |node: &DeviceNode| {
                node.number
                    .is_some_and(|number| revoked.iter().any(|fault| fault.about == number.to_string()))
            };
            let nodes = views.into_iter().map(|view| view.node).filter(is_revoked).collect();
            out.effects.push(Effect::RestoreAccess(cgroup, nodes));
            reach.repairing = Some(revoked);
            return;
        }
        faults.extend(revoked);
        out.findings.set(Scope::Reach(cgroup), faults, now);
        out.worklist.add(cgroup);
    }

    pub fn on_access_restored(&mut self, known: &Known, out: &mut Decisions, cgroup: CgroupId, works: bool) {
        let Some(own) = self.workloads.get_mut(&cgroup) else { return };
        let (reach, now) = (&mut own.reach, known.now);
        if works {
            (reach.denied, reach.suspicions, reach.pause) = Default::default();
            reach.fight.undone_by(&Default::default(), now);
        } else {
            reach.pause = (2 * reach.pause).clamp(FIRST_RETRY, LONGEST_RETRY);
            reach.no_repair_before = now + reach.pause;
        }
        let action = if works { Action::Repaired } else { Action::None };
        for fault in reach.repairing.take().into_iter().flatten() {
            out.findings.strike(Scope::Reach(cgroup), fault.with_action(action), 1, now);
        }
        out.effects.push(Effect::Observe(cgroup, now));
        out.worklist.add(cgroup);
    }

    /// Whether a look at this workload can confirm a suspicion, or end a note of what is unchecked.
    pub fn awaits_inspection(&self, cgroup: CgroupId) -> bool {
        self.unseen.contains_key(&cgroup)
            || self.workloads.get(&cgroup).is_some_and(|own| own.reach.suspicions.is_waiting())
    }
}

impl Reach {
    fn judge(&self, owner: &Arc<WorkloadName>, view: &NodeView, all: &[NodeView]) -> Option<Fault> {
        let (node, number) = (&view.node, view.node.number?);
        // A plugin may map several devices to one path, of which the runtime keeps one.
        let is_displaced = |found| {
            all.iter().any(|other| {
                other.node.number == Some(found) && other.node.container_path == node.container_path
            })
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
            (_, Passage::Unknown) if self.denied.contains(&number) => {
                Some(access::revoked(owner, node, number, UNREADABLE_FILTER))
            }
            _ => None,
        }
    }
}

/// Records each note that is new.
fn note_unseen(
    unseen: &mut BTreeMap<CgroupId, BTreeSet<String>>,
    out: &mut Decisions,
    tracked: &Tracked,
    views: &[NodeView],
) {
    let name = tracked.name();
    let hidden = views.iter().any(|view| view.inside == Inside::Unknown);
    let unreadable = views.iter().any(|view| view.passage == Passage::Unknown);
    let notes = [
        hidden.then(|| format!("the device nodes inside {name}: its /dev cannot be seen")),
        unreadable.then(|| format!("whether {name} may open its devices: its device filter cannot be read")),
    ];
    let notes = BTreeSet::from_iter(notes.into_iter().flatten());
    for note in notes.difference(&unseen.remove(&tracked.cgroup).unwrap_or_default()) {
        out.record(Event::new(EventKind::DeviceUnchecked, format!("Not checked: {note}."), Some(name)));
    }
    if !notes.is_empty() {
        unseen.insert(tracked.cgroup, notes);
    }
}
