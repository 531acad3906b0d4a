//! One CDI spec file, in JSON or YAML.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::text;

#[derive(Debug, Serialize)]
pub struct Spec {
    pub version: String,
    pub devices: Vec<Device>,
}

#[derive(Debug, Serialize)]
pub struct Device {
    /// The device's full name, as in `vendor/class=name`.
    pub name: String,
    /// Its own, and then those that the file gives to all of its devices.
    pub device_nodes: Vec<Node>,
    pub host_paths: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Node {
    #[serde(rename(serialize = "container_path"))]
    pub path: String,
    #[serde(rename(deserialize = "hostPath"), skip_serializing_if = "Option::is_none")]
    pub host_path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub major: Option<u32>,
    /// Left out when it is 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minor: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permissions: Option<String>,
    /// The file gives it to each of its devices.
    #[serde(skip)]
    pub is_common: bool,
}

impl Node {
    pub fn own_host_path(&self) -> Option<&str> {
        self.host_path.as_deref().filter(|path| !path.is_empty())
    }

    pub fn path_on_host(&self) -> &str {
        self.own_host_path().unwrap_or(&self.path)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredSpec {
    cdi_version: String,
    kind: String,
    devices: Option<Vec<StoredDevice>>,
    container_edits: Option<Edits>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredDevice {
    name: String,
    container_edits: Option<Edits>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Edits {
    device_nodes: Option<Vec<Node>>,
}

/// A pipe is no device, and gets no rule.
fn nodes(edits: Option<Edits>) -> Vec<Node> {
    let all = edits.and_then(|edits| edits.device_nodes).into_iter().flatten();
    all.filter(|node| node.r#type.as_deref() != Some("p")).collect()
}

impl Spec {
    /// Each device repeats the file's own nodes, so a small file could otherwise fill the memory.
    const MAX_NODES: usize = 100_000;

    pub fn parse(content: &str) -> Result<Self> {
        let is_json = content.trim_start().starts_with('{');
        let stored: StoredSpec = match is_json.then(|| text::parse_saved_json(content)) {
            Some(Ok(stored)) => stored,
            Some(Err(error)) => text::parse_yaml(content).map_err(|_| error)?,
            None => text::parse_yaml(content)?,
        };
        let (kind, listed, mut common) =
            (stored.kind, stored.devices.unwrap_or_default(), nodes(stored.container_edits));
        common.iter_mut().for_each(|node| node.is_common = true);
        ensure!(kind.contains('/'), "its kind {kind:?} is not of the form vendor/class");
        ensure!(!listed.is_empty(), "it lists no devices");
        ensure!(
            listed.len() * common.len() <= Self::MAX_NODES,
            "it gives out more than {} nodes",
            Self::MAX_NODES
        );
        let mut names = std::collections::BTreeSet::new();
        let device = |device: StoredDevice| {
            let name = format!("{kind}={}", device.name);
            ensure!(!device.name.is_empty(), "a device has no name");
            ensure!(names.insert(device.name), "device {name} is listed twice");
            let device_nodes = [nodes(device.container_edits), common.clone()].concat();
            ensure!(device_nodes.iter().all(|node| !node.path.is_empty()), "a node of {name} has no path");
            let host_paths = device_nodes.iter().map(|node| node.path_on_host().to_owned()).collect();
            Ok(Device { name, device_nodes, host_paths })
        };
        Ok(Self {
            version: stored.cdi_version,
            devices: listed.into_iter().map(device).collect::<Result<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_cdi_specs() {
        let samples = [
            "cdiVersion: 0.5.0\nkind: a/b\ncontainerEdits: &a {deviceNodes: [{path: /dev/c, major: 1, minor: 2, type: c}]}\n\
             devices:\n- name: d\n  containerEdits: *a\n",
            r#"{"cdiVersion":"0.5.0","kind":"a/b","devices":[{"name":"d","containerEdits":{"deviceNodes":[{"path":"/c"}]}}]}"#,
        ];
        crate::fuzz::text(&samples, |text| Spec::parse(text).is_ok());
    }
}
