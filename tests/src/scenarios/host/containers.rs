//! Docker and Podman.

use std::fs;

use crate::harness::{
    Agent, Cgroup, Engine, Host, Node, SPIN, Spinner, check, expect_valid, intruders, is_refused,
    make_devices, sh, wait_until, write_cdi_devices,
};

scenarios![
    dockers_faults_are_found_repaired_and_refused[Host],
    podmans_faults_are_found_repaired_and_refused[Host, Long],
    dockers_life_is_silent[Host, Long],
    podmans_life_is_silent[Host],
    an_intruder_on_a_containers_cpu_is_named[Host, Long],
];

fn dockers_faults_are_found_repaired_and_refused() {
    Host::start("docker");
    faults_of(Engine::DOCKER);
}

fn podmans_faults_are_found_repaired_and_refused() {
    faults_of(Engine::PODMAN);
}

fn faults_of(engine: Engine) {
    make_devices();
    write_cdi_devices("lab.test/card", &[("one", &["/dev/lab/accel1"])]);
    let devices = "--device /dev/lab/accel0:/dev/accel --device lab.test/card=one";
    let db = engine.run("db", &format!("--cpuset-cpus 2-3 --cpuset-mems 1 {devices} {}", engine.exclusive()));
    let (web, _) = (engine.run("web", "--cpuset-cpus 0-1"), engine.run("tool", "--privileged"));
    let (db_name, web_name) = (engine.name("db"), engine.name("web"));

    let agent = Agent::start("");
    agent.expect_silence();
    assert!(Host::says("status").contains(&format!("{}: ", engine.0)));
    // crun keeps the process in a cgroup below the container's.
    for cgroup in [&Cgroup::existing(web.path.trim_end_matches("/container")), &web] {
        cgroup.set_cpus("0-2").unwrap();
    }
    let finding = agent.finding("cpu-double-pin", &web_name);
    finding.expect(&[
        ("other.name", &db_name),
        ("observed", "0-2"),
        ("expected", "0-1"),
        ("actor.name", "scenarios"),
    ]);
    finding.expect(&[("workload.authority", engine.0), ("workload.container", "web")]);
    expect_valid(&[finding]);
    assert_eq!(check("").0, 1);
    let explanation = Host::says("explain container db");
    assert!(
        explanation.contains(&format!("{db_name} 2-3 2-3 1 1"))
            && explanation.contains(&format!("In reach of {web_name}")),
        "{explanation}"
    );
    assert_eq!(check(&format!("--{} false", engine.0)).1.len(), 0);
    agent.stop();

    let agent = Agent::start("--mode repair");
    agent.finding("cpu-double-pin", &web_name).expect(&[("action", "repaired")]);
    assert_eq!(web.affinity(), "0-1");
    db.write("cpuset.mems", "0").unwrap();
    agent.finding("mems-drift", &db_name).expect(&[("action", "repaired")]);
    assert_eq!(db.read("cpuset.mems.effective"), "1");
    // systemd writes for the runtime too, but here somebody else has asked it.
    let scope = db.path.split('/').nth(2).unwrap();
    sh(&format!("systemctl set-property --runtime {scope} AllowedCPUs=3"));
    agent.record(&[("rule", "cpu-drift"), ("workload.name", &db_name), ("action", "repaired")]);
    db.wait_for_cpus("2-3");
    agent.stop();

    let agent = Agent::start("--mode enforce");
    agent.expect_refusal(|| is_refused(web.set_cpus("0-3")));
    for node in ["/dev/lab/accel0", "/dev/lab/accel1"] {
        agent.expect_refusal(|| engine.open_device("tool", node).was_refused());
    }
    agent.finding("device-foreign", &engine.name("tool")).expect(&[("other.name", &db_name)]);
    assert_eq!(["/dev/accel", "/dev/lab/accel1"].map(|node| engine.open_device("db", node).code), [0, 0]);
    engine.sh("exec db rm /dev/accel");
    agent.finding("device-missing", &db_name);

    // Each of these holds what the engine says, so neither is moved.
    let rival = engine.run("rival", "--cpuset-cpus 3 --device /dev/lab/accel1");
    let conflicts = ["3", "/dev/lab/accel1"].map(|what| {
        agent.record(&[
            ("rule", "ledger-conflict"),
            ("observed", what),
            ("workload.name", &db_name),
            ("other.name", &engine.name("rival")),
        ])
    });
    assert_eq!([db.affinity(), rival.affinity()], ["2-3", "3"]);
    engine.sh("rm --force rival");
    conflicts.iter().for_each(|conflict| drop(agent.resolution(conflict)));

    let record = engine.record("web");
    let content = fs::read(&record).unwrap();
    fs::write(&record, &content[..40]).unwrap();
    let finding = agent.record(&[("rule", "ledger-unusable"), ("state", "open")]);
    assert!(finding.text("message").contains(&record) && finding.text("message").contains("cut off"));
    assert!(Host::says("doctor").contains(&format!("MISSING {} {record}", engine.0)));
    agent.expect_refusal(|| is_refused(db.set_cpus("0-3")));
    fs::write(&record, content).unwrap();
    agent.resolution(&finding);
}

