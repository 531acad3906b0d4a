//! Answers that the lab's kubelets and runtimes cannot be made to give, from scripted ones.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use allocguard_core::model::{Config, Key, Setting, WorkloadName};
use prost::Message;
use serde_json::json;
use tempfile::TempDir;
use tonic::Code;

use super::*;
use crate::authorities::Authority;
use crate::clients::pod_resources::{Allocatable, Container, Pod};
use crate::clients::scripted;
use crate::settings::Settings;

/// A kubelet's folder, in whose file the container `n/a/app` has CPUs 2-3.
struct Node {
    kubelet: Kubelet,
    root: TempDir,
}

impl Node {
    fn new(runtime_config: Result<Vec<u8>, Code>) -> Self {
        let root = tempfile::tempdir().unwrap();
        for folder in ["pod-resources", "device-plugins"] {
            fs::create_dir(root.path().join(folder)).unwrap();
        }
        let mut settings = Settings::default();
        settings.kubelet_root = Some(root.path().into());
        let mut kubelet = Kubelet::new(&Surroundings::new(&settings)).unwrap();
        (kubelet.api, kubelet.server) = (None, None);
        let runtime = root.path().join("runtime.sock");
        scripted::serve(&runtime, move |method| {
            if method == "RuntimeConfig" { runtime_config.clone() } else { Ok(Vec::new()) }
        });
        kubelet.config.runtime_socket = Some(runtime);
        let state = json!({"policyName": "static", "defaultCpuSet": "0-1", "entries": {"uid": {"app": "2-3"}}, "checksum": 0});
        fs::write(kubelet.cpu_path(), state.to_string()).unwrap();
        let [namespace, pod, pod_uid] = ["n", "a", "uid"].map(|part| Some(part.to_owned()));
        let name = WorkloadName { namespace, pod, pod_uid, ..Default::default() };
        kubelet.containers.insert("id".into(), Workload::new(Holder::new("uid", "app"), name));
        Self { kubelet, root }
    }

    /// The kubelet lists the container with these CPUs, and the pod with `more` fields, unless `fails` says otherwise.
    fn answering(
        cpu_ids: &[u64],
        more: &[u8],
        fails: impl Fn(&str) -> Option<Code> + Send + Sync + 'static,
    ) -> Self {
        let node = Self::new(Err(Code::Unimplemented));
        let containers = vec![Container { name: "app".into(), cpu_ids: cpu_ids.into(), devices: Vec::new() }];
        let pod = Pod { name: "a".into(), namespace: "n".into(), containers, cpu_ids: Vec::new() };
        let pod = [&pod.encode_to_vec(), more].concat();
        scripted::serve(&node.root.path().join("pod-resources/kubelet.sock"), move |method| {
            match fails(method) {
                Some(code) => Err(code),
                None if method == "List" => Ok([&[1 << 3 | 2, pod.len() as u8], &pod[..]].concat()),
                None => Ok(Allocatable { cpu_ids: vec![1, 2, 3], ..Default::default() }.encode_to_vec()),
            }
        });
        node
    }

    async fn read(&mut self) -> Reading {
        self.kubelet.ask();
        while self.kubelet.is_asking() {
            self.kubelet.news().await;
        }
        self.kubelet.read(&mut Watch::new().unwrap(), Pace::Thorough)
    }
}

/// Fails as many calls of `method` as the counter says.
fn failing(method: &'static str, code: Code) -> (Arc<AtomicU32>, impl Fn(&str) -> Option<Code>) {
    let left = Arc::new(AtomicU32::new(0));
    (left.clone(), move |called: &str| {
        let fails = called == method && left.load(Relaxed) > 0;
        left.fetch_sub(fails.into(), Relaxed);
        fails.then_some(code)
    })
}

#[tokio::test]
async fn a_container_on_its_pods_cpus_is_listed_with_none() {
    let field_4 = |cpus: [u8; 2]| [4 << 3 | 2, 2, cpus[0], cpus[1]];
    for (more, is_sound) in [(&field_4([2, 3])[..], true), (&field_4([3, 4]), false), (&[], false)] {
        let cpus = Node::answering(&[], more, |_| None).read().await.ledger.cpus;
        assert_eq!(cpus.doubt.is_none(), is_sound, "{more:?}");
    }
}

#[tokio::test]
async fn a_kubelet_at_its_rate_limit_is_not_down() {
    let (failures, fails) = failing("List", Code::ResourceExhausted);
    let mut node = Node::answering(&[2, 3], &[], fails);
    failures.store(1, Relaxed);
    let before = node.read().await;
    assert!(before.vouched, "it is asked again at once");
    failures.store(u32::MAX, Relaxed);
    let limited = node.read().await;
    assert_eq!((limited.ledger, limited.vouched), (before.ledger, false));
    failures.store(0, Relaxed);
    assert!(node.read().await.vouched);

    let mut broken = Node::answering(&[2, 3], &[], |_| Some(Code::Internal));
    assert_eq!(broken.read().await.ledger.reconciler, Reconciler::Down);
}

#[tokio::test]
async fn a_rate_limit_ends_no_doubt() {
    let (failures, fails) = failing("List", Code::ResourceExhausted);
    let mut node = Node::answering(&[1], &[], fails);
    assert!(node.read().await.ledger.cpus.doubt.is_some());
    failures.store(u32::MAX, Relaxed);
    assert!(node.read().await.ledger.cpus.doubt.is_some());
}

#[tokio::test]
async fn a_limited_question_for_the_allocatable_is_asked_again() {
    let (failures, fails) = failing("GetAllocatableResources", Code::ResourceExhausted);
    let mut node = Node::answering(&[2, 3], &[], fails);
    failures.store(u32::MAX, Relaxed);
    let reading = node.read().await;
    assert!(reading.vouched && reading.setup.unwrap().is_settling && node.kubelet.answers.is_none());
    failures.store(1, Relaxed);
    node.read().await;
    assert!(node.kubelet.allocatable.is_some() && node.kubelet.answers.is_some());
}

#[tokio::test]
async fn the_cgroup_driver_is_compared_only_where_the_runtime_names_none() {
    let systemd = vec![1 << 3 | 2, 0];
    for (answer, is_compared) in [
        (Ok(systemd), false),
        (Err(Code::Unavailable), false),
        (Ok(Vec::new()), true),
        (Err(Code::Unimplemented), true),
    ] {
        let config = Config {
            on_disk: [(Key::CgroupDriver, Setting { value: "cgroupfs".into(), ..Setting::default() })].into(),
            running: [(Key::CgroupDriver, "systemd".into())].into(),
            ..Config::default()
        };
        let mut node = Node::new(answer.clone());
        while node.kubelet.leave_driver_to_runtime(&mut config.clone()) {
            tokio::task::yield_now().await;
        }
        let mut config = config;
        node.kubelet.leave_driver_to_runtime(&mut config);
        assert_eq!(config.running.contains_key(&Key::CgroupDriver), is_compared, "{answer:?}");
    }
}
