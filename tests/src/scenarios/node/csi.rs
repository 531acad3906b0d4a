//! A CSI plugin's pod that lacks a mount.

use crate::harness::{Agent, Api, Container, Pod, sh};

scenarios![
    a_plugin_that_cannot_bind_for_lack_of_a_mount[UsualNode, Long],
    a_mount_that_only_the_pods_spec_has[UsualNode, Long],
];

const FOLDER: &str = "/var/lib/kubelet/plugins/lab.test";
const PLUGIN: &str = "CSI_ENDPOINT=/var/lib/kubelet/plugins/lab.test/csi.sock exec /usr/local/bin/csi-plugin";

fn plugin_pod(script: &str) -> Pod {
    sh(&format!("mkdir -p {FOLDER}"));
    Pod::shared("csi").privileged().running(script).mounting(&[FOLDER, "/usr/local/bin", "/tmp"])
}

fn a_plugin_that_cannot_bind_for_lack_of_a_mount() {
    let agent = Agent::start("--mode enforce --plugin-grace 5m");
    let pod = plugin_pod(&format!("if [ -e /tmp/lose ]; then umount {FOLDER}; rmdir {FOLDER}; fi; {PLUGIN}"));
    let plugin = pod.start();
    agent.wait_for_sockets();
    agent.expect_silence();
    sh(&format!("touch /tmp/lose && kill -9 {}", plugin.pid));
    let finding = agent.finding("mount-missing", &plugin.name());
    finding.expect(&[("actor.name", "csi-plugin"), ("expected", &format!("{FOLDER} on {FOLDER}"))]);
    sh("rm /tmp/lose");
    agent.resolution(&finding);
}

/// This runc drops the mount, so the container's bundle does not have it either.
fn a_mount_that_only_the_pods_spec_has() {
    let api = Api::start("none");
    let runc = r#"#!/bin/sh
        bundle=$(echo "$*" | sed -n 's/.* create --bundle \([^ ]*\).*/\1/p')
        [ -z "$bundle" ] || sed -i 's|"destination":"/var/lib/kubelet/plugins/lab.test","type":"bind","source":"[^"]*"|"destination":"/mnt","type":"bind","source":"/mnt"|' "$bundle/config.json"
        exec /usr/sbin/runc "$@""#;
    std::fs::write("/usr/local/sbin/runc", runc).unwrap();
    sh("chmod +x /usr/local/sbin/runc");
    let agent = Agent::start(Api::AGENT);
    let plugin: Container = api.run(&plugin_pod(&format!("mkdir -p {FOLDER}; {PLUGIN}")));
    agent.finding("mount-missing", &plugin.name()).expect(&[("actor", "")]);
    assert_eq!(crate::harness::check("").0, 0);
}
