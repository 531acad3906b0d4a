//! Reading files as the kubelet sees them, and keeping a trail of all whose change would change the result.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use allocguard_core::model::Time;

use crate::host::clock;
use crate::host::processes::namespace;
use crate::host::watch::WatchedName;
use crate::text;

const MAX_LINKS: usize = 40;
const MAX_DEPTH: usize = 8;

/// The inode, and when it last changed. Unlike the date of modification, that cannot be set.
type Stamp = Option<(u64, SystemTime)>;

fn stamp(path: &Path) -> Stamp {
    let found = fs::symlink_metadata(path).ok()?;
    let since = Duration::new(found.ctime().try_into().ok()?, found.ctime_nsec().try_into().ok()?);
    Some((found.ino(), UNIX_EPOCH.checked_add(since)?))
}

#[derive(Default)]
pub struct Files {
    /// What stands for the kubelet's `/`.
    root: PathBuf,
    trail: BTreeMap<PathBuf, Stamp>,
    listed: Vec<PathBuf>,
    /// A folder that the kubelet's own process fills after it has started, and then reads.
    filled_late: Option<PathBuf>,
}

impl Files {
    /// Reads files through the mounts of this process, which may be in a container.
    pub fn as_seen_by(pid: i32) -> Self {
        let is_apart = namespace(pid, "mnt").is_some_and(|theirs| Some(theirs) != namespace("self", "mnt"));
        Self::below(if is_apart { format!("/proc/{pid}/root").into() } else { "/".into() })
    }

    pub fn below(root: PathBuf) -> Self {
        Self { root, ..Self::default() }
    }

    fn note(&mut self, path: PathBuf) -> PathBuf {
        self.trail.entry(path.clone()).or_insert_with(|| stamp(&path));
        path
    }

    /// Follows links by hand: each can be swapped, and an absolute one must stay inside the root.
    fn resolve(&mut self, path: &Path) -> PathBuf {
        let parts = |path: &Path| -> Vec<OsString> {
            let named =
                path.components().filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
            named.rev().map(|part| part.as_os_str().to_owned()).collect()
        };
        let (mut inside, mut left, mut links) = (PathBuf::new(), parts(path), 0);
        while let Some(part) = left.pop() {
            let here = self.root.join(&inside).join(&part);
            match fs::read_link(&here) {
                _ if part == ".." => drop(inside.pop()),
                Ok(target) if links < MAX_LINKS => {
                    self.note(here);
                    links += 1;
                    left.extend(parts(&target));
                    if target.is_absolute() {
                        inside.clear();
                    }
                }
                _ => inside.push(part),
            }
        }
        self.note(self.root.join(inside))
    }

    pub fn read(&mut self, path: &Path) -> io::Result<String> {
        Ok(text::read(&self.resolve(path))?.0)
    }

    pub fn read_yaml(&mut self, path: &Path) -> io::Result<String> {
        text::read_yaml(&self.resolve(path))
    }

    /// The `*.conf` files in a folder, in lexical order.
    pub fn drop_ins(&mut self, folder: &Path, with_subfolders: bool) -> Vec<PathBuf> {
        let mut found = Vec::new();
        self.walk(folder, if with_subfolders { MAX_DEPTH } else { 0 }, &mut found);
        found.retain(|path| path.as_os_str().as_encoded_bytes().ends_with(b".conf"));
        found
    }

    /// All files directly in a folder, in lexical order.
    pub fn list(&mut self, folder: &Path) -> Vec<PathBuf> {
        let mut found = Vec::new();
        self.walk(folder, 0, &mut found);
        found
    }

    fn walk(&mut self, folder: &Path, depth: usize, found: &mut Vec<PathBuf>) {
        let real = self.resolve(folder);
        let mut entries: Vec<_> = fs::read_dir(&real).into_iter().flatten().flatten().collect();
        entries.sort_by_key(fs::DirEntry::file_name);
        self.listed.push(real);
        for entry in entries {
            let path = folder.join(entry.file_name());
            match (entry.file_type().is_ok_and(|kind| kind.is_dir()), depth) {
                (true, 0) => {}
                (true, _) => self.walk(&path, depth - 1, found),
                _ => found.push(path),
            }
        }
    }

    pub fn have_changed(&self) -> bool {
        self.trail.iter().any(|(path, known)| stamp(path) != *known)
    }

    pub fn changed_at(&self) -> Time {
        self.trail.values().flatten().map(|(_, date)| *date).max().map(clock::from_date).unwrap_or_default()
    }

    pub fn note_filled_late(&mut self, folder: &Path) {
        self.filled_late = Some(self.resolve(folder));
    }

    /// Whether they are as a process has read them that `started` then, and whose kubelet was up at `up_at`.
    pub fn were_read(&self, started: Time, up_at: Time) -> bool {
        let is_late = |path: &Path| self.filled_late.as_ref().is_some_and(|folder| path.starts_with(folder));
        self.trail.iter().all(|(path, stamp)| {
            stamp.is_none_or(|(_, date)| clock::from_date(date) < if is_late(path) { up_at } else { started })
        })
    }

    pub fn watched(&self) -> Vec<WatchedName> {
        let entry = |path: &PathBuf| {
            Some(WatchedName { folder: path.parent()?.to_owned(), name: path.file_name()?.to_owned() })
        };
        let whole = |folder: &PathBuf| WatchedName { folder: folder.clone(), name: OsString::new() };
        self.trail.keys().filter_map(entry).chain(self.listed.iter().map(whole)).collect()
    }
}
