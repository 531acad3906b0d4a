//! Telling cheaply whether a container is still as it was last read, in whatever can change with no event.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;
use std::{fs, io};

use allocguard_core::model::{CgroupId, DeviceNode, Resource};
use nix::fcntl::{OFlag, open};
use nix::sys::stat::{Mode, lstat};

use super::Monitor;
use crate::host::bpf;
use crate::host::devices::number_of;
use crate::host::folder::Folder;

impl Monitor {
    /// Returns those that need a proper look.
    pub(super) fn glance_at(&mut self, containers: &[CgroupId]) -> BTreeSet<CgroupId> {
        let mut changed = BTreeSet::new();
        for id in containers.iter().copied() {
            let nodes = self.engine.nodes_to_inspect(id);
            let glimpse = self.workloads.get(&id).and_then(|known| known.glimpse);
            if !self.runs_where_it_did(id) || (!nodes.is_empty() && self.glimpse(id, &nodes) != glimpse) {
                changed.insert(id);
            }
            let has_gone = |node: &DeviceNode| {
                node.present && fs::metadata(&node.host_path).ok().as_ref().and_then(number_of) != node.number
            };
            if nodes.iter().any(has_gone) {
                self.request_ledger();
            }
        }
        changed
    }

    fn runs_where_it_did(&self, id: CgroupId) -> bool {
        let Some(known) = self.workloads.get(&id) else { return true };
        let inner = self.hierarchy.directory(&self.tree.path(known.leaf.unwrap_or(id)));
        let is_same =
            |resource| self.hierarchy.effective(&inner, resource) == known.state.file(resource).effective;
        is_same(Resource::Cpus) && (!self.engine.has_promised_mems(id) || is_same(Resource::Mems))
    }

    /// Call this before an inspection, so that a change during it shows at the next glance.
    pub(super) fn note_glimpse(&mut self, id: CgroupId, nodes: &[DeviceNode]) {
        let glimpse = self.kernel.as_ref().and_then(|_| self.glimpse(id, nodes));
        self.workloads.get_mut(&id).into_iter().for_each(|known| known.glimpse = glimpse);
    }

    /// A digest of its device filters, and of the nodes inside it.
    fn glimpse(&self, id: CgroupId, nodes: &[DeviceNode]) -> Option<u64> {
        let (known, mut digest) = (self.workloads.get(&id)?, DefaultHasher::new());
        let path = self.tree.path(known.leaf.unwrap_or(id));
        let below = |root: &std::path::PathBuf| root.join(path.trim_start_matches('/'));
        let programs = |root| -> io::Result<_> {
            let cgroup = open(&below(root), OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?;
            bpf::device_programs(cgroup.as_fd(), true)
        };
        self.hierarchy.unified.as_ref().and_then(|root| programs(root).ok()).hash(&mut digest);
        self.hierarchy
            .devices
            .as_ref()
            .and_then(|root| Folder::open(&below(root))?.read("devices.list"))
            .hash(&mut digest);
        for path in nodes.iter().filter_map(|node| node.container_path.as_deref()) {
            let inside = format!("/proc/{}/root{path}", known.process?);
            lstat(&*inside).ok().map(|found| (found.st_ino, found.st_rdev, found.st_mode)).hash(&mut digest);
        }
        Some(digest.finish())
    }
}
