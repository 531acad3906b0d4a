//! The brake: what pulls it, what it holds, and what lets it go.

use std::os::unix::net::{UnixListener, UnixStream};

use crate::harness::{Agent, Bench, Cgroup, FakeKubelet, is_refused, replace_file, sh, try_sh};

scenarios![
    a_strangers_loop_over_twenty_workloads_is_undone_whole,
    a_mistyped_ledger_moves_nobody_until_it_is_mended_or_confirmed,
    one_unseen_write_to_a_parent_does_not_pull_it[CgroupV2, NewKernel],
    only_the_orchestrators_own_updates_count,
];

const BRAKE: &str = "action-limit-reached";

#[track_caller]
fn expect_all_on(cgroups: &[Cgroup], cpus: &str) {
    for cgroup in cgroups {
        cgroup.wait_for_cpus(cpus);
        assert_eq!(cgroup.affinity(), cpus);
    }
}

fn a_strangers_loop_over_twenty_workloads_is_undone_whole() {
    let bench = Bench::start();
    let (shared, _) = Bench::add_shared(20);
    let widen_all = || {
        try_sh(&format!(
            "for file in {}?*/cpuset.cpus; do echo 0-3 > $file; done",
            bench.s.directory().display()
        ))
    };
    for (mode, action, refusals) in [("repair", "repaired", 0), ("enforce", "refused", 20)] {
        let agent = Agent::start(&format!("--mode {mode}"));
        assert_eq!(widen_all().stderr.matches("not permitted").count(), refusals);
        expect_all_on(&shared, "0-1");
        assert_eq!(is_refused(bench.s.set_cpus("0-3")), mode == "enforce");
        agent.finding("cpu-double-pin", "S").expect(&[("action", action)]);
        assert_eq!(
            (agent.rules_fired(), bench.s.affinity()),
            (vec!["cpu-double-pin".to_owned(); 21], "0-1".to_owned())
        );
        agent.stop();
        sh("allocguard unload");
    }

    // What a stranger did in audit is no sign of a wrong ledger either, once the mode changes.
    let agent = Agent::start("");
    widen_all();
    agent.catch_up();
    agent.stop();
    let agent = Agent::start("--mode repair");
    expect_all_on(&shared, "0-1");
    assert!(agent.all(&[("rule", BRAKE)]).is_empty());
}

fn a_mistyped_ledger_moves_nobody_until_it_is_mended_or_confirmed() {
    let bench = Bench::start();
    let (shared, entries) = Bench::add_shared(20);
    let give_a =
        |cpus| replace_file(Bench::LEDGER, &format!("grace = '1s'\n{}{entries}", Bench::ledger(cpus)));
    let agent = Agent::start("--mode enforce");
    give_a("1-3");
    let brake = agent.finding(BRAKE, "");
    agent.record(&[("status", BRAKE)]);
    agent.finding("cpu-double-pin", "S19").expect(&[("action", "none")]);
    expect_all_on(&shared, "0-1");
    agent.wait_until_armed();
    assert!(
        is_refused(bench.a.write("cpuset.mems", "0"))
            && bench.s.open_device(Bench::CHAR_DEVICE).was_refused()
    );
    assert!(sh("allocguard status").contains("the action limit was reached for CPUs"));

    give_a("2-3");
    agent.resolution(&brake);
    agent.expect_refusal(|| is_refused(bench.s.set_cpus("0-3")));
    agent.stop();

    // It holds from the start too, and through a reload and maintenance.
    give_a("1-3");
    let agent = Agent::start("--mode repair");
    let brake = agent.finding(BRAKE, "");
    sh("allocguard reload && allocguard maintenance --for 1h --reason x && allocguard maintenance --end");
    agent.catch_up();
    expect_all_on(&shared, "0-1");
    assert_eq!(bench.a.affinity(), "2-3");
    sh("allocguard arm");
    expect_all_on(&shared, "0");
    bench.a.wait_for_cpus("1-3");
    agent.resolution(&brake);
}

fn one_unseen_write_to_a_parent_does_not_pull_it() {
    let _bench = Bench::start();
    let parent = Cgroup::create("/batch");
    parent.set_cpus("0-1").unwrap();
    let jobs: Vec<_> = (0..3).map(|number| Cgroup::running(&format!("/batch/{number}"), "")).collect();
    let entries: String = jobs.iter().map(|job| format!("[[workload]]\ncgroup = '{}'\n", job.path)).collect();
    replace_file(Bench::LEDGER, &(Bench::ledger("2-3") + &entries));
    let agent = Agent::start("--mode repair --action-limit 1");
    agent.skip_hooks("cpuset_written");
    parent.set_cpus("0-3").unwrap();
    for job in &jobs {
        agent.finding("cpu-double-pin", &job.path).expect(&[("action", "repaired")]);
    }
    expect_all_on(&jobs, "0-1");
}

fn only_the_orchestrators_own_updates_count() {
    let (mut kubelet, _a, _s) = FakeKubelet::start();
    let many: Vec<_> = (0..4).map(|index| kubelet.container(&format!("p{index}"), "main", "0-1")).collect();
    let agent = Agent::start("--mode enforce --action-limit 2");
    let refuses_all = |writer| many.iter().all(|cgroup| is_refused(cgroup.set_cpus_as(writer, "0-3")));
    assert!(["systemd", "runc", "kubelet-tune.sh"].into_iter().all(refuses_all), "anyone can run these");

    sh("mkdir -p /run/lab");
    let socket = UnixListener::bind("/run/lab/containerd.sock").unwrap();
    let _caller = UnixStream::connect_addr(&socket.local_addr().unwrap()).unwrap();
    assert!(refuses_all("containerd"), "an outsider has called the runtime");
    assert!(!agent.rules_fired().contains(&BRAKE.to_owned()));
    agent.stop();

    let agent = Agent::start("--mode enforce --action-limit 2");
    assert!(many[..3].iter().all(|cgroup| is_refused(cgroup.set_cpus_as("containerd", "0-3"))));
    let brake = agent.finding(BRAKE, "");
    many[3].set_cpus_as("containerd", "0-3").unwrap();
    agent.record(&[("workload.name", "lab/p3/main"), ("action", "none")]);
    assert_eq!(many[3].affinity(), "0-3");
    sh("allocguard arm");
    many[3].wait_for_cpus("0-1");
    agent.resolution(&brake);
}
