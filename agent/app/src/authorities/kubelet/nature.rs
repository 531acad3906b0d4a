//! What a pod's spec, or failing that a container's mounts, say of its business on the node.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use allocguard_core::model::{GroupId, HostPath, NodeAgent, PodNature};

use super::naming::shows_a_plugin;
use crate::clients::kubernetes::Pod;

/// Without a final slash. The root is where NVIDIA's driver is, unless a container of its operator has it.
const PLUMBING: [&str; 3] = ["/dev", "/sys", ""];
/// The kubelet's list of allocations, a driver root such as `/run/nvidia/driver`, and the folder of NVIDIA's DRA driver.
const FOLDER_NAMES: [&str; 3] = ["pod-resources", "nvidia", "gpu.nvidia.com"];

fn plumbing_among(mut mounted: impl Iterator<Item = impl AsRef<Path>>) -> Option<HostPath> {
    mounted.find_map(|path| {
        let path = path.as_ref().to_str()?;
        let is_plumbing = PLUMBING.contains(&path.trim_end_matches('/'))
            || path.split('/').any(|name| FOLDER_NAMES.contains(&name));
        is_plumbing.then(|| path.into())
    })
}

/// The kubelet makes a static pod's UID from a hash, which has no dashes.
pub fn of_container(pod_uid: &str, mounted: impl Iterator<Item = impl AsRef<Path>>) -> PodNature {
    let is_static = pod_uid.len() == 32 && !pod_uid.contains('-');
    PodNature { agent: is_static.then_some(NodeAgent::StaticPod), plumbing: plumbing_among(mounted) }
}

/// `plugin_dirs` are the folders that only a plugin has reason to mount.
pub fn of_pods<'a>(
    pods: impl Iterator<Item = &'a Pod> + Clone,
    plugin_dirs: impl Fn() -> Vec<PathBuf>,
) -> BTreeMap<GroupId, PodNature> {
    let plugins_namespaces = std::cell::LazyCell::new(|| {
        let folders = plugin_dirs();
        let plugins =
            pods.clone().filter(|pod| pod.spec.host_paths().any(|path| shows_a_plugin(&path, &folders)));
        plugins.map(|pod| &pod.metadata.namespace).collect::<BTreeSet<_>>()
    });
    let agent = |pod: &Pod| {
        let is_owned_by = |kind| pod.metadata.owner_references.iter().any(|owner| owner.kind == kind);
        // The first sign holds also while the plugin's own pod is being replaced.
        let is_a_plugins = || {
            (pod.spec.host_pid && is_owned_by("ReplicaSet"))
                || plugins_namespaces.contains(&pod.metadata.namespace)
        };
        if is_owned_by("DaemonSet") {
            Some(NodeAgent::DaemonSet)
        } else if pod.metadata.annotations.contains_key(Pod::MIRROR) {
            Some(NodeAgent::StaticPod)
        } else {
            (pod.is_pinned() && is_a_plugins()).then_some(NodeAgent::Pinned)
        }
    };
    let nature = |pod: &Pod| {
        let plumbing = plumbing_among(pod.spec.host_paths());
        PodNature { agent: plumbing.as_ref().and_then(|_| agent(pod)), plumbing }
    };
    pods.clone().map(|pod| (pod.uid_on_node().as_str().into(), nature(pod))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(uid: &str, namespace: &str, path: &str, mut metadata: Value) -> Pod {
        (metadata["uid"], metadata["namespace"]) = (json!(uid), json!(namespace));
        let spec = json!({"volumes": [{"name": "v", "hostPath": {"path": path}}], "hostPID": uid == "mps",
            "containers": [{"volumeMounts": [{"name": "v", "mountPath": "/v"}]}]});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    #[test]
    fn an_agent_is_told_by_its_spec_and_its_mounts_together() {
        let owned = |kind| json!({"ownerReferences": [{"kind": kind}]});
        let pinned = || json!({"ownerReferences": [{"kind": "ReplicaSet"}], "managedFields": [{"fieldsV1": {"f:spec": {"f:nodeName": {}}}}]});
        let pods = [
            pod("plugin", "gpu", "/plugins", owned("DaemonSet")),
            pod("exporter", "any", "/var/lib/kubelet/pod-resources", owned("DaemonSet")),
            pod("helper", "gpu", "/run/nvidia/driver", pinned()),
            pod("mps", "any", "/", pinned()),
            pod("pinned-elsewhere", "any", "/dev", pinned()),
            pod("scheduled", "gpu", "/dev", owned("ReplicaSet")),
            pod("shm", "any", "/dev/shm", owned("DaemonSet")),
        ];
        let natures = of_pods(pods.iter(), || vec!["/plugins".into()]);
        let agents = natures.iter().filter(|(_, nature)| nature.agent.is_some()).map(|(uid, _)| &**uid);
        assert_eq!(Vec::from_iter(agents), ["exporter", "helper", "mps"]);
    }
}
