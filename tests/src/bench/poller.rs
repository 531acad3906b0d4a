//! The peer that compares each container's cpuset with the kubelet's checkpoint every five seconds.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::harness::FakeKubelet;

fn folders(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

fn compare() {
    let state: Value = fs::read_to_string(FakeKubelet::STATE).unwrap().parse().unwrap();
    let root = Path::new("/sys/fs/cgroup/kubepods");
    for pod in folders(root).chain(folders(&root.join("burstable"))) {
        let Some(uid) = pod.file_name().and_then(|name| name.to_str()?.strip_prefix("pod")) else { continue };
        let promised = state["entries"][uid]["main"].as_str().or(state["defaultCpuSet"].as_str());
        for container in folders(&pod) {
            let cpus = fs::read_to_string(container.join("cpuset.cpus")).unwrap_or_default();
            // A sandbox has no value.
            if !cpus.trim().is_empty() && Some(cpus.trim()) != promised {
                println!("wrong: {} is on {}", container.display(), cpus.trim());
            }
        }
    }
}

pub fn run() {
    println!("ready");
    loop {
        compare();
        std::thread::sleep(std::time::Duration::from_secs(5));
    }
}
