//! What the ledger's paths led to when the agent read them.
//!
//! A hook that should have seen a change can be skipped. So before it refuses, a program looks at each of these itself.

use bytemuck::{Pod, Zeroable};

pub const MAX_WITNESSES: u32 = 64;

/// In place of a descriptor, it ends the list.
pub const END: u64 = u64::MAX;

/// One step of a path: a folder, a link or the file. The list ends at the first with no `dentry`.
///
/// Nothing holds the two addresses. If the kernel frees either, the stamp no longer matches, and that only
/// suspends refusals.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Witness {
    pub dentry: u64,
    pub mount: u64,
    /// Not zero if a change of its content counts, and not only one of its place.
    pub covers_content: u64,
    pub stamp: u64,
}

/// Folds one more value into a stamp. For a given `stamp`, no two values give the same result.
#[inline(always)]
pub fn mix(stamp: u64, value: u64) -> u64 {
    (stamp ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}
