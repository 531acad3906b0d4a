//! Setting a cgroup's device filter, as a runtime or NVIDIA's hook does: behind systemd's back.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;

use aya_obj::generated::{BPF_F_ALLOW_MULTI, bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
use nix::libc;
use nix::sys::resource::{Resource, setrlimit};

use super::{Cgroup, is_v1};

/// # Safety
/// `fill` must store only pointers that stay valid, for the lengths stored with them, until this returns.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> i32 {
    // SAFETY: the union is plain integers and has the size given; the caller vouches for the pointers.
    let result = unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        fill(&mut attributes);
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size_of::<bpf_attr>())
    };
    assert!(result >= 0, "{command:?}: {}", std::io::Error::last_os_error());
    result as i32
}

/// Allows the memory devices such as `/dev/null`, and these terminals.
fn load(terminals: &[u32]) -> OwnedFd {
    let instruction = |code: u64, registers: u64, offset: u64, constant: u32| {
        code | registers << 8 | offset << 16 | u64::from(constant) << 32
    };
    let finish = |verdict| [instruction(0xb7, 0, 0, verdict), instruction(0x95, 0, 0, 0)];
    let unless = |register, constant, skip| instruction(0x55, register, skip, constant);
    let mut program = vec![instruction(0x61, 0x12, 4, 0), instruction(0x61, 0x13, 8, 0), unless(2, 1, 2)];
    program.extend(finish(1));
    for minor in terminals {
        program.extend([unless(2, 4, 3), unless(3, *minor, 2)].into_iter().chain(finish(1)));
    }
    program.extend(finish(0));
    // Before Linux 5.11, programs count as locked memory.
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, u64::MAX, u64::MAX);
    // SAFETY: the instructions and the licence outlive the call, which returns a descriptor that nobody owns.
    unsafe {
        OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_PROG_LOAD, |attributes| {
            let load = &mut attributes.__bindgen_anon_3;
            load.prog_type = bpf_prog_type::BPF_PROG_TYPE_CGROUP_DEVICE as u32;
            (load.insns, load.insn_cnt) = (program.as_ptr() as u64, program.len() as u32);
            load.license = c"MIT".as_ptr() as u64;
        }))
    }
}

impl Cgroup {
    /// Its twin under cgroup v1's devices controller.
    pub(super) fn devices_directory(&self) -> PathBuf {
        format!("/sys/fs/cgroup/devices{}", self.path).into()
    }

    /// Replaces whatever filters it has by one that allows the terminals with these minors.
    pub fn allow_only_terminals(&self, minors: &[u32]) {
        if is_v1() {
            let write = |name, rule: &str| fs::write(self.devices_directory().join(name), rule).unwrap();
            fs::create_dir_all(self.devices_directory()).unwrap();
            write("devices.deny", "a");
            write("devices.allow", "c 1:* rwm");
            return minors.iter().for_each(|minor| write("devices.allow", &format!("c 4:{minor} rwm")));
        }
        let (cgroup, program, mut ids) = (File::open(self.directory()).unwrap(), load(minors), [0_u32; 16]);
        let (target, kind) = (cgroup.as_raw_fd() as u32, bpf_attach_type::BPF_CGROUP_DEVICE as u32);
        let change = |command, program: &OwnedFd, flags| {
            // SAFETY: no pointer is stored.
            unsafe {
                bpf(command, |attributes| {
                    let attach = &mut attributes.__bindgen_anon_5;
                    (attach.__bindgen_anon_1.target_fd, attach.attach_type) = (target, kind);
                    (attach.attach_bpf_fd, attach.attach_flags) = (program.as_raw_fd() as u32, flags);
                })
            }
        };
        // SAFETY: `ids` outlives the call, and its length is stored with it.
        unsafe {
            bpf(bpf_cmd::BPF_PROG_QUERY, |attributes| {
                let query = &mut attributes.query;
                (query.__bindgen_anon_1.target_fd, query.attach_type) = (target, kind);
                (query.prog_ids, query.__bindgen_anon_2.prog_cnt) =
                    (ids.as_mut_ptr() as u64, ids.len() as u32);
            })
        };
        change(bpf_cmd::BPF_PROG_ATTACH, &program, BPF_F_ALLOW_MULTI);
        for id in ids.into_iter().filter(|id| *id != 0) {
            let by_id = |attributes: &mut bpf_attr| attributes.__bindgen_anon_6.__bindgen_anon_1.prog_id = id;
            // SAFETY: no pointer is stored, and the call returns a descriptor that nobody owns.
            change(
                bpf_cmd::BPF_PROG_DETACH,
                &unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_PROG_GET_FD_BY_ID, by_id)) },
                0,
            );
        }
    }
}
