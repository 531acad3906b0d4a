//! From a cgroup's path to its pod and container.
//!
//! The path has the pod's UID and the container's id. The names are in the OCI bundle, which the runtime
//! writes before it makes the cgroup. Where there is no bundle, the runtime is asked.

use std::iter::once_with;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use allocguard_core::model::{CpuSet, Holder, Mount, Role, Workload, WorkloadName};

use super::nature;
use crate::authorities::Recognition;
use crate::authorities::bundle::{Bundle, container_id};
use crate::clients::cri;
use crate::clients::kubernetes::Labels;
use crate::host::clock;

const CONTAINERD_STATES: [&str; 4] = [
    "/run/containerd",
    "/run/k3s/containerd",
    "/run/k0s/containerd",
    "/var/snap/microk8s/common/run/containerd",
];
const OPENSHIFT_PARTITIONING: &str = "/etc/kubernetes/openshift-workload-pinning";

const SHARES_PER_CPU: usize = 1024;

#[derive(Debug, PartialEq)]
pub struct ContainerCgroup<'a> {
    pub path: &'a str,
    pod_uid: String,
    pub id: &'a str,
}

/// The UID of the pod whose cgroup this one is directly inside, and its own name.
fn split_at_pod(path: &str) -> Option<(String, &str)> {
    let (above, leaf) = path.rsplit_once('/').filter(|_| path.contains("kubepods"))?;
    // A runtime that does not use systemd keeps systemd's `slice:prefix:id` as one name.
    let (pod, leaf) = leaf.split_once(':').unwrap_or((above.rsplit('/').next()?, leaf));
    let uid = match pod.strip_suffix(".slice") {
        Some(slice) => slice.rsplit('-').next()?.strip_prefix("pod")?.replace('_', "-"),
        None => pod.strip_prefix("pod")?.to_owned(),
    };
    Some((uid, leaf))
}

/// For a cgroup that is no container. One in a pod's is that pod's all the same, and is named after a `known`
/// container of it. Kata's stands for the sandbox.
pub fn unplaced<'a>(path: &str, mut known: impl Iterator<Item = &'a Workload>) -> Recognition {
    let Some((uid, leaf)) = split_at_pod(path).filter(|(_, leaf)| !leaf.contains("conmon")) else {
        return Recognition::NotAWorkload;
    };
    let holder = Holder::new(&uid, &format!("({leaf})"));
    let name = match known.find(|workload| *workload.holder.group == uid).map(|sibling| &*sibling.name) {
        Some(WorkloadName { namespace: Some(namespace), pod: Some(pod), .. }) => {
            WorkloadName::of_pod(namespace, pod, &holder)
        }
        _ => WorkloadName {
            name: format!("{uid}/{}", holder.member),
            pod_uid: Some(uid),
            ..WorkloadName::default()
        },
    };
    let name = WorkloadName { container: None, cgroup: Some(path.to_owned()), ..name };
    let role = if leaf.starts_with("kata_") { Role::Sandbox } else { Role::Unplaced };
    Recognition::Workload(Workload { role, ..Workload::new(holder, name) }.into())
}

/// Why the runtime has named no container.
pub enum Unnamed {
    Denied,
    Unanswered,
}

impl<'a> ContainerCgroup<'a> {
    pub fn parse(path: &'a str) -> Option<Self> {
        let (pod_uid, leaf) = split_at_pod(path)?;
        Some(Self { path, pod_uid, id: container_id(leaf)? })
    }

    /// Pods of the other two classes have a level of their own in the path.
    fn is_guaranteed(&self) -> bool {
        !["burstable", "besteffort"].iter().any(|class| self.path.contains(class))
    }

    pub fn bundles(&self, runtime_socket: Option<&Path>) -> impl Iterator<Item = PathBuf> {
        let states =
            runtime_socket.and_then(Path::parent).into_iter().chain(CONTAINERD_STATES.map(Path::new));
        let containerd = states.map(|state| state.join("io.containerd.runtime.v2.task/k8s.io").join(self.id));
        containerd.chain(once_with(|| {
            format!("/run/containers/storage/overlay-containers/{}/userdata", self.id).into()
        }))
    }

