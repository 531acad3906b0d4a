//! How soon a cpuset write is reported or repaired, and what each one costs.

use std::io::Write;

use super::counting::{elapsed, in_new_thread, pass, percentile, profiled, run_by, since_boot, undisturbed};
use super::crowd::{API_FLAGS, Crowd, POOL, SAMPLES};
use super::report;
use super::watchers::Watcher;
use crate::harness::{Cgroup, records, sh};

const DOUBLE_PIN: &str = "0-3";
/// Fewer than any of the watchers' buffers hold.
const BURST: u64 = 250;
const BURSTS: u64 = 40;
/// An odd number of milliseconds, so that the writes fall on all parts of the agent's period.
const PAUSE: u64 = 731;

/// From the return of each bad write to the line that has all the `marks`, each time in another container.
fn latencies(
    cgroups: &[Cgroup],
    watcher: &Watcher,
    marks: &[&str],
    (pause, before): (u64, impl Fn() + Sync),
    afterwards: impl Fn(&Cgroup) + Sync,
) -> Vec<u64> {
    let mut output = watcher.output();
    let once = |cgroup: &Cgroup| {
        pass(pause);
        before();
        output.take();
        let latency = undisturbed(|| {
            let mut file = cgroup.open("cpuset.cpus");
            file.write_all(DOUBLE_PIN.to_owned().as_bytes()).unwrap();
            let written = since_boot();
            output.wait_for(marks) - written
        });
        afterwards(cgroup);
        latency
    };
    in_new_thread(|| cgroups.iter().map(once).collect())
}

fn report_latencies(measure: &str, watcher: &Watcher, samples: Vec<u64>) {
    report(&format!("{measure} median"), watcher.column, percentile(samples.clone(), 50));
    report(&format!("{measure} p99"), watcher.column, percentile(samples, 99));
}

fn put_back(cgroup: &Cgroup) {
    pass(100);
    cgroup.set_cpus(POOL).unwrap();
}

pub fn to_record(crowd: &Crowd, watcher: &Watcher) {
    // A poller takes seconds, each of which costs a pass over the node.
    let cgroups = &crowd.shared[..if watcher.sees_each_write { SAMPLES } else { 20 }];
    let samples =
        profiled("record", || latencies(cgroups, watcher, &[watcher.marks.0], (PAUSE, || ()), put_back));
    report_latencies("record", watcher, samples);
    pass(60_000);
}

/// The same while the kubelet is stopped, and just after a scan has begun.
pub fn to_record_when_busy(crowd: &Crowd, agent: &Watcher) {
    sh("killall -STOP kubelet");
    let samples = profiled("hung", || {
        latencies(&crowd.shared[..SAMPLES], agent, &[agent.marks.0], (PAUSE, || ()), put_back)
    });
    sh("killall -CONT kubelet");
    report("record hung", agent.column, percentile(samples, 99));
    pass(120_000);
    let pids = &agent.pids;
    let begin_a_scan = || {
        // To the agent a device has come or gone, so its next look is a scan.
        std::fs::write("/sys/class/mem/null/uevent", "change").unwrap();
        let work_in_4_ms = || {
            let before = run_by(pids);
            pass(4);
            run_by(pids) - before
        };
        while work_in_4_ms() < 2_000_000 {}
    };
    let samples = profiled("scan", || {
        latencies(&crowd.shared[..3], agent, &[agent.marks.0], (PAUSE, begin_a_scan), put_back)
    });
    report("record scanning", agent.column, percentile(samples, 100));
    pass(70_000);
    begin_a_scan();
    let samples = latencies(&crowd.shared[..21], agent, &[agent.marks.0], (3, || ()), |_| ());
    report("record in a scan", agent.column, percentile(samples, 50));
    crowd.reconcile(POOL);
    pass(60_000);
}

