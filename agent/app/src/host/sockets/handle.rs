//! Another process's Unix socket.
//!
//! Sockets are reached through their holders' descriptors. The kernel's own lists are per network namespace,
//! and put an accepted socket in the namespace of whoever connected. Nothing here ever connects to one.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, readlinkat};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};

use crate::host::processes;

/// The device and inode numbers of a file.
pub type FileId = (u64, u64);

/// Opens the file that a Unix socket is bound to, even after it was unlinked.
const SIOCUNIXFILE: libc::Ioctl = 0x89e0;

pub fn file_id(metadata: &fs::Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Handle {
    pub pid: i32,
    descriptor: i32,
    pub inode: u64,
}

fn socket_behind(folder: impl AsFd, link: &OsStr) -> Option<u64> {
    readlinkat(folder, link).ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

fn owned(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: each caller passes what a call that makes a new descriptor has returned.
    Errno::result(result).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

fn copy_descriptor(pid: i32, descriptor: i32) -> nix::Result<OwnedFd> {
    // SAFETY: both calls take only integers.
    unsafe {
        let process = owned(libc::syscall(libc::SYS_pidfd_open, pid, 0))?;
        owned(libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), descriptor, 0))
    }
}

/// Whether this process may look at the sockets of others. That the first process has no such descriptor
/// is found out only after the permission.
pub fn can_look() -> bool {
    const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;
    let is_on_host = fs::metadata("/proc/self/ns/pid").is_ok_and(|own| own.ino() == HOST_PID_NAMESPACE);
    is_on_host && nix::unistd::geteuid().is_root() && copy_descriptor(1, i32::MAX).err() == Some(Errno::EBADF)
}

/// The sockets in this process's network namespace that have a path and no peer.
pub fn bound_in_namespace_of(pid: i32) -> BTreeSet<u64> {
    let table = fs::read(format!("/proc/{pid}/net/unix")).unwrap_or_default();
    let bound = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, _, "0001" | "0005", "01", inode, path, ..] if !path.starts_with('@') => inode.parse().ok(),
        _ => None,
    };
    String::from_utf8_lossy(&table).lines().filter_map(bound).collect()
}

impl Handle {
    /// Its sockets, of any family.
    pub fn all_of(pid: i32) -> impl Iterator<Item = Self> {
        processes::descriptors(pid, move |folder, name| {
            Some(Self { pid, inode: socket_behind(folder, name)?, descriptor: name.to_str()?.parse().ok()? })
        })
    }

    fn link(&self) -> String {
        format!("/proc/{}/fd/{}", self.pid, self.descriptor)
    }

    pub fn is_open(&self) -> bool {
        socket_behind(AT_FDCWD, self.link().as_ref()) == Some(self.inode)
    }

    fn is_unix(&self) -> bool {
        let (Ok(link), mut name) = (std::ffi::CString::new(self.link()), [0_u8; 32]) else { return false };
        // SAFETY: both strings are terminated, and the call writes no more than the length given.
        unsafe {
            libc::getxattr(
                link.as_ptr(),
                c"system.sockprotoname".as_ptr(),
                name.as_mut_ptr().cast(),
                name.len(),
            )
        };
        name.starts_with(b"UNIX")
    }

    /// A copy of the descriptor. No other family's is taken: that would move it to this process's traffic class.
    fn borrow(&self) -> Option<UnixStream> {
        let copy = copy_descriptor(self.pid, self.is_unix().then_some(self.descriptor)?).ok()?;
        (nix::sys::stat::fstat(&copy).ok()?.st_ino == self.inode).then(|| copy.into())
    }

    /// The file that it is bound to, or its listener is, and that file's path as its binder sees it now.
    pub fn file(&self) -> Option<(FileId, PathBuf)> {
        let socket = self.borrow()?;
        // SAFETY: the request takes no argument.
        let file = File::from(owned(unsafe { libc::ioctl(socket.as_raw_fd(), SIOCUNIXFILE) }.into()).ok()?);
        let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
        let path = path
            .to_str()
            .and_then(|path| path.strip_suffix(" (deleted)"))
            .map_or(path.clone(), PathBuf::from);
        Some((file_id(&file.metadata().ok()?), path))
    }

    /// The path that was given to `bind`. An accepted socket has its listener's.
    pub fn name(&self) -> Option<PathBuf> {
        Some(self.borrow()?.local_addr().ok()?.as_pathname()?.to_owned())
    }

    pub fn peer_name(&self) -> Option<PathBuf> {
        Some(self.borrow()?.peer_addr().ok()?.as_pathname()?.to_owned())
    }

    /// The process that connected to it, or that listened for it. For a listener, the one that listened.
    pub fn peer_pid(&self) -> Option<i32> {
        Some(getsockopt(&self.borrow()?, sockopt::PeerCredentials).ok()?.pid())
    }

    /// Whether both of its ends are open.
    pub fn is_connected(&self) -> bool {
        self.borrow().is_some_and(|socket| {
            let mut asked = [PollFd::new(socket.as_fd(), PollFlags::from_bits_retain(libc::POLLRDHUP))];
            poll(&mut asked, PollTimeout::ZERO) == Ok(0)
        })
    }

    /// Both ends then read the end of the stream, as if the other had closed it.
    pub fn shut_down(&self) -> bool {
        self.borrow().is_some_and(|socket| socket.shutdown(std::net::Shutdown::Both).is_ok())
    }
}
