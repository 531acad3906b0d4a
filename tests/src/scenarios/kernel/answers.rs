//! The commands never say "safe", "clean" or nothing at all where that is not so.

use std::fs;

use serde_json::Value;

use super::commands::expect_in;
use crate::harness::{Agent, Bench, FakeKubelet, is_refused, records, replace_file, sh, try_sh};

scenarios![
    a_summary_is_not_safe_while_the_ledger_is_unusable,
    a_summary_lists_each_refusal_of_a_fight_and_exempts_only_that_workload,
    status_without_an_agent_says_that_the_kernel_still_refuses,
    explain_shows_the_finding_of_an_offline_cpu,
    events_finds_a_pod_by_its_name_alone_and_the_counts_agree,
    a_question_about_the_last_minutes_reads_only_the_end_of_the_journal,
];

fn json(command: &str) -> Value {
    try_sh(&format!("allocguard {command} -o json")).stdout.parse().unwrap()
}

fn a_summary_is_not_safe_while_the_ledger_is_unusable() {
    let _bench = Bench::start();
    let agent = Agent::start("");
    expect_in("summary --since 1s", &["Safe:"]);
    replace_file(Bench::LEDGER, "broken");
    let finding = agent.record(&[("rule", "ledger-unusable")]);
    let later = "--since 2100-01-01T01:00:00+01:00";
    expect_in(&format!("summary {later}"), &["Not certain:", "ledger-unusable", "ledger.toml"]);
    assert_eq!(try_sh(&format!("allocguard summary {later}")).code, 1);
    replace_file(Bench::LEDGER, &Bench::ledger("2-3"));
    agent.resolution(&finding);
    expect_in("summary --since 50s", &["Not certain:", "ledger-unusable"]);
    expect_in(&format!("summary {later}"), &["Safe:"]);
}

fn a_summary_lists_each_refusal_of_a_fight_and_exempts_only_that_workload() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    let neighbour = kubelet.container("n", "main", "0-1");
    let agent = Agent::start("");
    for value in ["0-3", "0-1"].repeat(6) {
        s.set_cpus(value).unwrap();
        agent.catch_up();
    }
    agent.finding("writer-fight", "lab/s/main");
    expect_in("summary", &["Not yet:", "lab/s/main cpu-double-pin would-refuse 6"]);
    agent.stop();
    expect_in("summary", &["Not yet:", "lab/s/main cpu-double-pin would-refuse 6"]);

    fs::write("/etc/allocguard/config.toml", json("summary")["exemptions"].as_str().unwrap()).unwrap();
    expect_in("summary", &["enforce would have refused, repaired or held nothing more"]);
    let agent = Agent::start("--mode enforce");
    agent.expect_refusal(|| is_refused(neighbour.set_cpus("0-3")));
    s.set_cpus("0-3").unwrap();
    agent.catch_up();
    assert_eq!(s.affinity(), "0-3");
    let status = sh("allocguard status --all");
    assert!(status.contains("Next: Stop the writer") && !status.contains("--mode"), "{status}");
}

fn status_without_an_agent_says_that_the_kernel_still_refuses() {
    let bench = Bench::start();
    let first_line = || sh("allocguard status | head -n 1");
    Agent::start("--mode enforce --lease 2d").stop();
    let end = sh("date -u -d @$(($(date +%s) + 2 * 86400 - 600)) +%Y-%m-%dT%H:%M");
    let line = first_line();
    let until = line.strip_prefix("The kernel still refuses, until ").unwrap_or_else(|| panic!("{line}"));
    assert!(*end < *until && is_refused(bench.s.set_cpus("0-3")), "{line}");

    sh("allocguard disarm");
    assert!(first_line().contains("no agent runs"));
    sh("allocguard arm");
    replace_file(Bench::LEDGER, &Bench::ledger("2-3"));
    assert!(!first_line().contains("still refuses"));
    bench.s.set_cpus("0-3").unwrap();
}

