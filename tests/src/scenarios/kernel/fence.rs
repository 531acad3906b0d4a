//! The fence on a host without systemd.

use std::fs;

use crate::harness::{Agent, Bench, Cgroup, Spinner, Storm, affinity, replace_file, sh, wait_until};

scenarios!(
    a_partition_and_masks_keep_the_host_off_and_are_undone[NewKernel, CgroupV2],
    what_cannot_be_fenced_is_declined_with_the_reason,
);

const FENCE: &str = "--mode repair --fence true";
const MASKS: &str =
    "cat /proc/irq/*/smp_affinity_list /proc/irq/default_smp_affinity /sys/devices/virtual/workqueue/cpumask";

fn interrupts_cpus() -> String {
    sh(&format!("cat {}", Storm::AFFINITY))
}

fn a_partition_and_masks_keep_the_host_off_and_are_undone() {
    let Bench { a, s: _s } = Bench::start();
    drop(a);
    let owner = Cgroup::running("/a", "2-3");
    owner.write("cpuset.mems", "1").unwrap();
    replace_file(Bench::LEDGER, &Bench::ledger("2-3").replace("'/lab/a'", "'/a'"));
    let host_process = Spinner::running(&Cgroup::existing(""), "sleep", "0-3", "exec /bin/sleep inf");
    fs::write(Storm::AFFINITY, "1-2").unwrap();
    let before = sh(MASKS);

    let agent = Agent::start("--fence true");
    agent.catch_up();
    assert_eq!(
        (sh(MASKS), affinity(host_process.pid())),
        (before.clone(), "0-3".into()),
        "audit changes nothing"
    );
    agent.stop();

    let agent = Agent::start(FENCE);
    agent.record(&[
        ("event", "fence-write"),
        ("file", Storm::AFFINITY),
        ("previous", "1-2"),
        ("observed", "1"),
    ]);
    assert_eq!([affinity(host_process.pid()), owner.affinity(), interrupts_cpus()], ["0-1", "2-3", "1"]);
    assert!(sh(MASKS).ends_with("\n3\n3"));
    fs::write(Storm::AFFINITY, "1-2").unwrap();
    wait_until("the interrupt to be moved off again", || interrupts_cpus() == "1");
    wait_until("its record", || agent.all(&[("event", "fence-write"), ("file", Storm::AFFINITY)]).len() == 2);
    fs::write(Storm::AFFINITY, "1-2").unwrap();
    wait_until("each steering's record", || agent.all(&[("event", "work-steered")]).len() == 2);
    assert_eq!(agent.all(&[("event", "fence-declined")]).len(), 0);
    agent.expect_silence();

    sh("allocguard disarm");
    assert_eq!((sh(MASKS), affinity(host_process.pid())), (before.clone(), "0-3".into()));
    sh("allocguard arm");
    wait_until("the fence to be back", || {
        affinity(host_process.pid()) == "0-1" && sh(MASKS).ends_with("\n3\n3")
    });

    agent.kill();
    owner.set_cpus("2").unwrap();
    assert_eq!(Cgroup::running("/b", "3").affinity(), "3", "with no agent, a CPU can still change hands");
    sh("allocguard unload");
    assert_eq!((sh(MASKS), owner.read("cpuset.cpus.partition")), (before, "member".into()));
    fs::write(Storm::AFFINITY, "0-1").unwrap();
}

fn what_cannot_be_fenced_is_declined_with_the_reason() {
    let bench = Bench::start();
    fs::write(Storm::AFFINITY, "0-3").unwrap();
    let before = sh(MASKS);
    let agent = Agent::start(FENCE);
    let nested = agent.record(&[("event", "fence-declined")]).text("message");
    assert!(nested.contains("host processes on CPUs 2-3"), "{nested}");
    assert_eq!(interrupts_cpus(), "0-1");
    assert!(sh("allocguard status --all").contains("not fenced off: host processes"));

    replace_file(Bench::LEDGER, &(Bench::ledger("2-3") + "cpus = '0-1'\n"));
    wait_until("the fence to be taken down", || sh(MASKS) == before);
    let declined = agent.all(&[("event", "fence-declined")]).pop().unwrap().text("message");
    assert!(declined.contains("none would be left"), "{declined}");

    replace_file(Bench::LEDGER, &Bench::ledger("2-3"));
    wait_until("the fence to be back", || interrupts_cpus() == "0-1");
    agent.stop();
    assert_eq!((sh(MASKS), bench.a.affinity()), (before, "2-3".into()));
}
