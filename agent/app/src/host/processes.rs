//! What processes are, hold and may run on. Any of them may exit in the middle of a look.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt::Display;
use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use allocguard_abi::event::{ANCESTORS, NO_LOGIN};
use allocguard_core::model::{Actor, Ancestor, CpuSet, DeviceKind, DeviceNumber, Identity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use procfs::process::{Process, Stat};

use super::folder::{self, Folder};

/// The first of the eight major numbers of pseudo-terminals, which have no entry in sysfs.
const PSEUDO_TERMINALS: i32 = 136;

pub fn all() -> impl Iterator<Item = i32> {
    numbers_in("/proc")
}

/// Reading only the name is cheaper than reading `stat`.
pub fn named(is_wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Process> {
    let table = Folder::open(Path::new("/proc"));
    let name = move |pid: &i32| table.as_ref()?.read(&format!("{pid}/comm"));
    all().filter(move |pid| name(pid).is_some_and(|name| is_wanted(name.trim_end()))).flat_map(Process::new)
}

/// Those that root runs outside any container. A process's name alone is anybody's to choose.
pub fn of_the_hosts_root(is_wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Process> {
    let is_roots =
        |process: &Process| process.status().is_ok_and(|status| status.ruid == 0 && status.euid == 0);
    let root_of = |process: &dyn Display| {
        fs::metadata(format!("/proc/{process}/root")).map(|folder| (folder.dev(), folder.ino())).ok()
    };
    named(is_wanted).filter(is_roots).filter(move |process| root_of(&process.pid) == root_of(&"thread-self"))
}

fn numbers_in(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Whether this is a container's own process, as opposed to the runtime that is still building it.
pub fn is_workload(pid: i32) -> bool {
    // A process outside this PID namespace is listed as 0.
    if pid == 0 {
        return true;
    }

    let line = folder::read(&*format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let mut arguments = line.split('\0').filter(|word| !word.is_empty());
    arguments.next().is_some_and(|program| {
        let name = program.rsplit('/').next().unwrap_or(program);
        // Nomad's exec driver has runc's library built in.
        let is_runc =
            (name.contains("runc") || name.starts_with("nomad") || program.starts_with("/proc/self/"))
                && arguments.any(|word| word == "init" || word == "libcontainer-shim");
        !is_runc && name != "crun"
    })
}

/// By the names that it has in the usual images. Most are a single thread, which needs no name.
pub fn is_pause(thread: i32) -> bool {
    folder::read(&*format!("/proc/{thread}/comm"))
        .is_none_or(|name| ["pause", "pod"].contains(&name.trim_end()))
}

/// Its path in the unified hierarchy, or else in the first one.
pub fn cgroup_of(pid: i32) -> Option<String> {
    let memberships = Process::new(pid).ok()?.cgroups().ok()?;
    memberships.into_iter().min_by_key(|one| one.hierarchy).map(|one| one.pathname)
}

pub fn executable(pid: i32) -> Option<PathBuf> {
    Some(Process::new(pid).ok()?.exe().unwrap_or_default())
}

pub fn describe(pid: i32, cgroup: &str) -> Option<Actor> {
    describe_again(pid, cgroup, None)
}

/// Its identity is costly to read, so that is taken from the `earlier` description of the same process.
pub fn describe_again(pid: i32, cgroup: &str, earlier: Option<&Actor>) -> Option<Actor> {
    let process = Process::new(pid).ok()?;
    let stat = process.stat().ok()?;
    let identity =
        earlier.and_then(|own| own.identity.clone()).or_else(|| identity(&process, &stat).map(Into::into));
    Some(Actor {
        pid: pid.try_into().ok()?,
        name: stat.comm.into(),
        executable: process.exe().unwrap_or_default().to_string_lossy().into(),
        parent: Process::new(stat.ppid)
            .and_then(|parent| parent.stat())
            .map(|stat| stat.comm.into())
            .unwrap_or_default(),
        parent_pid: stat.ppid.try_into().ok()?,
        cgroup: cgroup.into(),
        identity,
        ..Actor::default()
    })
}

fn identity(process: &Process, stat: &Stat) -> Option<Identity> {
    let parent = |stat: &Stat| Process::new(stat.ppid).and_then(|parent| parent.stat()).ok();
    let above = std::iter::successors(parent(stat), parent).skip(1).take(ANCESTORS);
    let terminal = match stat.tty_nr() {
        (0, _) => None,
        (major @ PSEUDO_TERMINALS..=143, minor) => {
            Some(format!("pts{}", (major - PSEUDO_TERMINALS) * 256 + minor))
        }
        (major, minor) => fs::read_link(format!("/sys/dev/char/{major}:{minor}"))
            .ok()
            .and_then(|device| Some(device.file_name()?.to_string_lossy().into_owned())),
    };
    // The whole of this file is not always UTF-8, since it has the process's name.
    let status = folder::read(&*format!("/proc/{}/status", stat.pid))?;
    Some(Identity {
        uid: status
            .lines()
            .find_map(|line| line.strip_prefix("Uid:"))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()?,
        login_uid: process.loginuid().ok().filter(|uid| *uid != NO_LOGIN),
        terminal,
        ancestors: above.map(|one| Ancestor { pid: one.pid.cast_unsigned(), name: one.comm }).collect(),
    })
}

/// `process` is a number or `self`, and `kind` such as `mnt`.
pub fn namespace(process: impl Display, kind: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{process}/ns/{kind}")).ok()
}

pub fn command_hash(pid: i32) -> u32 {
    crc32fast::hash(&std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default())
}

/// What `look` finds behind each of a process's descriptors, which it is given by their folder and name.
pub fn descriptors<T, F>(pid: i32, look: F) -> impl Iterator<Item = T> + use<T, F>
where
    F: Fn(&Folder, &OsStr) -> Option<T>,
{
    let path = format!("/proc/{pid}/fd");
    let (folder, entries) = (Folder::open(path.as_ref()), fs::read_dir(path).into_iter().flatten().flatten());
    entries.filter_map(move |entry| look(folder.as_ref()?, &entry.file_name()))
}

/// The `wanted` devices that these processes have open, each with one of its holders.
pub fn open_devices(pids: &[i32], wanted: impl Fn(DeviceNumber) -> bool) -> BTreeMap<DeviceNumber, i32> {
    let mut found = BTreeMap::new();
    for pid in pids {
        for number in descriptors(*pid, device_behind).filter(|number| wanted(*number)) {
            found.entry(number).or_insert(*pid);
        }
    }
    found
}

/// Asks only for what is cached: a full `stat` would hang on a file of a dead network mount.
fn device_behind(folder: &Folder, name: &OsStr) -> Option<DeviceNumber> {
    use std::os::unix::ffi::OsStrExt;

    use nix::libc;
    let path = std::ffi::CString::new(name.as_bytes()).ok()?;
    // SAFETY: `statx` is plain integers, the path is terminated, and the call writes only to `status`.
    let (result, status) = unsafe {
        let mut status: libc::statx = std::mem::zeroed();
        (
            libc::statx(
                folder.as_fd().as_raw_fd(),
                path.as_ptr(),
                libc::AT_STATX_DONT_SYNC,
                libc::STATX_TYPE,
                &mut status,
            ),
            status,
        )
    };
    let kind = match (result, u32::from(status.stx_mode) & libc::S_IFMT) {
        (0, libc::S_IFCHR) => DeviceKind::Char,
        (0, libc::S_IFBLK) => DeviceKind::Block,
        _ => return None,
    };
    Some(DeviceNumber { kind, major: status.stx_rdev_major, minor: status.stx_rdev_minor })
}

/// The CPUs that one thread may run on.
pub fn affinity(thread: i32) -> Option<CpuSet> {
    // A thread outside this PID namespace is listed as 0, which the call would take for the caller.
    if thread <= 0 {
        return None;
    }
    // nix's own mask type ends at 1,024 CPUs.
    let mut words = [0u64; CpuSet::LIMIT as usize / 64];
    // SAFETY: the pointer and the length describe one live array, in which any bits are valid.
    let length = unsafe {
        nix::libc::syscall(nix::libc::SYS_sched_getaffinity, thread, size_of_val(&words), words.as_mut_ptr())
    };
    Some(CpuSet::from_words(words.get(..usize::try_from(length).ok()? / 8)?.iter().copied()))
}

pub fn threads(pid: i32) -> impl Iterator<Item = i32> {
    numbers_in(&format!("/proc/{pid}/task"))
}

/// What a whole workload runs on, if that is less than its `cpuset` because of a mask from outside:
/// the one that it `arrived_with`, or its parent's. A workload that pins itself is left alone.
pub fn inherited_affinity(pids: &[i32], cpuset: &CpuSet, arrived_with: Option<&CpuSet>) -> Option<CpuSet> {
    // The usual case takes one call to rule out.
    if pids.first().and_then(|pid| affinity(*pid)).is_some_and(|mask| cpuset.is_subset(&mask)) {
        return None;
    }
    let from_parent = || {
        affinity(
            Process::new(*pids.iter().min()?)
                .ok()?
                .stat()
                .ok()
                .filter(|stat| !pids.contains(&stat.ppid))?
                .ppid,
        )
    };
    let inherited = &arrived_with.cloned().or_else(from_parent)? & cpuset;
    if inherited.is_empty() || inherited == *cpuset {
        return None;
    }
    let masks: Vec<CpuSet> = pids.iter().flat_map(|pid| threads(*pid)).filter_map(affinity).collect();
    (CpuSet::union_of(&masks) == inherited).then_some(inherited)
}

/// How many files this process may have open.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft)
}

/// Service managers set a low limit for programs that use `select`, and leave it to the others to raise it.
pub fn raise_descriptor_limit() -> nix::Result<()> {
    getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))
}

/// Keeps this process's threads, and so its children, on `cpus`.
pub fn confine_self(cpus: &CpuSet) -> nix::Result<()> {
    threads(std::process::id().cast_signed()).try_for_each(|thread| set_affinity(thread, cpus))
}

pub fn set_affinity(thread: i32, cpus: &CpuSet) -> nix::Result<()> {
    // SAFETY: the pointer and the length describe one live slice, which the kernel only reads.
    let result = unsafe {
        nix::libc::sched_setaffinity(thread, size_of_val(cpus.words()), cpus.words().as_ptr().cast())
    };
    nix::errno::Errno::result(result).map(drop)
}
