//! How a workload's cpuset stands to its promise.

use super::Engine;
use super::history::Standing;
use super::node::Tracked;
use crate::model::{CgroupId, CpuSet, Listing, Resource, Role};

pub(super) enum Verdict {
    /// There is nothing to compare with, or nothing running.
    NotJudged,
    Right,
    /// Not what the ledger says now, for a legitimate reason.
    Behind(Reason),
    /// The file is right and its effect is not.
    Overridden,
    Wrong,
}

#[derive(Clone, Copy)]
pub(super) enum Reason {
    /// No update is to come: the orchestrator leaves it alone, or the value is allocguard's own.
    Lasting,
    EarlierValue,
    /// A value that the ledger may have held while nobody looked.
    PossibleValue,
}

impl Engine {
    /// What the file asks for. An empty one asks for whatever the parent has.
    pub(super) fn value_of(tracked: &Tracked, resource: Resource) -> &CpuSet {
        let file = tracked.state.file(resource);
        match &file.outer {
            Some(outer) if tracked.placement(resource).is_outer_worse => outer,
            _ if file.configured.is_empty() => &file.effective,
            _ => &file.configured,
        }
    }

    /// Of a workload's two files, the one that is further from the promise stands for both.
    fn choose_file(tracked: &mut Tracked, resource: Resource, ignored: &CpuSet) {
        let (file, placement) = (tracked.state.file(resource), tracked.placement(resource));
        let distance = |value: &CpuSet| {
            let was_wrong = placement.wrong_write.as_ref().is_some_and(|write| write.value == *value);
            (was_wrong, placement.history.standing(value, ignored, tracked.state.at))
        };
        let is_worse = file.outer.as_ref().is_some_and(|outer| distance(outer) > distance(&file.configured));
        tracked.placement_mut(resource).is_outer_worse = is_worse;
    }

    /// Learns from the state what an event would have told, had there been one.
    pub(super) fn note_value(&mut self, cgroup: CgroupId, resource: Resource) {
        let ignored = self.ignored_for(resource);
        let Some(tracked) = self.node.workloads.get_mut(&cgroup).filter(|tracked| tracked.is_judged()) else {
            return;
        };
        Self::choose_file(tracked, resource, &ignored);
        let (value, at) = (Self::value_of(tracked, resource).clone(), tracked.state.at);
        let is_initial = tracked.workload.initial(resource) == Some(&value);
        let placement = tracked.placement_mut(resource);
        if placement.ours.is_some() || placement.history.current().is_none() || placement.is_strangers(&value)
        {
            return;
        }
        match placement.history.standing(&value, &ignored, at) {
            Standing::Current | Standing::Earlier => placement.deliver(&value, &ignored, at),
            _ if is_initial && placement.delivered.is_none() => placement.delivered = Some(value),
            _ => {}
        }
    }

    pub(super) fn verdict(&self, tracked: &Tracked, resource: Resource) -> Verdict {
        let placement = tracked.placement(resource);
        let is_disputed = resource == Resource::Cpus && self.is_unsettled(&tracked.workload.holder);
        let Some(range) = placement.history.current().filter(|_| tracked.is_judged() && !is_disputed) else {
            return Verdict::NotJudged;
        };
        let (value, effective) = (Self::value_of(tracked, resource), &tracked.state.file(resource).effective);
        let ignored = self.ignored_for(resource);
        // The kubelet updates neither ephemeral containers nor those of deleted pods.
        let is_left_alone = match tracked.listing {
            Listing::PodOnly => placement.delivered.as_ref() == Some(value),
            Listing::Departed => placement.delivered.as_ref() == Some(value) || placement.found.is_some(),
            _ => false,
        };
        let is_inside = tracked.workload.role == Role::InPool;
        // No grace is a stranger's.
        if placement.is_strangers(value) && self.has_own_writers() && !range.surely_admits(value, &ignored) {
            return Verdict::Wrong;
        }
        // A limit or a partition that leaves a shared workload part of the pool breaks no promise.
        let is_in_effect = || {
            range.admits(effective, &ignored)
                || (self.needed_by(tracked, resource, value).is_subset(effective)
                    && !effective.is_empty()
                    && (effective - &ignored).is_subset(&range.most))
        };
        let is_all_that_fits = || {
            let file = tracked.state.file(resource);
            file.ceiling.is_some()
                && self.own_cpus(&tracked.workload.holder).is_none()
                && file.fitted(&range.least) == *value
        };
        match placement.history.standing(value, &ignored, tracked.state.at) {
            // What comes from above is the pool's fault.
            _ if is_inside && tracked.state.file(resource).configured.is_empty() => Verdict::Right,
            Standing::Current if is_inside => Verdict::Right,
            // With all its CPUs offline it runs on its parent's, which `cpu-offline` reports.
            Standing::Current if is_in_effect() || value.is_subset(&ignored) => Verdict::Right,
            Standing::Current => Verdict::Overridden,
            _ if is_all_that_fits() => Verdict::Right,
            _ if is_left_alone || placement.ours.as_ref() == Some(value) => Verdict::Behind(Reason::Lasting),
            Standing::Earlier => Verdict::Behind(Reason::EarlierValue),
            Standing::Possible => Verdict::Behind(Reason::PossibleValue),
            Standing::Never => Verdict::Wrong,
        }
    }
}
