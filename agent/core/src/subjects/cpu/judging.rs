//! What follows from the verdict on a workload's cpuset: a finding, a repair, or a wait.

use std::time::Duration;

use super::case::{Case, CaseMut};
use super::repairs::PendingWrite;
use super::rules::{self, Cause, Misplacement};
use super::verdicts::{Reason, Verdict};
use crate::findings::Scope;
use crate::ledger::PASSING;
use crate::messages::Effect;
use crate::model::{
    Action, Actor, CpuSet, Ending, Fault, Listing, Mode, Origin, Reconciler, Resource, Role, Rule, Time,
};
use crate::workloads::SETTLE;

/// The kubelet updates containers one by one. While updates come this close together, its pass goes on.
const PASS_PAUSE: Duration = Duration::from_secs(3);
/// How many times the grace a slow pass may take.
const SLOWEST_PASS: u32 = 4;

/// What has ended a fault that was neither refused nor repaired. The workload is on `effective` now, and `writers` are the last
/// to have written to its cgroup and to one above.
fn ending(fault: &Fault, effective: &CpuSet, writers: [Option<&Actor>; 2]) -> (Ending, Option<Actor>) {
    if fault.observed == Some(effective.list()) {
        return (Ending::AllocationChange, None);
    }
    let broken_at = fault.actor.as_ref().and_then(|actor| actor.acted_at);
    let later = writers.into_iter().flatten().filter(|writer| broken_at < writer.acted_at);
    (Ending::Write, later.max_by_key(|writer| writer.acted_at).cloned())
}

