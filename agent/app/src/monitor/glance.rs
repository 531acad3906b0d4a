//! Telling cheaply whether a container is still as it was last read, in whatever can change with no event.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;

use allocguard_core::model::{CgroupId, DeviceNode, Resource};
use nix::sys::stat::lstat;

use super::Monitor;
use super::workloads::Known;
use crate::host::devices::number_at;
use crate::host::folder::Folder;
use crate::host::{bpf, processes};

impl Monitor {
    /// Returns those that need a proper look.
    pub(super) fn glance_at(&mut self, containers: &[CgroupId]) -> BTreeSet<CgroupId> {
        let (mut changed, mut has_a_node_gone) = (BTreeSet::new(), false);
        // Walking a cgroup's path costs more than the rest of a glance, so its folder stays open if there is room.
        let may_keep = (self.workloads.len() as u64) < processes::descriptor_limit() / 2;
        for id in containers.iter().copied() {
            let nodes = self.engine.nodes_to_inspect(id);
            let folder = self.inner_folder(id, may_keep);
            let is_same = self.workloads.get(&id).zip(folder).is_some_and(|(known, folder)| {
                self.runs_where_it_did(id, known, &folder)
                    && (nodes.is_empty() || self.glimpse(id, &folder, &nodes) == known.glimpse)
            });
            changed.extend((!is_same).then_some(id));
            has_a_node_gone |=
                nodes.iter().any(|node| node.present && number_at(&node.host_path) != node.number);
        }
        if has_a_node_gone {
            self.request_ledger();
        }
        changed
    }

    /// The folder of the cgroup that has this workload's processes.
    fn inner_folder(&mut self, id: CgroupId, may_keep: bool) -> Option<Rc<Folder>> {
        let known = self.workloads.get_mut(&id)?;
        let inner = known.leaf.unwrap_or(id);
        let kept = known.folder.take().filter(|(cgroup, _)| *cgroup == inner).map(|(_, folder)| folder);
        let folder =
            kept.or_else(|| Folder::open(&self.hierarchy.directory(&self.tree.path(inner))).map(Rc::new))?;
        known.folder = may_keep.then(|| (inner, folder.clone()));
        Some(folder)
    }

    fn runs_where_it_did(&self, id: CgroupId, known: &Known, folder: &Folder) -> bool {
        let is_same = |resource| {
            let inherited = || {
                let path = self.tree.path(known.leaf.unwrap_or(id));
                self.hierarchy.effective(&self.hierarchy.directory(&path), resource)
            };
            self.hierarchy.own_effective(folder, resource).unwrap_or_else(inherited)
                == known.state.file(resource).effective
        };
        is_same(Resource::Cpus) && (!self.engine.has_promised_mems(id) || is_same(Resource::Mems))
    }

    /// Call this before an inspection, so that a change during it shows at the next glance.
    pub(super) fn note_glimpse(&mut self, id: CgroupId, nodes: &[DeviceNode]) {
        if self.kernel.is_some() {
            let is_kept = self.workloads.get(&id).is_some_and(|known| known.folder.is_some());
            let glimpse = self.inner_folder(id, is_kept).and_then(|folder| self.glimpse(id, &folder, nodes));
            self.workloads.get_mut(&id).into_iter().for_each(|known| known.glimpse = glimpse);
        }
    }

    /// A digest of its device filters, and of the nodes inside it.
    fn glimpse(&self, id: CgroupId, folder: &Folder, nodes: &[DeviceNode]) -> Option<u64> {
        let (known, mut digest) = (self.workloads.get(&id)?, DefaultHasher::new());
        let programs = |cgroup: &Folder| bpf::device_programs(cgroup.as_fd(), true).ok();
        let below = |root: &Path| {
            Folder::open(&root.join(self.tree.path(known.leaf.unwrap_or(id)).trim_start_matches('/')))
        };
        match self.hierarchy.is_v1() {
            true => self.hierarchy.unified.as_deref().and_then(|root| programs(&below(root)?)),
            false => programs(folder),
        }
        .hash(&mut digest);
        self.hierarchy
            .devices
            .as_deref()
            .and_then(|root| below(root)?.read("devices.list"))
            .hash(&mut digest);
        for path in nodes.iter().filter_map(|node| node.container_path.as_deref()) {
            let inside = format!("/proc/{}/root{path}", known.process?);
            lstat(&*inside).ok().map(|found| (found.st_ino, found.st_rdev, found.st_mode)).hash(&mut digest);
        }
        Some(digest.finish())
    }
}
