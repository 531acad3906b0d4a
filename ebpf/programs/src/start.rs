//! Holding a pod's start, by refusing the first cgroup inside the pod's.
//!
//! That cgroup is the sandbox's, whose failure the kubelet retries without counting it against the pod. A pod
//! that has any cgroup is left alone, so no hold can fail a container, however stale it is.

use allocguard_abi::event::{counter, kind};
use allocguard_abi::hold::{self, Key, MAX_HOLDS, SLICE};
use aya_ebpf::macros::{lsm, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::LsmContext;

use crate::events;
use crate::kernel::{Address, layout, node_id, now_ns};
use crate::maps::COUNTERS;

const ALLOW: i32 = 0;
const REFUSE: i32 = -1;

#[map]
static HOLDS: HashMap<Key, u64> = HashMap::with_max_entries(MAX_HOLDS, 0);

#[lsm(hook = "inode_mkdir")]
fn start_guard(context: LsmContext) -> i32 {
    // An earlier program's refusal must stand.
    let earlier: i32 = context.arg(3);
    let directory = Address(context.arg(0));
    if earlier != 0
        || directory.follow(layout!(inode_sb)).u32(layout!(super_block_dev)) != layout!(cpuset_device)
    {
        return earlier;
    }
    let node = directory.follow(layout!(inode_private));
    let name = node.follow(layout!(kernfs_name));
    if node.u64(layout!(kernfs_subdirs)) != 0 || COUNTERS.get(counter::DISARMED) != Some(&0) || !is_held(name)
    {
        return ALLOW;
    }
    events::send(kind::START_HELD, node_id(node), 0, |event| {
        name.copy_string(&mut event.text);
        events::set_refused(event);
    });
    REFUSE
}

#[inline(always)]
fn is_held(name: Address) -> bool {
    let length = name.copy_string(&mut [0; 160]).saturating_sub(1);
    let ending = Address(name.0.wrapping_add(length).wrapping_sub(SLICE.len() as u64)).bytes();
    let Some(offset) = hold::key_offset(length, ending) else { return false };
    let key: Key = name.at(offset as u32).bytes();
    // SAFETY: the map is preallocated, and any bits are a valid integer.
    unsafe { HOLDS.get(key) }.is_some_and(|until| now_ns() < *until)
}
