//! The vendors' stacks in a real cluster, in the shape of their manifests. Spare terminals stand in for the devices, and
//! the lab's plugin gives each vendor's answers.

use serde_json::{Value, json};

use crate::harness::{Agent, Api, Cluster, Container, Gpus, Node, Pod, check, sh, wait_until};

scenarios![
    nvidias_stack[UsualNode, Long],
    the_stacks_of_amd_intel_and_sriov[UsualNode, Long],
    an_unhealthy_device_and_a_lost_checkpoint[UsualNode, Long],
];

const PLUGINS: &str = "/var/lib/kubelet/device-plugins";

fn checkpoint() -> String {
    std::fs::read_to_string(format!("{PLUGINS}/kubelet_internal_checkpoint")).unwrap_or_default()
}

/// A cluster with an agent in `enforce`, and the plugins that have been installed since.
struct Stack {
    cluster: Cluster,
    agent: Agent,
    /// Each plugin's DaemonSet and resource.
    plugins: Vec<(&'static str, &'static str)>,
}

impl Stack {
    /// `nodes` are paths under `/dev`, with the minors of their terminals.
    fn start(nodes: &[(&str, u32)]) -> Self {
        for (path, minor) in nodes {
            sh(&format!(
                "mkdir -p /var/lib/lab $(dirname /dev/{path}) && mknod -m 666 /dev/{path} c 4 {minor}"
            ));
        }
        let cluster = Cluster::start_without_image();
        Self { cluster, agent: Agent::start(&format!("--mode enforce {}", Api::AGENT)), plugins: Vec::new() }
    }

    fn install_plugin(&mut self, name: &'static str, resource: &'static str, devices: Value) {
        let answers = json!({"resource": resource, "devices": devices});
        std::fs::write(format!("/var/lib/lab/{name}.json"), answers.to_string()).unwrap();
        let pod =
            Pod::shared(name).privileged().running(&format!("exec /usr/local/bin/device-plugin {name}"));
        self.cluster.deploy("DaemonSet", pod.mounting(&[PLUGINS, "/usr/local/bin", "/var/lib/lab"]));
        self.plugins.push((name, resource));
    }