    /// `plugin_dirs` are the folders that only a device plugin has reason to mount.
    pub fn read_bundle(
        &self,
        runtime_socket: Option<&Path>,
        plugin_dirs: &[PathBuf],
    ) -> Option<(Workload, Vec<Mount>)> {
        let (bundle, created_at) = Bundle::read(self.bundles(runtime_socket))?;
        Some((Workload { created_at, ..self.describe(&bundle, plugin_dirs)? }, bundle.host_mounts()))
    }

    fn describe(&self, bundle: &Bundle, plugin_dirs: &[PathBuf]) -> Option<Workload> {
        let (annotations, cpu) = (&bundle.annotations, bundle.cpu());
        let is_sandbox = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"]
            .iter()
            .any(|key| annotations.get(*key).is_some_and(|kind| kind == "sandbox"));
        let mut workload = self.named(annotations, is_sandbox)?;
        let is_management = annotations.keys().any(|key| key.starts_with("target.workload.openshift.io/"));
        if is_management && !is_sandbox && Path::new(OPENSHIFT_PARTITIONING).exists() {
            workload.role = Role::SelfPlaced;
        }
        let set = |list: &Option<String>| list.as_ref().filter(|list| !list.is_empty())?.parse().ok();
        Some(Workload {
            initial_cpus: set(&cpu.cpus),
            initial_mems: set(&cpu.mems),
            whole_cpus: cpu
                .shares
                .filter(|shares| shares % SHARES_PER_CPU == 0 && self.is_guaranteed())
                .map(|shares| shares / SHARES_PER_CPU),
            added_cpus: crios_shared_cpus(bundle, &workload.holder.member).unwrap_or_default(),
            leaf_name: bundle.leaf_name(),
            has_device_filter: bundle.has_device_filter(),
            initial_devices: bundle.allowed_devices(),
            manages_devices: bundle.mounted().any(|mount| shows_a_plugin(&mount.source, plugin_dirs)),
            nature: nature::of_container(&self.pod_uid, bundle.mounted().map(|mount| &mount.source)),
            wants_cuda: (bundle
                .variable("NVIDIA_DRIVER_CAPABILITIES")
                .into_iter()
                .flat_map(|list| list.split(',')))
            .any(|capability| ["compute", "all"].contains(&capability.trim())),
            ..workload
        })
    }

    pub async fn ask_runtime(&self, socket: &Path, plugin_dirs: &[PathBuf]) -> Result<Workload, Unnamed> {
        let since_boot = |nanos| clock::from_date(UNIX_EPOCH + Duration::from_nanos(nanos));
        let first_error = match cri::container(socket, self.id).await {
            Ok(container) => {
                return Ok(Workload {
                    manages_devices: (container.mounts.iter())
                        .any(|mount| shows_a_plugin(mount.host_path.as_ref(), plugin_dirs)),
                    nature: nature::of_container(
                        &self.pod_uid,
                        container.mounts.iter().map(|mount| &mount.host_path),
                    ),
                    created_at: since_boot(container.created_at),
                    ..self.named(&container.labels, false).ok_or(Unnamed::Unanswered)?
                });
            }
            Err(error) => error,
        };
        match cri::sandbox(socket, self.id).await {
            Ok(sandbox) => Ok(Workload {
                created_at: since_boot(sandbox.created_at),
                ..self.named(&sandbox.labels, true).ok_or(Unnamed::Unanswered)?
            }),
            Err(error) if is_denial(&first_error) && is_denial(&error) => Err(Unnamed::Denied),
            Err(_) => Err(Unnamed::Unanswered),
        }
    }

    fn named(&self, labels: &Labels, is_sandbox: bool) -> Option<Workload> {
        let label = |containerd: &str, kubelet: &str| labels.get(containerd).or_else(|| labels.get(kubelet));
        let namespace = label("io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace")?;
        let pod = label("io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name")?;
        let container = label("io.kubernetes.cri.container-name", "io.kubernetes.container.name");
        let container = if is_sandbox { None } else { Some(container?.clone()) };
        let name = WorkloadName {
            name: format!("{namespace}/{pod}/{}", container.as_deref().unwrap_or("(sandbox)")),
            namespace: Some(namespace.clone()),
            pod: Some(pod.clone()),
            container: container.clone(),
            pod_uid: Some(self.pod_uid.clone()),
            container_id: Some(self.id.to_owned()),
            cgroup: Some(self.path.to_owned()),
            ..WorkloadName::default()
        };
        let role = if is_sandbox { Role::Sandbox } else { Role::Ordinary };
        Some(Workload {
            role,
            ..Workload::new(Holder::new(&self.pod_uid, &container.unwrap_or_default()), name)
        })
    }
}

