//! The `.deb` and the tarball.

use std::fs;

use crate::harness::{Agent, Container, Node, Pod, dist, is_refused, sh, try_sh, wait_until};

scenarios![
    the_deb_guards_across_a_reboot_and_is_removed[UsualNode, Packages],
    the_tarballs_unit_is_watched_and_blocks_no_start[UsualNode, Packages, Long]
];

fn the_deb_guards_across_a_reboot_and_is_removed() {
    if Node::reboots() == 0 {
        dist::unpack();
        sh("rm /usr/local/bin/allocguard && dpkg --install /opt/dist/allocguard_*_amd64.deb");
        sh(
            "zcat /usr/share/man/man1/allocguard.1.gz | grep -q 'ALLOCGUARD RUN' && bash /usr/share/bash-completion/completions/allocguard",
        );
        let agent = Agent::installed();
        let (dpdk, web) = (Pod::exclusive("dpdk", 2).start(), Pod::shared("web").start());
        agent.expect_silence();
        // Not all four, which were the pool until a moment ago.
        web.cgroup.set_cpus("1-3").unwrap();
        agent.finding("cpu-double-pin", &web.name()).expect(&[("other.name", &dpdk.name())]);
        sh("sed -i '/^mode/s/audit/enforce/' /etc/allocguard/config.toml && systemctl reload allocguard");
        web.wait_for_cpus(&Node::pool());
        return Node::reboot();
    }
    let (_web, dpdk) = (Container::wait_for("web"), Container::wait_for("dpdk"));
    let [ready, kubelet] =
        [("allocguard", "ActiveEnter"), ("kubelet", "InactiveExit")].map(|(unit, moment)| {
            sh(&format!("systemctl show --value --property {moment}TimestampMonotonic {unit}"))
                .parse::<u64>()
                .unwrap()
        });
    assert!((1..=kubelet).contains(&ready), "ready at {ready}, and the kubelet started at {kubelet}");
    Agent::forget_earlier_runs();
    let agent = Agent::installed();
    assert_eq!(agent.all(&[("status", "ready")]).len(), 2);
    agent.expect_refusal(|| is_refused(dpdk.cgroup.set_cpus("0-3")));

    agent.kill();
    sh("dpkg --remove allocguard");
    wait_until("the programs to go", || dist::loaded_programs() == 0);
    dpdk.cgroup.set_cpus("0-3").unwrap();
    sh("dpkg --purge allocguard && grep -q cpu-double-pin /var/lib/allocguard/journal/findings-*");
    let left = sh("find /etc /usr /var/lib/systemd -name '*allocguard*'");
    assert_eq!((dist::traces(), left), ("/var/lib/allocguard".into(), String::new()));
}

fn the_tarballs_unit_is_watched_and_blocks_no_start() {
    dist::unpack();
    sh("rm /usr/local/bin/allocguard && tar -xzf /opt/dist/allocguard-*-linux-amd64.tar.gz -C /");
    let property = |name| sh(&format!("systemctl show --value --property {name} allocguard"));
    fs::write("/etc/allocguard/config.toml", "mode = 'nonsense'").unwrap();
    try_sh("systemctl enable allocguard; systemctl stop kubelet; systemctl start allocguard kubelet");
    assert_eq!(sh("systemctl is-active kubelet"), "active");
    assert_ne!(property("ActiveState"), "active");

    fs::create_dir("/etc/systemd/system/allocguard.service.d").unwrap();
    fs::write(
        "/etc/systemd/system/allocguard.service.d/short.conf",
        "[Service]\nWatchdogSec=15\nTimeoutAbortSec=1",
    )
    .unwrap();
    sh(
        "cd /etc/allocguard && systemctl stop allocguard && systemctl daemon-reload && cp config.toml.example config.toml",
    );
    sh("systemctl reset-failed && systemctl start allocguard");
    let pid = property("MainPID");
    for _ in 0..2 {
        let fed = property("WatchdogTimestampMonotonic");
        wait_until("the watchdog to be fed", || property("WatchdogTimestampMonotonic") != fed);
    }
    assert_eq!(property("MainPID"), pid);
    sh(&format!("kill -STOP {pid}"));
    wait_until("a new agent", || {
        ![&*pid, "0"].contains(&&*property("MainPID")) && property("ActiveState") == "active"
    });
}
