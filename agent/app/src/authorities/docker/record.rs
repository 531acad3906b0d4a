//! A container's `hostconfig.json` and `config.v2.json`. Docker replaces both before it changes the cgroup.

use std::collections::BTreeMap;
use std::path::Path;

use allocguard_core::model::{Doubt, Time};
use anyhow::Result;
use serde::Deserialize;

use crate::authorities::secondary::containers::{Record, Terms};
use crate::authorities::secondary::{EXCLUSIVE_KEY, Saved, cpu_list};
use crate::text;

/// These move their containers without telling Docker.
const ORCHESTRATORS_LABELS: [&str; 2] = ["com.hashicorp.nomad.alloc_id", "io.kubernetes.pod.uid"];
const MOST_GPUS: i64 = 64;

pub struct Files {
    terms: Saved<Terms>,
    identity: Saved<Identity>,
}

struct Identity {
    name: String,
    exclusive: Option<String>,
    is_an_orchestrators: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HostConfig {
    cpuset_cpus: String,
    cpuset_mems: String,
    #[serde(default)]
    privileged: bool,
    devices: Option<Vec<Device>>,
    device_requests: Option<Vec<Request>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Device {
    path_on_host: String,
    path_in_container: String,
    cgroup_permissions: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Request {
    driver: String,
    count: i64,
    #[serde(rename = "DeviceIDs")]
    ids: Option<Vec<String>>,
    capabilities: Option<Vec<Vec<String>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    name: String,
    config: Config,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    labels: Option<BTreeMap<String, String>>,
}

fn parse_terms(content: &str) -> Result<Terms> {
    let stored: HostConfig = text::parse_saved_json(content)?;
    let node = |one: Device| [one.path_on_host, one.path_in_container, one.cgroup_permissions];
    let mut terms = Terms {
        cpus: cpu_list(&stored.cpuset_cpus)?,
        mems: cpu_list(&stored.cpuset_mems)?,
        nodes: stored.devices.into_iter().flatten().map(node).collect(),
        is_privileged: stored.privileged,
        ..Terms::default()
    };
    for Request { driver, count, ids, capabilities } in stored.device_requests.into_iter().flatten() {
        let wants_gpus = capabilities.iter().flatten().flatten().any(|capability| capability == "gpu");
        let ids = ids.unwrap_or_default();
        match &*driver {
            "cdi" => terms.cdi_names.extend(ids),
            "nvidia" | "" if driver.is_empty() && !wants_gpus => {}
            "nvidia" | "" if count < 0 => terms.gpus.push("all".to_owned()),
            "nvidia" | "" if ids.is_empty() => {
                terms.gpus.extend((0..count.min(MOST_GPUS)).map(|n| n.to_string()))
            }
            "nvidia" | "" => terms.gpus.extend(ids),
            _ => {}
        }
    }
    Ok(terms)
}

fn parse_identity(content: &str) -> Result<Identity> {
    let Container { name, config } = text::parse_saved_json(content)?;
    let mut labels = config.labels.unwrap_or_default();
    Ok(Identity {
        name: name.trim_start_matches('/').to_owned(),
        exclusive: labels.remove(EXCLUSIVE_KEY),
        is_an_orchestrators: ORCHESTRATORS_LABELS.iter().any(|label| labels.contains_key(*label)),
    })
}

impl Files {
    pub fn read(folder: &Path) -> Self {
        Self {
            terms: Saved::read(folder.join("hostconfig.json"), parse_terms),
            identity: Saved::read(folder.join("config.v2.json"), parse_identity),
        }
    }

    pub fn is_an_orchestrators(&self) -> bool {
        self.identity.value.as_ref().is_some_and(|identity| identity.is_an_orchestrators)
    }
}

impl Record for Files {
    fn refresh(&mut self) {
        self.terms.refresh();
        self.identity.refresh();
    }

    fn is_current(&self) -> bool {
        self.terms.is_current() && self.identity.is_current()
    }

    fn doubt(&self) -> Option<Doubt> {
        self.terms.doubt().or_else(|| self.identity.doubt())
    }

    fn changed_at(&self) -> Time {
        self.terms.changed_at
    }

    fn name(&self) -> Option<&str> {
        Some(&self.identity.value.as_ref()?.name)
    }

    fn terms(&self) -> Option<Terms> {
        Some(Terms {
            exclusive: self.identity.value.as_ref()?.exclusive.clone(),
            ..self.terms.value.clone()?
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST_CONFIG: &str = r#"{"CpusetCpus": "2-3", "CpusetMems": "", "Privileged": false,
        "Devices": [{"PathOnHost": "/dev/a", "PathInContainer": "/dev/b", "CgroupPermissions": "rw"}],
        "DeviceRequests": [{"Driver": "cdi", "Count": 0, "DeviceIDs": ["lab.test/card=0"], "Capabilities": null},
            {"Driver": "", "Count": 2, "DeviceIDs": null, "Capabilities": [["gpu"]]},
            {"Driver": "nvidia", "Count": 0, "DeviceIDs": ["GPU-1"]}, {"Driver": "", "Count": 3},
            {"Driver": "", "Count": -1, "Capabilities": [["compute", "gpu"]]}]}"#;

    #[test]
    fn each_way_to_ask_for_a_device_is_read() {
        let terms = parse_terms(HOST_CONFIG).unwrap();
        assert_eq!((terms.cpus, terms.mems), ("2-3".parse().ok(), None));
        assert_eq!(terms.nodes, [["/dev/a", "/dev/b", "rw"]]);
        assert_eq!(terms.cdi_names, ["lab.test/card=0"]);
        assert_eq!(terms.gpus, ["0", "1", "GPU-1", "all"]);
    }

    #[test]
    fn a_record_of_another_shape_is_not_one_without_pins() {
        assert!(parse_terms("{}").is_err() && parse_identity("{}").is_err());
    }

    #[test]
    fn fuzz_dockers_records() {
        crate::fuzz::text(&[HOST_CONFIG], |text| parse_terms(text).is_ok());
    }

    #[test]
    fn fuzz_dockers_names() {
        let identity = r#"{"Name": "/web", "Config": {"Labels": {"allocguard.exclusive": "true"}}}"#;
        crate::fuzz::text(&[identity], |text| parse_identity(text).is_ok());
    }
}
