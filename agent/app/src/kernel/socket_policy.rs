//! Writing the maps of the programs on Unix sockets. What does not fit is left out, and so allowed.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocguard_abi::policy::FileKey;
use allocguard_abi::socket::{Claim, SocketGuard};
use allocguard_core::model::CgroupId;
use anyhow::Result;
use aya::Ebpf;

use super::mirrored::Mirrored;
use crate::host::clock;

/// Each scan renews them. They are short because only the agent sees a runtime drop its end of a connection.
const CLAIM_LIFE: Duration = Duration::from_secs(30);

/// A socket file that only its owner may remove.
pub struct GuardedSocket {
    pub path: PathBuf,
    /// The inode numbers of the file and of its listener.
    pub file: u64,
    pub socket: u64,
    pub owner: CgroupId,
    pub spares_host: bool,
}

pub struct SocketPolicy {
    folders: Mirrored<u64, u32>,
    nri_sockets: Mirrored<FileKey, u32>,
    open: Mirrored<u64, u32>,
    guards: Mirrored<FileKey, SocketGuard>,
    bars: Mirrored<u32, Claim>,
}

fn key(path: &Path) -> Option<FileKey> {
    Some(FileKey::new(path.parent()?.metadata().ok()?.ino(), path.file_name()?.as_bytes()))
}

impl SocketPolicy {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            folders: Mirrored::new(ebpf, "SOCKET_FOLDERS")?,
            nri_sockets: Mirrored::new(ebpf, "NRI_SOCKETS")?,
            open: Mirrored::new(ebpf, "OPEN_SOCKETS")?,
            guards: Mirrored::new(ebpf, "SOCKET_GUARDS")?,
            bars: Mirrored::new(ebpf, "NRI_BARS")?,
        })
    }

    /// `folders` are inode numbers.
    pub fn watch(&mut self, folders: impl IntoIterator<Item = u64>, nri_sockets: &[PathBuf]) {
        self.folders.set(folders.into_iter().map(|folder| (folder, 0)).collect(), false);
        self.nri_sockets.set(nri_sockets.iter().filter_map(|path| Some((key(path)?, 0))).collect(), false);
    }

    /// `bars` are processes, each with the connection that it is to make do with. `is_open` is asked after the
    /// kernel has begun to watch a socket, so no close can be missed.
    pub fn refuse(&mut self, guards: &[GuardedSocket], bars: &[(u32, u64)], is_open: impl Fn(u64) -> bool) {
        let sockets = guards.iter().map(|guard| guard.socket).chain(bars.iter().map(|(_, kept)| *kept));
        self.open.set(sockets.map(|socket| (socket, 0)).collect(), false);
        let until_ns = (clock::now() + CLAIM_LIFE).as_nanos() as u64;
        let claim = |socket| is_open(socket).then_some(Claim { socket, until_ns });
        let entry = |one: &GuardedSocket| {
            let (owner, spares_host) = (one.owner.0, one.spares_host.into());
            Some((
                key(&one.path)?,
                SocketGuard { claim: claim(one.socket)?, file: one.file, owner, spares_host },
            ))
        };
        self.guards.set(guards.iter().filter_map(entry).collect(), true);
        self.bars.set(bars.iter().filter_map(|(pid, kept)| Some((*pid, claim(*kept)?))).collect(), true);
    }
}
