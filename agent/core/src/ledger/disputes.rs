//! Workloads that two authorities place differently.

use std::time::Duration;

use super::CurrentLedger;
use super::rules::disputed;
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::model::{Actor, CpuSet, CpusetWrite, Dispute, Fault, Holder, Time};
use crate::workloads::{Tracked, Workloads};

/// How long a conflict waits to be reported with both of its writers.
const WAIT_FOR_WRITERS: Duration = Duration::from_secs(10);

/// What has been seen of a dispute while its workload runs.
#[derive(Default)]
pub struct Contest {
    since: Time,
    writers: Vec<(CpuSet, Actor)>,
    flips: u64,
    is_reported: bool,
}

impl CurrentLedger {
    fn disputes(&self) -> impl Iterator<Item = &Dispute> {
        self.api.iter().flat_map(|api| &api.disputes)
    }

    /// The disputes that no ranking decides.
    pub(super) fn unsettled_disputes(&self) -> impl Iterator<Item = &Dispute> {
        self.api.iter().filter(|api| api.winner.is_none()).flat_map(|api| &api.disputes)
    }

    pub(super) fn has_unsettled_contest(&self) -> bool {
        self.unsettled_disputes().any(|dispute| self.contests.contains_key(&dispute.holder.group))
    }

    pub fn is_disputed(&self, holder: &Holder) -> bool {
        self.disputes().any(|dispute| dispute.holder.group == holder.group)
    }

    pub fn is_unsettled(&self, holder: &Holder) -> bool {
        self.unsettled_disputes().any(|dispute| dispute.holder.group == holder.group)
    }

    pub(super) fn unreported_disputes(&self) -> impl Iterator<Item = String> {
        let unreported = self.contests.iter().filter(|(_, contest)| !contest.is_reported);
        unreported.map(|(group, _)| format!("pod or allocation {group}"))
    }

    /// Counts a flip, if this write to a workload's CPUs is part of a dispute.
    pub fn note_write(&mut self, write: &CpusetWrite, workloads: &Workloads, out: &mut Decisions, now: Time) {
        let is_about = |dispute: &&Dispute| {
            workloads.get(write.cgroup).is_some_and(|one| *one.holder() == dispute.holder)
        };
        let (Some(dispute), Some(value)) = (self.disputes().find(is_about).cloned(), &write.value) else {
            return;
        };
        let Some(contest) = self.contests.get_mut(&dispute.holder.group) else { return };
        if contest.writers.last().is_some_and(|(last, _)| last == value) {
            return;
        }
        contest.flips += contest.writers.len().min(1) as u64;
        contest.writers.drain(..contest.writers.len().saturating_sub(1));
        contest.writers.push((value.clone(), write.actor.clone()));
        if !contest.is_reported {
            out.worklist.add_node();
        } else if let Some(fault) = self.dispute_fault(&dispute, workloads) {
            out.findings.strike(Scope::Disputes, fault, 1, now);
        }
    }

    fn dispute_fault(&self, dispute: &Dispute, workloads: &Workloads) -> Option<Fault> {
        let (contest, winner) =
            (self.contests.get(&dispute.holder.group)?, self.api.as_ref()?.winner.as_deref());
        Some(disputed(
            dispute,
            &self.name_of(&dispute.holder, workloads),
            winner,
            (&contest.writers, contest.flips),
        ))
    }

    /// Until a container runs, the kubelet may have yet to give it the same CPUs.
    pub(super) fn judge_disputes(&mut self, workloads: &Workloads, out: &mut Decisions, now: Time) {
        let runs = |dispute: &&Dispute| workloads.find(&dispute.holder).is_some_and(Tracked::is_judged);
        let live: Vec<_> = self.disputes().filter(runs).cloned().collect();
        self.contests.retain(|group, _| live.iter().any(|dispute| dispute.holder.group == *group));
        let mut faults = Vec::new();
        for dispute in &live {
            let contest = self.contests.entry(dispute.holder.group.clone());
            let contest = contest.or_insert(Contest { since: now, ..Contest::default() });
            let due = contest.since + WAIT_FOR_WRITERS;
            contest.is_reported |= contest.flips > 0 || due <= now;
            match contest.is_reported {
                true => faults.extend(self.dispute_fault(dispute, workloads)),
                false => out.worklist.add_node_at(due),
            }
        }
        out.findings.set(Scope::Disputes, faults, now);
    }
}
