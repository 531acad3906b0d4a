//! The engine's own cpuset writes: asking for them, and taking in their results.

use std::time::Duration;

use super::brake::Matter;
use super::findings::Scope;
use super::node::Tracked;
use super::verdicts::Verdict;
use super::{Effect, Engine, Purpose};
use crate::model::{
    Action, CgroupId, CgroupState, CpuSet, CpusetFile, Event, EventKind, Fault, FileChange, Listing, Mode,
    Resource, Role, Rule, Time,
};

const RETRY_FAILED_WRITE: Duration = Duration::from_secs(30);

/// A write that has been asked for, with the faults that it is to end.
pub struct PendingWrite {
    pub value: CpuSet,
    pub faults: Vec<Fault>,
    pub times: u64,
}

impl Engine {
    /// Closes the window in which a shared workload still covers newly exclusive CPUs. From then on the
    /// workload follows the pool, since the kubelet sends nothing when the pool returns to what it last sent.
    pub(super) fn follow_pool_early(&mut self, cgroup: CgroupId, verdict: &Verdict, now: Time) {
        let Some(tracked) = self.node.workloads.get(&cgroup) else { return };
        let placement = tracked.placement(Resource::Cpus);
        let Some(pool) = self.ledger.cpus.usable().map(|cpus| &cpus.pool & &self.node.online) else { return };
        let is_shared =
            tracked.workload.role == Role::Ordinary && !self.entitled.contains_key(&tracked.workload.holder);
        // An API's orchestrator moves shared workloads in ways of its own.
        if !is_shared
            || self.ledger.api.is_some()
            || matches!(verdict, Verdict::NotJudged)
            || now < placement.no_write_before
            || !self.is_sound(Resource::Cpus)
        {
            return;
        }
        let value = Self::value_of(tracked, Resource::Cpus);
        let repairs = |rule| self.mode_for(rule, tracked) >= Mode::Repair && !self.brake.holds(Matter::Cpus);
        // A deleted pod's container may be on CPUs that were its own.
        let covers_exclusive = matches!(verdict, Verdict::Behind(_))
            && (value - &self.node.ignored).intersects(&self.node.exclusive)
            && (tracked.listing != Listing::Departed || placement.found.is_none());
        let pool =
            tracked.state.cpus.fitted(&self.with_own_shared_cpus(tracked, &(&pool - &self.node.vacating)));
        let target = match placement.ours.is_some() {
            // To undo a repair would only call for the next.
            true if repairs(Rule::CpuDoublePin) || repairs(Rule::CpuDrift) => pool,
            true => placement.delivered.clone().unwrap_or(pool),
            false if covers_exclusive && self.settings.narrow_early && repairs(Rule::CpuDoublePin) => pool,
            false => return,
        };
        if target == *value || target.is_empty() {
            return;
        }
        // An orchestrator is about to do the same. Behind a ledger file there may be only a typing error.
        if self.has_own_writers() || self.brake.admits(Matter::Cpus, cgroup, now) {
            self.request_write(
                cgroup,
                Resource::Cpus,
                PendingWrite { value: target, faults: Vec::new(), times: 0 },
            );
        }
    }

    /// The value that a repair writes.
    pub(super) fn repair_target(&self, tracked: &Tracked, resource: Resource) -> Option<CpuSet> {
        let placement = tracked.placement(resource);
        let range = placement.history.current()?;
        if resource == Resource::Mems {
            return Some(range.target().clone());
        }
        if self.client().is_some() && !range.is_exact() || tracked.workload.role == Role::InPool {
            return Some(
                &self.with_own_shared_cpus(tracked, &self.clients_value(tracked)?) & &self.node.online,
            );
        }
        // Its promise is only a limit, and it was placed within that for a reason.
        let placed = (placement.delivered.as_ref()).filter(|placed| {
            tracked.workload.role == Role::SelfPlaced && range.admits(placed, &self.node.ignored)
        });
        // So was one with a limit of its own, and no record has that place.
        let limited = self.limit_of(&tracked.workload.holder).map(|limit| {
            let kept = placement.delivered.as_ref().map(|delivered| delivered & &limit.most);
            kept.filter(|kept| !kept.is_empty()).unwrap_or_else(|| limit.usual.clone())
        });
        let placed = placed.or(limited.as_ref());
        let target =
            &self.with_own_shared_cpus(tracked, placed.unwrap_or(range.target())) & &self.node.online;
        Some(if self.own_cpus(&tracked.workload.holder).is_some() {
            target
        } else {
            tracked.state.cpus.fitted(&(&target - &self.node.vacating))
        })
    }

