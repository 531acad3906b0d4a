//! An allocated device must be there, be the right one, and be given out once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::known::Known;
use crate::model::{
    Actor, CgroupId, DeviceAllocation, DeviceNode, DeviceNumber, Fault, Hardware, Interface, LostSpec, Rule,
    Severity, WorkloadName,
};

/// An allocation of a live workload, with what is remembered about its hardware.
pub struct Examination<'a> {
    pub owner: &'a Arc<WorkloadName>,
    pub allocation: &'a DeviceAllocation,
    /// By hardware id.
    pub first_seen: &'a BTreeMap<String, FirstSeen>,
    /// By PCI address, the process that has lately unbound it.
    pub unbinders: &'a BTreeMap<String, Actor>,
}

/// A function or a GPU as it was when its holder was first seen running with it.
pub struct FirstSeen {
    pub hardware: Hardware,
    /// The holder's latest container, and the numbers that the handed-out nodes had at its start.
    pub container: CgroupId,
    pub numbers: Option<Vec<DeviceNumber>>,
}

impl FirstSeen {
    pub fn of(hardware: &Hardware, allocation: &DeviceAllocation, container: CgroupId) -> Self {
        Self { hardware: hardware.clone(), container, numbers: Some(numbers_of(hardware, allocation)) }
    }

    /// What is assumed of a function that was first seen while it was away, or after it had come back.
    pub fn unseen(self) -> Self {
        Self {
            hardware: Hardware { binding: None, interface: Interface::Elsewhere, ..self.hardware },
            numbers: None,
            ..self
        }
    }
}

const RETURNED: &str = "back, and out of reach";

pub fn is_return_of(fault: &Fault, owner: &WorkloadName, id: &str) -> bool {
    (fault.expected.as_deref(), fault.observed.as_deref()) == (Some(id), Some(RETURNED))
        && fault
            .workload
            .as_ref()
            .is_some_and(|its| (&its.name, &its.pod_uid) == (&owner.name, &owner.pod_uid))
}

fn numbers_of(hardware: &Hardware, allocation: &DeviceAllocation) -> Vec<DeviceNumber> {
    allocation
        .handed_out()
        .filter(|node| node.leads_to.contains(&hardware.id))
        .filter_map(|node| node.number)
        .collect()
}

fn is_vfio(driver: &str) -> bool {
    driver.contains("vfio")
}

