//! NRI plugins that were connected and have not come back, and the containers that started without them.

use super::MISSED_FOR;
use super::{Plugins, rules};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::model::{Connection, Fault, Severity, Sockets, Time};
use crate::workloads::Tracked;

/// A program that registers under ever new names cannot fill the memory.
const MAX_ABSENCES: usize = 64;

pub struct Absence {
    last: Connection,
    /// It went between these two looks.
    last_seen: Time,
    missed_at: Time,
    /// The names that were in use when it was last seen.
    names: Vec<String>,
    /// Since when there has been a runtime to come back to.
    expected_since: Option<Time>,
}

fn is_same_program(one: &Connection, other: &Connection) -> bool {
    one.socket == other.socket && one.holder.actor.executable == other.holder.actor.executable
}

fn is_same_plugin(one: &Connection, other: &Connection) -> bool {
    match (&one.plugin, &other.plugin) {
        (Some(name), Some(other_name)) => one.socket == other.socket && name == other_name,
        _ => is_same_program(one, other),
    }
}

impl Absence {
    /// An upgrade can change a plugin's name.
    fn is_ended_by(&self, connection: &Connection) -> bool {
        is_same_plugin(connection, &self.last)
            || (is_same_program(connection, &self.last)
                && connection.plugin.as_ref().is_some_and(|name| !self.names.contains(name)))
    }
}

impl Plugins {
    pub(super) fn judge_lost_plugins(&mut self, known: &Known, out: &mut Decisions, before: &Sockets) {
        let (sockets, absences, now) = (&self.sockets, &mut self.absences, known.now);
        absences.retain(|Absence { last, missed_at, .. }| {
            now < *missed_at + MISSED_FOR
                || known.workloads.group_runs(&last.holder.group)
                || sockets.living.contains(&last.holder.actor.pid)
        });
        for last in
            before.connections.iter().filter(|old| sockets.connections.iter().all(|one| one.id != old.id))
        {
            if absences.len() < MAX_ABSENCES
                && !absences.iter().any(|other| is_same_plugin(&other.last, last))
            {
                let names = before.connections.iter().filter_map(|one| one.plugin.clone()).collect();
                absences.push(Absence {
                    last: last.clone(),
                    last_seen: before.at,
                    missed_at: sockets.at,
                    names,
                    expected_since: None,
                });
            }
        }
        absences.retain(|absence| !sockets.connections.iter().any(|one| absence.is_ended_by(one)));
        let mut faults = Vec::new();
        for absence in absences {
            let runtime_listens =
                sockets.listeners.iter().any(|one| one.is_reachable && one.path == absence.last.socket);
            absence.expected_since = runtime_listens.then(|| absence.expected_since.unwrap_or(sockets.at));
            let what = absence.last.plugin.as_ref().unwrap_or(&absence.last.socket);
            if absence
                .expected_since
                .is_some_and(|since| self.waits.has_lasted(out, since + known.settings.plugin_grace, what))
            {
                faults.push(rules::nri_lost(&absence.last));
                faults.extend(
                    known.workloads.iter().filter_map(|tracked| started_without(known, tracked, absence)),
                );
            }
        }
        out.findings.set(Scope::NriPlugins, faults, now);
    }

    /// The last connection of each plugin that is away.
    pub fn absent(&self) -> impl Iterator<Item = &Connection> {
        self.absences.iter().map(|absence| &absence.last)
    }

    /// Since when some plugin has been missed.
    pub fn away_since(&self) -> Option<Time> {
        self.absences.iter().map(|absence| absence.missed_at).min()
    }
}

/// Only `info` if it may have come just in time, or if nothing shows that containers are pinned on this node.
fn started_without(known: &Known, tracked: &Tracked, absence: &Absence) -> Option<Fault> {
    let (workload, file, ledger) = (&tracked.workload, &tracked.state.cpus, known.ledger_of(tracked));
    // On cgroup v1 a cpuset is never empty: the runtime copies its parent's.
    let is_unpinned = workload.initial_cpus.is_none()
        && (file.configured.is_empty()
            || known.online.is_subset(&file.configured)
            || !tracked.has_been_pinned);
    let is_sure = absence.missed_at < workload.created_at
        && (ledger.cpus.value.is_some() || ledger.why_overruled.is_some());
    (tracked.is_judged() && absence.last_seen < workload.created_at && is_unpinned).then(|| {
        let fault = rules::started_unpinned(tracked.name(), &file.effective, &absence.last);
        fault.with_severity(if is_sure { Severity::Warning } else { Severity::Info })
    })
}
