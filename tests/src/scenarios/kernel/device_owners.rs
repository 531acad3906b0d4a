//! Devices that change hands, and the pods that may open what they do not own.

use nix::sys::signal::Signal;

use crate::harness::{Agent, FakeKubelet, Grant, write_cdi_spec};

scenarios![
    a_new_owner_is_never_refused_by_a_stopped_or_dead_agent,
    a_descriptor_that_outlasts_its_allocation_is_found,
    a_plugins_whole_pod_is_known_before_it_registers,
    the_pods_of_one_claim_share_its_device,
];

const NODE: &str = "/dev/lab/accel0";

fn a_new_owner_is_never_refused_by_a_stopped_or_dead_agent() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    let waiting = kubelet.container("b", "main", "0-1");
    write_cdi_spec(&["card0"], "{path: /dev/lab/accel1}");
    kubelet.grant(&[Grant::accel("a", "accel0")], &["accel1"]);
    let agent = Agent::start("--mode enforce --refuse-unallocated true");
    agent.signal(Signal::SIGSTOP);
    kubelet.grant(&[Grant::accel("b", "accel0")], &["accel1"]);
    assert_eq!(waiting.open_device(NODE).code, 0);
    agent.signal(Signal::SIGCONT);
    agent.wait_until_armed();
    agent.expect_silence();

    agent.kill();
    assert!(s.open_device("/dev/lab/accel1").was_refused());
    kubelet.claim(&["s"], "lab.test/card=card0");
    assert_eq!(s.open_device("/dev/lab/accel1").code, 0);
}

fn a_descriptor_that_outlasts_its_allocation_is_found() {
    let (kubelet, mut a, _s) = FakeKubelet::start();
    kubelet.grant(&[Grant::accel("a", "accel0")], &[]);
    let pid = a.spawn(&format!("exec sleep inf < {NODE}"));
    let agent = Agent::start("--mode enforce");
    agent.expect_silence();

    kubelet.grant(&[Grant::accel("s", "accel0")], &[]);
    let finding = agent.finding("device-foreign", "lab/a/main");
    finding.expect(&[("other.name", "lab/s/main"), ("actor.pid", &pid.to_string())]);
    a.end_process();
    agent.resolution(&finding);
}

fn a_plugins_whole_pod_is_known_before_it_registers() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    kubelet.grant(&[Grant::accel("a", "accel0")], &["accel1"]);
    let agent = Agent::start("--mode enforce --refuse-unallocated true");
    let plugin = kubelet.container("plugin", "main", "0-1");
    assert_eq!(plugin.open_device(NODE).code, 0);
    agent.wait_until_armed();
    assert_eq!([NODE, "/dev/lab/accel1"].map(|node| plugin.open_device(node).code), [0, 0]);
    agent.expect_silence();
    assert!(s.open_device("/dev/lab/accel1").was_refused());
}

fn the_pods_of_one_claim_share_its_device() {
    let (mut kubelet, a, s) = FakeKubelet::start();
    let stranger = kubelet.container("b", "main", "0-1");
    write_cdi_spec(&["card0"], &format!("{{path: /dev/card, hostPath: {NODE}}}"));
    kubelet.claim(&["a", "s"], "lab.test/card=card0");
    let agent = Agent::start("--mode enforce");
    assert_eq!([a.open_device(NODE).code, s.open_device(NODE).code], [0, 0]);
    agent.expect_silence();

    kubelet.claim(&["a"], "lab.test/card=card0");
    agent.wait_until_armed();
    assert!(stranger.open_device(NODE).was_refused());
    agent.finding("device-foreign", "lab/b/main").expect(&[("other.name", "lab/a")]);
}
