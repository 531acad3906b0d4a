//! The one way out to the agent. What does not fit is counted.

use allocguard_abi::event::{Actor, COMPONENT_LEN, Event, PATH_LEN, counter, kind};
use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_CONS_POS};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};

use crate::kernel::{Address, cgroup_node, current_task, layout, node_id, now_ns};
use crate::maps;

const EPERM: u16 = 1;
const MAX_PATH_STEPS: u32 = 16;
const RING_BYTES: u32 = 1 << 20;
/// A prime, since cgroup ids come in even steps.
const SHARE_SLOTS: u32 = 1021;
const SHARE: u64 = 32;

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

/// By a hash of the source, how much of the ring's reserve it has had.
#[map]
static SHARES: Array<u64> = Array::with_max_entries(SHARE_SLOTS, 0);

/// The last quarter of the ring is shared out, so that one source's flood leaves room for the others.
#[inline(always)]
fn has_had_its_share(kind: u32, cgroup: u64) -> bool {
    if EVENTS.query(BPF_RB_AVAIL_DATA.into()) < u64::from(RING_BYTES / 4 * 3) {
        return false;
    }
    let is_write = kind == kind::CPUS_WRITE || kind == kind::MEMS_WRITE;
    let source = if is_write { cgroup } else { node_id(cgroup_node(current_task())) };
    let Some(slot) = SHARES.get_ptr_mut(source as u32 % SHARE_SLOTS) else { return false };
    // A count starts anew each time the agent has read half a ring. A race only miscounts.
    let start = EVENTS.query(BPF_RB_CONS_POS.into()) / u64::from(RING_BYTES / 2) * SHARE;
    // SAFETY: an array map's values are aligned and live as long as the program.
    let used = unsafe { slot.read() }.max(start);
    if used >= start + SHARE {
        return true;
    }
    // SAFETY: as above.
    unsafe { slot.write(used + 1) };
    false
}

/// Sends an event caused by the current task. `fill` sets what is special to its kind.
#[inline(always)]
pub fn send(kind: u32, cgroup: u64, detail: u64, fill: impl FnOnce(&mut Event)) {
    if has_had_its_share(kind, cgroup) {
        return maps::increment(counter::LOST_EVENTS);
    }
    let Some(mut slot) = EVENTS.reserve::<Event>(0) else {
        return maps::increment(counter::LOST_EVENTS);
    };
    // SAFETY: the ring's memory starts zeroed and only ever holds integers, so it is a valid `Event`.
    let event = unsafe { slot.assume_init_mut() };
    event.kind = kind;
    event.errno = 0;
    event.refused = 0;
    event.time_ns = now_ns();
    event.cgroup = cgroup;
    event.detail = detail;
    event.origin = 0;
    event.text[0] = 0;
    describe_current(&mut event.actor, kind::has_executable(kind));
    fill(event);
    slot.submit(0);
}

/// Records a kernel function's return value.
#[inline(always)]
pub fn set_result(event: &mut Event, returned: i32) {
    event.errno = returned.min(0).unsigned_abs() as u16;
}

#[inline(always)]
pub fn set_refused(event: &mut Event) {
    event.errno = EPERM;
    event.refused = 1;
}

/// Reads the task itself: device programs on Linux 5.10 lack the helpers for pid and name.
#[inline(always)]
fn describe_current(actor: &mut Actor, with_executable: bool) {
    let task = current_task();
    let parent = task.follow(layout!(task_real_parent));
    actor.pid = task.u32(layout!(task_tgid));
    actor.parent_pid = parent.u32(layout!(task_tgid));
    actor.cgroup = node_id(cgroup_node(task));
    actor.name = task.at(layout!(task_comm)).bytes();
    actor.parent_name = parent.at(layout!(task_comm)).bytes();
    (actor.path_len, actor.path_complete) = (0, 0);
    if with_executable {
        describe_executable(task.follow(layout!(task_mm)).follow(layout!(mm_exe_file)), actor);
    }
}

#[inline(always)]
fn describe_executable(file: Address, actor: &mut Actor) {
    let mut dentry = file.follow(layout!(file_dentry));
    let mut mount = Address(file.u64(layout!(file_mount)).wrapping_sub(layout!(mount_mnt).into()));
    let root_of = |mount: Address| mount.at(layout!(mount_mnt)).follow(layout!(vfsmount_root));
    let mut root = root_of(mount);
    for _ in 0..MAX_PATH_STEPS {
        if dentry == root {
            let outer = mount.follow(layout!(mount_parent));
            if outer == mount {
                actor.path_complete = 1;
                return;
            }
            dentry = mount.follow(layout!(mount_mountpoint));
            (mount, root) = (outer, root_of(outer));
            continue;
        }
        // Reloaded from the event, so that the verifier sees the same range in every round.
        let used = crate::kernel::unfolded(&actor.path_len) as usize;
        if used >= PATH_LEN {
            return;
        }
        let name = dentry.follow(layout!(dentry_name));
        actor.path_len += name.copy_string(&mut actor.path[used..used + COMPONENT_LEN]) as u32;
        let parent = dentry.follow(layout!(dentry_parent));
        if parent == dentry {
            // A file with no folder, such as the copy of itself that runc keeps in memory.
            actor.path_complete = 1;
            return;
        }
        dentry = parent;
    }
}
