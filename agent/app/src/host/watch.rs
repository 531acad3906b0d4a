//! Noticing changes to ledger files. Folders are watched, since a save replaces the file.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use nix::sys::stat::{SFlag, lstat};

use super::route::{Routes, Step};

/// As a file name, stands for the temporary files of saves. Only their deletion, a failed save, is a change.
pub const TEMPORARIES: &str = ".*";

/// A watched file as the kernel programs know it.
#[derive(Clone, Debug, PartialEq)]
pub struct WatchedFile {
    pub directory_inode: u64,
    pub name: OsString,
}

/// The ledger's files, and the way to them.
pub struct WatchedPaths {
    /// Each file, and each folder and link on the way.
    pub names: Vec<WatchedFile>,
    pub steps: Vec<Step>,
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

struct File {
    name: OsString,
    folder: Option<WatchDescriptor>,
    changes: Changes,
}

pub struct Watch {
    inotify: Inotify,
    files: BTreeMap<PathBuf, File>,
    steps: Vec<Step>,
    /// The watches on the folders and links among the steps.
    ways: Vec<WatchDescriptor>,
    changed: bool,
    stirred: bool,
}

const ENTRIES: AddWatchFlags =
    AddWatchFlags::IN_MOVE.union(AddWatchFlags::IN_CREATE).union(AddWatchFlags::IN_DELETE);
const ITSELF: AddWatchFlags = AddWatchFlags::IN_MOVE_SELF.union(AddWatchFlags::IN_DELETE_SELF);
/// A folder can be both on the way to one file and around another.
const AS_WELL: AddWatchFlags = AddWatchFlags::from_bits_retain(nix::libc::IN_MASK_ADD);

impl Watch {
    pub fn new() -> Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC);
        let inotify = inotify.context("cannot watch files; raise fs.inotify.max_user_instances")?;
        let (files, steps, ways) = Default::default();
        Ok(Self { inotify, files, steps, ways, changed: false, stirred: false })
    }

    /// Watches these files from now on, as far as their folders exist.
    pub fn follow(&mut self, paths: &[PathBuf]) {
        self.files.retain(|path, _| paths.contains(path));
        paths.iter().for_each(|path| self.follow_one(path, path));
    }

    fn follow_one(&mut self, path: &Path, target: &Path) {
        let events = ENTRIES | AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_CLOSE_WRITE | AS_WELL;
        let folder = target.parent().and_then(|folder| self.inotify.add_watch(folder, events).ok());
        let name = target.file_name().unwrap_or_default().to_owned();
        let known = self.files.remove(path);
        let mut changes = known.as_ref().map(|known| known.changes).unwrap_or_default();
        changes.unseen |=
            folder.is_none() || known.is_none_or(|known| known.folder != folder || known.name != name);
        self.files.insert(path.to_owned(), File { name, folder, changes });
    }

    /// Watches whatever these absolute paths lead to, and each folder and link on the way.
    pub fn follow_routes(&mut self, paths: &[PathBuf]) -> WatchedPaths {
        self.files.retain(|path, _| paths.contains(path));
        let mut routes = Routes::default();
        let targets: Vec<_> = paths.iter().map(|path| routes.follow(path)).collect();
        paths.iter().zip(&targets).for_each(|(path, target)| self.follow_one(path, target));
        let on_the_way: Vec<_> = routes.steps().map(|step| step.path.clone()).collect();
        let name = |path: &PathBuf| {
            let directory_inode = routes.visit(path.parent()?)?.inode();
            Some(WatchedFile { directory_inode, name: path.file_name()?.to_owned() })
        };
        let names = targets.iter().chain(&on_the_way).filter_map(name).collect();
        self.steps = routes.steps().cloned().collect();
        let watch_itself = |step: &Step| {
            // A link that is replaced only loses a name.
            let unlinked = (step.kind == SFlag::S_IFLNK).then_some(AddWatchFlags::IN_ATTRIB);
            let events = unlinked.or((step.kind == SFlag::S_IFDIR).then_some(ITSELF))?;
            self.inotify.add_watch(&step.path, events | ITSELF | AddWatchFlags::IN_DONT_FOLLOW | AS_WELL).ok()
        };
        self.ways = self.steps.iter().filter_map(watch_itself).collect();
        WatchedPaths { names, steps: self.steps.clone() }
    }

    /// Notices what inotify does not tell of, such as a mount.
    pub fn check_routes(&mut self) {
        let leads_elsewhere = |step: &Step| !lstat(&step.path).is_ok_and(|found| step.is(&found));
        self.changed |= self.steps.iter().filter(|step| step.holds_content).any(leads_elsewhere);
    }

    /// Whether a file has changed since [`Self::settle`].
    pub fn has_changed(&mut self) -> bool {
        while let Ok(events) = self.inotify.read_events() {
            for event in events {
                let is_rerouted = event.name.is_none() && self.ways.contains(&event.wd);
                let is_unseen = is_rerouted || event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW);
                for File { name: own, folder, changes } in self.files.values_mut() {
                    let name = event.name.as_deref().filter(|_| *folder == Some(event.wd));
                    let is_beside = name.is_some() && own == TEMPORARIES;
                    let is_abandoned = is_beside
                        && event.mask.contains(AddWatchFlags::IN_DELETE)
                        && name.is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
                    let is_hit = name == Some(own) || is_abandoned;
                    let is_save = event.mask.contains(AddWatchFlags::IN_MOVED_TO);
                    changes.saves += u64::from(is_hit && is_save);
                    changes.tampered |=
                        is_hit && !is_save && !event.mask.contains(AddWatchFlags::IN_CLOSE_WRITE);
                    changes.unseen |= is_unseen;
                    self.changed |= is_hit || is_unseen;
                    self.stirred |= is_beside && event.mask.intersects(ENTRIES);
                }
            }
        }
        self.changed
    }

    /// Whether any file has come or gone in a folder where saves are made, since this was last asked.
    pub fn take_stir(&mut self) -> bool {
        std::mem::take(&mut self.stirred)
    }

    /// What [`Self::has_changed`] last answered. The counts of [`Self::take_changes`] go up to that moment.
    pub fn was_changed(&self) -> bool {
        self.changed
    }

    /// Marks the moment before the files are read. Returns whether they had changed.
    pub fn settle(&mut self) -> bool {
        self.has_changed();
        std::mem::take(&mut self.changed)
    }

    pub fn take_changes(&mut self, path: &Path) -> Changes {
        self.files.get_mut(path).map(|file| std::mem::take(&mut file.changes)).unwrap_or_default()
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}
