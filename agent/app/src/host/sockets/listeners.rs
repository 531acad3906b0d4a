//! The socket files in the watched folders, and who listens on them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocguard_core::model::Time;

use super::handle::{FileId, Handle, bound_in_namespace_of, file_id};
use crate::host::{clock, mounts, processes};

pub const NRI_NAME: &str = "nri.sock";
/// `bind` makes the file before the socket has its name, and some programs then rename it into place.
const YOUNG: Duration = Duration::from_secs(1);
const MAX_FILES: usize = 1024;

pub struct SeenListener {
    pub handle: Handle,
    pub file: FileId,
    pub path: PathBuf,
    pub found_at: Time,
    pub is_reachable: bool,
}

#[derive(Default)]
pub struct Listeners {
    pub folders: BTreeMap<FileId, PathBuf>,
    /// The live listeners, by the inodes of their sockets.
    pub live: BTreeMap<u64, SeenListener>,
    /// Files without a listener, with their times of change. Such a file never gets one.
    pub dead: BTreeMap<(FileId, i64, i64), PathBuf>,
    /// The host's paths of NRI sockets that were found outside the folders.
    pub found_nri: BTreeSet<PathBuf>,
}

/// What an absolute path leads to for that process.
pub fn as_seen_by(pid: i32, path: &Path) -> Option<FileId> {
    Some(file_id(&mounts::open_in(&mounts::root_of(pid).ok()?, path).ok()?.metadata().ok()?))
}

impl Listeners {
    /// `binders` have lately bound a socket. All processes are searched if a file is still unexplained, or
    /// if it is to be `thorough`: only that finds a listener whose file went before it was known.
    pub fn refresh(&mut self, folders: &[PathBuf], binders: &[i32], thorough: bool) {
        let folders = folders
            .iter()
            .map(PathBuf::as_path)
            .chain(self.found_nri.iter().filter_map(|path| path.parent()));
        self.folders =
            folders.filter_map(|path| Some((file_id(&path.metadata().ok()?), path.to_owned()))).collect();
        self.live.retain(|_, known| known.handle.is_open());
        self.search(binders.iter().copied());

        let entries = self.folders.values().flat_map(fs::read_dir).flatten().flatten();
        let sockets =
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket())).take(MAX_FILES);
        let files: Vec<_> =
            sockets.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect();
        let stamp = |file: &fs::Metadata| (file_id(file), file.ctime(), file.ctime_nsec());
        let has_listener =
            |all: &Self, file: &fs::Metadata| all.live.values().any(|known| known.file == file_id(file));
        if thorough
            || files
                .iter()
                .any(|(_, file)| !has_listener(self, file) && !self.dead.contains_key(&stamp(file)))
        {
            let began = clock::worked();
            self.search(processes::all());
            tracing::debug!(
                "the scan of open descriptors for sockets took {} ns",
                clock::worked().saturating_sub(began).as_nanos()
            );
        }
        let now = clock::now();
        let dead = files.iter().filter(|(_, file)| !has_listener(self, file));
        self.dead = dead.map(|(path, file)| (stamp(file), path.clone())).collect();
        for known in self.live.values_mut() {
            // Not by the listing, which may be older than the listener.
            let leads_to_it =
                |path: &Path| path.symlink_metadata().is_ok_and(|file| file_id(&file) == known.file);
            let renamed = files.iter().find(|(_, file)| file_id(file) == known.file && file.nlink() == 1);
            if let Some((path, _)) = renamed.filter(|_| now < known.found_at + YOUNG) {
                known.path.clone_from(path);
            }
            known.is_reachable = leads_to_it(&known.path);
        }
    }

    fn search(&mut self, pids: impl Iterator<Item = i32>) {
        let mut namespaces = BTreeMap::new();
        for pid in pids {
            let Ok(namespace) = fs::read_link(format!("/proc/{pid}/ns/net")) else { continue };
            let bound = namespaces.entry(namespace).or_insert_with(|| bound_in_namespace_of(pid));
            if bound.is_empty() {
                continue;
            }
            for handle in Handle::all_of(pid).filter(|handle| bound.contains(&handle.inode)) {
                if !self.live.contains_key(&handle.inode)
                    && let Some(known) = self.place(handle)
                {
                    self.live.insert(handle.inode, known);
                }
            }
        }
    }

    /// `None` unless its file is, or was, in a watched folder.
    fn place(&mut self, handle: Handle) -> Option<SeenListener> {
        let (file, own_path) = handle.file()?;
        let (own_folder, name) = (own_path.parent()?, own_path.file_name()?);
        if name == NRI_NAME && own_path.metadata().is_ok_and(|here| file_id(&here) == file) {
            self.folders
                .entry(file_id(&own_folder.metadata().ok()?))
                .or_insert_with(|| own_folder.to_owned());
            self.found_nri.insert(own_path.clone());
        }
        let has_it =
            |folder: &&PathBuf| folder.join(name).symlink_metadata().is_ok_and(|here| file_id(&here) == file);
        let folder = self
            .folders
            .values()
            .find(has_it)
            .or_else(|| self.folders.get(&as_seen_by(handle.pid, own_folder)?))?;
        Some(SeenListener {
            handle,
            file,
            path: folder.join(name),
            found_at: clock::now(),
            is_reachable: true,
        })
    }
}
