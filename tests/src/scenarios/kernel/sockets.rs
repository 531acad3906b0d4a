//! Plugins' sockets: collisions, lost listeners, and the restarts that look like them.

use crate::harness::{Agent, Cgroup, FakeKubelet, Plugin, check, sh};

scenarios![
    a_live_socket_is_lost_and_then_taken_over,
    a_takeover_that_is_older_than_the_agent,
    a_failed_bind_names_both_though_the_loser_exits,
    a_takeover_is_refused_only_on_request,
    routine_restarts_are_silent,
    a_socket_file_is_no_proof_of_health,
];

const A: &str = "lab/a/main";
const S: &str = "lab/s/main";
const REGISTRY: &str = "/var/lib/kubelet/plugins_registry/disk-reg.sock";
const DEVICE_PLUGIN: &str = "/var/lib/kubelet/device-plugins/accel.sock";
const KUBELET: &str = "/var/lib/kubelet/device-plugins/kubelet.sock";

fn node() -> (FakeKubelet, Cgroup, Cgroup) {
    let node = FakeKubelet::start();
    sh("mkdir -p /var/lib/kubelet/plugins_registry /var/lib/kubelet/plugins/disk /csi /run/lab");
    node
}

/// As a CSI driver's container runs: in namespaces of its own, with the driver's folder on `/csi`.
fn in_container(arguments: &str) -> String {
    format!(
        "exec unshare -m -n sh -c 'mount --bind /var/lib/kubelet/plugins/disk /csi && exec socket-plugin {arguments}'"
    )
}

fn a_live_socket_is_lost_and_then_taken_over() {
    let (_kubelet, a, s) = node();
    let agent = Agent::start("--plugin-grace 1s");
    let first = Plugin::start(&a, &format!("listen {REGISTRY}"));
    agent.expect_silence();
    s.run(&format!("exec /bin/rm {REGISTRY}"));
    agent.finding("socket-collision", S).expect(&[
        ("other.name", A),
        ("actor.name", "rm"),
        ("action", "none"),
    ]);
    let lost = agent.finding("plugin-lost", A);
    lost.expect(&[("other.name", S), ("observed", REGISTRY)]);

    let second = Plugin::start(&s, &format!("listen {REGISTRY}"));
    let taken =
        agent.record(&[("rule", "socket-collision"), ("actor.pid", &second.pid()), ("other.name", A)]);
    assert!(taken.text("message").contains("has taken over") && taken.text("message").contains(&first.pid()));
    agent.resolution(&lost);
    drop(first);
    agent.resolution(&taken);
}

fn a_takeover_that_is_older_than_the_agent() {
    let (_kubelet, a, s) = node();
    let _first = Plugin::run(&a, &in_container("listen /csi/csi.sock"));
    let service = Cgroup::create("/service");
    let _other = Plugin::start(&service, "listen /run/lab/own.sock");
    assert_eq!(check("--socket-dirs /run/lab").0, 0);
    let _second = Plugin::run(&s, &in_container("listen /csi/csi.sock rename"));
    let _usurper = Plugin::start(&s, "listen /run/lab/own.sock replace");
    let (code, findings) = check("");
    assert_eq!((code, findings.len()), (1, 1), "{findings:?}");
    findings[0].expect(&[
        ("rule", "socket-collision"),
        ("workload.name", S),
        ("other.name", A),
        ("observed", "/var/lib/kubelet/plugins/disk/csi.sock"),
    ]);
    Agent::start("--socket-dirs /run/lab")
        .record(&[("rule", "socket-collision"), ("other.name", "/service")]);
}

fn a_failed_bind_names_both_though_the_loser_exits() {
    let (_kubelet, a, s) = node();
    drop(Plugin::run(&a, &in_container("listen /csi/csi.sock")));
    let agent = Agent::start("");
    let bind = |cgroup: &Cgroup| {
        assert!(cgroup.run(&in_container("listen /csi/csi.sock")).stderr.contains("in use"))
    };
    bind(&s);
    let _first = Plugin::run(&a, &in_container("listen /csi/csi.sock replace"));
    bind(&a);
    agent.wait_for_sockets();
    agent.expect_silence();

    agent.signal(nix::sys::signal::Signal::SIGSTOP);
    bind(&s);
    agent.signal(nix::sys::signal::Signal::SIGCONT);
    let finding = agent.finding("socket-collision", S);
    assert!(finding.expect(&[("other.name", A)]).text("message").contains("failed to bind"));
}

