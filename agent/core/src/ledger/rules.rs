//! Faults of the ledger itself.

use std::collections::BTreeMap;

use super::overlaps::{DeviceOverlap, Overlap};
use crate::model::{Actor, CpuLedger, CpuSet, Dispute, Doubt, Fault, Holder, Rule, WorkloadName};

pub fn unusable(doubt: &Doubt) -> Fault {
    let Doubt { file, cause, .. } = doubt;
    let message =
        format!("{file} cannot be used ({cause}), so what it promises is not guarded until that is fixed.");
    Fault { observed: Some(cause.clone()), ..Fault::new(Rule::LedgerUnusable, message) }.about(file)
}

/// `what` is the part of the ledger, as in "memory nodes".
pub fn action_limit_reached(what: &str, limit: usize) -> Fault {
    let message = format!(
        "The ledger's {what} disagree with more than {limit} workloads that no outsider has touched, so the ledger is \
         the likelier fault. Nothing is refused or repaired for {what} until the two agree; if the ledger is right, \
         run `allocguard arm`."
    );
    Fault { observed: Some(what.to_owned()), ..Fault::new(Rule::ActionLimitReached, message) }.about(what)
}

/// CPUs that the ledger gives out twice.
#[derive(Clone, Debug, PartialEq)]
pub struct Contradiction {
    pub holder: Holder,
    /// `None` is the shared pool.
    pub other: Option<Holder>,
    pub cpus: CpuSet,
}

/// Entries of one group may overlap: containers reuse the CPUs of their pod's init containers. Entries
/// of groups that do not run may too, as nothing is on their CPUs.
pub fn contradictions(ledger: &CpuLedger, is_live: impl Fn(&Holder) -> bool) -> Vec<Contradiction> {
    let mut found = Vec::new();
    let mut first_holder: BTreeMap<u32, (&Holder, &CpuSet)> = BTreeMap::new();
    for (holder, cpus) in ledger.exclusive.iter().filter(|(holder, _)| is_live(holder)) {
        if cpus.intersects(&ledger.pool) {
            found.push(Contradiction { holder: holder.clone(), other: None, cpus: cpus & &ledger.pool });
        }
        let earlier: BTreeMap<_, _> =
            cpus.iter().map(|cpu| *first_holder.entry(cpu).or_insert((holder, cpus))).collect();
        for (other, theirs) in earlier.into_iter().filter(|(other, _)| other.group != holder.group) {
            found.push(Contradiction {
                holder: holder.clone(),
                other: Some(other.clone()),
                cpus: cpus & theirs,
            });
        }
    }
    found
}

/// The shared pins that reach another group's exclusive CPUs.
pub fn pins_on_owners(
    ledger: &CpuLedger,
    is_live: impl Fn(&Holder) -> bool,
) -> impl Iterator<Item = Contradiction> {
    let exclusive = CpuSet::union_of(ledger.exclusive.values());
    let reaching = ledger.pins.iter().filter(move |(_, pin)| pin.most.intersects(&exclusive));
    let pairs = reaching.flat_map(|pin| ledger.exclusive.iter().map(move |entry| (pin, entry)));
    pairs.filter_map(move |((other, pin), (holder, cpus))| {
        let is_rival = other.group != holder.group && pin.most.intersects(cpus);
        let are_owners = ledger.exclusive.get(other).is_some_and(|own| own.intersects(cpus));
        (is_rival && !are_owners && is_live(holder) && is_live(other)).then(|| Contradiction {
            holder: holder.clone(),
            other: Some(other.clone()),
            cpus: cpus & &pin.most,
        })
    })
}

pub fn conflict(found: &Contradiction, name_of: impl Fn(&Holder) -> std::sync::Arc<WorkloadName>) -> Fault {
    let (name, cpus) = (name_of(&found.holder), &found.cpus);
    let other = found.other.as_ref().map(name_of);
    let message = match &other {
        Some(other) => {
            format!("The ledger gives CPUs {cpus} to both {name} and {other}; recreate one of them.")
        }
        None => format!(
            "The ledger gives CPUs {cpus} to {name} and also keeps them in the shared pool; a kubelet will not \
             restart on that, so drain the node and remove its CPU checkpoint."
        ),
    };
    let about = format!("{name} {}", other.as_ref().map_or("", |other| &other.name));
    Fault { other, observed: Some(cpus.to_string()), ..Fault::new(Rule::LedgerConflict, message) }
        .of(&name)
        .about(about)
}

