//! Devices in real containers, under a real runtime's and systemd's filters.

use crate::harness::{Agent, Node, Pod, check, sh, write_cdi_spec};

scenarios![
    a_device_that_systemd_does_not_know_of_is_revoked_and_restored[UsualNode, Long],
    a_cdi_device_is_checked_inside_its_container[UsualNode, Long]
];

fn a_device_that_systemd_does_not_know_of_is_revoked_and_restored() {
    Node::install_devices();
    Node::run_plugin("accel");
    let gpu = Pod::shared("gpu").with_device().start();
    gpu.wait_for_first_update();
    let unit = gpu.unit();
    let agent = Agent::start("--mode repair");
    gpu.reload_unit(40);
    assert_eq!((check("").0, gpu.open_device("/dev/accel").code), (0, 0));
    assert!(!sh("allocguard check").contains("not checked: "));
    agent.expect_silence();
    agent.stop();

    // As NVIDIA's hook leaves it: the filter has the device, and systemd's list does not.
    sh(&format!("systemctl set-property --runtime {unit} DeviceAllow= 'DeviceAllow=/dev/null rw'"));
    gpu.scope.allow_only_terminals(&[60, 61]);
    assert_eq!((check("").0, gpu.open_device("/dev/accel").code), (0, 0));
    gpu.reload_unit(50);
    assert!(gpu.open_device("/dev/accel").was_refused());
    let agent = Agent::start("--mode repair");
    let finding = agent.finding("device-revoked", &gpu.name());
    assert!(
        finding.expect(&[("action", "repaired"), ("actor.pid", "1")]).text("message").contains("systemd")
    );
    assert_eq!(gpu.open_device("/dev/accel").code, 0);
    agent.stop();
    gpu.reload_unit(60);
    assert_eq!(gpu.open_device("/dev/accel").code, 0);
    assert!(gpu.cgroup.open_device("/dev/tty62").was_refused(), "nothing else was allowed");
}

fn a_cdi_device_is_checked_inside_its_container() {
    Node::install_devices();
    write_cdi_spec(&["card0", "card1"], "{path: /dev/card, hostPath: /dev/lab/accel0}");
    Node::run_plugin("card");
    let agent = Agent::start("--mode enforce");
    Pod::shared("web").privileged().submit();
    let owner = Pod::shared("owner").with_resource("card").start();
    assert_eq!((owner.open_device("/dev/card").code, check("").0), (0, 0));
    agent.expect_silence();

    let web = crate::harness::Container::wait_for("web");
    agent
        .expect_refusal(|| web.exec("sh -c 'mknod /tmp-node c 4 60; dd if=/tmp-node count=0'").was_refused());
    assert_eq!(owner.exec("rm /dev/card").code, 0);
    agent.finding("device-missing", &owner.name()).expect(&[("expected", "/dev/card")]);
    assert_eq!(owner.exec("mknod /dev/card c 511 0").code, 0);
    agent
        .finding("device-mismatch", &owner.name())
        .expect(&[("expected", "char 4:60"), ("observed", "char 511:0")]);
}
