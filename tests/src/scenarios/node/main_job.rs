//! The main job, beside a real kubelet, containerd and device plugin.

use crate::harness::{Agent, Container, Node, Pod, check, is_refused, sh, try_sh, wait_until};

scenarios![
    audit_reports_and_enforce_refuses[Node, AlsoRealTime],
    a_kubelet_that_starts_later_is_found[UsualNode, Long],
    the_demo[UsualNode, Long]
];

/// Under crun that takes both files.
fn widen(container: &Container) {
    let mut cgroups = vec![&container.cgroup, &container.scope];
    cgroups.dedup_by_key(|cgroup| &cgroup.path);
    cgroups.iter().for_each(|cgroup| drop(sh(&format!("/bin/echo 0-3 > {}", cgroup.file("cpuset.cpus")))));
}

fn audit_reports_and_enforce_refuses() {
    let agent = Agent::start("");
    let plugin = Node::start_device_plugin();
    let web = Pod::shared("web").privileged().start();
    let dpdk = Pod::exclusive("dpdk", 2).with_device().start();
    let (device, pool) = (dpdk.host_device(), Node::pool());
    assert_eq!(check("").0, 0, "check waits while the kubelet narrows the shared pods");
    assert_eq!(dpdk.open_device("/dev/accel").code, 0);
    assert_eq!(plugin.open_device(&device).code, 0);
    agent.expect_silence();
    let files =
        "/var/lib/kubelet/*_manager_state /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
    assert_eq!(
        sh(&format!("allocguard inspect {files}")).matches("checksum valid").count(),
        sh(&format!("ls {files}")).lines().count()
    );

    widen(&web);
    let finding = agent.finding("cpu-double-pin", &web.name());
    assert_eq!(web.affinity(), "0-3");
    finding.expect(&[
        ("other.name", &dpdk.name()),
        ("actor.executable", "/usr/bin/echo"),
        ("expected", &pool),
        ("observed", "0-3"),
    ]);
    let (code, findings) = check("");
    assert_eq!((code, findings[0].text("other.name")), (1, dpdk.name()));
    let hide_bundles = "mount -t tmpfs none /run/containerd/io.containerd.runtime.v2.task";
    let named_by_runtime = try_sh(&format!("unshare -m sh -c '{hide_bundles} && allocguard check'"));
    assert!(named_by_runtime.stdout.contains(&dpdk.name()), "{named_by_runtime:?}");
    web.scope.set_cpus(&pool).and_then(|()| web.cgroup.set_cpus(&pool)).unwrap();
    agent.resolution(&finding);
    assert_eq!(web.open_device(&device).code, 0);
    agent
        .finding("device-foreign", &web.name())
        .expect(&[("other.name", &dpdk.name()), ("actor.name", "dd")]);
    // crun's two files are written one after the other, and either alone is only a drift.
    let mut fired = agent.rules_fired();
    fired.retain(|rule| rule != "cpu-drift" || web.scope.path == web.cgroup.path);
    assert_eq!(fired, ["cpu-double-pin", "device-foreign"]);

    agent.stop();
    let agent = Agent::start("--mode enforce");
    agent.wait_until_armed();
    assert_eq!(dpdk.open_device("/dev/accel").code, 0);
    assert_eq!(plugin.open_device(&device).code, 0);
    agent.expect_silence();
    agent.expect_refusal(|| is_refused(web.cgroup.set_cpus("0-3")));
    assert_eq!(web.affinity(), pool);
    agent.expect_refusal(|| web.open_device(&device).was_refused());
    for rule in ["cpu-double-pin", "device-foreign"] {
        agent.finding(rule, &web.name()).expect(&[("action", "refused"), ("other.name", &dpdk.name())]);
    }
    let thief =
        Pod::shared("thief").privileged().running(&format!("dd if={device} count=0; exec sleep inf")).start();
    agent.finding("device-foreign", &thief.name()).expect(&[("other.name", &dpdk.name())]);

    sh(&format!("rm {device}"));
    let missing = agent.finding("device-missing", &dpdk.name());
    dpdk.delete();
    agent.resolution(&missing);
    web.wait_for_cpus("0-3");
}

fn a_kubelet_that_starts_later_is_found() {
    sh("systemctl stop kubelet && mv /var/lib/kubelet /var/lib/old-kubelet");
    sh("echo FLAGS=--root-dir=/srv/kubelet > /etc/kubernetes/flags");
    sh(r"echo 'memoryManagerPolicy: Static
kubeReserved: {memory: 90Mi}
reservedMemory: [{numaNode: 0, limits: {memory: 100Mi}}]' >> /etc/kubernetes/kubelet.yaml");
    let agent = Agent::start("--mode enforce");
    sh("systemctl start kubelet");
    let database = Pod::exclusive("database", 1).start();
    agent.wait_until_armed();
    agent.expect_silence();
    wait_until("the new root", || agent.log().contains("/srv/kubelet"));
    agent.expect_refusal(|| is_refused(database.cgroup.set_cpus("0-3")));
    agent.expect_refusal(|| is_refused(database.cgroup.write("cpuset.mems", "0-1")));
    agent.finding("mems-drift", &database.name());
}

fn the_demo() {
    crate::demo::run();
}
