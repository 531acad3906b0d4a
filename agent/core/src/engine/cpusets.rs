//! What follows from the verdict on a workload's cpuset: a finding, a repair, or a wait.

use std::time::Duration;

use super::findings::Scope;
use super::node::WrongWrite;
use super::repairs::PendingWrite;
use super::verdicts::{Reason, Verdict};
use super::{Effect, Engine};
use crate::model::{Action, CgroupId, CpuSet, Fault, Listing, Mode, Origin, Resource, Role, Time};
use crate::rules::cpu::{self, Cause, Misplacement};

/// For a new cgroup to get its first value, and for hotplug to finish.
pub(super) const SETTLE: Duration = Duration::from_secs(2);
/// The kubelet updates containers one by one. While updates come this close together, its pass goes on.
const PASS_PAUSE: Duration = Duration::from_secs(3);
/// How many times the grace a slow pass may take.
const SLOWEST_PASS: u32 = 4;

impl Engine {
    pub(super) fn judge_cpusets(&mut self, cgroup: CgroupId, now: Time) {
        let (reconciler, pass_ends) = (self.ledger.reconciler, self.pass_ends());
        let Some(seen_at) = self.node.workloads.get(&cgroup).map(|tracked| tracked.state.at) else { return };
        let (known_until, grace) = (self.caught_up.min(seen_at), self.grace_at(seen_at));
        let is_in_pass = known_until < pass_ends;
        for resource in Resource::BOTH {
            self.note_value(cgroup, resource);
            let Some(tracked) = self.node.workloads.get_mut(&cgroup) else { return };
            let placement = tracked.placement_mut(resource);
            placement.undecided = false;
            let is_busy = placement.write_pending.is_some();
            if let Some(at) = placement.history.expire(reconciler, grace, known_until) {
                self.effects.push(Effect::Observe(cgroup, if is_in_pass { at.min(pass_ends) } else { at }));
            }
            // Under doubt, open findings stay open: unchecked is not clean.
            if !is_busy && !self.is_in_doubt(resource) {
                self.judge(cgroup, resource, now);
            }
        }
        self.judge_cpu_health(cgroup, now);
    }

    fn pass_ends(&self) -> Time {
        self.last_update.map_or(Time::ZERO, |at| at + PASS_PAUSE)
    }

    /// The grace of a workload that was last read at this time.
    pub(super) fn grace_at(&self, seen_at: Time) -> Duration {
        let is_in_pass = self.caught_up.min(seen_at) < self.pass_ends();
        self.ledger.grace * if is_in_pass { SLOWEST_PASS } else { 1 }
    }

    fn judge(&mut self, cgroup: CgroupId, resource: Resource, now: Time) {
        let Some(tracked) = self.node.workloads.get(&cgroup) else { return };
        let verdict = self.verdict(tracked, resource);
        let value = Self::value_of(tracked, resource).clone();
        let write = tracked.placement(resource).wrong_write.as_ref();
        match verdict {
            Verdict::Wrong if write.is_some_and(|write| write.value == value) => {}
            // It was undone at once, and can still be judged when the API has been read.
            Verdict::Right | Verdict::Behind(_)
                if write
                    .is_some_and(|write| self.api_predates(write.at) && !self.is_by_client(&write.actor)) =>
            {
                self.effects.push(Effect::ReadApi);
            }
            _ => self.report_passing_write(cgroup, resource, now),
        }
        let mut faults = match verdict {
            Verdict::Wrong | Verdict::Overridden => {
                let Some(faults) =
                    self.judge_wrong(cgroup, resource, matches!(verdict, Verdict::Overridden), now)
                else {
                    return;
                };
                faults
            }
            _ => self.judge_in_order(cgroup, resource, &verdict, &value, now),
        };
        let Some(tracked) = self.node.workloads.get(&cgroup) else { return };
        let placement = tracked.placement(resource);
        if let Some((opponent, until)) = placement.fight.opponent(now) {
            faults.push(cpu::writer_fight(tracked.name(), resource, opponent, placement.restorer.as_ref()));
            self.wake_at(until, Some(cgroup));
        }
        self.findings.set(Scope::Cpuset(cgroup, resource), faults, now);
    }

