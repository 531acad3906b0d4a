//! One NRI plugin on several connections: reporting that, and keeping one.
//!
//! A plugin that is cut off connects again, so its process is also refused new connections for as long as the
//! one that was kept stays open. Koordinator 1.5 multiplies its retries when a connection closes, and not when
//! `connect` fails.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Plugins, rules};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{Action, Connection, Event, EventKind, Fault, Mode, Party, Rule, Sockets, Time};
use crate::safety::Safety;

/// A surge upgrade overlaps two copies on purpose.
const OVERLAP: Duration = Duration::from_secs(5);
/// How long a registration has to be read, after a scan has found its connection.
const NAMING: Duration = Duration::from_secs(1);
/// More endings than this within `ENDINGS_MEMORY` are a fight.
const MAX_ENDINGS: usize = 3;
const ENDINGS_MEMORY: Duration = Duration::from_secs(600);
const RETRY_WINDOW: Duration = Duration::from_secs(1);
/// Retries in one window count as multiplying at this many times those of the first, within these bounds.
const GROWTH: u32 = 4;
const FEW_RETRIES: u32 = 20;
const MAX_RETRIES: u32 = 400;

/// The socket and the plugin's name.
type Key = (String, String);

#[derive(Default)]
pub struct Duplicates {
    first_seen: BTreeMap<u64, Time>,
    endings: BTreeMap<Key, Vec<Time>>,
    /// Until when each is left alone.
    given_up: BTreeMap<Key, Time>,
    /// The processes that may not connect again, by their ids.
    bars: BTreeMap<u32, Bar>,
    /// By process id: the names that it has lately registered, and when it last had a connection.
    names: BTreeMap<u32, (BTreeSet<String>, Time)>,
}

struct Bar {
    holder: Party,
    key: Key,
    kept: u64,
    window_began: Time,
    retries: u32,
    /// How many retries there were in the first window that had any.
    first_retries: Option<u32>,
}

fn key_of(connection: &Connection) -> Option<Key> {
    Some((connection.socket.clone(), connection.plugin.clone()?))
}

/// The groups of two or more, each from the oldest to the newest.
fn grouped<K: Ord>(
    all: &[Connection],
    key: impl Fn(&Connection) -> Option<K>,
) -> BTreeMap<K, Vec<&Connection>> {
    let mut groups: BTreeMap<K, Vec<_>> = BTreeMap::new();
    for (key, connection) in all.iter().filter_map(|connection| Some((key(connection)?, connection))) {
        groups.entry(key).or_default().push(connection);
    }
    groups.retain(|_, group| group.len() > 1);
    groups
}

impl Duplicates {
    fn follow(&mut self, sockets: &Sockets, now: Time) {
        let connections = &sockets.connections;
        let seen = |one: &Connection| (one.id, self.first_seen.get(&one.id).copied().unwrap_or(sockets.at));
        self.first_seen = connections.iter().map(seen).collect();
        self.endings.retain(|_, times| {
            times.retain(|at| now < *at + ENDINGS_MEMORY);
            !times.is_empty()
        });
        self.given_up.retain(|key, until| now < *until || grouped(connections, key_of).contains_key(key));
        self.bars.retain(|_, bar| self.first_seen.contains_key(&bar.kept));
        self.names.retain(|_, (_, seen)| now < *seen + ENDINGS_MEMORY);
        for one in connections {
            let (names, seen) = self.names.entry(one.holder.actor.pid).or_default();
            names.extend(one.plugin.clone().filter(|_| names.len() < 2));
            *seen = now;
        }
    }

    fn give_up(&mut self, key: Key, now: Time) {
        self.bars.retain(|_, bar| bar.key != key);
        self.given_up.insert(key, now + ENDINGS_MEMORY);
    }
}

impl Plugins {
    pub(super) fn judge_duplicates(&mut self, known: &Known, out: &mut Decisions, before: &Sockets) {
        let now = known.now;
        let mut sockets = self.sockets.clone();
        self.duplicates.follow(&sockets, now);
        let first_seen = self.duplicates.first_seen.clone();
        let age = |one: &Connection| first_seen.get(&one.id).copied().unwrap_or_default();
        sockets.connections.sort_by_key(|one| (age(one), one.id));
        self.report_registrations(out, before);

        let mut faults = Vec::new();
        for (key, group) in grouped(&sockets.connections, key_of) {
            let [older, .., newer] = group[..] else { continue };
            let fault = rules::duplicate(&key.1, older, newer, group.len());
            let enforces = group
                .iter()
                .all(|one| out.safety.mode_of(Rule::NriDuplicate, &one.holder.name) == Mode::Enforce);
            if self.duplicates.given_up.contains_key(&key) {
                faults.extend([fault, rules::given_up(&key.1, older, newer, group.len())]);
            } else if known.settings.end_nri_duplicates && enforces {
                let settled: Vec<_> = group
                    .into_iter()
                    .filter(|one| self.waits.has_lasted(out, age(one) + OVERLAP, &key.1))
                    .collect();
                self.keep_one(out, key, &settled, now);
                faults.push(fault);
            } else {
                faults.push(fault.with_action(if known.settings.end_nri_duplicates {
                    Action::WouldRepair
                } else {
                    Action::None
                }));
            }
        }
        let program =
            |one: &Connection| Some((one.socket.clone(), one.holder.actor.executable.clone(), one.command));
        for group in grouped(&sockets.connections, program).into_values() {
            let unnamed = group.iter().filter(|one| one.plugin.is_none()).map(|one| age(one)).min();
            if let ([older, second, ..], Some(newer), Some(since)) = (&group[..], group.last(), unnamed)
                && self.waits.has_lasted(out, since.max(age(second)) + NAMING, &newer.socket)
            {
                faults.push(rules::possible_duplicate(older, newer, group.len()));
            }
        }
        out.findings.set(Scope::NriDuplicates, faults, now);
    }

