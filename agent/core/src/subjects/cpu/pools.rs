//! The pool as one entry, to which the shared workloads that are at rest refer.
//!
//! A new pool changes the entry, here and in the kernel, and none of its members. A member takes a copy of the entry's
//! history and goes its own way as soon as anything happens to it, such as the write that gives it the new pool.

use std::collections::{BTreeMap, BTreeSet};

use super::Cpus;
use super::case::Case;
use super::history::History;
use super::pinning::Pinning;
use super::verdicts::{Reason, Verdict};
use crate::decisions::Decisions;
use crate::known::Known;
use crate::model::{AuthorityId, CgroupId, CpusetFile, Mode, PoolId, Resource, Rule, Time};
use crate::safety::Safety;
use crate::workloads::Tracked;

/// A workload that finds no room keeps a history of its own. The kernel's map holds twice as many, since new
/// entries are written before old ones go.
const MAX_ENTRIES: usize = 256;

/// There is more than one while the members of an earlier pool wait for the next, and where their files or modes differ.
#[derive(Default)]
pub struct Pools {
    entries: BTreeMap<PoolId, PoolEntry>,
    last_id: u64,
}

pub struct PoolEntry {
    pub history: History,
    /// Never empty, except within a round.
    members: BTreeSet<CgroupId>,
    /// What all members have in common, so that the verdict on one is that on each.
    likeness: (AuthorityId, [Mode; 2], CpusetFile),
}

impl Pools {
    pub fn history(&self, id: PoolId) -> Option<&History> {
        self.entries.get(&id).map(|entry| &entry.history)
    }

    /// Each entry that has members, with the one that stands for them.
    pub fn iter<'a>(&'a self, known: &'a Known) -> impl Iterator<Item = (PoolId, &'a Tracked)> {
        self.entries.iter().filter_map(|(id, entry)| Some((*id, entry.deputy(known)?)))
    }

    pub fn histories_mut<'a>(
        &'a mut self,
        known: &'a Known,
    ) -> impl Iterator<Item = (&'a Tracked, &'a mut History)> {
        self.entries.values_mut().filter_map(|entry| Some((entry.deputy(known)?, &mut entry.history)))
    }

    /// Gives a member a history of its own again. Returns whether it was one.
    pub fn release(&mut self, known: &Known, cgroup: CgroupId, pinning: &mut Pinning) -> bool {
        let Some(entry) = pinning.pool.take().and_then(|id| self.entries.get_mut(&id)) else { return false };
        pinning.placement_mut(Resource::Cpus).history.clone_from(&entry.history);
        pinning.left_pool_at = known.caught_up;
        entry.members.remove(&cgroup)
    }

    /// Makes it a member of the entry for its like, if there is room. The pinning's own history is empty from then on.
    pub fn admit(&mut self, safety: &Safety, tracked: &Tracked, pinning: &mut Pinning) {
        let modes = [Rule::CpuDoublePin, Rule::CpuDrift].map(|rule| safety.mode_of(rule, tracked.name()));
        let history = &mut pinning.placement_mut(Resource::Cpus).history;
        let is_alike = |(_, entry): &(&PoolId, &PoolEntry)| {
            let (authority, own_modes, file) = &entry.likeness;
            (*authority, *own_modes, file) == (tracked.judge, modes, &tracked.state.cpus)
                && entry.history.is_steady()
                && entry.history.current() == history.current()
        };
        let id = match self.entries.iter().find(is_alike) {
            Some((id, _)) => *id,
            None if self.entries.len() >= MAX_ENTRIES => return,
            None => {
                self.last_id += 1;
                PoolId(self.last_id)
            }
        };
        let history = std::mem::take(history);
        let entry = self.entries.entry(id).or_insert_with(|| PoolEntry {
            history,
            members: BTreeSet::new(),
            likeness: (tracked.judge, modes, tracked.state.cpus.clone()),
        });
        entry.members.insert(tracked.cgroup);
        pinning.pool = Some(id);
    }
}

impl PoolEntry {
    fn deputy<'a>(&self, known: &'a Known) -> Option<&'a Tracked> {
        known.workloads.get(*self.members.first()?)
    }
}

/// What follows from the verdict on an entry's members.
enum Outlook {
    /// They hold what the ledger says, so the earlier pools only have to be forgotten in time.
    Right,
    /// They may wait until then for the new pool.
    WaitUntil(Time),
    /// Each has to be moved. That waits for the next tick, so that the kernel is armed first.
    MoveEach,
    JudgeEach,
}

impl Cpus {
    pub(super) fn judge_pools(&mut self, known: &Known, out: &mut Decisions) {
        self.node.pools.entries.retain(|_, entry| !entry.members.is_empty());
        let outlook = |(id, deputy)| {
            let case = self.case_of(known, &out.safety, deputy)?;
            Some((id, case.outlook(), case.ledger.reconciler, case.grace()))
        };
        let outlooks: Vec<_> = self.node.pools.iter(known).filter_map(outlook).collect();
        for (id, outlook, reconciler, grace) in outlooks {
            let Some(PoolEntry { history, members, .. }) = self.node.pools.entries.get_mut(&id) else {
                continue;
            };
            let (worklist, members) = (&mut out.worklist, members.iter().copied());
            match outlook {
                Outlook::Right => history
                    .expire(reconciler, grace, known.caught_up)
                    .into_iter()
                    .for_each(|at| worklist.add_node_at(at)),
                Outlook::WaitUntil(Time::MAX) => {}
                Outlook::WaitUntil(at) => worklist.add_node_at(at),
                Outlook::MoveEach => members.for_each(|cgroup| worklist.add_at(known.now, cgroup)),
                Outlook::JudgeEach => members.for_each(|cgroup| worklist.add(cgroup)),
            }
        }
    }
}

impl Case<'_> {
    fn outlook(self) -> Outlook {
        let (verdict, now) = (self.verdict(Resource::Cpus), self.known.now);
        let graces = self.history(Resource::Cpus).graces(self.ledger.reconciler, self.grace(), now);
        let due = graces.map(|(_, until)| until).chain(self.pass_ends()).min().unwrap_or(Time::MAX);
        match verdict {
            _ if !self.node.victims(self.known, self.tracked, self.value(Resource::Cpus)).is_empty() => {
                Outlook::JudgeEach
            }
            Verdict::Right => Outlook::Right,
            Verdict::Behind(Reason::EarlierValue) if self.early_value(&verdict).is_some() => {
                Outlook::MoveEach
            }
            Verdict::Behind(Reason::EarlierValue) if now < due => Outlook::WaitUntil(due),
            _ => Outlook::JudgeEach,
        }
    }
}
