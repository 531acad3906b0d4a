//! A container's OCI bundle, which its runtime writes before it makes the cgroup.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use allocguard_core::model::{DeviceKind, DeviceNumber, Mount, Time, Workload};
use serde::Deserialize;

use crate::host::clock;
use crate::text;

/// The id in the name of a container's cgroup, under either cgroup driver.
pub fn container_id(leaf: &str) -> Option<&str> {
    let name = leaf.strip_suffix(".scope").unwrap_or(leaf);
    let (prefix, id) = name.split_at_checked(name.len().checked_sub(64)?)?;
    let is_containers = (prefix.is_empty() || prefix.ends_with(['-', ':'])) && !prefix.contains("conmon");
    (is_containers && id.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(id)
}

const USUAL_LEAF: &str = "container";
const RUNC_STATES: [&str; 3] = ["/run/containerd/runc/k8s.io", "/run/runc", "/run/docker/runtime-runc/moby"];

/// Whether `path`, a child of the workload's cgroup, is where crun keeps its processes. runc makes no such child, so
/// there it is the workload's own.
pub fn is_leaf_of(workload: &Workload, path: &str) -> bool {
    let mut names = path.rsplit('/');
    let is_runcs =
        |id: &str| RUNC_STATES.iter().any(|root| Path::new(root).join(id).join("state.json").exists());
    names.next() == Some(workload.leaf_name.as_deref().unwrap_or(USUAL_LEAF))
        && names.next().and_then(container_id).is_some_and(|id| !is_runcs(id))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Bundle {
    #[serde(rename = "ociVersion")]
    pub version: String,
    pub annotations: BTreeMap<String, String>,
    mounts: Option<Vec<Mount>>,
    process: Process,
    linux: Linux,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Process {
    env: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Linux {
    resources: Resources,
    devices: Option<Vec<Device>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    cpu: Cpu,
    devices: Option<Vec<Device>>,
}

#[derive(Default, Deserialize)]
pub struct Cpu {
    pub cpus: Option<String>,
    pub mems: Option<String>,
    pub shares: Option<usize>,
}

/// A node to make, or a rule of the device filter.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Device {
    path: String,
    allow: bool,
    r#type: String,
    major: Option<i64>,
    minor: Option<i64>,
    access: String,
}

impl Device {
    fn number(&self) -> Option<DeviceNumber> {
        let kind = match self.r#type.as_str() {
            "c" => DeviceKind::Char,
            "b" => DeviceKind::Block,
            _ => return None,
        };
        Some(DeviceNumber { kind, major: self.major?.try_into().ok()?, minor: self.minor?.try_into().ok()? })
    }
}

/// A node that a container was given.
#[derive(Clone, Debug, PartialEq)]
pub struct GivenNode {
    pub container_path: String,
    pub number: DeviceNumber,
    pub access: String,
}

impl Bundle {
    /// The first of these that can be read, and when it was written.
    pub fn read(folders: impl IntoIterator<Item = PathBuf>) -> Option<(Self, Time)> {
        let (content, metadata) =
            folders.into_iter().find_map(|folder| text::read(&folder.join("config.json")).ok())?;
        Some((text::parse_saved_json(&content).ok()?, clock::modified(&metadata)))
    }

    pub fn cpu(&self) -> &Cpu {
        &self.linux.resources.cpu
    }

    pub fn leaf_name(&self) -> Option<String> {
        self.annotations.get("run.oci.systemd.subgroup").cloned()
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables().rev().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn variables(&self) -> impl DoubleEndedIterator<Item = &String> {
        self.process.env.iter().flatten()
    }

    /// The mounts that bring the host's files into the container.
    pub fn mounted(&self) -> impl Iterator<Item = &Mount> {
        self.mounts.iter().flatten().filter(|mount| mount.source.is_absolute())
    }

    pub fn host_mounts(&self) -> Vec<Mount> {
        self.mounted().cloned().collect()
    }

    fn allowing(&self) -> impl Iterator<Item = &Device> {
        self.linux.resources.devices.iter().flatten().filter(|rule| rule.allow)
    }

    /// A privileged container's rules end in one that allows all.
    pub fn has_device_filter(&self) -> bool {
        let is_for_all =
            |rule: &&Device| ["", "a"].contains(&&*rule.r#type) && rule.major.is_none_or(|major| major < 0);
        self.linux.resources.devices.iter().flatten().rfind(is_for_all).is_some_and(|rule| !rule.allow)
    }

    pub fn allowed_devices(&self) -> Vec<DeviceNumber> {
        self.allowing().filter_map(Device::number).collect()
    }

    /// Those that have a rule of their own, which a privileged container's have not.
    pub fn given_nodes(&self) -> Vec<GivenNode> {
        let given = |node: &Device| {
            let number = node.number()?;
            let access = self.allowing().find(|rule| rule.number() == Some(number))?.access.clone();
            Some(GivenNode { container_path: node.path.clone(), number, access })
        };
        self.linux.devices.iter().flatten().filter_map(given).collect()
    }
}

/// What a container's path is on the host. A later mount hides an earlier one.
pub fn host_path(mounts: &[Mount], path: &Path) -> Option<PathBuf> {
    mounts.iter().rev().find_map(|mount| Some(mount.source.join(path.strip_prefix(&mount.destination).ok()?)))
}
