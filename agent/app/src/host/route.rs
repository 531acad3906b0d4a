//! Each folder and link that a path leads through. A change of any of them can change what is read.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};

use nix::sys::stat::{FileStat, SFlag, lstat};
use nix::sys::statvfs::{FsFlags, statvfs};

const MAX_LINKS: usize = 40;

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// It has no link before its last part.
    pub path: PathBuf,
    /// The device and the inode.
    identity: (u64, u64),
    pub kind: SFlag,
    /// It is the file itself, or the folder in which a missing one would appear.
    pub holds_content: bool,
}

impl Step {
    fn at(path: PathBuf) -> Option<Self> {
        let found = lstat(&path).ok()?;
        let kind = SFlag::from_bits_truncate(found.st_mode) & SFlag::S_IFMT;
        Some(Self { path, identity: (found.st_dev, found.st_ino), kind, holds_content: false })
    }

    pub fn is(&self, found: &FileStat) -> bool {
        self.identity == (found.st_dev, found.st_ino)
    }

    /// Nothing can be saved there.
    pub fn is_a_read_only_folder(&self) -> bool {
        self.kind == SFlag::S_IFDIR
            && statvfs(&self.path).is_ok_and(|disk| disk.flags().contains(FsFlags::ST_RDONLY))
    }

    pub fn inode(&self) -> u64 {
        self.identity.1
    }
}

/// The steps of several paths, each of which is looked up once.
#[derive(Default)]
pub struct Routes(BTreeMap<PathBuf, Step>);

fn parts_backwards(path: &Path) -> impl Iterator<Item = OsString> {
    let named = path.components().filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    named.rev().map(|part| part.as_os_str().to_owned())
}

impl Routes {
    /// Follows an absolute path. Returns where it ends, or the first name on the way that is missing.
    pub fn follow(&mut self, path: &Path) -> PathBuf {
        let (mut here, mut left, mut links) = (PathBuf::from("/"), Vec::from_iter(parts_backwards(path)), 0);
        while let Some(part) = left.pop() {
            if part == ".." {
                here.pop();
                continue;
            }
            let next = here.join(part);
            let Some(kind) = self.visit(&next).map(|step| step.kind) else {
                self.visit(&here).into_iter().for_each(|folder| folder.holds_content = true);
                return next;
            };
            match (kind == SFlag::S_IFLNK && links < MAX_LINKS).then(|| fs::read_link(&next)) {
                Some(Ok(target)) => {
                    links += 1;
                    left.extend(parts_backwards(&target));
                    if target.is_absolute() {
                        here = "/".into();
                    }
                }
                _ => here = next,
            }
        }
        self.visit(&here).into_iter().for_each(|end| end.holds_content = true);
        here
    }

    pub fn visit(&mut self, path: &Path) -> Option<&mut Step> {
        if !self.0.contains_key(path) {
            self.0.insert(path.to_owned(), Step::at(path.to_owned())?);
        }
        self.0.get_mut(path)
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.0.values()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_steps_and_a_missing_file_is_awaited_in_its_folder() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("releases/1")).unwrap();
        fs::write(root.join("releases/1/ledger"), "").unwrap();
        symlink("releases/../releases/1", root.join("current")).unwrap();
        symlink("loop", root.join("loop")).unwrap();
        let steps = |name: &str| {
            let mut routes = Routes::default();
            routes.follow(&root.join(name));
            let inside = |step: &Step| {
                Some((step.path.strip_prefix(&root).ok()?.to_str()?.to_owned(), step.holds_content))
            };
            routes
                .steps()
                .filter_map(inside)
                .skip(1)
                .map(|(name, holds)| name + if holds { "!" } else { "" })
                .collect::<Vec<_>>()
        };
        assert_eq!(steps("current/ledger"), ["current", "releases", "releases/1", "releases/1/ledger!"]);
        assert_eq!(steps("current/other"), ["current", "releases", "releases/1!"]);
        assert_eq!(steps("loop"), ["loop!"]);
    }
}
