//! Devices: their nodes, the hardware behind those, and what a workload sees of them.

pub mod filter;
pub mod inside;
mod nodes;
pub mod nvidia;
pub mod program;
pub mod sysfs;

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use allocguard_core::model::{DeviceKind, DeviceNumber};
use nix::sys::stat::{major, minor};

pub use self::nodes::Nodes;

fn number_of(metadata: &Metadata) -> Option<DeviceNumber> {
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

pub fn number_at(path: &str) -> Option<DeviceNumber> {
    number_of(&std::fs::metadata(path).ok()?)
}
