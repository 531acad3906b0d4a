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
    let writes = node.permissions.write && !node.host_path.contains("/nvidia-caps/");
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

fn look(root: &File, path: &str) -> Inside {
    match open_in(root, path.as_ref()) {
        Ok(node) => node
            .metadata()
            .map_or(Inside::Unknown, |node| number_of(&node).map_or(Inside::Absent, Inside::Found)),
        Err(Errno::ENOENT | Errno::ENOTDIR) => Inside::Absent,
        Err(_) => Inside::Unknown,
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
        let has_dev = |root: &File| matches!(look(root, "/dev/null"), Inside::Found(_));
        let roots: Vec<_> = opened.into_iter().flatten().filter(has_dev).collect();
        let is_one = |pid: &i32| namespace(pid, "mnt");
        let is_uniform =
            || pids.iter().filter_map(is_one).collect::<std::collections::BTreeSet<_>>().len() <= 1;
        Some(Self { is_whole: roots.len() == count && (pids.len() <= MAX_PROCESSES || is_uniform()), roots })
    }

    /// The node as the first of the processes has it.
    pub fn file(&self, node: &DeviceNode) -> Option<Metadata> {
        open_in(self.roots.first()?, node.container_path.as_ref()?.as_ref()).ok()?.metadata().ok()
    }

    /// The best that any of the processes has. A container that mounts the host's `/dev` has only the host's name.
    pub fn find(&self, node: &DeviceNode) -> Inside {
        let right = node.number.map(Inside::Found);
        let in_root = |root: &File| match look(root, node.container_path.as_deref().unwrap_or_default()) {
            Inside::Absent => Some(look(root, &node.host_path))
                .filter(|found| Some(*found) == right)
                .unwrap_or(Inside::Absent),
            found => found,
        };
        let seen: Vec<_> = self.roots.iter().map(in_root).collect();
        match seen.iter().find(|found| Some(**found) == right) {
            Some(found) => *found,
            None if !self.is_whole || seen.contains(&Inside::Unknown) => Inside::Unknown,
            None => seen.into_iter().find(|found| *found != Inside::Absent).unwrap_or(Inside::Absent),
        }
    }
}
