//! Looking at devices from the workloads' side: what they hold open, and what they can reach.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allocguard_core::engine::{Engine, Input};
use allocguard_core::model::{Actor, CgroupId, DeviceNode, DeviceNumber, NodeView, Time};
use allocguard_core::rounds::{Batch, Look};

use super::glance;
use crate::host::devices::filter::Place;
use crate::host::devices::inside::Roots;
use crate::host::{clock, processes};
use crate::workloads::Inventory;

/// Looking at every descriptor of every workload is the costliest scan, and opens are seen as events.
const DESCRIPTOR_INTERVAL: Duration = Duration::from_secs(60);
/// After an open, when to look whether the descriptor was kept.
pub const DESCRIPTOR_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct DeviceScan {
    next_descriptor_scan: Time,
    /// Workloads that may have come by a descriptor without opening it, with the process if only that can have it.
    suspects: BTreeMap<(CgroupId, Option<i32>), Time>,
}

impl DeviceScan {
    /// Has the next patrol or scan look at the descriptors of all workloads.
    pub fn request_all_descriptors(&mut self) {
        self.next_descriptor_scan = Time::ZERO;
    }

    /// A process can bring a descriptor along, or be handed one.
    pub fn expect_descriptors(
        &mut self,
        engine: &Engine,
        workload: Option<CgroupId>,
        process: Option<u32>,
        at: Time,
    ) {
        if let Some(workload) = workload.filter(|_| engine.manages_devices()) {
            self.suspects.entry((workload, process.map(u32::cast_signed))).or_insert(at + DESCRIPTOR_DELAY);
        }
    }

    /// Covers the workloads that are due, and at times the descriptors of all. Glances follow only if there `are_patrols`.
    pub fn look(
        &mut self,
        inventory: &mut Inventory,
        engine: &Engine,
        batch: &Batch,
        are_patrols: bool,
    ) -> Vec<Input> {
        let Batch { look, due, .. } = batch;
        let all_descriptors = engine.manages_devices()
            && match look {
                Look::Events => false,
                Look::Patrol => self.next_descriptor_scan.is_zero(),
                Look::Scan => self.next_descriptor_scan <= clock::now(),
            };
        if all_descriptors {
            self.next_descriptor_scan = clock::now() + DESCRIPTOR_INTERVAL;
        }
        let (mut inputs, mut spent) = (Vec::new(), Duration::ZERO);
        let suspects =
            if *look == Look::Events { BTreeSet::new() } else { self.take_suspects(inventory, engine) };
        for id in
            if all_descriptors { inventory.workloads.keys().copied().collect() } else { due | &suspects }
        {
            if all_descriptors || engine.watches_descriptors(id) || suspects.contains(&id) {
                let began = clock::worked();
                inputs.push(Input::Descriptors(id, descriptors(inventory, engine, id)));
                spent += clock::worked().saturating_sub(began);
            }
            if !due.contains(&id) {
                continue;
            }
            let nodes = engine.nodes_to_inspect(id);
            if !nodes.is_empty() || engine.watches_reach(id) {
                if are_patrols {
                    glance::note_glimpse(inventory, id, &nodes);
                }
                inputs.push(Input::Inspected(id, inspect(inventory, id, nodes)));
            }
        }
        if all_descriptors {
            tracing::debug!("the scan of open descriptors for devices took {} ns", spent.as_nanos());
        }
        inputs
    }

    /// Each `exec` into a container brings a process, so that one alone is looked at first.
    fn take_suspects(&mut self, inventory: &Inventory, engine: &Engine) -> BTreeSet<CgroupId> {
        let now = clock::now();
        let holds_one = |pid| !processes::open_devices(&[pid], |device| engine.is_managed(device)).is_empty();
        let due = self.suspects.extract_if(.., |_, at| *at <= now).map(|(suspect, _)| suspect);
        due.filter(|(id, pid)| inventory.workloads.contains_key(id) && pid.is_none_or(holds_one))
            .map(|(id, _)| id)
            .collect()
    }
}

fn descriptors(inventory: &Inventory, engine: &Engine, id: CgroupId) -> Vec<(DeviceNumber, Actor)> {
    let held = processes::open_devices(&inventory.own_processes(id), |device| engine.is_managed(device));
    let path = inventory.tree.path(id);
    held.into_iter().filter_map(|(device, pid)| Some((device, processes::describe(pid, &path)?))).collect()
}

fn inspect(inventory: &Inventory, id: CgroupId, nodes: Vec<DeviceNode>) -> Vec<NodeView> {
    let filter = Place::of(&inventory.hierarchy, &inventory.tree.path(id)).read();
    // Afterwards, so that a workload that has ended meanwhile is not taken for one that cannot be read.
    let Some(roots) = Roots::of(&inventory.own_processes(id)) else { return Vec::new() };
    let view = |node: DeviceNode| {
        Some(NodeView {
            inside: roots.find(&node),
            passage: filter.passage(node.number?, node.permissions),
            node,
        })
    };
    nodes.into_iter().filter_map(view).collect()
}

/// By device, the workloads that have it open, whether or not they may.
pub fn users(inventory: &Inventory, engine: &Engine) -> BTreeMap<DeviceNumber, Vec<String>> {
    let mut users: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for id in inventory.workloads.keys() {
        for (device, _) in descriptors(inventory, engine, *id) {
            users.entry(device).or_default().extend(engine.name_of(*id).map(|name| name.name.clone()));
        }
    }
    users
}
