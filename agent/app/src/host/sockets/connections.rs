//! The open connections to NRI sockets, each followed at the plugin's end.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::handle::Handle;
use super::listeners::SeenListener;
use super::nri;

/// More than the kernel passes on of one connection.
const MAX_BYTES: usize = 1024;

pub struct Connection {
    pub handle: Handle,
    pub socket: PathBuf,
    pub plugin: Option<String>,
    sent: Vec<u8>,
}

/// What the kernel has seen sent on new connections, by socket inode: the sender, and the bytes.
pub type Sent = BTreeMap<u64, (i32, Vec<u8>)>;

#[derive(Default)]
pub struct Connections {
    /// The open connections, by the inodes of their sockets.
    pub open: BTreeMap<u64, Connection>,
    /// The runtimes' sockets that have been looked at.
    examined: BTreeSet<u64>,
}

impl Connections {
    /// With `search`, the runtimes' descriptors are gone through for connections that no event has shown.
    /// `known_names` are those that an earlier agent saw.
    pub fn refresh(
        &mut self,
        runtimes: &[&SeenListener],
        sent: Sent,
        search: bool,
        known_names: &BTreeMap<u64, String>,
    ) {
        let is_new = |inode: &u64| !self.open.contains_key(inode);
        let mut holders: BTreeSet<_> =
            sent.iter().filter(|(inode, _)| is_new(inode)).map(|(_, (pid, _))| *pid).collect();
        if search {
            holders.extend(self.peers_of(runtimes));
        }
        let addresses: Vec<_> = runtimes
            .iter()
            .filter(|_| !holders.is_empty())
            .map(|one| (one.handle.name(), one.handle.peer_pid(), &one.path))
            .collect();
        for handle in holders.into_iter().flat_map(Handle::all_of) {
            if self.open.contains_key(&handle.inode) {
                continue;
            }
            let Some(name) = handle.peer_name() else { continue };
            let runtime = addresses
                .iter()
                .find(|(own, pid, _)| own.as_ref() == Some(&name) && *pid == handle.peer_pid());
            if let Some((.., socket)) = runtime {
                let plugin = known_names.get(&handle.inode).cloned();
                self.open.insert(
                    handle.inode,
                    Connection { handle, socket: (*socket).clone(), plugin, sent: Vec::new() },
                );
            }
        }
        for (inode, (_, bytes)) in sent {
            if let Some(connection) =
                self.open.get_mut(&inode).filter(|one| one.plugin.is_none() && one.sent.len() < MAX_BYTES)
            {
                connection.sent.extend(bytes);
                connection.plugin = nri::registered_name(&connection.sent);
            }
        }
        self.open.retain(|_, connection| connection.handle.is_connected());
    }

    /// The processes at the other end of what the runtimes have accepted since the last search.
    fn peers_of(&mut self, runtimes: &[&SeenListener]) -> Vec<i32> {
        let (before, mut peers) = (std::mem::take(&mut self.examined), Vec::new());
        for runtime in runtimes {
            let name = runtime.handle.name();
            for handle in
                Handle::all_of(runtime.handle.pid).filter(|handle| handle.inode != runtime.handle.inode)
            {
                self.examined.insert(handle.inode);
                if !before.contains(&handle.inode) && name.is_some() && handle.name() == name {
                    peers.extend(handle.peer_pid());
                }
            }
        }
        peers
    }
}
