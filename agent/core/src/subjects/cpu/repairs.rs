//! allocguard's own cpuset writes: choosing their values, asking for them, and taking in their results.

use std::time::Duration;

use super::Cpus;
use super::case::{Case, CaseMut};
use super::verdicts::Verdict;
use crate::decisions::Decisions;
use crate::known::Known;
use crate::messages::{Effect, Purpose};
use crate::model::{
    Action, CgroupId, CgroupState, CpuSet, CpusetFile, Event, EventKind, Fault, FileChange, Listing, Mode,
    Resource, Role, Rule, Time,
};
use crate::safety::Matter;
use crate::workloads::Tracked;

const RETRY_FAILED_WRITE: Duration = Duration::from_secs(30);

/// A write that has been asked for, with the faults that it is to end.
pub struct PendingWrite {
    pub value: CpuSet,
    pub faults: Vec<Fault>,
    pub times: u64,
}

impl Case<'_> {
    /// The value that a repair writes.
    pub(super) fn repair_target(self, resource: Resource) -> Option<CpuSet> {
        let Self { ledger, known: Known { online, .. }, tracked, .. } = self;
        let placement = self.pinning.placement(resource);
        let range = self.history(resource).current()?;
        if resource == Resource::Mems {
            let placed =
                placement.delivered.as_ref().filter(|placed| range.admits(placed, &CpuSet::default()));
            return Some(placed.cloned().unwrap_or_else(|| range.sure()));
        }
        if ledger.runner().is_some() && !range.is_exact() || tracked.workload.role == Role::InPool {
            return Some(&self.with_own_shared_cpus(&self.runners_value()?) & online);
        }
        // Its promise is only a limit, and it was placed within that for a reason.
        let placed = (placement.delivered.as_ref()).filter(|placed| {
            tracked.workload.role == Role::SelfPlaced && range.admits(placed, &ledger.ignored)
        });
        // So was one with a limit of its own, and no record has that place.
        let limited = ledger.limit_of(tracked.holder()).map(|limit| {
            let kept = placement.delivered.as_ref().map(|delivered| delivered & &range.most);
            let kept = kept.filter(|kept| !kept.is_empty());
            &limit.least | &kept.unwrap_or_else(|| &limit.usual - &self.cpus_in_doubt())
        });
        let target =
            &self.with_own_shared_cpus(placed.or(limited.as_ref()).unwrap_or(range.target())) & online;
        Some(match self.own_cpus() {
            Some(_) => target,
            None => tracked.state.cpus.fitted(&(&target - &self.node.vacating)),
        })
    }

    /// Where the groups run whose records cannot be read. Those may be CPUs of their own.
    fn cpus_in_doubt(self) -> CpuSet {
        let members = self.ledger.groups_in_doubt().flat_map(|group| self.known.workloads.members(group));
        CpuSet::union_of(members.filter(|one| one.is_judged()).map(|one| &one.state.cpus.effective))
    }

    /// What the task runner would write. Of the CPUs that it may be withholding, a workload keeps those that it had.
    fn runners_value(self) -> Option<CpuSet> {
        if self.tracked.workload.role == Role::InPool {
            // Like the empty value, which is never written, this leaves it to the pool's cgroup.
            return Some(self.known.online.clone());
        }
        let cpus = self.ledger.last_cpus()?;
        let kept = &cpus.pool - &(&cpus.withheld - self.cpus_before());
        let pool = if kept.is_empty() { &cpus.pool } else { &kept };
        Some(CpuSet::union_of(self.own_cpus().into_iter().chain([pool])))
    }

    fn cpus_before(&self) -> &CpuSet {
        self.pinning
            .placement(Resource::Cpus)
            .delivered
            .as_ref()
            .unwrap_or_else(|| self.value(Resource::Cpus))
    }

    /// The ledger has no say over CPUs that are shared on purpose, so a workload keeps those that it had.
    fn with_own_shared_cpus(self, promised: &CpuSet) -> CpuSet {
        promised | &(self.cpus_before() & &self.known.settings.shared_cpus)
    }

    /// The part of a repair's value that has to take effect. Of shared CPUs, any part will do.
    pub fn needed(self, resource: Resource, value: &CpuSet) -> CpuSet {
        match (resource, self.own_cpus()) {
            (Resource::Mems, _) => value.clone(),
            (Resource::Cpus, Some(own)) => &(own & value) - &self.ledger.ignored,
            (Resource::Cpus, None) => CpuSet::default(),
        }
    }

    /// The values that systemd may hold for this cgroup, the one to set first. `None` if it is to be left alone.
    pub fn unit_values(self, resource: Resource, now: Time) -> Option<Vec<CpuSet>> {
        let promised = self.history(resource).open(now).map(|range| range.target().clone());
        let target = self.repair_target(resource).filter(|target| !target.is_empty());
        (self.may_act_on(resource) && !self.safety.is_disarmed)
            .then(|| target.into_iter().chain(promised).collect())
    }

    /// The pool to write ahead of the orchestrator, or the value that undoes such a write, if either is called for.
    pub(super) fn early_value(self, verdict: &Verdict) -> Option<CpuSet> {
        let Self { known, ledger, tracked, .. } = self;
        let (placement, cpus) = (self.pinning.placement(Resource::Cpus), ledger.cpus.usable()?);
        // An API's orchestrator moves shared workloads in ways of its own.
        if tracked.workload.role != Role::Ordinary
            || ledger.api.is_some()
            || matches!(verdict, Verdict::NotJudged)
            || known.now < placement.no_write_before
            || !ledger.is_sound(tracked.holder(), Resource::Cpus)
            || self.is_entitled()
        {
            return None;
        }
        let value = self.value(Resource::Cpus);
        let repairs = |rule| {
            self.mode_of(rule) >= Mode::Repair && !self.safety.brake.holds((tracked.judge, Matter::Cpus))
        };
        // A deleted pod's container may be on CPUs that were its own.
        let covers_exclusive = matches!(verdict, Verdict::Behind(_))
            && (value - &ledger.ignored).intersects(&ledger.exclusive)
            && (tracked.listing != Listing::Departed || placement.found.is_none());
        let pool = || {
            let free = &(&cpus.pool & &known.online) - &self.node.vacating;
            tracked.state.cpus.fitted(&self.with_own_shared_cpus(&free))
        };
        let target = match placement.ours.is_some() {
            // To undo a repair would only call for the next.
            true if repairs(Rule::CpuDoublePin) || repairs(Rule::CpuDrift) => pool(),
            true => placement.delivered.clone().unwrap_or_else(pool),
            false if covers_exclusive && known.settings.narrow_early && repairs(Rule::CpuDoublePin) => pool(),
            false => return None,
        };
        Some(target).filter(|target| target != value && !target.is_empty())
    }
}