    fn judge_in_order(
        &mut self,
        cgroup: CgroupId,
        resource: Resource,
        verdict: &Verdict,
        value: &CpuSet,
        now: Time,
    ) -> Vec<Fault> {
        let Some(tracked) = self.node.workloads.get_mut(&cgroup) else { return Vec::new() };
        let effective = tracked.state.cpus.effective.clone();
        let placement = tracked.placement_mut(resource);
        placement.suspect_since = None;
        (placement.ancestor_writer, placement.has_strangers_value) = (None, false);
        if !matches!(verdict, Verdict::Behind(Reason::EarlierValue | Reason::PossibleValue)) {
            self.brake.agrees(resource.into(), cgroup);
        }
        placement.undecided = matches!(verdict, Verdict::Behind(Reason::PossibleValue));
        if resource == Resource::Mems {
            return Vec::new();
        }
        let victims = match verdict {
            Verdict::NotJudged => Vec::new(),
            _ => self.victims(cgroup, &(value & &effective)),
        };
        if matches!(verdict, Verdict::Right) && self.promises.contradictory && !victims.is_empty() {
            // It holds what the ledger says, and the ledger is wrong.
            return self.misplacement(cgroup, resource, (value, false), Cause::Unknown);
        }
        // A double pin that restores an earlier pool looks the same, until the grace is over.
        if matches!(verdict, Verdict::Behind(Reason::EarlierValue))
            && !victims.is_empty()
            && let Some(tracked) = self.node.workloads.get_mut(&cgroup)
        {
            tracked.placement_mut(resource).undecided = true;
        }
        self.set_window(cgroup, victims.into_iter().map(|(owner, _)| owner).collect(), now);
        self.follow_pool_early(cgroup, verdict, now);
        Vec::new()
    }

    /// The faults to report now, or `None` while the verdict or a repair is awaited.
    fn judge_wrong(
        &mut self,
        cgroup: CgroupId,
        resource: Resource,
        overridden: bool,
        now: Time,
    ) -> Option<Vec<Fault>> {
        if !overridden {
            self.node.workloads.get_mut(&cgroup)?.placement_mut(resource).revoke_excuse();
        }
        let tracked = self.node.workloads.get(&cgroup)?;
        let pinned_by = self.first_pinning_due(tracked, resource);
        let passing_ends = self.passing_ends(tracked, resource, overridden);
        let tracked = self.node.workloads.get_mut(&cgroup)?;
        let observed = if overridden {
            &tracked.state.file(resource).effective
        } else {
            Self::value_of(tracked, resource)
        }
        .clone();
        let is_new = tracked.was_seen_created();
        let (seen_at, running_since) = (tracked.state.at, tracked.running_since);
        let placement = tracked.placement_mut(resource);
        let since = *placement.suspect_since.get_or_insert(seen_at);
        let settled_at = match (overridden, &placement.wrong_write) {
            (true, _) if placement.ancestor_writer.is_none() => since + SETTLE,
            (false, None) if placement.delivered.is_none() => {
                pinned_by.max(if is_new { running_since + SETTLE } else { Time::ZERO })
            }
            _ => Time::ZERO,
        }
        .max(passing_ends);
        // A write can fall between the reading of the events and that of the state.
        let awaits_writer = placement.wrong_write.is_none()
            && placement.found.is_none()
            && placement.delivered.as_ref() != Some(&observed)
            && self.caught_up < since;
        let is_early = seen_at < settled_at || awaits_writer;
        let written_at = placement.wrong_write.as_ref().map_or(since, |write| write.at.max(since));
        let unconfirmed = !overridden && self.needs_confirmation(cgroup, resource, &observed, since);
        if is_early || unconfirmed || self.api_predates(written_at.max(settled_at)) {
            self.node.workloads.get_mut(&cgroup)?.placement_mut(resource).undecided = true;
            self.effects.push(match (unconfirmed, is_early) {
                (true, _) => Effect::ConfirmLedger,
                (false, true) => Effect::Observe(cgroup, settled_at),
                (false, false) => Effect::ReadApi,
            });
            return None;
        }

        let tracked = self.node.workloads.get(&cgroup)?;
        let placement = tracked.placement(resource);
        let (file, scope) = (tracked.state.file(resource), Scope::Cpuset(cgroup, resource));
        let parents_writer = placement.ancestor_writer.as_ref().filter(|_| file.configured.is_empty());
        let cause = match (&placement.wrong_write, &placement.last_writer) {
            _ if overridden => Cause::Overridden(placement.ancestor_writer.as_ref(), file.limit.as_deref()),
            (Some(write), _) => Cause::Written(&write.actor),
            (None, Some((actor, _))) if placement.has_strangers_value => Cause::Written(actor),
            _ if placement.delivered.as_ref() == Some(&observed) && placement.found.is_none() => {
                Cause::NeverUpdated
            }
            _ if let Some(actor) = parents_writer => Cause::Written(actor),
            (None, Some((actor, _))) => Cause::Written(actor),
            (None, None) => Cause::Unknown,
        };
        let faults =
            self.misplacement(cgroup, resource, (&observed, placement.is_outer_worse && !overridden), cause);
        let may_be_the_ledgers = match cause {
            Cause::Written(_) => {
                placement.wrong_write.as_ref().is_some_and(|write| write.origin == Origin::Orchestrator)
            }
            Cause::NeverUpdated => true,
            // A value that has changed under watch has a writer, seen or not.
            Cause::Unknown => placement.found.is_some() && !self.was_an_outsiders(cgroup, resource, &faults),
            Cause::Attempted(_) | Cause::Overridden(..) => false,
        };
        let target = self.repair_target(tracked, resource)?;
        // Only widening someone's limit would help, which is done for an owner alone.
        let is_futile =
            overridden && file.holds(&target) && self.needed_by(tracked, resource, &target).is_empty();
        let possible = self.may_act_on(resource)
            && !target.is_empty()
            && !is_futile
            && (resource == Resource::Mems || !target.intersects(&self.node.vacating))
            && placement.fight.opponent(now).is_none();
        let wanted = faults.iter().any(|fault| self.mode_for(fault.rule, tracked) >= Mode::Repair);
        let action = match (possible && !wanted, &placement.wrong_write) {
            (true, Some(WrongWrite { is_refusable: true, .. })) => Action::WouldRefuse,
            (true, _) => Action::WouldRepair,
            (false, _) => Action::None,
        };
        let repairs = possible && wanted && placement.no_write_before <= now;
        if may_be_the_ledgers {
            self.brake.disagrees(resource.into(), cgroup);
            if repairs && !self.brake.admits(resource.into(), cgroup, now) {
                return None;
            }
        }

        let write = self.node.workloads.get_mut(&cgroup)?.placement_mut(resource).wrong_write.as_mut();
        let times = write.map_or(0, |write| std::mem::take(&mut write.unreported));
        if repairs {
            self.request_write(cgroup, resource, PendingWrite { value: target, faults, times: times.max(1) });
            return None;
        }
        let faults: Vec<_> = faults.into_iter().map(|fault| fault.with_action(action)).collect();
        for fault in faults.iter().filter(|_| times > 0) {
            self.findings.strike(scope, fault.clone(), times, now);
        }
        Some(faults)
    }