impl Examination<'_> {
    pub fn faults(&self) -> Vec<Fault> {
        let mut faults: Vec<_> =
            self.allocation.hardware.iter().filter_map(|one| self.hardware_fault(one)).collect();
        // Its nodes go with the hardware, which is then the better thing to report.
        if faults.is_empty() {
            faults.extend(
                self.allocation.handed_out().filter(|node| !node.present).map(|node| self.no_node(node)),
            );
            faults.extend(
                self.allocation
                    .nodes
                    .iter()
                    .filter(|node| !node.borrowed)
                    .filter_map(|node| self.not_viable(node)),
            );
        }
        faults.extend(self.allocation.handed_out().filter_map(|node| self.wrong_number(node)));
        faults
    }

    /// What is amiss while the devices are all there.
    pub fn warnings(&self, known: &Known) -> Vec<Fault> {
        let DeviceAllocation { holder, unhealthy, lost_spec, .. } = self.allocation;
        let members = known.workloads.members(&holder.group).filter(|one| one.is_judged());
        let members = members.filter(|one| holder.member.is_empty() || one.holder() == holder);
        let Some(created_at) = members.map(|one| one.workload.created_at).min() else { return Vec::new() };
        let unhealthy = unhealthy.iter().filter(|one| {
            let (connected, looked_at) = known.device_plugins;
            one.plugins_needed == 0 || (one.plugins_needed <= connected && one.at < looked_at)
        });
        let unhealthy = unhealthy.flat_map(|one| &one.ids).map(|id| {
            let but = "its plugin no longer calls it healthy; read the plugin's log, and move the workload";
            self.fault(Rule::DeviceUnhealthy, id, but).comparing(id, "not healthy")
        });
        let lost = lost_spec.iter().filter(|lost| created_at < lost.by).map(|LostSpec { name, why, .. }| {
            let but = format!(
                "{why}, so its next restart will fail; have the driver write the spec again, or add the runtime's \
                 folder to cdi_dirs"
            );
            self.fault(Rule::DeviceMissing, name, &but).comparing(name, "no CDI spec").with_severity(Severity::Warning)
        });
        unhealthy.chain(lost).collect()
    }

    fn not_viable(&self, node: &DeviceNode) -> Option<Fault> {
        let (function, driver) = node.blocked_by.as_ref()?;
        let but = format!(
            "that group is not viable, since {function} is in it and is bound to {driver}; unbind that function, or \
             bind it to vfio-pci"
        );
        let fault = self.fault(Rule::DeviceUnusable, &node.host_path, &but);
        Some(fault.comparing(&node.host_path, format!("{function} on {driver}")))
    }

    /// A function that has been bound anew, and that its holder cannot use as it did. This goes on the finding of its absence.
    fn returned(&self, hardware: &Hardware, is_on_vfio: bool) -> Option<Fault> {
        let first =
            self.first_seen.get(&hardware.id).filter(|first| first.hardware.binding != hardware.binding)?;
        let has_no_node = self.allocation.nodes.iter().all(|node| !node.leads_to.contains(&hardware.id));
        let how = match (first.hardware.interface, hardware.interface) {
            (Interface::Elsewhere, Interface::OnTheHost) => "with its network interface on the host",
            (_, Interface::None) if has_no_node => "with no node through which it could be opened again",
            _ if self.stale_mapping(hardware, is_on_vfio).is_some() => "under another node",
            _ if first
                .numbers
                .as_ref()
                .is_some_and(|first| *first != numbers_of(hardware, self.allocation)) =>
            {
                "with another number for its node"
            }
            _ => return None,
        };
        let but = format!("it has gone and come back, {how}; recreate the pod");
        Some(self.fault(Rule::DeviceMissing, &hardware.id, &but).comparing(&hardware.id, RETURNED))
    }

    fn fault(&self, rule: Rule, what: &str, but: &str) -> Fault {
        let Self { owner, allocation: DeviceAllocation { resource, .. }, .. } = self;
        let message = format!("{owner} was given {what} ({resource}), but {but}.");
        Fault::new(rule, message).of(owner).about(format!("{owner} {what}"))
    }

    fn missing(&self, what: &str, state: &str, observed: &str, addresses: &[String]) -> Fault {
        let actor = addresses.iter().find_map(|address| self.unbinders.get(address));
        let but = match actor {
            Some(actor) => format!(
                "{state} since {actor} took it from its driver; restore it, and recreate the workload"
            ),
            None => format!("{state}; check the device and its driver"),
        };
        self.fault(Rule::DeviceMissing, what, &but).by(actor).comparing(what, observed)
    }

    fn no_node(&self, node: &DeviceNode) -> Fault {
        self.missing(&node.host_path, "the host has no such device node", "absent", &node.leads_to)
    }

    fn hardware_fault(&self, hardware: &Hardware) -> Option<Fault> {
        let id = &hardware.id;
        let own_nodes = self.allocation.nodes.iter().filter(|node| node.leads_to.contains(id));
        let mut addresses = vec![id.clone()];
        addresses.extend(
            own_nodes.filter(|node| node.vfio_group().is_none()).flat_map(|node| node.leads_to.clone()),
        );
        let driver = match (&hardware.driver, hardware.present) {
            (_, false) => return Some(self.missing(id, "the host has no such device", "absent", &addresses)),
            (None, _) => return Some(self.missing(id, "no driver is bound to it", "no driver", &addresses)),
            (Some(driver), _) => driver,
        };
        let first =
            self.first_seen.get(id).and_then(|first| first.hardware.driver.as_ref()).unwrap_or(driver);
        let has_group_node = self
            .allocation
            .handed_out()
            .any(|node| node.vfio_group().is_some_and(|own| Some(own) == hardware.iommu_group));
        if !is_vfio(driver) && (is_vfio(first) || has_group_node) {
            return Some(self.missing(
                id,
                &format!("it is bound to {driver} and not to VFIO"),
                driver,
                &addresses,
            ));
        }
        if first != driver {
            let but = format!("its driver is now {driver} and no longer {first}; bind it back");
            return Some(
                self.fault(Rule::DeviceMismatch, id, &but)
                    .by(self.unbinders.get(id))
                    .comparing(first, driver),
            );
        }
        self.returned(hardware, is_vfio(driver)).or_else(|| self.stale_mapping(hardware, is_vfio(driver)))
    }

    /// No node leads to this hardware, and one leads to none of the allocation's.
    fn stale_mapping(&self, hardware: &Hardware, is_on_vfio: bool) -> Option<Fault> {
        let reaches = |node: &DeviceNode, hardware: &Hardware| match node.vfio_group() {
            Some(group) => hardware.iommu_group == Some(group),
            None => node.leads_to.contains(&hardware.id),
        };
        if self.allocation.handed_out().any(|node| reaches(node, hardware)) {
            return None;
        }
        let is_placed = |node: &DeviceNode| match node.vfio_group() {
            Some(_) => is_on_vfio && hardware.iommu_group.is_some(),
            None => node.present && !node.leads_to.is_empty(),
        };
        let is_astray = |node: &&DeviceNode| {
            is_placed(node) && !self.allocation.hardware.iter().any(|one| reaches(node, one))
        };
        let node = self.allocation.handed_out().find(is_astray)?;
        let (id, path) = (&hardware.id, &node.host_path);
        let leads = match (node.present, node.leads_to.first()) {
            (true, Some(other)) => format!("leads to another device, {other}"),
            (true, None) => "does not lead to it".to_owned(),
            (false, _) => "does not exist".to_owned(),
        };
        Some(match node.vfio_group().zip(hardware.iommu_group) {
            Some((given, now)) => {
                let but =
                    format!("it is in IOMMU group {now}, and its node {path} {leads}; recreate the pod");
                self.fault(Rule::DeviceMismatch, id, &but)
                    .comparing(format!("IOMMU group {given}"), format!("IOMMU group {now}"))
            }
            None => self
                .fault(Rule::DeviceMismatch, id, &format!("its node {path} {leads}; recreate the pod"))
                .comparing(id, node.leads_to.first()?),
        })
    }

    fn wrong_number(&self, node: &DeviceNode) -> Option<Fault> {
        let ((file, stated), number) = node.contradicted_by.as_ref().zip(node.number)?;
        let but = format!(
            "that node is {number} on the host and {stated} in {file}; renew the stale one, and restart the container"
        );
        Some(self.fault(Rule::DeviceMismatch, &node.host_path, &but).comparing(number, stated))
    }
}

