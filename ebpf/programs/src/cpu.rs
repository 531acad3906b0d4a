//! Writes to `cpuset.cpus` and `cpuset.mems`: they are reported, and bad ones can be refused.

use allocguard_abi::cpulist::{CPU_MASKS, LENIENT_CPU_MASKS, MAX_MEMORY_NODES, MEMORY_MASKS};
use allocguard_abi::event::{counter, kind};
use allocguard_abi::policy::{MAX_POOLS, SetRule};
use allocguard_abi::writer::{Writer, is_writer};
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::{fexit, lsm, map};
use aya_ebpf::maps::{HashMap, LruHashMap};
use aya_ebpf::programs::{FExitContext, LsmContext};
use aya_log_ebpf::debug;

use crate::kernel::{Address, cgroup_node, current_task, layout, node_id, node_parent, now_ns, unfolded};
use crate::written_value::Buffer;
use crate::{events, ledger, maps};

/// The rule for the CPUs of all shared workloads that hold one pool.
#[map]
static POOLS: HashMap<u64, SetRule> = HashMap::with_max_entries(MAX_POOLS, BPF_F_NO_PREALLOC);

/// The files to which an empty value was last written.
#[map]
static EMPTY_FILES: LruHashMap<u64, u32> = LruHashMap::with_max_entries(4096, 0);

/// The agent sets this to 1 if every write is to be logged.
#[unsafe(no_mangle)]
static TELLS_ALL_WRITES: u32 = 0;

const MAY_WRITE: u64 = 2;
const ALLOW: i32 = 0;
const REFUSE: i32 = -1;

/// The kind of event that a write to this cgroup file is, if any.
#[inline(always)]
fn write_kind(file: Address) -> Option<u32> {
    let name = file.follow(layout!(kernfs_name));
    // cgroup v1 can be mounted without the prefix.
    let has_prefix = name.u64(0) << 8 == u64::from_le_bytes(*b"\0cpuset.");
    let rest = if has_prefix { name.u64(7) } else { name.u64(0) } << 24;
    if rest == u64::from_le_bytes(*b"\0\0\0cpus\0") {
        Some(kind::CPUS_WRITE)
    } else if rest == u64::from_le_bytes(*b"\0\0\0mems\0") {
        Some(kind::MEMS_WRITE)
    } else {
        None
    }
}

/// Every write that reaches a cpuset passes here, by whatever call or mount it came.
#[fexit(function = "cpuset_write_resmask")]
fn cpuset_written(context: FExitContext) -> i32 {
    let file = Address(context.arg(0)).follow(layout!(kernfs_open_file_kn));
    let (value, length, returned) = (Address(context.arg(1)), context.arg(2), context.arg::<i64>(4));
    let Some(kind) = write_kind(file) else { return 0 };
    if is_idle(node_id(file), value, returned < 0) {
        maps::increment(counter::IDLE_WRITES);
        return 0;
    }
    events::send(kind, node_id(node_parent(file)), length, |event| {
        value.copy_string(&mut event.text);
        events::set_result(event, returned as i32);
    });
    0
}

/// Whether the write is one of systemd's many that leave an empty file empty. Only the first to a file is told, since
/// what that replaced is not known here.
#[inline(always)]
fn is_idle(file: u64, value: Address, has_failed: bool) -> bool {
    let (is_empty, was_empty) =
        (matches!(value.bytes(), [0, _] | [b'\n', 0]), EMPTY_FILES.get_ptr(file).is_some());
    if is_empty && !was_empty && !has_failed && unfolded(&TELLS_ALL_WRITES) == 0 {
        let _ = EMPTY_FILES.insert(file, 0, 0);
    } else if was_empty && !is_empty {
        let _ = EMPTY_FILES.remove(file);
    }
    is_empty && was_empty
}