pub fn overlap(overlap: &Overlap) -> Fault {
    let Overlap { owner, other, titles: [own, theirs], cpus } = overlap;
    let (name, other) = (owner.name(), other.name());
    let message = format!(
        "{name} has CPUs {cpus} from {own} alone, but {theirs} runs {other} there; keep the two orchestrators to \
         CPUs of their own."
    );
    Fault {
        other: Some(other.clone()),
        observed: Some(cpus.to_string()),
        ..Fault::new(Rule::LedgerConflict, message)
    }
    .of(name)
    .about(format!("{name} {theirs}"))
}

pub fn device_overlap(
    overlap: &DeviceOverlap,
    name_of: impl Fn(&Holder) -> std::sync::Arc<WorkloadName>,
) -> Fault {
    let DeviceOverlap { path, holders, titles: [own, theirs] } = overlap;
    let [name, other] = holders.map(name_of);
    let message = format!(
        "{name} has device {path} from {own} alone, but {theirs} has given it to {other} too; take it from one of them."
    );
    Fault { observed: Some(path.to_string()), ..Fault::new(Rule::LedgerConflict, message) }
        .of(&name)
        .against(&other)
        .about(format!("{path} {name} {other}"))
}

/// `writers` are the last two that wrote different values.
pub fn disputed(
    dispute: &Dispute,
    name: &std::sync::Arc<WorkloadName>,
    winner: Option<&str>,
    (writers, flips): (&[(CpuSet, Actor)], u64),
) -> Fault {
    let [one, other] = dispute.claims.clone().map(|(authority, cpus)| match cpus {
        Some(cpus) => format!("CPUs {cpus} by {authority}"),
        None => format!("the shared pool by {authority}"),
    });
    let fight = match writers {
        [(first, one), (second, other)] => {
            format!(", and {one} writes {first} while {other} writes {second} (flips: {flips})")
        }
        _ => String::new(),
    };
    let advice = match winner {
        Some(winner) => format!("allocguard goes by {winner}"),
        None if let Some(id) = &name.allocation => format!(
            "an update in place has changed only the record, and nothing is done about CPUs until `nomad alloc stop {id}`"
        ),
        None if dispute.claims[0].0 != "Koordinator" => {
            "nothing is done about CPUs until the kubelet's CPU policy is none".to_owned()
        }
        None => {
            "nothing is done about the CPUs of Koordinator's pods until the kubelet's policy is none or `authority` is set".to_owned()
        }
    };
    Fault::new(Rule::LedgerConflict, format!("{name} is given {one} and {other}{fight}; {advice}."))
        .of(name)
        .by(writers.last().map(|(_, writer)| writer))
        .comparing(one, other)
        .about(&dispute.holder.group)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(pool: &str, entries: &[(&str, &str, &str)]) -> Vec<(String, bool)> {
        let exclusive =
            entries.iter().map(|(pod, name, cpus)| (Holder::new(pod, name), cpus.parse().unwrap())).collect();
        let ledger = CpuLedger { pool: pool.parse().unwrap(), exclusive, ..CpuLedger::default() };
        let found = contradictions(&ledger, |holder| &*holder.group != "ended");
        found.into_iter().map(|found| (found.cpus.to_string(), found.other.is_some())).collect()
    }

    #[test]
    fn a_cpu_in_two_places_is_a_contradiction() {
        assert_eq!(found("0-2", &[("a", "app", "2-3")]), [("2".into(), false)]);
        assert_eq!(found("0", &[("a", "app", "1-3"), ("b", "app", "2-4")]), [("2-3".into(), true)]);
    }

    #[test]
    fn init_containers_and_ended_pods_are_not() {
        assert_eq!(found("0-1", &[("a", "init", "2"), ("a", "app", "2-3"), ("ended", "app", "2-3")]), []);
    }
}
