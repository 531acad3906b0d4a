//! A grace is for the runtime and systemd, and ends by the kernel's clock.

use std::collections::BTreeMap;

use allocguard_abi::policy::{SetRule, Workload};
use aya::maps::{HashMap, Map, MapData, loaded_maps};
use nix::sys::signal::Signal;

use crate::harness::{Agent, Bench, FakeKubelet, is_refused, replace_file, wait_until};

scenarios![
    a_new_agent_allows_a_missed_pool_only_to_the_runtime,
    a_strangers_write_of_a_recent_pool_is_reported_and_not_refused,
    graces_end_with_no_agent,
    a_new_pool_rewrites_no_workloads_entry,
];

const A_ALONE: [(&str, &str, &str); 1] = [("a", "main", "2-3")];

fn a_new_agent_allows_a_missed_pool_only_to_the_runtime() {
    let (kubelet, _a, s) = FakeKubelet::start();
    kubelet.save("0-1", &A_ALONE);
    let agent = Agent::start("");
    agent.signal(Signal::SIGSTOP);
    s.set_cpus("0-3").unwrap();
    s.set_cpus_as("runc", "0-1").unwrap();
    agent.signal(Signal::SIGCONT);
    let finding = agent.finding("cpu-double-pin", "lab/s/main");
    agent.resolution(finding.expect(&[("actor.name", "scenarios"), ("action", "would-refuse")]));
    agent.stop();

    kubelet.save("0-1", &A_ALONE);
    let agent = Agent::start("--mode enforce --narrow-early false");
    s.set_cpus_as("runc", "0-2").unwrap();
    agent.expect_silence();
    assert!(is_refused(s.set_cpus("0-3")));
    agent.resolution(agent.finding("cpu-double-pin", "lab/s/main").expect(&[("action", "refused")]));
    // No other pool has followed, so that one was none.
    agent.record(&[("observed", "0-2"), ("actor.name", "runc"), ("action", "repaired")]);
    assert_eq!(s.affinity(), "0-1");
}

fn a_strangers_write_of_a_recent_pool_is_reported_and_not_refused() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    let other = kubelet.container("other", "main", "0-1");
    let agent = Agent::start("--mode enforce");
    kubelet.save("0", &[A_ALONE[0], ("b", "main", "1")]);
    let _b = kubelet.container("b", "main", "1");
    [&s, &other].iter().for_each(|shared| shared.wait_for_cpus("0"));
    other.set_cpus_as("systemd", "0-1").unwrap();
    other.wait_for_cpus("0");
    agent.expect_silence();

    s.set_cpus("0-1").unwrap();
    agent
        .finding("cpu-double-pin", "lab/s/main")
        .expect(&[("actor.name", "scenarios"), ("action", "repaired")]);
    assert_eq!(s.affinity(), "0");
}

fn graces_end_with_no_agent() {
    let (kubelet, a, s) = FakeKubelet::start();
    kubelet.save("0-1", &A_ALONE);
    Agent::start("--mode enforce").kill();
    assert!(is_refused(s.set_cpus("0-3")));
    s.set_cpus_as("runc", "0-3").unwrap();
    wait_until("the grace to end", || is_refused(s.set_cpus_as("runc", "0-3")));
    s.set_cpus_as("runc", "0-1").unwrap();
    drop((a, s));

    // A ledger file has no writers of its own, so its grace is anyone's.
    let bench = Bench::start();
    let agent = Agent::start("--mode enforce --narrow-early false");
    replace_file(Bench::LEDGER, &Bench::ledger("1-3"));
    agent.wait_until_armed();
    agent.kill();
    bench.s.set_cpus("1").unwrap();
    assert!(is_refused(bench.s.set_cpus("2")));
    wait_until("the grace to end", || is_refused(bench.s.set_cpus("1")));
    bench.s.set_cpus("0").unwrap();
}

/// The values in the newest map of this name.
fn values_of<const SIZE: usize>(name: &[u8]) -> BTreeMap<u64, [u8; SIZE]> {
    let newest = loaded_maps().flatten().filter(|map| map.name() == name).last().unwrap();
    let map: HashMap<_, _, _> = Map::HashMap(MapData::from_id(newest.id()).unwrap()).try_into().unwrap();
    map.iter().flatten().collect()
}

fn a_new_pool_rewrites_no_workloads_entry() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    let other = kubelet.container("other", "main", "0-1");
    let agent = Agent::start("--mode enforce --narrow-early false");
    let workloads = || values_of::<{ size_of::<Workload>() }>(b"WORKLOADS");
    let pools = || values_of::<{ size_of::<SetRule>() }>(b"POOLS");
    let is_member = |entry: &&[u8; _]| bytemuck::pod_read_unaligned::<Workload>(*entry).pool != 0;
    wait_until("both to refer to the pool", || workloads().values().filter(is_member).count() == 2);
    assert!(is_refused(s.set_cpus("0")));
    agent.catch_up();

    let before = (workloads(), pools());
    kubelet.save("0", &[A_ALONE[0], ("b", "main", "1")]);
    wait_until("the new pool", || pools() != before.1);
    agent.wait_until_armed();
    assert_eq!(workloads(), before.0);
    assert!(is_refused(other.set_cpus("0-3")));
    for shared in [&s, &other] {
        shared.set_cpus_as("runc", "0-1").unwrap();
        shared.set_cpus_as("runc", "0").unwrap();
    }
}
