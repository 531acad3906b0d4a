//! Noticing that something other than the ledger's authority places containers.

use crate::engine::history::Standing;
use crate::engine::{Effect, Engine};
use crate::model::{Event, EventKind, Listing, Resource};

/// Parts of the names of NRI plugins, or of their programs, that choose CPUs themselves.
const PLACERS: [&str; 6] =
    ["resource-manager", "resource-policy", "topology-aware", "balloons", "dra.cpu", "dracpu"];
const KOORDLET: &str = "koordlet";

impl Engine {
    pub(in crate::engine) fn note_other_authority(&mut self) {
        let found = self.find_other_authority();
        // The first reason stands for as long as there is any.
        if found.is_some() != self.plugins.other_authority.is_some() {
            let event =
                |why: &String| Event::new(EventKind::CpusetsUnchecked, format!("Not checked: {why}."), None);
            self.effects.extend(found.as_ref().map(event).map(Effect::from));
            self.plugins.other_authority = found;
        }
    }

    fn find_other_authority(&self) -> Option<String> {
        // A ledger file is the operator's own word.
        if self.ledger.api.is_none()
            && self
                .ledger
                .cpus
                .value
                .as_ref()
                .map_or(self.ledger.roster.is_none(), |cpus| cpus.pool_is_a_limit)
        {
            return None;
        }
        let placer = self
            .ledger
            .other_placer
            .clone()
            .or_else(|| self.known_placer())
            .or_else(|| self.evident_placer())?;
        Some(format!("cpusets, since {placer} and allocguard does not read its allocations"))
    }

    fn known_placer(&self) -> Option<String> {
        let connections = self.plugins.sockets.connections.iter().chain(self.absent_plugins());
        let mut names = connections
            .flat_map(|one| one.plugin.as_deref().into_iter().chain([&*one.holder.actor.executable]));
        let is_placer = |name: &&str| {
            PLACERS.iter().any(|part| name.contains(part))
                || (name.contains(KOORDLET) && self.ledger.api.is_none())
        };
        names.find(is_placer).map(|name| format!("the NRI plugin {name} places containers"))
    }

    /// A container that the runtime created on CPUs which the kubelet never gave it.
    fn evident_placer(&self) -> Option<String> {
        self.plugins
            .sockets
            .connections
            .iter()
            .chain(self.absent_plugins())
            .next()
            .filter(|_| self.ledger.api.is_none())?;
        let placed = self.node.workloads.values().find(|tracked| {
            let (value, history) =
                (&tracked.state.cpus.configured, &tracked.placement(Resource::Cpus).history);
            // An older one may have begun on a pool of long ago, which the kubelet would have replaced.
            let is_still_off = tracked.began_off_ledger()
                && tracked.workload.initial(Resource::Cpus) == Some(value)
                && history.standing(value, &self.node.ignored, tracked.state.at) != Standing::Current
                && !matches!(tracked.listing, Listing::PodOnly | Listing::Departed);
            tracked.is_judged()
                && (is_still_off || (tracked.first_standing == Standing::Never && tracked.was_seen_created()))
        })?;
        Some(format!("an NRI plugin seems to have placed {}", placed.name()))
    }

    /// What is not covered because of that, described for people.
    pub fn unchecked_cpusets(&self) -> Option<&String> {
        self.plugins.other_authority.as_ref()
    }
}
