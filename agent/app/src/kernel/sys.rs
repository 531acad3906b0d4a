//! The few `bpf` commands that aya does not offer in the form needed here.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya_obj::Function;
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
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
