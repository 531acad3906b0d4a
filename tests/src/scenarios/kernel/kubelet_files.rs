//! States that a kubelet reaches only by a bug or a crash, made with files and cgroups.

use std::fs;

use nix::sys::signal::Signal;

use crate::harness::{Agent, Cgroup, FakeKubelet, check, is_refused, sh};

scenarios![
    sandboxes_parents_and_ended_pods_are_silent,
    the_grace_covers_only_pools_that_the_ledger_held,
    a_container_is_not_refused_before_it_has_started,
    a_lost_entry_is_reported_and_never_moved,
    a_ledger_that_contradicts_itself_is_not_acted_on,
    a_damaged_checkpoint_is_never_read_as_empty,
    a_half_saved_checkpoint_is_a_finding_only_if_it_stays,
    a_container_keeps_its_name_after_its_deletion,
];

fn sandboxes_parents_and_ended_pods_are_silent() {
    let (mut kubelet, _a, _s) = FakeKubelet::start();
    let _pause = kubelet.container("a", "", "");
    let _daemon = Cgroup::running("/system.slice/sshd.service", "0-3");
    let _finished = Cgroup::create(&kubelet.bundle("ended", "main", "2-3"));
    kubelet.save("0-1", &[("a", "init", "2"), ("a", "main", "2-3"), ("ended", "main", "2-3")]);
    let agent = Agent::start("--mode enforce");
    assert_eq!(check("").0, 0);
    agent.expect_silence();
}

fn the_grace_covers_only_pools_that_the_ledger_held() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    let agent = Agent::start("--mode enforce --narrow-early false");
    kubelet.save("0", &[("a", "main", "2-3"), ("b", "main", "1")]);
    let _b = kubelet.container("b", "main", "1");
    agent.wait_until_armed();
    let late = kubelet.container("late", "main", "0-1");
    s.set_cpus_as("runc", "0-1").unwrap();
    s.set_cpus_as("runc", "0").unwrap();
    agent.expect_silence();
    assert!(is_refused(late.set_cpus("0-2")));

    agent.record(&[("workload.name", "lab/late/main"), ("action", "refused"), ("other.name", "lab/a/main")]);
    agent.record(&[
        ("workload.name", "lab/late/main"),
        ("other.name", "lab/b/main"),
        ("observed", "0-1"),
        ("action", "repaired"),
    ]);
    assert!(is_refused(s.set_cpus_as("runc", "0-1")), "S has been given a later pool");
}

fn a_container_is_not_refused_before_it_has_started() {
    let (mut kubelet, _a, _s) = FakeKubelet::start();
    let agent = Agent::start("--mode enforce");
    let mut new = Cgroup::create(&kubelet.bundle("new", "main", "0-1"));
    agent.catch_up();
    new.set_cpus("0-3").unwrap();
    new.set_cpus("0-1").unwrap();
    new.spawn("exec sleep inf");
    agent.expect_silence();
    assert!(is_refused(new.set_cpus("0-3")));
}

fn a_lost_entry_is_reported_and_never_moved() {
    let (mut kubelet, a, s) = FakeKubelet::start();
    let _pause = kubelet.container("a", "", "");
    let agent = Agent::start("--mode enforce");
    drop(a);
    let a = kubelet.container("a", "main", "2-3");
    agent.expect_silence();

    kubelet.save("0-3", &[]);
    s.set_cpus("0-3").unwrap();
    agent.finding("entitlement-lost", "lab/a/main").expect(&[("expected", "2-3")]);
    agent.kill();
    let agent = Agent::start("--mode enforce");
    agent.finding("entitlement-lost", "lab/a/main").expect(&[("expected", "2-3")]);
    assert_eq!(a.cpus(), "2-3");
    drop(a);
    let _a = kubelet.container("a", "main", "0-3");
    agent.record(&[("rule", "entitlement-lost"), ("observed", "0-3")]);
}

fn a_ledger_that_contradicts_itself_is_not_acted_on() {
    let (kubelet, a, s) = FakeKubelet::start();
    let agent = Agent::start("--mode enforce");
    kubelet.save("0-2", &[("a", "main", "2-3")]);
    assert!(agent.finding("ledger-conflict", "lab/a/main").text("message").contains("not restart"));
    assert_eq!(s.cpus(), "0-1");
    s.set_cpus("0-2").unwrap();
    agent.finding("cpu-double-pin", "lab/s/main").expect(&[("other.name", "lab/a/main"), ("action", "none")]);
    assert_eq!([a.cpus(), s.cpus()], ["2-3", "0-2"]);
}

fn a_damaged_checkpoint_is_never_read_as_empty() {
    let (_kubelet, a, s) = FakeKubelet::start();
    let good = fs::read_to_string(FakeKubelet::STATE).unwrap();
    for (content, cause) in [
        ("", "empty"),
        (&good[..40], "cut off"),
        (&good.replace("\"checksum\":0", "\"checksum\":7"), "checksum"),
    ] {
        fs::write(FakeKubelet::STATE, content).unwrap();
        let (code, findings) = check("");
        assert!(
            code == 1 && findings.len() == 1 && findings[0].text("message").contains(cause),
            "{findings:?}"
        );
    }
    fs::write(FakeKubelet::STATE, &good).unwrap();
    let agent = Agent::start("--mode enforce");
    sh(&format!("rm {}", FakeKubelet::STATE));
    assert!(agent.finding("ledger-unusable", "").text("message").contains("missing"));
    assert_eq!([a.cpus(), s.cpus()], ["2-3", "0-1"]);
    s.set_cpus("0-3").unwrap();
    assert_eq!(agent.rules_fired(), ["ledger-unusable"]);
}

fn a_half_saved_checkpoint_is_a_finding_only_if_it_stays() {
    let (kubelet, a, s) = FakeKubelet::start();
    let agent = Agent::start("--mode enforce --narrow-early false");
    kubelet.save("0", &[("a", "main", "2-3")]);
    kubelet.save("0", &[("a", "main", "2-3"), ("b", "main", "1")]);
    s.set_cpus("0").unwrap();
    agent.expect_silence();

    agent.kill();
    kubelet.save("0-1", &[]);
    let agent = Agent::start("--mode enforce");
    assert!(agent.finding("ledger-unusable", "").text("message").contains("CPUs 2-3 are neither"));
    s.set_cpus("0-3").unwrap();
    assert_eq!((agent.rules_fired().len(), a.cpus(), s.cpus()), (1, "2-3".into(), "0-3".into()));
}

fn a_container_keeps_its_name_after_its_deletion() {
    let (_kubelet, _a, s) = FakeKubelet::start();
    let agent = Agent::start("");
    agent.signal(Signal::SIGSTOP);
    s.set_cpus("0-3").unwrap();
    drop(s);
    sh("rm -r /run/containerd");
    agent.signal(Signal::SIGCONT);
    let finding = agent.finding("cpu-double-pin", "lab/s/main");
    finding.expect(&[
        ("workload.namespace", "lab"),
        ("workload.pod", "s"),
        ("workload.pod_uid", &FakeKubelet::uid("s")),
    ]);
    agent.resolution(&finding);
}