fn explain_shows_the_finding_of_an_offline_cpu() {
    let _bench = Bench::start();
    let agent = Agent::start("");
    let switch = |state| sh(&format!("echo {state} > /sys/devices/system/cpu/cpu3/online"));
    switch(0);
    agent.finding("cpu-offline", "A");
    let [offline, online] = [3, 2].map(|cpu| json(&format!("explain cpu {cpu}")));
    switch(1);
    assert_eq!(offline["findings"][0]["rule"], "cpu-offline");
    assert_eq!(online["findings"].as_array().unwrap().len(), 0);
    expect_in("explain rule cpu-offline", &["cpu-offline", "offline"]);
    expect_in("explain rule cpu-ofline", &["there is no rule", "cpu-offline"]);
}

fn events_finds_a_pod_by_its_name_alone_and_the_counts_agree() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    let _sandbox = kubelet.container("s", "", "");
    let _stopped = crate::harness::Cgroup::create(&kubelet.bundle("s", "ended", "0-1"));
    let agent = Agent::start("");
    let counts =
        [json("status")["workloads"].as_array().unwrap().len().into(), json("check")["workloads"].clone()];
    assert!(
        counts[0] == counts[1]
            && counts[0].as_u64() < agent.metric("allocguard_workloads").map(|all| all as u64),
        "{counts:?}"
    );
    s.set_cpus("0-3").unwrap();
    agent.finding("cpu-double-pin", "lab/s/main");
    let found = try_sh("allocguard events --workload s --type finding");
    assert_eq!((records(&found.stdout).len(), &*found.stderr), (1, ""));
    expect_in("events --workload db", &["about a workload named \"db\""]);
    expect_in("status", &["or use --mode repair"]);
}

fn a_question_about_the_last_minutes_reads_only_the_end_of_the_journal() {
    const FILES: usize = 24;
    const RECORDS: usize = 500;
    let bench = Bench::start();
    sh("mkdir -p /var/lib/allocguard/journal");
    for file in 0..FILES {
        let (series, kind) = [("events", "event"), ("findings", "finding")][file % 2];
        let line = |seq| {
            let is_start = series == "findings" && seq % RECORDS == 1;
            let kind =
                if is_start { r#""agent","status":"ready","coverage":{}"# } else { &format!("{kind:?}") };
            format!(
                "{{\"seq\":{seq},\"time\":\"2001-01-01T00:00:00Z\",\"type\":{kind},\"message\":\"{:500}\"}}\n",
                ""
            )
        };
        let path = format!("/var/lib/allocguard/journal/{series}-{:020}.jsonl", file * RECORDS + 1);
        fs::write(&path, String::from_iter((1..=RECORDS).map(|index| line(file * RECORDS + index)))).unwrap();
        sh(&format!("touch -d @$(($(date +%s) - 3600)) {path}"));
    }
    let agent = Agent::start("");
    for value in ["0", "0-1"].repeat(6) {
        bench.s.set_cpus(value).unwrap();
    }
    agent.catch_up();
    let read_by = |process: &str| format!("awk '/rchar/ {{print $2}}' /proc/{process}/io");
    let by_agent = || sh(&read_by(&agent.pid().to_string())).parse::<usize>().unwrap();
    for (command, part) in
        [("events --since 5m", "/lab/s"), ("summary --since 5m", "Since"), ("explain workload S", "wrote 0 ")]
    {
        let before = by_agent();
        // The shell's count includes the children that it has waited for.
        let own: usize =
            sh(&format!("allocguard {command} > /tmp/answer; {}; true", read_by("$$"))).parse().unwrap();
        assert!(fs::read_to_string("/tmp/answer").unwrap().contains(part));
        let bytes = own + by_agent() - before;
        // That allows for the files at the edge of the period.
        assert!(bytes < 5 * RECORDS * 600, "`{command}` has read {bytes} bytes");
    }
}
