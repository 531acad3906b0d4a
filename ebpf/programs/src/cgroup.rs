//! The life of cgroups: made, joined, started and removed.

use allocguard_abi::event::kind;
use allocguard_abi::policy::MAX_WORKLOADS;
use aya_ebpf::helpers::bpf_probe_read_kernel_buf;
use aya_ebpf::macros::{btf_tracepoint, fentry, map};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::{BtfTracePointContext, FEntryContext};

use crate::events;
use crate::kernel::{Address, cgroup_node, current_task, layout, node_id, node_parent};

/// Cgroups in which a workload's own program has run. One that is evicted counts as not started.
#[map]
static STARTED: LruHashMap<u64, u32> = LruHashMap::with_max_entries(MAX_WORKLOADS, 0);

/// By moving task: the cgroup that the task it moves is leaving.
#[map]
static ORIGINS: LruHashMap<u64, u64> = LruHashMap::with_max_entries(1024, 0);

#[inline(always)]
pub fn has_started(cgroup: u64) -> bool {
    STARTED.get_ptr(cgroup).is_some()
}

/// The node of a tracepoint's cgroup, unless that is in some other cgroup v1 hierarchy.
#[inline(always)]
fn subject(context: &BtfTracePointContext) -> Option<Address> {
    let cgroup = Address(context.arg(0));
    let hierarchy = cgroup.follow(layout!(cgroup_root)).u32(layout!(cgroup_root_hierarchy_id));
    (hierarchy == layout!(cpuset_hierarchy)).then(|| cgroup.follow(layout!(cgroup_kn)))
}

#[btf_tracepoint(function = "cgroup_mkdir")]
fn cgroup_created(context: BtfTracePointContext) -> i32 {
    if let Some(node) = subject(&context) {
        // A name and a parent mean the same in every cgroup namespace. The tracepoint's path does not.
        events::send(kind::CGROUP_CREATED, node_id(node), node_id(node_parent(node)), |event| {
            node.follow(layout!(kernfs_name)).copy_string(&mut event.text);
        });
    }
    0
}

#[btf_tracepoint(function = "cgroup_rmdir")]
fn cgroup_removed(context: BtfTracePointContext) -> i32 {
    if let Some(node) = subject(&context) {
        let id = node_id(node);
        let _ = STARTED.remove(id);
        events::send(kind::CGROUP_REMOVED, id, 0, |_| {});
    }
    0
}

/// The tracepoint fires after the move, when the task's old cgroup is no longer known.
#[fentry(function = "cgroup_attach_task")]
fn task_moving(context: FEntryContext) -> i32 {
    let _ = ORIGINS.insert(current_task().0, node_id(cgroup_node(Address(context.arg(1)))), 0);
    0
}

#[btf_tracepoint(function = "cgroup_attach_task")]
fn task_moved(context: BtfTracePointContext) -> i32 {
    if let Some(node) = subject(&context) {
        let task = Address(context.arg(2));
        // SAFETY: the map is preallocated, and any bits are a valid integer.
        let origin = unsafe { ORIGINS.get(current_task().0) }.copied().unwrap_or(0);
        let affinity = if layout!(task_user_cpus) == 0 { 0 } else { task.u64(layout!(task_user_cpus)) };
        events::send(kind::TASK_MOVED, node_id(node), task.u32(layout!(task_tgid)).into(), |event| {
            event.origin = origin;
            // SAFETY: the helper checks the address, and clears the buffer if it cannot read there.
            let _ = unsafe { bpf_probe_read_kernel_buf(affinity as *const u8, &mut event.text) };
        });
    }
    let _ = ORIGINS.remove(current_task().0);
    0
}

#[btf_tracepoint(function = "sched_process_exec")]
fn cgroup_started(context: BtfTracePointContext) -> i32 {
    let cgroup = node_id(cgroup_node(current_task()));
    if has_started(cgroup) {
        return 0;
    }
    // runc executes itself through /proc/self or a descriptor, and may be in the container's cgroup by then.
    let start = Address(context.arg(2)).follow(layout!(binprm_filename)).u64(0);
    let is_runtime = start == u64::from_ne_bytes(*b"/proc/se") || start == u64::from_ne_bytes(*b"/dev/fd/");
    if !is_runtime && STARTED.insert(cgroup, 0, 0).is_ok() {
        events::send(kind::CGROUP_STARTED, cgroup, 0, |_| {});
    }
    0
}
