//! crun as CRI-O drives it, gVisor, and Docker in Docker.

use std::fs;

use serde_json::json;

use crate::harness::{Agent, Cgroup, Container, FakeKubelet, Pod, affinity, check, sh, try_sh, wait_until};

scenarios![
    crios_low_latency_containers_over_real_crun[UsualNode],
    gvisor_and_a_pods_own_docker_are_reported[UsualNode, Long],
];

/// A container of pod `a`, between CRI-O's `create` and its `start`.
struct Created {
    id: String,
    /// From `kubepods.slice` down to crun's child.
    cgroups: Vec<Cgroup>,
}

impl Created {
    fn new(number: u32, cpus: &str, annotations: &[(&str, &str)], env: &[&str]) -> Self {
        let (id, slice) = (
            format!("{number:064x}"),
            format!("kubepods-pod{}.slice", FakeKubelet::uid("a").replace('-', "_")),
        );
        let mut config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "/run/root"},
            "process": {"args": ["/bin/busybox", "sleep", "inf"], "cwd": "/", "env": env},
            "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}],
            "annotations": {"io.kubernetes.cri-o.ContainerType": "container", "io.kubernetes.pod.namespace": "lab",
                "io.kubernetes.pod.name": "a", "io.kubernetes.container.name": "main"},
            "linux": {"cgroupsPath": format!("{slice}:crio:{id}"), "namespaces": [{"type": "mount"}, {"type": "pid"}],
                "resources": {"cpu": {"cpus": cpus, "shares": 2048}}},
        });
        annotations.iter().for_each(|(key, value)| config["annotations"][key] = json!(value));
        let bundle = format!("/run/containers/storage/overlay-containers/{id}/userdata");
        sh(&format!("mkdir -p {bundle} /run/root/bin /run/root/dev && cp /bin/busybox /run/root/bin"));
        fs::write(format!("{bundle}/config.json"), config.to_string()).unwrap();
        sh(&format!(
            "crun --systemd-cgroup create --bundle {bundle} --pid-file {bundle}/pid {id} > /tmp/crun.log 2>&1 || ! cat /tmp/crun.log >&2"
        ));
        let names = ["kubepods.slice", &slice, &format!("crio-{id}.scope"), "container"].map(str::to_owned);
        Self {
            cgroups: (1..=4)
                .map(|depth| Cgroup::existing(&format!("/{}", names[..depth].join("/"))))
                .collect(),
            id,
        }
    }

    fn share_cpus(&mut self, exclusive: &str) {
        let leaf = self.cgroups.last().unwrap();
        leaf.write("cgroup.subtree_control", "+cpu +cpuset").unwrap();
        let child = Cgroup::existing(&format!("{}/cgroup-child", leaf.path));
        fs::create_dir(child.directory()).and_then(|()| child.set_cpus_as("crio", exclusive)).unwrap();
        self.cgroups.push(child);
    }

    fn stop_load_balancing(&self, exclusive: &str) {
        for cgroup in &self.cgroups {
            if let Some(slice) = cgroup.path.rsplit('/').next().filter(|name| name.ends_with(".slice")) {
                sh(&format!("systemctl set-property --runtime {slice} AllowedCPUs=0-3"));
            }
            cgroup.write("cpuset.cpus.exclusive", exclusive).unwrap();
        }
        let deepest = self.cgroups.last().unwrap();
        deepest.write("cpuset.cpus.partition", "isolated").unwrap();
        assert_eq!(deepest.read("cpuset.cpus.partition"), "isolated");
    }

    /// Returns its process.
    fn start(&self) -> u32 {
        sh(&format!("crun start {}", self.id));
        let pid = sh(&format!("cat /run/containers/storage/overlay-containers/{}/userdata/pid", self.id));
        wait_until("its program", || sh(&format!("cat /proc/{pid}/comm")) == "busybox");
        pid.parse().unwrap()
    }

    fn update(&self, cpus: &str) -> bool {
        try_sh(&format!("crun --systemd-cgroup update --cpuset-cpus {cpus} {}", self.id)).code == 0
    }

    fn remove(self) {
        sh(&format!("crun --systemd-cgroup delete --force {}", self.id));
        // systemd takes the controller from a slice that has no more use for it.
        let slices = self.cgroups[..2]
            .iter()
            .rev()
            .filter(|slice| fs::exists(slice.file("cpuset.cpus.exclusive")).unwrap());
        slices.for_each(|slice| slice.write("cpuset.cpus.exclusive", "\n").unwrap());
    }
}

