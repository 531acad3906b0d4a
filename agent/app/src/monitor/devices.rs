//! Looking at devices from the workloads' side: what they hold open, and what they can reach.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allocguard_core::engine::Input;
use allocguard_core::model::{Actor, CgroupId, DeviceNode, DeviceNumber, NodeView};

use super::Monitor;
use super::patrol::Look;
use crate::host::devices::filter::Place;
use crate::host::devices::inside::Roots;
use crate::host::{clock, processes};
use crate::repair::access;

/// Looking at every descriptor of every workload is the costliest scan, and opens are seen as events.
const DESCRIPTOR_INTERVAL: Duration = Duration::from_secs(60);

impl Monitor {
    /// Covers the workloads that are `due`, and at times the descriptors of all.
    pub(super) fn look_at_devices(&mut self, look: Look, due: &BTreeSet<CgroupId>) {
        let all_descriptors = self.engine.manages_devices()
            && match look {
                Look::Events => false,
                Look::Patrol => self.next_descriptor_scan.is_zero(),
                Look::Scan => self.next_descriptor_scan <= clock::now(),
            };
        if all_descriptors {
            self.next_descriptor_scan = clock::now() + DESCRIPTOR_INTERVAL;
        }
        let (mut inputs, mut spent) = (Vec::new(), Duration::ZERO);
        let suspects = if look == Look::Events { BTreeSet::new() } else { self.take_descriptor_suspects() };
        for id in if all_descriptors { self.workloads.keys().copied().collect() } else { due | &suspects } {
            if all_descriptors || self.engine.watches_descriptors(id) || suspects.contains(&id) {
                let began = clock::worked();
                inputs.push(Input::Descriptors(id, self.descriptors(id)));
                spent += clock::worked().saturating_sub(began);
            }
            if !due.contains(&id) {
                continue;
            }
            let nodes = self.engine.nodes_to_inspect(id);
            if !nodes.is_empty() || self.engine.watches_reach(id) {
                self.note_glimpse(id, &nodes);
                inputs.push(Input::Inspected(id, self.inspect(id, nodes)));
            }
        }
        if all_descriptors {
            tracing::debug!("the scan of open descriptors for devices took {} ns", spent.as_nanos());
        }
        if !inputs.is_empty() {
            self.feed_all(inputs);
            self.settle();
        }
    }

    /// Each `exec` into a container brings a process, so that one alone is looked at first.
    fn take_descriptor_suspects(&mut self) -> BTreeSet<CgroupId> {
        let now = clock::now();
        let holds_one =
            |pid| !processes::open_devices(&[pid], |device| self.engine.is_managed(device)).is_empty();
        let due = self.descriptors_due.extract_if(.., |_, at| *at <= now).map(|(suspect, _)| suspect);
        due.filter(|(id, pid)| self.workloads.contains_key(id) && pid.is_none_or(holds_one))
            .map(|(id, _)| id)
            .collect()
    }

    fn descriptors(&self, id: CgroupId) -> Vec<(DeviceNumber, Actor)> {
        let held = processes::open_devices(&self.own_processes(id), |device| self.engine.is_managed(device));
        let path = self.tree.path(id);
        held.into_iter()
            .filter_map(|(device, pid)| Some((device, processes::describe(pid, &path)?)))
            .collect()
    }

    fn inspect(&self, id: CgroupId, nodes: Vec<DeviceNode>) -> Vec<NodeView> {
        let filter = Place::of(&self.hierarchy, &self.tree.path(id)).read();
        // Afterwards, so that a workload that has ended meanwhile is not taken for one that cannot be read.
        let Some(roots) = Roots::of(&self.own_processes(id)) else { return Vec::new() };
        let view = |node: DeviceNode| {
            Some(NodeView {
                inside: roots.find(&node),
                passage: filter.passage(node.number?, node.permissions),
                node,
            })
        };
        nodes.into_iter().filter_map(view).collect()
    }

    /// systemd is slow to answer, so this runs beside the main loop.
    pub(super) fn restore_access(&mut self, id: CgroupId, nodes: Vec<DeviceNode>) {
        let path = self.tree.path(id);
        let repair = access::restore(Place::of(&self.hierarchy, &path), path.to_string(), nodes);
        self.slow_repairs.spawn(async move {
            let result = repair
                .await
                .inspect_err(|error| tracing::warn!("cannot restore the devices of {path:?}: {error:#}"));
            Some(Input::AccessRestored(id, result.is_ok()))
        });
    }

    /// By device, the workloads that have it open, whether or not they may.
    pub fn device_users(&self) -> BTreeMap<DeviceNumber, Vec<String>> {
        let mut users: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for id in self.workloads.keys() {
            for (device, _) in self.descriptors(*id) {
                users
                    .entry(device)
                    .or_default()
                    .extend(self.engine.name_of(*id).map(|name| name.name.clone()));
            }
        }
        users
    }
}
