//! The life of cgroups: made, joined, started and removed.

use allocguard_abi::event::kind;
use allocguard_abi::policy::MAX_WORKLOADS;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::BtfTracePointContext;

use crate::events;
use crate::kernel::{Address, cgroup_node, current_task, layout, node_id, node_parent};

/// Cgroups in which a workload's own program has run. One that is evicted counts as not started.
#[map]
static STARTED: LruHashMap<u64, u32> = LruHashMap::with_max_entries(MAX_WORKLOADS, 0);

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

#[btf_tracepoint(function = "cgroup_attach_task")]
fn task_moved(context: BtfTracePointContext) -> i32 {
    if let Some(node) = subject(&context) {
        let pid = Address(context.arg(2)).u32(layout!(task_tgid));
        events::send(kind::TASK_MOVED, node_id(node), pid.into(), |_| {});
    }
    0
}

#[btf_tracepoint(function = "sched_process_exec")]
fn cgroup_started(context: BtfTracePointContext) -> i32 {
    let cgroup = node_id(cgroup_node(current_task()));
    if has_started(cgroup) {
        return 0;
    }
    // runc executes itself through /proc/self, and may already be in the container's cgroup by then.
    let filename = Address(context.arg(2)).follow(layout!(binprm_filename));
    if filename.u64(0) != u64::from_ne_bytes(*b"/proc/se") && STARTED.insert(cgroup, 0, 0).is_ok() {
        events::send(kind::CGROUP_STARTED, cgroup, 0, |_| {});
    }
    0
}
