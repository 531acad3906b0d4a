//! Putting things back, and knowing when to stop.

use crate::harness::{Agent, Bench, Cgroup, FakeKubelet, replace_file, sh};

scenarios![
    wrong_cpus_and_memory_nodes_are_put_back,
    a_repair_keeps_to_a_parents_limit,
    repairs_stop_at_a_writer_that_fights_back,
    acting_on_many_workloads_drops_to_audit,
    narrowing_is_undone_also_by_the_next_agent,
    narrowing_is_undone_with_no_agent,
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

fn acting_on_many_workloads_drops_to_audit() {
    let (mut kubelet, _a, _s) = FakeKubelet::start();
    let many: Vec<Cgroup> =
        (0..4).map(|index| kubelet.container(&format!("p{index}"), "main", "0-1")).collect();
    let agent = Agent::start("--mode enforce --action-limit 2");
    for cgroup in &many[..3] {
        cgroup.set_cpus("0-3").unwrap_err();
    }
    agent.record(&[("status", "action-limit-reached"), ("mode", "audit")]);
    many[3].set_cpus("0-3").unwrap();
    agent.finding("cpu-double-pin", "lab/p3/main").expect(&[("action", "would-refuse")]);
    sh("allocguard arm");
    many[3].wait_for_cpus("0-1");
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

fn narrowing_is_undone_with_no_agent() {
    for command in ["disarm", "unload"] {
        let (kubelet, _a, s) = FakeKubelet::start();
        let agent = Agent::start("--mode repair");
        kubelet.save("0", &[("a", "main", "2-3"), ("b", "main", "1")]);
        s.wait_for_cpus("0");
        agent.kill();
        kubelet.save("0-1", &[("a", "main", "2-3")]);
        sh(&format!("allocguard {command}"));
        assert_eq!(s.cpus(), "0-1");
    }
}