    fn wait_for_plugins(&self) {
        for (name, resource) in &self.plugins {
            Container::wait_for_one_of(name);
            wait_until("the node to offer the resource", || {
                let node = self.cluster.api.read("/api/v1/nodes/lab");
                checkpoint().contains(&format!(r#""{resource}":[""#))
                    && node["status"]["allocatable"][resource].as_str().is_some_and(|count| count != "0")
            });
        }
    }

    fn run(&self, pod: Pod) -> Container {
        self.cluster.api.run(&pod.for_the_scheduler())
    }

    /// Each of the `uses` is a container and a node that it opens, all the way through. `churn` is a pod that comes and goes.
    fn live_through_restarts(
        &self,
        uses: &[(&Container, &str)],
        churn: Pod,
        its_node: impl Fn(&Container) -> String,
    ) {
        let use_devices = || {
            self.agent.wait_until_armed();
            for (user, node) in uses {
                assert_eq!(user.open_device(node).code, 0, "{} cannot open {node}", user.name());
            }
        };
        use_devices();
        let passing = self.run(churn);
        assert_eq!(passing.open_device(&its_node(&passing)).code, 0);
        use_devices();
        self.cluster.api.delete(passing);
        self.plugins.iter().for_each(|(name, _)| self.cluster.api.delete(Container::wait_for_one_of(name)));
        use_devices();
        self.wait_for_plugins();
        assert!(Node::try_restart());
        self.wait_for_plugins();
        use_devices();
        self.agent.catch_up();
        // Under emulation a plugin's pod can take longer to come back than it is given, which is rightly reported.
        for finding in self.agent.all(&[("type", "finding"), ("state", "open")]) {
            self.agent.resolution(finding.expect(&[("rule", "plugin-lost")]));
        }
        assert_eq!(check(Api::AGENT).0, 0);
    }

    fn expect_refusal(&self, intruder: &Container, node: &str) {
        self.agent.expect_refusal(|| intruder.open_device(node).was_refused());
        self.agent.record(&[
            ("rule", "device-foreign"),
            ("workload.name", &intruder.name()),
            ("action", "refused"),
        ]);
    }
}

fn nvidias_stack() {
    Gpus::install();
    let mut stack =
        Stack::start(&[("nvidia-uvm", 47), ("infiniband/uverbs0", 50), ("infiniband/rdma_cm", 51)]);
    // There is no NVIDIA runtime to follow the variables, so the answer has the nodes too, as with `passDeviceSpecs`.
    let answer = |uuid, node| {
        let env = json!({"NVIDIA_VISIBLE_DEVICES": uuid, "NVIDIA_MOFED": "enabled"});
        json!({"env": env, "nodes": [node, "/dev/nvidiactl", "/dev/nvidia-uvm"]})
    };
    let [first, second] = Gpus::UUIDS;
    let gpus = json!({first: answer(first, "/dev/nvidia1"), second: answer(second, "/dev/nvidia0")});
    stack.install_plugin("nvidia", "nvidia.com/gpu", gpus);
    stack.install_plugin("rdma", "lab.test/rdma", json!({"uverbs0": {"nodes": ["/dev/infiniband/uverbs0"]}}));
    // For the same reason, pods that would get their nodes from that runtime are privileged.
    let agent = |name, folder| Pod::shared(name).privileged().mounting(&[folder]);
    let deploy = |kind, pod| stack.cluster.deploy(kind, pod);
    deploy("DaemonSet", agent("exporter", "/var/lib/kubelet/pod-resources"));
    deploy("DaemonSet", agent("discovery", "/sys"));
    deploy("Deployment", agent("mps", "/").having("hostPID", json!(true)).having("nodeName", json!("lab")));
    deploy("DaemonSet", Pod::shared("dcgm-exporter").privileged());
    deploy("Deployment", agent("miner", "/").having("hostPID", json!(true)));
    stack.wait_for_plugins();
    let capabilities = json!([{"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility"}]);
    let training = |name| Pod::shared(name).with("env", capabilities.clone()).asking_for("nvidia.com/gpu");
    let owner = stack.run(training("owner").privileged().mounting(&["/sys"]));
    let storage = stack.run(Pod::shared("storage").asking_for("lab.test/rdma"));
    let [own, other] = match sh(&format!("cat /proc/{}/environ", owner.pid)).contains(first) {
        true => ["/dev/nvidia1", "/dev/nvidia0"],
        false => ["/dev/nvidia0", "/dev/nvidia1"],
    };
    let [exporter, discovery, mps, namesake, miner] =
        ["exporter", "discovery", "mps", "dcgm-exporter", "miner"].map(Container::wait_for_one_of);
    let mut uses =
        vec![(&owner, own), (&owner, "/dev/infiniband/uverbs0"), (&storage, "/dev/infiniband/uverbs0")];
    uses.extend(
        [&exporter, &discovery, &mps].into_iter().flat_map(|observer| [(observer, own), (observer, other)]),
    );
    stack.live_through_restarts(&uses, training("passing"), |_| other.into());
    stack.agent.record(&[("event", "device-open"), ("workload.name", &mps.name()), ("file", own)]);
    let status = sh("allocguard status --output json");
    assert!(
        ["a DaemonSet that mounts /sys", "a pod pinned here that mounts /"]
            .iter()
            .all(|why| status.contains(why))
    );

    stack.expect_refusal(&namesake, own);
    stack.expect_refusal(&miner, own);
    stack.expect_refusal(&exporter, "/dev/infiniband/uverbs0");
    let _second = stack.run(training("second"));
    stack.expect_refusal(&owner, other);
}

fn the_stacks_of_amd_intel_and_sriov() {
    let cards = [
        ("dri/card0", 40),
        ("dri/renderD128", 41),
        ("dri/card1", 42),
        ("dri/renderD129", 43),
        ("dri/card2", 44),
    ];
    let mut stack = Stack::start(&[&cards[..], &[("kfd", 45), ("vfio/20", 46)]].concat());
    let radeon = |card, render| json!({"nodes": ["/dev/kfd", card, render]});
    let radeons = json!({"a": radeon("/dev/dri/card0", "/dev/dri/renderD128"), "b": radeon("/dev/dri/card1", "/dev/dri/renderD129")});
    stack.install_plugin("amd", "amd.com/gpu", radeons);
    stack.install_plugin("intel", "gpu.intel.com/i915", json!({"card2-0": {"nodes": ["/dev/dri/card2"]}}));
    stack.install_plugin(
        "monitoring",
        "gpu.intel.com/monitoring",
        json!({"all": {"nodes": ["/dev/dri/card2"]}}),
    );
    stack.install_plugin("sriov", "intel.com/sriov_dpdk", json!({"vf0": {"nodes": ["/dev/vfio/20"]}}));
    stack.cluster.deploy("DaemonSet", Pod::shared("labeller").privileged().mounting(&["/dev", "/sys"]));
    stack.wait_for_plugins();
    let [rocm, media, monitor, dpdk] = [
        ("rocm", "amd.com/gpu"),
        ("media", "gpu.intel.com/i915"),
        ("xpu", "gpu.intel.com/monitoring"),
        ("dpdk", "intel.com/sriov_dpdk"),
    ]
    .map(|(pod, resource)| stack.run(Pod::shared(pod).asking_for(resource)));
    let render_node = |pod: &Container| pod.exec("sh -c 'ls /dev/dri/render*'").stdout.trim().to_owned();
    let (own, labeller) = (render_node(&rocm), Container::wait_for_one_of("labeller"));
    let mut uses = vec![(&rocm, &*own), (&rocm, "/dev/kfd"), (&dpdk, "/dev/vfio/20")];
    uses.extend([&media, &monitor, &labeller].map(|user| (user, "/dev/dri/card2")));
    uses.extend([(&labeller, "/dev/dri/card0"), (&labeller, "/dev/dri/card1")]);
    // ROCm asks about every render node, and the runtime's own filter says no.
    let probing = |passing: &Container| {
        let minor = if own.ends_with("128") { 41 } else { 43 };
        assert!(
            passing
                .exec(&format!("sh -c 'mknod /dev/probe c 4 {minor}; dd if=/dev/probe count=0'"))
                .was_refused()
        );
        render_node(passing)
    };
    stack.live_through_restarts(&uses, Pod::shared("passing").asking_for("amd.com/gpu"), probing);

    stack.expect_refusal(&labeller, "/dev/vfio/20");
    let intruder = stack.run(Pod::shared("intruder").privileged());
    stack.expect_refusal(&intruder, "/dev/dri/card2");
    stack.expect_refusal(&intruder, &own);
}

fn an_unhealthy_device_and_a_lost_checkpoint() {
    Node::install_devices();
    sh("mkdir -p /var/lib/lab && chmod 600 /dev/lab/*");
    Node::run_plugin("accel");
    let owner = Pod::shared("owner").with_device().start();
    let agent = Agent::start("--mode enforce");
    let id = owner.host_device().replace("/dev/lab/", "");
    let count = |state| agent.all(&[("rule", "device-unhealthy"), ("state", state)]).len();
    for (times, broken) in [(1, id.as_str()), (2, "accel0.broken /var/lib/lab/accel1")] {
        sh(&format!("touch /var/lib/lab/{broken}.broken"));
        wait_until("the finding", || count("open") == times);
        sh("rm /var/lib/lab/*.broken");
        wait_until("its end", || count("resolved") == times);
    }
    agent.finding("device-unhealthy", &owner.name()).expect(&[("expected", &id), ("severity", "warning")]);

    let user = json!({"runAsUser": 1000, "runAsGroup": 1000});
    let shut_out = Pod::shared("user").with("securityContext", user).with_device().start();
    assert!(shut_out.open_device("/dev/accel").stderr.contains("Permission denied"));
    agent.finding("device-unusable", &shut_out.name()).expect(&[("observed", "0600 0:0")]);
    shut_out.delete();

    // A kubelet that knows nothing of the resource starts the container without it.
    sh(&format!("systemctl stop kubelet plugin-accel && rm {PLUGINS}/kubelet_internal_checkpoint"));
    assert!(Node::try_restart());
    agent.finding("entitlement-lost", &owner.name()).expect(&[("expected", "lab.test/accel")]);
    assert_eq!(count("open"), 2, "a plugin that is away has called nothing unhealthy");
}
