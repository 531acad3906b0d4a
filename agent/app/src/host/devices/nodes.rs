//! Device nodes on the host.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;

use allocguard_core::model::{DeviceNode, DeviceNumber};

use super::{number_of, sysfs};

/// Looks paths up. A device whose node is removed keeps its number, since containers have nodes of their own.
#[derive(Default)]
pub struct Nodes {
    before: BTreeMap<String, Seen>,
    now: BTreeMap<String, Seen>,
}

#[derive(Clone)]
struct Seen {
    number: DeviceNumber,
    leads_to: Vec<String>,
    registration: Option<u64>,
    /// Given for a VFIO group.
    blocked_by: Option<Option<(String, String)>>,
}

impl Seen {
    /// Whether the number is now some other device's.
    fn is_reused(&self) -> bool {
        match self.leads_to.is_empty() {
            true => sysfs::registration(self.number).is_some_and(|now| Some(now) != self.registration),
            false => sysfs::is_reused(self.number, &self.leads_to),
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
        let is_same = |seen: &Seen, before: &Option<_>| sysfs::blocker_among(&seen.leads_to) == *before;
        self.now.values().all(|seen| seen.blocked_by.as_ref().is_none_or(|before| is_same(seen, before)))
    }

    pub fn look_up(&mut self, host_path: &str) -> DeviceNode {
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
            let seen = Seen {
                number,
                leads_to: node.leads_to.clone(),
                registration: sysfs::registration(number),
                blocked_by: node.vfio_group().map(|_| node.blocked_by.clone()),
            };
            self.now.insert(host_path.to_owned(), seen);
        } else if let Some(seen) = self.before.get(host_path) {
            node.leads_to.clone_from(&seen.leads_to);
            if !seen.is_reused() {
                node.number = Some(seen.number);
                self.now.insert(host_path.to_owned(), seen.clone());
            }
        }
        node
    }
}