impl CaseMut<'_> {
    /// Closes the window in which a shared workload still covers newly exclusive CPUs. From then on the
    /// workload follows the pool, since the kubelet sends nothing when the pool returns to what it last sent.
    pub fn follow_pool_early(&mut self, verdict: &Verdict) {
        let Some(value) = self.case().early_value(verdict) else { return };
        // An orchestrator is about to do the same. Behind a ledger file there may be only a typing error.
        if self.ledger.has_own_writers()
            || self.out.safety.brake.admits(self.part(Resource::Cpus), self.tracked.cgroup, self.known.now)
        {
            self.request_write(Resource::Cpus, PendingWrite { value, faults: Vec::new(), times: 0 });
        }
    }

    pub fn request_write(&mut self, resource: Resource, write: PendingWrite) {
        let purpose = if write.faults.is_empty() { Purpose::FollowPool } else { Purpose::Repair };
        self.out.effects.push(Effect::Write {
            cgroup: self.tracked.cgroup,
            resource,
            value: write.value.clone(),
            purpose,
        });
        self.pinning.placement_mut(resource).write_pending = Some(write);
    }

    /// `file` is what was read back, if the write went through.
    fn on_wrote(
        &mut self,
        resource: Resource,
        write: PendingWrite,
        file: Option<&CpusetFile>,
        obstacle: Option<String>,
    ) {
        let (ledger, tracked, now) = (self.ledger, self.tracked, self.known.now);
        let (cgroup, PendingWrite { value, faults, times }) = (tracked.cgroup, write);
        let (needed, is_entitled) = (self.case().needed(resource, &value), self.case().is_entitled());
        let (is_repair, placement) = (!faults.is_empty(), self.pinning.placement_mut(resource));
        let is_inside = tracked.workload.role == Role::InPool;
        let is_limit = placement.history.current().is_some_and(|range| range.least.is_empty());
        let stuck = file.is_some_and(|file| file.holds(&value));
        let took_effect = file.is_some_and(|file| {
            needed.is_subset(&file.effective)
                && (&file.effective - &ledger.ignored_for(resource)).is_subset(&value)
        });
        let is_within = |file: &CpusetFile| {
            !file.configured.is_empty() && (&file.configured | &file.effective).is_subset(&value)
        };
        let verified = (stuck && (took_effect || is_inside || !is_repair))
            || (is_repair && is_limit && file.is_some_and(is_within));
        // A different value in the read-back is another writer's, which is judged next like any other.
        if file.is_none() || (stuck && !verified) {
            placement.no_write_before = now + RETRY_FAILED_WRITE;
            self.out.worklist.add_at(placement.no_write_before, cgroup);
        }
        if file.is_some() {
            // Whatever is wrong from here on is a new write's doing, whose event is to be waited for.
            (placement.wrong_write, placement.suspect_since, placement.has_strangers_value) =
                (None, None, false);
            (placement.restorer, placement.emptied_by, placement.excused_write) = (None, None, None);
            placement.last_writer = placement.last_writer.take().map(|(actor, _)| (actor, true));
            let follows_pool = resource == Resource::Cpus
                && !is_entitled
                && ledger.api.is_none()
                && ledger.cpus.usable().is_some_and(|cpus| !cpus.pool_is_a_limit);
            placement.own_write = follows_pool.then(|| (now, value.clone()));
            // What a first narrowing replaces is the orchestrator's, even if the event of that write is still to come.
            let may_differ = placement.delivered.as_ref() != Some(&value)
                || placement.may_have_missed_an_update
                || (!is_repair && placement.ours.is_none());
            placement.ours = (follows_pool && may_differ).then(|| value.clone());
            if placement.ours.is_some() {
                self.node.narrowed.add(cgroup);
            }
        }
        self.out.worklist.add(cgroup);
        let action = if verified { Action::Repaired } else { Action::None };
        for mut fault in faults {
            fault.message.extend(obstacle.as_ref().map(|why| format!(" It was not repaired, since {why}.")));
            self.strike(resource, fault.with_action(action), times);
        }
        if is_repair && file.is_some() {
            self.out.effects.push(Effect::CheckUnit(cgroup, resource));
        } else if verified {
            let message =
                format!("allocguard set {} to CPUs {value}, ahead of its orchestrator.", tracked.name());
            self.out.record(Event {
                observed: Some(value.to_string()),
                previous: Some(tracked.state.file(resource).configured.to_string()),
                ..Event::new(EventKind::PoolApplied, message, Some(tracked.name()))
            });
        }
    }
}

