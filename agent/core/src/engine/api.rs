//! A ledger that comes from an API: how fresh it is, and where the kubelet disagrees with it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::findings::Scope;
use super::node::Tracked;
use crate::model::{Actor, CpuSet, CpusetWrite, Dispute, Fault, Holder, Resource, Time};
use crate::rules::ledger::disputed;

/// How long a conflict waits to be reported with both of its writers.
const WAIT_FOR_WRITERS: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Memory {
    read_at: Option<Time>,
    /// By group, for the disputes over running workloads.
    fights: BTreeMap<Arc<str>, Fight>,
}

#[derive(Default)]
struct Fight {
    since: Time,
    writers: Vec<(CpuSet, Actor)>,
    flips: u64,
    is_reported: bool,
}

impl Engine {
    pub(super) fn on_api_read(&mut self, at: Time) {
        self.all_dirty |= self.api.read_at.replace(at) != Some(at);
    }

    /// Whether the ledger may lack what its API knew at that time.
    pub(super) fn api_predates(&self, time: Time) -> bool {
        self.ledger.api.is_some() && self.api.read_at.is_none_or(|at| at < time)
    }

    /// Whether the API may have promised this workload something that has not been read yet.
    pub(super) fn awaits_api(&self, tracked: &Tracked) -> bool {
        self.ledger.api.as_ref().is_some_and(|api| !api.groups.contains(&tracked.workload.holder.group))
            && self.api_predates(tracked.workload.created_at)
    }

    /// Without its NRI plugin, the orchestrator pins a container only after its start.
    pub(super) fn first_pinning_due(&self, tracked: &Tracked, resource: Resource) -> Time {
        let is_to_come =
            resource == Resource::Cpus && self.ledger.api.is_some() && !self.missed_a_plugin(tracked);
        if is_to_come { tracked.workload.created_at + self.ledger.grace } else { Time::ZERO }
    }

    fn disputes(&self) -> impl Iterator<Item = &Dispute> {
        self.ledger.api.iter().flat_map(|api| &api.disputes)
    }

    /// Those that no ranking decides.
    pub(super) fn unsettled_disputes(&self) -> impl Iterator<Item = &Dispute> {
        self.ledger.api.iter().filter(|api| api.winner.is_none()).flat_map(|api| &api.disputes)
    }

    /// Whether its workload runs.
    pub(super) fn is_fought(&self, dispute: &Dispute) -> bool {
        self.api.fights.contains_key(&dispute.holder.group)
    }

    pub(super) fn is_disputed(&self, holder: &Holder) -> bool {
        self.disputes().any(|dispute| dispute.holder.group == holder.group)
    }

    pub(super) fn is_unsettled(&self, holder: &Holder) -> bool {
        self.unsettled_disputes().any(|dispute| dispute.holder.group == holder.group)
    }

    pub(super) fn unreported_disputes(&self) -> impl Iterator<Item = String> {
        self.api
            .fights
            .iter()
            .filter(|(_, fight)| !fight.is_reported)
            .map(|(group, _)| format!("pod or allocation {group}"))
    }

    /// Counts a flip. Returns whether the write is part of an unsettled dispute, and so neither right nor wrong.
    pub(super) fn note_disputed_write(&mut self, write: &CpusetWrite, now: Time) -> bool {
        if write.resource != Resource::Cpus || self.disputes().next().is_none() {
            return false;
        }
        let tracked = self.node.workloads.get(&write.cgroup);
        let Some(holder) = tracked.map(|tracked| tracked.workload.holder.clone()) else { return false };
        let dispute = self.disputes().find(|dispute| dispute.holder == holder).cloned();
        if let (Some(dispute), Some(fight), Some(value)) =
            (dispute, self.api.fights.get_mut(&holder.group), &write.value)
            && fight.writers.last().is_none_or(|(last, _)| last != value)
        {
            fight.flips += fight.writers.len().min(1) as u64;
            fight.writers.drain(..fight.writers.len().saturating_sub(1));
            fight.writers.push((value.clone(), write.actor.clone()));
            let is_reported = fight.is_reported;
            self.all_dirty |= !is_reported;
            if let Some(fault) = self.dispute_fault(&dispute).filter(|_| is_reported) {
                self.findings.strike(Scope::Disputes, fault, 1, now);
            }
        }
        self.is_unsettled(&holder)
    }

    fn dispute_fault(&self, dispute: &Dispute) -> Option<Fault> {
        let (fight, winner) =
            (self.api.fights.get(&dispute.holder.group)?, self.ledger.api.as_ref()?.winner.as_deref());
        Some(disputed(dispute, &self.node.name_of(&dispute.holder), winner, (&fight.writers, fight.flips)))
    }

    /// Until a container runs, the kubelet may have yet to give it the same CPUs.
    pub(super) fn judge_disputes(&mut self, now: Time) {
        let runs = |dispute: &&Dispute| self.node.find(&dispute.holder).is_some_and(Tracked::is_judged);
        let live: Vec<_> = self.disputes().filter(runs).cloned().collect();
        self.api.fights.retain(|group, _| live.iter().any(|dispute| dispute.holder.group == *group));
        let mut faults = Vec::new();
        for dispute in &live {
            let fight = self.api.fights.entry(dispute.holder.group.clone());
            let fight = fight.or_insert(Fight { since: now, ..Fight::default() });
            let due = fight.since + WAIT_FOR_WRITERS;
            fight.is_reported |= fight.flips > 0 || due <= now;
            match fight.is_reported {
                true => faults.extend(self.dispute_fault(dispute)),
                false => self.wake_at(due, None),
            }
        }
        self.findings.set(Scope::Disputes, faults, now);
    }
}
