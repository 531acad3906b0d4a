//! Taking in cpuset writes as the kernel reports them. The state that they leave is judged at the tick.

use std::sync::Arc;

use super::case::CaseMut;
use super::guards::limit_in;
use super::history::Standing;
use super::pinning::WrongWrite;
use super::rules::Cause;
use super::{Cpus, logging};
use crate::decisions::Decisions;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{Action, Actor, CgroupId, CpuSet, CpusetWrite, Listing, Origin, Outcome, Resource};
use crate::workloads::Tracked;

impl Cpus {
    pub fn on_write(&mut self, known: &Known, out: &mut Decisions, write: CpusetWrite) {
        if self.node.are_owners_stale {
            self.index_owners(known);
        }
        let tracked = write.workload.and_then(|workload| known.workloads.get(workload));
        // A cgroup nested in a workload cannot leave the workload's set, so that is its own business.
        let case =
            tracked.filter(|one| one.cgroup == write.cgroup).and_then(|one| self.case_mut(known, out, one));
        let is_finding = case.is_some_and(|mut case| match write.outcome {
            Outcome::Done if write.is_past_judging => case.on_past(&write),
            Outcome::Done => case.on_applied(&write),
            Outcome::Refused => case.on_refused(&write),
            Outcome::Failed(_) => false,
        });
        // Such a write looks wrong until the record has been read, and is nearly always an update.
        let may_be_an_update = write.origin != Origin::Stranger
            && write.outcome == Outcome::Done
            && tracked.is_some_and(|one| known.ledger_of(one).terms.is_read_on_demand);
        if is_finding && !may_be_an_update {
            return;
        }
        if known.settings.log_all_writes || logging::is_notable(&write, &known.ledgers.exclusive) {
            out.record(logging::event(write, tracked.map(Tracked::name)));
        } else {
            out.effects.push(Effect::QuietWrite { repeat: write.repeat.filter(|_| !is_finding) });
        }
    }

    /// How many writes look wrong, and are in no record yet.
    pub fn unjudged_writes(&self) -> u64 {
        let placements =
            self.pinnings.values().flat_map(|pinning| Resource::BOTH.map(|one| pinning.placement(one)));
        placements.filter_map(|placement| placement.wrong_write.as_ref()).map(|write| write.unreported).sum()
    }

    pub fn on_events_lost(&mut self) {
        for (cgroup, pinning) in &mut self.pinnings {
            // An update to the value that allocguard had written leaves no other trace, and is not sent twice.
            let cpus = pinning.placement_mut(Resource::Cpus);
            if let Some(own) = cpus.ours.clone().or(cpus.own_write.as_ref().map(|(_, own)| own.clone())) {
                (cpus.ours, cpus.may_have_missed_an_update) = (Some(own), true);
                self.node.narrowed.add(*cgroup);
            }
            // Whoever was last seen to write a right value is not to blame for what is there now.
            for resource in Resource::BOTH {
                let placement = pinning.placement_mut(resource);
                placement.last_writer.take_if(|(_, was_right)| *was_right && placement.emptied_by.is_none());
            }
        }
    }

    pub fn on_ancestor_write(&mut self, cgroup: CgroupId, resource: Resource, actor: Actor) {
        if let Some(pinning) = self.pinnings.get_mut(&cgroup) {
            pinning.placement_mut(resource).ancestor_writer = Some(actor.into());
        }
    }
}

