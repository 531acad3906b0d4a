//! A ledger that a task runner on the node applies, as Nomad's client does: its tasks, and those that cannot be judged.

use std::time::Duration;

use super::CurrentLedger;
use crate::decisions::Decisions;
use crate::model::{Actor, Event, EventKind, Holder, Task, TaskRunner, Time};

/// Nomad writes ahead of its record, relearns its allocations after a restart, and copies the pool to Docker's
/// cgroups every three seconds. This covers all of that.
pub const PASSING: Duration = Duration::from_secs(10);

impl CurrentLedger {
    pub fn runner(&self) -> Option<&TaskRunner> {
        self.api.as_ref()?.runner.as_ref()
    }

    pub(super) fn task(&self, holder: &Holder) -> Option<&Task> {
        self.runner()?.tasks.get(holder)
    }

    pub fn is_by_runner(&self, actor: &Actor) -> bool {
        let Some(TaskRunner { program, helpers, .. }) = self.runner() else { return false };
        let is_helper = |actor: &Actor| helpers.iter().any(|helper| actor.is_named(helper));
        let is_helped = is_helper(actor) && actor.caller().is_none_or(is_helper);
        actor.is_named(program) || is_helped
    }

    /// Whether the holder's allocation is yet to be read, or has ended.
    pub fn is_off_record(&self, holder: &Holder) -> bool {
        self.api.as_ref().is_some_and(|api| api.runner.is_some() && !api.groups.contains(&holder.group))
    }

    pub(super) fn note_unlocated(&mut self, out: &mut Decisions, now: Time) {
        if self.cpus.doubt.is_some() {
            return;
        }
        let before = std::mem::take(&mut self.unlocated);
        let tasks = self.latest.api.iter().flat_map(|api| &api.runner).flat_map(|runner| &runner.tasks);
        for (holder, task) in
            tasks.filter(|(_, task)| task.is_running && (!task.is_located || task.obstacle.is_some()))
        {
            let (since, was_reported) = before.get(holder).copied().unwrap_or((now, false));
            let is_due = since + PASSING <= now;
            if !is_due {
                out.worklist.add_node_at(since + PASSING);
            } else if !was_reported {
                let message = format!("Not checked: {}.", unlocated(task));
                out.record(Event::new(EventKind::TaskUnchecked, message, Some(&task.name)));
            }
            self.unlocated.insert(holder.clone(), (since, is_due));
        }
    }

    fn unlocated_tasks(&self, reported: bool) -> impl Iterator<Item = &Task> {
        let wanted = self.unlocated.iter().filter(move |(_, (_, was))| *was == reported);
        wanted.filter_map(|(holder, _)| self.task(holder))
    }

    /// The tasks without a cgroup that may only have ended ahead of their record.
    pub(super) fn missed_tasks(&self) -> impl Iterator<Item = String> {
        self.unlocated_tasks(false).map(|task| task.name.to_string())
    }

    /// The running tasks that cannot be judged, described for people.
    pub fn unchecked_tasks(&self) -> impl Iterator<Item = String> {
        self.unlocated_tasks(true).map(unlocated)
    }
}

fn unlocated(task: &Task) -> String {
    let unlocated = "whose processes are in no cpuset of Nomad's or of a container";
    format!("{}, {}", task.name, task.obstacle.as_deref().unwrap_or(unlocated))
}
