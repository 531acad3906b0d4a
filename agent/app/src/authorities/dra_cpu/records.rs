//! The three places that tie a claim's CPUs to a container: the kubelet's file, the driver's spec, and a variable.

use std::collections::BTreeMap;

use allocguard_core::model::CpuSet;
use anyhow::{Result, bail};
use serde::Deserialize;

use super::DRIVER;
use crate::authorities::kubelet::checkpoint::Checkpoint;
use crate::text;

/// By the UID of a claim.
pub type ByClaim<T> = BTreeMap<String, T>;

#[derive(Deserialize)]
struct Spec {
    devices: Option<Vec<Device>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    container_edits: Edits,
}

#[derive(Deserialize)]
struct Edits {
    env: Vec<String>,
}

/// Of variables such as `DRA_CPUSET_<UID>=2-3`.
pub fn variables<'a>(all: impl Iterator<Item = &'a String>) -> ByClaim<CpuSet> {
    let claim = |variable: &String| {
        let (uid, cpus) = variable.strip_prefix("DRA_CPUSET_")?.split_once('=')?;
        Some((uid.to_owned(), cpus.parse().ok()?))
    };
    all.filter_map(claim).collect()
}

pub fn parse_spec(content: &str) -> Result<ByClaim<CpuSet>> {
    let Spec { devices } = text::parse_saved_json(content)?;
    Ok(variables(devices.iter().flatten().flat_map(|device| &device.container_edits.env)))
}

pub fn parse_pods(content: &str) -> Result<ByClaim<Vec<String>>> {
    let Checkpoint::Dra(state) = Checkpoint::parse(content)? else {
        bail!("it is another of the kubelet's files")
    };
    let own =
        state.claims.into_iter().filter(|claim| claim.devices.iter().any(|device| device.driver == DRIVER));
    Ok(own.map(|claim| (claim.uid, claim.pod_uids)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPEC: &str = r#"{"cdiVersion": "0.8.0", "kind": "dra.k8s.io/cpu", "devices": [
        {"name": "claim-a", "containerEdits": {"env": ["DRA_CPUSET_a=2-3"]}},
        {"name": "claim-b", "containerEdits": {"env": ["OTHER=1", "DRA_CPUSET_b=5"]}}]}"#;

    #[test]
    fn a_spec_can_have_several_claims() {
        let expected = [("a", "2-3"), ("b", "5")].map(|(uid, cpus)| (uid.to_owned(), cpus.parse().unwrap()));
        assert_eq!(parse_spec(SPEC).unwrap(), expected.into());
    }

    #[test]
    fn fuzz_the_cpu_drivers_spec() {
        crate::fuzz::text(&[SPEC], |text| parse_spec(text).is_ok());
    }
}
