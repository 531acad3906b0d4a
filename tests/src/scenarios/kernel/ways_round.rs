//! In `enforce` a bad value does not stick, however it comes.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::FileExt;

use allocguard_abi::cpulist::{Masks, Parser};
use allocguard_core::model::CpuSet;
use bytemuck::Zeroable;

use crate::harness::{Agent, Bench, Cgroup, is_refused, is_v1, sh, try_sh, wait_until};

scenarios![
    the_hook_reads_each_spelling_as_the_kernel_does[AlsoArm64],
    other_system_calls_are_refused_or_repaired[AlsoArm64],
    other_mounts_and_namespaces_are_refused,
    a_parent_cannot_take_cpus_away[CgroupV2],
    a_partition_cannot_take_cpus_away[CgroupV2, NewKernel],
    a_task_that_is_moved_across_is_moved_back,
    hotplug_is_reported_and_never_blocked,
];

pub fn write_in_two_buffers(cgroup: &Cgroup, first: &str, second: &str) -> io::Result<usize> {
    cgroup.open("cpuset.cpus").write_vectored(&[first, second].map(|part| IoSlice::new(part.as_bytes())))
}

/// Texts near the grammar, the same on every run.
fn spellings() -> impl Iterator<Item = String> {
    const PARTS: [&str; 16] =
        ["0", "1", "2", "3", "02", "N", "all", "2-3", "0-3", "-", ",", " ", "\n", ":1/2", ":2/4", "\t"];
    let mut state = 1u64;
    let mut next = move |limit: u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) % limit
    };
    let generated = std::iter::repeat_with(move || (0..=next(4)).map(|_| PARTS[next(16) as usize]).collect());
    let long = ["3,".repeat(600) + "2", "3,".repeat(600) + "1"];
    ["2-3\n", " 3 2 ", "2-N", "2-3:2/2", "0-3:1/2", "ALL", "2,3\n0"]
        .map(str::to_owned)
        .into_iter()
        .chain(long)
        .chain(generated.take(600))
}

fn the_hook_reads_each_spelling_as_the_kernel_does() {
    let bench = Bench::start();
    let reference = Cgroup::create("/reference");
    let _agent = Agent::start("--mode enforce");
    let (mut allowed, mut refused) = (0, 0);
    for text in spellings() {
        let parsed = Parser::run(text.as_bytes(), 4, &Masks::zeroed())
            .map(|parser| CpuSet::from_words(parser.words).to_string());
        let result = bench.a.set_cpus(&text);
        if reference.set_cpus(&text).is_err() {
            // Older kernels know neither `N` nor `all`.
            assert!(
                result.is_err() && (parsed.is_none() || text.to_lowercase().contains(['n', 'a'])),
                "{text:?}"
            );
        } else if reference.cpus() == "2-3" {
            assert!(result.is_ok() && parsed == Some(reference.cpus()), "{text:?}");
            allowed += 1;
        } else {
            assert!(is_refused(result) && parsed == Some(reference.cpus()), "{text:?}");
            refused += 1;
        }
    }
    assert!(allowed > 10 && refused > 100, "{allowed} allowed and {refused} refused");
}

fn other_system_calls_are_refused_or_repaired() {
    let bench = Bench::start();
    let mut opened_earlier = bench.s.open("cpuset.cpus");
    let agent = Agent::start("--mode enforce");
    assert!(is_refused(opened_earlier.write(b"0-3")));
    assert!(is_refused(opened_earlier.write_at(b"0-3", 0)));
    assert!(is_refused(
        nix::sys::uio::writev(&opened_earlier, &[IoSlice::new(b"0-3")]).map_err(io::Error::from)
    ));
    write_in_two_buffers(&bench.a, "2", "-3").unwrap();

    let splice = |file: &File| {
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(b"0-3")?;
        Ok(nix::fcntl::splice(&reader, None, file, None, 3, nix::fcntl::SpliceFFlags::empty())?)
    };
    let unseen: [&dyn Fn() -> io::Result<usize>; 3] =
        [&|| write_in_two_buffers(&bench.s, "0", "-3"), &|| splice(&opened_earlier), &|| {
            write_by_io_uring(&opened_earlier, b"0-3")
        }];
    for write in unseen {
        assert_eq!(write().unwrap(), 3);
        bench.s.wait_for_cpus("0-1");
    }
    if !is_v1() && bench.s.set_cpus("\n").is_ok() {
        bench.s.wait_for_cpus("0-1");
    }
    assert!(agent.rules_fired().iter().all(|rule| rule == "cpu-double-pin"));
}

fn write_by_io_uring(file: &File, bytes: &[u8]) -> io::Result<usize> {
    use std::os::fd::AsRawFd;
    let mut ring = io_uring::IoUring::new(1)?;
    let write = io_uring::opcode::Write::new(
        io_uring::types::Fd(file.as_raw_fd()),
        bytes.as_ptr(),
        bytes.len() as u32,
    );
    // SAFETY: the file and the bytes outlive the wait below.
    unsafe { ring.submission().push(&write.build()) }.unwrap();
    ring.submit_and_wait(1)?;
    let result = ring.completion().next().unwrap().result();
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
}

