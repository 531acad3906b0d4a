//! The narrowest settings that would keep `enforce` from acting on what was found.

use std::collections::BTreeSet;

use allocguard_core::model::WorkloadName;
use serde_json::Value;

use crate::text;

/// A TOML string. JSON's escapes are TOML's too.
fn quoted(text: &str) -> String {
    text::inert_json(Value::from(text).to_string())
}

/// A controller ends its pods' names with hashes, of letters that spell no word.
pub fn without_hashes(pod: &str) -> String {
    let is_hash = |part: &str| {
        part.len() >= 5 && part.chars().all(|letter| "bcdfghjklmnpqrstvwxz2456789".contains(letter))
    };
    let kept = pod.split('-').count() - pod.rsplit('-').take(2).take_while(|part| is_hash(part)).count();
    match pod.split('-').take(kept).collect::<Vec<_>>().join("-") {
        stem if stem.is_empty() || stem == pod => pod.to_owned(),
        stem => stem + "-*",
    }
}

/// What matches this workload and its successors, and as little else as a pattern can.
fn pattern(workload: &WorkloadName) -> String {
    match workload {
        WorkloadName { namespace: Some(namespace), pod: Some(pod), .. } if without_hashes(pod) != *pod => {
            format!("{namespace}/{}", without_hashes(pod))
        }
        // The last part is the allocation's id.
        WorkloadName { name, job: Some(_), .. } => {
            name.rsplit_once('/').map_or(&**name, |(task, _)| task).to_owned()
        }
        WorkloadName { name, .. } => name.clone(),
    }
}

/// Returns TOML for the configuration file.
pub fn suggest<'a>(findings: impl Iterator<Item = (&'a str, &'a WorkloadName)>) -> String {
    let (mut infrastructure, mut overrides) = (BTreeSet::new(), BTreeSet::new());
    for (rule, workload) in findings {
        let group = workload.pod.as_deref().map(without_hashes).or_else(|| workload.job.clone());
        if let ("device-foreign", Some(namespace), Some(group)) = (rule, &workload.namespace, group) {
            infrastructure.insert(quoted(&format!("{namespace}/{group}")));
            continue;
        }
        let place = match &*workload.name {
            "" => "# This is for all workloads, since the finding names none.\n".to_owned(),
            _ => format!("workload = {}\n", quoted(&pattern(workload))),
        };
        overrides.insert(format!("\n[[override]]\nrule = {}\n{place}mode = \"audit\"\n", quoted(rule)));
    }
    let infrastructure = (!infrastructure.is_empty())
        .then(|| format!("infrastructure = [{}]\n", Vec::from_iter(infrastructure).join(", ")));
    infrastructure.into_iter().chain(overrides).collect::<String>().trim_start().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_controllers_hashes_become_a_pattern() {
        let pods = ["dcgm-exporter-x7k2p", "web-7d4b9c8f6d-x7k2p", "db-0", "redis-cache", "x7k2p"];
        assert_eq!(pods.map(without_hashes), ["dcgm-exporter-*", "web-*", "db-0", "redis-cache", "x7k2p"]);
    }
}
