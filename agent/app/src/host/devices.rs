//! Device nodes on the host.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use allocguard_core::model::{DeviceKind, DeviceNode, DeviceNumber};
use nix::sys::stat::{major, minor};

pub fn number_of(metadata: &Metadata) -> Option<DeviceNumber> {
    let kind = match metadata.file_type() {
        kind if kind.is_char_device() => DeviceKind::Char,
        kind if kind.is_block_device() => DeviceKind::Block,
        _ => return None,
    };
    Some(DeviceNumber {
        kind,
        major: major(metadata.rdev()).try_into().ok()?,
        minor: minor(metadata.rdev()).try_into().ok()?,
    })
}

/// Looks paths up. A device whose node is removed keeps its number, since containers have nodes of their own.
#[derive(Default)]
pub struct Nodes {
    before: BTreeMap<String, DeviceNumber>,
    now: BTreeMap<String, DeviceNumber>,
}

impl Nodes {
    /// Forgets the paths that were not looked up since the last call.
    pub fn begin_pass(&mut self) {
        self.before = std::mem::take(&mut self.now);
    }

    pub fn look_up(&mut self, host_path: &str) -> DeviceNode {
        let (present, number) = match fs::metadata(host_path) {
            // Some plugins hand out a whole folder of nodes.
            Ok(metadata) => (metadata.is_dir() || number_of(&metadata).is_some(), number_of(&metadata)),
            Err(error) => (!matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory), None),
        };
        let number = number.or_else(|| self.before.get(host_path).copied());
        self.now.extend(number.map(|number| (host_path.to_owned(), number)));
        DeviceNode { host_path: host_path.to_owned(), number, present }
    }
}
