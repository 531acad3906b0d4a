//! `kubelet_internal_checkpoint`: device plugin allocations, in the layouts before and since Kubernetes 1.20.

use std::collections::{BTreeMap, BTreeSet};

use allocguard_core::model::CpuSet;
use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::checksum::{Checksum, go_list, go_map, go_nullable_list};
use super::{Fields, lower_case, take};
use crate::authorities::devices::{Handout, is_gpu, names_all};
use crate::host::devices::nvidia;
use crate::host::files::names_in;

const RDMA_NODES: &str = "/dev/infiniband";

#[derive(Debug, Serialize)]
pub struct DeviceState {
    pub entries: Vec<DeviceEntry>,
    /// By resource, the devices that were healthy when the file was written.
    pub registered: BTreeMap<String, Vec<String>>,
    pub checksum: Checksum,
}

#[derive(Debug, Serialize)]
pub struct DeviceEntry {
    pub pod_uid: String,
    pub container: String,
    pub resource: String,
    pub device_ids: BTreeSet<String>,
    /// Empty where the plugin or the layout gives no topology.
    pub numa_nodes: Vec<i64>,
    /// The NUMA nodes that each device is near, by its id.
    #[serde(skip)]
    pub near: BTreeMap<String, CpuSet>,
    #[serde(flatten)]
    pub response: AllocateResponse,
    /// The file has no plain list of host paths. `inspect` works it out.
    pub host_paths: Vec<String>,
    /// Why `response` is empty, if it could not be decoded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// The device plugin API's `ContainerAllocateResponse`.
#[derive(Message, Serialize)]
pub struct AllocateResponse {
    #[prost(btree_map = "string, string", tag = "1")]
    pub env: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "2")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "3")]
    pub device_nodes: Vec<DeviceSpec>,
    #[prost(btree_map = "string, string", tag = "4")]
    pub annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "5")]
    pub cdi_devices: Vec<CdiDevice>,
}

#[derive(Message, Serialize)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub container_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
    #[prost(bool, tag = "3")]
    pub read_only: bool,
}

#[derive(Message, Serialize)]
pub struct DeviceSpec {
    #[prost(string, tag = "1")]
    pub container_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
    #[prost(string, tag = "3")]
    pub permissions: String,
}

#[derive(Message, Serialize)]
pub struct CdiDevice {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Deserialize)]
struct StoredEntry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    #[serde(rename = "ContainerName")]
    container: String,
    #[serde(rename = "ResourceName")]
    resource: String,
    #[serde(rename = "DeviceIDs")]
    ids: StoredIds,
    #[serde(rename = "AllocResp")]
    response: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "device ids, as a list or by NUMA node")]
enum StoredIds {
    ByNode(BTreeMap<String, Vec<String>>),
    Plain(Option<Vec<String>>),
}

impl StoredEntry {
    /// The entry, and its part of the checksum's input.
    fn decode(self) -> Result<(DeviceEntry, String)> {
        let Self { pod_uid, container, resource, ids, response } = self;
        let (rendered_ids, by_node) = match ids {
            StoredIds::Plain(ids) => (
                format!("([]string){}", go_nullable_list(ids.as_ref())),
                BTreeMap::from([(-1, ids.unwrap_or_default())]),
            ),
            StoredIds::ByNode(ids) => {
                let numbered = ids.into_iter().map(|(node, ids)| Ok((node.parse::<i64>()?, ids)));
                let ids: BTreeMap<_, _> =
                    numbered.collect::<Result<_>>().context("a NUMA node is not a number")?;
                (format!("(checkpoint.DevicesPerNUMA){}", go_map(&ids, go_list)), ids)
            }
        };
        let bytes = response.map(|text| BASE64_STANDARD.decode(text)).transpose();
        let rendering = format!(
            "{{PodUID:(string){pod_uid} ContainerName:(string){container} ResourceName:(string){resource} \
             DeviceIDs:{rendered_ids} AllocResp:([]uint8){}}}",
            go_nullable_list(bytes.as_ref().ok().and_then(Option::as_ref))
        );
        let decoded = bytes
            .map_err(anyhow::Error::from)
            .and_then(|bytes| Ok(AllocateResponse::decode(&*bytes.unwrap_or_default())?));
        let error = decoded
            .as_ref()
            .err()
            .map(|error| format!("AllocResp of {pod_uid}/{container} cannot be decoded: {error}"));
        let numa_nodes = by_node.keys().copied().filter(|node| *node >= 0).collect();
        let mut near = BTreeMap::<_, CpuSet>::new();
        for (node, ids) in &by_node {
            let Ok(Ok(node)) = u64::try_from(*node).map(|node| CpuSet::from_members([node])) else {
                continue;
            };
            for id in ids {
                let nodes = near.entry(id.clone()).or_default();
                *nodes = &*nodes | &node;
            }
        }
        let device_ids = by_node.into_values().flatten().collect();
        let response = decoded.unwrap_or_default();
        Ok((
            DeviceEntry {
                pod_uid,
                container,
                resource,
                device_ids,
                numa_nodes,
                near,
                response,
                host_paths: Vec::new(),
                error,
            },
            rendering,
        ))
    }
}

