//! Several authorities on one host.

use std::fs;

use crate::harness::{
    Agent, Cgroup, Domain, Engine, Host, SlurmJob, is_refused, make_devices, sh, wait_until,
};

scenarios![
    two_promises_of_one_cpu_or_device_are_a_conflict[Host, Long],
    beside_a_ledger_file_podman_is_only_watched_until_it_is_named[Host],
];

fn two_promises_of_one_cpu_or_device_are_a_conflict() {
    ["slurm", "libvirt"].into_iter().for_each(Host::start);
    let agent = Agent::start("--mode enforce");
    let job = SlurmJob::start("--gres gpu:1");
    let apart = Domain::start("apart", "3", Domain::EXCLUSIVE, "");
    Host::expect_silence_until_a_repair(&agent, &apart.cgroup("vcpu0"), "libvirtd");

    let (cpus, domain) = (job.cgroup.cpus(), Domain::start("db1", &job.cgroup.cpus(), Domain::EXCLUSIVE, ""));
    let conflict = agent.finding("ledger-conflict", &job.name());
    conflict.expect(&[("other.name", &domain.name("vcpu0")), ("observed", &cpus)]);
    assert!(["Slurm", "libvirt"].iter().all(|title| conflict.text("message").contains(title)));
    Engine::PODMAN.run("web", "--device /dev/tty20");
    agent.record(&[("rule", "ledger-conflict"), ("observed", "/dev/tty20"), ("other.name", "podman/web")]);
    assert!(job.run("dd if=/dev/tty20 count=0") && Engine::PODMAN.open_device("web", "/dev/tty20").code == 0);
    assert_eq!([job.cgroup.effective_cpus(), domain.affinity("vcpu0")], [&*cpus; 2]);
    assert_eq!(agent.repairs(), 1);
    job.cancel();
    agent.resolution(&conflict);
}

fn beside_a_ledger_file_podman_is_only_watched_until_it_is_named() {
    make_devices();
    let engine = Engine::PODMAN;
    let ledger = "[[workload]]\nname = 'dpdk'\ncgroup = '/dpdk'\ncpus = '3'\ndevices = ['/dev/lab/accel0']\n";
    fs::write("/tmp/ledger.toml", ledger).unwrap();
    fs::write("/tmp/config.toml", "mode = 'enforce'\nledger = '/tmp/ledger.toml'\n").unwrap();
    let dpdk = Cgroup::running("/dpdk", "3");
    let agent = Agent::start("--config /tmp/config.toml");
    let (web, _) = (engine.run("web", "--cpuset-cpus 1"), engine.run("tool", "--privileged"));
    wait_until("the status", || {
        Host::says("status").contains("in audit until it is named with --podman true")
    });
    agent.wait_until_armed();
    web.set_cpus("2").unwrap();
    agent.finding("cpu-drift", "podman/web").expect(&[("action", "would-refuse")]);
    assert_eq!(engine.open_device("tool", "/dev/lab/accel0").code, 0);
    agent.finding("device-foreign", "podman/tool");

    // Neither its conflict nor its broken record takes anything from the ledger file's guarding.
    engine.run("rival", &format!("--cpuset-cpus 3 --device /dev/lab/accel0 {}", engine.exclusive()));
    agent.record(&[("rule", "ledger-conflict"), ("observed", "3"), ("other.name", "podman/rival")]);
    fs::write(engine.record("tool"), "").unwrap();
    agent.record(&[("rule", "ledger-unusable")]);
    agent.expect_refusal(|| is_refused(dpdk.set_cpus("2")));
    assert_eq!(dpdk.open_device("/dev/lab/accel0").code, 0);
    assert_eq!(web.cpus(), "2");

    engine.sh("rm --force rival");
    sh("echo 'podman = true' >>/tmp/config.toml && allocguard reload");
    wait_until("the repair", || web.cpus() == "1");
    agent.expect_refusal(|| is_refused(web.set_cpus("2")));

    sh("sed -i s/true/false/ /tmp/config.toml && allocguard reload");
    wait_until("Podman to be ignored", || !Host::says("status").contains("podman"));
    web.set_cpus("2").unwrap();
}
