//! Device nodes as a workload's own processes see them.

use std::fs::File;

use allocguard_core::model::{DeviceNode, Inside};
use nix::errno::Errno;

use super::number_of;
use crate::host::mounts::{open_in, root_of};
use crate::host::processes::namespace;

const MAX_PROCESSES: usize = 8;

/// The root directories of some of a workload's processes.
pub struct Roots {
    roots: Vec<File>,
    /// There are no others, so what these lack is missing.
    is_whole: bool,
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
