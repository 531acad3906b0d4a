//! Taking in cpuset writes as the kernel reports them. The state that they leave is judged at the tick.

use super::findings::Scope;
use super::history::{History, Standing};
use super::node::WrongWrite;
use super::{Effect, Engine};
use crate::model::{
    Action, Actor, CgroupId, CpuSet, CpusetWrite, Event, EventKind, Listing, Origin, Outcome, Resource, Time,
};
use crate::rules::cpu::Cause;

const EPERM: i32 = 1;

impl Outcome {
    pub(super) fn errno(self) -> i32 {
        match self {
            Self::Done => 0,
            Self::Refused => EPERM,
            Self::Failed(errno) => errno,
        }
    }
}

impl Engine {
    pub(super) fn on_write(&mut self, write: CpusetWrite, now: Time) {
        if self.node.owners_stale {
            self.index_owners();
        }
        // A cgroup nested in a workload cannot leave the workload's set, so that is its own business.
        let is_finding = write.workload == Some(write.cgroup)
            && match write.outcome {
                Outcome::Done => self.on_applied(&write, now),
                Outcome::Refused => self.on_refused(&write, now),
                Outcome::Failed(_) => false,
            };
        if is_finding {
            return;
        }
        let CpusetWrite { cgroup_path, workload, resource, text, value, outcome, actor, .. } = write;
        let name =
            workload.and_then(|workload| self.node.workloads.get(&workload)).map(|tracked| tracked.name());
        let (file, target) = (resource.file_name(), name.map_or(&cgroup_path, |name| &name.name));
        let verb = if outcome == Outcome::Done { " wrote " } else { " failed to write " };
        let is_list = !text.is_empty() && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b',' | b'-'));
        let shown: &str = if is_list { &text } else { &format!("{text:?}") };
        let message = actor.sentence(&[verb, shown, " to ", file, " of ", target, "."]);
        self.effects.push(Effect::from(Event {
            actor: Some(actor),
            file: Some(file.to_owned()),
            observed: Some(value.map_or(text, |value| value.list())),
            errno: Some(outcome.errno()),
            cgroup: Some(cgroup_path),
            ..Event::new(EventKind::CpusetWrite, message, name)
        }));
    }

    /// Returns whether the write is wrong.
    fn on_applied(&mut self, write: &CpusetWrite, now: Time) -> bool {
        let in_doubt = self.is_in_doubt(write.resource) | self.note_disputed_write(write, now);
        let ignored = self.ignored_for(write.resource);
        let is_strangers = write.origin == Origin::Stranger && self.has_own_writers();
        let Some(tracked) = self.node.workloads.get_mut(&write.cgroup) else { return false };
        let is_judged = tracked.is_judged() && tracked.workload.created_at <= write.at;
        // An event can be older than the state, which then shows its result and not what it replaced.
        let (is_newer, file) = (write.at >= tracked.state.at, tracked.state.file(write.resource));
        let before = file.outer.as_ref().filter(|_| write.is_outer).unwrap_or(&file.configured);
        let unchanged = is_newer && write.value.as_ref() == Some(before);
        let had_value = is_newer && is_judged && !before.is_empty();
        let initial = tracked.workload.initial(write.resource).cloned();
        let gets_no_updates = matches!(tracked.listing, Listing::PodOnly | Listing::Departed);
        let placement = tracked.placement_mut(write.resource);
        // What an empty or unreadable value amounts to shows in the state that is read next.
        let Some(value) = write.value.as_ref().filter(|value| !value.is_empty()) else {
            placement.last_writer = Some((write.actor.clone(), true));
            placement.has_strangers_value |= is_strangers && had_value;
            if had_value && write.value.is_some() {
                placement.emptied_by = Some(write.actor.clone());
            }
            return false;
        };
        (placement.emptied_by, placement.has_strangers_value) = (None, false);
        let is_harmless =
            unchanged && !(write.resource == Resource::Cpus && value.intersects(&self.node.exclusive));
        let is_strangers = is_strangers && !is_harmless && (is_judged || initial.as_ref() != Some(value));
        let is_rewrite = !is_strangers
            && (placement.delivered.as_ref() == Some(value) || (unchanged && placement.found.is_some()));
        let standing = match is_strangers {
            true => placement.history.sure_standing(value, &ignored, write.at),
            false => placement.history.standing(value, &ignored, write.at),
        };
        let is_right = match standing {
            Standing::Current => true,
            Standing::Earlier => !is_strangers,
            Standing::Possible => !placement.history.is_past_gap(value, &ignored, write.at, &self.ledger),
            Standing::Never => false,
        };
        let is_spared = write.origin != Origin::Stranger
            && (self.ledger.api.is_some()
                || write.at
                    < placement.history.unsure_until(self.ledger.reconciler, self.ledger.grace, write.at));
        let wrong_write = || WrongWrite {
            at: write.at,
            value: value.clone(),
            actor: write.actor.clone(),
            origin: write.origin,
            is_outer: write.is_outer,
            is_refusable: standing == Standing::Never && !unchanged && !is_spared,
            unreported: 1,
        };
        let was_right = placement.last_writer.as_ref().is_none_or(|(_, right)| *right);
        if !is_right && is_rewrite && (placement.ours.is_none() || gets_no_updates) {
            // Nothing new: the runtime or systemd applies again what it has stored.
            return false;
        }
        placement.last_writer = Some((write.actor.clone(), is_right));
        placement.found = None;
        if is_right && write.is_outer {
            // The runtime writes the leaf next, and only that ends the workload's earlier values.
            return false;
        }
        if is_right {
            if !is_rewrite {
                placement.excused_write = (standing == Standing::Possible && is_judged).then(wrong_write);
            }
            if is_judged && !is_rewrite && placement.delivered.is_some() && self.ledger.roster.is_some() {
                self.last_update = Some(write.at);
            }
            placement.deliver(value, &ignored, write.at);
            placement.restorer = Some(write.actor.clone());
            // Read late, it may be a write that allocguard has since overwritten.
            let overwritten =
                placement.own_write.as_ref().filter(|(at, _)| write.at <= *at).map(|(_, own)| own.clone());
            placement.ours = overwritten.or(placement.ours.take()).filter(|ours| ours != value);
            if placement.ours.is_some() {
                self.narrowed.add(write.cgroup);
            }
            // The authority has adopted the value, whoever wrote it before.
            if placement.is_strangers(value) {
                self.report_passing_write(write.cgroup, write.resource, now);
            }
            return false;
        }
        if !is_judged || in_doubt {
            // The workload may have started in this very round.
            placement.has_strangers_value = is_strangers;
            return false;
        }
        let wrong_write = wrong_write();
        if was_right {
            placement.fight.undone_by(&write.actor, now);
        }
        placement.fight.wrong_write_by(&write.actor, now);
        if placement.wrong_write.as_ref().is_some_and(|earlier| earlier.value != *value) {
            self.report_passing_write(write.cgroup, write.resource, now);
        }
        if let Some(tracked) = self.node.workloads.get_mut(&write.cgroup) {
            let slot = &mut tracked.placement_mut(write.resource).wrong_write;
            // A writer that repeats itself cannot keep its verdict waiting.
            let (at, earlier) =
                slot.as_ref().map_or((write.at, 0), |earlier| (earlier.at, earlier.unreported));
            *slot = Some(WrongWrite { at, unreported: earlier + 1, ..wrong_write });
        }
        self.dirty.insert(write.cgroup);
        true
    }

    fn on_refused(&mut self, write: &CpusetWrite, now: Time) -> bool {
        let value = match &write.value {
            Some(value) if !value.is_empty() => value.clone(),
            _ if write.resource == Resource::Cpus && write.text.is_empty() => self.node.online.clone(),
            _ => CpuSet::default(),
        };
        let faults = self.misplacement(
            write.cgroup,
            write.resource,
            (&value, write.is_outer),
            Cause::Attempted(&write.actor),
        );
        if faults.is_empty() {
            return false;
        }
        for fault in faults {
            self.findings.strike(
                Scope::Cpuset(write.cgroup, write.resource),
                fault.with_action(Action::Refused),
                1,
                now,
            );
        }
        if write.origin == Origin::Orchestrator {
            self.brake.count_refusal(write.resource.into(), write.cgroup, now, now + self.ledger.grace);
        }
        if write.actor.pid == 1 {
            self.effects.push(Effect::CheckUnit(write.cgroup, write.resource));
        }
        true
    }

    /// Reports a wrong write whose value was gone again before it could be judged in place.
    pub(super) fn report_passing_write(&mut self, cgroup: CgroupId, resource: Resource, now: Time) {
        let tracked = self.node.workloads.get_mut(&cgroup);
        let Some(write) = tracked.and_then(|tracked| tracked.placement_mut(resource).wrong_write.take())
        else {
            return;
        };
        // The watch on an API can be behind the orchestrator, whose write the fresh read then bears out.
        let (ignored, is_passing) = (self.ignored_for(resource), self.is_by_client(&write.actor));
        let is_strangers = write.origin == Origin::Stranger;
        let is_borne_out = |history: &History| match is_strangers {
            true => history.sure_standing(&write.value, &ignored, write.at) == Standing::Current,
            false => history.standing(&write.value, &ignored, write.at) != Standing::Never,
        };
        if let Some(tracked) = self.node.workloads.get_mut(&cgroup).filter(|_| self.ledger.api.is_some())
            && (is_passing || is_borne_out(&tracked.placement(resource).history))
        {
            tracked.placement_mut(resource).fight = Default::default();
            return;
        }
        if write.unreported == 0
            || self.is_in_doubt(resource)
            || self.api_predates(write.at)
            || (!is_strangers && self.needs_confirmation(cgroup, resource, &write.value, write.at))
        {
            return;
        }
        let action =
            if self.may_act_on(resource) && write.is_refusable { Action::WouldRefuse } else { Action::None };
        for fault in
            self.misplacement(cgroup, resource, (&write.value, write.is_outer), Cause::Written(&write.actor))
        {
            self.findings.strike(
                Scope::Cpuset(cgroup, resource),
                fault.with_action(action),
                write.unreported,
                now,
            );
        }
    }

    /// Writes that look wrong, and of which no record has told yet.
    pub fn unjudged_writes(&self) -> u64 {
        let placements =
            self.node.workloads.values().flat_map(|tracked| Resource::BOTH.map(|one| tracked.placement(one)));
        placements.filter_map(|placement| placement.wrong_write.as_ref()).map(|write| write.unreported).sum()
    }

    /// Whoever was last seen to write a right value is not to blame for what is there now.
    pub(super) fn forget_writers(&mut self) {
        for tracked in self.node.workloads.values_mut() {
            for resource in Resource::BOTH {
                let placement = tracked.placement_mut(resource);
                placement.last_writer.take_if(|(_, was_right)| *was_right && placement.emptied_by.is_none());
            }
        }
    }

    pub(super) fn on_ancestor_write(&mut self, cgroup: CgroupId, resource: Resource, actor: Actor) {
        if let Some(tracked) = self.node.workloads.get_mut(&cgroup) {
            tracked.placement_mut(resource).ancestor_writer = Some(actor);
        }
    }

    /// What is left out of every comparison.
    pub(super) fn ignored_for(&self, resource: Resource) -> CpuSet {
        if resource == Resource::Cpus { self.node.ignored.clone() } else { CpuSet::default() }
    }
}
