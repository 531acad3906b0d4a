//! Other people's limits and partitions stay unless they break a promise, and a repair harms nobody.

use crate::harness::{Agent, Bench, Cgroup, FakeKubelet, check, is_v1, replace_file, sh, try_sh};

scenarios![
    a_limit_on_all_pods_stays_and_is_named_once_it_cuts_off_the_pool[CgroupV2, NewKernel],
    a_limit_that_a_shared_container_fills_is_silent,
    a_partition_of_shared_cpus_stays[CgroupV2, NewKernel],
    a_partition_that_is_in_use_is_not_dissolved[CgroupV2, NewKernel],
    a_parent_is_widened_only_if_nobody_else_gains[CgroupV2, NewKernel],
    an_empty_pool_and_an_entry_without_a_cgroup_are_named,
];

fn a_limit_on_all_pods_stays_and_is_named_once_it_cuts_off_the_pool() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    let (pods, agent) = (Cgroup::existing("/kubepods"), Agent::start("--mode repair"));
    pods.set_cpus("1-3").unwrap();
    assert_eq!(check("").0, 0);
    agent.expect_silence();
    s.set_cpus("0-3").unwrap();
    agent.resolution(agent.finding("cpu-double-pin", "lab/s/main").expect(&[("action", "repaired")]));
    assert_eq!([s.affinity(), pods.cpus()], ["1", "1-3"]);

    kubelet.save("0", &[("a", "main", "2-3"), ("b", "main", "1")]);
    let _b = kubelet.container("b", "main", "1");
    agent.catch_up();
    assert_eq!(s.affinity(), "1", "narrowing it to CPU 0 would have put it on 1-3");
    s.set_cpus_as("runc", "0").unwrap();
    let finding =
        agent.record(&[("rule", "cpu-double-pin"), ("other.name", "lab/a/main"), ("observed", "1-3")]);
    assert!(
        finding.text("message").starts_with("The limit of 1-3 on /kubepods leaves lab/s/main"),
        "{finding:?}"
    );
    assert_eq!([finding.text("action"), s.affinity(), pods.cpus()], ["none", "1-3", "1-3"]);
}

/// cgroup v1 takes no value with more than the parent has, so there the kubelet cannot give it the whole pool.
fn a_limit_that_a_shared_container_fills_is_silent() {
    let (_kubelet, _a, s) = FakeKubelet::start();
    let pod = Cgroup::existing(s.path.rsplit_once('/').unwrap().0);
    if is_v1() {
        s.set_cpus("1").and_then(|()| pod.set_cpus("1-3")).unwrap();
    } else {
        // Older kernels turn this down, since the child lists CPU 0.
        let _ = pod.set_cpus("1-3");
    }
    let agent = Agent::start("--mode repair");
    assert_eq!(check("").0, 0);
    agent.expect_silence();
    let before = s.affinity();
    s.set_cpus("1-3").unwrap();
    agent.finding("cpu-double-pin", "lab/s/main").expect(&[("action", "repaired")]);
    assert_eq!(s.affinity(), before);
}

fn a_partition_that_is_in_use_is_not_dissolved() {
    let bench = Bench::start();
    let theirs = Cgroup::running("/theirs", "3");
    theirs.write("cpuset.cpus.partition", "root").unwrap();
    let agent = Agent::start("--mode repair");
    let message = agent.finding("cpu-drift", "A").expect(&[("action", "none")]).text("message");
    assert!(message.contains("the partition /theirs has processes"), "{message}");
    assert_eq!([bench.a.affinity(), theirs.read("cpuset.cpus.partition")], ["2", "root"]);
    theirs.write("cpuset.cpus.partition", "member").unwrap();
}

fn a_partition_of_shared_cpus_stays() {
    let (_kubelet, _a, s) = FakeKubelet::start();
    let agent = Agent::start("--mode repair");
    let theirs = Cgroup::create("/theirs");
    theirs.set_cpus("1").and_then(|()| theirs.write("cpuset.cpus.partition", "isolated")).unwrap();
    agent.wait_for_sockets();
    assert_eq!(check("").0, 0);
    agent.expect_silence();
    assert_eq!([s.affinity(), theirs.read("cpuset.cpus.partition")], ["0", "isolated"]);
    theirs.write("cpuset.cpus.partition", "member").unwrap();
}

fn a_parent_is_widened_only_if_nobody_else_gains() {
    let (bench, parent) = (Bench::start(), Cgroup::existing("/lab"));
    let mut unlisted = Cgroup::running("/lab/unlisted", "");
    parent.set_cpus("0-2").unwrap();
    let agent = Agent::start("--mode repair");
    let message = agent.finding("cpu-drift", "A").expect(&[("action", "none")]).text("message");
    assert!(message.contains("widening /lab would let /lab/unlisted onto the exclusive CPUs 3"), "{message}");
    assert_eq!([unlisted.affinity(), parent.cpus()], ["0-2", "0-2"]);
    assert!(agent.all(&[("event", "repair-write")]).is_empty());
    agent.stop();

    unlisted.end_process();
    let agent = Agent::start("--mode repair");
    agent.finding("cpu-drift", "A").expect(&[("action", "repaired")]);
    let change = agent.record(&[("event", "repair-write"), ("workload.name", "A")]);
    change.expect(&[("cgroup", "/lab"), ("file", "cpuset.cpus"), ("previous", "0-2"), ("observed", "0-3")]);
    assert_eq!([bench.a.affinity(), bench.s.affinity()], ["2-3", "0-1"]);
}

fn an_empty_pool_and_an_entry_without_a_cgroup_are_named() {
    let bench = Bench::start();
    let with = |entry: &str| {
        replace_file(Bench::LEDGER, &format!("{}[[workload]]\n{entry}\n", Bench::ledger("2-3")))
    };
    sh("mkdir -p /run/systemd/system && touch /run/systemd/system/db.service");
    with("unit = 'db'");
    let stopped = try_sh("allocguard check; code=$?; rm -r /run/systemd; exit $code");
    assert!(stopped.code == 0 && stopped.stdout.contains("db.service does not run"), "{stopped:?}");

    with("cgroup = '/lab/typo'");
    let (agent, mistyped) = (Agent::start(""), try_sh("allocguard check"));
    assert!(mistyped.code == 2 && mistyped.stdout.contains("there is no cgroup /lab/typo"), "{mistyped:?}");
    assert!(agent.record(&[("event", "entry-unchecked")]).text("message").contains("/lab/typo"));
    assert!(sh("allocguard status").contains("/lab/typo"));
    let _typo = Cgroup::running("/lab/typo", "0");
    assert_eq!(check("").0, 0);

    replace_file(Bench::LEDGER, &format!("grace = '1s'\n{}", Bench::ledger("0-3")));
    bench.a.set_cpus("0-3").unwrap();
    let message = agent.finding("cpu-double-pin", "S").text("message");
    assert!(message.contains("the shared pool is empty, so leave a CPU out"), "{message}");
}
