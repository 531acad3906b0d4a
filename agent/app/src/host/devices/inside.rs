//! Device nodes as a workload's own processes see them.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;

use allocguard_core::model::{DeviceNode, Inside, Shut};
use nix::errno::Errno;
use procfs::process::{Process, Status};

use super::number_of;
use crate::host::mounts::{open_in, root_of};
use crate::host::processes::{self, namespace};

const MAX_PROCESSES: usize = 8;

/// The root directories of some of a workload's processes.
pub struct Roots {
    roots: Vec<File>,
    /// There are no others, so what these lack is missing.
    is_whole: bool,
}

const CAP_DAC_OVERRIDE: u64 = 1 << 1;

/// Whether the mode of the `node` in these processes' container lets none of them in.
pub fn shut(pids: &[i32], node: &DeviceNode, file: &Metadata) -> Option<Shut> {
    let (mode, owner) = (file.mode() & 0o7777, (file.uid(), file.gid()));
    // NVIDIA's capabilities are only ever opened for reading.
    let writes = node.permissions.write && !node.is_capability();
    let wanted = u32::from(node.permissions.read) << 2 | u32::from(writes) << 1;
    let allows = |shift: u32| mode >> shift & wanted == wanted;
    let is_owners =
        |pid: &i32| std::fs::metadata(format!("/proc/{pid}")).is_ok_and(|its| its.uid() == owner.0);
    if [0, 3, 6].into_iter().all(allows) || (allows(6) && pids.iter().any(is_owners)) {
        return None;
    }
    let statuses: Vec<_> = pids.iter().filter_map(|pid| Process::new(*pid).ok()?.status().ok()).collect();
    let passes = |status: &Status| {
        let is_in_group = status.fgid == owner.1 || status.groups.contains(&owner.1);
        status.capprm & CAP_DAC_OVERRIDE != 0
            || allows(if status.fuid == owner.0 {
                6
            } else if is_in_group {
                3
            } else {
                0
            })
    };
    let first = statuses.first().filter(|_| !statuses.iter().any(passes))?;
    // It may have opened the node before it gave up its rights.
    let holds_it = !processes::open_devices(pids, |number| Some(number) == node.number).is_empty();
    (!holds_it).then_some(Shut { mode, owner, user: (first.fuid, first.fgid) })
}

/// What is at this path, with its metadata if it is a device node.
fn look(root: &File, path: &str) -> (Inside, Option<Metadata>) {
    match open_in(root, path.as_ref()).map(|node| node.metadata()) {
        Ok(Ok(node)) => {
            number_of(&node).map_or((Inside::Absent, None), |number| (Inside::Found(number), Some(node)))
        }
        Err(Errno::ENOENT | Errno::ENOTDIR) => (Inside::Absent, None),
        _ => (Inside::Unknown, None),
    }
}

impl Roots {
    /// `None` if the processes have all ended.
    pub fn of(pids: &[i32]) -> Option<Self> {
        let opened = pids.iter().take(MAX_PROCESSES).map(|pid| root_of(*pid));
        let has_ended = |error: &std::io::Error| error.kind() == std::io::ErrorKind::NotFound;
        let opened: Vec<_> = opened.filter(|root| !root.as_ref().is_err_and(has_ended)).collect();
        let count = Some(opened.len()).filter(|count| *count > 0)?;
        // A process that has shut itself into a folder of its own says nothing about the container.
        let has_dev = |root: &File| look(root, "/dev/null").1.is_some();
        let roots: Vec<_> = opened.into_iter().flatten().filter(has_dev).collect();
        let is_one = |pid: &i32| namespace(pid, "mnt");
        let is_uniform =
            || pids.iter().filter_map(is_one).collect::<std::collections::BTreeSet<_>>().len() <= 1;
        Some(Self { is_whole: roots.len() == count && (pids.len() <= MAX_PROCESSES || is_uniform()), roots })
    }

    /// The best that any of the processes has, with its metadata if it is the right one. A container that mounts the
    /// host's `/dev` has only the host's name.
    pub fn find(&self, node: &DeviceNode) -> (Inside, Option<Metadata>) {
        let is_right = |found: &Inside| node.number.map(Inside::Found) == Some(*found);
        let mut seen = Vec::new();
        for root in &self.roots {
            let (found, file) = match look(root, node.container_path.as_deref().unwrap_or_default()) {
                (Inside::Absent, _) => Some(look(root, &node.host_path))
                    .filter(|(found, _)| is_right(found))
                    .unwrap_or((Inside::Absent, None)),
                found => found,
            };
            if is_right(&found) {
                return (found, file);
            }
            seen.push(found);
        }
        match !self.is_whole || seen.contains(&Inside::Unknown) {
            true => (Inside::Unknown, None),
            false => {
                (seen.into_iter().find(|found| *found != Inside::Absent).unwrap_or(Inside::Absent), None)
            }
        }
    }
}
