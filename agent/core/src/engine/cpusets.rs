//! Judging a workload's cpuset as it stands.

use std::time::Duration;

use super::findings::Scope;
use super::history::Standing;
use super::node::Tracked;
use super::repairs::PendingWrite;
use super::{Effect, Engine};
use crate::model::{Action, CgroupId, CpuSet, Fault, Listing, Mode, Request, Resource, Role, Time};
use crate::rules::cpu::{self, Cause, Misplacement};

/// For a new cgroup to get its first value, and for hotplug to finish.
pub(super) const SETTLE: Duration = Duration::from_secs(2);
/// The kubelet updates containers one by one. While updates come this close together, its pass goes on.
const PASS_PAUSE: Duration = Duration::from_secs(3);
/// How many times the grace a slow pass may take.
const SLOWEST_PASS: u32 = 4;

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
    pub(super) fn judge_cpusets(&mut self, cgroup: CgroupId, now: Time) {
        let (reconciler, grace) = (self.ledger.reconciler, self.ledger.grace);
        let pass_ends = self.last_update.map_or(Time::ZERO, |at| at + PASS_PAUSE);
        for resource in Resource::BOTH {
            self.note_value(cgroup, resource);
            let Some(tracked) = self.node.workloads.get_mut(&cgroup) else { return };
            let known_until = self.caught_up.min(tracked.state.at);
            let placement = tracked.placement_mut(resource);
            placement.undecided = false;
            let is_busy = placement.write_pending.is_some();
            let is_in_pass = known_until < pass_ends;
            let grace = if is_in_pass { grace * SLOWEST_PASS } else { grace };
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

    /// What the file asks for. An empty one asks for whatever the parent has.
    pub(super) fn value_of(tracked: &Tracked, resource: Resource) -> &CpuSet {
        let file = tracked.state.file(resource);
        if file.configured.is_empty() { &file.effective } else { &file.configured }
    }

    /// Learns from the state what an event would have told, had there been one.
    fn note_value(&mut self, cgroup: CgroupId, resource: Resource) {
        let ignored = self.ignored_for(resource);
        let Some(tracked) = self.node.workloads.get_mut(&cgroup).filter(|tracked| tracked.is_judged()) else {
            return;
        };
        let (value, at) = (Self::value_of(tracked, resource).clone(), tracked.state.at);
        let is_initial = tracked.workload.initial(resource) == Some(&value);
        let placement = tracked.placement_mut(resource);
        if placement.ours.is_some() || placement.history.current().is_none() {
            return;
        }
        match placement.history.standing(&value, &ignored, at) {
            Standing::Current | Standing::Earlier => placement.deliver(&value, &ignored, at),
            _ if is_initial && placement.delivered.is_none() => placement.delivered = Some(value),
            _ => {}
        }
    }

    fn verdict(&self, tracked: &Tracked, resource: Resource) -> Verdict {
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
        match placement.history.standing(value, &ignored, tracked.state.at) {
            // What comes from above is the pool's fault.
            _ if is_inside && tracked.state.file(resource).configured.is_empty() => Verdict::Right,
            Standing::Current if is_inside => Verdict::Right,
            // With all its CPUs offline it runs on its parent's, which `cpu-offline` reports.
            Standing::Current if range.admits(effective, &ignored) || value.is_subset(&ignored) => {
                Verdict::Right
            }
            Standing::Current => Verdict::Overridden,
            _ if is_left_alone || placement.ours.is_some() => Verdict::Behind(Reason::Lasting),
            Standing::Earlier => Verdict::Behind(Reason::EarlierValue),
            Standing::Possible => Verdict::Behind(Reason::PossibleValue),
            Standing::Never => Verdict::Wrong,
        }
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
        let placement = tracked.placement_mut(resource);
        placement.suspect_since = None;
        placement.ancestor_writer = None;
        placement.undecided = matches!(verdict, Verdict::Behind(Reason::PossibleValue));
        if resource == Resource::Mems {
            return Vec::new();
        }
        let victims = match verdict {
            Verdict::NotJudged => Vec::new(),
            _ => self.victims(cgroup, value),
        };
        if matches!(verdict, Verdict::Right) && self.promises.contradictory && !victims.is_empty() {
            // It holds what the ledger says, and the ledger is wrong.
            return self.misplacement(cgroup, resource, value, Cause::Unknown);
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
        let cause = match (&placement.wrong_write, &placement.last_writer) {
            _ if overridden => Cause::Overridden(placement.ancestor_writer.as_ref()),
            (Some(write), _) => Cause::Written(&write.actor),
            _ if placement.delivered.as_ref() == Some(&observed) && placement.found.is_none() => {
                Cause::NeverUpdated
            }
            (None, Some((actor, _))) => Cause::Written(actor),
            (None, None) => Cause::Unknown,
        };
        let faults = self.misplacement(cgroup, resource, &observed, cause);
        let target = self.repair_target(tracked, resource)?;
        let possible =
            self.may_act_on(resource) && !target.is_empty() && placement.fight.opponent(now).is_none();
        let wanted = faults.iter().any(|fault| self.mode_for(fault.rule, tracked) >= Mode::Repair);
        let (was_written, ready_at) = (placement.wrong_write.is_some(), placement.no_write_before);

        let write = self.node.workloads.get_mut(&cgroup)?.placement_mut(resource).wrong_write.as_mut();
        let times = write.map_or(0, |write| std::mem::take(&mut write.unreported));
        if possible && wanted && ready_at <= now && self.count_action(cgroup, now) {
            self.request_write(cgroup, resource, PendingWrite { value: target, faults, times: times.max(1) });
            return None;
        }
        let action = match (possible && !wanted, was_written) {
            (true, true) => Action::WouldRefuse,
            (true, false) => Action::WouldRepair,
            (false, _) => Action::None,
        };
        let faults: Vec<_> = faults.into_iter().map(|fault| fault.with_action(action)).collect();
        for fault in faults.iter().filter(|_| times > 0) {
            self.findings.strike(Scope::Cpuset(cgroup, resource), fault.clone(), times, now);
        }
        Some(faults)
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

    pub(super) fn misplacement(
        &self,
        cgroup: CgroupId,
        resource: Resource,
        observed: &CpuSet,
        cause: Cause,
    ) -> Vec<Fault> {
        let Some(tracked) = self.node.workloads.get(&cgroup) else { return Vec::new() };
        let Some(range) = tracked.placement(resource).history.current() else { return Vec::new() };
        let victims = match resource {
            Resource::Cpus => self.victims(cgroup, observed),
            Resource::Mems => Vec::new(),
        };
        let named = |(owner, cpus)| Some((self.node.workloads.get(&owner)?.name().clone(), cpus));
        let victims: Vec<_> = victims.into_iter().filter_map(named).collect();
        let is_loose = self.limit_of(&tracked.workload.holder).is_some()
            || (self.client().is_some() && !range.is_exact() && tracked.workload.role != Role::InPool);
        let target = is_loose.then(|| self.repair_target(tracked, resource)).flatten();
        let expected = target.as_ref().unwrap_or(range.target());
        Misplacement { workload: tracked.name(), resource, expected, observed, cause }.faults(&victims)
    }

    fn judge_cpu_health(&mut self, cgroup: CgroupId, now: Time) {
        let Some(tracked) = self.node.workloads.get(&cgroup).filter(|_| !self.is_in_doubt(Resource::Cpus))
        else {
            return;
        };
        let (name, holder, effective) =
            (tracked.name(), &tracked.workload.holder, &tracked.state.cpus.effective);
        let mut faults = Vec::new();
        if tracked.is_judged() {
            match (self.own_cpus(holder), self.entitled.get(holder)) {
                (Some(given), _) => faults.extend(cpu::offline(name, given, &self.node.online, effective)),
                (None, Some(had)) if self.is_still_expected(tracked) => {
                    faults.push(cpu::entitlement_lost(name, had, effective))
                }
                (None, None)
                    if self.ledger.roster.is_some()
                        && self.ledger.api.is_none()
                        && self.is_still_expected(tracked) =>
                {
                    let fault = match (self.request_of(holder), tracked.workload.whole_cpus) {
                        (Some(Request { exclusive_cpus: 0, .. }), _) | (None, None) => None,
                        (Some(spec), _) => Some(cpu::entitled_by_spec(name, spec.exclusive_cpus, effective)),
                        (None, Some(count)) => Some(cpu::never_seen_exclusive(name, count, effective)),
                    };
                    faults.extend(fault.filter(|_| self.may_act_on(Resource::Cpus)));
                }
                _ => {}
            }
            let affinity = tracked.state.inherited_affinity.as_ref();
            faults.extend(affinity.map(|affinity| cpu::affinity_narrowed(name, effective, affinity)));
        }
        self.findings.set(Scope::CpuHealth(cgroup), faults, now);
    }

    /// Whether a workload whose entry has gone ought to have one, as opposed to being on its way out.
    fn is_still_expected(&self, tracked: &Tracked) -> bool {
        if let Some(api) = &self.ledger.api {
            let holder = &tracked.workload.holder;
            return api.groups.contains(&holder.group) && !self.is_disputed(holder);
        }
        match &self.ledger.roster {
            Some(_) => self.ledger_confirmed && tracked.listing == Listing::Listed { has_cpus: false },
            // With no kubelet to ask, CPUs that went to another pod mean a forced deletion.
            None => self
                .entitled
                .get(&tracked.workload.holder)
                .is_some_and(|had| !had.intersects(&self.node.exclusive)),
        }
    }
}
