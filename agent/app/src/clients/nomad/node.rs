//! What Nomad says about the node and about its agent.

use std::path::PathBuf;

use allocguard_core::model::CpuSet;
use serde::{Deserialize, Serialize};

use super::{Devices, or_default};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Whole")]
pub struct Node {
    pub id: String,
    pub hostname: String,
    pub version: String,
    /// The cores that the client may give to tasks. Empty if it does not say.
    pub cores: CpuSet,
    pub devices: Vec<Instance>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Instance {
    pub resource: String,
    pub id: String,
    pub is_healthy: bool,
    /// The plugin's own spelling, which need not be a PCI address.
    pub pci_bus_id: Option<String>,
}

impl Node {
    /// An unknown version counts as a new one.
    pub fn is_older_than(&self, version: [u32; 2]) -> bool {
        let own: Vec<u32> = self.version.split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect();
        own.first_chunk().is_some_and(|own| *own < version)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Whole {
    #[serde(rename = "ID")]
    id: String,
    attributes: Option<Attributes>,
    node_resources: Option<Resources>,
    reserved_resources: Option<Resources>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Attributes {
    #[serde(rename = "nomad.version")]
    version: String,
    #[serde(rename = "unique.hostname")]
    hostname: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Resources {
    #[serde(deserialize_with = "or_default")]
    cpu: Cpu,
    #[serde(deserialize_with = "or_default")]
    devices: Vec<Group>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Cpu {
    reservable_cpu_cores: Option<Vec<u64>>,
    reserved_cpu_cores: Option<Vec<u64>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Group {
    #[serde(flatten)]
    kind: Devices,
    instances: Option<Vec<Member>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Member {
    #[serde(rename = "ID")]
    id: String,
    healthy: Option<bool>,
    locality: Option<Locality>,
}

#[derive(Deserialize)]
struct Locality {
    #[serde(rename = "PciBusID")]
    pci_bus_id: Option<String>,
}

impl TryFrom<Whole> for Node {
    type Error = String;

    fn try_from(whole: Whole) -> Result<Self, String> {
        let set = |cores: Option<Vec<u64>>| {
            CpuSet::from_members(cores.unwrap_or_default())
                .map_err(|error| format!("the node's cores: {error}"))
        };
        let (all, kept) =
            (whole.node_resources.unwrap_or_default(), whole.reserved_resources.unwrap_or_default());
        let instances = |Group { kind, instances }| {
            instances.into_iter().flatten().map(move |member: Member| Instance {
                resource: kind.resource(),
                id: member.id,
                is_healthy: member.healthy != Some(false),
                pci_bus_id: member
                    .locality
                    .and_then(|locality| locality.pci_bus_id)
                    .filter(|id| !id.is_empty()),
            })
        };
        let Attributes { version, hostname } = whole.attributes.unwrap_or_default();
        Ok(Self {
            id: whole.id,
            hostname,
            version,
            cores: &set(all.cpu.reservable_cpu_cores)? - &set(kept.cpu.reserved_cpu_cores)?,
            devices: all.devices.into_iter().flat_map(instances).collect(),
        })
    }
}

/// The answer to `/v1/agent/self`.
#[derive(Deserialize)]
pub(super) struct Agent {
    #[serde(default, deserialize_with = "or_default")]
    config: Config,
    #[serde(default, deserialize_with = "or_default")]
    stats: Stats,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Config {
    data_dir: PathBuf,
    #[serde(deserialize_with = "or_default")]
    client: ClientConfig,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ClientConfig {
    state_dir: PathBuf,
    cgroup_parent: String,
}

#[derive(Default, Deserialize)]
struct Stats {
    client: Option<ClientStats>,
}

#[derive(Deserialize)]
struct ClientStats {
    node_id: Option<String>,
}

impl Agent {
    /// `None` for a server.
    pub fn node_id(&self) -> Option<&String> {
        self.stats.client.as_ref()?.node_id.as_ref()
    }

    pub fn state_dir(&self) -> Option<PathBuf> {
        let Config { data_dir, client } = &self.config;
        [client.state_dir.clone(), data_dir.join("client")].into_iter().find(|folder| folder.is_absolute())
    }

    /// The client's `cgroup_parent`, as a cgroup's path. Only versions before 1.7 use it.
    pub fn cgroup_parent(&self) -> Option<String> {
        let parent = self.config.client.cgroup_parent.trim_matches('/');
        (!parent.is_empty()).then(|| format!("/{parent}"))
    }
}
