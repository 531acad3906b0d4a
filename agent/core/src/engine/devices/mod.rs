//! Devices: who may open which, and the judgements that rest on that.

mod health;
mod opens;
mod reach;
mod starts;
mod suspicions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::node::Tracked;
use super::{Effect, Engine};
use crate::model::{Actor, DeviceAllocation, DeviceNode, DeviceNumber, Holder, Listing, Time, WorkloadName};
use crate::rules::device::is_shared;

/// A node that the authority hands out.
#[derive(PartialEq)]
pub struct ManagedDevice {
    pub host_path: String,
    resource: String,
    /// Those that are alive. With none, it is unallocated.
    pub holders: Vec<Holder>,
    divided: bool,
}

impl ManagedDevice {
    /// A node that is shared by design, or that several pods were given, is never refused.
    pub fn is_exclusive(&self) -> bool {
        !self.divided && self.holders.windows(2).all(|pair| pair[0].group == pair[1].group)
    }
}

/// What a group's allocations give it, whether or not it runs yet.
#[derive(Default)]
struct Grants {
    /// Positions in the ledger.
    allocations: Vec<usize>,
    numbers: BTreeSet<DeviceNumber>,
    /// Resources of which it has more than is known.
    opaque: BTreeSet<String>,
    /// What the runtime was asked to allow counts as granted.
    trusts_bundle: bool,
}

/// All that the engine remembers about devices, apart from what belongs to one workload.
#[derive(Default)]
pub struct Devices {
    pub managed: BTreeMap<DeviceNumber, ManagedDevice>,
    grants: BTreeMap<Arc<str>, Grants>,
    /// Groups in which a device plugin or infrastructure has been seen. Its restarts do not end that.
    exempt: BTreeSet<Arc<str>>,
    health: health::Memory,
    starts: starts::Memory,
}

/// What is remembered about one workload's devices.
#[derive(Default)]
pub struct WorkloadDevices {
    /// It keeps these after the ledger drops them: a deleted pod uses its devices until it is killed.
    ever_granted: BTreeSet<DeviceNumber>,
    /// The resources that the ledger has had entries for.
    resources: BTreeSet<String>,
    descriptors: Vec<(DeviceNumber, Actor)>,
    reach: reach::Memory,
    started_early: starts::Verdicts,
}

impl Devices {
    pub fn concern(&self, group: &str) -> bool {
        self.grants.contains_key(group)
    }
}

fn owned_number(node: &DeviceNode) -> Option<DeviceNumber> {
    node.number.filter(|number| !is_shared(*number, &node.host_path))
}

impl Engine {
    /// Follows every change of the ledger, since it holds positions in it.
    pub(super) fn index_grants(&mut self) {
        self.devices.grants.clear();
        for (position, allocation) in self.ledger.allocations().iter().enumerate() {
            let grants = self.devices.grants.entry(allocation.holder.group.clone()).or_default();
            grants.allocations.push(position);
            grants.numbers.extend(allocation.nodes.iter().filter_map(owned_number));
            if !allocation.unchecked.is_empty() {
                grants.opaque.insert(allocation.resource.clone());
            }
            grants.trusts_bundle |= allocation.resolved_by_runtime || !allocation.unchecked.is_empty();
        }
    }

    pub(super) fn index_devices(&mut self) {
        let (node, exempt) = (&self.node, &mut self.devices.exempt);
        // A ledger file's word counts only for as long as it stands.
        exempt.retain(|group| node.members(group).any(|(_, member)| member.name().pod.is_some()));
        let workloads = node.workloads.values().map(|tracked| &tracked.workload);
        exempt.extend(workloads.filter(|one| one.manages_devices).map(|one| one.holder.group.clone()));
        let Some(ledger) = self.ledger.devices.usable() else {
            if self.ledger.devices.doubt.is_none() {
                self.devices.managed.clear();
            }
            return;
        };

        let mut managed: BTreeMap<DeviceNumber, ManagedDevice> = BTreeMap::new();
        let live = ledger.allocations.iter().filter(|allocation| self.is_live(allocation));
        let allocated =
            live.flat_map(|one| one.nodes.iter().map(move |node| (&one.resource, node, Some(&one.holder))));
        for (resource, node, holder) in
            allocated.chain(ledger.stock.iter().map(|(resource, node)| (resource, node, None)))
        {
            let Some(number) = owned_number(node) else { continue };
            let device = managed.entry(number).or_insert_with(|| ManagedDevice {
                host_path: node.host_path.clone(),
                resource: resource.clone(),
                holders: Vec::new(),
                divided: false,
            });
            device.holders.extend(holder.cloned());
            device.divided |= node.divided;
        }
        managed.values_mut().for_each(|device| device.holders.sort());
        // A standing grant ends with its entry, so it is not remembered.
        for allocation in ledger.allocations.iter().filter(|allocation| !allocation.standing) {
            let members: Vec<_> =
                self.node.members(&allocation.holder.group).map(|(cgroup, _)| cgroup).collect();
            for cgroup in members {
                let Some(tracked) = self.node.workloads.get_mut(&cgroup) else { continue };
                tracked.devices.ever_granted.extend(allocation.nodes.iter().filter_map(owned_number));
                if tracked.workload.holder == allocation.holder {
                    tracked.devices.resources.insert(allocation.resource.clone());
                }
            }
        }
        if managed != self.devices.managed {
            self.devices.managed = managed;
            self.effects.push(Effect::ScanDescriptors);
        }
    }

