//! Who may open which device.

use std::collections::{BTreeMap, BTreeSet};

use super::{Devices, is_in_doubt, is_live};
use crate::decisions::Decisions;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{
    AuthorityId, DeviceAllocation, DeviceGuard, DeviceNode, DeviceNumber, GroupId, Holder, HostPath, Listing,
    Mode, ResourceName, Rule,
};
use crate::safety::{Matter, Safety};
use crate::workloads::Tracked;

/// A device node that an authority hands out.
#[derive(Clone, PartialEq)]
pub struct ManagedDevice {
    /// The authority that has allocated it, or else one that has it in stock.
    authority: AuthorityId,
    pub host_path: HostPath,
    resource: ResourceName,
    /// The holders that are alive. With none, the device is unallocated.
    pub holders: Vec<Holder>,
    /// Whose the first holder's allocation is, and whether another party has one too.
    party: Option<GroupId>,
    has_rivals: bool,
    divided: bool,
    pub(super) is_gpu: bool,
    has_one_user: bool,
}

impl ManagedDevice {
    /// A node that is shared by design, or that several pods were given apart from each other, is never refused.
    pub fn is_exclusive(&self) -> bool {
        !self.divided && !self.has_rivals
    }

    pub fn can_be_locked(&self) -> bool {
        self.has_one_user && !self.holders.is_empty()
    }

    pub(super) fn is_in_doubt(&self, known: &Known) -> bool {
        known.ledgers.get(self.authority).devices.doubt.is_some()
    }

    pub(super) fn is_refusable(&self, known: &Known) -> bool {
        self.is_exclusive() && (known.settings.refuse_unallocated || !self.holders.is_empty())
    }
}

/// What a group's allocations give it, whether or not it runs yet.
#[derive(Default)]
pub struct Grants {
    /// Each allocation's ledger, and its position there.
    allocations: Vec<(AuthorityId, usize)>,
    numbers: BTreeSet<DeviceNumber>,
    /// Resources of which it has more than is known.
    opaque: BTreeSet<ResourceName>,
    /// What the runtime was asked to allow counts as granted.
    trusts_bundle: bool,
    /// It has a GPU of its own.
    pub(super) has_gpu: bool,
}

impl Devices {
    /// Follows every change of the ledger, since it holds positions in it.
    pub(super) fn index_grants(&mut self, known: &Known) {
        self.grants.clear();
        let numbered = known.ledgers.iter().flat_map(|ledger| {
            ledger.allocations().iter().enumerate().map(|(position, one)| ((ledger.authority, position), one))
        });
        for (position, allocation) in numbered {
            let grants = self.grants.entry(allocation.holder.group.clone()).or_default();
            grants.allocations.push(position);
            grants.numbers.extend(allocation.nodes.iter().filter_map(DeviceNode::owned_number));
            if !allocation.unchecked.is_empty() {
                grants.opaque.insert(allocation.resource.clone());
            }
            grants.trusts_bundle |= allocation.resolved_by_runtime || !allocation.unchecked.is_empty();
            grants.has_gpu |= allocation
                .nodes
                .iter()
                .any(|node| node.is_gpu() && !node.borrowed && node.owned_number().is_some())
                || allocation.ids.iter().any(|id| id.starts_with("GPU-") || id.starts_with("MIG-"));
        }
    }

