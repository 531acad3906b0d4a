//! Starting, idling, and following the ledger.

use std::fs;

use allocguard_abi::policy::Control;
use aya::maps::{Array, Map, MapData, loaded_maps};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::counting::{
    elapsed, keep_to_one_cpu, pass, percentile, profiled, profiled_within, run_by_children, since_boot,
    undisturbed,
};
use super::crowd::{API_FLAGS, Crowd, Size};
use super::report;
use super::watchers::Watcher;
use crate::harness::sh;

/// The longest of the agent's periods.
const IDLE_SECONDS: u64 = 3600;
const DEFAULT_LEASE: u64 = 3600 * 1_000_000_000;

/// As the agent's debug log has it.
fn descriptor_scan(log: &str) -> u64 {
    let time = |subject| {
        let (_, rest) = log.split_once(&format!("open descriptors for {subject} took ")).expect(log);
        rest.split(' ').next().unwrap().parse::<u64>().unwrap()
    };
    time("devices") + time("sockets")
}

pub fn check(column: &str) {
    let command = format!("exec allocguard check --log-level debug {API_FLAGS} 2>&1");
    // The kernel builds its entries under /proc for whoever looks first, which is not to depend on the order of the measures.
    let mut log = sh(&command);
    let count = profiled("check", || run_by_children(|| log = sh(&command)));
    report("check", column, count - descriptor_scan(&log));
    report("descriptors", column, descriptor_scan(&log));
}

pub fn start(column: &'static str, mode: &str) -> Watcher {
    let measure = format!("start {mode}");
    let (count, agent) = profiled(&measure, || {
        let agent = Watcher::allocguard(column, mode);
        (agent.instructions(), agent)
    });
    report(&measure, column, count - descriptor_scan(&agent.agent().log()));
    pass(60_000);
    agent.agent().expect_silence();
    agent
}

/// The interrupts that this process's threads send to CPUs 2 and 3 during `work`. Waking a task there takes one.
fn interrupts_from(pid: u32, work: impl FnOnce()) -> usize {
    let tracing = |script: &str| sh(&format!("cd /sys/kernel/tracing && {script}"));
    tracing(&format!(
        "echo > trace && ls /proc/{pid}/task > set_event_pid && cd events/ipi && echo 'cpu >= 2' > ipi_send_cpu/filter \
         && echo 'cpumask & CPUS{{2-3}}' > ipi_send_cpumask/filter && echo 1 | tee ipi_send_cpu*/enable"
    ));
    work();
    let trace = tracing("echo 0 > events/ipi/enable && echo > set_event_pid && cat trace");
    // The third flag is set for what an interrupt does in between.
    let is_own = |line: &&str| line.split_once("] ").is_some_and(|(_, flags)| flags.get(2..3) == Some("."));
    trace.lines().filter(|line| line.contains("ipi_send")).filter(is_own).count()
}

/// In a time that has patrols, a reading of the ledger and a scan.
pub fn interrupts(crowd: &Crowd, agent: &Watcher) {
    let owner = Pid::from_raw(crowd.exclusive[0].read("cgroup.procs").parse().unwrap());
    let wake_owner =
        || [Signal::SIGSTOP, Signal::SIGCONT].into_iter().for_each(|signal| kill(owner, signal).unwrap());
    assert!(interrupts_from(std::process::id(), wake_owner) > 0, "the trace shows nothing");
    let count = interrupts_from(agent.pids[0], || {
        pass(310_000);
        agent.agent().wait_for_sockets();
    });
    report("interrupts", agent.column, count);
}