/// cri-dockerd passes Docker's words on, with no code.
fn is_denial(error: &anyhow::Error) -> bool {
    let status = error.downcast_ref::<tonic::Status>();
    status.is_some_and(|status| {
        status.code() == tonic::Code::NotFound || status.message().contains("No such container")
    })
}

/// What CRI-O adds to each set that the kubelet sends for this container.
fn crios_shared_cpus(bundle: &Bundle, container: &str) -> Option<CpuSet> {
    bundle.annotations.get("io.kubernetes.cri-o.ContainerType")?;
    bundle.annotations.get(&format!("cpu-shared.crio.io/{container}")).filter(|value| *value == "enable")?;
    bundle.variable("OPENSHIFT_SHARED_CPUS")?.parse().ok()
}

pub fn shows_a_plugin(mounted: &Path, plugin_dirs: &[PathBuf]) -> bool {
    let folder = if mounted.ends_with("kubelet.sock") { mounted.parent() } else { Some(mounted) };
    plugin_dirs.iter().any(|own| Some(&**own) == folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_of_each_driver_and_runtime() {
        let id = "0a".repeat(32);
        for path in [
            "/kubepods/pod1-2/ID",
            "/kubepods/burstable/pod1-2/crio-ID",
            "/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-ID.scope",
            "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod1_2.slice/crio-ID.scope",
            "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod1_2.slice/docker-ID.scope",
            "/system.slice/containerd.service/kubepods-pod1_2.slice:cri-containerd:ID",
        ] {
            let path = path.replace("ID", &id);
            assert_eq!(
                ContainerCgroup::parse(&path),
                Some(ContainerCgroup { path: &path, pod_uid: "1-2".into(), id: &id })
            );
        }
        for path in [
            "/kubepods/pod1-2",
            "/kubepods/pod1-2/crio-conmon-ID",
            "/kubepods/pod1-2/crio-0ID",
            "/kubepods/pod1/ID/container",
            "/system.slice/docker-ID.scope",
        ] {
            assert_eq!(ContainerCgroup::parse(&path.replace("ID", &id)), None, "{path}");
        }
    }

    #[test]
    fn a_crio_bundle_names_the_container_and_shows_a_plugin() {
        let bundle = r#"{"annotations": {"io.kubernetes.pod.namespace": "n", "io.kubernetes.pod.name": "p",
            "io.kubernetes.container.name": "c", "io.kubernetes.pod.uid": "forged"},
            "mounts": [{"source": "/var/lib/kubelet/device-plugins/"}], "linux": {"resources": {"cpu": {"cpus": "0,2"}}}}"#;
        let cgroup = ContainerCgroup { path: "", pod_uid: "real".into(), id: "" };
        let workload = cgroup
            .describe(&serde_json::from_str(bundle).unwrap(), &["/var/lib/kubelet/device-plugins".into()])
            .unwrap();
        assert_eq!((&*workload.name.name, &workload.holder), ("n/p/c", &Holder::new("real", "c")));
        assert!(workload.manages_devices && workload.initial_cpus == "0,2".parse().ok());
    }

    #[test]
    fn fuzz_cgroup_paths_and_bundles() {
        let sample = format!(
            r#"/kubepods.slice/kubepods-pod1_2.slice/crio-{}.scope {{"annotations": {{"io.kubernetes.pod.namespace": "n",
            "io.kubernetes.pod.name": "p", "io.kubernetes.container.name": "c"}}, "mounts": [{{"source": "/a"}}], "linux":
            {{"resources": {{"cpu": {{"cpus": "0", "shares": 1024}}, "devices": [{{"allow": true, "type": "c", "major": 1, "minor": 3}}]}}}}}}"#,
            "0a".repeat(32)
        );
        let describe = |text: &str| {
            let (path, bundle) = text.split_once(' ')?;
            ContainerCgroup::parse(path)?.describe(&serde_json::from_str(bundle).ok()?, &[])
        };
        crate::fuzz::text(&[&sample], |text| describe(text).is_some());
    }
}