/// The devices that these allocations give to two groups: each with its first holder's and a later one's index.
/// A plugin's ids are its own, but hardware is the same under any resource name.
pub fn double_allocations<'a>(live: &[&'a DeviceAllocation]) -> Vec<(&'a str, usize, usize)> {
    let (mut first_holders, mut found) = (BTreeMap::new(), Vec::new());
    for (index, allocation) in live.iter().enumerate().filter(|(_, one)| one.shares.is_empty()) {
        let is_hardware = |id: &String| allocation.hardware.iter().any(|hardware| hardware.id == *id);
        let ids =
            allocation.ids.iter().map(|id| (id.as_str(), (!is_hardware(id)).then_some(&allocation.resource)));
        // Only one process can use a VFIO group, whatever ids led to it.
        let groups = (allocation.nodes.iter()).filter(|node| {
            node.vfio_group().is_some() && !node.divided && !node.borrowed && !allocation.ids.is_empty()
        });
        let mut rivals = BTreeSet::new();
        for (is_id, key) in
            ids.map(|key| (true, key)).chain(groups.map(|node| (false, (&*node.host_path, None))))
        {
            let first = *first_holders.entry(key).or_insert(index);
            let is_rival = live.get(first).is_some_and(|first| first.party() != allocation.party());
            if is_rival && (rivals.insert(first) || is_id) {
                found.push((key.0, first, index));
            }
        }
    }
    found
}

