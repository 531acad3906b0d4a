//! Ordinary files and folders.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};

/// Differs for each version of a file: its inode, its length and the time of its last change.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp(u64, u64, i64, i64);

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self(file.ino(), file.len(), file.ctime(), file.ctime_nsec())
    }
}

pub fn names_in(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

pub fn make_folder(folder: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .with_context(|| format!("cannot create {}", folder.display()))
}

/// Whoever reads it finds the old content or the new, also after a power cut.
pub fn replace_file(path: &Path, content: &[u8]) -> Result<()> {
    let temporary = path.with_added_extension("new");
    let replace = || {
        let mut file = File::create(&temporary)?;
        file.write_all(content).and_then(|()| file.sync_data()).and_then(|()| fs::rename(&temporary, path))
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}