    /// What the client would write. Of the CPUs that it may be withholding, a workload keeps those that it had.
    fn clients_value(&self, tracked: &Tracked) -> Option<CpuSet> {
        if tracked.workload.role == Role::InPool {
            // Like the empty value, which is never written, this leaves it to the pool's cgroup.
            return Some(self.node.online.clone());
        }
        let (cpus, delivered) = (self.last_cpus()?, &tracked.placement(Resource::Cpus).delivered);
        let had = delivered.as_ref().unwrap_or_else(|| Self::value_of(tracked, Resource::Cpus));
        let kept = &cpus.pool - &(&cpus.withheld - had);
        let pool = if kept.is_empty() { &cpus.pool } else { &kept };
        Some(CpuSet::union_of(self.own_cpus(&tracked.workload.holder).into_iter().chain([pool])))
    }

    /// The part of a repair's value that has to take effect.
    pub fn needed_of(&self, cgroup: CgroupId, resource: Resource, value: &CpuSet) -> CpuSet {
        self.node
            .workloads
            .get(&cgroup)
            .map(|tracked| self.needed_by(tracked, resource, value))
            .unwrap_or_default()
    }

    /// Of shared CPUs, any part will do.
    pub(super) fn needed_by(&self, tracked: &Tracked, resource: Resource, value: &CpuSet) -> CpuSet {
        match (resource, self.own_cpus(&tracked.workload.holder)) {
            (Resource::Mems, _) => value.clone(),
            (Resource::Cpus, Some(own)) => &(own & value) - &self.node.ignored,
            (Resource::Cpus, None) => CpuSet::default(),
        }
    }

    /// The ledger has no say over CPUs that are shared on purpose, so a workload keeps those that it had.
    fn with_own_shared_cpus(&self, tracked: &Tracked, promised: &CpuSet) -> CpuSet {
        let delivered = tracked.placement(Resource::Cpus).delivered.as_ref();
        let had = delivered.unwrap_or_else(|| Self::value_of(tracked, Resource::Cpus));
        promised | &(had & &self.settings.shared_cpus)
    }

    pub(super) fn adopt_narrowing(&mut self, cgroup: CgroupId, value: CpuSet) {
        if let Some(tracked) = self.node.workloads.get_mut(&cgroup) {
            tracked.placement_mut(Resource::Cpus).ours = Some(value);
            self.narrowed.add(cgroup);
            self.dirty.insert(cgroup);
        }
    }

    pub(super) fn request_write(&mut self, cgroup: CgroupId, resource: Resource, write: PendingWrite) {
        let purpose = if write.faults.is_empty() { Purpose::FollowPool } else { Purpose::Repair };
        self.effects.push(Effect::Write { cgroup, resource, value: write.value.clone(), purpose });
        if let Some(tracked) = self.node.workloads.get_mut(&cgroup) {
            tracked.placement_mut(resource).write_pending = Some(write);
        }
    }

    pub(super) fn on_not_written(&mut self, cgroup: CgroupId, resource: Resource) {
        let Some(placement) =
            self.node.workloads.get_mut(&cgroup).map(|tracked| tracked.placement_mut(resource))
        else {
            return;
        };
        if let (Some(dropped), Some(write)) = (placement.write_pending.take(), &mut placement.wrong_write) {
            write.unreported += dropped.times;
        }
        self.dirty.insert(cgroup);
    }