fn other_mounts_and_namespaces_are_refused() {
    let bench = Bench::start();
    let _agent = Agent::start("--mode enforce");
    let mount =
        if is_v1() { "mount -t cgroup -o cpuset none /tmp/m" } else { "mount -t cgroup2 none /tmp/m" };
    let ran = try_sh(&format!(
        "mkdir -p /tmp/m; unshare -m sh -c '{mount} && echo 0-3 > /tmp/m/lab/s/cpuset.cpus'"
    ));
    assert!(ran.was_refused(), "{ran:?}");

    let (procs, script) = (bench.s.open("cgroup.procs"), format!("{mount} && echo 0-3 > /tmp/m/cpuset.cpus"));
    let mut inside = std::process::Command::new("unshare");
    let enter = move || {
        (&procs).write_all(b"0")?;
        Ok(nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWCGROUP)?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    let output = unsafe {
        std::os::unix::process::CommandExt::pre_exec(inside.args(["-m", "sh", "-c", &script]), enter)
    }
    .output()
    .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("write error: Operation not permitted"),
        "{output:?}"
    );
}

fn a_parent_cannot_take_cpus_away() {
    let bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    let parent = Cgroup::existing("/lab");
    if let Err(error) = parent.set_cpus("0-3") {
        // Older kernels protect children themselves: a parent must list all that they have, memory nodes too.
        assert_eq!(error.kind(), std::io::ErrorKind::ResourceBusy);
        assert!(parent.set_cpus("0-2").is_err() && bench.a.effective_cpus() == "2-3");
        return agent.expect_silence();
    }
    agent.expect_silence();
    parent.set_cpus("0-2").unwrap();
    agent.finding("cpu-drift", "A").expect(&[
        ("action", "repaired"),
        ("observed", "2"),
        ("actor.name", "scenarios"),
    ]);
    assert_eq!(bench.a.effective_cpus(), "2-3");
}

fn a_partition_cannot_take_cpus_away() {
    let bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    let thief = Cgroup::create("/thief");
    thief.set_cpus("3").unwrap();
    thief.write("cpuset.cpus.partition", "root").unwrap();
    agent.finding("cpu-drift", "A").expect(&[("action", "repaired"), ("observed", "2")]);
    assert_eq!(bench.a.affinity(), "2-3");
    let change = agent.record(&[("event", "repair-write"), ("cgroup", "/thief")]);
    change.expect(&[("file", "cpuset.cpus.partition"), ("previous", "root"), ("observed", "member")]);
}

fn a_task_that_is_moved_across_is_moved_back() {
    let mut bench = Bench::start();
    let pid = bench.s.spawn("exec sleep inf");
    let agent = Agent::start("--mode enforce");
    // A workload that places a helper of its own is acting as a runtime.
    let helper = bench.s.spawn("exec sleep inf");
    assert_eq!(bench.s.run(&format!("echo {helper} > {}", bench.a.file("cgroup.procs"))).code, 0);
    agent.expect_silence();
    bench.s.end_process();

    bench.a.write("cgroup.procs", &pid.to_string()).unwrap();
    agent.finding("cpu-double-pin", "S").expect(&[
        ("action", "repaired"),
        ("other.name", "A"),
        ("actor.name", "scenarios"),
    ]);
    assert!(bench.s.has_process(pid));
}

fn hotplug_is_reported_and_never_blocked() {
    let bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    sh("echo 0 > /sys/devices/system/cpu/cpu3/online");
    let finding = agent.finding("cpu-offline", "A");
    finding.expect(&[("expected", "2-3"), ("action", "none")]);
    // cgroup v1 throws the tasks out of a cpuset that has no CPU left.
    if !is_v1() {
        sh("echo 0 > /sys/devices/system/cpu/cpu2/online");
        wait_until("A to fall back on the pool", || bench.a.effective_cpus() == "0-1");
        assert_eq!(crate::harness::check("").1.len(), 1);
        let revised = agent.record(&[("id", &finding.text("id")), ("state", "open"), ("observed", "0-1")]);
        assert!(revised.text("message").contains("took CPUs 2-3"), "{revised:?}");
        assert_eq!(agent.metric(r#"allocguard_findings_total{rule="cpu-offline",action="none"}"#), Some(1));
    }
    sh("for cpu in 2 3; do echo 1 > /sys/devices/system/cpu/cpu$cpu/online; done");
    agent.resolution(&finding);
    bench.a.wait_for_cpus("2-3");
    // There a CPU does not come back to its cpuset by itself, so that is a drift to repair.
    assert_eq!(
        agent.rules_fired(),
        if is_v1() { &["cpu-offline", "cpu-drift"][..] } else { &["cpu-offline"] }
    );
}