    /// Works out which devices are managed, and whose they are.
    pub fn index(&mut self, known: &Known, out: &mut Decisions) {
        let exempt = &mut self.exempt;
        // A ledger file's word counts only for as long as it stands.
        exempt.retain(|group| known.workloads.members(group).any(|member| member.name().pod.is_some()));
        let workloads = known.workloads.iter().map(|tracked| &tracked.workload);
        exempt.extend(workloads.filter(|one| one.manages_devices).map(|one| one.holder.group.clone()));

        // What a doubtful ledger last had stays as it was.
        let kept = self.managed.iter().filter(|(_, device)| device.is_in_doubt(known));
        let mut managed: BTreeMap<_, _> = kept.map(|(number, device)| (*number, device.clone())).collect();
        let usable =
            known.ledgers.iter().filter_map(|ledger| Some((ledger.authority, ledger.devices.usable()?)));
        let nodes = usable.clone().flat_map(|(authority, ledger)| {
            let live = ledger.allocations.iter().filter(|allocation| is_live(known, allocation));
            let allocated = live
                .flat_map(|one| one.nodes.iter().map(move |node| (&one.resource, node, Some(one))))
                .filter(|(_, node, _)| !node.borrowed);
            let stock = ledger.stock.iter().map(|(resource, node)| (resource, node, None));
            allocated.chain(stock).map(move |node| (authority, node))
        });
        for (authority, (resource, node, allocation)) in nodes {
            let Some(number) = node.owned_number() else { continue };
            let device = managed.entry(number).or_insert_with(|| ManagedDevice {
                authority,
                host_path: node.host_path.clone(),
                resource: resource.clone(),
                holders: Vec::new(),
                party: None,
                has_rivals: false,
                divided: false,
                is_gpu: node.is_gpu(),
                has_one_user: node.has_one_user(),
            });
            if device.is_in_doubt(known) || known.ledgers.yields(authority, device.authority) {
                continue;
            }
            device.authority = if allocation.is_some() { authority } else { device.authority };
            device.holders.extend(allocation.map(|one| one.holder.clone()));
            if let Some(party) = allocation.map(DeviceAllocation::party) {
                device.has_rivals |= device.party.get_or_insert_with(|| party.clone()) != party;
            }
            device.divided |= node.divided;
        }
        managed.values_mut().for_each(|device| device.holders.sort());
        // A standing grant ends with its entry, so it is not remembered.
        for allocation in
            usable.flat_map(|(_, ledger)| &ledger.allocations).filter(|allocation| !allocation.standing)
        {
            for member in known.workloads.members(&allocation.holder.group) {
                let own = self.workloads.entry(member.cgroup).or_default();
                own.ever_granted.extend(allocation.nodes.iter().filter_map(DeviceNode::owned_number));
                if *member.holder() == allocation.holder {
                    self.resources
                        .entry(allocation.holder.clone())
                        .or_default()
                        .insert(allocation.resource.clone());
                }
            }
        }
        self.resources.retain(|holder, _| known.workloads.has_group(&holder.group));
        if managed != self.managed {
            self.managed = managed;
            out.worklist
                .add_each(known.workloads.iter().filter(|tracked| self.may_have_grants(known, tracked)));
            out.effects.push(Effect::ScanDescriptors);
        }
    }

    /// The managed devices, and whether a foreign open of each is to be refused.
    pub fn guarded(&self, known: &Known, safety: &Safety) -> BTreeMap<DeviceNumber, bool> {
        let is_trusted = |device: &ManagedDevice| {
            let ledger = known.ledgers.get(device.authority);
            ledger.devices.doubt.is_none()
                && !ledger.is_only_watched
                && !known.ledgers.is_left_behind(ledger)
                && !safety.brake.holds((device.authority, Matter::Devices))
        };
        self.managed
            .iter()
            .map(|(number, device)| (*number, is_trusted(device) && device.is_refusable(known)))
            .collect()
    }

    /// Whether this workload's foreign opens are to be refused.
    pub fn guard(&self, known: &Known, safety: &Safety, tracked: &Tracked) -> DeviceGuard {
        let is_guarded = safety.mode_of(Rule::DeviceForeign, tracked.name()) == Mode::Enforce
            && !is_in_doubt(known, tracked)
            && !self.may_open_any_device(known, tracked)
            && !may_gain_devices(known, tracked);
        match (is_guarded, tracked.state.running) {
            (false, _) => DeviceGuard::Off,
            (true, false) => DeviceGuard::OnceStarted,
            (true, true) => DeviceGuard::On,
        }
    }

