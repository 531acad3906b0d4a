//! Looking up struct offsets in the running kernel's BTF, so that one binary fits every kernel.

use std::os::unix::fs::MetadataExt;

use allocguard_abi::layout::Layout;
use allocguard_abi::policy::device_number;
use anyhow::{Context, Result};
use btf_rs::{Btf, Struct, Type};
use nix::libc;
use nix::sys::stat::{major, minor};

use crate::host::cgroups::Hierarchy;
use crate::host::cpusets;

struct Types(Btf);

impl Types {
    fn structure(&self, name: &str) -> Result<Struct> {
        let candidates = self.0.resolve_types_by_name(name).unwrap_or_default().into_iter();
        // A driver may have a small private struct of the same name.
        let structs =
            candidates.filter_map(|found| if let Type::Struct(found) = found { Some(found) } else { None });
        structs
            .max_by_key(|found| found.members.len())
            .with_context(|| format!("its BTF has no struct {name}"))
    }

    fn offset(&self, structure: &str, member: &str) -> Result<u32> {
        self.find(&self.structure(structure)?, member)
            .with_context(|| format!("its struct {structure} has no {member}"))
    }

    /// Also looks inside anonymous structs and unions.
    fn find(&self, structure: &Struct, name: &str) -> Option<u32> {
        structure.members.iter().find_map(|member| {
            let own_name = self.0.resolve_name(member).unwrap_or_default();
            let within = match self.0.resolve_chained_type(member) {
                _ if own_name == name => 0,
                Ok(Type::Struct(inner) | Type::Union(inner)) if own_name.is_empty() => {
                    self.find(&inner, name)?
                }
                _ => return None,
            };
            Some(member.bit_offset() / 8 + within)
        })
    }

    /// Where the system call number and the first three arguments are in `pt_regs`.
    fn syscall_registers(&self) -> Result<(u32, [u32; 3])> {
        let offset = |member| self.offset("pt_regs", member);
        if cfg!(target_arch = "aarch64") {
            Ok((offset("syscallno")?, [offset("orig_x0")?, offset("regs")? + 8, offset("regs")? + 16]))
        } else {
            Ok((offset("orig_ax")?, [offset("di")?, offset("si")?, offset("dx")?]))
        }
    }

    /// Without the helper, the registers are at the top of a stack of the usual size. If this kernel's
    /// is another, the start-up trial fails and nothing is refused.
    fn registers_in_stack(&self) -> Result<u32> {
        const STACK_BYTES: usize = 16 << 10;
        let has_helper = self.0.resolve_ids_by_name("bpf_task_pt_regs").is_ok_and(|ids| !ids.is_empty());
        Ok(if has_helper {
            0
        } else {
            STACK_BYTES.saturating_sub(self.structure("pt_regs")?.size()).try_into()?
        })
    }
}

pub fn read(btf_path: &str, hierarchy: &Hierarchy) -> Result<Layout> {
    let types = Types(Btf::from_file(btf_path)?);
    let at = |structure, member| types.offset(structure, member);
    let device = std::fs::metadata(&hierarchy.root)?.dev();
    let (registers_syscall, registers_arguments) = types.syscall_registers()?;
    Ok(Layout {
        cpuset_device: device_number(major(device).try_into()?, minor(device).try_into()?),
        cpuset_hierarchy: hierarchy.id,
        cpu_count: cpusets::cpu_count(),
        registers_in_stack: types.registers_in_stack()?,
        registers_syscall,
        registers_arguments,
        buffer_syscalls: [libc::SYS_write, libc::SYS_pwrite64].map(|number| number as u32),
        vector_syscalls: [libc::SYS_writev, libc::SYS_pwritev, libc::SYS_pwritev2]
            .map(|number| number as u32),
        binprm_filename: at("linux_binprm", "filename")?,
        cgroup_kn: at("cgroup", "kn")?,
        cgroup_root: at("cgroup", "root")?,
        cgroup_root_hierarchy_id: at("cgroup_root", "hierarchy_id")?,
        css_cgroup: at("cgroup_subsys_state", "cgroup")?,
        css_set_dfl_cgrp: at("css_set", "dfl_cgrp")?,
        css_set_subsys: at("css_set", "subsys")?,
        dentry_inode: at("dentry", "d_inode")?,
        dentry_name: at("dentry", "d_name")? + at("qstr", "name")?,
        dentry_parent: at("dentry", "d_parent")?,
        fdtable_fd: at("fdtable", "fd")?,
        file_dentry: at("file", "f_path")? + at("path", "dentry")?,
        file_inode: at("file", "f_inode")?,
        file_mount: at("file", "f_path")? + at("path", "mnt")?,
        files_fdt: at("files_struct", "fdt")?,
        inode_ino: at("inode", "i_ino")?,
        inode_private: at("inode", "i_private")?,
        inode_rdev: at("inode", "i_rdev")?,
        inode_sb: at("inode", "i_sb")?,
        kernfs_id: at("kernfs_node", "id")?,
        kernfs_name: at("kernfs_node", "name")?,
        kernfs_open_file_kn: at("kernfs_open_file", "kn")?,
        kernfs_parent: at("kernfs_node", "__parent").or_else(|_| at("kernfs_node", "parent"))?,
        mm_exe_file: at("mm_struct", "exe_file")?,
        mount_mnt: at("mount", "mnt")?,
        mount_mountpoint: at("mount", "mnt_mountpoint")?,
        mount_parent: at("mount", "mnt_parent")?,
        super_block_dev: at("super_block", "s_dev")?,
        task_cgroups: at("task_struct", "cgroups")?,
        task_comm: at("task_struct", "comm")?,
        task_files: at("task_struct", "files")?,
        task_mm: at("task_struct", "mm")?,
        task_real_parent: at("task_struct", "real_parent")?,
        task_stack: at("task_struct", "stack")?,
        task_tgid: at("task_struct", "tgid")?,
        task_user_cpus: at("task_struct", "user_cpus_ptr").unwrap_or(0),
        vfsmount_root: at("vfsmount", "mnt_root")?,
    })
}