fn a_takeover_is_refused_only_on_request() {
    let (mut kubelet, a, s) = node();
    let (sidecar, host) = (kubelet.container("a", "sidecar", "0-1"), Cgroup::create("/service"));
    let listen = |path| Plugin::start(&a, &format!("listen {path} replace"));
    let (first, _devices) = (listen(REGISTRY), listen(DEVICE_PLUGIN));
    let agent = Agent::start("--mode enforce");
    assert_eq!(s.run(&format!("rm {REGISTRY}")).code, 0);
    agent.stop();

    drop(first);
    let first = listen(REGISTRY);
    let agent = Agent::start("--mode enforce --refuse-takeover true");
    for attempt in [
        format!("rm {REGISTRY}"),
        format!("mv {REGISTRY} {REGISTRY}.old"),
        format!("socket-plugin listen {REGISTRY} rename"),
    ] {
        assert!(s.run(&attempt).was_refused(), "{attempt}");
    }
    assert!(
        host.run(&format!("rm {REGISTRY}")).was_refused()
            && s.run(&format!("rm {DEVICE_PLUGIN}")).was_refused()
    );
    agent.finding("socket-collision", S).expect(&[("action", "refused"), ("other.name", A)]);
    assert_eq!(host.run(&format!("rm {DEVICE_PLUGIN}")).code, 0, "a kubelet clears that folder");
    assert_eq!(sidecar.run(&format!("rm {REGISTRY}")).code, 0, "the pod's own business");

    drop(first);
    let second = listen(REGISTRY);
    agent.wait_for_sockets();
    agent.kill();
    assert!(s.run(&format!("rm {REGISTRY}")).was_refused());
    drop(second);
    assert_eq!(s.run(&format!("rm {REGISTRY}")).code, 0, "the kernel knows by itself that it is dead");
}

fn routine_restarts_are_silent() {
    let (_kubelet, a, s) = node();
    let service = Cgroup::create("/kubelet");
    let first = Plugin::start(&a, &format!("listen {REGISTRY}"));
    let _old = Plugin::start(&a, &format!("listen {DEVICE_PLUGIN}"));
    let agent = Agent::start("--mode enforce --refuse-takeover true --plugin-grace 5s");
    drop(first);
    let _second = Plugin::start(&s, &format!("listen {REGISTRY} replace"));
    assert_eq!(service.run("rm /var/lib/kubelet/device-plugins/*.sock").code, 0);
    // This plugin even forgets to close its old listener.
    let _new = Plugin::start(&a, &format!("listen {DEVICE_PLUGIN}"));
    agent.expect_lasting_silence();
}

fn a_socket_file_is_no_proof_of_health() {
    let (_kubelet, a, s) = node();
    let registrar = Plugin::start(&s, &format!("listen {REGISTRY}"));
    let service = Cgroup::create("/kubelet");
    let plugin = Plugin::start(&a, &format!("listen {DEVICE_PLUGIN}"));
    // One process both listens and dials, as the kubelet does.
    let kubelet = Plugin::start(&service, &format!("listen {KUBELET} {DEVICE_PLUGIN}"));
    assert_eq!(check("").0, 0);
    let agent = Agent::start("--plugin-grace 1s");
    drop(kubelet);
    let _kubelet = Plugin::start(&service, &format!("listen {KUBELET} replace"));
    let finding = agent.finding("plugin-lost", A);
    assert!(finding.text("message").contains("the kubelet is not connected"));
    assert_eq!(check("--plugin-grace 1s").0, 1);

    drop((plugin, registrar));
    assert!(agent.finding("plugin-lost", S).text("message").contains("has stopped listening"));
    let (code, findings) = check("");
    findings[0].expect(&[("rule", "plugin-lost"), ("severity", "info"), ("observed", DEVICE_PLUGIN)]);
    assert_eq!(code, 0);
}
