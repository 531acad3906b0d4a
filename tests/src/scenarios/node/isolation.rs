//! A pod that polls on its exclusive CPU, and all that can take time from it.

use std::fs;

use crate::harness::{
    Agent, Cgroup, Container, Node, Pod, SPIN, Spinner, Storm, affinity, intruders, replace_file, run_time,
    sh, try_sh, wait_for, wait_until,
};

scenarios!(
    a_healthy_node_is_silent_and_a_busy_service_is_named_and_fenced_off[UsualNode],
    a_burst_of_short_commands_is_counted_and_a_trace_names_them[UsualNode, Long],
    another_pod_and_an_interrupt_storm_are_named[UsualNode, Long],
    a_pinned_service_has_its_siblings_fenced_and_limits_are_kept[UsualNode, Long],
    a_real_time_node_is_fenced_through_irqbalance[RealTimeNode, Long],
);

const FENCE: &str = "--mode repair --fence true";

/// Returns the pod and its CPU.
fn start_owner() -> (Container, String) {
    let owner = Pod::polling("dpdk").start();
    let cpu = owner.affinity();
    (owner, cpu)
}

/// Returns its process.
fn start_service(name: &str, cpus: &str, script: &str) -> u32 {
    sh(&format!("systemd-run --collect --unit {name} --property CPUAffinity={cpus} sh -c '{script}'"));
    wait_for("the service", || {
        sh(&format!("systemctl show --value --property MainPID {name}")).parse().ok().filter(|pid| *pid != 0)
    })
}

fn allowed_cpus(unit: &str) -> String {
    sh(&format!("systemctl show --value --property AllowedCPUs {unit}"))
}

fn has_cpu(list: &str, cpu: &str) -> bool {
    list.parse::<allocguard_core::model::CpuSet>().unwrap().contains(cpu.parse().unwrap())
}

fn wait_for_fence(agent: &Agent, file: &str) {
    agent.record(&[("event", "fence-write"), ("file", file)]);
}

fn a_healthy_node_is_silent_and_a_busy_service_is_named_and_fenced_off() {
    let agent = Agent::start("");
    let (owner, cpu) = start_owner();
    let shared = Pod::shared("web").start();
    agent.measure_for(20);
    agent.expect_silence();

    let hog = start_service("backup", &cpu, SPIN);
    let finding = agent.record(&[("rule", "cpu-intruded"), ("actor.pid", &hog.to_string())]);
    finding.expect(&[
        ("severity", "info"),
        ("other.name", &owner.name()),
        ("actor.cgroup", "/system.slice/backup.service"),
    ]);
    intruders("pod default/dpdk-lab")[0].expect(&[("of", "backup.service"), ("cpus", &cpu)]);
    agent.stop();

    let agent = Agent::start(FENCE);
    wait_for_fence(&agent, "AllowedCPUs of system.slice");
    let pool = Node::pool();
    assert_eq!(
        [affinity(hog), affinity(1), owner.affinity(), allowed_cpus("kubepods.slice")],
        [&pool, &pool, &cpu, ""]
    );
    sh("systemctl daemon-reload");
    let ran = run_time(hog);
    wait_until("the service to work on", || {
        assert_ne!(sh(&format!("cut -d ' ' -f 39 /proc/{hog}/stat")), cpu);
        run_time(hog) > ran + std::time::Duration::from_secs(2)
    });
    assert_eq!(agent.all(&[("event", "fence-declined")]).len(), 0);
    sh("systemctl stop backup");

    agent.kill();
    owner.delete();
    shared.wait_for_cpus("0-3");
    assert_eq!(affinity(1), pool);
    sh("allocguard unload");
    assert_eq!([affinity(1), affinity(std::process::id()), allowed_cpus("system.slice")], ["0-3", "0-3", ""]);
    assert_eq!(
        try_sh("find /run/systemd -name 50-AllowedCPUs.conf | grep -e /init -e /system.slice -e /user")
            .stdout,
        ""
    );
}

fn a_burst_of_short_commands_is_counted_and_a_trace_names_them() {
    let (owner, cpu) = start_owner();
    let burst = || {
        let job = "for file in $(seq 40); do md5sum /usr/bin/bash; done".replace('$', "$$");
        sh(&format!(
            "systemd-run --wait --collect --unit nightly --property CPUAffinity={cpu} sh -c '{job}'"
        ));
    };
    let agent = Agent::start("");
    agent.measure_for(1);
    let taken = || agent.stolen(&cpu, "unattributed") + agent.stolen(&cpu, "host");
    let before = taken();
    burst();
    wait_until("the time to be counted", || taken() > before + 0.5);
    agent.stop();

    let agent = Agent::start("--trace-intruders true");
    agent.measure_for(1);
    burst();
    let finding =
        agent.record(&[("rule", "cpu-intruded"), ("actor.cgroup", "/system.slice/nightly.service")]);
    finding.expect(&[("other.name", &owner.name())]);
    let commands = || intruders(&format!("cpu {cpu}")).into_iter().find(|one| one.text("name") == "md5sum");
    wait_for("all the commands", || commands().filter(|one| one.number("count") >= 40.0))
        .expect(&[("of", "nightly.service")]);
}

