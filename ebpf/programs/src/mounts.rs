//! A `bind` that finds no folder. Its process is about to exit, so its mounts are recorded on the spot.

use allocguard_abi::event::{Event, kind};
use allocguard_abi::mounts::{MAX_MOUNTS, PATH_BYTES, fingerprint};
use aya_ebpf::macros::fexit;
use aya_ebpf::programs::FExitContext;

use crate::events;
use crate::kernel::{Address, cgroup_node, current_task, layout, node_id};

const NO_SUCH_FILE: i32 = -2;
const LEFT_OUT: u64 = u64::MAX;

#[fexit(function = "unix_bind")]
fn bind_failed(context: FExitContext) -> i32 {
    if context.arg::<i32>(3) == NO_SUCH_FILE {
        events::send(kind::BIND_FAILED, node_id(cgroup_node(current_task())), 0, |event| {
            Address(context.arg(1)).at(2).copy_string(&mut event.text[..PATH_BYTES]);
            list_mounts(event);
        });
    }
    0
}

/// Goes through the tree below the task's root, depth first. `link` is a place in the list of `parent`'s children.
#[inline(always)]
fn list_mounts(event: &mut Event) {
    let root = current_task().follow(layout!(task_fs)).u64(layout!(fs_root_mount));
    let top = Address(root.wrapping_sub(layout!(mount_mnt).into()));
    let (mut parent, mut link) = (top, top.follow(layout!(mount_mounts)));
    for _ in 0..2 * MAX_MOUNTS {
        if link == parent.at(layout!(mount_mounts)) {
            if parent == top {
                event.origin = 1;
                return;
            }
            (parent, link) = (parent.follow(layout!(mount_parent)), parent.follow(layout!(mount_child)));
            continue;
        }
        let mount = Address(link.0.wrapping_sub(layout!(mount_child).into()));
        let print = fingerprint_of_mount(mount.0);
        if print == LEFT_OUT {
            link = link.follow(0);
        } else if record(event, print as u32) {
            (parent, link) = (mount, mount.follow(layout!(mount_mounts)));
        } else {
            return;
        }
    }
}

/// It is exported so that it is verified once, and not in each round of the loop.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn fingerprint_of_mount(mount: u64) -> u64 {
    let mount = Address(mount);
    let name = mount.follow(layout!(mount_mountpoint)).follow(layout!(dentry_name)).u64(0);
    // A runtime puts dozens of mounts below these two.
    if name << 24 == u64::from_le_bytes(*b"\0\0\0proc\0")
        || name << 32 == u64::from_le_bytes(*b"\0\0\0\0sys\0")
    {
        return LEFT_OUT;
    }
    let inode = mount.at(layout!(mount_mnt)).follow(layout!(vfsmount_root)).follow(layout!(dentry_inode));
    let device = inode.follow(layout!(inode_sb)).u32(layout!(super_block_dev));
    fingerprint(device, inode.u64(layout!(inode_ino))).into()
}

#[inline(always)]
fn record(event: &mut Event, print: u32) -> bool {
    // SAFETY: a reference is valid for reads. Reloaded, so that the verifier sees the same range in every round.
    let count = unsafe { core::ptr::read_volatile(&event.detail) } as usize;
    let Some(slot) = event.text[PATH_BYTES..].as_chunks_mut().0.get_mut(count) else { return false };
    *slot = print.to_ne_bytes();
    event.detail = count as u64 + 1;
    true
}
