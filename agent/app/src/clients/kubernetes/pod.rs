//! The parts of a pod that allocguard reads.

use std::collections::BTreeMap;
use std::path::PathBuf;

use allocguard_core::model::{Mount, Quantity};
use serde::Deserialize;
use serde::de::IgnoredAny;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub(super) resource_version: String,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    pub labels: Labels,
    pub annotations: Labels,
    pub owner_references: Vec<Owner>,
    managed_fields: Vec<ManagedFields>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Owner {
    pub kind: String,
}

/// The scheduler's binding leaves no trace here, so this shows a node's name only if the pod was made with one.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ManagedFields {
    #[serde(rename = "fieldsV1")]
    fields: Fields,
}

impl ManagedFields {
    fn has_node_name(&self) -> bool {
        self.fields.spec.node_name.is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Fields {
    #[serde(rename = "f:spec")]
    spec: SpecFields,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct SpecFields {
    #[serde(rename = "f:nodeName")]
    node_name: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

impl Pod {
    /// A static pod's cgroup has the UID in this annotation, and not its mirror's.
    pub const MIRROR: &str = "kubernetes.io/config.mirror";

    pub fn uid_on_node(&self) -> &String {
        self.metadata.annotations.get(Self::MIRROR).unwrap_or(&self.metadata.uid)
    }

    pub fn has_ended(&self) -> bool {
        ["Succeeded", "Failed"].contains(&&*self.status.phase)
    }

    pub fn unhealthy_devices(&self) -> impl Iterator<Item = &String> {
        let statuses = self.status.container_statuses.iter().chain(&self.status.init_container_statuses);
        statuses.flat_map(Container::unhealthy_devices)
    }

    /// Whether it was made for this node, and not sent here by a scheduler.
    pub fn is_pinned(&self) -> bool {
        self.metadata.managed_fields.iter().any(ManagedFields::has_node_name)
    }

    /// Drops what would only cost memory, or make a pod seem to have changed.
    pub(super) fn slim(mut self, keep: fn(&str) -> bool) -> Self {
        self.metadata.resource_version.clear();
        self.metadata.managed_fields.retain(ManagedFields::has_node_name);
        self.metadata.managed_fields.shrink_to_fit();
        self.spec.keep_host_paths();
        // A map that is emptied keeps its room, and a new one has none.
        for pairs in [&mut self.metadata.labels, &mut self.metadata.annotations] {
            *pairs = pairs.extract_if(.., |key, _| keep(key) || key == Self::MIRROR).collect();
        }
        for statuses in [&mut self.status.container_statuses, &mut self.status.init_container_statuses] {
            statuses.retain(|status| {
                (status.resources != Resources::default() && self.status.qos_class == "Guaranteed")
                    || status.unhealthy_devices().next().is_some()
            });
            statuses.shrink_to_fit();
        }
        self.metadata.owner_references.shrink_to_fit();
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub ephemeral_containers: Vec<Container>,
    /// The resources that are set for the pod as a whole.
    pub resources: Resources,
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
    volumes: Vec<Volume>,
}

impl Spec {
    fn host_path(volumes: &[Volume], mount: &VolumeMount) -> Option<PathBuf> {
        let volume =
            volumes.iter().find(|volume| volume.name == mount.name && mount.sub_path_expr.is_empty())?;
        Some(volume.host_path.as_ref()?.path.join(&mount.sub_path).components().collect())
    }

    fn keep_host_paths(&mut self) {
        self.volumes.retain(|volume| volume.host_path.is_some());
        for container in self.containers.iter_mut().chain(&mut self.init_containers) {
            container.volume_mounts.retain(|mount| Self::host_path(&self.volumes, mount).is_some());
            container.volume_mounts.shrink_to_fit();
        }
        self.volumes.shrink_to_fit();
        self.containers.shrink_to_fit();
        self.init_containers.shrink_to_fit();
    }

    /// The host's paths that any container mounts.
    pub fn host_paths(&self) -> impl Iterator<Item = PathBuf> {
        let mounts = self.containers.iter().chain(&self.init_containers).flat_map(|one| &one.volume_mounts);
        mounts.filter_map(|mount| Self::host_path(&self.volumes, mount))
    }

    /// The host's paths that this container asks for.
    pub fn host_mounts(&self, container: &str) -> Option<Vec<Mount>> {
        let container =
            self.containers.iter().chain(&self.init_containers).find(|one| one.name == container)?;
        let mount = |mount: &VolumeMount| {
            let source = Self::host_path(&self.volumes, mount)?;
            Some(Mount { source, destination: PathBuf::from("/").join(&mount.mount_path) })
        };
        Some(container.volume_mounts.iter().filter_map(mount).collect())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    host_path: Option<HostPath>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct HostPath {
    path: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeMount {
    name: String,
    mount_path: PathBuf,
    sub_path: String,
    sub_path_expr: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub resources: Resources,
    volume_mounts: Vec<VolumeMount>,
    /// Only a container's status has this.
    allocated_resources_status: Vec<ResourceStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ResourceStatus {
    resources: Vec<ResourceHealth>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ResourceHealth {
    #[serde(rename = "resourceID")]
    id: String,
    health: String,
}

impl Container {
    /// `Unknown` does not count, since a driver that is away causes it too.
    fn unhealthy_devices(&self) -> impl Iterator<Item = &String> {
        let all = self.allocated_resources_status.iter().flat_map(|status| &status.resources);
        all.filter(|one| one.health == "Unhealthy").map(|one| &one.id)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub limits: BTreeMap<String, Quantity>,
    pub requests: BTreeMap<String, Quantity>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub phase: String,
    pub qos_class: String,
    pub start_time: Option<String>,
    pub reason: String,
    pub message: String,
    /// Given if a DRA driver serves extended resources of the pod's, in place of a plugin.
    pub extended_resource_claim_status: Option<IgnoredAny>,
    /// Their resources differ from the spec's while a resize waits.
    pub container_statuses: Vec<Container>,
    pub init_container_statuses: Vec<Container>,
}