/// The devices whose shares add up to more than the whole, each with its first holder and the one that is too many.
pub fn overbookings<'a>(
    live: &[&'a DeviceAllocation],
) -> Vec<(&'a str, &'a DeviceAllocation, &'a DeviceAllocation)> {
    let (mut totals, mut counted, mut found) = (BTreeMap::new(), BTreeSet::new(), BTreeMap::new());
    for allocation in live.iter().copied() {
        // Each container of a pod has an allocation with the pod's whole share.
        for id in allocation.ids.iter().filter(|id| counted.insert((*id, &allocation.holder.group))) {
            for (measure, percent) in &allocation.shares {
                let (first, total) = totals.entry((id, measure)).or_insert((allocation, 0_u32));
                *total = total.saturating_add(*percent);
                if *total > 100 && first.holder != allocation.holder {
                    found.entry(id).or_insert((id.as_str(), *first, allocation));
                }
            }
        }
    }
    found.into_values().collect()
}

/// The nodes of which one authority gives shares, while another gives the whole to a different group.
pub fn rival_grants<'a>(
    live: &[&'a DeviceAllocation],
) -> Vec<(&'a str, &'a DeviceAllocation, &'a DeviceAllocation)> {
    let mut found = Vec::new();
    for shared in live.iter().copied().filter(|one| !one.shares.is_empty()) {
        for whole in live
            .iter()
            .copied()
            .filter(|one| one.shares.is_empty() && one.holder.group != shared.holder.group)
        {
            let is_rival = |node: &&DeviceNode| {
                !node.divided
                    && !node.borrowed
                    && node.owned_number().is_some()
                    && shared.nodes.iter().any(|own| own.number == node.number)
            };
            found.extend(whole.nodes.iter().find(is_rival).map(|node| (&*node.host_path, shared, whole)));
        }
    }
    found
}

pub fn overbooked(id: &str, first: &Arc<WorkloadName>, last: &Arc<WorkloadName>) -> Fault {
    let message = format!(
        "The shares of {id} add up to more than the whole, with {first} and {last} among its holders; recreate one of them."
    );
    Fault { message, ..given_twice(id, first, last) }
}

pub fn given_twice(id: &str, first: &Arc<WorkloadName>, second: &Arc<WorkloadName>) -> Fault {
    // The order of entries means nothing, and changes from save to save.
    let (one, other) = if first.name <= second.name { (first, second) } else { (second, first) };
    let message = format!("The ledger gives device {id} to both {one} and {other}; recreate one of them.");
    Fault { observed: Some(id.to_owned()), ..Fault::new(Rule::LedgerConflict, message) }
        .of(one)
        .against(other)
        .about(format!("{id} {one} {other}"))
}

pub fn entitlement_lost(owner: &Arc<WorkloadName>, resource: &str) -> Fault {
    let message = format!(
        "{owner} was given {resource}, and its entry is gone, so another pod may get the same devices; recreate the pod."
    );
    Fault::new(Rule::EntitlementLost, message)
        .of(owner)
        .about(format!("{owner} {resource}"))
        .comparing(resource, "none")
}

pub fn never_given(owner: &Arc<WorkloadName>, resource: &str) -> Fault {
    let message =
        format!("{owner} asks for {resource} in its spec, and runs with none allocated; recreate the pod.");
    Fault { message, ..entitlement_lost(owner, resource) }
}
