//! Who runs on exclusive CPUs, and who steers the kernel's own work there.

use allocguard_abi::event::{NAME_LEN, TEXT_LEN, kind};
use allocguard_abi::isolation::{MAX_VISITORS, STEERING_FOLDERS, Turn, Visits, Window, turn, visitor};
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::{btf_tracepoint, fexit, map};
use aya_ebpf::maps::{Array, HashMap};
use aya_ebpf::programs::{BtfTracePointContext, FExitContext};

use crate::events;
use crate::kernel::{Address, layout, node_parent, now_ns};

/// A task that is deeper than this in its owner's cgroup is summed as a visitor, and the agent sorts it out.
const OWNERS_LEVELS: u32 = 3;

/// By CPU. The agent sets the sizes of these two.
#[map]
static TURNS: Array<Turn> = Array::with_max_entries(1, 0);
/// Sums are kept here since a ring's wake-up would interrupt the CPU that is being watched.
#[map]
static VISITS: HashMap<u64, Visits> = HashMap::with_max_entries(MAX_VISITORS, 0);

#[map]
static WINDOW: Array<Window> = Array::with_max_entries(1, 0);

/// A task that the tracepoint was given, whose members can be loaded without a helper.
#[derive(Clone, Copy)]
struct Task(Address);

impl Task {
    #[inline(always)]
    fn member<T: Copy>(self, offset: u32) -> T {
        // SAFETY: the verifier knows the type of a tracepoint's argument, and checks the offset against it.
        unsafe { self.0.load(offset) }
    }

    #[inline(always)]
    fn is_idle(self) -> bool {
        self.member::<u32>(layout!(task_pid)) == 0
    }

    #[inline(always)]
    fn cgroup_node(self) -> Address {
        // SAFETY: each address is loaded from a typed one, so the verifier has a type for it too.
        let follow = |from: Address, offset| Address(unsafe { from.load(offset) });
        let set = Address(self.member(layout!(task_cgroups)));
        // The verifier takes only one of these, so each load has one type.
        let cgroup = if layout!(cpuset_hierarchy) == 0 {
            follow(set, layout!(css_set_dfl_cgrp))
        } else {
            follow(follow(set, layout!(css_set_subsys)), layout!(css_cgroup))
        };
        follow(cgroup, layout!(cgroup_kn))
    }

    #[inline(always)]
    fn cgroup(self) -> u64 {
        // SAFETY: as in `cgroup_node`.
        unsafe { self.cgroup_node().load(layout!(kernfs_id)) }
    }

    /// Its cgroup, or 0 if that is the owner's or inside it. An `Option` would leave a register unset, which the verifier refuses.
    #[inline(always)]
    fn cgroup_outside(self, owner: u64) -> u64 {
        let mut node = self.cgroup_node();
        // SAFETY: as in `cgroup_node`.
        let own = unsafe { node.load(layout!(kernfs_id)) };
        if own == owner {
            return 0;
        }
        for _ in 1..OWNERS_LEVELS {
            // SAFETY: as in `cgroup_node`.
            node = Address(unsafe { node.load(layout!(kernfs_parent)) });
            if node.0 == 0 {
                break;
            }
            // SAFETY: as in `cgroup_node`.
            if owner == unsafe { node.load(layout!(kernfs_id)) } {
                return 0;
            }
        }
        own
    }
}