fn dockers_life_is_silent() {
    let engine = Engine::DOCKER;
    if Node::reboots() == 0 {
        sh("mkdir -p /etc/allocguard && echo \"mode = 'enforce'\" >/etc/allocguard/config.toml");
        Agent::install_unit();
        sh("systemctl start allocguard");
        let agent = Agent::of_unit();
        // Its socket would start it.
        sh("touch /etc/lab/docker && allocguard doctor >/dev/null; allocguard check; true");
        assert_eq!(
            sh("systemctl show --value --property ActiveState docker.socket docker.service"),
            "active\n\ninactive"
        );
        Host::start("docker");
        churn(engine);
        sh("systemctl restart docker");
        engine.sh("update --cpuset-cpus 1 web");
        sh("systemctl stop docker.socket docker");
        Host::expect_silence_until_a_repair(
            &agent,
            &Cgroup::existing(&sh(
                "allocguard explain container db --output json | grep -o '/system.slice/docker-[0-9a-f]*.scope' | head -n 1",
            )),
            "runc",
        );
        // Left open, this finding would be resolved after the reboot, and pass for the next one.
        agent.record(&[("actor.name", "runc"), ("state", "resolved")]);
        sh("systemctl start docker && docker update --restart always db web && sync");
        Agent::forget_earlier_runs();
        return Node::reboot();
    }
    let agent = Agent::of_unit();
    Host::start("docker");
    wait_until("the containers", || engine.sh("ps --quiet").lines().count() == 2);
    Host::expect_silence_until_a_repair(&agent, &engine.cgroup("db"), "runc");
}

fn podmans_life_is_silent() {
    let (engine, agent) = (Engine::PODMAN, Agent::start("--mode enforce"));
    churn(engine);
    Host::expect_silence_until_a_repair(&agent, &engine.cgroup("db"), "crun");
    assert!(Host::says("doctor").contains("ok podman root's containers'"));
    engine.sh("rm --force --all");
    wait_until("Podman to be absent", || !Host::says("status").contains("podman"));
}

/// Leaves `db` with CPU 3 alone, and `web` on shared ones.
fn churn(engine: Engine) {
    Node::install_devices();
    let shared = "--cpuset-cpus 0-1 --device /dev/lab/accel1";
    engine.run("db", &format!("--cpuset-cpus 2-3 --device /dev/lab/accel0 {}", engine.exclusive()));
    // Nothing was promised that these would break.
    let _all = [("web", shared), ("twin", shared), ("free", "--privileged")]
        .map(|(name, options)| engine.run(name, options));
    let opens = [("db", "0"), ("web", "1"), ("twin", "1"), ("free", "1")];
    assert_eq!(
        opens.map(|(name, unit)| engine.open_device(name, &format!("/dev/lab/accel{unit}")).code),
        [0; 4]
    );
    for change in [
        "update --cpuset-cpus 3 db",
        "update --cpuset-cpus 0-2 --cpuset-mems 0 web",
        "update --cpuset-cpus 1 free",
    ] {
        engine.sh(change);
    }
    assert_eq!(["db", "web", "free"].map(|name| engine.cgroup(name).affinity()), ["3", "0-2", "1"]);
    // This takes the pin back.
    engine.sh("update --cpuset-cpus 0-3 free");
    sh("systemctl daemon-reload");
    for change in [
        "pause twin",
        "unpause twin",
        "rename twin other",
        "restart db",
        "stop web",
        "start web",
        "rm --force other free",
    ] {
        engine.sh(change);
    }
    engine.sh("run --rm --network none --cpuset-cpus 1 lab.test/busybox:1 true");
    assert_eq!(engine.open_device("db", "/dev/lab/accel0").code, 0);
}

fn an_intruder_on_a_containers_cpu_is_named() {
    let engine = Engine::PODMAN;
    engine.run("dpdk", &format!("--cpuset-cpus 3 {}", engine.exclusive()));
    engine.run("free", "");
    let agent = Agent::start("");
    engine.sh(&format!("exec --detach dpdk sh -c '{SPIN}'"));
    let spinner = Spinner::start(&Cgroup::existing("/system.slice/lab.service"), "backup", "3");
    agent.record(&[("rule", "cpu-intruded"), ("other.name", "podman/dpdk"), ("actor.name", "backup")]);
    assert!(intruders("container dpdk")[0].0.to_string().contains("backup"));
    drop(spinner);
    // A container without a pin may run anywhere, and is named when it does.
    engine.sh(&format!("exec --detach free taskset -c 3 sh -c '{SPIN}'"));
    agent.record(&[("rule", "cpu-intruded"), ("workload.name", "podman/free")]);
}