impl CaseMut<'_> {
    pub fn judge_cpusets(&mut self) {
        let (case, ledger) = (self.case(), self.ledger);
        let (known_until, grace, pass_ends) = (case.known_until(), case.grace(), case.pass_ends());
        for resource in Resource::BOTH {
            self.note_value(resource);
            let is_in_doubt = self.case().is_in_doubt(resource);
            let placement = self.pinning.placement_mut(resource);
            placement.undecided = false;
            if let Some(at) = placement.history.expire(ledger.reconciler, grace, known_until) {
                let at = pass_ends.map_or(at, |end| at.min(end));
                self.out.effects.push(Effect::Observe(self.tracked.cgroup, at));
            }
            // Under doubt, open findings stay open: unchecked is not clean.
            if placement.write_pending.is_none() && !is_in_doubt {
                self.judge(resource);
            }
        }
    }

    fn judge(&mut self, resource: Resource) {
        let (ledger, cgroup, now) = (self.ledger, self.tracked.cgroup, self.known.now);
        let (verdict, value) = (self.case().verdict(resource), self.case().value(resource).clone());
        let write = self.pinning.placement(resource).wrong_write.as_ref();
        match verdict {
            Verdict::Wrong if write.is_some_and(|write| write.value == value) => {}
            // It was undone at once, and can still be judged when the API has been read.
            Verdict::Right | Verdict::Behind(_)
                if write.is_some_and(|write| {
                    ledger.api_predates(write.at) && !ledger.is_by_runner(&write.actor)
                }) =>
            {
                self.out.effects.push(Effect::ReadApi(ledger.authority));
            }
            _ => self.report_passing_write(resource),
        }
        let ancestor_writer = self.pinning.placement(resource).ancestor_writer.clone();
        let faults = match verdict {
            Verdict::Wrong => self.judge_wrong(resource, false),
            Verdict::Overridden => self.judge_wrong(resource, true),
            _ => Some(self.judge_in_order(resource, &verdict, &value)),
        };
        let Some(mut faults) = faults else { return };
        let placement = self.pinning.placement(resource);
        if let Some((opponent, until)) = placement.fight.opponent(now) {
            faults.push(rules::writer_fight(
                self.tracked.name(),
                resource,
                opponent,
                placement.restorer.as_deref(),
            ));
            self.out.worklist.add_at(until, cgroup);
        }
        let (scope, effective) =
            (Scope::Cpuset(cgroup, resource), &self.tracked.state.file(resource).effective);
        let is_still_wrong = faults.iter().any(|fault| fault.rule != Rule::WriterFight);
        self.out.findings.set(scope, faults, now);
        let last_writer = placement.last_writer.as_ref().filter(|(_, was_right)| *was_right);
        let writers = [last_writer.map(|(writer, _)| &**writer), ancestor_writer.as_deref()];
        self.out.findings.explain_ends(scope, |fault| match self.tracked.state.running {
            false => (Ending::WorkloadEnd, None),
            // One fault has only turned into another.
            true if (is_still_wrong && fault.observed != Some(effective.list()))
                || fault.rule == Rule::WriterFight =>
            {
                (Ending::Recovery, None)
            }
            true => ending(fault, effective, writers),
        });
    }

    fn judge_in_order(&mut self, resource: Resource, verdict: &Verdict, value: &CpuSet) -> Vec<Fault> {
        let (known, tracked, placement) = (self.known, self.tracked, self.pinning.placement_mut(resource));
        placement.suspect_since = None;
        (placement.ancestor_writer, placement.has_strangers_value) = (None, false);
        if !matches!(verdict, Verdict::Behind(Reason::EarlierValue | Reason::PossibleValue)) {
            self.out.safety.brake.agrees(resource.into(), tracked.cgroup);
        }
        placement.undecided = matches!(verdict, Verdict::Behind(Reason::PossibleValue));
        if resource == Resource::Mems {
            return Vec::new();
        }
        // An overlap of two ledgers has a finding of its own, and no update will end it.
        let reach = &(value & &tracked.state.cpus.effective) - &known.ledgers.contested;
        let victims = match verdict {
            Verdict::NotJudged => Vec::new(),
            _ => self.node.victims(known, tracked, &reach),
        };
        if matches!(verdict, Verdict::Right) && self.ledger.is_contradictory && !victims.is_empty() {
            // It holds what the ledger says, and the ledger is wrong.
            return self.case().misplacement(resource, (value, false), Cause::Unknown);
        }
        // A double pin that restores an earlier pool looks the same, until the grace is over.
        placement.undecided |=
            matches!(verdict, Verdict::Behind(Reason::EarlierValue)) && !victims.is_empty();
        let owners = victims.into_iter().map(|(owner, _)| owner).collect();
        self.node.windows.set(known, self.out, tracked.cgroup, owners);
        self.follow_pool_early(verdict);
        Vec::new()
    }

    /// What has to happen before a value that looks wrong can be called so, if anything.
    fn awaited(&mut self, resource: Resource, observed: &CpuSet, is_overridden: bool) -> Option<Effect> {
        let (known, tracked) = (self.known, self.tracked);
        let since = *self.pinning.placement_mut(resource).suspect_since.get_or_insert(tracked.state.at);
        let (case, placement) = (self.case(), self.pinning.placement(resource));
        let settled_at = match (is_overridden, &placement.wrong_write) {
            (true, _) if placement.ancestor_writer.is_none() => since + SETTLE,
            (false, None) if placement.delivered.is_none() => case.first_value_due(resource),
            _ => Time::ZERO,
        }
        .max(case.passing_ends(resource, is_overridden, since));
        // A write can fall between the reading of the events and that of the state.
        let awaits_writer = placement.wrong_write.is_none()
            && placement.found.is_none()
            && placement.delivered.as_ref() != Some(observed)
            && known.caught_up < since;
        let written_at = placement.wrong_write.as_ref().map_or(since, |write| write.at.max(since));
        if !is_overridden && case.needs_confirmation(resource, observed, since) {
            Some(Effect::ConfirmLedger)
        } else if tracked.state.at < settled_at || awaits_writer {
            Some(Effect::Observe(tracked.cgroup, settled_at))
        } else {
            // An overlay may just have claimed the workload, and had the runtime move it.
            let is_runtimes =
                placement.wrong_write.as_ref().is_some_and(|write| write.origin != Origin::Stranger);
            let ledger =
                known.ledgers.overlay_on(tracked.judge).filter(|_| is_runtimes).unwrap_or(self.ledger);
            ledger.api_predates(written_at.max(settled_at)).then_some(Effect::ReadApi(ledger.authority))
        }
    }

    /// The faults to report now, or `None` while the verdict or a repair is awaited.
    fn judge_wrong(&mut self, resource: Resource, is_overridden: bool) -> Option<Vec<Fault>> {
        let (cgroup, file, now) = (self.tracked.cgroup, self.tracked.state.file(resource), self.known.now);
        let observed = if is_overridden { &file.effective } else { self.case().value(resource) }.clone();
        if !is_overridden {
            self.pinning.placement_mut(resource).revoke_excuse(&observed);
        }
        if let Some(effect) = self.awaited(resource, &observed, is_overridden) {
            self.pinning.placement_mut(resource).undecided = true;
            self.out.effects.push(effect);
            return None;
        }

        let (case, placement) = (self.case(), self.pinning.placement(resource));
        let cause = case.cause(resource, &observed, is_overridden);
        let faults =
            case.misplacement(resource, (&observed, placement.is_outer_worse && !is_overridden), cause);
        let may_be_the_ledgers = match cause {
            Cause::Written(_) => {
                placement.wrong_write.as_ref().is_some_and(|write| write.origin == Origin::Orchestrator)
            }
            Cause::NeverUpdated => true,
            // A value that has changed under watch has a writer, seen or not.
            Cause::Unknown => placement.found.is_some() && !self.was_an_outsiders(resource, &faults),
            Cause::Attempted(_) | Cause::Overridden(..) => false,
        };
        let target = case.repair_target(resource)?;
        // Only widening someone's limit would help, which is done for an owner alone.
        let is_futile = is_overridden && file.holds(&target) && case.needed(resource, &target).is_empty();
        let possible = case.may_act_on(resource)
            && !target.is_empty()
            && !is_futile
            && (resource == Resource::Mems || case.may_be_moved_to(&target))
            && placement.fight.opponent(now).is_none();
        let wanted = faults.iter().any(|fault| case.mode_of(fault.rule) >= Mode::Repair);
        // A fight stops repairs, and no refusal.
        let is_refusable = placement.wrong_write.as_ref().is_some_and(|write| write.is_refusable)
            && (possible || (placement.fight.opponent(now).is_some() && case.may_act_on(resource)));
        let enforces = faults.iter().any(|fault| case.mode_of(fault.rule) == Mode::Enforce);
        let action = match (possible, wanted) {
            (true, true) => Action::None,
            _ if is_refusable && !enforces => Action::WouldRefuse,
            (true, false) => Action::WouldRepair,
            (false, _) => Action::None,
        };
        let repairs = possible && wanted && placement.no_write_before <= now;
        if may_be_the_ledgers {
            self.out.safety.brake.disagrees(self.part(resource), cgroup);
            if repairs && !self.out.safety.brake.admits(self.part(resource), cgroup, now) {
                return None;
            }
        }

        let write = self.pinning.placement_mut(resource).wrong_write.as_mut();
        let times = write.map_or(0, |write| std::mem::take(&mut write.unreported));
        if repairs {
            self.request_write(resource, PendingWrite { value: target, faults, times: times.max(1) });
            return None;
        }
        let faults: Vec<_> = faults.into_iter().map(|fault| fault.with_action(action)).collect();
        faults.iter().filter(|_| times > 0).for_each(|fault| self.strike(resource, fault.clone(), times));
        Some(faults)
    }

    /// Whether an earlier run saw who wrote the value that this run has found, and that was not the orchestrator.
    fn was_an_outsiders(&self, resource: Resource, faults: &[Fault]) -> bool {
        let blamed =
            |fault| self.out.findings.blamed_for(Scope::Cpuset(self.tracked.cgroup, resource), fault);
        !self.out.safety.brake.holds(self.part(resource))
            && faults.iter().any(|fault| blamed(fault).is_some())
    }
}