    fn report_registrations(&self, out: &mut Decisions, before: &Sockets) {
        let is_new =
            |one: &&Connection| before.connections.iter().all(|old| old.id != one.id || old.plugin.is_none());
        for connection in self.sockets.connections.iter().filter(is_new) {
            if let Some(name) = &connection.plugin {
                let message = format!("{} is registered as NRI plugin {name}.", connection.holder);
                out.record(event(EventKind::NriRegistered, message, connection));
            }
        }
    }

    /// Keeps the newest. That is the one that an upgrade is heading for, and that a plugin which has lost
    /// count still looks after.
    fn keep_one(&mut self, out: &mut Decisions, key: Key, settled: &[&Connection], now: Time) {
        let Some((kept, others)) = settled.split_last().filter(|(_, others)| !others.is_empty()) else {
            return;
        };
        let memory = &mut self.duplicates;
        let endings = memory.endings.entry(key.clone()).or_default();
        // Connections that were all there before the last ending, and only settle one by one, are no comeback.
        if endings.last() < memory.first_seen.get(&kept.id) {
            if endings.len() == MAX_ENDINGS {
                memory.give_up(key, now);
                return out.effects.push(Effect::LookAtSockets(now));
            }
            endings.push(now);
        }
        memory.bars.values_mut().filter(|bar| bar.key == key).for_each(|bar| bar.kept = kept.id);
        let has_one_plugin = |holder: &&Party| {
            let mut own =
                self.sockets.connections.iter().filter(|one| one.holder.actor.pid == holder.actor.pid);
            own.all(|one| one.plugin.is_some())
                && memory.names.get(&holder.actor.pid).is_some_and(|(names, _)| names.len() == 1)
        };
        for holder in others.iter().map(|one| &one.holder).filter(has_one_plugin) {
            let bar = Bar {
                holder: holder.clone(),
                key: key.clone(),
                kept: kept.id,
                window_began: now,
                retries: 0,
                first_retries: None,
            };
            memory.bars.insert(holder.actor.pid, bar);
        }
        out.effects
            .push(Effect::EndConnections { kept: kept.id, ended: others.iter().map(|one| one.id).collect() });
    }

    pub fn on_connections_ended(&self, known: &Known, out: &mut Decisions, ended: &[u64]) {
        let now = known.now;
        for connection in self.sockets.connections.iter().filter(|one| ended.contains(&one.id)) {
            let Some((socket, name)) = key_of(connection) else { continue };
            let message = format!(
                "allocguard ended a duplicate connection of NRI plugin {name}, held by {}.",
                connection.holder
            );
            out.record(event(EventKind::NriEnded, message, connection));
            let about = format!("{socket} {name}");
            let open = out
                .findings
                .open()
                .find(|open| open.fault.rule == Rule::NriDuplicate && open.fault.about == about);
            if let Some(fault) = open.map(|open| Fault { action: Action::Repaired, ..open.fault.clone() }) {
                out.findings.strike(Scope::NriDuplicates, fault, 1, now);
            }
        }
        out.effects.push(Effect::LookAtSockets(now));
    }

    pub fn on_barred(&mut self, known: &Known, out: &mut Decisions, pid: u32, at: Time) {
        let now = known.now;
        let Some(bar) = self.duplicates.bars.get_mut(&pid) else { return };
        if bar.retries == 0 || bar.window_began + RETRY_WINDOW <= at {
            bar.first_retries = bar.first_retries.or((bar.retries > 0).then_some(bar.retries));
            (bar.window_began, bar.retries) = (at, 0);
        }
        bar.retries += 1;
        if bar.retries
            > bar.first_retries.map_or(MAX_RETRIES, |first| (GROWTH * first).clamp(FEW_RETRIES, MAX_RETRIES))
        {
            let key = bar.key.clone();
            self.duplicates.give_up(key, now);
            out.effects.push(Effect::LookAtSockets(now));
        }
    }

    pub(super) fn barred_processes(&self, safety: &Safety) -> Vec<(Party, u64)> {
        let bars = self.duplicates.bars.values().filter(|_| !safety.is_disarmed);
        bars.map(|bar| (bar.holder.clone(), bar.kept)).collect()
    }
}

fn event(kind: EventKind, message: String, connection: &Connection) -> Event {
    Event {
        actor: Some(connection.holder.actor.clone()),
        file: Some(connection.socket.clone()),
        observed: connection.plugin.clone(),
        ..Event::new(kind, message, Some(&connection.holder.name))
    }
}