    /// Whether an earlier run saw who wrote the value that this run has found, and that was not the orchestrator.
    fn was_an_outsiders(&self, cgroup: CgroupId, resource: Resource, faults: &[Fault]) -> bool {
        let blamed = |fault| self.findings.blamed_for(Scope::Cpuset(cgroup, resource), fault);
        !self.brake.holds(resource.into()) && faults.iter().any(|fault| blamed(fault).is_some())
    }

    /// After a failed save the orchestrator hands out pools that its files do not show. So a shared
    /// workload that harms no running owner is called wrong only once the authority has been asked.
    pub(super) fn needs_confirmation(
        &self,
        cgroup: CgroupId,
        resource: Resource,
        value: &CpuSet,
        since: Time,
    ) -> bool {
        let Some(tracked) = self.node.workloads.get(&cgroup) else { return false };
        let is_confirmed = self.ledger.roster.is_none() || self.confirmed_at.is_some_and(|at| at >= since);
        resource == Resource::Cpus
            && !is_confirmed
            && self.own_cpus(&tracked.workload.holder).is_none()
            && (tracked.listing == Listing::Unknown || self.node.victims(cgroup, value, None).is_empty())
    }

    /// With the value goes whether it is that of the cgroup above the runtime's leaf.
    pub(super) fn misplacement(
        &self,
        cgroup: CgroupId,
        resource: Resource,
        (observed, is_outer): (&CpuSet, bool),
        cause: Cause,
    ) -> Vec<Fault> {
        let Some(tracked) = self.node.workloads.get(&cgroup) else { return Vec::new() };
        let Some(range) = tracked.placement(resource).history.current() else { return Vec::new() };
        // The leaf keeps its processes to what it has in common with the cgroup above, if anything.
        let common =
            Some(observed & &tracked.state.cpus.configured).filter(|common| is_outer && !common.is_empty());
        let victims = match resource {
            Resource::Cpus => self.victims(cgroup, common.as_ref().unwrap_or(observed)),
            Resource::Mems => Vec::new(),
        };
        let named = |(owner, cpus)| Some((self.node.workloads.get(&owner)?.name().clone(), cpus));
        let victims: Vec<_> = victims.into_iter().filter_map(named).collect();
        let is_loose = self.limit_of(&tracked.workload.holder).is_some()
            || (self.client().is_some() && !range.is_exact() && tracked.workload.role != Role::InPool);
        let target = is_loose.then(|| self.repair_target(tracked, resource)).flatten();
        let expected = target.as_ref().unwrap_or(range.target());
        Misplacement { workload: tracked.name(), resource, expected, observed, cause, is_outer }
            .faults(&victims)
    }
}
