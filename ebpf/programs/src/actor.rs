//! Describing the current task, on the spot, since it may exit at once.

use allocguard_abi::event::{Actor, COMPONENT_LEN, Identity, NO_LOGIN, PATH_LEN};

use crate::kernel::{Address, cgroup_node, current_task, layout, node_id};

const MAX_PATH_STEPS: u32 = 16;

/// Reads the task itself: device programs on Linux 5.10 lack the helpers for pid and name.
#[inline(always)]
pub fn describe(actor: &mut Actor) {
    let task = current_task();
    let parent = task.follow(layout!(task_real_parent));
    actor.pid = task.u32(layout!(task_tgid));
    actor.parent_pid = parent.u32(layout!(task_tgid));
    actor.cgroup = node_id(cgroup_node(task));
    actor.name = task.at(layout!(task_comm)).bytes();
    actor.parent_name = parent.at(layout!(task_comm)).bytes();
    (actor.path_len, actor.path_complete) = (0, 0);
}

#[inline(always)]
pub fn identify(identity: &mut Identity) {
    let task = current_task();
    identity.uid = task.follow(layout!(task_cred)).u32(layout!(cred_uid));
    identity.login_uid =
        if layout!(task_login_uid) == 0 { NO_LOGIN } else { task.u32(layout!(task_login_uid)) };
    let terminal = task.follow(layout!(task_signal)).follow(layout!(signal_tty));
    identity.terminal[0] = 0;
    // A read that fails takes a page fault.
    if terminal.0 != 0 {
        terminal.at(layout!(tty_name)).copy_string(&mut identity.terminal);
    }
    let mut above = task.follow(layout!(task_real_parent));
    for ancestor in &mut identity.ancestors {
        above = above.follow(layout!(task_real_parent));
        ancestor.pid = above.u32(layout!(task_tgid));
        ancestor.name = above.at(layout!(task_comm)).bytes();
        if ancestor.pid <= 1 {
            return;
        }
    }
}

#[inline(always)]
pub fn find_executable(actor: &mut Actor) {
    let file = current_task().follow(layout!(task_mm)).follow(layout!(mm_exe_file));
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