impl<'a> Case<'a> {
    /// Up to this time, both the workload's events and its state are known.
    fn known_until(self) -> Time {
        self.known.caught_up.min(self.tracked.state.at)
    }

    /// When the kubelet's pass over the containers is over, if one is going on.
    pub(super) fn pass_ends(self) -> Option<Time> {
        // A pool's member is not read again, and leaves the pool with any write.
        let pooled_until = self.pinning.pool.map_or(self.pinning.left_pool_at, |_| self.known.caught_up);
        let known_until = self.known_until().max(pooled_until);
        Some(self.node.promises.get(&self.tracked.judge)?.last_update? + PASS_PAUSE)
            .filter(|end| known_until < *end)
    }

    pub(super) fn grace(self) -> Duration {
        self.ledger.grace * if self.pass_ends().is_some() { SLOWEST_PASS } else { 1 }
    }

    /// Nobody is moved onto CPUs that an owner has yet to leave, or about which two authorities disagree.
    fn may_be_moved_to(self, target: &CpuSet) -> bool {
        !target.intersects(&self.node.vacating)
            && (target & &self.known.ledgers.contested).is_subset(&self.tracked.state.cpus.effective)
    }

    /// Until when a new workload may be without its first value. Without its NRI plugin, Koordinator
    /// pins a container only after its start.
    fn first_value_due(self, resource: Resource) -> Time {
        let Self { known, tracked, .. } = self;
        let created_at = tracked.workload.created_at;
        let has_missed_a_plugin = known.plugin_away_since.is_some_and(|since| since < created_at);
        let is_pinned_later =
            resource == Resource::Cpus && !self.ledger.terms.pins_at_creation && !has_missed_a_plugin;
        let pinned_by = is_pinned_later.then(|| created_at + self.ledger.grace);
        pinned_by.max(tracked.was_seen_created().then(|| tracked.running_since + SETTLE)).unwrap_or_default()
    }