/// Runs on every `read` and `write` of the machine, so it leaves as early as it can, on plain loads.
#[lsm(hook = "file_permission")]
fn cpuset_guard(context: LsmContext) -> i32 {
    // An earlier program's refusal must stand.
    let earlier: i32 = context.arg(2);
    if context.arg::<u64>(1) & MAY_WRITE == 0 || earlier != 0 {
        return earlier;
    }
    let file = Address(context.arg(0));
    // SAFETY: the hook's first argument is a `struct file`, and the offsets are from this kernel's BTF.
    let (inode, device) = unsafe {
        let inode = Address(file.load(layout!(file_inode)));
        (inode, Address(inode.load(layout!(inode_sb))).load::<u32>(layout!(super_block_dev)))
    };
    if device != layout!(cpuset_device) {
        return ALLOW;
    }
    judge(&context, file, inode.follow(layout!(inode_private))).unwrap_or(ALLOW)
}

#[inline(always)]
fn judge(context: &LsmContext, file: Address, node: Address) -> Option<i32> {
    let kind = write_kind(node)?;
    let (cgroup, above) = (node_id(node_parent(node)), node_id(node_parent(node_parent(node))));
    let workload =
        if maps::workload(above).is_some_and(|above| above.leaf == cgroup) { above } else { cgroup };
    // On cgroup v1 the cgroup above a leaf cannot move a process.
    if layout!(cpuset_hierarchy) != 0 && workload == cgroup && maps::workload(workload)?.leaf != 0 {
        return None;
    }
    let (generation, now) = (ledger::generation(), now_ns());
    if !ledger::policy_is_current() || !rule(workload, kind)?.can_refuse() {
        return None;
    }
    let (bits, masks) = if kind == kind::CPUS_WRITE {
        (
            layout!(cpu_count),
            if rule(workload, kind)?.is_lenient(now) { LENIENT_CPU_MASKS } else { CPU_MASKS },
        )
    } else {
        (MAX_MEMORY_NODES, MEMORY_MASKS)
    };
    let buffer = Buffer::being_written_to(file)?;
    let Some(value) = buffer.parse(bits, masks) else {
        debug!(context, "allowed an unreadable value of {} bytes for cgroup {}", buffer.length, cgroup);
        return None;
    };
    // The masks that it was parsed by belong to the policy of that moment.
    if !rule(workload, kind)?.refuses(value, now)
        || !ledger::policy_is_borne_out()
        || ledger::generation() != generation
        || !rule(workload, kind)?.refuses(value, now)
        || (rule(workload, kind)?.spares_orchestrator(value, now) && writer_is_authoritys() != 0)
    {
        return None;
    }
    events::send(kind, cgroup, buffer.length, |event| {
        buffer.copy_start(&mut event.text);
        events::set_refused(event);
    });
    Some(REFUSE)
}

/// It is exported so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn writer_is_authoritys() -> u64 {
    let task = current_task();
    let parent = task.follow(layout!(task_real_parent));
    let workload = maps::enclosing_workload(cgroup_node(task)).and_then(maps::workload);
    let writer = Writer {
        pid: task.u32(layout!(task_tgid)),
        name: task.u64(layout!(task_comm)),
        parent_pid: parent.u32(layout!(task_tgid)),
        parent: parent.u64(layout!(task_comm)),
    };
    let is_declared = workload.is_some_and(|own| own.is_orchestrator != 0);
    // libvirt's threads have names of their own.
    let process = task.follow(layout!(task_group_leader)).u64(layout!(task_comm));
    (is_declared || is_writer(process) || writer.is_authoritys(|| workload.is_some())).into()
}

#[inline(always)]
fn rule(cgroup: u64, kind: u32) -> Option<&'static SetRule> {
    let workload = maps::workload(cgroup)?;
    match (kind, workload.pool) {
        (kind::CPUS_WRITE, 0) => Some(&workload.cpus),
        // SAFETY: the memory stays mapped while the program runs, and any bits are a valid `SetRule`.
        (kind::CPUS_WRITE, pool) => unsafe { POOLS.get(pool) },
        _ => Some(&workload.mems),
    }
}
