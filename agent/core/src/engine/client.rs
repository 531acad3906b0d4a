//! A ledger that a client on the node applies: its passing states, and the tasks that cannot be judged.

use std::collections::BTreeMap;
use std::time::Duration;

use super::findings::Scope;
use super::node::Tracked;
use super::{Effect, Engine};
use crate::model::{Actor, Client, Event, EventKind, Holder, Reconciler, Resource, Task, Time};
use crate::rules::plugin;

/// Nomad writes ahead of its record, relearns its allocations after a restart, and copies the pool to Docker's
/// cgroups every three seconds. This covers all of that.
const PASSING: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Memory {
    /// Since when each has run unseen, and whether that has been reported.
    unlocated: BTreeMap<Holder, (Time, bool)>,
}

impl Engine {
    pub(super) fn client(&self) -> Option<&Client> {
        self.ledger.api.as_ref()?.client.as_ref()
    }

    pub(super) fn task(&self, holder: &Holder) -> Option<&Task> {
        self.client()?.tasks.get(holder)
    }

    pub(super) fn is_by_client(&self, actor: &Actor) -> bool {
        self.client().is_some_and(|client| actor.name.starts_with(&client.program))
    }

    /// Whether its allocation is yet to be read, or has ended.
    pub(super) fn is_off_record(&self, holder: &Holder) -> bool {
        self.ledger
            .api
            .as_ref()
            .is_some_and(|api| api.client.is_some() && !api.groups.contains(&holder.group))
    }

    /// Until when a wrong value may be a passing state of the client's. Another writer's never is.
    pub(super) fn passing_ends(&self, tracked: &Tracked, resource: Resource, overridden: bool) -> Time {
        let placement = tracked.placement(resource);
        let write = placement.wrong_write.as_ref();
        let writer = if overridden {
            placement.ancestor_writer.as_ref()
        } else {
            write.map(|write| &write.actor).or(placement.emptied_by.as_ref())
        };
        if self.client().is_none() || writer.is_some_and(|writer| !self.is_by_client(writer)) {
            return Time::ZERO;
        }
        let since = placement.suspect_since.unwrap_or(tracked.state.at);
        let back_since = match self.ledger.reconciler {
            Reconciler::UpSince(since) => since,
            Reconciler::Down => tracked.state.at,
        };
        since.max(back_since).max(write.map_or(Time::ZERO, |write| write.at)) + PASSING
    }

    pub(super) fn judge_tasks(&mut self, now: Time) {
        if self.ledger.cpus.doubt.is_none() {
            self.note_unlocated(now);
            self.foresee_collisions(now);
        }
    }

    fn note_unlocated(&mut self, now: Time) {
        let before = std::mem::take(&mut self.tasks.unlocated);
        let tasks = self.ledger.api.iter().flat_map(|api| &api.client).flat_map(|client| &client.tasks);
        for (holder, task) in tasks.filter(|(_, task)| task.is_running && !task.is_located) {
            let (since, was_reported) = before.get(holder).copied().unwrap_or((now, false));
            let is_due = since + PASSING <= now;
            if !is_due {
                self.timers.insert((since + PASSING, None));
            } else if !was_reported {
                let message = format!("Not checked: {}.", unlocated(task));
                self.effects.push(Effect::from(Event::new(
                    EventKind::TaskUnchecked,
                    message,
                    Some(&task.name),
                )));
            }
            self.tasks.unlocated.insert(holder.clone(), (since, is_due));
        }
    }

    fn foresee_collisions(&mut self, now: Time) {
        let (mut first_on, mut faults) = (BTreeMap::new(), Vec::new());
        for task in self.client().iter().flat_map(|client| client.tasks.values()) {
            if let Some(path) = &task.socket {
                let first = *first_on.entry(path).or_insert(&task.name);
                faults.extend((*first != task.name).then(|| plugin::will_share(path, &task.name, first)));
            }
        }
        self.findings.set(Scope::PromisedSockets, faults, now);
    }

    fn unlocated_tasks(&self, reported: bool) -> impl Iterator<Item = &Task> {
        let wanted = self.tasks.unlocated.iter().filter(move |(_, (_, was))| *was == reported);
        wanted.filter_map(|(holder, _)| self.task(holder))
    }

    /// Those that may only have ended ahead of their record.
    pub(super) fn missed_tasks(&self) -> impl Iterator<Item = String> {
        self.unlocated_tasks(false).map(|task| task.name.to_string())
    }

    /// The running tasks that cannot be judged, described for people.
    pub fn unchecked_tasks(&self) -> impl Iterator<Item = String> {
        self.unlocated_tasks(true).map(unlocated)
    }
}

fn unlocated(task: &Task) -> String {
    format!("{}, whose processes are in no cpuset of Nomad's or of a container", task.name)
}
