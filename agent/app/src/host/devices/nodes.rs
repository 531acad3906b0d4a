//! Device nodes on the host.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;

use allocguard_core::model::{DeviceNode, DeviceNumber};

use super::{number_of, sysfs};

/// Looks paths up. A device whose node is removed keeps its number, since containers have nodes of their own.
#[derive(Default)]
pub struct Nodes {
    before: BTreeMap<String, (DeviceNumber, Vec<String>)>,
    now: BTreeMap<String, (DeviceNumber, Vec<String>)>,
}

impl Nodes {
    /// Forgets the paths that were not looked up since the last call.
    pub fn begin_pass(&mut self) {
        self.before = std::mem::take(&mut self.now);
    }

    pub fn look_up(&mut self, host_path: &str) -> DeviceNode {
        let mut node = DeviceNode { host_path: host_path.to_owned(), ..DeviceNode::default() };
        match fs::metadata(host_path) {
            Ok(metadata) => {
                node.number = number_of(&metadata);
                node.present = metadata.is_dir() || node.number.is_some();
            }
            Err(error) => {
                node.present = !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
            }
        }
        if node.number.is_some() {
            sysfs::trace(&mut node);
        } else if let Some((number, leads_to)) = self.before.get(host_path) {
            // Numbers are reused, and this one may now be some other device's.
            node.number = Some(*number).filter(|number| !sysfs::is_reused(*number, leads_to));
            node.leads_to.clone_from(leads_to);
        }
        self.now.extend(node.number.map(|number| (host_path.to_owned(), (number, node.leads_to.clone()))));
        node
    }
}
