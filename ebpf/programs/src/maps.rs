//! The maps that more than one subject uses. Their layouts are in `allocguard_abi`.

use allocguard_abi::event::counter;
use allocguard_abi::policy::{Control, MAX_WORKLOADS, Workload};
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};

use crate::kernel::{Address, node_id, node_parent};

/// How far below its workload's cgroup a task is still recognised.
pub const MAX_NESTING: u32 = 12;

#[map]
pub static CONTROL: Array<Control> = Array::with_max_entries(1, 0);

#[map]
pub static COUNTERS: Array<u64> = Array::with_max_entries(counter::COUNT, 0);

#[map]
static WORKLOADS: HashMap<u64, Workload> = HashMap::with_max_entries(MAX_WORKLOADS, BPF_F_NO_PREALLOC);

/// The agent may replace the entry meanwhile, and the kernel may then reuse its memory. Whoever is
/// about to refuse therefore looks a second time.
#[inline(always)]
pub fn workload(cgroup: u64) -> Option<&'static Workload> {
    // SAFETY: the memory stays mapped while the program runs, and any bits are a valid `Workload`.
    unsafe { WORKLOADS.get(cgroup) }
}

#[inline(always)]
pub fn enclosing_workload(mut node: Address) -> Option<u64> {
    for _ in 0..MAX_NESTING {
        let cgroup = node_id(node);
        if workload(cgroup).is_some() {
            return Some(cgroup);
        }
        node = node_parent(node);
    }
    None
}

#[inline(always)]
pub fn increment(index: u32) {
    if let Some(counter) = COUNTERS.get_ptr_mut(index) {
        use core::intrinsics::{AtomicOrdering, atomic_xadd};
        // SAFETY: an array map's values are aligned and live as long as the program.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, 1) };
    }
}
