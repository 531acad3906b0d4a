//! Repairs beside a real systemd, and the kubelet's own window.

use crate::harness::{Agent, Node, Pod, sh, try_sh, wait_until};

scenarios![a_repair_outlasts_a_reload[UsualNode, Long], exclusive_from_the_first_instruction[Node]];

fn a_repair_outlasts_a_reload() {
    Node::start_device_plugin();
    let dpdk = Pod::exclusive("dpdk", 2).with_device().start();
    let (cpus, unit) = (dpdk.cgroup.cpus(), dpdk.unit());
    let stored = || sh(&format!("systemctl show --value --property AllowedCPUs {unit}")).replace(' ', ",");
    // Leaves systemd with a wrong value, and the file with the right one.
    let mislead_systemd = || {
        sh(&format!("systemctl set-property --runtime {unit} AllowedCPUs=0-1"));
        dpdk.wait_for_cpus("0-1");
        dpdk.cgroup.set_cpus(&cpus).unwrap();
    };
    mislead_systemd();
    dpdk.cgroup.allow_only_terminals(&[60, 61, 62]);
    let agent = Agent::start("--mode repair");
    dpdk.cgroup.set_cpus("0").unwrap();
    wait_until("systemd to be told", || stored() == cpus);
    agent.stop();
    dpdk.reload_unit(40);
    assert_eq!(
        dpdk.cgroup.open_device("/dev/tty62").code,
        0,
        "a rule that systemd did not know of was dropped"
    );
    assert!(dpdk.cgroup.open_device("/dev/tty63").was_refused());

    mislead_systemd();
    let agent = Agent::start("--mode repair");
    agent.expect_silence();

    dpdk.reload_unit(50);
    agent.finding("cpu-drift", &dpdk.name()).expect(&[
        ("action", "repaired"),
        ("actor.pid", "1"),
        ("observed", "0-1"),
        ("expected", &cpus),
    ]);
    wait_until("systemd to be told", || stored() == cpus);
    agent.stop();
    dpdk.reload_unit(60);
    assert_eq!((dpdk.open_device("/dev/accel").code, dpdk.cgroup.cpus()), (0, cpus.clone()));

    let agent = Agent::start("--mode enforce");
    let slice = dpdk.scope.path.rsplit('/').nth(1).unwrap();
    sh(&format!("systemctl set-property --runtime {slice} AllowedCPUs=0"));
    wait_until("systemd to widen the pod's slice", || {
        sh(&format!("systemctl show --value --property AllowedCPUs {slice}")) != "0"
    });
    assert_eq!(dpdk.affinity(), cpus);
    let told = agent.record(&[("event", "repair-write"), ("file", "AllowedCPUs"), ("previous", "0")]);
    assert!(told.text("cgroup").ends_with(slice));
    agent.stop();

    let agent = Agent::start("--mode enforce");
    try_sh(&format!("systemctl set-property --runtime {unit} AllowedCPUs=0-3"));
    agent.finding("cpu-drift", &dpdk.name()).expect(&[("action", "refused"), ("actor.pid", "1")]);
    wait_until("systemd to be told", || stored() == cpus);
    assert_eq!(dpdk.affinity(), cpus);
}

fn exclusive_from_the_first_instruction() {
    let web = Pod::shared("web").start();
    let agent = Agent::start("--mode enforce");
    // Its first act is to note where the shared container may run.
    let script = format!(
        "cat {} > /tmp/seen; exec sleep inf",
        web.cgroup.file("cpuset.cpus").replace("/sys/fs/cgroup", "/mnt")
    );
    sh("mount --rbind /sys/fs/cgroup /mnt");
    let first = Pod::exclusive("first", 2).running(&script).mounting(&["/mnt", "/tmp"]).start();
    wait_until("the container's note", || !try_sh("cat /tmp/seen").stdout.is_empty());
    assert_eq!(sh("cat /tmp/seen"), Node::pool());
    assert_eq!([web.affinity(), first.affinity()], [Node::pool(), first.cgroup.cpus()]);
    assert_eq!(agent.all(&[("event", "shared-window")]).len(), 0);
    first.delete();
    web.wait_for_cpus("0-3");
    agent.expect_silence();
}