    /// Until when a value that has looked wrong `since` may be a passing state of the task runner's. Another writer's never is.
    fn passing_ends(self, resource: Resource, is_overridden: bool, since: Time) -> Time {
        let (ledger, placement) = (self.ledger, self.pinning.placement(resource));
        let write = placement.wrong_write.as_ref();
        let writer = if is_overridden {
            placement.ancestor_writer.as_deref()
        } else {
            write.map(|write| &write.actor).or(placement.emptied_by.as_deref())
        };
        if ledger.runner().is_none() || writer.is_some_and(|writer| !ledger.is_by_runner(writer)) {
            return Time::ZERO;
        }
        let back_since = match ledger.reconciler {
            Reconciler::UpSince(since) => since,
            Reconciler::Down => self.tracked.state.at,
        };
        since.max(back_since).max(write.map_or(Time::ZERO, |write| write.at)) + PASSING
    }

    /// After a failed save the orchestrator hands out pools that its files do not show. So a shared
    /// workload that harms no running owner is called wrong only once the authority has been asked.
    pub(super) fn needs_confirmation(self, resource: Resource, value: &CpuSet, since: Time) -> bool {
        let Self { known, tracked, .. } = self;
        let is_confirmed = self.ledger.roster.is_none()
            || self.ledger.confirmation.confirmed_at.is_some_and(|at| at >= since);
        resource == Resource::Cpus
            && !is_confirmed
            && self.own_cpus().is_none()
            && (tracked.listing == Listing::Unknown
                || self.node.owners_in(known, tracked, value, None).is_empty())
    }

    fn cause(self, resource: Resource, observed: &CpuSet, is_overridden: bool) -> Cause<'a> {
        let (file, placement) = (self.tracked.state.file(resource), self.pinning.placement(resource));
        let parents_writer = placement.ancestor_writer.as_deref().filter(|_| file.configured.is_empty());
        match (&placement.wrong_write, &placement.last_writer) {
            _ if is_overridden => {
                Cause::Overridden(placement.ancestor_writer.as_deref(), file.limit.as_deref())
            }
            (Some(write), _) => Cause::Written(&write.actor),
            (None, Some((actor, _))) if placement.has_strangers_value => Cause::Written(actor),
            _ if placement.delivered.as_ref() == Some(observed) && placement.found.is_none() => {
                Cause::NeverUpdated
            }
            _ if let Some(actor) = parents_writer => Cause::Written(actor),
            // The last write that was seen gave it another value, so the event of this one was missed.
            (None, Some((_, true)))
                if !file.configured.is_empty()
                    && placement.delivered.as_ref().is_some_and(|given| *given != file.configured) =>
            {
                Cause::Unknown
            }
            (None, Some((actor, _))) => Cause::Written(actor),
            (None, None) => Cause::Unknown,
        }
    }

    /// `is_outer` says that the value is that of the cgroup above the runtime's leaf.
    pub(super) fn misplacement(
        self,
        resource: Resource,
        (observed, is_outer): (&CpuSet, bool),
        cause: Cause,
    ) -> Vec<Fault> {
        let Self { known, tracked, .. } = self;
        let Some(range) = self.history(resource).current() else { return Vec::new() };
        // The leaf keeps its processes to what it has in common with the cgroup above, if anything.
        let common =
            Some(observed & &tracked.state.cpus.configured).filter(|common| is_outer && !common.is_empty());
        let victims = match resource {
            Resource::Cpus => self.node.victims(known, tracked, common.as_ref().unwrap_or(observed)),
            Resource::Mems => Vec::new(),
        };
        let named = |(owner, cpus)| Some((known.workloads.get(owner)?.name().clone(), cpus));
        let victims: Vec<_> = victims.into_iter().filter_map(named).collect();
        let is_loose = self.ledger.limit_of(tracked.holder()).is_some()
            || (resource == Resource::Mems && !range.is_exact())
            || (self.ledger.runner().is_some() && !range.is_exact() && tracked.workload.role != Role::InPool);
        let target = is_loose.then(|| self.repair_target(resource)).flatten();
        let expected = target.as_ref().unwrap_or(range.target());
        Misplacement { workload: tracked.name(), resource, expected, observed, cause, is_outer }
            .faults(&victims)
    }
}
