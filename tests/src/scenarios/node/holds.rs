//! A pod never starts without its device, and starts by itself once the plugin is back.

use std::fs;

use crate::harness::{Agent, Container, Node, Pod, Record, check, sh};

scenarios![
    a_pod_that_must_start_again_waits_for_its_plugin[Node],
    a_reboot_starts_a_pod_before_its_plugin_unless_it_is_held[OldNode]
];

const DPDK: &str = "default/dpdk-lab/main";

/// Sees the pod held, and then sees it start.
fn let_the_plugin_come_back(agent: &Agent) -> Record {
    let finding = agent.finding("device-not-ready", DPDK);
    assert!(finding.expect(&[("action", "held")]).text("message").contains("(lab.test/accel)"));
    Node::run_plugin("card");
    let attempts =
        || sh("journalctl --boot --unit containerd | grep -c 'RunPodSandbox for.*dpdk.*failed' || true");
    let before = attempts();
    crate::harness::wait_until("the kubelet to try again", || attempts() != before);
    assert!(Container::find("dpdk").is_none(), "another plugin lifted the hold");

    Node::run_plugin("accel");
    assert_eq!(Container::wait_for("dpdk").open_device("/dev/accel").code, 0);
    agent.resolution(&finding)
}

fn a_pod_that_must_start_again_waits_for_its_plugin() {
    Node::install_devices();
    Node::run_plugin("accel");
    let dpdk = Pod::shared("dpdk").with_device().start();
    let agent = Agent::start("--mode enforce --plugin-grace 5m");
    Node::stop_plugin("accel");
    sh("systemctl restart kubelet");
    Pod::shared("web").start();
    assert_eq!((Container::wait_for("dpdk").id, check("").0), (dpdk.id.clone(), 0));
    agent.expect_silence();

    dpdk.kill_pod();
    let_the_plugin_come_back(&agent);
    assert_eq!(agent.rules_fired(), ["device-not-ready"]);
}

fn a_reboot_starts_a_pod_before_its_plugin_unless_it_is_held() {
    match Node::reboots() {
        0 => {
            Node::install_devices();
            Node::run_plugin("accel");
            Pod::shared("web").submit();
            Pod::shared("dpdk").with_device().start();
            Node::reboot();
        }
        1 => {
            // Unguarded, the pod runs though no plugin does.
            Container::wait_for("dpdk");
            assert_eq!(sh("pgrep -c device-plugin || true"), "0");
            let late = Agent::start("");
            late.finding("device-not-ready", DPDK)
                .expect(&[("action", "would-hold"), ("severity", "critical")]);
            late.stop();
            Node::run_plugin("accel");
            Agent::start("").finding("device-not-ready", DPDK).expect(&[("severity", "warning")]);

            fs::create_dir_all("/etc/allocguard").unwrap();
            fs::write("/etc/allocguard/config.toml", "mode = 'enforce'\nplugin_grace = '5m'\n").unwrap();
            Agent::forget_earlier_runs();
            Agent::install_unit();
            Node::reboot();
        }
        _ => {
            let agent = Agent::of_unit();
            Container::wait_for("web");
            let_the_plugin_come_back(&agent);
            Node::stop_plugin("accel");
            Node::run_plugin("accel");
            assert_eq!((agent.rules_fired().len(), check("").0), (1, 0));
        }
    }
}
