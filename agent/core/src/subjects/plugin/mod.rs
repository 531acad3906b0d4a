//! Plugins: their sockets, their mounts, and their connections to the runtime.

mod duplicates;
mod listeners;
mod lost;
mod mounts;
mod placers;
mod rules;
#[cfg(test)]
mod tests;

use std::time::Duration;

use super::Subject;
use crate::decisions::Decisions;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{Listener, Party, SocketKind, Sockets, Time};
use crate::safety::Safety;

/// For how long a plugin whose process has ended is missed. After that it was probably removed on purpose.
const MISSED_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Plugins {
    sockets: Sockets,
    listeners: listeners::Listeners,
    duplicates: duplicates::Duplicates,
    absences: Vec<lost::Absence>,
    pub starts: mounts::Starts,
    waits: Waits,
}

/// What the kernel is to refuse, for as long as the sockets named stay open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SocketRefusals {
    /// Listeners whose files others may not remove.
    pub guarded: Vec<u64>,
    /// Processes that may not connect to NRI again, each with the connection that stands for its plugin.
    pub barred: Vec<(Party, u64)>,
}

/// What looked wrong in the last look at the sockets, and has yet to outlast its grace.
#[derive(Default)]
struct Waits {
    looked_at: Time,
    undecided: Vec<String>,
}

impl Waits {
    /// Whether the last look began at `due` or later. If not, another is asked for.
    fn has_lasted(&mut self, out: &mut Decisions, due: Time, what: &str) -> bool {
        let has_lasted = due <= self.looked_at;
        if !has_lasted {
            out.effects.push(Effect::LookAtSockets(due));
            self.undecided.push(what.to_owned());
        }
        has_lasted
    }
}

impl Subject for Plugins {
    fn judge_node(&mut self, known: &Known, out: &mut Decisions) {
        listeners::foresee_collisions(known, out);
        self.starts.judge(known, out);
    }

    fn undecided(&self, _known: &Known) -> Vec<String> {
        self.waits.undecided.iter().cloned().chain(self.starts.undecided()).collect()
    }
}

impl Plugins {
    pub fn on_sockets(&mut self, known: &Known, out: &mut Decisions, sockets: Sockets) {
        self.waits = Waits { looked_at: sockets.at, undecided: Vec::new() };
        let before = std::mem::replace(&mut self.sockets, sockets);
        out.worklist.add_node_if(before.connections != self.sockets.connections);
        self.judge_listeners(known, out, &before);
        self.judge_duplicates(known, out, &before);
        self.judge_lost_plugins(known, out, &before);
    }

    pub fn connected_device_plugins(&self) -> usize {
        let is_connected = |one: &&Listener| one.is_reachable && !one.lacks_kubelet;
        self.sockets
            .listeners
            .iter()
            .filter(|one| one.kind == SocketKind::DevicePlugin)
            .filter(is_connected)
            .count()
    }

    pub fn sockets(&self) -> &Sockets {
        &self.sockets
    }

    pub fn refusals(&self, known: &Known, safety: &Safety) -> SocketRefusals {
        SocketRefusals {
            guarded: self.guarded_listeners(known, safety),
            barred: self.barred_processes(safety),
        }
    }
}
