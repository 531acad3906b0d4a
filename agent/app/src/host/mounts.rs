//! What a path leads to for some process, and so which of the host's folders that process has mounted.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;

use allocguard_abi::mounts::fingerprint;
use allocguard_abi::policy::device_number;
use allocguard_core::model::Mount;
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use procfs::process::MountInfo;

use super::sockets::file_id;
use crate::host::processes::namespace;
use crate::text;

/// The first process has the host's view, also when the agent runs in a container.
const HOST: i32 = 1;

/// The lines of a thread's mount table that are wanted. Its paths may hold any bytes, and a node has thousands.
pub fn table(thread: i32, is_wanted: impl Fn(&str) -> bool) -> std::io::Result<Vec<MountInfo>> {
    let all = text::lossy(fs::read(format!("/proc/{thread}/mountinfo"))?);
    Ok(all.lines().filter(|line| is_wanted(line)).flat_map(MountInfo::from_line).collect())
}

pub fn root_of(pid: i32) -> std::io::Result<File> {
    File::open(format!("/proc/{pid}/root"))
}

/// `O_PATH` reaches no driver. Links are resolved inside the root, so a workload cannot point them at the host.
pub fn open_in(root: &File, path: &Path) -> nix::Result<File> {
    let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
    openat2(root, path, OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(resolve))
        .map(File::from)
}

pub struct SeenFolder {
    viewer: i32,
    file: File,
    id: (u64, u64),
}

impl SeenFolder {
    pub fn of(viewer: i32, path: &Path) -> Option<Self> {
        let file = open_in(&root_of(viewer).ok()?, path).ok()?;
        Some(Self { viewer, id: file_id(&file.metadata().ok().filter(fs::Metadata::is_dir)?), file })
    }

    pub fn on_host(path: &Path) -> Option<Self> {
        Self::of(HOST, path)
    }

    /// As the kernel programs give it. On btrfs only the mount table has the device number that they see.
    pub fn fingerprint(&self) -> Option<u32> {
        let details = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.file.as_raw_fd())).ok()?;
        let prefix = format!("{} ", details.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim());
        let table = table(self.viewer, |line| line.starts_with(&prefix)).ok()?;
        let (major, minor) = table.first()?.majmin.split_once(':')?;
        Some(fingerprint(device_number(major.parse().ok()?, minor.parse().ok()?), self.id.1))
    }
}

pub fn shares_hosts_mounts(pid: i32) -> bool {
    namespace(pid, "mnt") == namespace(HOST, "mnt")
}

/// One process's file system.
pub struct View(File);

impl View {
    /// `None` if it has ended, or has shut itself into a folder, which says nothing about its container.
    pub fn of(pid: i32) -> Option<Self> {
        fs::read_link(format!("/proc/{pid}/root")).ok().filter(|root| root == Path::new("/"))?;
        root_of(pid).ok().map(Self)
    }

    pub fn has(&self, mount: &Mount) -> bool {
        let id = |root: &File, path| Some(file_id(&open_in(root, path).ok()?.metadata().ok()?));
        let source = root_of(HOST).ok().and_then(|host| id(&host, &mount.source));
        source.is_some() && source == id(&self.0, &mount.destination)
    }

    /// Never true of a folder that the host does not have either.
    pub fn lacks(&self, mount: &Mount) -> bool {
        SeenFolder::on_host(&mount.source).is_some_and(|source| match open_in(&self.0, &mount.destination) {
            Ok(found) => found.metadata().is_ok_and(|found| file_id(&found) != source.id),
            Err(error) => matches!(error, Errno::ENOENT | Errno::ENOTDIR),
        })
    }
}
