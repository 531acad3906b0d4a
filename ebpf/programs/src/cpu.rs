//! Writes to `cpuset.cpus` and `cpuset.mems`: all are reported, and bad ones can be refused.

use allocguard_abi::cpulist::{CPU_MASKS, MAX_MEMORY_NODES, MEMORY_MASKS};
use allocguard_abi::event::{counter, kind};
use allocguard_abi::policy::SetRule;
use allocguard_abi::writer;
use aya_ebpf::macros::{fexit, lsm};
use aya_ebpf::programs::{FExitContext, LsmContext};
use aya_log_ebpf::debug;

use crate::kernel::{Address, cgroup_node, current_task, layout, node_id, node_parent};
use crate::maps::{self, CONTROL};
use crate::written_value::Buffer;
use crate::{events, ledger};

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
    if let Some(kind) = write_kind(file) {
        events::send(kind, node_id(node_parent(file)), length, |event| {
            value.copy_string(&mut event.text);
            events::set_result(event, returned as i32);
        });
    }
    0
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
    let (inode, device, number) = unsafe {
        let inode = Address(file.load(layout!(file_inode)));
        let device: u32 = Address(inode.load(layout!(inode_sb))).load(layout!(super_block_dev));
        (inode, device, inode.load(layout!(inode_ino)))
    };
    if device == layout!(cpuset_device) {
        return judge(&context, file, inode.follow(layout!(inode_private))).unwrap_or(ALLOW);
    }
    if CONTROL.get(0).is_some_and(|control| control.may_be_ledger(number))
        && ledger::is_ledger(file.follow(layout!(file_dentry)))
    {
        // No event: the edit has not happened yet, and inotify wakes the agent when it has.
        maps::increment(counter::GENERATION);
    }
    ALLOW
}

#[inline(always)]
fn judge(context: &LsmContext, file: Address, node: Address) -> Option<i32> {
    let kind = write_kind(node)?;
    let cgroup = node_id(node_parent(node));
    if !ledger::policy_is_current() || !rule(cgroup, kind)?.can_refuse() {
        return None;
    }
    let (bits, masks) = if kind == kind::CPUS_WRITE {
        (layout!(cpu_count), CPU_MASKS)
    } else {
        (MAX_MEMORY_NODES, MEMORY_MASKS)
    };
    let buffer = Buffer::being_written_to(file)?;
    let Some(value) = buffer.parse(bits, masks) else {
        debug!(context, "allowed an unreadable value of {} bytes for cgroup {}", buffer.length, cgroup);
        return None;
    };
    if !rule(cgroup, kind)?.refuses(value) || !rule(cgroup, kind)?.refuses(value) {
        return None;
    }
    if maps::workload(cgroup)?.spares_orchestrator != 0 && is_orchestrator() {
        return None;
    }
    events::send(kind, cgroup, buffer.length, |event| {
        buffer.copy_start(&mut event.text);
        events::set_refused(event);
    });
    Some(REFUSE)
}

/// The parent counts too, since a runtime of any name is started by a shim.
#[inline(always)]
fn is_orchestrator() -> bool {
    let task = current_task();
    let parent = task.follow(layout!(task_real_parent));
    let node = cgroup_node(task);
    let is_declared = |node| maps::workload(node_id(node)).is_some_and(|own| own.is_orchestrator != 0);
    task.u32(layout!(task_tgid)) == 1
        || writer::is_orchestrator(task.u64(layout!(task_comm)))
        || (parent.u32(layout!(task_tgid)) != 1 && writer::is_orchestrator(parent.u64(layout!(task_comm))))
        || is_declared(node)
        || is_declared(node_parent(node))
}

#[inline(always)]
fn rule(cgroup: u64, kind: u32) -> Option<&'static SetRule> {
    maps::workload(cgroup)
        .map(|workload| if kind == kind::CPUS_WRITE { &workload.cpus } else { &workload.mems })
}
