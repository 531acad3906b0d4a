//! Reading several of the kernel's files in one folder. Walking a cgroup's path costs more than the read.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::NixPath;
use nix::fcntl::{AT_FDCWD, OFlag, open, openat};
use nix::sys::stat::{Mode, fstat};

use crate::text;

/// The link count shows that a cgroup has no folders, without listing some fifty files.
pub fn is_leaf(links: impl Into<u64>) -> bool {
    links.into() == 2
}

pub struct Folder(OwnedFd);

impl AsFd for Folder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Folder {
    pub fn open(path: &Path) -> Option<Self> {
        open(path, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()).ok().map(Self)
    }

    pub fn is_leaf(&self) -> bool {
        fstat(&self.0).is_ok_and(|status| is_leaf(status.st_nlink))
    }

    pub fn read(&self, name: &str) -> Option<String> {
        read_at(self, name)
    }
}

/// One of the kernel's files, in three system calls.
pub fn read(path: &(impl NixPath + ?Sized)) -> Option<String> {
    read_at(AT_FDCWD, path)
}

fn read_at(folder: impl AsFd, name: &(impl NixPath + ?Sized)) -> Option<String> {
    let file = openat(folder, name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
    let (mut content, mut buffer) = (Vec::new(), [0; 512]);
    loop {
        let length = nix::unistd::read(&file, &mut buffer).ok()?;
        content.extend_from_slice(buffer.get(..length)?);
        // The kernel fills the buffer for as long as it has more.
        if length < buffer.len() {
            return Some(text::lossy(content));
        }
    }
}