impl DeviceEntry {
    /// Gathers the devices from every place where a plugin can name them.
    pub fn handout(&self) -> Handout<'_> {
        let AllocateResponse { env, mounts, device_nodes, annotations, cdi_devices } = &self.response;
        let annotated = annotations
            .iter()
            .filter(|(key, _)| key.contains("cdi.k8s.io/"))
            .flat_map(|(_, names)| names.split(','));
        let names_functions = |key: &str| key.starts_with("PCIDEVICE_") || key.starts_with("PCI_RESOURCE_");
        let addresses = env
            .iter()
            .filter(|(key, _)| names_functions(key) && !key.ends_with("_INFO"))
            .flat_map(|(_, list)| list.split(','));
        let mounted = mounts
            .iter()
            .filter_map(|mount| mount.container_path.strip_prefix("/var/run/nvidia-container-devices/"));
        let visible =
            env.get("NVIDIA_VISIBLE_DEVICES").into_iter().flat_map(|list| list.split(',')).chain(mounted);
        // An index or a CDI path says less than the id does.
        let (mut visible_gpus, others): (Vec<_>, Vec<_>) = visible.partition(|name| is_gpu(name));
        let ids = self.device_ids.iter().map(|id| id.split_once("::").map_or(&**id, |(device, _)| device));
        if others.iter().any(|name| name.starts_with(|first: char| first.is_ascii_digit())) {
            visible_gpus.extend(ids.clone());
        }
        visible_gpus.dedup();
        // NVIDIA's runtime adds these by the plugin's switches.
        let has_mofed = env.get("NVIDIA_MOFED").is_some_and(|switch| switch == "enabled");
        let adapters = has_mofed
            .then(|| names_in(RDMA_NODES))
            .into_iter()
            .flatten()
            .filter(|name| name.starts_with("uverbs"));
        let channels = env.get("NVIDIA_IMEX_CHANNELS").into_iter().flat_map(|list| list.split(','));
        let channels = channels.filter_map(|id| id.parse::<u32>().ok());
        let riders = (adapters.map(|name| format!("{RDMA_NODES}/{name}")))
            .chain(channels.map(|id| nvidia::host_path(&format!("nvidia-caps-imex-channels/channel{id}"))));
        Handout {
            borrowed: self.device_ids.iter().any(|id| names_all(id)),
            riders: riders.collect(),
            host_nodes: Vec::new(),
            nodes: device_nodes
                .iter()
                .map(|node| [&*node.host_path, &node.container_path, &node.permissions])
                .collect(),
            cdi_names: cdi_devices.iter().map(|device| &*device.name).chain(annotated).collect(),
            names: ids.chain(addresses).collect::<BTreeSet<_>>().into_iter().collect(),
            divided: self.device_ids.iter().any(|id| id.contains("::"))
                || visible_gpus.iter().any(|gpu| !self.device_ids.contains(*gpu)),
            visible_gpus,
        }
    }
}

impl DeviceState {
    pub(super) fn from_fields(mut fields: Fields) -> Result<Self> {
        let mut data = lower_case(take(&mut fields, "Data")?);
        ensure!(
            data.contains_key("poddeviceentries"),
            "it is JSON, but not a CPU, memory or device checkpoint of the kubelet"
        );
        let stored: Option<Vec<StoredEntry>> = take(&mut data, "PodDeviceEntries")?;
        let registered: BTreeMap<String, Option<Vec<String>>> = take(&mut data, "RegisteredDevices")?;
        let is_null = stored.is_none();
        let (entries, renderings): (Vec<_>, Vec<_>) =
            stored.into_iter().flatten().map(StoredEntry::decode).collect::<Result<_>>()?;
        let rendering = format!(
            "(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry){} RegisteredDevices:(map[string][]string){}}}",
            go_nullable_list((!is_null).then_some(renderings)),
            go_map(&registered, |ids| go_nullable_list(ids.as_ref()))
        );
        let checksum = Checksum::compare(take(&mut fields, "Checksum")?, &rendering);
        let registered =
            registered.into_iter().map(|(resource, ids)| (resource, ids.unwrap_or_default())).collect();
        Ok(Self { entries, registered, checksum })
    }

    pub fn problem(&self) -> Option<&str> {
        self.entries.iter().find_map(|entry| entry.error.as_deref())
    }
}
