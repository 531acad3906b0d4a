//! What is remembered about one workload's two cpuset files.

use std::sync::Arc;

use super::history::{History, Standing};
use crate::model::{Actor, CgroupState, CpuSet, CpusetWrite, Origin, PoolId, Resource, Time};
use crate::safety::Fight;
use crate::workloads::Tracked;

/// A write that the ledger does not account for.
#[derive(Clone)]
pub struct WrongWrite {
    pub at: Time,
    pub value: CpuSet,
    pub actor: Actor,
    pub origin: Origin,
    pub is_outer: bool,
    /// `enforce` would have refused it.
    pub is_refusable: bool,
    /// Wrong writes since the last judgement, this one included.
    pub unreported: u64,
}

/// All that is remembered about one cpuset file. Each workload has two, so what most of them lack is kept apart.
#[derive(Default)]
pub struct Placement {
    /// For the CPUs of a pool entry's member, this is empty and the entry has it.
    pub history: History,
    /// The last right value that came from others. The runtime and systemd keep it and may write it again.
    pub delivered: Option<CpuSet>,
    /// The value at first sight, until a write is seen.
    pub found: Option<CpuSet>,
    /// When a read last showed another value than the read before it.
    pub changed_at: Time,
    /// The value that allocguard wrote, until the orchestrator writes the same or anyone something else.
    pub ours: Option<CpuSet>,
    /// When allocguard last wrote a pool here, and which, until the orchestrator's next write.
    pub own_write: Option<(Time, CpuSet)>,
    /// Events were lost while it held such a pool, so the orchestrator may have sent another value than `delivered`.
    pub may_have_missed_an_update: bool,
    /// Who wrote last, and whether that was a right value.
    pub last_writer: Option<(Arc<Actor>, bool)>,
    /// Who last wrote a right value, unless that was allocguard.
    pub restorer: Option<Arc<Actor>>,
    /// Who last wrote to a cgroup above, while the effect of that is in question.
    pub ancestor_writer: Option<Arc<Actor>>,
    pub wrong_write: Option<Box<WrongWrite>>,
    /// The last write, if only a grace let it pass. It is judged when that ends.
    pub excused_write: Option<Box<WrongWrite>>,
    /// The cgroup above the runtime's leaf is further from the promise than the leaf, and so is the one to judge.
    pub is_outer_worse: bool,
    /// The last write was a stranger's, and only the state can show whether it was a wrong one.
    pub has_strangers_value: bool,
    /// Who has emptied the file, for as long as it stays empty.
    pub emptied_by: Option<Arc<Actor>>,
    /// Since when the file, or its effect, has looked wrong.
    pub suspect_since: Option<Time>,
    pub write_pending: Option<super::repairs::PendingWrite>,
    pub no_write_before: Time,
    pub fight: Fight,
    /// There is no verdict yet, though there is something to judge.
    pub undecided: bool,
}

impl Placement {
    /// Whether a stranger has put this value there, and it was not the promised one.
    pub fn is_strangers(&self, value: &CpuSet) -> bool {
        let is_theirs = |write: &WrongWrite| write.origin == Origin::Stranger && write.value == *value;
        self.has_strangers_value || self.wrong_write.as_deref().is_some_and(is_theirs)
    }

    /// Whether the state's latest change may be this write's own. A read can overtake the event.
    pub fn shows_result_of(&self, write: &CpusetWrite) -> bool {
        write.previous.is_some()
            && write.previous != write.value
            && write.at < self.changed_at + CpusetWrite::LONGEST_DELAY
    }

    /// The grace has ended with the value still in place, so its write was a wrong one after all.
    pub fn revoke_excuse(&mut self, value: &CpuSet) {
        let excused = self.excused_write.take_if(|write| write.value == *value);
        if let Some(write) = excused.filter(|_| self.wrong_write.is_none()) {
            (self.wrong_write, self.delivered) = (Some(write), None);
        }
    }

    /// Takes note of a right value that came from others.
    pub fn deliver(&mut self, value: &CpuSet, ignored: &CpuSet, at: Time) {
        if self.delivered.replace(value.clone()).is_some_and(|before| before != *value) {
            self.history.reached(value, ignored, at);
        }
    }
}

pub struct Pinning {
    /// How the CPUs that it was created on stood to the ledger.
    pub first_standing: Standing,
    /// The exclusive CPUs that it started on, followed through resizes.
    pub home: Option<CpuSet>,
    /// The CPUs that have been its own, as far as it has not left them since.
    pub held: CpuSet,
    /// The pool entry of which it is a member.
    pub pool: Option<PoolId>,
    /// When it last left one. A member is not read, so its state may be far older.
    pub left_pool_at: Time,
    /// Its verdict rests on nothing but its own entry.
    pub rests_alone: bool,
    /// Boxed, since a map keeps room for up to twice the values that it has.
    placements: Box<[Placement; 2]>,
}

impl Pinning {
    pub fn new(home: Option<CpuSet>) -> Self {
        let held = home.clone().unwrap_or_default();
        Self {
            first_standing: Standing::Current,
            home,
            held,
            pool: None,
            left_pool_at: Time::ZERO,
            rests_alone: false,
            placements: Box::default(),
        }
    }

    pub fn placement(&self, resource: Resource) -> &Placement {
        &self.placements[resource as usize]
    }

    pub fn placement_mut(&mut self, resource: Resource) -> &mut Placement {
        &mut self.placements[resource as usize]
    }

    pub fn began_off_ledger(&self) -> bool {
        matches!(self.first_standing, Standing::Possible | Standing::Never)
    }

    /// Takes in a new `state`, while `tracked` still has the one before.
    pub fn observe(&mut self, tracked: &Tracked, state: &CgroupState, now: Time) {
        let is_first = tracked.state.at == Time::ZERO;
        let has_just_started = state.running && !tracked.state.running && !is_first;
        for resource in Resource::BOTH {
            let (file, before) = (state.file(resource), tracked.state.file(resource));
            let (value, placement) = (&file.configured, self.placement_mut(resource));
            // The orchestrator updates only running containers, so the grace for the first value starts now.
            if has_just_started && tracked.workload.initial(resource) == Some(value) {
                placement.history.began_with(value, now);
            }
            placement.ours.take_if(|ours| !file.has(ours));
            placement.excused_write.take_if(|write| write.at < state.at && write.value != *value);
            if is_first && placement.last_writer.is_none() {
                placement.found = Some(value.clone());
            } else if (value, &file.outer) != (&before.configured, &before.outer)
                || (value.is_empty() && file.effective != before.effective)
            {
                (placement.found, placement.changed_at) = (None, state.at);
            }
        }
    }
}
