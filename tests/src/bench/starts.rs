//! What the agent adds to the start of a container by the real runc.

use std::fs;

use aya::programs::loaded_programs;

use super::counting::{pass, percentile, profiled, run_by_children};
use super::crowd::Crowd;
use super::report;
use super::watchers::Watcher;
use crate::harness::sh;

const STARTS: u64 = 5;
/// Entering and leaving a hook, which a program's own run time leaves out.
const EMPTY_HOOK: u64 = 190;

fn run_by_hooks() -> u64 {
    let cost = |program: aya::programs::ProgramInfo| {
        program.run_time().as_nanos() as u64 + EMPTY_HOOK * program.run_count()
    };
    loaded_programs().flatten().map(cost).sum()
}

/// Two runs of runc differ by more than the hooks cost, so the kernel times those.
pub fn container(crowd: &Crowd, agent: &Watcher) {
    sh("mkdir -p /tmp/rootfs/bin && cp /bin/busybox /tmp/rootfs/bin/sleep");
    fs::write("/proc/sys/kernel/bpf_stats_enabled", "1").unwrap();
    let (hooks, mut own) = (run_by_hooks(), Vec::new());
    let start = |number| {
        let bundle = crowd.runnable_bundle(number);
        let command = format!("cd {bundle} && exec /peers/usr/sbin/runc run --no-pivot start-{number}");
        let before = agent.instructions();
        let count = run_by_children(|| drop(sh(&command)));
        pass(500);
        own.push(agent.instructions() - before);
        count
    };
    let runtime: u64 = profiled("container", || (0..STARTS).map(start).sum());
    let hooks = run_by_hooks() - hooks;
    fs::write("/proc/sys/kernel/bpf_stats_enabled", "0").unwrap();
    report("container", agent.column, (runtime - hooks) / STARTS);
    report("container hooks", agent.column, 100.0 * hooks as f64 / (runtime - hooks) as f64);
    report("container agent", agent.column, percentile(own, 50));
}