    pub(super) fn on_wrote(
        &mut self,
        cgroup: CgroupId,
        resource: Resource,
        state: Option<CgroupState>,
        obstacle: Option<String>,
        now: Time,
    ) {
        let ignored = self.ignored_for(resource);
        let asked = self
            .node
            .workloads
            .get(&cgroup)
            .and_then(|tracked| tracked.placement(resource).write_pending.as_ref());
        let needed = asked.map(|write| self.needed_of(cgroup, resource, &write.value)).unwrap_or_default();
        let Some(tracked) = self.node.workloads.get_mut(&cgroup) else { return };
        let (name, is_exclusive) =
            (tracked.name().clone(), self.entitled.contains_key(&tracked.workload.holder));
        let (is_inside, is_limit) =
            (tracked.workload.role == Role::InPool, tracked.has_only_a_limit(resource));
        let previous = tracked.state.file(resource).configured.clone();
        let placement = tracked.placement_mut(resource);
        let Some(PendingWrite { value, faults, times }) = placement.write_pending.take() else { return };
        let is_repair = !faults.is_empty();
        let file = state.as_ref().map(|state| state.file(resource));
        let stuck = file.is_some_and(|file| file.holds(&value));
        let took_effect = file.is_some_and(|file| {
            needed.is_subset(&file.effective) && (&file.effective - &ignored).is_subset(&value)
        });
        let is_within = |file: &CpusetFile| {
            !file.configured.is_empty() && (&file.configured | &file.effective).is_subset(&value)
        };
        let verified = (stuck && (took_effect || is_inside || !is_repair))
            || (is_repair && is_limit && file.is_some_and(is_within));
        // A different value in the read-back is another writer's, which is judged next like any other.
        if file.is_none() || (stuck && !verified) {
            placement.no_write_before = now + RETRY_FAILED_WRITE;
            self.timers.insert((placement.no_write_before, Some(cgroup)));
        }
        if file.is_some() {
            // Whatever is wrong from here on is a new write's doing, whose event is to be waited for.
            (placement.wrong_write, placement.suspect_since, placement.has_strangers_value) =
                (None, None, false);
            (placement.restorer, placement.emptied_by, placement.excused_write) = (None, None, None);
            placement.last_writer = placement.last_writer.take().map(|(actor, _)| (actor, true));
            let follows_pool = resource == Resource::Cpus
                && !is_exclusive
                && self.ledger.api.is_none()
                && self.ledger.cpus.usable().is_some_and(|cpus| !cpus.pool_is_a_limit);
            placement.own_write = follows_pool.then(|| (now, value.clone()));
            placement.ours = Some(value.clone())
                .filter(|value| follows_pool && placement.delivered.as_ref() != Some(value));
            if placement.ours.is_some() {
                self.narrowed.add(cgroup);
            }
        }
        if let Some(state) = state.clone() {
            self.observe(cgroup, state, now);
        }
        self.dirty.insert(cgroup);
        let action = if verified { Action::Repaired } else { Action::None };
        for mut fault in faults {
            fault.message.extend(obstacle.as_ref().map(|why| format!(" It was not repaired, since {why}.")));
            self.findings.strike(Scope::Cpuset(cgroup, resource), fault.with_action(action), times, now);
        }
        if is_repair && state.is_some() {
            self.effects.push(Effect::CheckUnit(cgroup, resource));
        } else if verified {
            let message = format!("allocguard set {name} to CPUs {value}, ahead of its orchestrator.");
            let event = Event {
                observed: Some(value.to_string()),
                previous: Some(previous.to_string()),
                ..Event::new(EventKind::PoolApplied, message, Some(&name))
            };
            self.effects.push(Effect::from(event));
        }
    }

    pub(super) fn on_changed(&mut self, FileChange { workload, cgroup, file, previous, value }: FileChange) {
        let name = self.node.workloads.get(&workload).map(Tracked::name);
        let whom = name.map_or("a workload", |name| &name.name);
        let message = format!(
            "allocguard changed {file} of {cgroup} from {previous:?} to {value:?}, to repair {whom}."
        );
        self.effects.push(Effect::from(Event {
            cgroup: Some(cgroup),
            file: Some(file),
            observed: Some(value),
            previous: Some(previous),
            ..Event::new(EventKind::RepairWrite, message, name)
        }));
    }

    /// The values that systemd may hold for this cgroup, the one to set first. `None` if it is to be left alone.
    pub fn unit_values(&self, cgroup: CgroupId, resource: Resource, now: Time) -> Option<Vec<CpuSet>> {
        let tracked =
            self.node.workloads.get(&cgroup).filter(|_| self.may_act_on(resource) && !self.disarmed)?;
        let placement = tracked.placement(resource);
        let promised = placement.history.open(now).map(|range| range.target().clone());
        let target = self.repair_target(tracked, resource).filter(|target| !target.is_empty());
        Some(target.into_iter().chain(promised).collect())
    }
}