/// The made-up node's `/proc/stat` is a file. This is what the kernel would take for the CPUs that the guest lacks, by what
/// it takes for three that it has, in each of the agent's readings.
pub fn printing_of_counters(size: Size) {
    const SECONDS_FOR_EACH_READING: u64 = 10;
    keep_to_one_cpu();
    let cost = |is_online: u8| {
        sh(&format!("echo {is_online} | tee /sys/devices/system/cpu/cpu[1-3]/online"));
        pass(1000);
        (0..20).map(|_| elapsed(|| drop(fs::read("/proc/stat")))).min().unwrap()
    };
    let (alone, all) = (cost(0), cost(1));
    sh(&format!("taskset -p f {}", std::process::id()));
    report(
        "idle printing",
        "allocguard",
        (all - alone) / 3 * (size.cpus as u64 - 4) / SECONDS_FOR_EACH_READING,
    );
}

pub fn idle(measure: &str, watcher: &Watcher) {
    let (before, seconds) = (watcher.instructions(), if watcher.is_peer() { 60 } else { IDLE_SECONDS });
    profiled(measure, || pass(seconds * 1000));
    report(measure, watcher.column, (watcher.instructions() - before) / seconds);
}

/// The same node, as a ledger file has it.
pub fn with_a_ledger_file(crowd: &Crowd) {
    fs::write("/run/lab/ledger.toml", crowd.ledger_file()).unwrap();
    let agent = Watcher::allocguard_with("allocguard", "--mode enforce --ledger /run/lab/ledger.toml");
    pass(60_000);
    idle("file idle", &agent);
    agent.agent().expect_silence();
    report("file resident", agent.column, memory_of(&agent, "VmRSS:"));
    agent.stop();
}

/// From the end of a save, in which a pod takes a CPU out of the pool or gives it back, to the new lease.
/// Then the agent's work for each of the writes with which the kubelet hands out the smaller pool.
pub fn rearm(crowd: &Crowd, agent: &Watcher) {
    let info = loaded_maps().flatten().find(|map| map.name() == b"CONTROL").unwrap();
    let control: Array<_, [u8; size_of::<Control>()]> =
        Map::Array(MapData::from_id(info.id()).unwrap()).try_into().unwrap();
    let armed_at =
        || bytemuck::pod_read_unaligned::<Control>(&control.get(&0, 0).unwrap()).lease_end_ns - DEFAULT_LEASE;
    let mut updates = Vec::new();
    let once = |has_newcomer: bool| {
        let saved = undisturbed(|| {
            crowd.allocate(has_newcomer);
            since_boot()
        });
        let armed = std::iter::repeat_with(|| {
            pass(5);
            armed_at()
        });
        let armed = armed.take(10_000).find(|at| *at > saved).expect("it was not armed again");
        pass(3000);
        let before = agent.instructions();
        crowd.reconcile(if has_newcomer { "0" } else { super::crowd::POOL });
        if has_newcomer {
            updates.push((agent.instructions() - before) / crowd.shared.len() as u64);
        }
        pass(30_000);
        saved..armed
    };
    let spans = profiled_within("rearm", || [true, false, true, false, true, false].map(once), |spans| spans);
    report("rearm", agent.column, percentile(spans.map(|span| span.end - span.start).into(), 100));
    report("update", agent.column, percentile(updates, 50));
    agent.agent().expect_silence();
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

fn memory_of(watcher: &Watcher, name: &str) -> u64 {
    1024 * field(&fs::read_to_string(format!("/proc/{}/status", watcher.pids[0])).unwrap(), name).unwrap()
}

pub fn memory(watcher: &Watcher) {
    for (measure, name) in [("resident", "VmRSS:"), ("peak", "VmHWM:"), ("heap", "RssAnon:")] {
        report(measure, watcher.column, memory_of(watcher, name));
    }
    let size = |map: aya::maps::MapInfo| {
        let descriptor = map.fd().ok()?;
        let number = std::os::fd::AsRawFd::as_raw_fd(&std::os::fd::AsFd::as_fd(&descriptor));
        field(&fs::read_to_string(format!("/proc/self/fdinfo/{number}")).ok()?, "memlock:")
    };
    report("maps", watcher.column, loaded_maps().flatten().filter_map(size).sum::<u64>());
}