/// The record is written after the value has been read back.
pub fn to_repair(crowd: &Crowd, agent: &Watcher) {
    pass(60_000);
    let verify = |cgroup: &Cgroup| assert_eq!(cgroup.effective_cpus(), POOL);
    // An earlier write's finding says "repaired" again when it is resolved.
    let marks = [agent.marks.0, r#""action":"repaired""#];
    let samples =
        profiled("repair", || latencies(&crowd.shared[..SAMPLES], agent, &marks, (PAUSE, || ()), verify));
    report_latencies("repair", agent, samples);
}

/// The agent's own work for a lone, legitimate write: on a sound node, and with all its other shared containers widened.
pub fn beside_findings(crowd: &Crowd, agent: &Watcher) {
    let (sound, others) = crowd.shared.split_first().unwrap();
    let lone_write = || {
        let once = |_| {
            let before = agent.instructions();
            sound.set_cpus(POOL).unwrap();
            pass(100);
            agent.instructions() - before
        };
        percentile((0..21).map(once).collect(), 50)
    };
    report("lone write", agent.column, lone_write());
    for cgroup in others {
        cgroup.set_cpus(DOUBLE_PIN).unwrap();
        pass(5);
    }
    pass(10_000);
    let open: serde_json::Value =
        serde_json::from_str(&sh("allocguard status --output json || true")).unwrap();
    assert!(open["findings"].as_array().unwrap().len() >= others.len());
    report("beside findings", agent.column, profiled("findings", lone_write));
    crowd.reconcile(POOL);
    pass(60_000);
}

/// Returns the writer's own instructions for each write, which are those of the hook too.
fn write_bursts(cgroup: &Cgroup, bursts: u64, mut after_each: impl FnMut() + Send) -> u64 {
    let burst = |_| {
        let count = undisturbed(|| elapsed(|| (0..BURST).for_each(|_| cgroup.set_cpus(POOL).unwrap())));
        pass(100);
        after_each();
        count / BURST
    };
    in_new_thread(|| percentile((0..bursts).map(burst).collect(), 50))
}

/// What a write takes while nothing watches.
pub fn unwatched(crowd: &Crowd) -> u64 {
    write_bursts(&crowd.shared[0], 5, || ())
}

/// What the hook and the agent add to a write that repeats the last one, by default.
pub fn unchanging(crowd: &Crowd) {
    let bare_write = unwatched(crowd);
    let agent = Watcher::allocguard_with("allocguard", API_FLAGS);
    pass(60_000);
    let (pids, mut totals) = (&agent.pids, vec![agent.instructions()]);
    let writer = write_bursts(&crowd.shared[0], BURSTS, || totals.push(run_by(pids)));
    let own = percentile(totals.windows(2).map(|pair| pair[1] - pair[0]).collect(), 50) / BURST;
    report("unchanging", agent.column, own + writer.saturating_sub(bare_write));
    pass(10_000);
    assert_eq!(agent.agent().metric("allocguard_quiet_writes_total"), Some((BURST * BURSTS) as usize));
    agent.stop();
}

/// Legitimate writes, each of which is to be logged.
pub fn throughput(crowd: &Crowd, watcher: &Watcher, bare_write: u64) {
    let (mut output, pids, mut totals) = (watcher.output(), &watcher.pids, vec![watcher.instructions()]);
    let writer = profiled("event", || write_bursts(&crowd.shared[0], BURSTS, || totals.push(run_by(pids))));
    let (generated, costs) = (BURST * BURSTS, totals.windows(2).map(|pair| pair[1] - pair[0]));
    // A patrol can fall in one burst, and is counted with the idle work.
    let own = costs.clone().sum::<u64>() - costs.max().unwrap();
    let cost = own / (generated - BURST) + writer.saturating_sub(bare_write);
    report("event", watcher.column, cost);
    report("event hook", watcher.column, writer.saturating_sub(bare_write));
    report("events a second", watcher.column, 1_000_000_000 / cost);
    let delivered = output.take().matches(watcher.marks.1).count() as u64;
    report("events missing", watcher.column, generated.abs_diff(delivered));
    if !watcher.is_peer() {
        flood(crowd, watcher);
    }
}

/// Far more than the kernel's buffer holds, while the agent cannot run. What the journal lacks must be counted.
fn flood(crowd: &Crowd, agent: &Watcher) {
    const GENERATED: u64 = 20_000;
    let newest = agent.agent().all(&[]).pop().unwrap().text("seq");
    undisturbed(|| (0..GENERATED).for_each(|_| crowd.shared[0].set_cpus(POOL).unwrap()));
    pass(30_000);
    let journal = records(&sh(&format!("allocguard events --output json --after-seq {newest}")));
    let accounted = journal.iter().map(|record| match &*record.text("type") {
        "gap" => record.text("count").parse().unwrap(),
        _ => u64::from(record.text("event") == "cpuset-write"),
    });
    report("flood unaccounted", agent.column, GENERATED.abs_diff(accounted.sum()));
}
