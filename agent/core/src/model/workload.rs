//! Workloads: cgroups that an authority answers for.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AuthorityId, CpuSet, DeviceNumber, GroupId, MemberName, PodNature, Resource, Time};

/// The inode number of a cgroup's directory. The kernel does not reuse it before the next boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CgroupId(pub u64);

/// To whom a ledger makes a promise. It survives a container's restart, unlike the cgroup.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holder {
    /// Members of one group are never foreign to each other.
    pub group: GroupId,
    pub member: MemberName,
}

impl Holder {
    pub fn new(group: &str, member: &str) -> Self {
        Self { group: group.into(), member: member.into() }
    }
}

/// How records name a workload. Whatever is not known is left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkloadName {
    /// `namespace/pod/container`, `namespace/job/group/task/allocation`, the name in a ledger file, or else the
    /// authority and its own name, as in `docker/web`, `slurm/4711` and `libvirt/db1/vcpu0`.
    pub name: String,
    /// `docker`, `podman`, `slurm` or `libvirt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authority: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_uid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocation: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<String>,
}

/// A pod's namespace and name.
pub type PodName = (String, String);

impl WorkloadName {
    /// For a holder that has no cgroup to be named from.
    pub fn of_pod(namespace: &str, pod: &str, holder: &Holder) -> Self {
        let container = Some(holder.member.to_string()).filter(|member| !member.is_empty());
        Self {
            name: [namespace, pod].into_iter().chain(container.as_deref()).collect::<Vec<_>>().join("/"),
            namespace: Some(namespace.to_owned()),
            pod: Some(pod.to_owned()),
            container,
            pod_uid: Some(holder.group.to_string()),
            ..Self::default()
        }
    }

    pub fn pod_name(&self) -> Option<PodName> {
        self.namespace.clone().zip(self.pod.clone())
    }

    /// Whether `cgroup` is this workload's, or nested in it.
    pub fn encloses(&self, cgroup: &str) -> bool {
        let rest = self.cgroup.as_ref().and_then(|own| cgroup.strip_prefix(own));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

impl fmt::Display for WorkloadName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// Runs on its own CPUs or on the shared pool.
    Ordinary,
    /// Runs on the pool, and on its own CPUs too if it has any.
    AlsoOnPool,
    /// The one cgroup that puts many shared tasks on the pool. It counts as running while it is empty.
    Pool,
    /// Inside that cgroup, so its own file can only take CPUs away.
    InPool,
    /// Placed by something else, as OpenShift's management pods are. Must only keep off exclusive CPUs.
    SelfPlaced,
    /// A pause container, which shows that its pod is alive. Under gVisor and Kata it does all the pod's work.
    Sandbox,
    /// A cgroup that a pod has made beside its containers, as Docker in Docker does.
    Unplaced,
}

impl Role {
    /// Whether the authority sets its cpuset.
    pub fn is_placed(self) -> bool {
        !matches!(self, Self::Sandbox | Self::Unplaced)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    /// The authority that runs it. That is filled in after the authority has recognised it.
    pub authority: AuthorityId,
    pub holder: Holder,
    pub name: Arc<WorkloadName>,
    pub role: Role,
    /// Zero if it is not known.
    pub created_at: Time,
    /// What the orchestrator asked the runtime for.
    pub initial_cpus: Option<CpuSet>,
    pub initial_mems: Option<CpuSet>,
    /// How many CPUs it asked for, if that request is of the kind that gets exclusive ones.
    pub whole_cpus: Option<usize>,
    pub initial_devices: Vec<DeviceNumber>,
    /// A device plugin or declared infrastructure, whose whole group may open any device.
    pub manages_devices: bool,
    /// What can be told of its pod without an API.
    #[serde(default)]
    pub nature: PodNature,
    /// Its runtime was asked to deny it all but the `initial_devices`.
    #[serde(default)]
    pub has_device_filter: bool,
    /// It asks NVIDIA's runtime for what CUDA needs.
    #[serde(default)]
    pub wants_cuda: bool,
    /// What its runtime adds to its exclusive CPUs.
    #[serde(default)]
    pub added_cpus: CpuSet,
    /// The name that its bundle gives to the runtime's leaf, in place of the usual one. Empty means that it has none.
    #[serde(default)]
    pub leaf_name: Option<String>,
}

impl Workload {
    pub fn new(holder: Holder, name: WorkloadName) -> Self {
        Self {
            authority: AuthorityId::default(),
            holder,
            name: name.into(),
            role: Role::Ordinary,
            created_at: Time::ZERO,
            initial_cpus: None,
            initial_mems: None,
            whole_cpus: None,
            initial_devices: Vec::new(),
            manages_devices: false,
            nature: PodNature::default(),
            has_device_filter: false,
            wants_cuda: false,
            added_cpus: CpuSet::default(),
            leaf_name: None,
        }
    }

    pub fn initial(&self, resource: Resource) -> Option<&CpuSet> {
        match resource {
            Resource::Cpus => self.initial_cpus.as_ref(),
            Resource::Mems => self.initial_mems.as_ref(),
        }
    }
}

/// Whether `pattern` is this name, its first parts, or its beginning with a final `*`.
pub fn names(pattern: &str, name: &str) -> bool {
    match pattern.strip_suffix('*') {
        Some(start) => !name.is_empty() && name.starts_with(start),
        None => name
            .strip_prefix(pattern.trim_end_matches('/'))
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_name_is_not_a_nested_cgroup() {
        let name = WorkloadName { cgroup: Some("/lab/s".into()), ..WorkloadName::default() };
        assert_eq!(["/lab/s", "/lab/s/a", "/lab/s2"].map(|path| name.encloses(path)), [true, true, false]);
    }
}