impl Cpus {
    /// Returns whether such a write had been asked for.
    pub fn on_wrote(
        &mut self,
        known: &Known,
        out: &mut Decisions,
        (cgroup, resource): (CgroupId, Resource),
        state: Option<&CgroupState>,
        obstacle: Option<String>,
    ) -> bool {
        let case = known.workloads.get(cgroup).and_then(|tracked| self.case_mut(known, out, tracked));
        let Some(mut case) = case else { return false };
        let Some(write) = case.pinning.placement_mut(resource).write_pending.take() else { return false };
        case.on_wrote(resource, write, state.map(|state| state.file(resource)), obstacle);
        true
    }

    pub fn on_not_written(&mut self, out: &mut Decisions, cgroup: CgroupId, resource: Resource) {
        let Some(placement) = self.pinnings.get_mut(&cgroup).map(|one| one.placement_mut(resource)) else {
            return;
        };
        if let (Some(dropped), Some(write)) = (placement.write_pending.take(), &mut placement.wrong_write) {
            write.unreported += dropped.times;
        }
        out.worklist.add(cgroup);
    }

    pub fn adopt_narrowing(&mut self, known: &Known, out: &mut Decisions, cgroup: CgroupId, value: CpuSet) {
        let is_there = known.workloads.get(cgroup).is_some_and(|tracked| tracked.state.cpus.has(&value));
        if let Some(pinning) = self.pinnings.get_mut(&cgroup).filter(|_| is_there) {
            pinning.placement_mut(Resource::Cpus).ours = Some(value);
            self.node.narrowed.add(cgroup);
            out.worklist.add(cgroup);
        }
    }

    pub fn on_changed(&self, known: &Known, out: &mut Decisions, change: FileChange) {
        let FileChange { workload, cgroup, file, previous, value } = change;
        let name = known.workloads.get(workload).map(Tracked::name);
        let whom = name.map_or("a workload", |name| &name.name);
        let message = format!(
            "allocguard changed {file} of {cgroup} from {previous:?} to {value:?}, to repair {whom}."
        );
        out.record(Event {
            cgroup: Some(cgroup.to_string()),
            file: Some(file),
            observed: Some(value),
            previous: Some(previous),
            ..Event::new(EventKind::RepairWrite, message, name)
        });
    }
}
