//! Telling the kernel which files' writers to report.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use allocguard_abi::policy::FileKey;
use anyhow::Result;
use aya::Ebpf;
use nix::errno::Errno;
use nix::libc;

use super::mirrored::Mirrored;
use super::trial::{SCRATCH, on_scratch, seen};
use super::{Capability, Happening, Kernel};
use crate::host::watch::WatchedName;

/// From `linux/fcntl.h`: `F_SETSIG`, and `DN_MODIFY | DN_CREATE | DN_DELETE | DN_MULTISHOT`.
const SET_SIGNAL: i32 = 10;
const EVERY_CHANGE: u32 = 0x8000_000e;

pub struct ConfigWatch {
    names: Mirrored<FileKey, u32>,
    /// The watched folders, by device and inode. A mark lasts for as long as its folder is open.
    marks: BTreeMap<(u64, u64), File>,
}

fn mark(folder: &Path) -> Result<File> {
    let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(folder)?;
    // Only the hook is of use, so the mark's own signal is one that processes ignore.
    for (command, value) in [(SET_SIGNAL, libc::SIGURG), (libc::F_NOTIFY, EVERY_CHANGE.cast_signed())] {
        // SAFETY: the descriptor is open, and both commands take an integer.
        Errno::result(unsafe { libc::fcntl(folder.as_raw_fd(), command, value) })?;
    }
    Ok(folder)
}

impl ConfigWatch {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self { names: Mirrored::new(ebpf, "CONFIG_FILES")?, marks: BTreeMap::new() })
    }

    pub fn follow(&mut self, watched: &[WatchedName]) {
        let (mut before, mut names) = (std::mem::take(&mut self.marks), BTreeMap::new());
        for WatchedName { folder, name } in watched {
            let Ok(id) = fs::metadata(folder).map(|found| (found.dev(), found.ino())) else { continue };
            names.insert(FileKey::new(id.1, name.as_bytes()), 0);
            if !self.marks.contains_key(&id) {
                self.marks.extend(before.remove(&id).or_else(|| mark(folder).ok()).map(|mark| (id, mark)));
            }
        }
        self.names.set(names, false);
    }
}

impl Kernel {
    pub(super) fn prove_config_writes(&mut self) {
        let (watch, own) = (&mut self.config, self.events.own_pid);
        let written = on_scratch(|| {
            watch.follow(&[WatchedName { folder: SCRATCH.into(), name: "config".into() }]);
            Ok(fs::write(Path::new(SCRATCH).join("config"), "trial")?)
        });
        self.config.follow(&[]);
        let is_write = |what: &Happening| matches!(what, Happening::ConfigWritten(name) if name == "config");
        let events = self.events.pick(|event| event.actor.pid == own && is_write(&event.what));
        let result = written.and_then(|()| seen(&events, "a write to a watched file", |_| true));
        self.conclude(Capability::ConfigWrites, "a write to a watched file was seen", result);
    }
}
