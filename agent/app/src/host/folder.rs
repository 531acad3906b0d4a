//! Reading several of the kernel's files in one folder. Walking a cgroup's path costs more than the read.

use std::cell::RefCell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::NixPath;
use nix::fcntl::{AT_FDCWD, OFlag, open, openat};
use nix::sys::stat::{Mode, fstat};
use nix::sys::uio::pread;

use crate::text;

/// The link count shows that a cgroup has no folders, without listing some fifty files.
pub fn is_leaf(links: impl Into<u64>) -> bool {
    links.into() == 2
}

pub struct Folder {
    descriptor: OwnedFd,
    /// The files that [`Self::read_often`] has opened.
    files: RefCell<Vec<(String, OwnedFd)>>,
}

impl AsFd for Folder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Folder {
    pub fn open(path: &Path) -> Option<Self> {
        let descriptor =
            open(path, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
        Some(Self { descriptor, files: RefCell::default() })
    }

    pub fn is_leaf(&self) -> bool {
        fstat(&self.descriptor).is_ok_and(|status| is_leaf(status.st_nlink))
    }

    pub fn read(&self, name: &str) -> Option<String> {
        read_whole(open_at(self, name)?)
    }

    /// Opening and closing a file is most of a read, so this one stays open for as long as the folder does.
    pub fn read_often(&self, name: &str) -> Option<String> {
        let mut files = self.files.try_borrow_mut().ok()?;
        let text = files.iter().find(|(own, _)| own == name).and_then(|(_, file)| read_whole(file));
        text.or_else(|| {
            // A controller that was switched off and on again has new files.
            files.retain(|(own, _)| own != name);
            files.push((name.to_owned(), open_at(self, name)?));
            read_whole(&files.last()?.1)
        })
    }
}

/// One of the kernel's files, in three system calls.
pub fn read(path: &(impl NixPath + ?Sized)) -> Option<String> {
    read_whole(open_at(AT_FDCWD, path)?)
}

fn open_at(folder: impl AsFd, name: &(impl NixPath + ?Sized)) -> Option<OwnedFd> {
    openat(folder, name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()).ok()
}

/// The kernel makes the content anew for each read from the start.
fn read_whole(file: impl AsFd) -> Option<String> {
    let (mut content, mut buffer) = (Vec::new(), [0; 512]);
    loop {
        let length = pread(&file, &mut buffer, content.len().try_into().ok()?).ok()?;
        content.extend_from_slice(buffer.get(..length)?);
        // The kernel fills the buffer for as long as it has more.
        if length < buffer.len() {
            return Some(text::lossy(content));
        }
    }
}
