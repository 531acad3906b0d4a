//! Judging the node's configuration, its published topology and its workloads' alignment. It only reports.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::findings::Scope;
use super::{Effect, Engine};
use crate::model::{
    Event, EventKind, Holder, Listing, Placed, Rejection, RejectionCause, Request, Setup, Time, WorkloadName,
};
use crate::rules::device::start;
use crate::rules::{config, numa, topology};

/// A scheduler's cache can stay stale for good, but after this a rejection is likelier to have another cause.
const SHIFT_LIFE: Duration = Duration::from_secs(24 * 3600);
/// A controller can replace a rejected pod hundreds of times.
const MAX_REJECTIONS: usize = 16;

#[derive(Default)]
pub struct Memory {
    current: Setup,
    /// Since when each difference from the published topology has lasted. `None` before the first comparison.
    differences: Option<BTreeMap<String, Time>>,
}

impl Engine {
    pub(super) fn on_setup(&mut self, setup: Setup) {
        let new = setup
            .unchecked
            .iter()
            .filter(|(subject, _)| !self.setup.current.unchecked.contains_key(*subject));
        let event = |(_, why)| {
            Effect::from(Event::new(EventKind::SetupUnchecked, format!("Not checked: {why}."), None))
        };
        self.effects.extend(new.map(event));
        self.all_dirty |= setup != self.setup.current;
        self.setup.current = setup;
    }

    pub(super) fn request_of(&self, holder: &Holder) -> Option<&Request> {
        self.setup.current.requests.get(holder)
    }

    /// Whether a difference from the published topology has yet to outlast its grace.
    pub(super) fn awaits_exporter(&self, now: Time) -> bool {
        self.setup.differences.iter().flatten().any(|(_, since)| now < *since + self.exporter_grace())
    }

    fn exporter_grace(&self) -> Duration {
        self.settings.topology_period * 5 / 4
    }

    pub fn setup(&self) -> &Setup {
        &self.setup.current
    }

    pub(super) fn judge_setup(&mut self, now: Time) {
        self.findings.set(Scope::Config, config::drift(&self.setup.current.config, &self.node.online), now);
        self.judge_alignment(now);
        self.judge_published(now);
        self.judge_admissions(now);
    }

    fn judge_alignment(&mut self, now: Time) {
        let (setup, ledger) = (&self.setup.current, &self.ledger);
        if ledger.cpus.doubt.is_some() || ledger.mems.doubt.is_some() || ledger.devices.doubt.is_some() {
            return;
        }
        let is_by_pod = setup.policy.scope.as_deref() == Some("pod");
        let mut units = BTreeMap::<Holder, (Placed, Option<Arc<WorkloadName>>)>::new();
        for (holder, placed) in &setup.placed {
            let unit = if is_by_pod { Holder::new(&holder.group, "") } else { holder.clone() };
            let runs =
                self.node.find(holder).filter(|one| one.is_judged() && one.listing != Listing::Departed);
            let name = runs.map(|tracked| match (&tracked.name().namespace, &tracked.name().pod) {
                (Some(namespace), Some(pod)) if is_by_pod => {
                    WorkloadName::of_pod(namespace, pod, &unit).into()
                }
                _ => tracked.name().clone(),
            });
            let (all, known) = units.entry(unit).or_default();
            all.merge(placed);
            *known = known.take().or(name);
        }
        let faults =
            units.values().filter_map(|(placed, name)| numa::misaligned(name.as_ref()?, placed, setup));
        self.findings.set(Scope::Alignment, faults.collect(), now);
    }

    fn judge_published(&mut self, now: Time) {
        let (patience, is_outage) = (self.exporter_grace(), self.is_outage());
        let Memory { current: setup, differences } = &mut self.setup;
        // The exporter needs the server and the kubelet too, so its time starts anew after an outage.
        let Some(published) = setup.published.as_ref().filter(|_| !is_outage) else {
            if is_outage || setup.unchecked.contains_key("topology") {
                differences.get_or_insert_default();
            }
            let waiting = differences.iter_mut().flatten().filter(|(_, since)| now < **since + patience);
            return waiting.for_each(|(_, since)| *since = now);
        };
        let mut faults = topology::stale(setup, published, self.ledger.api.is_none());
        let began = |about: &String| match &*differences {
            Some(known) => known.get(about).copied().unwrap_or(now),
            None => setup.steady_since,
        };
        let lasting: BTreeMap<_, _> =
            faults.iter().map(|fault| (fault.about.clone(), began(&fault.about))).collect();
        faults.retain(|fault| lasting.get(&fault.about).is_some_and(|since| *since + patience <= now));
        let due = lasting.values().map(|since| *since + patience).filter(|due| now < *due).min();
        *differences = Some(lasting);
        self.findings.set(Scope::PublishedTopology, faults, now);
        due.into_iter().for_each(|due| self.wake_at(due, None));
    }

    fn judge_admissions(&mut self, now: Time) {
        let Setup { shift, rejected, .. } = &self.setup.current;
        let shift = shift.as_ref().filter(|shift| now < shift.at + SHIFT_LIFE);
        let since_shift = |one: &Rejection| {
            let shift = shift.filter(|shift| !shift.earlier_rejections.contains(&one.uid))?;
            (one.cause == RejectionCause::Topology).then(|| topology::rejected_since(one, shift))
        };
        let without_plugin = |one: &Rejection| match &one.cause {
            RejectionCause::PluginAway(resource) => Some(start::rejected(&one.pod, &one.uid, resource)),
            RejectionCause::Topology => None,
        };
        let faults = (shift.map(topology::advisory).into_iter())
            .chain(rejected.iter().filter_map(since_shift).take(MAX_REJECTIONS))
            .chain(rejected.iter().filter_map(without_plugin).take(MAX_REJECTIONS));
        self.findings.set(Scope::Admissions, faults.collect(), now);
    }
}
