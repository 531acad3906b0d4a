//! Writes to `cpuset.cpus` and `cpuset.mems`: they are reported, and bad ones can be refused.

use core::mem::MaybeUninit;

use allocguard_abi::cpulist::{CPU_MASKS, LENIENT_CPU_MASKS, MAX_MEMORY_NODES, MEMORY_MASKS};
use allocguard_abi::event::{MAX_QUIET_REPEATS, NAME_LEN, TEXT_LEN, counter, kind};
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

/// By file, the digest of the last write to it, or [`EMPTY`].
#[map]
static LAST_WRITES: LruHashMap<u64, u64> = LruHashMap::with_max_entries(4096, 0);

/// The digests of the repeated writes in which the agent has found nothing to record.
#[map]
static QUIET_REPEATS: HashMap<u64, u32> = HashMap::with_max_entries(MAX_QUIET_REPEATS, BPF_F_NO_PREALLOC);

/// The agent sets this to 1 if every write is to be logged.
#[unsafe(no_mangle)]
static TELLS_ALL_WRITES: u32 = 0;

/// Stands for an empty value, whoever wrote it.
const EMPTY: u64 = 1;
const MAY_WRITE: u64 = 2;
const ALLOW: i32 = 0;
const REFUSE: i32 = -1;

/// The kind of event that a write to the cgroup file of this name is, if any.
#[inline(always)]
fn write_kind(name: Address) -> Option<u32> {
    // cgroup v1 can be mounted without the prefix.
    let start = name.u64(0);
    let rest = if start << 8 == u64::from_le_bytes(*b"\0cpuset.") { name.u64(7) } else { start } << 24;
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
    // SAFETY: the first argument is a `struct kernfs_open_file`, and the offsets are from this kernel's BTF.
    let (file, name, cgroup) = unsafe {
        let node = Address(Address(context.arg(0)).load(layout!(kernfs_open_file_kn)));
        let cgroup = Address(node.load(layout!(kernfs_parent))).load(layout!(kernfs_id));
        (node.load(layout!(kernfs_id)), Address(node.load(layout!(kernfs_name))), cgroup)
    };
    let (value, length, returned) = (Address(context.arg(1)), context.arg(2), context.arg::<i64>(4));
    let Some(kind) = write_kind(name) else { return 0 };
    let repeat = if unfolded(&TELLS_ALL_WRITES) == 0 { note_write(file, value, returned < 0) } else { 0 };
    // systemd writes many empty values. Only the first to a file is told, since what that replaced is not known here.
    if repeat == EMPTY || (repeat != 0 && QUIET_REPEATS.get_ptr(repeat).is_some()) {
        maps::increment(counter::IDLE_WRITES);
        return 0;
    }
    events::send(kind, cgroup, length, |event| {
        event.origin = repeat;
        value.copy_string(&mut event.text);
        events::set_result(event, returned as i32);
    });
    0
}

/// Returns the write's digest if it repeats the last one to this file, and otherwise 0.
#[inline(always)]
fn note_write(file: u64, value: Address, has_failed: bool) -> u64 {
    let digest = digest(file, value);
    // SAFETY: the memory stays mapped while the program runs, and any bits are a valid integer.
    let is_repeat = unsafe { LAST_WRITES.get(file) }.is_some_and(|last| *last == digest);
    // The kernel turns down some of systemd's empty values each time.
    if is_repeat && (!has_failed || digest == EMPTY) {
        return digest;
    }
    if has_failed || LAST_WRITES.insert(file, digest, 0).is_err() {
        let _ = LAST_WRITES.remove(file);
    }
    0
}

/// Of the file, the value and the writer's name. It is 0 for a value that is too long.
#[inline(always)]
fn digest(file: u64, value: Address) -> u64 {
    let mut text = MaybeUninit::<[u64; TEXT_LEN / 8]>::uninit();
    // SAFETY: each word is within `text`, and all are written. Plain stores would become a loop over each byte.
    let text = unsafe {
        (0..TEXT_LEN / 8).for_each(|word| text.as_mut_ptr().cast::<u64>().add(word).write_volatile(0));
        text.assume_init_mut()
    };
    let length = value.copy_string(bytemuck::bytes_of_mut(text));
    if length == 0 || length >= TEXT_LEN as u64 {
        return 0;
    }
    if text[0] == 0 || text[0] == u64::from(b'\n') {
        return EMPTY;
    }
    let name: [u64; NAME_LEN / 8] = bytemuck::cast(current_task().at(layout!(task_comm)).bytes::<NAME_LEN>());
    let mix = |sum: u64, word: &u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    text.iter().take_while(|word| **word != 0).fold(name.iter().fold(mix(0, &file), mix), mix)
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
    let kind = write_kind(node.follow(layout!(kernfs_name)))?;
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
