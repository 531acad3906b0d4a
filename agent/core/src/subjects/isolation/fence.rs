//! Which CPUs the host is to be kept off.

use std::collections::BTreeSet;

use super::holdings::{Holding, function_owners};
use crate::decisions::Decisions;
use crate::known::Known;
use crate::ledger::CurrentLedger;
use crate::messages::Effect;
use crate::model::{CpuSet, Event, EventKind, FenceChange, FencePlan, FenceReport, Mode, Resource, Rule};
use crate::safety::Matter;
use crate::workloads::Tracked;

#[derive(Default)]
pub struct Fence {
    /// `None` until the first has been handed out, which also takes down what an earlier agent has left.
    plan: Option<FencePlan>,
    /// Why there is no plan, though a fence is wanted.
    refusal: Option<String>,
    gaps: BTreeSet<String>,
}

fn declined(why: &str) -> Event {
    Event::new(EventKind::FenceDeclined, format!("Not fenced off: {why}."), None)
}

impl Fence {
    pub fn cpus(&self) -> CpuSet {
        self.plan.as_ref().map(|plan| plan.cpus.clone()).unwrap_or_default()
    }

    pub fn gaps(&self) -> impl Iterator<Item = &String> {
        self.refusal.iter().chain(&self.gaps)
    }

    pub(super) fn judge(&mut self, known: &Known, out: &mut Decisions, holdings: &[&Holding]) {
        let is_in_doubt = |ledger: &CurrentLedger| {
            ledger.cpus.doubt.is_some()
                || ledger.is_contradictory
                || out.safety.brake.holds((ledger.authority, Matter::Cpus))
        };
        let may_stand = known.settings.fence && out.safety.mode() >= Mode::Repair;
        let mut in_force = known.ledgers.iter().filter(|ledger| !ledger.is_only_watched);
        if self.plan.is_none() && may_stand && in_force.any(is_in_doubt) {
            // An earlier agent's fence stays as it is.
            return;
        }
        let standing = self.cpus();
        let is_wanted = |owner: &Tracked| out.safety.mode_of(Rule::CpuIntruded, owner.name()) >= Mode::Repair;
        let is_trusted =
            |owner: &Tracked| out.safety.may_act_on(known.ledger_of(owner), owner.holder(), Resource::Cpus);
        let wanted = || holdings.iter().filter(|one| one.owners(known).all(is_wanted));
        // A doubt neither puts a fence up nor takes one down.
        let part = |one: &&Holding| {
            if one.owners(known).all(is_trusted) { one.cpus.clone() } else { &one.cpus & &standing }
        };
        let mut cpus = CpuSet::union_of(&Vec::from_iter(wanted().map(part)));
        let refusal = (!cpus.is_empty()
            && known.online.is_subset(&(&cpus | &known.ledgers.exclusive_in_force)))
        .then(|| {
            format!(
                "the host, since all of CPUs {} are exclusive and none would be left for it",
                known.online
            )
        });
        let mut plan = FencePlan::default();
        if refusal.is_none() && !cpus.is_empty() {
            let is_self_contained = |one: &&&Holding| {
                one.members.len() == 1
                    && one.is_confined
                    && one.cpus.is_subset(&cpus)
                    && one.owners(known).all(|owner| !known.ledger_of(owner).has_own_writers())
            };
            plan.self_contained =
                wanted().filter(is_self_contained).map(|one| (one.first(), one.cpus.clone())).collect();
            (plan.shared, plan.functions) = (
                &(&known.online - &cpus) - &known.ledgers.exclusive_in_force,
                function_owners(known, holdings.iter().copied()),
            );
            plan.cpus = std::mem::take(&mut cpus);
        }
        if let Some(why) = refusal.as_ref().filter(|_| refusal != self.refusal) {
            out.record(declined(why));
        }
        self.refusal = refusal;
        if self.plan.as_ref() != Some(&plan) {
            out.effects.push(Effect::Fence(plan.clone().into()));
            self.plan = Some(plan);
        }
    }

    /// Has all of it set up again, since something has got through.
    pub(super) fn renew(&self, out: &mut Decisions) {
        out.effects.extend(
            self.plan.clone().filter(|plan| !plan.cpus.is_empty()).map(|plan| Effect::Fence(plan.into())),
        );
    }

    pub fn on_report(&mut self, out: &mut Decisions, FenceReport { changes, gaps }: FenceReport) {
        for FenceChange { what, previous, value } in changes {
            let [from, to] = [&previous, &value].map(|text| if text.is_empty() { "none" } else { text });
            let event = Event::new(
                EventKind::FenceWrite,
                format!("The fence changed {what} from {from} to {to}."),
                None,
            );
            out.record(Event { file: Some(what), previous: Some(previous), observed: Some(value), ..event });
        }
        let gaps = BTreeSet::from_iter(gaps);
        gaps.difference(&self.gaps).for_each(|why| out.record(declined(why)));
        self.gaps = gaps;
    }
}
