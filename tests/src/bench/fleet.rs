//! `kubectl allocguard status` beside `kubectl get`. This part runs on this machine, against a real API server.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use nix::libc;
use serde_json::json;

use super::report;
use crate::harness::{LocalApi, run};

const RUNS: usize = 21;

/// The seconds that it takes, and its peak of resident bytes.
fn measure(mut command: Command) -> (f64, i64) {
    let started = Instant::now();
    #[expect(clippy::zombie_processes, reason = "wait4 waits for it, and also tells its memory")]
    let child = command.stdout(Stdio::null()).spawn().unwrap();
    // SAFETY: zeroes are a valid `rusage`, and both pointers are to locals that outlive the call.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        assert!(libc::wait4(child.id().cast_signed(), &raw mut status, 0, &raw mut usage) > 0);
        (status, usage)
    };
    assert!(libc::WIFEXITED(status) && libc::WEXITSTATUS(status) < 2);
    (started.elapsed().as_secs_f64(), usage.ru_maxrss << 10)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Every tenth node has three findings.
fn add_node(api: &LocalApi, number: usize) {
    let (name, count) = (format!("worker-{number:04}"), if number.is_multiple_of(10) { 3 } else { 0 });
    let finding = json!({"id": "18c3a5f0-1", "rule": "cpu-drift", "severity": "warning", "action": "would-refuse",
        "since": "2026-01-01T00:00:00Z", "workloads": ["shop/db-0/main"], "program": "/usr/sbin/tuned",
        "message": "/usr/sbin/tuned (pid 1234) put shop/db-0/main on CPUs 0-63, but it was given 4-7."});
    api.add_node_with_pod(&name);
    api.publish(&name, json!({"open": {"warning": count}, "findings": vec![finding; count]}));
}

pub fn run_with(agent: &Path) {
    let api = LocalApi::start("127.0.0.30", agent, "");
    let status = || api.kubectl("operator", "allocguard status");
    let [(small, ..), (large, plain, peak)] = [0..100, 100..1000].map(|numbers| {
        let last_line = format!("Nodes: {} warning, {} clean.", numbers.end / 10, numbers.end * 9 / 10);
        numbers.for_each(|number| add_node(&api, number));
        assert!(run(&mut status()).stdout.ends_with(&last_line));
        let pair = |_| (measure(status()), measure(api.kubectl("operator", "get guardednodes")).0);
        let ((times, peaks), plain): ((_, Vec<_>), _) = (0..RUNS).map(pair).collect();
        (median(times), median(plain), peaks.into_iter().max().unwrap())
    });
    println!(
        "status took {small:.3} s for 100 nodes and {large:.3} s for 1,000, and kubectl get {plain:.3} s"
    );
    report("fleet time", "allocguard", large / plain);
    report("fleet growth", "allocguard", large / small);
    report("fleet memory", "allocguard", peak);
}
