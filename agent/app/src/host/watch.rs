//! Noticing changes to ledger files. Folders are watched, since a save replaces the file.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

/// As a file name, stands for the temporary files of saves. Only their deletion, a failed save, is a change.
pub const TEMPORARIES: &str = ".*";

/// A watched file as the kernel programs know it.
#[derive(Clone, Debug, PartialEq)]
pub struct WatchedFile {
    pub directory_inode: u64,
    pub name: OsString,
    pub inode: Option<u64>,
}

/// A file whose writers are of interest. An empty name stands for all in the folder.
#[derive(Clone, Debug, PartialEq)]
pub struct WatchedName {
    pub folder: PathBuf,
    pub name: OsString,
}

/// What has happened to one file since that was last asked.
#[derive(Clone, Copy, Default)]
pub struct Changes {
    /// Times that it was replaced by a rename.
    pub saves: u64,
    /// It was modified in place, deleted or moved away.
    pub tampered: bool,
    /// There may have been changes that were not seen.
    pub unseen: bool,
}

pub struct Watch {
    inotify: Inotify,
    files: BTreeMap<PathBuf, (Option<WatchDescriptor>, Changes)>,
    changed: bool,
}

impl Watch {
    pub fn new() -> Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC);
        let inotify = inotify.context("cannot watch files; raise fs.inotify.max_user_instances")?;
        Ok(Self { inotify, files: BTreeMap::new(), changed: false })
    }

    /// Watches these files from now on, as far as their folders exist.
    pub fn follow(&mut self, paths: &[PathBuf]) -> Vec<WatchedFile> {
        let events = AddWatchFlags::IN_MOVE
            | AddWatchFlags::IN_MODIFY
            | AddWatchFlags::IN_CREATE
            | AddWatchFlags::IN_DELETE;
        self.files.retain(|path, _| paths.contains(path));
        let mut follow_one = |path: &PathBuf| {
            let (directory, name) = (path.parent()?, path.file_name()?);
            let descriptor = self.inotify.add_watch(directory, events).ok();
            let (known, changes) = self.files.entry(path.clone()).or_default();
            changes.unseen |= descriptor.is_none() || *known != descriptor;
            *known = descriptor;
            let inode = fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|metadata| metadata.ino());
            Some(WatchedFile {
                directory_inode: fs::metadata(directory).ok()?.ino(),
                name: name.to_owned(),
                inode,
            })
        };
        paths.iter().filter_map(&mut follow_one).collect()
    }

    /// Whether a file has changed since [`Self::settle`].
    pub fn has_changed(&mut self) -> bool {
        while let Ok(events) = self.inotify.read_events() {
            for event in events {
                let overflowed = event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW);
                for (path, (descriptor, changes)) in &mut self.files {
                    let name = event.name.as_deref().filter(|_| *descriptor == Some(event.wd));
                    let is_abandoned = event.mask.contains(AddWatchFlags::IN_DELETE)
                        && path.ends_with(TEMPORARIES)
                        && name.is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
                    let is_hit = name == path.file_name() || is_abandoned;
                    let is_save = event.mask.contains(AddWatchFlags::IN_MOVED_TO);
                    changes.saves += u64::from(is_hit && is_save);
                    changes.tampered |= is_hit && !is_save;
                    changes.unseen |= overflowed;
                    self.changed |= is_hit || overflowed;
                }
            }
        }
        self.changed
    }

    /// Marks the moment before the files are read.
    pub fn settle(&mut self) {
        self.has_changed();
        self.changed = false;
    }

    pub fn take_changes(&mut self, path: &Path) -> Changes {
        self.files.get_mut(path).map(|(_, changes)| std::mem::take(changes)).unwrap_or_default()
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}
