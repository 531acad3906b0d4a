//! Devices: whether each owner has its own, and nobody else does.

mod grants;
mod health;
mod lockouts;
mod lost;
mod observers;
mod opens;
mod reach;
mod rules;
mod starts;
mod suspicions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::grants::{Grants, ManagedDevice};
use super::Subject;
use crate::decisions::Decisions;
use crate::known::Known;
use crate::ledger::Change;
use crate::messages::Effect;
use crate::model::{
    Actor, CgroupId, DeviceAllocation, DeviceNumber, GroupId, Holder, Listing, ResourceName, WorkloadName,
};
use crate::workloads::Tracked;

#[derive(Default)]
pub struct Devices {
    managed: BTreeMap<DeviceNumber, ManagedDevice>,
    /// By group.
    grants: BTreeMap<GroupId, Grants>,
    /// Groups in which a device plugin or infrastructure has been seen. Its restarts do not end that.
    exempt: BTreeSet<GroupId>,
    /// Only the workloads that have had to do with a device.
    workloads: BTreeMap<CgroupId, WorkloadDevices>,
    /// What could not be seen inside each workload. Every round asks for these, so only workloads with a note are here.
    unseen: BTreeMap<CgroupId, BTreeSet<String>>,
    /// The resources that the ledger has had entries for. These outlast a container, for as long as its group does.
    resources: BTreeMap<Holder, BTreeSet<ResourceName>>,
    /// What host processes have open, of the devices with room for one user.
    on_the_host: Vec<(DeviceNumber, Actor)>,
    health: health::Health,
    holds: starts::Holds,
}

/// What is remembered about one workload's devices.
#[derive(Default)]
struct WorkloadDevices {
    /// It keeps these after the ledger drops them: a deleted pod uses its devices until it is killed.
    ever_granted: BTreeSet<DeviceNumber>,
    descriptors: Vec<(DeviceNumber, Actor)>,
    reach: reach::Reach,
    started_early: starts::Verdicts,
}

impl Subject for Devices {
    fn follow_ledgers(&mut self, known: &Known, _out: &mut Decisions, _changes: &[Change]) {
        self.index_grants(known);
    }

    fn track(&mut self, known: &Known, out: &mut Decisions, tracked: &Tracked) {
        let is_unlisted = known
            .ledger_of(tracked)
            .roster
            .as_ref()
            .is_some_and(|roster| roster.containers_of(tracked.name()).is_none());
        if is_unlisted && !self.managed.is_empty() {
            out.effects.push(Effect::ConfirmLedger);
        }
    }

    fn forget(&mut self, _known: &Known, _out: &mut Decisions, tracked: &Tracked) {
        self.workloads.remove(&tracked.cgroup);
        self.unseen.remove(&tracked.cgroup);
    }

    fn concerns_others(&self, tracked: &Tracked) -> bool {
        tracked.workload.manages_devices
            || self.resources.contains_key(tracked.holder())
            || self.grants.contains_key(&tracked.holder().group)
    }

    fn judge_node(&mut self, known: &Known, out: &mut Decisions) {
        self.index(known, out);
        self.judge_health(known, out);
        self.judge_lockouts(known, out);
        self.judge_holds(known, out);
    }

    fn judge_workload(&mut self, known: &Known, out: &mut Decisions, tracked: &Tracked) {
        self.judge_descriptors(known, out, tracked);
        self.judge_start(known, out, tracked);
    }

    fn is_at_rest(&self, known: &Known, tracked: &Tracked) -> bool {
        let has_descriptors =
            self.workloads.get(&tracked.cgroup).is_some_and(|own| !own.descriptors.is_empty());
        let awaits_listing = tracked.workload.role.is_placed()
            && known.ledger_of(tracked).roster.is_some()
            && !matches!(tracked.listing, Listing::Listed { .. });
        let mut allocations = self.allocations_of(known, &tracked.holder().group);
        !has_descriptors && !awaits_listing && !allocations.any(starts::is_waiting)
    }

    fn undecided(&self, _known: &Known) -> Vec<String> {
        Vec::from_iter(self.is_suspicious().then(|| "a device".to_owned()))
    }
}

impl Devices {
    pub fn managed(&self) -> &BTreeMap<DeviceNumber, ManagedDevice> {
        &self.managed
    }

    /// Whether something awaits a second look.
    pub fn is_suspicious(&self) -> bool {
        self.health.examined.values().any(|one| one.suspicions.is_waiting())
            || self.workloads.values().any(|own| own.reach.suspicions.is_waiting())
    }

    /// The parts of live allocations that cannot be checked, described for people.
    pub fn unchecked(&self) -> impl Iterator<Item = &String> {
        self.notes(false).chain(self.unseen.values().flatten())
    }

    /// The live allocations that name nothing which could be checked, described for people.
    pub fn abstract_allocations(&self) -> impl Iterator<Item = &String> {
        self.notes(true)
    }

    fn notes(&self, of_abstract_ones: bool) -> impl Iterator<Item = &String> {
        let all = self.health.examined.values().flat_map(|one| &one.unchecked);
        all.filter(move |(_, is_abstract)| **is_abstract == of_abstract_ones).map(|(note, _)| note)
    }
}

fn is_in_doubt(known: &Known, tracked: &Tracked) -> bool {
    known.ledger_of(tracked).doubts_devices_of(tracked.holder())
}

fn is_live(known: &Known, allocation: &DeviceAllocation) -> bool {
    allocation.standing || known.workloads.group_runs(&allocation.holder.group)
}

fn owner_of(known: &Known, allocation: &DeviceAllocation) -> Arc<WorkloadName> {
    match &allocation.pod {
        Some((namespace, pod)) if known.workloads.find(&allocation.holder).is_none() => {
            WorkloadName::of_pod(namespace, pod, &allocation.holder).into()
        }
        _ => known.name_of(&allocation.holder),
    }
}
