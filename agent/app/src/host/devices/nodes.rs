//! Device nodes on the host.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;

use allocguard_core::model::{DeviceNode, DeviceNumber, HostPath};

use super::{number_of, sysfs};

/// Looks paths up. A device whose node is removed keeps its number, since containers have nodes of their own.
#[derive(Default)]
pub struct Nodes {
    before: BTreeMap<HostPath, Seen>,
    now: BTreeMap<HostPath, Seen>,
}

struct Seen {
    number: DeviceNumber,
    node: DeviceNode,
    registration: Option<u64>,
}

impl Seen {
    /// Whether the number is now some other device's.
    fn is_reused(&self) -> bool {
        match self.node.leads_to.is_empty() {
            true => sysfs::registration(self.number).is_some_and(|now| Some(now) != self.registration),
            false => sysfs::is_reused(self.number, &self.node.leads_to),
        }
    }
}

impl Nodes {
    /// Forgets the paths that were not looked up since the last call.
    pub fn begin_pass(&mut self) {
        self.before = std::mem::take(&mut self.now);
    }

    /// Whether no VFIO group has become viable, or stopped being so, since it was looked up.
    pub fn are_groups_unchanged(&self) -> bool {
        let mut groups = self.now.values().map(|seen| &seen.node).filter(|node| node.vfio_group().is_some());
        groups.all(|node| !node.present || sysfs::blocker_among(&node.leads_to) == node.blocked_by)
    }

    /// A node is looked at once in each pass.
    pub fn look_up(&mut self, host_path: &str) -> DeviceNode {
        if let Some(seen) = self.now.get(host_path) {
            return seen.node.clone();
        }
        let mut node = DeviceNode { host_path: host_path.into(), ..DeviceNode::default() };
        match fs::metadata(host_path) {
            Ok(metadata) => {
                node.number = number_of(&metadata);
                node.present = metadata.is_dir() || node.number.is_some();
            }
            Err(error) => {
                node.present = !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
            }
        }
        if let Some(number) = node.number {
            sysfs::trace(&mut node);
            let seen = Seen { number, node: node.clone(), registration: sysfs::registration(number) };
            self.now.insert(node.host_path.clone(), seen);
        } else if let Some(seen) = self.before.get(host_path) {
            node.leads_to.clone_from(&seen.node.leads_to);
            if !seen.is_reused() {
                node.number = Some(seen.number);
                self.now.insert(node.host_path.clone(), Seen { node: node.clone(), ..*seen });
            }
        }
        node
    }
}
