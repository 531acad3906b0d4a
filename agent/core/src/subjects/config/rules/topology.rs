//! What the scheduler is told about the node must be true, and it must have taken note.

use crate::model::{Fault, PolicyShift, Published, Quantity, Rejection, Rule, Setup};

const REFRESH: &str =
    "restart the scheduler that has the NodeResourceTopology plugin, or set its cache's resyncScope to All";

fn differs(what: &str, own: impl ToString, published: impl ToString) -> Fault {
    let (own, published) = (own.to_string(), published.to_string());
    let message = format!(
        "The NodeResourceTopology object gives {what} as {published}, but on the node that is {own}; restart the \
         topology exporter."
    );
    Fault::new(Rule::TopologyStale, message)
        .about(format!("{what} {own} {published}"))
        .comparing(own, published)
}

/// Without `counts_allocatable`, the exporter has a notion of its own of what can be handed out.
pub fn stale(setup: &Setup, published: &Published, counts_allocatable: bool) -> Vec<Fault> {
    let policies = setup.policy.differences(&published.policy);
    let mut faults: Vec<_> = policies.map(|[key, own, theirs]| differs(key, own, theirs)).collect();
    if published.zones.is_empty() || setup.zones.is_empty() {
        return faults;
    }
    // Some exporters leave out a NUMA node that has no CPUs.
    let is_missing =
        setup.zones.iter().any(|(node, zone)| !zone.cpus.is_empty() && !published.zones.contains_key(node));
    if is_missing || published.zones.keys().any(|node| !setup.zones.contains_key(node)) {
        let names =
            |nodes: Vec<&u32>| nodes.iter().map(|node| format!("node-{node}")).collect::<Vec<_>>().join(", ");
        faults.push(differs(
            "the zones",
            names(setup.zones.keys().collect()),
            names(published.zones.keys().collect()),
        ));
    }
    for (node, zone) in &setup.zones {
        // An exporter can be told to leave resources out, so only those that it lists count.
        for (resource, amounts) in published.zones.get(node).into_iter().flatten() {
            let capacity = (resource == "cpu").then_some(zone.cpus.len() as u64);
            let allocatable = zone.allocatable.get(resource).copied().filter(|_| counts_allocatable);
            let pairs = [
                ("capacity", capacity, amounts.capacity),
                ("allocatable amount", allocatable, amounts.allocatable),
            ];
            faults.extend(pairs.into_iter().find_map(|(measure, own, theirs)| {
                let (own, theirs) = (Quantity::from(own?), theirs?);
                (own != theirs)
                    .then(|| differs(&format!("the {measure} of {resource} in node-{node}"), own, theirs))
            }));
        }
    }
    faults
}

pub fn advisory(PolicyShift { from, to, at, .. }: &PolicyShift) -> Fault {
    let message = format!(
        "The published topology policy has changed from {from} to {to}, and the scheduler may still place pods by \
         its cached copy; {REFRESH}."
    );
    Fault::new(Rule::TopologyChanged, message).about(at.as_nanos()).comparing(from, to)
}

pub fn rejected_since(
    Rejection { pod, uid, .. }: &Rejection,
    PolicyShift { from, to, .. }: &PolicyShift,
) -> Fault {
    let message = format!(
        "{pod} was rejected with TopologyAffinityError after the published policy changed from {from} to {to}, so \
         the scheduler may still use the old one; {REFRESH}."
    );
    Fault::new(Rule::TopologyStale, message).of(pod).about(uid).comparing(to, from)
}
