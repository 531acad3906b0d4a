//! Entering the host from a container, handing the node over, and purging. The containers are bare namespaces.

use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::harness::{Agent, Bench, Cgroup, dist, is_refused, sh, try_sh, wait_for, wait_until};

scenarios![
    a_container_keeps_its_own_configuration_and_names,
    a_rollback_takes_over_from_a_newer_release,
    a_successor_that_hangs_is_ended[Long],
    an_agent_on_the_host_is_neither_displaced_nor_purged
];

/// A shell command that runs `allocguard` with only an `/etc` and a `/run` of its own, and no `/sys`.
fn in_container(cgroup: &Cgroup, config: &str, arguments: &str) -> String {
    fs::write("/tmp/container.toml", format!("ledger = '{}'\n{config}", Bench::LEDGER)).unwrap();
    format!(
        "echo $$ > {} && ALLOCGUARD_ENTER_HOST=true ALLOCGUARD_CONFIG=/etc/own.toml ALLOCGUARD_HOST_COPY=/opt/allocguard/allocguard \
         exec unshare -m sh -c 'for folder in /etc /run /sys; do mount -t tmpfs none $folder; done; \
         cp /tmp/container.toml /etc/own.toml; echo secret > /etc/token; echo 127.0.0.1 receiver.lab.test > /etc/hosts; \
         exec allocguard {arguments}'",
        cgroup.file("cgroup.procs")
    )
}

fn a_container_keeps_its_own_configuration_and_names() {
    let bench = Bench::start();
    let (pod, receiver) = (Cgroup::running("/pod", "0-1"), TcpListener::bind("127.0.0.1:8099").unwrap());
    let broken = try_sh(&in_container(&pod, "mode = 1", "run"));
    assert!(broken.code == 2 && broken.stderr.contains("cannot use /etc/own.toml"), "{broken:?}");
    sh("/opt/allocguard/allocguard unload");
    let lonely = try_sh("ALLOCGUARD_ENTER_HOST=true unshare -fp --mount-proc allocguard status");
    assert!(lonely.code == 2 && lonely.stderr.contains("PID namespace"), "{lonely:?}");

    let config = "mode = 'enforce'\n[[sink]]\nkind = 'webhook'\nurl = 'http://receiver.lab.test:8099/'\ntoken_file = 'token'";
    let agent = Agent::start_with(&in_container(&pod, config, "run"));
    assert!(!agent.record(&[("status", "ready")]).text("coverage").contains("missing"));
    assert!(is_refused(bench.s.set_cpus("0-3")));
    let mut request = [0; 512];
    receiver.accept().unwrap().0.read_exact(&mut request).unwrap();
    assert!(String::from_utf8_lossy(&request).contains("Bearer secret"));
    // This is what a runtime's `exec` joins.
    sh(&format!("test -e /proc/{}/root/etc/own.toml", agent.pid()));

    agent.stop();
    sh(&in_container(&pod, "mode = 1", "purge"));
    assert_eq!(dist::traces(), "");
    wait_until("the programs to go", || dist::loaded_programs() == 0);
}

fn a_rollback_takes_over_from_a_newer_release() {
    let bench = Bench::start();
    let pods = ["/newer", "/older"].map(|path| Cgroup::running(path, "0-1"));
    let holds_node = || pods.each_ref().map(|pod| try_sh(&in_container(pod, "", "holds-node")).code);
    let newer = Agent::start_with(&in_container(&pods[0], "", "run --mode enforce"));
    assert_eq!(holds_node(), [0, 1]);
    newer.stop();
    sh("cd /sys/fs/bpf/allocguard && mv v* v999-1-1 && echo 2 > /var/lib/allocguard/journal/format");
    let journal = || sh("md5sum /var/lib/allocguard/journal/*");
    let before = journal();
    assert!(is_refused(bench.s.set_cpus("0-3")));

    let first = Agent::start_with(&in_container(&pods[0], "", "run --mode enforce"));
    first.record(&[("status", "journal-failing")]);
    let second = Agent::start_with(&in_container(&pods[1], "", "run --mode enforce"));
    assert_eq!(wait_for("the first to stand by", || dist::process("stand-by")), first.pid());
    assert!(is_refused(bench.s.set_cpus("0-3")));
    second.record(&[("status", "ready")]);
    assert_eq!((holds_node(), journal()), ([1, 0], before));
    assert!(is_refused(bench.s.set_cpus("0-3")) && sh("ls /sys/fs/bpf/allocguard").lines().count() == 1);

    second.kill();
    wait_until("the first to guard again", || holds_node() == [0, 1] && first.get("/readyz").contains("200"));
    assert_eq!(dist::process("run"), Some(first.pid()));
    first.stop();
    sh("rm -r /opt/allocguard");
}

fn a_successor_that_hangs_is_ended() {
    let bench = Bench::start();
    let pods = ["/old", "/new"].map(|path| Cgroup::running(path, "0-1"));
    let old = Agent::start_with(&in_container(&pods[0], "mode = 'enforce'", "run"));
    let mut new = Command::new("sh").args(["-c", &in_container(&pods[1], "", "run")]).spawn().unwrap();
    wait_until("the new agent", || dist::process("stand-by").is_some() && old.get("/readyz").contains("200"));
    bench.s.set_cpus("0-3").unwrap();
    sh(&format!("kill -STOP {}", new.id()));
    assert_eq!(new.wait().unwrap().signal(), Some(9));
    // The old one has its own configuration again.
    bench.s.wait_for_cpus("0-1");
    old.expect_refusal(|| is_refused(bench.s.set_cpus("0-3")));
    assert_eq!(dist::process("run"), Some(old.pid()));
    old.stop();
    sh("rm -r /opt/allocguard");
}

fn an_agent_on_the_host_is_neither_displaced_nor_purged() {
    let bench = Bench::start();
    let (agent, pod) = (Agent::start("--mode enforce"), Cgroup::running("/pod", "0-1"));
    for command in [in_container(&pod, "", "run"), in_container(&pod, "", "purge"), "allocguard purge".into()]
    {
        let ran = try_sh(&command);
        assert!(ran.code == 2 && ran.stderr.contains(&format!("pid {}", agent.pid())), "{ran:?}");
    }
    assert!(is_refused(bench.s.set_cpus("0-3")));
    // An event that is unread at the stop is left for the next agent.
    agent.finding("cpu-double-pin", "S");

    agent.stop();
    sh("rm -r /opt/allocguard && touch /var/lib/allocguard/anothers && allocguard purge --keep-journal");
    assert!(sh("allocguard events").contains("cpu-double-pin"));
    assert_eq!(sh("allocguard purge >/dev/null && ls /var/lib/allocguard"), "anothers");
}
