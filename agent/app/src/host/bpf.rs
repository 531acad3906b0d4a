//! The few `bpf` commands that aya does not offer in the form needed here.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya_obj::Function;
use aya_obj::generated::{
    BPF_F_ALLOW_MULTI, BPF_F_REPLACE, bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_info, bpf_prog_type,
};
use nix::libc;

/// # Safety
/// `fill` must store only pointers that stay valid, for the lengths stored with them, until this returns.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<i32> {
    // SAFETY: the union is plain integers, and the kernel wants unused ones zero.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attributes);
    // SAFETY: `attributes` is live and has the size given; the caller vouches for the pointers in it.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size_of::<bpf_attr>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// # Safety
/// As for [`bpf`], and `command` must be one that returns a new descriptor.
unsafe fn bpf_descriptor(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promises; nothing else owns a descriptor that was just made.
    unsafe { bpf(command, fill).map(|descriptor| OwnedFd::from_raw_fd(descriptor)) }
}

fn raw(descriptor: BorrowedFd) -> u32 {
    descriptor.as_raw_fd().cast_unsigned()
}

/// Attaches a tracing or LSM program to the function that it was loaded for.
pub fn attach_tracing(program: BorrowedFd) -> io::Result<OwnedFd> {
    // SAFETY: no pointer is stored.
    unsafe {
        bpf_descriptor(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, |attributes| {
            attributes.raw_tracepoint.prog_fd = raw(program)
        })
    }
}

/// Attaches a device program beside any others. Unlike aya's, the link can be pinned.
pub fn attach_device(program: BorrowedFd, cgroup: BorrowedFd) -> io::Result<OwnedFd> {
    // SAFETY: no pointer is stored.
    unsafe {
        bpf_descriptor(bpf_cmd::BPF_LINK_CREATE, |attributes| {
            attributes.link_create.__bindgen_anon_1.prog_fd = raw(program);
            attributes.link_create.__bindgen_anon_2.target_fd = raw(cgroup);
            attributes.link_create.attach_type = bpf_attach_type::BPF_CGROUP_DEVICE as u32;
        })
    }
}

pub fn pin(object: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `path` is terminated and outlives the call.
    let pinned = unsafe {
        bpf(bpf_cmd::BPF_OBJ_PIN, |attributes| {
            attributes.__bindgen_anon_4.pathname = path.as_ptr() as u64;
            attributes.__bindgen_anon_4.bpf_fd = raw(object);
        })
    };
    pinned.map(drop)
}

pub fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: `btf` outlives the call, and its length is stored with it.
    unsafe {
        bpf_descriptor(bpf_cmd::BPF_BTF_LOAD, |attributes| {
            attributes.__bindgen_anon_7.btf = btf.as_ptr() as u64;
            attributes.__bindgen_anon_7.btf_size = btf.len() as u32;
        })
    }
}

/// Loads `function` as a program that can replace the return value of the kernel function `target`.
pub fn load_modify_return(function: &Function, btf: BorrowedFd, target: u32) -> io::Result<OwnedFd> {
    let function_info = function.func_info.func_info_bytes();
    // SAFETY: the instructions, the function information and the licence outlive the call, and each is
    // stored with its own count or is terminated.
    unsafe {
        bpf_descriptor(bpf_cmd::BPF_PROG_LOAD, |attributes| {
            let load = &mut attributes.__bindgen_anon_3;
            load.prog_type = bpf_prog_type::BPF_PROG_TYPE_TRACING as u32;
            load.expected_attach_type = bpf_attach_type::BPF_MODIFY_RETURN as u32;
            load.attach_btf_id = target;
            load.insns = function.instructions.as_ptr() as u64;
            load.insn_cnt = function.instructions.len() as u32;
            load.license = c"Dual MIT/GPL".as_ptr() as u64;
            load.prog_btf_fd = raw(btf);
            load.func_info = function_info.as_ptr() as u64;
            load.func_info_cnt = function.func_info.len() as u32;
            load.func_info_rec_size = function.func_info_rec_size as u32;
            load.prog_name[..15]
                .iter_mut()
                .zip(function.name.bytes())
                .for_each(|(slot, byte)| *slot = byte as _);
        })
    }
}

