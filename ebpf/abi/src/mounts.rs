//! A task's mounts, as they are told with a `bind` that found no folder.
//!
//! The event's text is the path, cut to [`PATH_BYTES`], and then one fingerprint for each mount.

use crate::event::TEXT_LEN;

pub const PATH_BYTES: usize = 64;
pub const MAX_MOUNTS: usize = (TEXT_LEN - PATH_BYTES) / size_of::<u32>();

/// Of the folder that is mounted: its file system's number as the kernel has it, and its inode.
#[inline(always)]
pub const fn fingerprint(device: u32, inode: u64) -> u32 {
    ((inode ^ (device as u64) << 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}
