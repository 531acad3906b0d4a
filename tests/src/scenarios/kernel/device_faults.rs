//! Devices that are there on paper, and of no use to their owner.

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;

use crate::harness::{
    Agent, Cgroup, FakeKubelet, Function, Gpus, Grant, check, sh, try_sh, wait_until, write_cdi_devices,
};

scenarios![
    a_mode_that_shuts_the_owner_out,
    a_cdi_spec_that_goes_under_a_running_pod,
    a_gpu_for_compute_without_nvidia_uvm,
    a_group_with_a_sibling_on_a_host_driver[Iommu],
    a_function_that_comes_back[Iommu],
    an_interface_that_comes_back_on_the_host,
    a_host_process_that_holds_a_device[Iommu],
];

const A: &str = "lab/a/main";

fn vfio(pod: &str, function: Function) -> Grant {
    Grant::new(pod, function.0).node("/dev/vfio/vfio").node(&format!("/dev/vfio/{}", function.group()))
}

fn rules() -> Vec<String> {
    check("").1.iter().map(|finding| finding.text("rule")).collect()
}

/// So many that the agent patrols, and no longer reads everything every few seconds.
fn crowd(kubelet: &mut FakeKubelet) -> Vec<Cgroup> {
    (0..40).map(|number| kubelet.container(&format!("f{number}"), "main", "0-1")).collect()
}

fn a_mode_that_shuts_the_owner_out() {
    let (kubelet, mut a, _s) = FakeKubelet::start();
    let as_user = |program: &str, arguments: &[&str]| {
        let mut command = Command::new(program);
        command.args(arguments).uid(1000).gid(1000);
        command
    };
    let can_open = || as_user("sh", &["-c", "true <> /dev/lab/accel0"]).status().unwrap().success();
    sh("chmod 600 /dev/lab/accel0 /dev/lab/accel1");
    kubelet.grant(&[Grant::accel("a", "accel0").node("/dev/lab/accel1")], &[]);
    assert!(rules().is_empty(), "root passes");
    a.end_process();
    let pid = a.adopt(&mut as_user("sleep", &["inf"]));
    a.write("cgroup.procs", &pid.to_string()).unwrap();
    let agent = Agent::start("--mode repair");
    let finding = agent.finding("device-unusable", A);
    finding.expect(&[("expected", "access for 1000:1000"), ("observed", "0600 0:0"), ("action", "none")]);
    assert!(!can_open());

    // The other node stays shut, as one for administration does.
    sh("chgrp 1000 /dev/lab/accel0 && chmod 660 /dev/lab/accel0");
    agent.resolution(&finding);
    assert!(can_open());
    sh("chgrp 0 /dev/lab/accel0");
}

fn a_cdi_spec_that_goes_under_a_running_pod() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    let write_spec = || write_cdi_devices("lab.test/card", &[("0", &["/dev/tty60"])]);
    write_spec();
    let rule = json!({"allow": true, "type": "c", "major": 4, "minor": 60, "access": "rw"});
    let owner = kubelet.container_with("b", json!({"linux": {"resources": {"devices": [rule]}}}));
    kubelet.grant(&[Grant::new("b", "0").cdi("lab.test/card=0")], &[]);
    let agent = Agent::start("--mode enforce");
    agent.expect_silence();
    sh("rm /etc/cdi/*");
    let finding = agent.finding("device-missing", "lab/b/main");
    finding.expect(&[("expected", "lab.test/card=0"), ("observed", "no CDI spec"), ("severity", "warning")]);
    let expect_guard = |agent: &Agent| {
        agent.expect_refusal(|| s.open_device("/dev/lab/accel0").was_refused());
        assert_eq!(owner.open_device("/dev/lab/accel0").code, 0);
    };
    expect_guard(&agent);

    agent.stop();
    assert_eq!(rules(), ["device-missing"]);
    let agent = Agent::start("--mode enforce");
    expect_guard(&agent);
    write_spec();
    agent.resolution(&finding);
    agent.stop();

    // A container that is younger than the loss has got its devices from a folder that allocguard does not know.
    sh("rm /etc/cdi/* && touch -d '2001-01-01 00:00' /etc/cdi");
    assert!(rules().is_empty());
}

fn a_gpu_for_compute_without_nvidia_uvm() {
    let (mut kubelet, _a, _s) = FakeKubelet::start();
    Gpus::install();
    let asking = |what: &str| json!({"process": {"env": [format!("NVIDIA_DRIVER_CAPABILITIES={what}")]}});
    let mut pods = [("b", "compute,utility"), ("c", "utility")]
        .map(|(pod, what)| kubelet.container_with(pod, asking(what)));
    let gpu = |pod, uuid| Grant::new(pod, uuid).of("nvidia.com/gpu").env("NVIDIA_VISIBLE_DEVICES", uuid);
    kubelet.grant(&[gpu("b", Gpus::UUIDS[0]), gpu("c", Gpus::UUIDS[1])], &[]);
    let (card, control, uvm) =
        (("/dev/nvidia1", 4, 41), ("/dev/nvidiactl", 4, 42), ("/dev/nvidia-uvm", 4, 47));
    pods[0].restart_with_nodes(&[card, control]);
    pods[1].restart_with_nodes(&[("/dev/nvidia0", 4, 40), control]);
    let expect_finding = || {
        let [finding] = <[_; 1]>::try_from(check("").1).unwrap();
        finding.expect(&[("rule", "device-missing"), ("workload.name", "lab/b/main"), ("expected", uvm.0)]);
    };
    expect_finding();
    sh("mknod /dev/nvidia-uvm c 4 47");
    expect_finding();
    pods[0].restart_with_nodes(&[card, control, uvm]);
    assert!(rules().is_empty());
}

