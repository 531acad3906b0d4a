//! Plugins: their sockets, their connections to the runtime, and whether one of them places containers.

mod authority;
mod duplicates;
mod listeners;
mod lost;
mod mounts;
#[cfg(test)]
mod tests;

use std::time::Duration;

use super::{Effect, Engine};
use crate::model::{Party, Sockets, Time};

/// For how long a plugin whose process has ended is missed. After that it was probably removed on purpose.
const MISSED_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Plugins {
    pub sockets: Sockets,
    listeners: listeners::Memory,
    duplicates: duplicates::Memory,
    lost: lost::Memory,
    mounts: mounts::Memory,
    /// Why the ledger has no say over cpusets, if it has none.
    pub other_authority: Option<String>,
    /// What looks wrong, and has yet to outlast its grace.
    pub undecided: Vec<String>,
}

/// What the kernel is to refuse, for as long as the sockets named stay open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SocketRefusals {
    /// Listeners whose files others may not remove.
    pub guarded: Vec<u64>,
    /// Processes that may not connect to NRI again, each with the connection that stands for its plugin.
    pub barred: Vec<(Party, u64)>,
}

impl Engine {
    pub(super) fn on_sockets(&mut self, sockets: Sockets, now: Time) {
        let before = std::mem::replace(&mut self.plugins.sockets, sockets);
        self.all_dirty |= before.connections != self.plugins.sockets.connections;
        self.plugins.undecided.clear();
        self.judge_listeners(&before, now);
        self.judge_duplicates(&before, now);
        self.judge_lost_plugins(&before, now);
    }

    pub fn socket_refusals(&self) -> SocketRefusals {
        SocketRefusals { guarded: self.guarded_listeners(), barred: self.barred_processes() }
    }

    /// Whether the last look began at `due` or later. If not, another is asked for.
    fn has_lasted(&mut self, due: Time, what: &str) -> bool {
        let has_lasted = due <= self.plugins.sockets.at;
        if !has_lasted {
            self.effects.push(Effect::LookAtSockets(due));
            self.plugins.undecided.push(what.to_owned());
        }
        has_lasted
    }
}
