//! Holding a start while a device plugin is away. A pod starts when its first cgroup is made.

use std::fs;

use crate::harness::{Agent, Cgroup, FakeKubelet, Grant, is_refused, sh, wait_until};

scenarios![
    only_a_pod_that_waits_for_its_device_is_held,
    a_hold_ends_by_the_kernels_clock_and_is_not_given_twice,
    audit_reports_a_pod_that_started_too_early,
    disarm_and_a_milder_mode_lift_a_hold,
];

const READY: [(&str, &str); 2] = [("lab.test/accel", "accel0"), ("lab.test/accel", "accel1")];

fn grants() -> [Grant; 2] {
    [Grant::accel("a", "accel0"), Grant::accel("b", "accel1")]
}

/// Makes and removes a first cgroup in the pod, as a runtime would.
fn is_held(pod: &str) -> bool {
    let directory = Cgroup::existing(&format!("/kubepods/pod{}", FakeKubelet::uid(pod))).directory();
    fs::create_dir_all(&directory).unwrap();
    let held = is_refused(fs::create_dir(directory.join("sandbox")));
    let _ = fs::remove_dir(directory.join("sandbox"));
    let _ = fs::remove_dir(directory);
    held
}

fn only_a_pod_that_waits_for_its_device_is_held() {
    let (mut kubelet, a, _s) = FakeKubelet::start();
    let _sandbox = kubelet.container("a", "", "");
    kubelet.save_devices(&grants(), &[]);
    let agent = Agent::start("--mode enforce");
    drop(a);
    let _restarted = kubelet.container("a", "main", "2-3");
    assert!(!is_held("plugin"));
    agent.expect_silence();

    assert!(is_held("b"));
    let finding = agent.finding("device-not-ready", "lab/b/main");
    finding.expect(&[("action", "held"), ("expected", "accel1 (lab.test/accel)")]);
    assert!(
        finding.text("until") > finding.text("time")
            && finding.text("message").contains(&finding.text("until"))
    );
    kubelet.save_devices(&grants(), &[("lab.test/other", "accel1"), READY[0]]);
    agent.catch_up();
    assert!(is_held("b"), "neither another plugin nor another device lifts it");

    kubelet.save_devices(&grants(), &READY);
    agent.resolution(&finding);
    let _b = kubelet.container("b", "main", "0-1");
    assert_eq!(agent.rules_fired(), ["device-not-ready"]);
}

fn a_hold_ends_by_the_kernels_clock_and_is_not_given_twice() {
    let (mut kubelet, _a, _s) = FakeKubelet::start();
    kubelet.save_devices(&grants(), &READY[..1]);
    let agent = Agent::start("--mode enforce --longest-hold 10s");
    assert!(is_held("b"));
    agent.finding("device-not-ready", "lab/b/main");
    agent.catch_up();
    agent.kill();
    wait_until("the hold to end", || !is_held("b"));

    let agent = Agent::start("--mode enforce --longest-hold 10s");
    let _b = kubelet.container("b", "main", "0-1");
    agent.finding("device-not-ready", "lab/b/main").expect(&[("action", "none"), ("severity", "critical")]);
}

fn audit_reports_a_pod_that_started_too_early() {
    let (mut kubelet, _a, _s) = FakeKubelet::start();
    kubelet.save_devices(&grants(), &[]);
    let agent = Agent::start("");
    let b = kubelet.container("b", "main", "0-1");
    let finding = agent.finding("device-not-ready", "lab/b/main");
    finding.expect(&[("action", "would-hold"), ("expected", "accel1 (lab.test/accel)")]);
    kubelet.save_devices(&grants(), &READY);
    agent.catch_up();
    drop(b);
    let _b = kubelet.container("b", "main", "0-1");
    agent.resolution(&finding);
    assert_eq!(agent.rules_fired(), ["device-not-ready"]);
}

fn disarm_and_a_milder_mode_lift_a_hold() {
    let (kubelet, _a, _s) = FakeKubelet::start();
    kubelet.save_devices(&grants(), &[]);
    Agent::start("--mode enforce").kill();
    sh("allocguard disarm");
    assert!(!is_held("b"));
    sh("allocguard arm");
    assert!(is_held("b"));
    fs::write("/etc/allocguard/config.toml", "[[override]]\nnamespace = 'lab'\nmode = 'repair'\n").unwrap();
    let _agent = Agent::start("--mode enforce");
    assert!(!is_held("b"));
}
