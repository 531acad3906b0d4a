//! Facts about the running kernel, which the agent fills in before it loads the programs.

use bytemuck::{Pod, Zeroable};

/// Byte offsets are named `<struct>_<member>` and come from the kernel's BTF.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Layout {
    /// Device number of the cgroup file system that holds the cpuset controller.
    pub cpuset_device: u32,
    /// Its hierarchy id: 0 for cgroup v2.
    pub cpuset_hierarchy: u32,
    /// One more than the highest possible CPU.
    pub cpu_count: u32,

    /// Where system call registers sit in a task's kernel stack, or 0 to ask `bpf_task_pt_regs`.
    pub registers_in_stack: u32,
    pub registers_syscall: u32,
    pub registers_arguments: [u32; 3],
    /// `write` and `pwrite`.
    pub buffer_syscalls: [u32; 2],
    /// `writev`, `pwritev` and `pwritev2`.
    pub vector_syscalls: [u32; 3],

    pub binprm_filename: u32,
    pub cgroup_kn: u32,
    pub cgroup_root: u32,
    pub cgroup_root_hierarchy_id: u32,
    pub cred_uid: u32,
    pub css_cgroup: u32,
    pub css_set_dfl_cgrp: u32,
    pub css_set_subsys: u32,
    pub dentry_flags: u32,
    /// Of a pointer that is null once the name no longer leads to it.
    pub dentry_hashed: u32,
    pub dentry_inode: u32,
    pub dentry_name: u32,
    pub dentry_name_hash: u32,
    pub dentry_parent: u32,
    pub device_name: u32,
    pub fdtable_fd: u32,
    pub file_dentry: u32,
    pub file_inode: u32,
    pub file_mount: u32,
    pub files_fdt: u32,
    pub fs_root_mount: u32,
    pub inode_ctime_nsec: u32,
    pub inode_ctime_sec: u32,
    pub inode_ino: u32,
    pub inode_mode: u32,
    pub inode_private: u32,
    pub inode_rdev: u32,
    pub inode_sb: u32,
    pub inode_size: u32,
    pub inode_writecount: u32,
    pub irq_data_irq: u32,
    pub kernfs_id: u32,
    pub kernfs_name: u32,
    pub kernfs_open_file_kn: u32,
    pub kernfs_parent: u32,
    pub kernfs_subdirs: u32,
    pub mm_arg_end: u32,
    pub mm_arg_start: u32,
    pub mm_exe_file: u32,
    pub mount_child: u32,
    pub mount_mnt: u32,
    pub mount_mountpoint: u32,
    pub mount_mounts: u32,
    pub mount_parent: u32,
    /// Of the pointer to a message's data, or to its list of buffers.
    pub msghdr_data: u32,
    pub qstr_name: u32,
    pub signal_tty: u32,
    pub socket_file: u32,
    pub socket_sk: u32,
    pub super_block_dev: u32,
    pub super_block_flags: u32,
    pub task_cgroups: u32,
    pub task_comm: u32,
    pub task_cred: u32,
    pub task_files: u32,
    pub task_flags: u32,
    pub task_fs: u32,
    pub task_group_leader: u32,
    /// 0 on a kernel without `CONFIG_AUDIT`.
    pub task_login_uid: u32,
    pub task_mm: u32,
    pub task_pid: u32,
    pub task_real_parent: u32,
    pub task_signal: u32,
    pub task_stack: u32,
    pub task_tgid: u32,
    /// 0 on kernels that do not remember the affinity that a task asked for.
    pub task_user_cpus: u32,
    pub tty_name: u32,
    /// These two are 0 where Unix sockets are a module. Their hooks then do not attach.
    pub unix_sock_dentry: u32,
    pub unix_sock_peer: u32,
    pub vfsmount_flags: u32,
    pub vfsmount_root: u32,
}
