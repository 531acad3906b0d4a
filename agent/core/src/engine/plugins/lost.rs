//! NRI plugins that were connected and have not come back, and the containers that started without them.

use super::MISSED_FOR;
use crate::engine::Engine;
use crate::engine::findings::Scope;
use crate::engine::node::Tracked;
use crate::model::{Connection, Fault, Resource, Severity, Sockets, Time};
use crate::rules::plugin;

/// A program that registers under ever new names cannot fill the memory.
const MAX_ABSENCES: usize = 64;

#[derive(Default)]
pub struct Memory {
    absences: Vec<Absence>,
}

struct Absence {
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

impl Engine {
    pub(super) fn judge_lost_plugins(&mut self, before: &Sockets, now: Time) {
        let (sockets, mut absences) =
            (self.plugins.sockets.clone(), std::mem::take(&mut self.plugins.lost.absences));
        absences.retain(|Absence { last, missed_at, .. }| {
            now < *missed_at + MISSED_FOR
                || self.node.group_runs(&last.holder.group)
                || sockets.living.contains(&last.holder.actor.pid)
        });
        for last in
            before.connections.iter().filter(|old| sockets.connections.iter().all(|one| one.id != old.id))
        {
            if absences.len() < MAX_ABSENCES
                && !absences.iter().any(|known| is_same_plugin(&known.last, last))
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
        for absence in &mut absences {
            let runtime_listens =
                sockets.listeners.iter().any(|one| one.is_reachable && one.path == absence.last.socket);
            absence.expected_since = runtime_listens.then(|| absence.expected_since.unwrap_or(sockets.at));
            let what = absence.last.plugin.as_ref().unwrap_or(&absence.last.socket);
            if absence
                .expected_since
                .is_some_and(|since| self.has_lasted(since + self.settings.plugin_grace, what))
            {
                faults.push(plugin::nri_lost(&absence.last));
                faults.extend(
                    self.node.workloads.values().filter_map(|tracked| self.started_without(tracked, absence)),
                );
            }
        }
        self.plugins.lost.absences = absences;
        self.findings.set(Scope::NriPlugins, faults, now);
    }

    /// Only `info` if it may have come just in time, or if nothing shows that containers are pinned on this node.
    fn started_without(&self, tracked: &Tracked, absence: &Absence) -> Option<Fault> {
        let (workload, file) = (&tracked.workload, &tracked.state.cpus);
        // On cgroup v1 a cpuset is never empty: the runtime copies its parent's.
        let is_unpinned = workload.initial_cpus.is_none()
            && (file.configured.is_empty()
                || self.node.online.is_subset(&file.configured)
                || tracked.placement(Resource::Cpus).last_writer.is_none());
        let is_sure = absence.missed_at < workload.created_at
            && (self.ledger.cpus.value.is_some() || self.plugins.other_authority.is_some());
        (tracked.is_judged() && absence.last_seen < workload.created_at && is_unpinned).then(|| {
            let fault = plugin::started_unpinned(tracked.name(), &file.effective, &absence.last);
            fault.with_severity(if is_sure { Severity::Warning } else { Severity::Info })
        })
    }

    /// The last connection of each. The next [`Sockets`] say which of their holders still live.
    pub fn absent_plugins(&self) -> impl Iterator<Item = &Connection> {
        self.plugins.lost.absences.iter().map(|absence| &absence.last)
    }

    /// Whether it was created while some plugin was away, so that no cpuset is on its way.
    pub(in crate::engine) fn missed_a_plugin(&self, tracked: &Tracked) -> bool {
        self.plugins.lost.absences.iter().any(|absence| absence.missed_at < tracked.workload.created_at)
    }
}
