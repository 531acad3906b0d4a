//! libvirt, with emulated domains that have real VFIO devices.

use std::fs;

use crate::harness::{Agent, Domain, Engine, Host, Node, check, dist, is_refused, sh, wait_until};

scenarios![
    a_domains_faults_are_found_repaired_and_refused[Host],
    a_domains_life_is_silent[Host, Long],
    novas_dedicated_cpus_are_exclusive[Host, Long],
    the_deb_guards_a_libvirt_host_across_a_reboot[Host, Packages, Long],
];

const FUNCTION: &str = "/sys/bus/pci/devices/0000:00:10.0";

fn a_domains_faults_are_found_repaired_and_refused() {
    Host::start("libvirt");
    let (db, web) = (
        Domain::start("db1", "2-3", Domain::EXCLUSIVE, &Domain::host_device("0x10")),
        Domain::start("web", "1", "", ""),
    );
    let agent = Agent::start("");
    agent.expect_silence();
    web.cgroup("emulator").set_cpus("0-3").unwrap();
    let finding = agent.finding("cpu-double-pin", &web.name("emulator"));
    finding.expect(&[("other.name", &db.name("vcpu0")), ("other.domain", "db1"), ("expected", "0")]);
    let group = sh(&format!("echo /dev/vfio/$(basename $(readlink {FUNCTION}/iommu_group))"));
    let explanation = Host::says("explain domain db1");
    assert!(
        ["libvirt/db1/vcpu0 2-3 2-3", &group, "In reach of libvirt/web/emulator"]
            .iter()
            .all(|part| explanation.contains(part)),
        "{explanation}"
    );
    assert_eq!(check("").0, 1);
    agent.stop();

    let agent = Agent::start("--mode repair");
    agent.finding("cpu-double-pin", &web.name("emulator")).expect(&[("action", "repaired")]);
    for (thread, right) in [("vcpu0", "2-3"), ("iothread1", "0")] {
        db.cgroup(thread).set_cpus("1").unwrap();
        agent.finding("cpu-drift", &db.name(thread)).expect(&[("action", "repaired")]);
        assert_eq!(db.affinity(thread), right);
    }
    agent.stop();

    let agent = Agent::start("--mode enforce");
    agent.expect_refusal(|| is_refused(web.cgroup("vcpu0").set_cpus("1-2")));
    Engine::PODMAN.run("tool", "--privileged");
    agent.expect_refusal(|| Engine::PODMAN.open_device("tool", &group).was_refused());
    agent.finding("device-foreign", "podman/tool").expect(&[("other.domain", "db1")]);

    // libvirt compares no pins, and is never refused.
    web.virsh("vcpupin", "0 3");
    let conflict = agent.finding("ledger-conflict", &db.name("vcpu0"));
    conflict.expect(&[("other.name", &web.name("vcpu0")), ("observed", "3")]);
    assert_eq!([&db, &web].map(|domain| domain.affinity("vcpu0")), ["2-3", "3"]);
    web.virsh("vcpupin", "0 1");
    agent.resolution(&conflict);

    // The kernel lets no function go while a paused domain has it, so the status is made to name one that has gone.
    sh("sed -i \"s/slot='0x10'/slot='0x1e'/\" /run/libvirt/qemu/db1.xml");
    agent.finding("device-missing", &db.name("emulator"));
    fs::write("/run/libvirt/qemu/web.xml", "<domstatus>").unwrap();
    assert!(agent.record(&[("rule", "ledger-unusable")]).text("message").contains("web.xml"));
}

