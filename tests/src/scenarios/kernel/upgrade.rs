//! The last release runs first, and then this build takes over what it has left on the node.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufReader, Write};
use std::net::TcpListener;

use serde_json::Value;

use super::config::{start_kubelet, write_config};
use crate::harness::{
    Agent, Bench, FakeKubelet, Grant, Record, is_refused, read_request, records, sh, try_sh, wait_until,
};

scenarios![
    findings_silences_cursors_and_the_journal_outlast_an_upgrade[Released, Long],
    pinned_programs_and_narrowed_containers_outlast_an_upgrade[Released, Long],
];

const RECEIVER: &str = "127.0.0.1:8098";

fn start_release(arguments: &str) -> Agent {
    Agent::start_with(&format!("exec allocguard-released run {arguments}"))
}

fn seq(record: &Value) -> u64 {
    record["seq"].as_u64().unwrap()
}

/// Acts as the webhook until it has had `last`, and returns each `seq` that came.
fn receive_up_to(last: u64) -> Vec<u64> {
    let (listener, mut received) = (TcpListener::bind(RECEIVER).unwrap(), Vec::new());
    while received.last() < Some(&last) {
        let mut client = BufReader::new(listener.accept().unwrap().0);
        let (_, body) = read_request(&mut client).unwrap().unwrap();
        received.extend(serde_json::from_slice::<Vec<Value>>(&body).unwrap().iter().map(seq));
        client.get_mut().write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").unwrap();
    }
    received
}

fn identities(findings: &[Record]) -> BTreeSet<[String; 3]> {
    findings.iter().map(|finding| ["rule", "id", "key"].map(|field| finding.text(field))).collect()
}

fn findings_silences_cursors_and_the_journal_outlast_an_upgrade() {
    let (kubelet, a, mut s) = FakeKubelet::start();
    kubelet.save_devices(&[Grant::accel("a", "accel0")], &[("lab.test/accel", "accel0")]);
    write_config();
    let _kubelet = start_kubelet();
    let config = format!(
        "\u{feff}journal_age = '2d'\r\n[[sink]]\r\nname = 'siem'\r\nkind = 'webhook'\r\nurl = 'http://{RECEIVER}/'\r\n"
    );
    fs::write("/etc/allocguard/config.toml", config).unwrap();
    let released = start_release("");
    let delivered = *receive_up_to(seq(&released.record(&[("status", "ready")]).0)).last().unwrap();
    let cursor = || fs::read_to_string("/var/lib/allocguard/cursors/siem").ok()?.trim().parse().ok();
    wait_until("the cursor to be saved", || cursor() == Some(delivered));

    s.set_cpus("0-3").unwrap();
    a.set_cpus("2").unwrap();
    s.spawn(&format!("exec sleep inf < {}", Bench::CHAR_DEVICE));
    sh("sed -i 's/: pod/: container/' /run/lab/v1/config.yaml");
    let open = ["cpu-double-pin", "cpu-drift", "device-foreign", "config-drift"]
        .map(|rule| released.record(&[("rule", rule), ("state", "open")]));
    sh(&format!("allocguard-released silence {} --for 1h --reason known", open[0].text("id")));
    let silence = released.record(&[("status", "silenced")]).text("silence.id");
    released.stop();
    let journal = sh("allocguard-released events");
    assert_eq!(sh("allocguard events"), journal);

    let agent = Agent::start("");
    let found = open.each_ref().map(|old| agent.record(&[("rule", &old.text("rule")), ("state", "open")]));
    assert_eq!(identities(&found), identities(&open));
    assert_eq!(found.each_ref().map(|finding| finding.text("silenced_by")), [&*silence, "", "", ""]);
    s.set_cpus("0-1").unwrap();
    let last = seq(&agent.resolution(&open[0]).0);
    let received = receive_up_to(last);
    assert_eq!(received, Vec::from_iter(delivered + 1..=*received.last().unwrap()));
    let whole = sh("allocguard events");
    assert!(whole.starts_with(&journal));
    assert!(records(&whole).iter().zip(1..).all(|(record, number)| seq(&record.0) == number), "{whole}");
}

fn pinned_programs_and_narrowed_containers_outlast_an_upgrade() {
    let (kubelet, a, s) = FakeKubelet::start();
    let released = start_release("--mode enforce");
    kubelet.save("0", &[("a", "main", "2-3"), ("b", "main", "1")]);
    s.wait_for_cpus("0");
    released.wait_until_armed();
    released.kill();
    let old_pins = sh("ls /sys/fs/bpf/allocguard");
    assert!(is_refused(a.set_cpus("0")));
    kubelet.save("0-1", &[("a", "main", "2-3")]);

    // Only the release's list says that it was not the kubelet that narrowed it, and `audit` repairs nothing.
    let agent = Agent::start("");
    s.wait_for_cpus("0-1");
    assert_eq!(s.affinity(), "0-1");
    agent.record(&[("workload.name", "lab/a/main"), ("action", "refused"), ("observed", "0")]);
    let pins = sh("ls /sys/fs/bpf/allocguard");
    assert!(pins != old_pins && pins.lines().count() == 1, "{pins}");
    agent.stop();

    let released = start_release("--mode enforce");
    released.expect_refusal(|| is_refused(a.set_cpus("0")));
    released.stop();
    assert!(is_refused(a.set_cpus("0")));
    // This exits 2, since the node has no runtime to say whether S was given its last pool.
    try_sh("allocguard disarm");
    a.set_cpus("0").unwrap();
}
