//! What the runtime, the kubelet and the API server would have written about each pod, in about the real size.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;

use prost::Message;
use serde_json::{Value, json};

use super::POOL;
use crate::harness::FakeKubelet;

const RESOURCE: &str = "lab.test/accel";

pub struct Pod {
    pub number: usize,
    /// Its own.
    pub cpus: Option<Range<usize>>,
    pub device: Option<String>,
}

#[derive(Message)]
struct List {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<ListedPod>,
}

#[derive(Message)]
struct ListedPod {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<Container>,
}

#[derive(Message)]
struct Container {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    devices: Vec<Devices>,
    #[prost(uint64, repeated, tag = "3")]
    cpus: Vec<u64>,
}

#[derive(Message)]
struct Devices {
    #[prost(string, tag = "1")]
    resource: String,
    #[prost(string, repeated, tag = "2")]
    ids: Vec<String>,
}

#[derive(Message)]
struct Allocatable {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Devices>,
    #[prost(uint64, repeated, tag = "2")]
    cpus: Vec<u64>,
}

fn filler(prefix: &str, count: usize) -> impl Iterator<Item = String> {
    (0..count).map(move |number| format!("{prefix}-of-the-usual-length-{number}"))
}

impl Pod {
    pub fn name(&self) -> String {
        format!("p{}", self.number)
    }

    fn uid(&self) -> String {
        FakeKubelet::uid(&self.name())
    }

    pub fn cpu_list(&self) -> String {
        match &self.cpus {
            Some(cpus) if cpus.len() == 1 => cpus.start.to_string(),
            Some(cpus) => format!("{}-{}", cpus.start, cpus.end - 1),
            None => POOL.to_owned(),
        }
    }

    fn cpu_ids(&self) -> impl Iterator<Item = u64> + use<> {
        self.cpus.clone().into_iter().flatten().map(|cpu| cpu as u64)
    }

    fn devices(&self) -> Option<Devices> {
        self.device.clone().map(|id| Devices { resource: RESOURCE.to_owned(), ids: vec![id] })
    }

    pub fn cgroup(&self, id: usize) -> String {
        let class = if self.cpus.is_some() { "" } else { "/burstable" };
        format!("/kubepods{class}/pod{}/{id:064x}", self.uid())
    }

    /// For its `main` container or its sandbox. Returns the bundle's folder and the cgroup's path.
    pub fn write_bundle(&self, id: usize, is_main: bool) -> (String, String) {
        let cgroup = self.cgroup(id);
        let folder = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{id:064x}");
        let system = [("proc", "/proc"), ("tmpfs", "/dev"), ("sysfs", "/sys"), ("tmpfs", "/dev/shm")]
            .map(|(kind, path)| json!({"type": kind, "source": kind, "destination": path, "options": ["nosuid", "noexec"]}));
        let volumes = filler("/volume", if is_main { 6 } else { 1 })
            .map(|path| json!({"type": "bind", "source": "/etc", "destination": path, "options": ["rbind", "rprivate", "ro"]}));
        let cpu = json!({"cpus": if is_main { self.cpu_list() } else { String::new() },
            "shares": self.cpus.as_ref().map_or(102, |cpus| 1024 * cpus.len())});
        let config = json!({
            "ociVersion": "1.1.0",
            "root": {"path": "/tmp/rootfs"},
            "process": {"args": ["/bin/sleep", "0.1"], "cwd": "/", "user": {"uid": 0, "gid": 0},
                "env": filler("SERVICE_ADDRESS=value", if is_main { 40 } else { 1 }).collect::<Vec<_>>()},
            "mounts": system.into_iter().chain(volumes).collect::<Vec<_>>(),
            "annotations": {
                "io.kubernetes.cri.container-type": if is_main { "container" } else { "sandbox" },
                "io.kubernetes.cri.container-name": "main",
                "io.kubernetes.cri.sandbox-namespace": "lab",
                "io.kubernetes.cri.sandbox-name": self.name(),
                "io.kubernetes.cri.sandbox-uid": self.uid(),
            },
            "linux": {
                "cgroupsPath": cgroup,
                "resources": {"cpu": {"cpus": cpu["cpus"], "shares": cpu["shares"]}},
                "namespaces": [{"type": "pid"}, {"type": "ipc"}, {"type": "mount"}, {"type": "cgroup"}],
                "maskedPaths": filler("/proc/file", 16).collect::<Vec<_>>(),
            },
        });
        fs::create_dir_all(&folder).unwrap();
        fs::write(format!("{folder}/config.json"), config.to_string()).unwrap();
        (folder, cgroup)
    }

    fn object(&self) -> Value {
        let cpu = self.cpus.as_ref().map_or("100m".to_owned(), |cpus| cpus.len().to_string());
        let mut amounts = json!({"cpu": cpu, "memory": "1Gi"});
        if self.device.is_some() {
            amounts[RESOURCE] = "1".into();
        }
        let limits = if self.cpus.is_some() { amounts.clone() } else { json!({"memory": "2Gi"}) };
        let pairs =
            |prefix, count| filler(prefix, count).map(|key| (key, "value")).collect::<BTreeMap<_, _>>();
        let named =
            |prefix, count| filler(prefix, count).map(|name| json!({"name": name})).collect::<Vec<_>>();
        json!({
            "metadata": {"name": self.name(), "namespace": "lab", "uid": self.uid(), "resourceVersion": "1",
                "labels": pairs("label", 6), "annotations": pairs("annotation", 4),
                "managedFields": [{"fieldsV1": pairs("f:field", 80)}]},
            "spec": {"volumes": named("volume", 4), "tolerations": named("toleration", 4), "containers": [
                {"name": "main", "env": named("variable", 20), "resources": {"requests": amounts, "limits": limits}}]},
            "status": {"phase": "Running", "conditions": named("condition", 15),
                "qosClass": if self.cpus.is_some() { "Guaranteed" } else { "Burstable" }},
        })
    }
}

pub fn pod_resources<'a>(pods: impl Iterator<Item = &'a Pod>) -> Vec<u8> {
    let listed = |pod: &Pod| {
        let (devices, cpus) = (Vec::from_iter(pod.devices()), pod.cpu_ids().collect());
        let containers = vec![Container { name: "main".to_owned(), devices, cpus }];
        ListedPod { name: pod.name(), namespace: "lab".to_owned(), containers }
    };
    List { pods: pods.map(listed).collect() }.encode_to_vec()
}

pub fn allocatable(pods: &[Pod]) -> Vec<u8> {
    let cpus = [1].into_iter().chain(pods.iter().flat_map(Pod::cpu_ids)).collect();
    Allocatable { devices: pods.iter().filter_map(Pod::devices).collect(), cpus }.encode_to_vec()
}

pub fn pod_list(pods: &[Pod]) -> String {
    let items: Vec<_> = pods.iter().map(|pod| pod.object().to_string()).collect();
    format!(r#"{{"metadata":{{"resourceVersion":"1"}},"items":[{}]}}"#, items.join(","))
}
