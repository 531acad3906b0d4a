//! Plugins' sockets: the listeners in the watched folders, and the connections to the runtime's NRI socket.

mod connections;
mod handle;
mod listeners;
mod nri;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use allocguard_core::model::SocketKind;

use self::connections::Connections;
pub use self::connections::{Connection, Sent};
pub use self::handle::{Handle, can_look, file_id};
use self::listeners::{Listeners, NRI_NAME};
pub use self::listeners::{SeenListener, as_seen_by};
use crate::host::files::names_in;

const USUAL_NRI_SOCKETS: [&str; 2] = ["/var/run/nri/nri.sock", "/run/nri/nri.sock"];

/// Where to look.
#[derive(Default)]
pub struct Places {
    pub device_plugins: PathBuf,
    pub folders: Vec<PathBuf>,
    nomad_folders: Vec<PathBuf>,
    pub nri_sockets: Vec<PathBuf>,
}

impl Places {
    pub fn new(
        kubelet_root: &Path,
        device_plugins: PathBuf,
        nomad_folders: Vec<PathBuf>,
        folders: &[PathBuf],
        nri_sockets: &[PathBuf],
    ) -> Self {
        let plugins = kubelet_root.join("plugins");
        // The kubelet's own folder there holds volumes, which may hang.
        let drivers = names_in(&plugins).into_iter().filter(|name| name != "kubernetes.io");
        let mut all: Vec<_> = drivers.map(|name| plugins.join(name)).collect();
        let nri_sockets: Vec<_> =
            USUAL_NRI_SOCKETS.map(PathBuf::from).into_iter().chain(nri_sockets.iter().cloned()).collect();
        all.extend([plugins, kubelet_root.join("plugins_registry")]);
        all.extend(
            folders
                .iter()
                .chain(&nomad_folders)
                .cloned()
                .chain(nri_sockets.iter().filter_map(|path| Some(path.parent()?.to_owned()))),
        );
        // Last, since of two names for one folder the later one is used.
        all.push(device_plugins.clone());
        Self { device_plugins, folders: all, nomad_folders, nri_sockets }
    }

    pub fn kind_of(&self, path: &Path) -> SocketKind {
        match path.parent() == Some(&self.device_plugins) {
            true if path.ends_with("kubelet.sock") => SocketKind::Kubelet,
            true => SocketKind::DevicePlugin,
            false if path.ends_with(NRI_NAME) || self.nri_sockets.iter().any(|own| own == path) => {
                SocketKind::Nri
            }
            false if self.nomad_folders.iter().any(|own| path.parent() == Some(own)) => {
                SocketKind::NomadPlugin
            }
            false => SocketKind::Other,
        }
    }
}

/// What events have shown since the last look.
#[derive(Default)]
pub struct Hints {
    pub binders: Vec<i32>,
    pub sent: Sent,
    /// Anything may have been missed.
    pub thorough: bool,
    /// A connection to NRI may have been.
    pub search_nri: bool,
}

#[derive(Default)]
pub struct Survey {
    pub places: Places,
    pub listeners: Listeners,
    pub connections: Connections,
    /// The kubelet's connection to each device plugin, by the plugin's listener.
    kubelet_connections: BTreeMap<u64, Handle>,
}

impl Survey {
    pub fn refresh(&mut self, places: Places, hints: Hints, known_names: &BTreeMap<u64, String>) {
        self.listeners.refresh(&places.folders, &hints.binders, hints.thorough);
        self.places = places;
        let runtimes: Vec<_> = self
            .listeners
            .live
            .values()
            .filter(|one| self.places.kind_of(&one.path) == SocketKind::Nri)
            .collect();
        self.connections.refresh(&runtimes, hints.sent, hints.thorough || hints.search_nri, known_names);
        self.follow_kubelet();
    }

    pub fn of_kind(&self, kind: SocketKind) -> impl Iterator<Item = &SeenListener> {
        self.listeners
            .live
            .values()
            .filter(move |one| one.is_reachable && self.places.kind_of(&one.path) == kind)
    }

    /// The kubelet's descriptors are gone through only while some plugin lacks a connection.
    fn follow_kubelet(&mut self) {
        self.kubelet_connections
            .retain(|id, handle| self.listeners.live.contains_key(id) && handle.is_connected());
        let wanting: Vec<_> = self
            .of_kind(SocketKind::DevicePlugin)
            .filter(|one| self.lacks_kubelet(one))
            .map(|one| (one.handle.inode, one.handle.name()))
            .collect();
        let kubelet = self
            .of_kind(SocketKind::Kubelet)
            .next()
            .filter(|_| !wanting.is_empty())
            .map(|one| one.handle.pid);
        for handle in kubelet.into_iter().flat_map(Handle::all_of) {
            let name = handle.peer_name().filter(|_| handle.is_connected());
            let served = wanting.iter().filter(|(_, own)| own.is_some() && *own == name);
            self.kubelet_connections.extend(served.map(|(id, _)| (*id, handle)));
        }
    }

    pub fn lacks_kubelet(&self, listener: &SeenListener) -> bool {
        self.places.kind_of(&listener.path) == SocketKind::DevicePlugin
            && !self.kubelet_connections.contains_key(&listener.handle.inode)
            && self.of_kind(SocketKind::Kubelet).next().is_some()
    }

    /// The holder of this listener or connection.
    pub fn handle(&self, id: u64) -> Option<Handle> {
        self.listeners
            .live
            .get(&id)
            .map(|known| known.handle)
            .or_else(|| Some(self.connections.open.get(&id)?.handle))
    }
}
