//! How a workload's cpuset stands to its promise.

use super::Cpus;
use super::case::{Case, CaseMut};
use super::history::Standing;
use super::pinning::Pinning;
use crate::known::Known;
use crate::ledger::CurrentLedger;
use crate::model::{CpuSet, Listing, Resource, Role, WorkloadName};
use crate::workloads::Tracked;

pub enum Verdict {
    /// There is nothing to compare with, or nothing running.
    NotJudged,
    Right,
    /// The value is not what the ledger says now, for a legitimate reason.
    Behind(Reason),
    /// The file is right and its effect is not.
    Overridden,
    Wrong,
}

#[derive(Clone, Copy)]
pub enum Reason {
    /// No update is to come: the orchestrator leaves it alone, or the value is allocguard's own.
    Lasting,
    EarlierValue,
    /// A value that the ledger may have held while nobody looked.
    PossibleValue,
}

impl CaseMut<'_> {
    /// Of a workload's two files, the one that is further from the promise stands for both.
    fn choose_file(&mut self, resource: Resource, ignored: &CpuSet) {
        let (state, placement) = (&self.tracked.state, self.pinning.placement_mut(resource));
        let distance = |value: &CpuSet| {
            let was_wrong = placement.wrong_write.as_ref().is_some_and(|write| write.value == *value);
            (was_wrong, placement.history.standing(value, ignored, state.at))
        };
        let file = state.file(resource);
        placement.is_outer_worse =
            file.outer.as_ref().is_some_and(|outer| distance(outer) > distance(&file.configured));
    }

    /// Learns from the state what an event would have told, had there been one.
    pub fn note_value(&mut self, resource: Resource) {
        if !self.tracked.is_judged() {
            return;
        }
        let ignored = self.ledger.ignored_for(resource);
        self.choose_file(resource, &ignored);
        let (value, at) = (self.case().value(resource).clone(), self.tracked.state.at);
        let is_initial = self.tracked.workload.initial(resource) == Some(&value);
        let placement = self.pinning.placement_mut(resource);
        if placement.ours.is_some() || placement.history.current().is_none() || placement.is_strangers(&value)
        {
            return;
        }
        match placement.history.standing(&value, &ignored, at) {
            Standing::Current | Standing::Earlier => {
                // The ledger has borne the write out, so its writer is not to blame if the ledger moves on.
                placement.excused_write.take_if(|write| write.at < at);
                placement.deliver(&value, &ignored, at);
            }
            _ if is_initial && placement.delivered.is_none() => placement.delivered = Some(value),
            _ => {}
        }
    }
}

impl Case<'_> {
    pub(super) fn verdict(self, resource: Resource) -> Verdict {
        let (ledger, tracked, placement) = (self.ledger, self.tracked, self.pinning.placement(resource));
        let is_disputed = resource == Resource::Cpus && ledger.is_unsettled(tracked.holder());
        let Some(range) = self.history(resource).current().filter(|_| tracked.is_judged() && !is_disputed)
        else {
            return Verdict::NotJudged;
        };
        let (value, effective) = (self.value(resource), &tracked.state.file(resource).effective);
        let ignored = ledger.ignored_for(resource);
        // The kubelet updates neither ephemeral containers nor those of deleted pods.
        let is_left_alone = match tracked.listing {
            Listing::PodOnly => placement.delivered.as_ref() == Some(value),
            Listing::Departed => placement.delivered.as_ref() == Some(value) || placement.found.is_some(),
            _ => false,
        };
        let is_inside = tracked.workload.role == Role::InPool;
        // No grace is a stranger's.
        if placement.is_strangers(value) && ledger.has_own_writers() && !range.surely_admits(value, &ignored)
        {
            return Verdict::Wrong;
        }
        // A limit or a partition that leaves a shared workload part of the pool breaks no promise.
        let is_in_effect = || {
            range.admits(effective, &ignored)
                || (self.needed(resource, value).is_subset(effective)
                    && !effective.is_empty()
                    && (effective - &ignored).is_subset(&range.most))
        };
        let is_all_that_fits = || {
            let file = tracked.state.file(resource);
            file.ceiling.is_some() && self.own_cpus().is_none() && file.fitted(&range.least) == *value
        };
        match self.history(resource).standing(value, &ignored, tracked.state.at) {
            // What comes from above is the pool's fault.
            _ if is_inside && tracked.state.file(resource).configured.is_empty() => Verdict::Right,
            Standing::Current if is_inside => Verdict::Right,
            // With all its CPUs offline it runs on its parent's, which `cpu-offline` reports.
            Standing::Current if is_in_effect() || value.is_subset(&ignored) => Verdict::Right,
            Standing::Current => Verdict::Overridden,
            _ if is_all_that_fits() => Verdict::Right,
            _ if is_left_alone || (placement.ours.as_ref() == Some(value) && ledger.api.is_none()) => {
                Verdict::Behind(Reason::Lasting)
            }
            Standing::Earlier => Verdict::Behind(Reason::EarlierValue),
            Standing::Possible => Verdict::Behind(Reason::PossibleValue),
            Standing::Never => Verdict::Wrong,
        }
    }
}

impl Cpus {
    /// A container that the runtime created on CPUs which the kubelet never gave it.
    pub fn placed_by_another<'a>(
        &self,
        known: &'a Known,
        ledger: &CurrentLedger,
    ) -> Option<&'a WorkloadName> {
        let is_placed = |(tracked, pinning): &(&Tracked, &Pinning)| {
            let (value, history) =
                (&tracked.state.cpus.configured, self.node.history(pinning, Resource::Cpus));
            // An older one may have begun on a pool of long ago, which the kubelet would have replaced.
            let is_still_off = pinning.began_off_ledger()
                && tracked.workload.initial(Resource::Cpus) == Some(value)
                && history.standing(value, &ledger.ignored, tracked.state.at) != Standing::Current
                && !matches!(tracked.listing, Listing::PodOnly | Listing::Departed);
            tracked.is_judged()
                && tracked.judge == ledger.authority
                && (is_still_off || (pinning.first_standing == Standing::Never && tracked.was_seen_created()))
        };
        known
            .workloads
            .iter()
            .zip(self.pinnings.values())
            .find(is_placed)
            .map(|(tracked, _)| &**tracked.name())
    }
}