    pub(super) fn allocations_of<'a>(
        &'a self,
        known: &'a Known,
        group: &str,
    ) -> impl Iterator<Item = &'a DeviceAllocation> + use<'a> {
        let positions = self.grants.get(group).into_iter().flat_map(|grants| &grants.allocations);
        positions
            .filter_map(|(authority, position)| known.ledgers.get(*authority).allocations().get(*position))
    }

    /// Whether the ledger as it stands gives it the device, or may.
    pub(super) fn is_allocated(
        &self,
        tracked: &Tracked,
        number: DeviceNumber,
        device: &ManagedDevice,
    ) -> bool {
        self.grants.get(&tracked.holder().group).is_some_and(|grants| {
            grants.numbers.contains(&number)
                || grants.opaque.contains(&device.resource)
                || (!grants.opaque.is_empty() && device.holders.is_empty())
                || (grants.trusts_bundle && tracked.workload.initial_devices.contains(&number))
        })
    }

    /// Whether an open is never refused: the device is its own, or was.
    pub(super) fn is_granted(&self, tracked: &Tracked, number: DeviceNumber, device: &ManagedDevice) -> bool {
        self.is_allocated(tracked, number, device)
            || self.was_ever_granted(tracked, number)
            || (tracked.listing == Listing::Unknown && tracked.workload.initial_devices.contains(&number))
    }

    /// Whether its grants can change with the devices that are managed.
    fn may_have_grants(&self, known: &Known, tracked: &Tracked) -> bool {
        self.observer(known, tracked).is_some()
            || !tracked.workload.initial_devices.is_empty()
            || self.workloads.contains_key(&tracked.cgroup)
            || self.grants.contains_key(&tracked.holder().group)
    }

    pub fn granted_to(&self, known: &Known, tracked: &Tracked) -> BTreeSet<DeviceNumber> {
        let (managed, observes) = (&self.managed, self.observer(known, tracked).is_some());
        let is_granted = |number: &DeviceNumber| {
            managed.get(number).is_some_and(|device| {
                (observes && device.is_gpu) || self.is_granted(tracked, *number, device)
            })
        };
        let grants = self.grants.get(&tracked.holder().group);
        if observes || grants.is_some_and(|grants| !grants.opaque.is_empty()) {
            return managed.keys().copied().filter(is_granted).collect();
        }
        // Any other grant names its device, so most workloads need not be compared with each one.
        let earlier = self.workloads.get(&tracked.cgroup).into_iter().flat_map(|own| &own.ever_granted);
        let own = earlier.chain(&tracked.workload.initial_devices);
        own.chain(grants.into_iter().flat_map(|grants| &grants.numbers)).copied().filter(is_granted).collect()
    }

    /// What a deleted pod was given is no longer on record, and it is about to be killed.
    pub(super) fn may_open_any_device(&self, known: &Known, tracked: &Tracked) -> bool {
        let group = &tracked.holder().group;
        self.exempt.contains(group)
            || tracked.listing == Listing::Departed
            || known.ledger_of(tracked).awaits_api(&tracked.workload)
            || known.ledger_of(tracked).is_off_record(tracked.holder())
            || known.ledgers.is_orchestrators_agent(tracked.holder())
    }

    pub(super) fn was_ever_granted(&self, tracked: &Tracked, number: DeviceNumber) -> bool {
        self.workloads.get(&tracked.cgroup).is_some_and(|own| own.ever_granted.contains(&number))
    }
}

/// Whether it may have a right to a device before the kernel can be told.
pub fn may_gain_devices(known: &Known, tracked: &Tracked) -> bool {
    known.ledger_of(tracked).terms.plugs_devices || may_precede_a_plugin(known, tracked)
}

/// Whether it may be the init container of a device plugin, which only a later container's mounts will show.
fn may_precede_a_plugin(known: &Known, tracked: &Tracked) -> bool {
    let roster = known
        .ledger_of(tracked)
        .roster
        .as_ref()
        .filter(|_| !matches!(tracked.listing, Listing::Listed { .. }));
    let (Some(roster), name) = (roster, tracked.name()) else { return false };
    let Some(listed) = roster.containers_of(name) else { return true };
    let exists = |container: &String| {
        let mut members = known.workloads.members(&tracked.holder().group);
        members.any(|member| *member.workload.holder.member == **container)
    };
    roster.listing(name) == Listing::PodOnly && !listed.keys().all(exists)
}