fn another_pod_and_an_interrupt_storm_are_named() {
    let (owner, cpu) = start_owner();
    let requests = serde_json::json!({"requests": {"cpu": "1"}});
    let other = Pod::shared("batch").with("resources", requests).start();
    other.wait_for_first_update();
    let agent = Agent::start("");
    other.cgroup.set_cpus(&cpu).unwrap();
    let work = Spinner::start(&other.cgroup, "encoder", &cpu);
    let finding = agent.finding("cpu-intruded", &other.name());
    finding.expect(&[("severity", "warning"), ("other.name", &owner.name()), ("actor.name", "encoder")]);
    drop(work);
    other.delete();
    agent.stop();

    // An emulated port cannot interrupt as often as a network card does.
    let agent = Agent::start("--intrusion-threshold 50ms");
    let _storm = Storm::start();
    sh(&format!("/bin/echo {cpu} > {}", Storm::AFFINITY));
    agent.record(&[("event", "work-steered"), ("observed", &cpu), ("actor.executable", "/usr/bin/echo")]);
    let is_storm = |one: &crate::harness::Record| one.text("message").starts_with("interrupt 4 (ttyS0) kept");
    wait_for("the storm's finding", || agent.all(&[("rule", "cpu-intruded")]).into_iter().find(is_storm));
    let storm =
        intruders(&format!("cpu {cpu}")).into_iter().find(|one| one.text("interrupt") == "4").unwrap();
    assert!(storm.number("count") <= Storm::count_on(&cpu) as f64, "{storm:?}");
}

fn a_pinned_service_has_its_siblings_fenced_and_limits_are_kept() {
    sh("systemctl stop kubelet; systemd-run --unit db --property AllowedCPUs=2-3 sleep inf");
    sh(
        "systemd-run --unit limited --property AllowedCPUs=1-2 sleep inf; systemd-run --unit apart --property AllowedCPUs=0 sleep inf",
    );
    let [db, limited] =
        ["db", "limited"].map(|name| Cgroup::existing(&format!("/system.slice/{name}.service")));
    let devices_before = try_sh("find /run/systemd -name '50-Device*'").stdout;
    let ledger = "[[workload]]\nunit = 'db.service'\ncpus = '2-3'\n";
    replace_file("/etc/ledger.toml", ledger);
    let agent = Agent::start(&format!("{FENCE} --ledger /etc/ledger.toml"));
    wait_for_fence(&agent, "AllowedCPUs of limited.service");
    assert_eq!(
        [db.affinity(), limited.affinity(), affinity(1), allowed_cpus("system.slice")],
        ["2-3", "1", "0-1", ""]
    );
    assert_eq!(agent.all(&[("file", "AllowedCPUs of apart.service")]).len(), 0);

    let late = start_service("late", "3", "exec sleep inf");
    wait_until("a new service to be fenced", || affinity(late) == "0-1");
    sh("systemctl set-property --runtime limited AllowedCPUs=0; allocguard disarm");
    assert_eq!(
        [allowed_cpus("limited"), allowed_cpus("containerd"), affinity(late), affinity(1)],
        ["0", "", "3", "0-3"]
    );
    agent.expect_silence();
    assert_eq!(try_sh("find /run/systemd -name '50-Device*'").stdout, devices_before);

    sh("allocguard arm");
    wait_until("the fence to be back", || affinity(1) == "0-1" && affinity(late) == "0-1");
    agent.kill();
    sh(
        "echo 0 | tee /sys/devices/system/cpu/cpu[23]/online; allocguard unload; echo 1 | tee /sys/devices/system/cpu/cpu[23]/online",
    );
    wait_until("the host to have all CPUs again", || affinity(1) == "0-3");
}

fn a_real_time_node_is_fenced_through_irqbalance() {
    assert!(sh("uname -v").contains("PREEMPT_RT"));
    let (_owner, cpu) = start_owner();
    let banned = if cpu == "3" { "2" } else { "3" };
    fs::write(
        "/etc/default/irqbalance",
        format!("IRQBALANCE_BANNED_CPULIST={banned}\nIRQBALANCE_ARGS=--interval=2\n"),
    )
    .unwrap();
    let remedy = || {
        let report: serde_json::Value =
            try_sh("allocguard check --isolation --output json").stdout.parse().unwrap();
        let remark =
            report["review"].as_array().unwrap().iter().find(|one| one["topic"] == "irqbalance").cloned();
        remark.map(|one| one["remedy"].to_string())
    };
    let agent = Agent::start("");
    let _storm = Storm::start();
    fs::write(Storm::AFFINITY, &cpu).unwrap();
    // Here the handler is a thread, whose time is measured.
    let is_storm = |one: &crate::harness::Record| one.text("message").starts_with("interrupt 4 (ttyS0) kept");
    wait_for("the storm's finding", || agent.all(&[("rule", "cpu-intruded")]).into_iter().find(is_storm));
    agent.stop();

    sh("touch /run/irqbalance-wanted; systemctl start irqbalance");
    let advised = wait_for("irqbalance to answer", remedy);
    let agent = Agent::start(FENCE);
    let ban = agent.record(&[("event", "fence-write"), ("file", "irqbalance's ban")]);
    ban.expect(&[("previous", banned)]);
    assert!(has_cpu(&ban.text("observed"), &cpu) && has_cpu(&ban.text("observed"), banned), "{ban:?}");
    wait_until("irqbalance to take the ban in", || remedy().is_none());
    let everywhere = || (0..4).map(|one| Storm::count_on(&one.to_string())).sum::<u64>();
    wait_until("the interrupt to land elsewhere", || {
        !has_cpu(&sh("cat /proc/irq/4/effective_affinity_list"), &cpu)
    });
    let (here, all) = (Storm::count_on(&cpu), everywhere());
    wait_until("more interrupts", || everywhere() > all + 5000);
    assert_eq!(Storm::count_on(&cpu), here);
    assert_eq!(agent.all(&[("event", "fence-declined")]).len(), 0);

    sh("allocguard disarm");
    assert_eq!(wait_for("the earlier ban", remedy), advised);
}