    pub(super) fn judge_devices(&mut self, now: Time) {
        self.judge_device_health(now);
        self.judge_starts(now);
    }

    fn is_live(&self, allocation: &DeviceAllocation) -> bool {
        allocation.standing || self.node.group_runs(&allocation.holder.group)
    }

    fn allocations_of(&self, group: &str) -> impl Iterator<Item = &DeviceAllocation> {
        let positions = self.devices.grants.get(group).into_iter().flat_map(|grants| &grants.allocations);
        positions.filter_map(|position| self.ledger.allocations().get(*position))
    }

    fn owner_of(&self, allocation: &DeviceAllocation) -> Arc<WorkloadName> {
        match &allocation.pod {
            Some((namespace, pod)) if self.node.find(&allocation.holder).is_none() => {
                WorkloadName::of_pod(namespace, pod, &allocation.holder).into()
            }
            _ => self.node.name_of(&allocation.holder),
        }
    }

    /// Whether the ledger as it stands gives it the device, or may.
    fn is_allocated(&self, tracked: &Tracked, number: DeviceNumber, device: &ManagedDevice) -> bool {
        self.devices.grants.get(&tracked.workload.holder.group).is_some_and(|grants| {
            grants.numbers.contains(&number)
                || grants.opaque.contains(&device.resource)
                || (!grants.opaque.is_empty() && device.holders.is_empty())
                || (grants.trusts_bundle && tracked.workload.initial_devices.contains(&number))
        })
    }

    /// Whether an open is never refused: the device is its own, or was.
    pub(super) fn is_granted(&self, tracked: &Tracked, number: DeviceNumber, device: &ManagedDevice) -> bool {
        self.is_allocated(tracked, number, device)
            || tracked.devices.ever_granted.contains(&number)
            || (tracked.listing == Listing::Unknown && tracked.workload.initial_devices.contains(&number))
    }

    pub(super) fn granted_devices(&self, tracked: &Tracked) -> BTreeSet<DeviceNumber> {
        let managed = &self.devices.managed;
        let is_granted = |number: &DeviceNumber| {
            managed.get(number).is_some_and(|device| self.is_granted(tracked, *number, device))
        };
        let grants = self.devices.grants.get(&tracked.workload.holder.group);
        if grants.is_some_and(|grants| !grants.opaque.is_empty()) {
            return managed.keys().copied().filter(is_granted).collect();
        }
        // Any other grant names its device, so most workloads need not be compared with each one.
        let own = tracked.devices.ever_granted.iter().chain(&tracked.workload.initial_devices);
        own.chain(grants.into_iter().flat_map(|grants| &grants.numbers)).copied().filter(is_granted).collect()
    }

    /// What a deleted pod was given is no longer on record, and it is about to be killed.
    pub(super) fn may_open_any_device(&self, tracked: &Tracked) -> bool {
        let group = &tracked.workload.holder.group;
        self.devices.exempt.contains(group)
            || tracked.listing == Listing::Departed
            || self.awaits_api(tracked)
            || self.is_off_record(&tracked.workload.holder)
            || self.ledger.api.as_ref().is_some_and(|api| api.agents.contains(group))
    }

    pub(super) fn is_missing_from_roster(&self, tracked: &Tracked) -> bool {
        self.ledger.roster.as_ref().is_some_and(|roster| roster.containers_of(tracked.name()).is_none())
    }

    /// Whether it may be the init container of a device plugin, which only a later container's mounts will show.
    pub(super) fn may_precede_a_plugin(&self, tracked: &Tracked) -> bool {
        let roster =
            self.ledger.roster.as_ref().filter(|_| !matches!(tracked.listing, Listing::Listed { .. }));
        let (Some(roster), name) = (roster, tracked.name()) else { return false };
        let Some(listed) = roster.containers_of(name) else { return true };
        let exists = |container: &String| {
            let mut members = self.node.members(&tracked.workload.holder.group);
            members.any(|(_, member)| *member.workload.holder.member == **container)
        };
        roster.listing(name) == Listing::PodOnly && !listed.keys().all(exists)
    }

    pub(super) fn is_refusable(&self, device: &ManagedDevice) -> bool {
        device.is_exclusive() && (self.settings.refuse_unallocated || !device.holders.is_empty())
    }

    /// Each managed device's number, host path and owners.
    pub fn managed_devices(&self) -> impl Iterator<Item = (DeviceNumber, &str, Vec<Arc<WorkloadName>>)> {
        self.devices.managed.iter().map(|(number, device)| {
            (
                *number,
                &*device.host_path,
                device.holders.iter().map(|holder| self.node.name_of(holder)).collect(),
            )
        })
    }
}
