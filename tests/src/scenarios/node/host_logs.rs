//! The journald and syslog sinks, to the real systemd-journald and its `/dev/log`.

use std::fs;

use serde_json::Value;

use crate::harness::{Agent, Pod, Record, records, sh, wait_for};

scenarios![records_reach_journald_and_its_syslog_socket[UsualNode]];

const CONFIG: &str = "/tmp/host-logs.toml";
const SINKS: &str = "[[sink]]\nkind = 'journald'\n[[sink]]\nkind = 'syslog'\nfacility = 'authpriv'\n";

fn entries(matches: &str) -> Vec<Record> {
    records(&sh(&format!("journalctl --quiet --all --output json {matches}")))
}

/// Waits for the entry that came this way and has the whole record in this field.
fn entry_of(record: &Record, transport: &str, field: &str) -> Record {
    let has_it = |entry: &Record| entry.text(field).parse::<Value>().is_ok_and(|sent| sent == record.0);
    wait_for(&format!("record {} by {transport}", record.text("seq")), || {
        entries(&format!("SYSLOG_IDENTIFIER=allocguard _TRANSPORT={transport}")).into_iter().find(has_it)
    })
}

fn records_reach_journald_and_its_syslog_socket() {
    fs::write(CONFIG, SINKS).unwrap();
    let (dpdk, web) = (Pod::exclusive("dpdk", 2).start(), Pod::shared("web").start());
    let agent = Agent::start(&format!("--config {CONFIG}"));
    agent.expect_silence();
    web.cgroup.set_cpus("1-3").unwrap();
    let finding = agent.finding("cpu-double-pin", &web.name());
    let (pid, priority) =
        (agent.pid().to_string(), if finding.text("severity") == "critical" { "3" } else { "4" });
    let native = entry_of(&finding, "journal", "ALLOCGUARD_RECORD");
    native.expect(&[
        ("PRIORITY", priority),
        ("SYSLOG_FACILITY", "3"),
        ("ALLOCGUARD_SEQ", &finding.text("seq")),
        ("ALLOCGUARD_RULE", "cpu-double-pin"),
        ("ALLOCGUARD_WORKLOAD_NAME", &web.name()),
        ("ALLOCGUARD_OTHER_NAME", &dpdk.name()),
        ("_PID", &pid),
    ]);
    assert!(native.text("MESSAGE").ends_with(&finding.text("message")));
    let by_syslog = [("PRIORITY", priority), ("SYSLOG_FACILITY", "10"), ("SYSLOG_PID", &pid)];
    entry_of(&finding, "syslog", "MESSAGE").expect(&by_syslog);

    sh("allocguard silence --rule cpu-offline --for 1h --reason 'a\nFORGED=1\n<0>forged: b'");
    let silenced = agent.record(&[("status", "silenced")]);
    entry_of(&silenced, "journal", "ALLOCGUARD_RECORD").expect(&[("PRIORITY", "6"), ("FORGED", "")]);
    entry_of(&silenced, "syslog", "MESSAGE").expect(&[("PRIORITY", "6")]);
    agent.stop();

    // Each record has the node's name, so this one makes them all too large for a datagram.
    let datagram_bytes: usize = sh("cat /proc/sys/net/core/wmem_default").parse().unwrap();
    fs::write(CONFIG, format!("node_name = '{}'\n[[sink]]\nkind = 'journald'\n", "n".repeat(datagram_bytes)))
        .unwrap();
    let agent = Agent::start(&format!("--config {CONFIG}"));
    let ready = agent.record(&[("status", "ready")]);
    assert!(
        entry_of(&ready, "journal", "ALLOCGUARD_RECORD").text("ALLOCGUARD_RECORD").len() > datagram_bytes
    );
}
