//! Reading the guest's clocks as instruction counts.

use std::ops::Range;
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::time::{ClockId, clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

use super::crowd::uncovered;
use crate::harness::{move_to, sh, try_sh, wait_until};

/// The clock counts the instructions of all CPUs, so the others must be idle. Children inherit this.
pub fn keep_to_one_cpu() {
    move_to(0);
}

/// Runs `work` with nothing else let in, until it waits.
pub fn undisturbed<T>(work: impl FnOnce() -> T) -> T {
    let set = |policy, sched_priority| {
        // SAFETY: the parameters outlive the call, which only reads them.
        assert_eq!(unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) }, 0);
    };
    set(libc::SCHED_FIFO, 1);
    let result = work();
    set(libc::SCHED_OTHER, 0);
    result
}

/// Auditing leaves alone the threads that are older than it.
pub fn in_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn read(clock: ClockId) -> u64 {
    clock_gettime(clock).unwrap().num_nanoseconds() as u64
}

pub fn since_boot() -> u64 {
    read(ClockId::CLOCK_BOOTTIME)
}

/// What these processes have run so far, in the kernel too.
pub fn run_by(pids: &[u32]) -> u64 {
    pids.iter().map(|pid| read(clock_getcpuclockid(Pid::from_raw(pid.cast_signed())).unwrap())).sum()
}

/// What the children have run that ended during `work`.
pub fn run_by_children(work: impl FnOnce()) -> u64 {
    let total = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        (usage.user_time() + usage.system_time()).num_nanoseconds() as u64
    };
    let before = total();
    work();
    total() - before
}

pub fn elapsed(work: impl FnOnce()) -> u64 {
    let began = Instant::now();
    work();
    began.elapsed().as_nanos() as u64
}

/// An idle guest skips ahead, so this costs no time.
pub fn pass(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

pub fn percentile(mut samples: Vec<u64>, percent: usize) -> u64 {
    samples.sort();
    samples[(samples.len() * percent).div_ceil(100) - 1]
}

pub fn is_profiling() -> bool {
    std::env::var("PROFILE").is_ok_and(|wanted| !wanted.is_empty())
}

fn is_profiled(measure: &str) -> bool {
    std::env::var("PROFILE").is_ok_and(|wanted| wanted.split(',').any(|one| one == measure))
}

/// A run that profiles leaves out the agents that have none of its measures.
pub fn is_wanted(measures: &[&str]) -> bool {
    !is_profiling() || measures.iter().copied().any(is_profiled)
}

/// If `PROFILE` names this measure, prints where the agent spends its instructions during `work`.
pub fn profiled<T>(measure: &str, work: impl FnOnce() -> T) -> T {
    profiled_within(measure, work, |_| &[])
}

/// The same for only those times since boot that the result names, if there are any.
pub fn profiled_within<T>(measure: &str, work: impl FnOnce() -> T, spans: fn(&T) -> &[Range<u64>]) -> T {
    if !is_profiled(measure) {
        return work();
    }
    sh("rm -f /tmp/perf.data");
    let record =
        "record -g -B -N --no-bpf-event -m 2048 -k CLOCK_BOOTTIME -e cpu-clock -c 100003 -o /tmp/perf.data";
    // Sampling a whole CPU keeps it from skipping its idle time, so that is only for an agent that is yet to start.
    let agent = try_sh("pidof allocguard");
    let target = if agent.code == 0 { ["-p", &agent.stdout] } else { ["-C", "0"] };
    let mut perf =
        uncovered("perf").args(record.split(' ')).args(target).stdout(Stdio::null()).spawn().unwrap();
    wait_until("perf", || std::fs::exists("/tmp/perf.data").unwrap());
    pass(3000);
    let result = work();
    kill(Pid::from_raw(perf.id().cast_signed()), Signal::SIGINT).unwrap();
    perf.wait().unwrap();
    let report = "report -i /tmp/perf.data --stdio -q -n -g none --children --sort sym --percent-limit 0.5";
    let spans = spans(&result)
        .iter()
        .map(|span| format!("{:.6},{:.6}", span.start as f64 / 1e9, span.end as f64 / 1e9));
    let spans = Some(Vec::from_iter(spans).join(" ")).filter(|all| !all.is_empty());
    let spans = spans.map(|all| format!("--time '{all}'")).unwrap_or_default();
    let lines = sh(&format!(
        "/peers/usr/bin/perf {report} {spans} --comms allocguard,records,journal --percentage relative"
    ));
    println!("Profile of {measure}: with callees, alone, and samples of 100,000 instructions");
    lines
        .lines()
        .filter(|line| !line.is_empty())
        .for_each(|line| println!("{:.190}", line.trim_end_matches([' ', '-'])));
    result
}
