//! CSI plugins that lose their mounts, or share a socket.

use std::fs;

use serde_json::json;

use crate::harness::{Job, Nomad, check, is_v1, sh, wait_until};

scenarios![
    a_plugin_restarted_without_its_mounts[UsualNomad],
    a_plugin_that_runs_without_a_mount[Nomad, Long],
    two_plugins_of_one_allocation[UsualNomad, Long],
    two_allocations_on_one_socket[NewNomad],
];

const FORGET: &str = "/tmp/forget-mounts";

/// No Nomad that can be installed still drops the mounts. While [`FORGET`] exists, this runc does it instead.
const FORGETFUL_RUNC: &str = r#"#!/bin/sh
bundle=$(echo "$*" | sed -n 's/.* create --bundle \([^ ]*\).*/\1/p')
if [ -n "$bundle" ] && [ -e /tmp/forget-mounts ]; then
    jq '.mounts |= map(select(.source | test("/csi/|^/dev$") | not))' "$bundle/config.json" >"$bundle/new"
    mv "$bundle/new" "$bundle/config.json"
fi
exec /usr/sbin/runc "$@"
"#;

fn a_plugin_restarted_without_its_mounts() {
    fs::write("/usr/local/sbin/runc", FORGETFUL_RUNC).unwrap();
    sh("chmod +x /usr/local/sbin/runc");
    let agent = Nomad::agent("--mode enforce --plugin-grace 5m");
    let job = Job::new("plugin", "docker").csi("", "");
    let plugin = job.start();
    plugin.wait_until_healthy();
    let restarts = || job.allocation().0["TaskStates"]["main"]["Restarts"].as_u64().unwrap();
    for dies_while_the_client_is_down in [false, true] {
        let (task, opened) =
            (job.task("main"), agent.all(&[("rule", "mount-missing"), ("state", "open")]).len());
        Nomad::stop("client");
        fs::write(FORGET, "").unwrap();
        if !dies_while_the_client_is_down {
            Nomad::start("client");
            assert_eq!(check(Nomad::AGENT).0, 0);
            agent.expect_silence();
        }
        let before = restarts();
        task.kill();
        if dies_while_the_client_is_down {
            Nomad::start("client");
        }
        wait_until("a crash loop", || restarts() >= before + 3);
        let findings = agent.all(&[("rule", "mount-missing"), ("state", "open")]).split_off(opened);
        assert_eq!(findings.len(), 1, "{findings:?}");
        findings[0].expect(&[("workload.name", &plugin.name), ("count", "1"), ("actor.name", "csi-plugin")]);
        for part in [
            "on /csi, /local/csi, /dev,",
            "bind of /csi/csi.sock",
            &format!("nomad alloc stop {}", plugin.allocation),
        ] {
            assert!(findings[0].text("message").contains(part), "{part}: {findings:?}");
        }
        fs::remove_file(FORGET).unwrap();
        let count = agent.resolution(&findings[0]).0["count"].as_u64().unwrap();
        // The first restart follows the kill, and each other one a bad start.
        assert_eq!(count, restarts() - before - 1);
    }

    assert_eq!(agent.rules_fired(), ["mount-missing"; 2]);
}

/// It keeps its cgroup, or on cgroup v1 shares the pool's, and has no bundle.
fn a_plugin_that_runs_without_a_mount() {
    let agent = Nomad::agent("--mode enforce --plugin-grace 5m");
    let job = Job::new("inside", "exec").csi("", "");
    let task = job.start();
    task.wait_until_healthy();
    assert_eq!(check(Nomad::AGENT).0, 0);
    sh(&format!("nsenter -t {} -m /bin/busybox umount -l /local/csi", task.pid));
    let finding = agent.finding("mount-missing", &task.name);
    finding.expect(&[("expected", "/var/lib/nomad/client/csi/node/lab on /local/csi")]);
    assert_eq!(check(Nomad::AGENT).0, 1);
    task.kill();
    agent.resolution(&finding);
    assert_eq!(agent.rules_fired(), ["mount-missing"]);
}

/// Waits until the test lets it go on.
const GATE: &str = "while [ ! -e $NOMAD_ALLOC_DIR/go ]; do sleep 1; done;";

fn open_gate(allocation: &str) {
    fs::write(format!("/var/lib/nomad/alloc/{allocation}/alloc/go"), "").unwrap();
}

fn two_plugins_of_one_allocation() {
    let agent = Nomad::agent("--mode enforce");
    // One type and id in two allocations, each with a folder of its own.
    let apart = ["one", "two"].map(|id| Job::new(id, "docker").csi("", ""));
    Job::submit_all(&apart);
    apart.iter().for_each(|job| job.task("main").wait_until_healthy());
    assert_eq!(check(Nomad::AGENT).0, 0);
    apart.iter().for_each(Job::stop);
    agent.expect_silence();

    // Two tasks of one allocation still share one.
    let group = Job::new("group", "docker").csi("", "").and("second", "docker").csi(GATE, "keep");
    let (first, second) = (group.start(), group.task("second"));
    let path = format!("/var/lib/nomad/client/csi/plugins/{}/csi.sock", first.allocation);
    let warning = agent.record(&[("rule", "socket-collision"), ("observed", &path), ("actor", "")]);
    assert!([&first, &second].iter().all(|task| warning.text("message").contains(&task.name)), "{warning:?}");
    first.wait_until_healthy();
    open_gate(&first.allocation);
    let failure = agent.record(&[("rule", "socket-collision"), ("actor.name", "csi-plugin")]);
    failure.expect(&[("workload.name", &second.name), ("other.name", &first.name), ("observed", &path)]);
    group.stop();
    agent.resolution(&warning);
}

/// As before 1.3. Here their jobs name the path.
fn two_allocations_on_one_socket() {
    sh("mkdir /run/lab");
    let on_one_path = |id, preamble| {
        Job::new(id, "raw_exec").csi(preamble, "").with("Env.CSI_ENDPOINT", json!("unix:///run/lab/csi.sock"))
    };
    let owner = on_one_path("owner", "").start();
    for (id, arguments, action, did) in [
        ("refused", "--refuse-takeover true", "refused", "tried to remove"),
        ("taker", "", "none", "taken over"),
    ] {
        // The kernel tells parties apart by their cgroups.
        if is_v1() && action == "refused" {
            continue;
        }
        let agent = Nomad::agent(&format!("--mode enforce {arguments}"));
        let job = on_one_path(id, GATE);
        let taker = job.start();
        agent.record(&[("rule", "socket-collision"), ("observed", "/run/lab/csi.sock"), ("actor", "")]);
        agent.wait_for_sockets();
        open_gate(&taker.allocation);
        wait_until(did, || {
            let fields = [
                ("action", action),
                ("workload.allocation", &taker.allocation),
                ("other.allocation", &owner.allocation),
            ];
            agent.all(&fields).iter().any(|one| one.text("message").contains(did))
        });
        job.stop();
        agent.stop();
        sh("allocguard unload");
    }
}