impl CaseMut<'_> {
    /// The authority's own writes went by the ledger of their time. Of an outsider's that is not known, so it is no finding.
    fn on_past(&mut self, write: &CpusetWrite) -> bool {
        let (history, ignored) =
            (&self.pinning.placement(write.resource).history, self.ledger.ignored_for(write.resource));
        let is_off = |value: &CpuSet| history.current().is_some_and(|range| !range.admits(value, &ignored));
        let is_outsiders = write.origin == Origin::Stranger || write.actor.caller().is_some();
        if is_outsiders && write.value.as_ref().is_some_and(is_off) {
            self.out.effects.push(Effect::UnjudgedAct);
        }
        false
    }

    /// Returns whether the write is wrong.
    fn on_applied(&mut self, write: &CpusetWrite) -> bool {
        let (ledger, tracked, now) = (self.ledger, self.tracked, self.known.now);
        // In an unsettled dispute a write is neither right nor wrong.
        let in_doubt = self.case().is_in_doubt(write.resource)
            || (write.resource == Resource::Cpus && ledger.is_unsettled(tracked.holder()));
        let ignored = ledger.ignored_for(write.resource);
        let is_strangers = write.origin == Origin::Stranger && ledger.has_own_writers();
        let is_judged = tracked.is_judged() && tracked.workload.created_at <= write.at;
        // An event can be older than the state, which then shows its result and not what it replaced.
        let (is_newer, file) = (write.at >= tracked.state.at, tracked.state.file(write.resource));
        let before = file.outer.as_ref().filter(|_| write.is_outer).unwrap_or(&file.configured);
        let unchanged = is_newer
            && write.value.as_ref() == Some(before)
            && !self.pinning.placement(write.resource).shows_result_of(write);
        let had_value = is_newer && is_judged && !before.is_empty();
        let initial = tracked.workload.initial(write.resource);
        let gets_no_updates = matches!(tracked.listing, Listing::PodOnly | Listing::Departed);
        let (placement, writer) = (self.pinning.placement_mut(write.resource), Arc::new(write.actor.clone()));
        // What an empty or unreadable value amounts to shows in the state that is read next.
        let Some(value) = write.value.as_ref().filter(|value| !value.is_empty()) else {
            placement.last_writer = Some((writer.clone(), true));
            placement.has_strangers_value |= is_strangers && had_value;
            if had_value && write.value.is_some() {
                placement.emptied_by = Some(writer);
            }
            return false;
        };
        (placement.emptied_by, placement.has_strangers_value) = (None, false);
        let is_harmless =
            unchanged && !(write.resource == Resource::Cpus && value.intersects(&ledger.exclusive));
        let is_strangers = is_strangers && !is_harmless && (is_judged || initial != Some(value));
        let is_rewrite = !is_strangers
            && (placement.delivered.as_ref() == Some(value) || (unchanged && placement.found.is_some()));
        let standing = match is_strangers {
            true => placement.history.sure_standing(value, &ignored, write.at),
            false => placement.history.standing(value, &ignored, write.at),
        };
        let is_too_late = standing == Standing::Possible
            && placement.history.is_past_gap(value, &ignored, write.at, ledger);
        let standing = if is_too_late { Standing::Never } else { standing };
        let is_right = standing != Standing::Never && !(standing == Standing::Earlier && is_strangers);
        let is_spared = || {
            write.origin != Origin::Stranger
                && (self.known.is_under_an_api(tracked)
                    || write.at < placement.history.unsure_until(ledger.reconciler, ledger.grace, write.at))
        };
        // Beyond a mere limit, the kernel refuses only exclusive CPUs.
        let is_guarded = placement.history.current().and_then(limit_in).is_none()
            || (write.resource == Resource::Cpus && value.intersects(&self.known.ledgers.exclusive));
        let is_refusable = standing == Standing::Never && !unchanged && is_guarded && !is_spared();
        let wrong_write = || WrongWrite {
            at: write.at,
            value: value.clone(),
            actor: write.actor.clone(),
            origin: write.origin,
            is_outer: write.is_outer,
            is_refusable,
            unreported: 1,
        };
        let was_right = placement.last_writer.as_ref().is_none_or(|(_, right)| *right);
        if !is_right && is_rewrite && (placement.ours.is_none() || gets_no_updates) {
            // Nothing new: the runtime or systemd applies again what it has stored.
            return false;
        }
        placement.last_writer = Some((writer.clone(), is_right));
        placement.found = None;
        if is_right && write.is_outer {
            // The runtime writes the leaf next, and only that ends the workload's earlier values.
            return false;
        }
        if is_right {
            if !is_rewrite {
                placement.excused_write =
                    (standing == Standing::Possible && is_judged).then(|| wrong_write().into());
            }
            if is_judged && !is_rewrite && placement.delivered.is_some() && ledger.roster.is_some() {
                self.node.promises.entry(tracked.judge).or_default().last_update = Some(write.at);
            }
            placement.deliver(value, &ignored, write.at);
            placement.restorer = Some(writer);
            // Read late, it may be a write that allocguard has since overwritten.
            let overwritten =
                placement.own_write.as_ref().filter(|(at, _)| write.at <= *at).map(|(_, own)| own.clone());
            if overwritten.is_none() {
                (placement.own_write, placement.may_have_missed_an_update) = (None, false);
            }
            placement.ours = overwritten.or(placement.ours.take().filter(|ours| ours != value));
            if placement.ours.is_some() {
                self.node.narrowed.add(write.cgroup);
            }
            // The authority has adopted the value, whoever wrote it before.
            if placement.is_strangers(value) {
                self.report_passing_write(write.resource);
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
        // One update through the runtime is written by both systemd and runc, which is one act.
        let is_another_act = |earlier: &WrongWrite| {
            earlier.value != *value
                || ([earlier.origin, write.origin].contains(&Origin::Stranger)
                    && !earlier.actor.is_like(&write.actor))
        };
        if placement.wrong_write.as_deref().is_some_and(is_another_act) {
            self.report_passing_write(write.resource);
        }
        let slot = &mut self.pinning.placement_mut(write.resource).wrong_write;
        // A writer that repeats itself cannot keep its verdict waiting.
        let (at, earlier) = slot.as_ref().map_or((write.at, 0), |earlier| (earlier.at, earlier.unreported));
        *slot = Some(WrongWrite { at, unreported: earlier + 1, ..wrong_write }.into());
        self.out.worklist.add(write.cgroup);
        true
    }

    /// Returns whether the refusal is a finding.
    fn on_refused(&mut self, write: &CpusetWrite) -> bool {
        let (ledger, Known { online, now, .. }) = (self.ledger, self.known);
        let value = match &write.value {
            Some(value) if !value.is_empty() => value.clone(),
            _ if write.resource == Resource::Cpus && write.text.is_empty() => online.clone(),
            _ => CpuSet::default(),
        };
        let faults = self.case().misplacement(
            write.resource,
            (&value, write.is_outer),
            Cause::Attempted(&write.actor),
        );
        if faults.is_empty() {
            return false;
        }
        faults
            .into_iter()
            .for_each(|fault| self.strike(write.resource, fault.with_action(Action::Refused), 1));
        if write.origin == Origin::Orchestrator {
            self.out.safety.brake.count_refusal(
                self.part(write.resource),
                write.cgroup,
                *now,
                *now + ledger.grace,
            );
        }
        if write.actor.pid == 1 {
            self.out.effects.push(Effect::CheckUnit(write.cgroup, write.resource));
        }
        true
    }

    /// Reports a wrong write whose value was gone again before it could be judged in place.
    pub fn report_passing_write(&mut self, resource: Resource) {
        let (ledger, placement) = (self.ledger, self.pinning.placement_mut(resource));
        let Some(write) = placement.wrong_write.take() else { return };
        // The watch on an API can be behind the orchestrator, whose write the fresh read then bears out.
        let (ignored, is_strangers) = (ledger.ignored_for(resource), write.origin == Origin::Stranger);
        let is_borne_out = || match is_strangers {
            true => placement.history.sure_standing(&write.value, &ignored, write.at) == Standing::Current,
            false => placement.history.standing(&write.value, &ignored, write.at) != Standing::Never,
        };
        if ledger.api.is_some() && (ledger.is_by_runner(&write.actor) || is_borne_out()) {
            placement.fight = Default::default();
            return;
        }
        let case = self.case();
        if write.unreported == 0
            || case.is_in_doubt(resource)
            || ledger.api_predates(write.at)
            || (!is_strangers && case.needs_confirmation(resource, &write.value, write.at))
        {
            return;
        }
        let action =
            if case.may_act_on(resource) && write.is_refusable { Action::WouldRefuse } else { Action::None };
        for fault in case.misplacement(resource, (&write.value, write.is_outer), Cause::Written(&write.actor))
        {
            self.strike(resource, fault.with_action(action), write.unreported);
        }
    }
}