fn a_group_with_a_sibling_on_a_host_driver() {
    let (mut kubelet, _a, _s) = FakeKubelet::start();
    let ([own, sibling], _crowd) = (Function::SIBLINGS, crowd(&mut kubelet));
    sibling.unbind();
    own.bind("vfio-pci");
    kubelet.grant(&[vfio("a", own)], &[]);
    let agent = Agent::start("");
    assert!(own.has_viable_group());
    agent.expect_silence();

    sibling.bind("virtio-pci");
    assert!(!own.has_viable_group());
    let finding = agent.finding("device-unusable", A);
    finding.expect(&[("observed", &format!("{} on virtio-pci", sibling.0)), ("severity", "critical")]);
    sibling.unbind();
    sibling.bind("pci-stub");
    assert!(own.has_viable_group());
    agent.resolution(&finding);
    [own, sibling].into_iter().for_each(Function::unbind);
    sibling.bind("virtio-pci");
}

fn a_function_that_comes_back() {
    let (kubelet, _a, s) = FakeKubelet::start();
    let [with_node, without] = Function::BOTH;
    let bind =
        || [(with_node, "vfio-pci"), (without, "pci-stub")].map(|(function, driver)| function.bind(driver));
    bind();
    kubelet.grant(&[vfio("a", with_node), Grant::new("s", without.0)], &[]);
    let agent = Agent::start("");
    agent.expect_silence();
    Function::BOTH
        .iter()
        .for_each(|function| std::fs::write(function.directory().join("remove"), "1").unwrap());
    let [usable, lost] = [A, "lab/s/main"].map(|owner| agent.finding("device-missing", owner));
    sh("echo 1 > /sys/bus/pci/rescan");
    bind();
    agent.resolution(&usable);
    agent.record(&[("id", &lost.text("id")), ("state", "open"), ("observed", "back, and out of reach")]);

    agent.stop();
    let agent = Agent::start("");
    wait_until("the finding to go on", || {
        sh("allocguard status --output json | cat").contains("gone and come back")
    });
    drop(s);
    agent.resolution(&lost);
}

/// No guest has a network card.
fn an_interface_that_comes_back_on_the_host() {
    let (kubelet, _a, _s) = FakeKubelet::start();
    Function::make_up_sysfs();
    let [moved, of_host_network] = Function::BOTH.map(|function| function.directory().display().to_string());
    sh(&format!("mkdir -p {moved}/net {of_host_network}/net/eth1"));
    let rebind = || {
        [&moved, &of_host_network]
            .map(|one| sh(&format!("ln -s iavf {one}/new && mv {one}/new {one}/driver")))
    };
    rebind();
    kubelet.grant(&[Grant::new("a", Function::BOTH[0].0), Grant::new("s", Function::BOTH[1].0)], &[]);
    let agent = Agent::start("");
    agent.expect_silence();
    sh(&format!("mkdir {moved}/net/eth0"));
    rebind();
    let finding = agent.finding("device-missing", A);
    assert!(finding.text("message").contains("its network interface on the host"));
    sh(&format!("rmdir {moved}/net/eth0"));
    agent.resolution(&finding);
    assert_eq!(agent.rules_fired(), ["device-missing"]);
    agent.stop();

    // This agent has never seen the interface in the pod.
    sh(&format!("rm {moved}/driver"));
    let agent = Agent::start("");
    let finding = agent.record(&[("rule", "device-missing"), ("observed", "no driver")]);
    sh(&format!("mkdir {moved}/net/eth0 && ln -s iavf {moved}/driver"));
    agent.record(&[("id", &finding.text("id")), ("state", "open"), ("observed", "back, and out of reach")]);
}

fn a_host_process_that_holds_a_device() {
    let (kubelet, a, _s) = FakeKubelet::start();
    let [own, _] = Function::BOTH;
    own.bind("vfio-pci");
    kubelet.grant(&[vfio("a", own), Grant::accel("s", "accel0")], &[]);
    let (agent, mut host) = (Agent::start("--mode enforce"), Cgroup::create("/host"));
    let node = format!("/dev/vfio/{}", own.group());
    let beside = host.spawn("exec sleep inf 3< /dev/lab/accel0");
    let holder = host.spawn(&format!("exec sleep inf 3< {node}"));
    assert_ne!(a.open_device(&node).code, 0);
    let finding = agent.finding("device-unusable", A);
    finding.expect(&[("actor.pid", &holder.to_string()), ("expected", &node)]);
    assert_eq!(rules(), ["device-unusable"]);
    for command in ["check --devices", "explain device /dev/lab/accel0"] {
        let listing = try_sh(&format!("allocguard {command}")).stdout;
        assert!(listing.contains(&format!("(pid {beside}) on the host")), "{listing}");
    }
    sh(&format!("kill -9 {holder}"));
    agent.resolution(&finding);
    assert_eq!((a.open_device(&node).code, agent.rules_fired().len()), (0, 1));
}
