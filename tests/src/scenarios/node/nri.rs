//! One NRI plugin, registered twice with a real containerd.

use crate::harness::{Agent, Cgroup, Container, Node, Plugin, Pod, check, sh, try_sh, wait_until};

scenarios![
    a_duplicate_fails_every_container_until_enforce_keeps_one[Node],
    real_plugins_outlast_restarts[UsualNode, Long]
];

fn a_duplicate_fails_every_container_until_enforce_keeps_one() {
    let conflicts =
        || try_sh("journalctl --no-pager | grep -c 'both tried to set CPU pinning'").stdout != "0";
    let service = Cgroup::create("/pinner");
    let plugin = Plugin::nri(&service, "multiply", "00-nri/nri.sock 00-nri/nri.sock");
    plugin.wait_for("Synchronize", 2);
    Pod::shared("web").submit();
    wait_until("containerd's error", conflicts);
    assert!(Container::find("web").is_none());
    check("").1[0].expect(&[("rule", "nri-duplicate"), ("actor.pid", &plugin.pid())]);
    drop(plugin);

    let agent = Agent::start("");
    let plugin = Plugin::nri(&service, "multiply", "00-nri/nri.sock 00-nri/nri.sock");
    let finding =
        agent.record(&[("rule", "nri-duplicate"), ("action", "would-repair"), ("actor.pid", &plugin.pid())]);
    assert!(finding.text("message").contains("00-nri/nri.sock is registered on 2 connections"));
    plugin.wait_for("Synchronize", 2);
    let calls = plugin.count("CreateContainer");
    Pod::shared("late").submit();
    plugin.wait_for("CreateContainer", calls + 2);
    assert!(Container::find("late").is_none());
    agent.stop();

    let agent = Agent::start("--mode enforce");
    let late = Container::wait_for("late");
    agent.resolution(&agent.record(&[("rule", "nri-duplicate")])).expect(&[("action", "repaired")]);
    plugin.wait_for("not permitted", 2);
    assert_eq!((plugin.count("closed"), plugin.count("Synchronize"), &*late.cgroup.cpus()), (1, 2, "1"));
}

fn real_plugins_outlast_restarts() {
    let devices = Node::start_device_plugin();
    let agent = Agent::start("--mode enforce --refuse-takeover true --plugin-grace 30s");
    Node::restart_under_plugin();
    Pod::shared("owner").with_device().start();
    assert_eq!(check("").0, 0);
    agent.expect_silence();
    agent.stop();

    let agent = Agent::start("--plugin-grace 1s");
    sh(&format!("kill -STOP {} && systemctl restart kubelet", devices.pid));
    let finding = agent.finding("plugin-lost", &devices.name());
    finding.expect(&[("actor.name", "kubelet")]);
    sh(&format!("kill -CONT {}", devices.pid));
    agent.resolution(&finding);
    assert_eq!(agent.rules_fired(), ["plugin-lost"]);
}
