//! Putting things back, and knowing when to stop.

use crate::harness::{Agent, Bench, Cgroup, FakeKubelet, replace_file, sh, try_sh};

scenarios![
    wrong_cpus_and_memory_nodes_are_put_back[AlsoArm64],
    a_repair_keeps_to_a_parents_limit,
    repairs_stop_at_a_writer_that_fights_back,
    narrowing_is_undone_also_by_the_next_agent,
    narrowing_is_kept_on_the_list_while_no_runtime_answers,
    narrowing_is_undone_after_a_crash_between_the_list_and_the_write,
    nobody_is_moved_onto_an_owner_whose_entry_has_moved,
];

fn wrong_cpus_and_memory_nodes_are_put_back() {
    let bench = Bench::start();
    bench.a.write("cpuset.mems", "0").unwrap();
    let agent = Agent::start("--mode repair");
    agent.finding("mems-drift", "A").expect(&[("action", "repaired")]);
    bench.s.set_cpus("0-3").unwrap();
    let finding = agent.finding("cpu-double-pin", "S");
    finding.expect(&[("action", "repaired"), ("actor.name", "scenarios")]);
    assert_eq!([bench.s.cpus(), bench.a.read("cpuset.mems")], ["0-1", "1"]);
    let change = agent.record(&[("event", "repair-write"), ("workload.name", "S")]);
    change.expect(&[("cgroup", "/lab/s"), ("file", "cpuset.cpus"), ("previous", "0-3"), ("observed", "0-1")]);
    agent.resolution(&finding);
}

fn a_repair_keeps_to_a_parents_limit() {
    let _bench = Bench::start();
    let slice = Cgroup::create("/batch");
    slice.set_cpus("1-3").unwrap();
    let job = Cgroup::running("/batch/job", "1");
    replace_file(
        Bench::LEDGER,
        &(Bench::ledger("2-3") + "[[workload]]\nname = 'job'\ncgroup = '/batch/job'\n"),
    );
    let agent = Agent::start("--mode repair");
    job.set_cpus("1-2").unwrap();
    agent.finding("cpu-double-pin", "job").expect(&[("action", "repaired")]);
    assert_eq!([job.effective_cpus(), slice.cpus()], ["1", "1-3"]);
}

fn repairs_stop_at_a_writer_that_fights_back() {
    let bench = Bench::start();
    let agent = Agent::start("--mode repair");
    for _ in 0..4 {
        bench.a.set_cpus("3").unwrap();
        bench.a.wait_for_cpus("2-3");
    }
    sh(&format!("echo 3 > {}", bench.a.file("cpuset.cpus")));
    bench.a.wait_for_cpus("2-3");
    assert!(!agent.rules_fired().contains(&"writer-fight".to_owned()), "that was another writer");

    bench.a.set_cpus("3").unwrap();
    agent.finding("writer-fight", "A").expect(&[("actor.name", "scenarios")]);
    agent.catch_up();
    assert_eq!(bench.a.cpus(), "3");
}

fn narrowing_is_undone_also_by_the_next_agent() {
    let (kubelet, _a, s) = FakeKubelet::start();
    let allocate = || kubelet.save("0", &[("a", "main", "2-3"), ("b", "main", "1")]);
    let release = || kubelet.save("0-1", &[("a", "main", "2-3")]);
    let agent = Agent::start("--mode repair");
    allocate();
    s.wait_for_cpus("0");
    release();
    s.wait_for_cpus("0-1");

    allocate();
    s.wait_for_cpus("0");
    sh("allocguard disarm");
    s.wait_for_cpus("0-1");
    sh("allocguard arm");
    s.wait_for_cpus("0");
    agent.expect_silence();

    agent.kill();
    release();
    let agent = Agent::start("");
    s.wait_for_cpus("0-1");
    agent.expect_silence();
}

fn narrowing_is_kept_on_the_list_while_no_runtime_answers() {
    for command in ["disarm", "unload"] {
        let (kubelet, _a, s) = FakeKubelet::start();
        let agent = Agent::start("--mode repair");
        kubelet.save("0", &[("a", "main", "2-3"), ("b", "main", "1")]);
        s.wait_for_cpus("0");
        agent.kill();
        kubelet.save("0-1", &[("a", "main", "2-3")]);
        // With no runtime to say what the kubelet last sent, nothing can be undone yet.
        let ran = try_sh(&format!("allocguard {command}"));
        assert!(ran.code == 2 && ran.stderr.contains("runtime does not answer"), "{ran:?}");
        assert_eq!(s.affinity(), "0");
        let _next = Agent::start("");
        s.wait_for_cpus("0-1");
    }
}

fn narrowing_is_undone_after_a_crash_between_the_list_and_the_write() {
    for is_disarmed_first in [false, true] {
        let (kubelet, _a, s) = FakeKubelet::start();
        let agent = Agent::start("--mode repair");
        kubelet.save("0", &[("a", "main", "2-3"), ("b", "main", "1")]);
        s.wait_for_cpus("0");
        agent.kill();
        let list = "/run/allocguard/narrowed.json";
        sh(&format!(r#"sed -i 's/"cpus":"0"/"cpus":"1","previous":"0"/' {list} && grep previous {list}"#));
        kubelet.save("0-1", &[("a", "main", "2-3")]);
        if is_disarmed_first {
            assert!(try_sh("allocguard disarm").stderr.contains("may still be narrow"));
        }
        let _next = Agent::start("");
        s.wait_for_cpus("0-1");
    }
}

fn nobody_is_moved_onto_an_owner_whose_entry_has_moved() {
    let (kubelet, a, s) = FakeKubelet::start();
    let agent = Agent::start("--mode repair");
    kubelet.save("0", &[("a", "main", "1-3")]);
    a.set_cpus_as("runc", "1-3").unwrap();
    s.wait_for_cpus("0");
    kubelet.save("0-1", &[("a", "main", "2-3")]);
    agent.catch_up();
    assert_eq!(s.affinity(), "0", "a resize has yet to reach the owner");
    a.set_cpus_as("runc", "2-3").unwrap();
    s.wait_for_cpus("0-1");
    agent.expect_silence();

    // As a kubelet does that has lost its state, and reserves another CPU.
    kubelet.save("0,3", &[("a", "main", "1-2")]);
    agent.finding("entitlement-lost", "lab/a/main").expect(&[("expected", "2-3"), ("observed", "1-2")]);
    s.wait_for_cpus("0");
    a.set_cpus_as("runc", "1-2").unwrap();
    s.wait_for_cpus("0,3");
    assert_eq!(crate::harness::check("").1[0].text("rule"), "entitlement-lost");
}
