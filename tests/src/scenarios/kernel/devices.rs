//! Device opens and device nodes.

use crate::harness::{
    Agent, Bench, Cgroup, FakeKubelet, Grant, check, is_refused, replace_file, sh, try_sh, wait_until,
};

scenarios![
    a_foreign_open_is_matched_by_number[AlsoArm64],
    enforce_refuses_only_the_foreigner[AlsoArm64],
    a_held_descriptor_keeps_its_finding_open,
    a_removed_node_is_missing_and_still_guarded,
    a_number_that_another_device_has_taken_is_not_guarded,
    enforcing_devices_alone_needs_no_hot_hook,
    a_large_folder_that_many_workloads_share_leaves_the_ledger_usable[CgroupV2, NewKernel],
];

fn a_foreign_open_is_matched_by_number() {
    let bench = Bench::start();
    let agent = Agent::start("");
    assert_eq!(bench.a.open_device(Bench::CHAR_DEVICE).code, 0);
    agent.record(&[("event", "device-open"), ("workload.name", "A"), ("file", Bench::CHAR_DEVICE)]);
    for unowned in ["/dev/lab/accel1", "/dev/ram1", "/dev/zero"] {
        assert_eq!(bench.s.open_device(unowned).code, 0);
    }
    sh(&format!("dd if={} count=0", Bench::BLOCK_DEVICE));
    agent.expect_silence();

    for other_name in ["/dev/tty60", Bench::BLOCK_DEVICE] {
        assert_eq!(bench.s.open_device(other_name).code, 0, "audit changes nothing");
    }
    for observed in ["/dev/lab/accel0 (char 4:60)", "/dev/ram0 (block 1:0)"] {
        let finding = agent.record(&[("rule", "device-foreign"), ("observed", observed)]);
        finding.expect(&[
            ("workload.name", "S"),
            ("other.name", "A"),
            ("actor.name", "dd"),
            ("action", "would-refuse"),
        ]);
    }
}

fn enforce_refuses_only_the_foreigner() {
    let mut bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    for device in [Bench::CHAR_DEVICE, Bench::BLOCK_DEVICE] {
        assert_eq!(bench.a.open_device(device).code, 0);
        assert_eq!(Cgroup::create("/host-service").open_device(device).code, 0);
    }
    assert_eq!(bench.s.run("mknod /dev/lab/own c 4 60 && dd if=/dev/zero count=0").code, 0);
    agent.expect_silence();

    assert!(bench.s.open_device("/dev/lab/own").was_refused());
    assert!(bench.s.open_device(Bench::BLOCK_DEVICE).was_refused());
    agent.finding("device-foreign", "S").expect(&[("action", "refused")]);
    bench.s.end_process();
    let nested = Cgroup::running("/lab/s/deep/deeper", "");
    assert!(nested.open_device(Bench::CHAR_DEVICE).was_refused());
}

fn a_held_descriptor_keeps_its_finding_open() {
    let mut bench = Bench::start();
    bench.a.spawn(&format!("exec sleep inf < {}", Bench::BLOCK_DEVICE));
    assert_eq!(check("").0, 0);
    let pid = bench.s.spawn(&format!("exec sleep inf < {}", Bench::BLOCK_DEVICE));
    assert_eq!(check("").0, 1);
    let agent = Agent::start("");
    let finding = agent.finding("device-foreign", "S");
    finding.expect(&[("actor.pid", &pid.to_string())]);
    bench.s.end_process();
    agent.resolution(&finding);
    assert_eq!(agent.rules_fired(), ["device-foreign"]);
}

fn a_removed_node_is_missing_and_still_guarded() {
    let bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    sh("rm /dev/lab/accel1 /dev/lab/accel0");
    let finding = agent.finding("device-missing", "A");
    finding.expect(&[("expected", Bench::CHAR_DEVICE)]);
    assert_eq!(agent.rules_fired(), ["device-missing"]);
    agent.wait_until_armed();
    assert!(bench.s.open_device("/dev/tty60").was_refused());
    sh("mknod /dev/lab/accel0 c 4 60");
    agent.resolution(&finding);
}

/// The kernel makes a terminal's screen device at its first open, and drops it when the terminal is freed.
fn a_number_that_another_device_has_taken_is_not_guarded() {
    let (kubelet, _a, s) = FakeKubelet::start();
    sh("dd if=/dev/tty55 count=0; mknod /dev/lab/screen c 7 55");
    kubelet.grant(&[Grant::accel("a", "screen")], &[]);
    let agent = Agent::start("--mode enforce");
    assert!(s.open_device("/dev/vcs55").was_refused());
    sh("rm /dev/lab/screen");
    wait_until("the terminal to be freed", || try_sh("deallocvt 55 && test ! -e /dev/vcs55").code == 0);
    sh("dd if=/dev/tty55 count=0");
    agent.finding("device-missing", "lab/a/main");
    agent.wait_until_armed();
    assert_eq!(s.open_device("/dev/vcs55").code, 0);
}

fn enforcing_devices_alone_needs_no_hot_hook() {
    let bench = Bench::start();
    sh(
        "for s in cpu memory; do printf '[[override]]\\nsubject = \"%s\"\\nmode = \"repair\"\\n' $s; done >> /etc/allocguard/config.toml",
    );
    let _agent = Agent::start("--mode enforce");
    assert!(bench.s.open_device(Bench::CHAR_DEVICE).was_refused());
    assert_eq!(try_sh("find /sys/fs/bpf -name cpuset_guard").stdout, "");
}

fn a_large_folder_that_many_workloads_share_leaves_the_ledger_usable() {
    let bench = Bench::start();
    let (many, entries) = Bench::add_shared(150);
    sh("mkdir -p /dev/lab/rdma && for n in $(seq 128); do mknod /dev/lab/rdma/$n c 231 $n; done");
    let sharing = entries.replace("\ncgroup", "\ndevices = ['/dev/lab/rdma']\ncgroup");
    replace_file(Bench::LEDGER, &(Bench::ledger("2-3") + &sharing));
    let agent = Agent::start("--mode enforce");
    agent.wait_until_armed();
    agent.expect_silence();
    assert!(is_refused(bench.s.set_cpus("0-3")));
    assert!(many[0].open_device(Bench::CHAR_DEVICE).was_refused());
}
