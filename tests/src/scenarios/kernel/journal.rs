//! The journal through crashes, power cuts and failing disks, and a reader of stdout that stalls.

use std::fs;

use crate::harness::{
    Agent, Bench, Cgroup, RECORDS, Record, expect_valid, is_refused, lost, records, sh, try_sh, wait_for,
    wait_until,
};

scenarios![
    a_crash_and_a_power_cut_lose_no_record_and_no_id,
    a_full_or_read_only_disk_stops_no_refusal,
    a_full_disk_with_a_kill_or_a_reboot_leaves_no_hole_uncounted,
    a_stalled_reader_of_stdout_stalls_nothing,
];

const STATE: &str = "/var/lib/allocguard";

/// Unmounts it, whatever becomes of the scenario.
struct Disk;

impl Disk {
    fn mount(what: &str) -> Self {
        sh(&format!("mkdir -p {STATE} && mount {what} {STATE}"));
        Self
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        try_sh(&format!("umount -l {STATE}"));
    }
}

fn journal(filters: &str) -> Vec<Record> {
    records(&sh(&format!("allocguard events {filters}")))
}

fn seq(record: &Record) -> usize {
    record.text("seq").parse().unwrap()
}

fn skipped(records: &[Record]) -> usize {
    records.iter().filter_map(|one| one.text("skipped").parse::<usize>().ok()).sum()
}

/// Each record that the journal lacks is in a gap.
#[track_caller]
fn expect_whole(all: &[Record]) {
    assert!(all.is_sorted_by(|one, next| seq(one) < seq(next)));
    assert_eq!(all.len() + lost(all, "journal") + skipped(all), seq(all.last().unwrap()));
}

/// In bursts that fit the kernel's buffer.
fn flood(agent: &Agent, writes: usize) {
    let noisy = Cgroup::create("/noisy");
    let seen = || agent.metric("allocguard_events_total");
    let before = seen().unwrap();
    for burst in 1..=writes / 1000 {
        (0..1000).for_each(|round| noisy.set_cpus(["2", "3"][round % 2]).unwrap());
        wait_until("the burst to be read", || seen() >= Some(before + 1000 * burst));
    }
}

fn a_crash_and_a_power_cut_lose_no_record_and_no_id() {
    let bench = Bench::start();
    sh(
        "for module in /modules/*crc* /modules/*mbcache* /modules/*jbd2* /modules/*ext4*; do insmod $module; done; mke2fs /dev/ram1",
    );
    let disk = Disk::mount("-t ext4 /dev/ram1");
    let agent = Agent::start("");
    bench.s.set_cpus("0-3").unwrap();
    let id = agent.finding("cpu-double-pin", "S").text("id");
    // So that a file of events exists, however soon the kill comes.
    agent.catch_up();
    journal("");
    let noisy = Cgroup::create("/noisy");
    (0..200).for_each(|round| noisy.set_cpus(["2", "3"][round % 2]).unwrap());
    agent.record(&[("cgroup", "/noisy")]);
    agent.kill();
    // As if it had been killed between a write and its sync.
    sh(&format!(
        "cd {STATE}/journal; last=$(ls events-* | tail -n 1); cp $last /tmp/last; rm $last; sync; cp /tmp/last $last"
    ));

    let agent = Agent::start("");
    agent.finding("cpu-double-pin", "S").expect(&[("id", &id)]);
    agent.catch_up();
    let shown = journal("");
    expect_whole(&shown);
    // What the device has, without the page cache, is what a power cut would leave.
    sh("dd if=/dev/ram1 of=/tmp/image bs=1M iflag=direct");
    agent.kill();
    // Not before: this is A's device, so the open would add a record in the middle of the copy.
    sh("dd if=/tmp/image of=/dev/ram0 bs=1M; rm /tmp/image");
    drop(disk);
    sh(&format!(
        "rm -r /run/allocguard; mkdir -p /cut; mount -t ext4 -o ro /dev/ram0 /cut; cp -r /cut/journal {STATE}; umount /cut"
    ));
    assert!(journal("").iter().map(|one| &one.0).take(shown.len()).eq(shown.iter().map(|one| &one.0)));

    let agent = Agent::start("");
    let finding = agent.finding("cpu-double-pin", "S");
    bench.s.set_cpus("0-1").unwrap();
    agent.resolution(finding.expect(&[("id", &id)]));
    let all = journal("");
    expect_whole(&all);
    expect_valid(&all);
    assert!(skipped(&all) > 0, "nothing says that records may be missing");
    expect_no_seq_twice();
}

