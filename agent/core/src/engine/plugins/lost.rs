//! NRI plugins that were connected and have not come back, and the containers that started without them.

use crate::engine::Engine;
use crate::engine::findings::Scope;
use crate::engine::node::Tracked;
use crate::model::{Connection, Sockets, Time};
use crate::rules::plugin;

/// A program that registers under ever new names cannot fill the memory.
const MAX_ABSENCES: usize = 64;

#[derive(Default)]
pub struct Memory {
    absences: Vec<Absence>,
}

struct Absence {
    last: Connection,
    /// When it was last seen.
    from: Time,
    /// Since when there has been a runtime to come back to.
    expected_since: Option<Time>,
    is_back: bool,
}

fn is_same_plugin(one: &Connection, other: &Connection) -> bool {
    one.socket == other.socket
        && match (&one.plugin, &other.plugin) {
            (Some(name), Some(other)) => name == other,
            _ => one.holder.actor.executable == other.holder.actor.executable,
        }
}

impl Engine {
    pub(super) fn judge_lost_plugins(&mut self, before: &Sockets, now: Time) {
        let (sockets, mut absences) =
            (self.plugins.sockets.clone(), std::mem::take(&mut self.plugins.lost.absences));
        let is_connected = |old: &Connection| sockets.connections.iter().any(|one| is_same_plugin(one, old));
        for last in before.connections.iter().filter(|old| !is_connected(old)) {
            if absences.len() < MAX_ABSENCES
                && !absences.iter().any(|known| is_same_plugin(&known.last, last))
            {
                absences.push(Absence {
                    last: last.clone(),
                    from: before.at,
                    expected_since: None,
                    is_back: false,
                });
            }
        }
        let mut faults = Vec::new();
        for absence in &mut absences {
            let Absence { last, from, expected_since, is_back } = absence;
            let runtime_listens =
                sockets.listeners.iter().any(|one| one.is_reachable && one.path == last.socket);
            *expected_since = runtime_listens.then(|| expected_since.unwrap_or(sockets.at));
            *is_back = is_connected(last);
            let what = last.plugin.as_ref().unwrap_or(&last.socket);
            if !*is_back
                && expected_since
                    .is_some_and(|since| self.has_lasted(since + self.settings.plugin_grace, what))
            {
                faults.push(plugin::nri_lost(last));
                let unpinned =
                    self.node.workloads.values().filter(|tracked| started_unpinned(tracked, *from));
                faults.extend(
                    unpinned.map(|one| plugin::started_unpinned(one.name(), &one.state.cpus.effective, last)),
                );
            }
        }
        let lives_on = |last: &Connection| self.node.group_runs(&last.holder.group);
        absences.retain(|one| !one.is_back && (now < one.from + super::MISSED_FOR || lives_on(&one.last)));
        self.plugins.lost.absences = absences;
        self.findings.set(Scope::NriPlugins, faults, now);
    }

    pub(super) fn absent_plugins(&self) -> impl Iterator<Item = &Connection> {
        self.plugins.lost.absences.iter().map(|absence| &absence.last)
    }

    /// Whether it was created while some plugin was away, so that no cpuset is on its way.
    pub(in crate::engine) fn missed_a_plugin(&self, tracked: &Tracked) -> bool {
        self.plugins.lost.absences.iter().any(|absence| absence.from < tracked.workload.created_at)
    }
}

fn started_unpinned(tracked: &Tracked, since: Time) -> bool {
    let (workload, file) = (&tracked.workload, &tracked.state.cpus);
    // On cgroup v1 a cpuset is never empty, so only the bundle tells.
    let has_none = workload.initial_cpus.is_none()
        && (file.configured.is_empty()
            || tracked.placement(crate::model::Resource::Cpus).last_writer.is_none());
    tracked.is_judged() && since < workload.created_at && has_none
}
