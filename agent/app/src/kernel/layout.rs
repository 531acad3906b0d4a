//! Looking up struct offsets in the running kernel's BTF, so that one binary fits every kernel.

use std::os::unix::fs::MetadataExt;

use allocguard_abi::layout::Layout;
use allocguard_abi::policy::device_number;
use anyhow::{Context, Result};
use nix::libc;
use nix::sys::stat::{major, minor};

use super::btf::Types;
use crate::host::cgroups::Hierarchy;
use crate::host::cpusets;

/// Without the helper, the registers are at the top of a stack of the usual size. If this kernel's is
/// another, the start-up trial fails and nothing is refused.
fn registers_in_stack(types: &Types) -> Result<u32> {
    const STACK_BYTES: u32 = 16 << 10;
    if types.has_function("bpf_task_pt_regs") {
        return Ok(0);
    }
    Ok(STACK_BYTES.saturating_sub(types.size("pt_regs").context("it has no struct pt_regs")?))
}

pub fn read(types: &Types, hierarchy: &Hierarchy) -> Result<Layout> {
    let at = |structure, member| {
        types.offset(structure, member).with_context(|| format!("its struct {structure} has no {member}"))
    };
    let device = std::fs::metadata(&hierarchy.root)?.dev();
    // Before Linux 6.11 this is one struct, of seconds and nanoseconds.
    let ctime = || at("inode", "__i_ctime").or_else(|_| at("inode", "i_ctime"));
    let register = |name| at("pt_regs", name);
    let (registers_syscall, registers_arguments) = if cfg!(target_arch = "aarch64") {
        (register("syscallno")?, [register("orig_x0")?, register("regs")? + 8, register("regs")? + 16])
    } else {
        (register("orig_ax")?, [register("di")?, register("si")?, register("dx")?])
    };
    Ok(Layout {
        cpuset_device: device_number(major(device).try_into()?, minor(device).try_into()?),
        cpuset_hierarchy: hierarchy.id,
        cpu_count: cpusets::cpu_count(),
        registers_in_stack: registers_in_stack(types)?,
        registers_syscall,
        registers_arguments,
        buffer_syscalls: [libc::SYS_write, libc::SYS_pwrite64].map(|number| number as u32),
        vector_syscalls: [libc::SYS_writev, libc::SYS_pwritev, libc::SYS_pwritev2]
            .map(|number| number as u32),
        binprm_filename: at("linux_binprm", "filename")?,
        cgroup_kn: at("cgroup", "kn")?,
        cgroup_root: at("cgroup", "root")?,
        cgroup_root_hierarchy_id: at("cgroup_root", "hierarchy_id")?,
        cred_uid: at("cred", "uid")?,
        css_cgroup: at("cgroup_subsys_state", "cgroup")?,
        css_set_dfl_cgrp: at("css_set", "dfl_cgrp")?,
        css_set_subsys: at("css_set", "subsys")?,
        dentry_flags: at("dentry", "d_flags")?,
        dentry_hashed: at("dentry", "d_hash")? + at("hlist_bl_node", "pprev")?,
        dentry_name_hash: at("dentry", "d_name")? + at("qstr", "hash_len")?,
        dentry_inode: at("dentry", "d_inode")?,
        dentry_name: at("dentry", "d_name")? + at("qstr", "name")?,
        dentry_parent: at("dentry", "d_parent")?,
        device_name: at("device", "kobj")? + at("kobject", "name")?,
        fdtable_fd: at("fdtable", "fd")?,
        file_dentry: at("file", "f_path")? + at("path", "dentry")?,
        file_inode: at("file", "f_inode")?,
        file_mount: at("file", "f_path")? + at("path", "mnt")?,
        files_fdt: at("files_struct", "fdt")?,
        fs_root_mount: at("fs_struct", "root")? + at("path", "mnt")?,
        inode_ctime_nsec: at("inode", "i_ctime_nsec").or_else(|_| ctime().map(|whole| whole + 8))?,
        inode_ctime_sec: at("inode", "i_ctime_sec").or_else(|_| ctime())?,
        inode_size: at("inode", "i_size")?,
        inode_writecount: at("inode", "i_writecount")?,
        inode_ino: at("inode", "i_ino")?,
        inode_mode: at("inode", "i_mode")?,
        inode_private: at("inode", "i_private")?,
        inode_rdev: at("inode", "i_rdev")?,
        inode_sb: at("inode", "i_sb")?,
        irq_data_irq: at("irq_data", "irq")?,
        kernfs_id: at("kernfs_node", "id")?,
        kernfs_name: at("kernfs_node", "name")?,
        kernfs_open_file_kn: at("kernfs_open_file", "kn")?,
        kernfs_parent: at("kernfs_node", "__parent").or_else(|_| at("kernfs_node", "parent"))?,
        kernfs_subdirs: at("kernfs_node", "dir")? + at("kernfs_elem_dir", "subdirs")?,
        mm_arg_end: at("mm_struct", "arg_end")?,
        mm_arg_start: at("mm_struct", "arg_start")?,
        mm_exe_file: at("mm_struct", "exe_file")?,
        mount_child: at("mount", "mnt_child")?,
        mount_mnt: at("mount", "mnt")?,
        mount_mountpoint: at("mount", "mnt_mountpoint")?,
        mount_mounts: at("mount", "mnt_mounts")?,
        mount_parent: at("mount", "mnt_parent")?,
        msghdr_data: at("msghdr", "msg_iter")?
            + at("iov_iter", "__iov").or_else(|_| at("iov_iter", "iov"))?,
        qstr_name: at("qstr", "name")?,
        signal_tty: at("signal_struct", "tty")?,
        socket_file: at("socket", "file")?,
        socket_sk: at("socket", "sk")?,
        super_block_dev: at("super_block", "s_dev")?,
        super_block_flags: at("super_block", "s_flags")?,
        task_cgroups: at("task_struct", "cgroups")?,
        task_comm: at("task_struct", "comm")?,
        task_cred: at("task_struct", "real_cred")?,
        task_files: at("task_struct", "files")?,
        task_flags: at("task_struct", "flags")?,
        task_fs: at("task_struct", "fs")?,
        task_group_leader: at("task_struct", "group_leader")?,
        task_login_uid: at("task_struct", "loginuid").unwrap_or(0),
        task_mm: at("task_struct", "mm")?,
        task_pid: at("task_struct", "pid")?,
        task_real_parent: at("task_struct", "real_parent")?,
        task_signal: at("task_struct", "signal")?,
        task_stack: at("task_struct", "stack")?,
        task_tgid: at("task_struct", "tgid")?,
        task_user_cpus: at("task_struct", "user_cpus_ptr").unwrap_or(0),
        // A kernel without terminals has no such struct, and no pointer to one is ever set.
        tty_name: at("tty_struct", "name").unwrap_or(0),
        unix_sock_dentry: at("unix_sock", "path")
            .and_then(|path| Ok(path + at("path", "dentry")?))
            .unwrap_or(0),
        unix_sock_peer: at("unix_sock", "peer").unwrap_or(0),
        vfsmount_flags: at("vfsmount", "mnt_flags")?,
        vfsmount_root: at("vfsmount", "mnt_root")?,
    })
}
