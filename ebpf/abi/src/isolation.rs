//! Who ran on the exclusive CPUs, as the trace of context switches sums it up.

use bytemuck::{Pod, Zeroable};

use crate::event::NAME_LEN;
use crate::witness::mix;

/// For two windows. What does not fit shows as unattributed.
pub const MAX_VISITORS: u32 = 4096;
/// A steering event's text begins with the names of so many folders above the file, the nearest first.
pub const STEERING_FOLDERS: usize = 3;

/// The agent begins a new window, and then empties the last one's sums, which no program touches any more.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Window {
    pub began_ns: u64,
    pub number: u64,
}

/// Who has a CPU, and who is on it now.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Turn {
    /// The owner's cgroup, or 0. Only the agent writes this.
    pub owner: u64,
    /// One of [`turn`].
    pub whose: u32,
    /// The rest is kept only for a visitor.
    pub thread: u32,
    pub since_ns: u64,
    pub cgroup: u64,
    /// No two CPUs write to one cache line.
    pub padding: [u64; 12],
}

pub mod turn {
    /// There has been no switch since the CPU got its owner.
    pub const UNKNOWN: u32 = 0;
    /// The idle task counts as the owner.
    pub const OWNER: u32 = 1;
    pub const VISITOR: u32 = 2;
}

/// One program's visits to one CPU in one window.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Visits {
    pub total_ns: u64,
    pub count: u64,
    pub longest_ns: u64,
    pub cgroup: u64,
    pub name: [u64; NAME_LEN / 8],
    pub cpu: u32,
    /// The low bits of its window's number.
    pub window: u32,
    /// These two are of the first.
    pub pid: u32,
    pub flags: u32,
}

/// The key of a [`Visits`]. The kernel takes a hundred instructions more to look up all of these than their digest.
#[inline(always)]
pub fn visitor(cgroup: u64, name: [u64; NAME_LEN / 8], cpu: u32, window: u32) -> u64 {
    mix(mix(mix(0, cgroup), name[0]), name[1]) ^ (u64::from(window) << 32 | u64::from(cpu))
}
