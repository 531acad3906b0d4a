//! Judging the sockets on which plugins listen.

use std::collections::BTreeMap;

use super::MISSED_FOR;
use crate::engine::Engine;
use crate::engine::findings::Scope;
use crate::model::{Action, Fault, Listener, Mode, Party, Rule, SocketAct, SocketKind, Sockets, Time};
use crate::rules::plugin;

#[derive(Default)]
pub struct Memory {
    /// By listener, who last removed its file.
    removers: BTreeMap<u64, Party>,
    /// By listener, since when it has been of no use.
    ailing_since: BTreeMap<u64, Time>,
    /// By path: the listeners that have ended without a successor, and when.
    ended: BTreeMap<String, (Listener, Time)>,
}

fn folder(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// Some plugins take a new name each time that they listen.
fn succeeds(new: &Listener, old: &Listener) -> bool {
    let is_same_plugin =
        new.holder.group == old.holder.group && new.holder.actor.executable == old.holder.actor.executable;
    new.is_reachable
        && (new.path == old.path
            || (is_same_plugin && new.id > old.id && folder(&new.path) == folder(&old.path)))
}

fn is_plugin(kind: SocketKind) -> bool {
    matches!(kind, SocketKind::DevicePlugin | SocketKind::NomadPlugin | SocketKind::Other)
}

/// The orchestrator may run under any name.
fn may_be_clearing(listener: &Listener, remover: &Party) -> bool {
    listener.kind.is_cleared_by_host() && !remover.is_workload
}

impl Engine {
    /// `listener` was open in a look after the act.
    pub(in crate::engine) fn on_socket_act(
        &mut self,
        listener: &Listener,
        act: SocketAct,
        party: Party,
        now: Time,
    ) {
        let is_foreign = party.group != listener.holder.group;
        match act {
            SocketAct::Removed => drop(self.plugins.listeners.removers.insert(listener.id, party)),
            SocketAct::RemovalRefused => {
                let fault = plugin::interference(listener, &party, act).with_action(Action::Refused);
                self.findings.strike(Scope::Sockets, fault, 1, now);
            }
            SocketAct::BindFailed if is_foreign => {
                self.findings.strike(Scope::Sockets, plugin::interference(listener, &party, act), 1, now);
            }
            SocketAct::BindFailed => {}
        }
    }

    pub(super) fn judge_listeners(&mut self, before: &Sockets, now: Time) {
        let (sockets, mut memory) =
            (self.plugins.sockets.clone(), std::mem::take(&mut self.plugins.listeners));
        let is_open = |id: &u64| sockets.listeners.iter().any(|listener| listener.id == *id);
        let (mut faults, mut ailing_since) = (Vec::new(), BTreeMap::new());
        for listener in sockets.listeners.iter().filter(|one| !one.is_reachable || one.lacks_kubelet) {
            let since = memory.ailing_since.get(&listener.id).copied().unwrap_or(sockets.at);
            ailing_since.insert(listener.id, since);
            faults.extend(self.judge_ailing(listener, memory.removers.get(&listener.id), since, &sockets));
        }
        memory.ailing_since = ailing_since;

        let is_dead = |path: &String| sockets.dead.iter().any(|(dead, _)| dead == path);
        // A plugin that takes its own file with it has ended on purpose.
        let has_tidied =
            |old: &Listener| memory.removers.get(&old.id).is_some_and(|by| by.group == old.holder.group);
        let closed = before
            .listeners
            .iter()
            .filter(|old| is_plugin(old.kind) && !is_open(&old.id) && !has_tidied(old));
        memory.ended.extend(closed.map(|old| (old.path.clone(), (old.clone(), sockets.at))));
        memory.removers.retain(|id, _| is_open(id));
        memory.ended.retain(|path, (old, at)| {
            let is_missed = is_dead(path) || !old.is_reachable;
            is_missed && now < *at + MISSED_FOR && !sockets.listeners.iter().any(|new| succeeds(new, old))
        });
        for (path, (old, at)) in &memory.ended {
            if self.has_lasted(*at + self.settings.plugin_grace, path) {
                faults.push(plugin::ended(old));
            }
        }
        // After a reboot every file is dead, until the kubelet clears them.
        let kubelet_runs = sockets.listeners.iter().any(|one| one.kind == SocketKind::Kubelet);
        let unexplained = sockets.dead.iter().filter(|_| kubelet_runs).filter(|(path, kind)| {
            *kind == SocketKind::DevicePlugin
                && self.is_first_word_on(path, before)
                && !memory.ended.contains_key(path)
        });
        faults.extend(unexplained.map(|(path, _)| plugin::dead_file(path)));
        self.findings.set(Scope::Sockets, faults, now);
        self.plugins.listeners = memory;
    }

    /// Whether this dead file was there at the first look, so that nothing is known of its listener.
    fn is_first_word_on(&self, path: &str, before: &Sockets) -> bool {
        let is_open = |finding: &crate::model::Finding| finding.fault == plugin::dead_file(path);
        before.at.is_zero() || self.findings.lasting().any(is_open)
    }

    fn judge_ailing(
        &mut self,
        listener: &Listener,
        remover: Option<&Party>,
        since: Time,
        all: &Sockets,
    ) -> Vec<Fault> {
        let due = since + self.settings.plugin_grace;
        if listener.is_reachable {
            return self
                .has_lasted(due, &listener.path)
                .then(|| plugin::disconnected(listener))
                .into_iter()
                .collect();
        }
        let is_foreign = |party: &&Party| party.group != listener.holder.group;
        if let Some(new) = all
            .listeners
            .iter()
            .filter(|new| succeeds(new, listener))
            .min_by_key(|new| is_foreign(&&new.holder))
        {
            let taker = Some(&new.holder).filter(is_foreign);
            return taker
                .map(|taker| self.refusable(listener, plugin::taken_over(listener, taker), taker))
                .into_iter()
                .collect();
        }
        let is_lost = self.has_lasted(due, &listener.path);
        let is_kubelet = |party: &Party| {
            party.actor.name.starts_with("kubel")
                || all
                    .listeners
                    .iter()
                    .any(|one| one.kind == SocketKind::Kubelet && one.holder.group == party.group)
        };
        let intruder = remover
            .filter(is_foreign)
            .filter(|remover| !may_be_clearing(listener, remover) || (is_lost && !is_kubelet(remover)));
        let removal = intruder.map(|party| {
            self.refusable(listener, plugin::interference(listener, party, SocketAct::Removed), party)
        });
        removal.into_iter().chain(is_lost.then(|| plugin::unreachable(listener, remover))).collect()
    }

    fn refusable(&self, listener: &Listener, fault: Fault, party: &Party) -> Fault {
        let would = self.settings.refuse_takeover && !may_be_clearing(listener, party);
        fault.with_action(if would { Action::WouldRefuse } else { Action::None })
    }

    pub(super) fn guarded_listeners(&self) -> Vec<u64> {
        // The kernel does not know the namespace of whoever removes a file.
        let enforces = self.settings.refuse_takeover
            && !self.disarmed
            && self.settings.modes.mildest_of(Rule::SocketCollision) == Mode::Enforce;
        let listeners = self.plugins.sockets.listeners.iter().filter(|one| enforces && one.is_reachable);
        listeners.map(|listener| listener.id).collect()
    }
}
