//! What watching costs an owner that polls, and how near the stolen time is to what the kernel's osnoise tracer finds.
//!
//! This guest goes by real time, and has the PREEMPT_RT kernel, since only that one has the tracer.

use std::fs;

use super::counting::{keep_to_one_cpu, pass};
use super::report;
use crate::harness::{Agent, Bench, Cgroup, Spinner, intruders, replace_file, sh};

const KINDS: [&str; 4] = ["workload", "host", "kernel", "unattributed"];
/// It works for a while and rests for a while, and now and then starts a command.
const NOISE: &str = "while :; do i=0; while [ $i -lt 1000 ]; do i=$((i + 1)); done; /bin/usleep 20000; done";
const NOISE_MILLIS: u64 = 25_000;
/// Each such period has one of the agent's readings, and three of its scans.
const QUIET_MILLIS: u64 = 15_000;

pub fn run() {
    Bench::empty();
    keep_to_one_cpu();
    polling_owner();
    start_osnoise();
    for (case, flags) in [("stolen", ""), ("traced", "--trace-intruders true")] {
        for (size, cpus, threads) in [("one", &["3"][..], 1), ("several", &["1", "2"], 5)] {
            report(&format!("{case} {size}"), "allocguard", error(flags, cpus, threads));
        }
    }
}

fn start_agent(flags: &str, cpus: &str) -> Agent {
    replace_file(Bench::LEDGER, &format!("[[workload]]\nname = 'A'\ncgroup = '/a'\ncpus = '{cpus}'\n"));
    Agent::start(&format!("--ledger {} {flags}", Bench::LEDGER))
}

fn owners_cgroup(cpus: &str) -> Cgroup {
    let cgroup = Cgroup::create("/a");
    cgroup.set_cpus(cpus).unwrap();
    cgroup
}

/// How often the poller has been switched out, and how many interrupts of any kind CPU 3 has taken.
fn disturbances(poller: &Spinner) -> [i64; 2] {
    let schedstat = fs::read_to_string(format!("/proc/{}/schedstat", poller.pid())).unwrap();
    let table = fs::read_to_string("/proc/interrupts").unwrap();
    let on_cpu = |line: &str| line.split_whitespace().nth(4)?.parse::<i64>().ok();
    [schedstat.trim().rsplit(' ').next().unwrap().parse().unwrap(), table.lines().filter_map(on_cpu).sum()]
}

/// Each is the least of three periods, since the kernel has work of its own for a CPU now and then.
fn polling_owner() {
    // This kernel's server for ordinary tasks wakes each busy CPU once a second, which would hide small numbers.
    sh(
        "mount -t debugfs none /sys/kernel/debug && echo 0 > /sys/kernel/debug/sched/fair_server/cpu3/runtime",
    );
    let owner = owners_cgroup("3");
    let poller = Spinner::start(&owner, "owner", "3");
    let count = || {
        pass(5000);
        let periods = [(); 3].map(|()| {
            let before = disturbances(&poller);
            pass(QUIET_MILLIS);
            let after = disturbances(&poller);
            [after[0] - before[0], after[1] - before[1]]
        });
        println!("switches and interrupts: {periods:?}");
        [0, 1].map(|index| periods.iter().map(|period| period[index]).min().unwrap())
    };
    let bare = count();
    assert!(bare[1] < 100, "the tick is on without the agent, so nothing can be shown");
    let agent = start_agent("", "3");
    for ((measure, count), bare) in
        ["poller switches", "poller interrupts"].into_iter().zip(count()).zip(bare)
    {
        report(measure, "allocguard", (count - bare).max(0));
        report(measure, "bare", bare);
    }
    agent.measure_for(1);
    agent.stop();
}

fn tracing(script: &str) -> String {
    sh(&format!("cd /sys/kernel/tracing && {script}"))
}

/// It stays on, since switching it patches the scheduler, and the emulator may kill a guest whose CPUs are busy then.
fn start_osnoise() {
    sh("mount -t tracefs none /sys/kernel/tracing");
    tracing(
        "echo 8192 > buffer_size_kb && echo NO_OSNOISE_WORKLOAD > osnoise/options && echo 1-3 > osnoise/cpus \
         && echo 'pid != 0 && comm != \"owner\"' > events/osnoise/thread_noise/filter \
         && echo 'common_pid != 0 && comm != \"owner\"' > events/osnoise/irq_noise/filter \
         && echo 1 | tee events/osnoise/thread_noise/enable events/osnoise/irq_noise/enable && echo osnoise > current_tracer",
    );
}

/// In percent.
fn error(flags: &str, cpus: &[&str], threads: usize) -> f64 {
    let list = cpus.join(",");
    let (owner, agent) = (owners_cgroup(&list), start_agent(flags, &list));
    let _threads: Vec<_> = (0..threads).map(|_| Spinner::start(&owner, "owner", &list)).collect();
    let stolen = || {
        // This makes the agent end its window.
        intruders("workload A");
        cpus.iter().flat_map(|cpu| KINDS.map(|kind| agent.stolen(cpu, kind))).sum::<f64>()
    };
    let before = stolen();
    tracing("echo > trace");
    // The agent goes back to its usual windows.
    pass(6000);
    let noise = Spinner::running(&Cgroup::existing(""), "noise", &list, NOISE);
    pass(NOISE_MILLIS);
    drop(noise);
    let own = stolen() - before;
    let trace = String::from_iter(cpus.iter().map(|cpu| tracing(&format!("cat per_cpu/cpu{cpu}/trace"))));
    // osnoise tells the interrupts in an intruder's turn apart, and allocguard counts them as part of it.
    let nanos = |line: &str| line.split_once("_noise: ")?.1.rsplit(' ').nth(1)?.parse::<f64>().ok();
    let traced = trace.lines().filter_map(nanos).sum::<f64>() / 1e9;
    println!("CPUs {list} {flags}: allocguard {own:.3} s, osnoise {traced:.3} s");
    assert!(traced > 1.0, "osnoise saw no noise: {:.600}", trace);
    agent.stop();
    100.0 * (own - traced).abs() / traced
}