/// The ids of the device programs on a cgroup: all that apply to it if `effective`, or else its own.
pub fn device_programs(cgroup: BorrowedFd, effective: bool) -> io::Result<Vec<u32>> {
    let mut ids = vec![0_u32; 256];
    // SAFETY: `ids` outlives the call, and its length is stored with it.
    unsafe {
        bpf(bpf_cmd::BPF_PROG_QUERY, |attributes| {
            attributes.query.__bindgen_anon_1.target_fd = raw(cgroup);
            attributes.query.attach_type = bpf_attach_type::BPF_CGROUP_DEVICE as u32;
            attributes.query.query_flags = effective.into();
            attributes.query.prog_ids = ids.as_mut_ptr() as u64;
            attributes.query.__bindgen_anon_2.prog_cnt = ids.len() as u32;
        })
    }?;
    ids.retain(|id| *id != 0);
    Ok(ids)
}

pub fn program_by_id(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: no pointer is stored.
    unsafe {
        bpf_descriptor(bpf_cmd::BPF_PROG_GET_FD_BY_ID, |attributes| {
            attributes.__bindgen_anon_6.__bindgen_anon_1.prog_id = id
        })
    }
}

/// Also fills `instructions`, as far as the program has them.
fn program_info(program: BorrowedFd, instructions: &mut [u64]) -> io::Result<bpf_prog_info> {
    // SAFETY: `bpf_prog_info` is plain integers. It and `instructions` outlive the call, and the
    // length of each is stored with it.
    unsafe {
        let mut info: bpf_prog_info = std::mem::zeroed();
        info.xlated_prog_len = size_of_val(instructions) as u32;
        info.xlated_prog_insns = instructions.as_mut_ptr() as u64;
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attributes| {
            attributes.info.bpf_fd = raw(program);
            attributes.info.info_len = size_of::<bpf_prog_info>() as u32;
            attributes.info.info = &raw mut info as u64;
        })
        .map(|_| info)
    }
}

/// How often the kernel did not run a program because it was running already. Older kernels always run it.
pub fn skipped_runs(program: BorrowedFd) -> io::Result<u64> {
    program_info(program, &mut []).map(|info| info.recursion_misses)
}

/// A program's name, and its instructions unless the kernel hides them or they are over the `limit`.
pub fn read_program(program: BorrowedFd, limit: usize) -> io::Result<(String, Vec<u64>)> {
    let info = program_info(program, &mut [])?;
    let length = info.xlated_prog_len as usize / size_of::<u64>();
    let mut instructions = vec![0; if length <= limit { length } else { 0 }];
    program_info(program, &mut instructions)?;
    Ok((
        info.name.iter().take_while(|byte| **byte != 0).map(|byte| char::from(*byte as u8)).collect(),
        instructions,
    ))
}

/// Loads `instructions` and puts them in the place of the device program `old`, in one step.
pub fn replace_device_program(cgroup: BorrowedFd, old: BorrowedFd, instructions: &[u64]) -> io::Result<()> {
    // SAFETY: the instructions and the licence outlive the call; one is counted and the other terminated.
    let new = unsafe {
        bpf_descriptor(bpf_cmd::BPF_PROG_LOAD, |attributes| {
            let load = &mut attributes.__bindgen_anon_3;
            load.prog_type = bpf_prog_type::BPF_PROG_TYPE_CGROUP_DEVICE as u32;
            load.insns = instructions.as_ptr() as u64;
            load.insn_cnt = instructions.len() as u32;
            load.license = c"Dual MIT/GPL".as_ptr() as u64;
        })
    }?;
    // SAFETY: no pointer is stored.
    let attached = unsafe {
        bpf(bpf_cmd::BPF_PROG_ATTACH, |attributes| {
            let attach = &mut attributes.__bindgen_anon_5;
            attach.__bindgen_anon_1.target_fd = raw(cgroup);
            attach.attach_bpf_fd = new.as_raw_fd().cast_unsigned();
            attach.attach_type = bpf_attach_type::BPF_CGROUP_DEVICE as u32;
            attach.attach_flags = BPF_F_ALLOW_MULTI | BPF_F_REPLACE;
            attach.replace_bpf_fd = raw(old);
        })
    };
    attached.map(drop)
}