fn a_domains_life_is_silent() {
    let agent = Agent::start("--mode enforce");
    // Its socket would start it.
    sh("touch /etc/lab/libvirt && allocguard doctor >/dev/null; allocguard check; true");
    assert_eq!(
        sh("systemctl show --value --property ActiveState libvirtd.socket libvirtd.service"),
        "active\n\ninactive"
    );
    let db = Domain::start("db1", "2", Domain::EXCLUSIVE, &Domain::host_device("0x10"));
    let twins = ["web", "twin"].map(|name| Domain::start(name, "0-1", "", ""));
    fs::write("/tmp/device.xml", Domain::host_device("0x11")).unwrap();
    let changes = [
        ("vcpupin", "0 3"),
        ("vcpupin", "1 2"),
        ("setvcpus", "2"),
        ("emulatorpin", "2-3"),
        ("iothreadpin", "1 1"),
        ("iothreadadd", "2"),
        ("iothreaddel", "2"),
        ("attach-device", "/tmp/device.xml"),
    ];
    for (command, arguments) in changes {
        agent.wait_until_armed();
        db.virsh(command, arguments);
    }
    assert_eq!(
        ["vcpu0", "vcpu1", "emulator", "iothread1"].map(|thread| db.affinity(thread)),
        ["3", "2", "2-3", "1"]
    );
    agent.record(&[("event", "cpuset-write"), ("workload.name", &db.name("vcpu0")), ("observed", "3")]);
    // This takes the pin back.
    twins[1].virsh("vcpupin", "0 r");
    sh("systemctl restart libvirtd && systemctl daemon-reload");
    assert_eq!(check("").0, 0);
    // Its device goes to another domain.
    db.virsh("destroy", "");
    twins[0].virsh("attach-device", "/tmp/device.xml");
    twins[1].virsh("destroy", "");
    db.virsh("start", "--paused");
    sh("systemctl stop 'libvirtd*'");
    Host::expect_silence_until_a_repair(&agent, &db.cgroup("vcpu0"), "libvirtd");
}

fn novas_dedicated_cpus_are_exclusive() {
    const NOVA: &str =
        r#"<metadata><n:instance xmlns:n="http://openstack.org/xmlns/libvirt/nova/1.1"/></metadata>"#;
    sh(
        "mkdir /etc/nova && printf '[compute]\\ncpu_dedicated_set = 1-3,^1\\ncpu_shared_set = 0-1\\n' >/etc/nova/nova.conf",
    );
    Host::start("libvirt");
    let agent = Agent::start("--mode enforce");
    let [owner, ..] = [("pinned", "2"), ("one", "0-1"), ("other", "0-1")]
        .map(|(name, cpus)| Domain::start(name, cpus, NOVA, ""));
    assert_eq!(check("").0, 0);
    agent.expect_silence();
    // A live migration can bring its old pins along.
    let migrated = Domain::start("migrated", "2", NOVA, "");
    agent.finding("ledger-conflict", &migrated.name("vcpu0")).expect(&[("other.name", &owner.name("vcpu0"))]);
}

fn the_deb_guards_a_libvirt_host_across_a_reboot() {
    if Node::reboots() == 0 {
        Host::start("libvirt");
        let db = Domain::start("db1", "2", "", "");
        dist::unpack();
        sh("rm /usr/local/bin/allocguard && dpkg --install /opt/dist/allocguard_*_amd64.deb");
        let agent = Agent::installed();
        db.cgroup("vcpu0").set_cpus("3").unwrap();
        let finding = agent.finding("cpu-drift", &db.name("vcpu0"));
        sh("sed -i '/^mode/s/audit/enforce/' /etc/allocguard/config.toml && systemctl reload allocguard");
        agent.resolution(&finding);
        assert_eq!(db.affinity("vcpu0"), "2");
        sh("virsh autostart db1 && systemctl enable libvirtd && sync");
        return Node::reboot();
    }
    Agent::forget_earlier_runs();
    let (agent, db) = (Agent::installed(), Domain("db1"));
    wait_until("the domain", || sh("virsh domstate db1") == "running");
    assert_eq!(check("").0, 0);
    // The finding was repeated at the reload.
    assert_eq!(agent.rules_fired(), ["cpu-drift"; 2]);
    agent.expect_refusal(|| is_refused(db.cgroup("vcpu0").set_cpus("3")));
}