/// Attached only with `trace_intruders`.
#[btf_tracepoint(function = "sched_switch")]
fn task_switched(context: BtfTracePointContext) -> i32 {
    // SAFETY: the helper takes no arguments.
    let cpu = unsafe { generated::bpf_get_smp_processor_id() };
    let Some(turn) = TURNS.get_ptr_mut(cpu) else { return 0 };
    // SAFETY: an array map's values are aligned and live as long as the program, and no other CPU's run uses this one.
    let turn = unsafe { &mut *turn };
    let owner @ 1.. = turn.owner else { return 0 };
    let (leaving, coming) = (Task(Address(context.arg(1))), Task(Address(context.arg(2))));
    let is_visit_over = turn.whose == turn::VISITOR || (turn.whose == turn::UNKNOWN && !leaving.is_idle());
    let thread = coming.member(layout!(task_pid));
    let visiting = if thread == 0 { 0 } else { coming.cgroup_outside(owner) };
    let now = if is_visit_over || visiting != 0 { now_ns() } else { 0 };
    if is_visit_over {
        add_visit(leaving, cpu, turn.since_ns, now);
    }
    turn.whose = if visiting != 0 { turn::VISITOR } else { turn::OWNER };
    if visiting != 0 {
        (turn.thread, turn.since_ns, turn.cgroup) = (thread, now, visiting);
    }
    0
}

/// The name and the cgroup are taken as the task leaves, since a new process changes both in its first turn.
#[inline(always)]
fn add_visit(task: Task, cpu: u32, since: u64, now: u64) {
    let Some(&Window { began_ns, number }) = WINDOW.get(0) else { return };
    let name_at = layout!(task_comm);
    let name = [task.member(name_at), task.member(name_at + 8)];
    let (cgroup, window) = (task.cgroup(), number as u32);
    let key = visitor(cgroup, name, cpu, window);
    // The agent has counted the part before this window.
    let (total_ns, longest_ns) = (now.saturating_sub(since.max(began_ns)), now.saturating_sub(since));
    match VISITS.get_ptr_mut(key) {
        Some(visits) => {
            // SAFETY: the map is preallocated, and the key has this CPU's number, so no other changes the value.
            let visits = unsafe { &mut *visits };
            visits.total_ns += total_ns;
            visits.count += 1;
            visits.longest_ns = visits.longest_ns.max(longest_ns);
        }
        None => {
            let (pid, flags) = (task.member(layout!(task_tgid)), task.member(layout!(task_flags)));
            let _ = VISITS.insert(
                key,
                Visits { total_ns, count: 1, longest_ns, cgroup, name, cpu, window, pid, flags },
                0,
            );
        }
    }
}

/// Writes under `/proc/irq` pass here, and so do drivers' own wishes.
#[fexit(function = "irq_set_affinity_locked")]
fn interrupt_moved(context: FExitContext) -> i32 {
    let (number, mask) = (Address(context.arg(0)).u32(layout!(irq_data_irq)), context.arg::<u64>(1));
    events::send(kind::INTERRUPT_MOVED, 0, number.into(), |event| {
        let length = (layout!(cpu_count).div_ceil(64) * 8).min(TEXT_LEN as u32);
        // SAFETY: the helper checks the source, and writes no more than the text's length.
        unsafe { generated::bpf_probe_read_kernel(event.text.as_mut_ptr().cast(), length, mask as _) };
        events::set_result(event, context.arg(3));
    });
    0
}

/// The functions behind these files have other names in each kernel, or are inlined. Only sysfs's writes pass here.
#[fexit(function = "sysfs_kf_write")]
fn queue_steered(context: FExitContext) -> i32 {
    let mut node = Address(context.arg(0)).follow(layout!(kernfs_open_file_kn));
    let name = node.follow(layout!(kernfs_name)).u64(0);
    if name != u64::from_ne_bytes(*b"cpumask\0") && name != u64::from_ne_bytes(*b"rps_cpus") {
        return 0;
    }
    events::send(kind::QUEUE_STEERED, 0, context.arg(2), |event| {
        let (folders, mask) = event.text.split_at_mut(STEERING_FOLDERS * NAME_LEN);
        for folder in folders.as_chunks_mut::<NAME_LEN>().0 {
            node = node_parent(node);
            node.follow(layout!(kernfs_name)).copy_string(folder);
        }
        Address(context.arg(1)).copy_string(mask);
        events::set_result(event, context.arg::<i64>(4) as i32);
    });
    0
}
