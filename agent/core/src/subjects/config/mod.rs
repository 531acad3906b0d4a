//! The node's configuration, its published topology and its workloads' alignment. These are only reported.

mod rules;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use self::rules::drift::obstacles_to_start;
use self::rules::{admission, drift, numa, topology};
use super::Subject;
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::model::{
    Event, EventKind, Holder, Listing, Placed, Rejection, RejectionCause, Setup, Time, WorkloadName,
};

/// A scheduler's cache can stay stale for good, but after this a rejection is likelier to have another cause.
const SHIFT_LIFE: Duration = Duration::from_secs(24 * 3600);
/// A controller can replace a rejected pod hundreds of times.
const MAX_REJECTIONS: usize = 16;

#[derive(Default)]
pub struct Configuration {
    /// Since when each difference from the published topology has lasted. `None` before the first comparison.
    differences: Option<BTreeMap<String, Time>>,
}

impl Subject for Configuration {
    fn judge_node(&mut self, known: &Known, out: &mut Decisions) {
        out.findings.set(Scope::Config, drift::faults(&known.setup.config, &known.online), known.now);
        judge_alignment(known, out);
        self.judge_published(known, out);
        judge_admissions(known, out);
    }
}

impl Configuration {
    /// This `setup` is about to replace the known one.
    pub fn on_setup(&self, known: &Known, out: &mut Decisions, setup: &Setup) {
        for (_, why) in setup.unchecked.iter().filter(|(part, _)| !known.setup.unchecked.contains_key(*part))
        {
            out.record(Event::new(EventKind::SetupUnchecked, format!("Not checked: {why}."), None));
        }
        out.worklist.add_node_if(*setup != known.setup);
    }

    /// Whether a difference from the published topology has yet to outlast its grace.
    pub fn awaits_exporter(&self, known: &Known, now: Time) -> bool {
        self.differences.iter().flatten().any(|(_, since)| now < *since + exporter_grace(known))
    }

    fn judge_published(&mut self, known: &Known, out: &mut Decisions) {
        let (patience, is_outage) = (exporter_grace(known), known.ledgers.get(known.setup_by).is_outage());
        let (setup, now, differences) = (&known.setup, known.now, &mut self.differences);
        // The exporter needs the server and the kubelet too, so its time starts anew after an outage.
        let Some(published) = setup.published.as_ref().filter(|_| !is_outage) else {
            if is_outage || setup.unchecked.contains_key("topology") {
                differences.get_or_insert_default();
            }
            let waiting = differences.iter_mut().flatten().filter(|(_, since)| now < **since + patience);
            return waiting.for_each(|(_, since)| *since = now);
        };
        let mut faults =
            topology::stale(setup, published, known.ledgers.overlay_on(known.setup_by).is_none());
        let began = |about: &String| match &*differences {
            Some(known) => known.get(about).copied().unwrap_or(now),
            None => setup.steady_since,
        };
        let lasting: BTreeMap<_, _> =
            faults.iter().map(|fault| (fault.about.clone(), began(&fault.about))).collect();
        faults.retain(|fault| lasting.get(&fault.about).is_some_and(|since| *since + patience <= now));
        let due = lasting.values().map(|since| *since + patience).filter(|due| now < *due).min();
        *differences = Some(lasting);
        out.findings.set(Scope::PublishedTopology, faults, now);
        due.into_iter().for_each(|due| out.worklist.add_node_at(due));
    }
}

fn exporter_grace(known: &Known) -> Duration {
    known.settings.topology_period * 5 / 4
}

fn judge_alignment(known: &Known, out: &mut Decisions) {
    let (setup, ledger) = (&known.setup, known.ledgers.get(known.setup_by));
    if ledger.cpus.doubt.is_some() || ledger.mems.doubt.is_some() || ledger.devices.doubt.is_some() {
        return;
    }
    let is_by_pod = setup.policy.scope.as_deref() == Some("pod");
    let mut units = BTreeMap::<Holder, (Placed, Option<Arc<WorkloadName>>)>::new();
    for (holder, placed) in &setup.placed {
        let unit = if is_by_pod { Holder::new(&holder.group, "") } else { holder.clone() };
        let runs =
            known.workloads.find(holder).filter(|one| one.is_judged() && one.listing != Listing::Departed);
        let name = runs.map(|tracked| match (&tracked.name().namespace, &tracked.name().pod) {
            (Some(namespace), Some(pod)) if is_by_pod => WorkloadName::of_pod(namespace, pod, &unit).into(),
            _ => tracked.name().clone(),
        });
        let (all, known) = units.entry(unit).or_default();
        all.merge(placed);
        *known = known.take().or(name);
    }
    let faults = units.values().filter_map(|(placed, name)| numa::misaligned(name.as_ref()?, placed, setup));
    out.findings.set(Scope::Alignment, faults.collect(), known.now);
}

fn judge_admissions(known: &Known, out: &mut Decisions) {
    let (Setup { shift, rejected, .. }, now) = (&known.setup, known.now);
    let shift = shift.as_ref().filter(|shift| now < shift.at + SHIFT_LIFE);
    let since_shift = |one: &Rejection| {
        let shift = shift.filter(|shift| !shift.earlier_rejections.contains(&one.uid))?;
        (one.cause == RejectionCause::Topology).then(|| topology::rejected_since(one, shift))
    };
    let without_plugin = |one: &Rejection| match &one.cause {
        RejectionCause::PluginAway(resource) => Some(admission::rejected(&one.pod, &one.uid, resource)),
        RejectionCause::Topology => None,
    };
    let faults = (shift.map(topology::advisory).into_iter())
        .chain(rejected.iter().filter_map(since_shift).take(MAX_REJECTIONS))
        .chain(rejected.iter().filter_map(without_plugin).take(MAX_REJECTIONS));
    out.findings.set(Scope::Admissions, faults.collect(), now);
}
