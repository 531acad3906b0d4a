//! Workloads that two authorities place differently.

use std::sync::Arc;
use std::time::Duration;

use super::rules::disputed;
use super::{CurrentLedger, Ledgers};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::model::{Actor, CpuSet, CpusetWrite, Dispute, Fault, Holder, Time, WorkloadName};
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
    fn unsettled_disputes(&self) -> impl Iterator<Item = &Dispute> {
        self.api.iter().filter(|api| api.winner.is_none()).flat_map(|api| &api.disputes)
    }

    /// The CPUs of the disputes that no ranking decides.
    pub fn disputed_cpus(&self) -> CpuSet {
        CpuSet::union_of(self.unsettled_disputes().map(|dispute| &dispute.cpus))
    }

    pub fn has_unsettled_dispute(&self) -> bool {
        self.unsettled_disputes().next().is_some()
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

    fn dispute_fault(&self, dispute: &Dispute, name: &Arc<WorkloadName>) -> Option<Fault> {
        let contest = self.contests.get(&dispute.holder.group).filter(|contest| contest.is_reported)?;
        Some(disputed(dispute, name, self.api.as_ref()?.winner.as_deref(), (&contest.writers, contest.flips)))
    }

    pub(super) fn reported_disputes(&self, name_of: impl Fn(&Holder) -> Arc<WorkloadName>) -> Vec<Fault> {
        self.disputes().filter_map(|dispute| self.dispute_fault(dispute, &name_of(&dispute.holder))).collect()
    }

    /// Until a container runs, the kubelet may have yet to give it the same CPUs.
    pub(super) fn follow_contests(&mut self, workloads: &Workloads, out: &mut Decisions, now: Time) {
        let runs = |dispute: &&Dispute| workloads.find(&dispute.holder).is_some_and(Tracked::is_judged);
        let live: Vec<_> = self.disputes().filter(runs).map(|dispute| dispute.holder.group.clone()).collect();
        self.contests.retain(|group, _| live.contains(group));
        for group in live {
            let contest = self.contests.entry(group).or_insert(Contest { since: now, ..Contest::default() });
            let due = contest.since + WAIT_FOR_WRITERS;
            contest.is_reported |= contest.flips > 0 || due <= now;
            if !contest.is_reported {
                out.worklist.add_node_at(due);
            }
        }
    }
}

impl Ledgers {
    /// Counts a flip, if this write to a workload's CPUs is part of a dispute.
    pub fn note_write(&mut self, write: &CpusetWrite, tracked: &Tracked, out: &mut Decisions, now: Time) {
        let dispute = self.get(tracked.judge).disputes().find(|dispute| dispute.holder == *tracked.holder());
        let (Some(dispute), Some(value)) = (dispute.cloned(), &write.value) else { return };
        let ledger = self.get_mut(tracked.judge);
        let Some(contest) = ledger.contests.get_mut(&dispute.holder.group) else { return };
        if contest.writers.last().is_some_and(|(last, _)| last == value) {
            return;
        }
        contest.flips += contest.writers.len().min(1) as u64;
        contest.writers.drain(..contest.writers.len().saturating_sub(1));
        contest.writers.push((value.clone(), write.actor.clone()));
        match ledger.dispute_fault(&dispute, tracked.name()) {
            Some(fault) => out.findings.strike(Scope::Disputes, fault, 1, now),
            None => out.worklist.add_node(),
        }
    }
}
