//! NRI plugins that choose containers' CPUs themselves, so that the ledger has no say.

use super::Plugins;
use crate::model::Connection;

/// Parts of the names of NRI plugins, or of their programs, that choose CPUs themselves.
const PLACERS: [&str; 6] =
    ["resource-manager", "resource-policy", "topology-aware", "balloons", "dra.cpu", "dracpu"];
const KOORDLET: &str = "koordlet";

impl Plugins {
    fn present_or_absent(&self) -> impl Iterator<Item = &Connection> {
        self.sockets.connections.iter().chain(self.absent())
    }

    pub fn has_nri_plugins(&self) -> bool {
        self.present_or_absent().next().is_some()
    }

    /// Describes a placer that is known by its name, and whose allocations are not read. koordlet's come from an API.
    pub fn known_placer(&self, has_api: bool, is_read: impl Fn(&str) -> bool) -> Option<String> {
        let mut names = self
            .present_or_absent()
            .flat_map(|one| one.plugin.as_deref().into_iter().chain([&*one.holder.actor.executable]));
        let is_placer = |name: &&str| {
            (PLACERS.iter().any(|part| name.contains(part)) && !is_read(name))
                || (name.contains(KOORDLET) && !has_api)
        };
        names.find(is_placer).map(|name| format!("the NRI plugin {name} places containers"))
    }
}
