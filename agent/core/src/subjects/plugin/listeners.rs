//! Judging the sockets on which plugins listen.

use std::collections::BTreeMap;

use super::MISSED_FOR;
use super::{Plugins, Waits, rules};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::model::{Action, Fault, Listener, Mode, Party, Rule, SocketAct, SocketKind, Sockets, Time};
use crate::safety::Safety;

#[derive(Default)]
pub struct Listeners {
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

impl Plugins {
    /// `listener` was open in a look after the act.
    pub fn on_socket_act(
        &mut self,
        known: &Known,
        out: &mut Decisions,
        listener: &Listener,
        act: SocketAct,
        party: Party,
    ) {
        let now = known.now;
        let is_foreign = party.group != listener.holder.group;
        match act {
            SocketAct::Removed => drop(self.listeners.removers.insert(listener.id, party)),
            SocketAct::RemovalRefused => {
                let fault = rules::interference(listener, &party, act).with_action(Action::Refused);
                out.findings.strike(Scope::Sockets, fault, 1, now);
            }
            SocketAct::BindFailed if is_foreign => {
                out.findings.strike(Scope::Sockets, rules::interference(listener, &party, act), 1, now);
            }
            SocketAct::BindFailed => {}
        }
    }

    pub(super) fn judge_listeners(&mut self, known: &Known, out: &mut Decisions, before: &Sockets) {
        let now = known.now;
        let Self { sockets, listeners: memory, waits, .. } = self;
        let sockets = &*sockets;
        let is_open = |id: &u64| sockets.listeners.iter().any(|listener| listener.id == *id);
        let (mut faults, mut ailing_since) = (Vec::new(), BTreeMap::new());
        for listener in sockets.listeners.iter().filter(|one| !one.is_reachable || one.lacks_kubelet) {
            let since = memory.ailing_since.get(&listener.id).copied().unwrap_or(sockets.at);
            ailing_since.insert(listener.id, since);
            faults.extend(judge_ailing(
                known,
                out,
                waits,
                listener,
                memory.removers.get(&listener.id),
                since,
                sockets,
            ));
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
            if waits.has_lasted(out, *at + known.settings.plugin_grace, path) {
                faults.push(rules::ended(old));
            }
        }
        // After a reboot every file is dead, until the kubelet clears them.
        let kubelet_runs = sockets.listeners.iter().any(|one| one.kind == SocketKind::Kubelet);
        let unexplained = sockets.dead.iter().filter(|_| kubelet_runs).filter(|(path, kind)| {
            *kind == SocketKind::DevicePlugin
                && was_dead_from_the_start(out, path, before)
                && !memory.ended.contains_key(path)
        });
        faults.extend(unexplained.map(|(path, _)| rules::dead_file(path)));
        out.findings.set(Scope::Sockets, faults, now);
    }

    pub(super) fn guarded_listeners(&self, known: &Known, safety: &Safety) -> Vec<u64> {
        // The kernel does not know the namespace of whoever removes a file.
        let enforces =
            known.settings.refuse_takeover && safety.mildest_mode_of(Rule::SocketCollision) == Mode::Enforce;
        let listeners = self.sockets.listeners.iter().filter(|one| enforces && one.is_reachable);
        listeners.map(|listener| listener.id).collect()
    }
}

fn judge_ailing(
    known: &Known,
    out: &mut Decisions,
    waits: &mut Waits,
    listener: &Listener,
    remover: Option<&Party>,
    since: Time,
    all: &Sockets,
) -> Vec<Fault> {
    let due = since + known.settings.plugin_grace;
    if listener.is_reachable {
        return waits
            .has_lasted(out, due, &listener.path)
            .then(|| rules::disconnected(listener))
            .into_iter()
            .collect();
    }
    let is_foreign = |party: &&Party| party.group != listener.holder.group;
    if let Some(new) =
        all.listeners.iter().filter(|new| succeeds(new, listener)).min_by_key(|new| is_foreign(&&new.holder))
    {
        let taker = Some(&new.holder).filter(is_foreign);
        return taker
            .map(|taker| refusable(known, listener, rules::taken_over(listener, taker), taker))
            .into_iter()
            .collect();
    }
    let is_lost = waits.has_lasted(out, due, &listener.path);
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
        refusable(known, listener, rules::interference(listener, party, SocketAct::Removed), party)
    });
    removal.into_iter().chain(is_lost.then(|| rules::unreachable(listener, remover))).collect()
}

/// Whether this dead file was there at the first look, so that nothing is known of its listener.
fn was_dead_from_the_start(out: &Decisions, path: &str, before: &Sockets) -> bool {
    let is_open = |finding: &crate::model::Finding| finding.fault == rules::dead_file(path);
    before.at.is_zero() || out.findings.lasting().any(is_open)
}

fn refusable(known: &Known, listener: &Listener, fault: Fault, party: &Party) -> Fault {
    let would = known.settings.refuse_takeover && !may_be_clearing(listener, party);
    fault.with_action(if would { Action::WouldRefuse } else { Action::None })
}

/// Reports the socket paths that the ledger gives out twice.
pub fn foresee_collisions(known: &Known, out: &mut Decisions) {
    let with_tasks = known.ledgers.iter().filter(|ledger| ledger.runner().is_some());
    if with_tasks.clone().any(|ledger| ledger.cpus.doubt.is_some()) {
        return;
    }
    let (mut first_on, mut faults) = (BTreeMap::new(), Vec::new());
    for task in with_tasks.filter_map(|ledger| ledger.runner()).flat_map(|runner| runner.tasks.values()) {
        if let Some(path) = &task.socket {
            let first = *first_on.entry(path).or_insert(&task.name);
            faults.extend((*first != task.name).then(|| rules::will_share(path, &task.name, first)));
        }
    }
    out.findings.set(Scope::PromisedSockets, faults, known.now);
}