/// CRI-O cannot be had here, so its bundles and its writes are made in its order, and files stand in for the kubelet.
fn crios_low_latency_containers_over_real_crun() {
    sh("systemctl stop kubelet containerd && rm -r /var/lib/kubelet/*_state /var/lib/kubelet/*/*.sock");
    FakeKubelet::default().save("0,3", &[("a", "main", "1-2")]);
    sh(&format!("touch -d '2001-01-01 00:00' {}", FakeKubelet::STATE));
    let agent = Agent::start("--mode repair");
    let plain = Created::new(1, "1-2", &[], &["OPENSHIFT_SHARED_CPUS=0"]);
    let pid = plain.start();
    agent.expect_silence();
    for wrong in ["1,3", "0-2"] {
        let before = agent.repairs();
        plain.update(wrong);
        // systemd and crun each write once. A read-back that meets crun's write is no repair yet, and the next one is.
        agent.resolution(&agent.record(&[("rule", "cpu-drift"), ("observed", wrong), ("state", "open")]));
        assert!(agent.repairs() > before);
        assert_eq!((affinity(pid), check("").0), ("1-2".to_owned(), 0));
    }
    plain.remove();
    agent.stop();

    let agent = Agent::start("--mode enforce");
    let no_balancing = ("cpu-load-balancing.crio.io", "disable");
    let isolated = Created::new(2, "1-2", &[no_balancing], &[]);
    isolated.stop_load_balancing("1-2");
    let pid = isolated.start();
    assert!(isolated.update("1-2"));
    assert_eq!((affinity(pid), check("").0), ("1-2".to_owned(), 0));
    isolated.remove();

    let env = ["OPENSHIFT_ISOLATED_CPUS=1-2", "OPENSHIFT_SHARED_CPUS=0"];
    let mut mixed = Created::new(3, "0-2", &[no_balancing, ("cpu-shared.crio.io/main", "enable")], &env);
    mixed.share_cpus("1-2");
    mixed.stop_load_balancing("1-2");
    let pid = mixed.start();
    agent.wait_for_sockets();
    assert!(mixed.update("0-2"));
    assert_eq!((affinity(pid), check("").0), ("0".to_owned(), 0));
    agent.expect_silence();
    agent.expect_refusal(|| !mixed.update("0-3"));
    agent.finding("cpu-drift", "lab/a/main").expect(&[("expected", "0-2"), ("action", "refused")]);
}

/// Debian has no containerd shim for gVisor, so runsc is started in the sandbox's cgroup, where the shim would put it.
fn gvisor_and_a_pods_own_docker_are_reported() {
    let (web, dpdk) = (Pod::shared("web").start(), Pod::exclusive("dpdk", 2).start());
    let agent = Agent::start("--mode enforce");
    assert_eq!(check("").0, 0);
    agent.expect_silence();

    let pod = web.scope.path.rsplit_once('/').unwrap().0;
    let mut inner = Cgroup::running(&format!("{pod}/{}", "d".repeat(64)), &web.cgroup.cpus());
    assert_eq!(check("").0, 0, "the runtime denies it, and it harms nobody");
    inner.set_cpus("0-3").unwrap();
    let finding = agent.finding("cpu-double-pin", &format!("default/web-lab/({})", "d".repeat(64)));
    assert_eq!((finding.text("other.name"), inner.affinity()), (dpdk.name(), "0-3".to_owned()));
    inner.end_process();
    agent.resolution(&finding);

    let sandbox = sandbox_of(&web);
    sandbox.run(
        "{ runsc --ignore-cgroups --network none do sh -c 'echo up; sleep inf' > /tmp/gvisor.log 2>&1 & }",
    );
    wait_until("gVisor's workload", || {
        fs::read_to_string("/tmp/gvisor.log").is_ok_and(|log| log.contains("up\n"))
    });
    agent.finding("cpu-double-pin", "default/web-lab/(sandbox)").expect(&[("other.name", &dpdk.name())]);
    assert_eq!((check("").0, sandbox.affinity()), (1, "0-3".to_owned()));
}

fn sandbox_of(container: &Container) -> Cgroup {
    let pod = container.scope.directory().with_file_name("");
    let found = sh(&format!("ls -d {}/cri-containerd-* | grep -v {}", pod.display(), container.id));
    Cgroup::existing(found.trim_start_matches("/sys/fs/cgroup"))
}
