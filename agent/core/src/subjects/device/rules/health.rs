//! An allocated device must be there, be the right one, and be given out once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::model::{Actor, DeviceAllocation, DeviceNode, Fault, Hardware, Rule, WorkloadName};

/// An allocation of a live workload, with what is remembered about its hardware.
pub struct Examination<'a> {
    pub owner: &'a Arc<WorkloadName>,
    pub allocation: &'a DeviceAllocation,
    /// By hardware id, the driver that it had when this holder was first seen with it.
    pub first_drivers: &'a BTreeMap<String, String>,
    /// By PCI address, the process that has lately unbound it.
    pub unbinders: &'a BTreeMap<String, Actor>,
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
        }
        faults.extend(self.allocation.handed_out().filter_map(|node| self.wrong_number(node)));
        faults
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
        let first = self.first_drivers.get(id).unwrap_or(driver);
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
        self.stale_mapping(hardware, is_vfio(driver))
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
        let groups = (allocation.nodes.iter())
            .filter(|node| node.vfio_group().is_some() && !node.divided && !allocation.ids.is_empty());
        let mut rivals = BTreeSet::new();
        for (is_id, key) in
            ids.map(|key| (true, key)).chain(groups.map(|node| (false, (&*node.host_path, None))))
        {
            let first = *first_holders.entry(key).or_insert(index);
            let is_rival = live.get(first).is_some_and(|first| first.holder.group != allocation.holder.group);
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
                    && node.number.is_some_and(|number| !super::is_shared(number, &node.host_path))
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