/// A kill can leave half a line on stdout.
#[track_caller]
fn expect_no_seq_twice() {
    let printed = fs::read_to_string(RECORDS).unwrap();
    let numbers = printed.lines().filter_map(|line| Some(seq(&Record(line.parse().ok()?))));
    assert!(numbers.is_sorted_by(|one, next| one < next));
}

fn a_full_disk_with_a_kill_or_a_reboot_leaves_no_hole_uncounted() {
    let _bench = Bench::start();
    let _disk = Disk::mount("-t tmpfs -o size=16m none");
    // The first agent is killed while it writes its backlog. After the second, only the disk has its last `seq`.
    for is_killed in [true, false] {
        let agent = Agent::start("");
        journal("");
        try_sh(&format!("cat /dev/zero > {STATE}/filler"));
        flood(&agent, 5000);
        agent.record(&[("type", "gap"), ("stage", "journal")]);
        flood(&agent, 1000);
        if is_killed {
            let files = || sh(&format!("du -s {STATE}/journal"));
            let before = files();
            sh(&format!("truncate -s 4M {STATE}/filler"));
            wait_until("the journal to grow", || files() != before);
            agent.kill();
        } else {
            agent.stop();
            sh("rm -r /run/allocguard");
        }
        fs::remove_file(format!("{STATE}/filler")).unwrap();
        Agent::start("").stop();
        let all = journal("");
        expect_whole(&all);
        assert_eq!(skipped(&all), 0);
    }
    expect_no_seq_twice();
}

fn a_full_or_read_only_disk_stops_no_refusal() {
    let bench = Bench::start();
    let _disk = Disk::mount("-t tmpfs -o size=8m none");
    let agent = Agent::start("--mode enforce");
    journal("");
    try_sh(&format!("cat /dev/zero > {STATE}/filler"));
    flood(&agent, 7000);
    assert!(agent.record(&[("status", "journal-failing")]).text("message").contains("No space"));
    assert!(is_refused(bench.s.set_cpus("0-3")));
    let id = agent.finding("cpu-double-pin", "S").text("id");
    assert_eq!(journal("--type finding")[0].text("id"), id, "it is served from memory");
    assert!(sh("allocguard status").contains("the journal is not written"));
    fs::remove_file(format!("{STATE}/filler")).unwrap();
    agent.record(&[("status", "journal-recovered")]);
    agent.stop();
    let all = journal("");
    assert!(lost(&all, "journal") > 0 && all.iter().any(|one| one.text("id") == id));
    expect_whole(&all);

    sh(&format!("mount -o remount,ro {STATE}"));
    let agent = Agent::start("--mode enforce");
    agent.expect_refusal(|| is_refused(bench.s.set_cpus("0-3")));
    assert!(agent.record(&[("status", "journal-failing")]).text("message").contains("Read-only"));
    agent.kill();
    sh(&format!("mount -o remount,rw {STATE}"));
    Agent::start("").stop();
    expect_whole(&journal(""));
}

fn a_stalled_reader_of_stdout_stalls_nothing() {
    let bench = Bench::start();
    sh("rm -f /tmp/*pipe; mkfifo /tmp/pipe /tmp/log-pipe");
    let mut never_read = ["/tmp/pipe", "/tmp/log-pipe"]
        .map(|pipe| fs::File::options().read(true).write(true).open(pipe).unwrap());
    std::io::Write::write_all(&mut never_read[1], &[b'x'; 64 << 10]).unwrap();
    let agent = Agent::start_with("exec allocguard run --mode repair > /tmp/pipe 2> /tmp/log-pipe");
    flood(&agent, 5000);
    sh("allocguard silence --rule cpu-offline --for 1h --reason 'this is logged'");
    bench.s.set_cpus("0-3").unwrap();
    bench.s.wait_for_cpus("0-1");
    let pipe = fs::File::open("/tmp/pipe").unwrap();
    let mut printed = Vec::new();
    for line in std::io::BufRead::lines(std::io::BufReader::new(pipe)) {
        printed.extend(records(&line.unwrap()));
        if lost(&printed[printed.len() - 1..], "stdout") > 0 {
            break;
        }
    }
    assert!(
        printed.iter().any(|one| one.text("rule") == "cpu-double-pin"),
        "the flood has not pushed it out"
    );
    assert_eq!(printed.len() + lost(&printed, "stdout"), seq(printed.last().unwrap()));
    let all =
        wait_for("the journal", || Some(journal("")).filter(|all| all.len() >= seq(printed.last().unwrap())));
    assert_eq!(all.len(), seq(all.last().unwrap()), "it has them all");
}
