//! A workload is where its processes are: in crun's child, in a sandbox, or beside its pod's containers.

use crate::harness::{Agent, Cgroup, FakeKubelet, check, is_refused, is_v1, sh};

scenarios![
    both_of_cruns_cgroups_are_guarded_and_those_below_are_not,
    a_child_that_runc_did_not_make_is_the_workloads_own[CgroupV2],
    work_outside_a_container_is_reported_and_a_pause_is_not,
];

/// Returns the child with the process, and the container's own cgroup.
fn as_crun_does(path: &str, leaf: &str, cpus: &str) -> (Cgroup, Cgroup) {
    let scope = Cgroup::create(path);
    scope.set_cpus(cpus).unwrap();
    let leaf = Cgroup::running(&format!("{path}/{leaf}"), cpus);
    (leaf, scope)
}

fn both_of_cruns_cgroups_are_guarded_and_those_below_are_not() {
    let (mut kubelet, a, _s) = FakeKubelet::start();
    drop(a);
    let path = kubelet.bundle("a", "main", "2-3");
    let bundle = format!("/run/containerd/*/k8s.io/{}/config.json", path.rsplit('/').next().unwrap());
    sh(&format!(r#"sed -i 's/"annotations":{{/&"run.oci.systemd.subgroup":"inner",/' {bundle}"#));
    let (a, a_scope) = as_crun_does(&path, "inner", "2-3");
    let (web, web_scope) = as_crun_does(&kubelet.bundle("web", "main", "0-1"), "container", "0-1");

    let agent = Agent::start("--mode repair");
    a.set_cpus("2").unwrap();
    agent.finding("cpu-drift", "lab/a/main").expect(&[("observed", "2"), ("action", "repaired")]);
    assert_eq!(a.affinity(), "2-3");
    // On cgroup v1 that is how crun itself leaves it.
    web_scope.set_cpus("0-3").unwrap();
    if !is_v1() {
        let outer =
            agent.finding("cpu-drift", "lab/web/main").expect(&[("action", "repaired")]).text("message");
        assert!(outer.contains("the outer cgroup of"), "{outer}");
    }

    kubelet.save("0", &[("a", "main", "2-3"), ("b", "main", "1")]);
    web.wait_for_cpus("0");
    kubelet.save("0-1", &[("a", "main", "2-3")]);
    web.wait_for_cpus("0-1");
    assert_eq!([web.affinity(), web_scope.cpus()], ["0-1", if is_v1() { "0-3" } else { "0-1" }]);
    assert_eq!(agent.rules_fired(), vec!["cpu-drift"; if is_v1() { 1 } else { 2 }]);
    agent.stop();

    let agent = Agent::start("--mode enforce");
    agent.wait_until_armed();
    assert!(is_refused(a.set_cpus("2")) && is_refused(web.set_cpus("2")));
    assert_eq!(is_refused(a_scope.set_cpus("0-3")), !is_v1());
    let worker = Cgroup::create(&format!("{}/worker", a.path));
    worker.set_cpus("3").unwrap();
    assert_eq!((check("").0, a.affinity()), (0, "2-3".to_owned()));
    drop((worker, a, web));
}

fn a_child_that_runc_did_not_make_is_the_workloads_own() {
    let (mut kubelet, _a, _s) = FakeKubelet::start();
    let path = kubelet.bundle("web", "main", "0-1");
    let state = format!("/run/containerd/runc/k8s.io/{}", path.rsplit('/').next().unwrap());
    sh(&format!("mkdir -p {state} && touch {state}/state.json"));
    let (own, _scope) = as_crun_does(&path, "container", "0-1");
    let agent = Agent::start("--mode enforce");
    own.set_cpus("1").unwrap();
    assert_eq!((check("").0, own.affinity()), (0, "1".to_owned()));
    agent.expect_silence();
    drop(own);
}

fn work_outside_a_container_is_reported_and_a_pause_is_not() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    sh("touch -d '2001-01-01 00:00' /run/containerd/*/k8s.io/*/config.json");
    let pod = s.path.rsplit_once('/').unwrap().0;
    let mut sandbox = kubelet.container("s", "", "");
    let _conmon = Cgroup::running(&format!("{pod}/crio-conmon-{}", "0".repeat(64)), "");
    let mut kata = Cgroup::running(&format!("{pod}/kata_1"), "0-1");
    let agent = Agent::start("--mode enforce");
    assert_eq!(check("").0, 0);
    agent.expect_silence();

    sandbox.spawn("exec sleep inf");
    let finding = agent.finding("cpu-double-pin", "lab/s/(sandbox)");
    finding.expect(&[
        ("other.name", "lab/a/main"),
        ("expected", "0-1"),
        ("observed", "0-3"),
        ("action", "none"),
    ]);
    assert_eq!((check("").0, sandbox.affinity()), (1, "0-3".to_owned()));
    sandbox.end_process();
    agent.resolution(&finding);

    kata.spawn("exec sleep inf");
    let inner = Cgroup::running(&format!("{pod}/docker/inner"), "0-1");
    assert_eq!(check("").0, 0, "work on the pool harms nobody");
    // Only on cgroup v1 has the cgroup above `inner` been written to.
    let above = if is_v1() { "scenarios" } else { "" };
    for (cgroup, name, writer) in [(&kata, "lab/s/(kata_1)", "scenarios"), (&inner, "lab/s/(docker)", above)]
    {
        cgroup.set_cpus("1-2").unwrap();
        agent.finding("cpu-double-pin", name).expect(&[("actor.name", writer)]);
    }
}
