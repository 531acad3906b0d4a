//! `cpu-intruded`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::attribution::Taking;
use super::holdings::Holding;
use super::tallies::{LATELY, Tallies};
use crate::known::Known;
use crate::model::{CpuSet, Fault, IntruderKind, Rule, Severity};

/// One unit, workload or interrupt, with all its programs on all of the owner's CPUs.
#[derive(Default)]
struct Culprit<'a> {
    displaced: Duration,
    cpus: CpuSet,
    worst: Option<(Duration, &'a Taking)>,
}

fn culprit_of(Taking { intruder, .. }: &Taking) -> String {
    match (intruder.interrupt, &intruder.of) {
        (Some(number), _) => format!("interrupt {number}"),
        (None, of) => of.as_ref().unwrap_or(&intruder.name).clone(),
    }
}

/// What is `open` stays so down to half the threshold, so that one at the edge does not flap.
pub fn intruded(
    known: &Known,
    holding: &Holding,
    tallies: &Tallies,
    set_apart: &CpuSet,
    open: &BTreeSet<String>,
) -> Vec<Fault> {
    let mut culprits = BTreeMap::<_, Culprit>::new();
    for (displaced, taking) in tallies.iter().map(|one| (one.displaced_lately(tallies.until), &one.sum)) {
        if !displaced.is_zero() {
            let culprit = culprits.entry(culprit_of(taking)).or_default();
            culprit.displaced += displaced;
            culprit.cpus = &culprit.cpus | &CpuSet::only(taking.cpu);
            culprit.worst =
                culprit.worst.filter(|(most, _)| *most >= displaced).or(Some((displaced, taking)));
        }
    }
    let threshold = known.settings.intrusion_threshold;
    culprits.retain(|name, one| one.displaced > if open.contains(name) { threshold / 2 } else { threshold });
    let fault = |(name, Culprit { displaced, cpus, worst }): (String, Culprit)| {
        let (owner, (_, taking)) = (holding.owners(known).next()?.name(), worst?);
        let (millis, about) = (displaced.as_millis(), if taking.is_estimate { "about " } else { "" });
        let message = format!(
            "{} kept {owner} waiting for {about}{millis} ms in {} s, on its exclusive CPUs {cpus}.",
            taking.intruder,
            LATELY.as_secs()
        );
        let was_promised = taking.intruder.kind == IntruderKind::Workload || cpus.intersects(set_apart);
        let fault = Fault::new(Rule::CpuIntruded, message)
            .against(owner)
            .by(taking.actor.as_ref())
            .about(name)
            .with_severity(if was_promised { Severity::Warning } else { Severity::Info });
        Some(Fault {
            workload: taking.workload.and_then(|id| known.workloads.get(id)).map(|one| one.name().clone()),
            observed: Some(cpus.to_string()),
            stolen_ms: millis.try_into().ok(),
            ..fault
        })
    };
    culprits.into_iter().filter_map(fault).collect()
}
