//! What `cargo xtask bench` runs in its guests, where a nanosecond is an instruction. Each figure is printed
//! with its name and its column; the targets are in `xtask/src/bench`.

pub mod authorities;
mod calls;
mod counting;
pub mod crowd;
pub mod fleet;
mod lifecycle;
pub mod noise;
pub mod poller;
mod starts;
pub mod units;
mod watchers;
mod writes;

use nix::sys::resource::{Resource, setrlimit};

use self::counting::{is_wanted, keep_to_one_cpu};
use self::crowd::{Crowd, Size};
use self::watchers::Watcher;
use crate::harness::{add_entropy, sh};

fn report(measure: &str, column: &str, value: impl std::fmt::Display) {
    println!("figure\t{measure}\t{column}\t{value}");
}

fn prepare() {
    add_entropy();
    sh(
        "for module in crc mbcache jbd2 ext4; do for file in /modules/*$module*; do insmod $file; done; done; true",
    );
    // The peers are linked dynamically, and their libraries are on their disk.
    sh(
        "mkdir /peers && mount -o ro /dev/vdb /peers && ln -s /peers/usr/lib /peers/usr/lib64 / && ln -s /lib /usr/",
    );
    // The clock races ahead while the guest waits for its disk.
    sh(
        "cd /peers/usr; cat bin/perf bin/bpftrace sbin/runc sbin/audit* $(find lib/x86_64* -maxdepth 1 -type f) >/dev/null",
    );
    sh("mount -t tracefs none /sys/kernel/tracing");
}

fn build(size: Size) -> Crowd {
    prepare();
    let crowd = Crowd::build(size);
    counting::keep_to_one_cpu();
    crowd
}

fn measure_agent(crowd: &Crowd, column: &'static str) {
    lifecycle::check(column);
    if is_wanted(&["start audit", "record", "event", "findings", "hung", "scan"]) {
        let (bare_write, agent) = (writes::unwatched(crowd), lifecycle::start(column, "audit"));
        writes::to_record(crowd, &agent);
        writes::throughput(crowd, &agent, bare_write);
        writes::beside_findings(crowd, &agent);
        writes::to_record_when_busy(crowd, &agent);
        agent.stop();
    }
    if is_wanted(&["repair"]) {
        let agent = Watcher::allocguard(column, "repair");
        writes::to_repair(crowd, &agent);
        agent.stop();
    }
    let counters = crowd.cover_counters();
    if is_wanted(&["start enforce", "idle", "rearm", "container"]) {
        let agent = lifecycle::start(column, "enforce");
        counters.advance_during(|| lifecycle::idle("idle", &agent));
        lifecycle::interrupts(crowd, &agent);
        lifecycle::rearm(crowd, &agent);
        lifecycle::memory(&agent);
        starts::container(crowd, &agent);
        agent.stop();
    }
    if column == "allocguard" && is_wanted(&["file idle"]) {
        writes::unchanging(crowd);
        counters.advance_during(|| lifecycle::with_a_ledger_file(crowd));
    }
}

/// allocguard and its peers, one after the other on one node.
pub fn usual() {
    lifecycle::printing_of_counters(Size::USUAL);
    let crowd = build(Size::USUAL);
    if counting::is_profiling() {
        return measure_agent(&crowd, "allocguard");
    }
    let bare = calls::Calls::measure("bare");
    bare.compare_modes();
    bare.compare_traced();
    measure_agent(&crowd, "allocguard");
    // Once auditing has been on, new processes pay for it, so that comes last.
    for start in [Watcher::poller, Watcher::bpftrace, Watcher::auditd] {
        let (bare_write, peer) = (writes::unwatched(&crowd), bare.compare("call", start));
        lifecycle::idle("idle", &peer);
        writes::to_record(&crowd, &peer);
        if peer.sees_each_write {
            writes::throughput(&crowd, &peer, bare_write);
        }
        lifecycle::memory(&peer);
        peer.stop();
    }
}

/// allocguard alone, on a node of ten times the size.
pub fn large() {
    // As systemd sets it. The kernel's own hard limit has no room for the files that patrols keep open here.
    setrlimit(Resource::RLIMIT_NOFILE, 1024, 524_288).unwrap();
    measure_agent(&build(Size::LARGE), "large");
}
