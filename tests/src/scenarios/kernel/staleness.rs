//! The kernel knows by itself when its policy is out of date.

use std::fs;

use nix::sys::signal::Signal;

use crate::harness::{Agent, Bench, FakeKubelet, is_refused, replace_file, sh, wait_until};

scenarios![
    any_change_to_the_ledger_suspends_refusals_without_the_agent,
    a_save_that_fails_suspends_refusals,
    refusals_end_with_the_lease,
    a_broken_ledger_is_a_finding_and_suspends_action,
];

fn any_change_to_the_ledger_suspends_refusals_without_the_agent() {
    let bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    let changes: [fn(&str); 4] = [
        |ledger| replace_file(Bench::LEDGER, ledger),
        |ledger| fs::write(Bench::LEDGER, ledger).unwrap(),
        |ledger| fs::remove_file(Bench::LEDGER).and_then(|()| fs::write(Bench::LEDGER, ledger)).unwrap(),
        |ledger| {
            fs::rename(Bench::LEDGER, "/tmp/old").and_then(|()| fs::write(Bench::LEDGER, ledger)).unwrap()
        },
    ];
    for (change, cpus) in changes.into_iter().zip(["3", "2", "3", "2"]) {
        agent.wait_until_armed();
        agent.signal(Signal::SIGSTOP);
        replace_file("/etc/allocguard/unrelated", "");
        assert!(is_refused(bench.a.set_cpus("0")), "other files change nothing");
        change(&Bench::ledger(cpus));
        bench.a.set_cpus(cpus).unwrap();
        agent.signal(Signal::SIGCONT);
    }
    agent.catch_up();
    assert!(agent.all(&[("type", "finding")]).iter().all(|finding| finding.text("observed") == "0"));
}

fn a_save_that_fails_suspends_refusals() {
    let (_kubelet, _a, s) = FakeKubelet::start();
    Agent::start("--mode enforce").kill();
    assert!(is_refused(s.set_cpus("0")));
    sh("touch /var/lib/kubelet/.123456; rm /var/lib/kubelet/.123456");
    s.set_cpus("0").unwrap();
}

fn refusals_end_with_the_lease() {
    let bench = Bench::start();
    Agent::start("--mode enforce --lease 15s").kill();
    assert!(is_refused(bench.s.set_cpus("0-3")));
    wait_until("the lease to end", || bench.s.set_cpus("0-3").is_ok());
}

fn a_broken_ledger_is_a_finding_and_suspends_action() {
    let bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    fs::write(Bench::LEDGER, "[[workload]]\nname = 'A\n").unwrap();
    let finding = agent.finding("ledger-unusable", "");
    assert!(finding.text("message").contains("ledger.toml") && finding.text("message").contains("line 2"));
    bench.s.set_cpus("0-3").unwrap();
    assert_eq!(bench.s.open_device(Bench::CHAR_DEVICE).code, 0);
    assert_eq!((agent.rules_fired().len(), bench.s.cpus().as_str()), (1, "0-3"));

    fs::write(Bench::LEDGER, Bench::ledger("2-3")).unwrap();
    agent.resolution(&finding);
    bench.s.wait_for_cpus("0-1");
}
