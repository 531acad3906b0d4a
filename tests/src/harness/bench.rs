//! Small-guest set-ups. In each, A holds CPUs 2-3 alone and S shares 0-1.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use super::{Agent, Cgroup, is_v1, make_devices, replace_file, sh, try_sh, wait_until};

/// Returns the small guest to how it booted.
fn reset() {
    Agent::forget_earlier_runs();
    sh(
        "allocguard unload; rm -rf /run/allocguard /run/containerd /run/nri /var/run /run/lab /etc/allocguard /var/lib/allocguard /var/lib/kubelet /var/log/pods /etc/cdi; mkdir -p /etc/allocguard",
    );
    super::hardware::reset();
    let root = Cgroup::existing("").directory();
    try_sh(&format!(
        "find {} /sys/fs/cgroup/devices -mindepth 1 -depth -type d -exec rmdir {{}} +",
        root.display()
    ));
    if !is_v1() {
        Cgroup::existing("").write("cgroup.subtree_control", "-cpuset").unwrap();
    }
    make_devices();
}

/// A node described by a ledger file. A also holds memory node 1 and two devices.
pub struct Bench {
    pub a: Cgroup,
    pub s: Cgroup,
}

impl Bench {
    pub const LEDGER: &str = "/etc/allocguard/ledger.toml";
    pub const CHAR_DEVICE: &str = "/dev/lab/accel0";
    pub const BLOCK_DEVICE: &str = "/dev/ram0";

    /// A guest with nothing in it.
    pub fn empty() {
        reset();
    }

    pub fn start() -> Self {
        reset();
        fs::write("/etc/allocguard/config.toml", "ledger = \"ledger.toml\"\n").unwrap();
        replace_file(Self::LEDGER, &Self::ledger("2-3"));
        let bench = Self { a: Cgroup::running("/lab/a", "2-3"), s: Cgroup::running("/lab/s", "0-1") };
        bench.a.write("cpuset.mems", "1").unwrap();
        bench
    }

    /// Adds so many shared workloads, `S0` and on, to the ledger. Returns them, and their part of its text.
    pub fn add_shared(count: usize) -> (Vec<Cgroup>, String) {
        let entries: String =
            (0..count).map(|n| format!("[[workload]]\nname = 'S{n}'\ncgroup = '/lab/s{n}'\n")).collect();
        replace_file(Self::LEDGER, &(Self::ledger("2-3") + &entries));
        ((0..count).map(|n| Cgroup::running(&format!("/lab/s{n}"), "0-1")).collect(), entries)
    }

    pub fn ledger(cpus_of_a: &str) -> String {
        format!(
            "[[workload]]\nname = 'A'\ncgroup = '/lab/a'\ncpus = '{cpus_of_a}'\nmems = '1'\ndevices = ['{}', '{}', '/dev/zero']\n\
             [[workload]]\nname = 'S'\ncgroup = '/lab/s'\n",
            Self::CHAR_DEVICE,
            Self::BLOCK_DEVICE
        )
    }
}

/// The files of a kubelet and containerd that are not there, for states that a real one reaches only by a bug.
#[derive(Default)]
pub struct FakeKubelet {
    containers: u32,
}

impl FakeKubelet {
    pub const STATE: &str = "/var/lib/kubelet/cpu_manager_state";

    /// Returns it with the containers `lab/a/main` and `lab/s/main`.
    pub fn start() -> (Self, Cgroup, Cgroup) {
        reset();
        // A file from before the boot is as old as the boot, and any earlier pool has its grace from then.
        wait_until("the grace to end", || sh("cut -d . -f 1 /proc/uptime").parse::<u32>().unwrap() > 20);
        fs::create_dir_all("/var/lib/kubelet/device-plugins").unwrap();
        let mut kubelet = Self::default();
        kubelet.save("0-1", &[("a", "main", "2-3")]);
        sh(&format!("touch -d '2001-01-01 00:00' {}", Self::STATE));
        let (a, s) = (kubelet.container("a", "main", "2-3"), kubelet.container("s", "main", "0-1"));
        (kubelet, a, s)
    }

    /// A pod named `static` gets a UID of the kind that the kubelet makes for a manifest.
    pub fn uid(pod: &str) -> String {
        if pod == "static" {
            return "5".repeat(32);
        }
        format!("00000000-0000-0000-0000-{pod:0>12}")
    }

    /// Entries are pod, container and CPUs. The kubelet accepts a checksum of zero in this format.
    pub fn save(&self, pool: &str, entries: &[(&str, &str, &str)]) {
        let mut pods = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (pod, container, cpus) in entries {
            pods.entry(Self::uid(pod)).or_default().insert(container, cpus);
        }
        replace_file(
            Self::STATE,
            &json!({"policyName": "static", "defaultCpuSet": pool, "entries": pods, "checksum": 0})
                .to_string(),
        );
    }

    /// Writes a container's bundle and returns the path for its cgroup. With no name, it is a sandbox.
    pub fn bundle(&mut self, pod: &str, name: &str, cpus: &str) -> String {
        self.containers += 1;
        let id = format!("{:064x}", self.containers);
        let bundle = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}");
        let annotations = json!({
            "io.kubernetes.cri.container-type": if name.is_empty() { "sandbox" } else { "container" },
            "io.kubernetes.cri.sandbox-namespace": "lab",
            "io.kubernetes.cri.sandbox-name": pod,
            "io.kubernetes.cri.container-name": name,
        });
        fs::create_dir_all(&bundle).unwrap();
        // Only pod `a` asks for whole CPUs, and only pod `plugin` mounts the plugins' folder.
        let cpu = json!({"cpus": cpus, "shares": if pod == "a" { 2048 } else { 2 }});
        let mounts = json!([{"source": if pod == "plugin" { "/var/lib/kubelet/device-plugins" } else { "/etc" }},
                {"source": "/var/lib/kubelet/plugins/disk", "destination": "/csi"}]);
        let config =
            json!({"annotations": annotations, "mounts": mounts, "linux": {"resources": {"cpu": cpu}}});
        fs::write(format!("{bundle}/config.json"), config.to_string()).unwrap();
        format!("/kubepods/pod{}/{id}", Self::uid(pod))
    }

    /// A shared container `main`, with these fields of its bundle replaced.
    pub fn container_with(&mut self, pod: &str, fields: Value) -> Cgroup {
        let path = self.bundle(pod, "main", "0-1");
        let file = format!(
            "/run/containerd/io.containerd.runtime.v2.task/k8s.io/{:064x}/config.json",
            self.containers
        );
        let mut config: Value = fs::read_to_string(&file).unwrap().parse().unwrap();
        config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        fs::write(file, config.to_string()).unwrap();
        Cgroup::running(&path, "0-1")
    }

    pub fn container(&mut self, pod: &str, name: &str, cpus: &str) -> Cgroup {
        Cgroup::running(&self.bundle(pod, name, cpus), cpus)
    }
}
