//! What `cargo xtask demo` shows. It checks each step, so it is a test as well.

use crate::harness::{Agent, Container, Node, Pod, Ran, Record, Spinner, affinity, sh, try_sh};

fn say(text: &str) {
    println!("\n\x1b[1m{text}\x1b[0m");
}

fn show(command: &str) -> Ran {
    let ran = try_sh(command);
    println!("  $ {command}");
    ran.stdout.lines().chain(ran.stderr.lines()).for_each(|line| println!("    {line}"));
    ran
}

fn report(finding: &Record) {
    let [rule, state, action, message] =
        ["rule", "state", "action", "message"].map(|field| finding.text(field));
    println!("  \x1b[33m{rule} {state}, action {action}:\x1b[0m {message}");
}

/// A write or an open is judged at once, so there is nothing more to wait for.
#[track_caller]
fn found(agent: &Agent, rule: &str, container: &Container) -> Record {
    agent.catch_up();
    let finding = agent.all(&[("rule", rule), ("state", "open"), ("workload.name", &container.name())]).pop();
    let finding =
        finding.unwrap_or_else(|| panic!("the agent has reported no {rule} of {}", container.name()));
    report(&finding);
    finding
}

fn widen(container: &Container) -> Ran {
    let link = "/tmp/web-cgroup";
    sh(&format!("ln -sfn {} {link}", container.cgroup.directory().display()));
    show(&format!("/bin/echo 0-3 > {link}/cpuset.cpus"))
}

fn open(container: &Container, device: &str) -> Ran {
    let ran = container.open_device(device);
    println!(
        "  {}$ dd if={device} count=0\n    {}",
        container.name(),
        ran.stderr.lines().next().unwrap_or_default()
    );
    ran
}

pub fn run() {
    say("1/8 Starting allocguard in audit mode, and a device plugin");
    let agent = Agent::start("");
    Node::start_device_plugin();
    say(
        "2/8 Starting two pods: dpdk gets two exclusive CPUs and a device, web is privileged and gets neither",
    );
    let dpdk = Pod::exclusive("dpdk", 2).with_device().start();
    let web = Pod::shared("web").privileged().start();
    let (device, pool) = (dpdk.host_device(), Node::pool());
    println!("  dpdk has CPUs {} and {device}; web shares {pool}", dpdk.cgroup.cpus());
    assert_eq!(show("allocguard check").code, 0);
    agent.expect_silence();

    say("3/8 Something widens web onto dpdk's CPUs. The kubelet never looks");
    widen(&web);
    let double_pin = found(&agent, "cpu-double-pin", &web);
    double_pin.expect(&[("actor.executable", "/usr/bin/echo")]);
    // The kubelet updates each new container once, whatever it holds, and that can come just now.
    if show("allocguard check").code != 1 {
        assert_eq!(web.affinity(), pool, "`allocguard check` has missed the fault");
        println!("  The kubelet's first update of web has undone that by chance. It sends no other.");
    }
    web.cgroup.set_cpus(&pool).unwrap();
    report(&agent.resolution(&double_pin));

    say("4/8 web opens dpdk's device, as any privileged pod can");
    open(&web, &device);
    found(&agent, "device-foreign", &web);

    say("5/8 Restarting allocguard with --mode enforce, and trying both again");
    agent.stop();
    let agent = Agent::start("--mode enforce");

    agent.expect_refusal(|| widen(&web).was_refused());
    found(&agent, "cpu-double-pin", &web);
    agent.expect_refusal(|| open(&web, &device).was_refused());
    found(&agent, "device-foreign", &web);
    println!("  The owner is not affected:");
    assert_eq!(open(&dpdk, "/dev/accel").code, 0);

    say("6/8 The device's node disappears from the host");
    show(&format!("mv {device} /dev/lab/gone"));
    let missing = agent.finding("device-missing", &dpdk.name());
    report(&missing);
    show(&format!("mv /dev/lab/gone {device}"));
    report(&agent.resolution(&missing));

    say("7/8 dpdk begins to poll, and a busy host service lands on its CPU. No cpuset is wrong");
    let cpu = dpdk.affinity().split([',', '-']).next().unwrap().to_owned();
    let poller = Spinner::start(&dpdk.cgroup, "poller", &cpu);
    show(&format!("systemd-run --collect --unit backup -p CPUAffinity={cpu} md5sum /dev/zero"));
    let intruded =
        agent.record(&[("rule", "cpu-intruded"), ("actor.cgroup", "/system.slice/backup.service")]);
    report(&intruded);
    show("allocguard top --once");

    say("8/8 Restarting allocguard with --fence true");
    agent.stop();
    let agent = Agent::start("--mode enforce --fence true");
    println!(
        "  {}",
        agent.record(&[("event", "fence-write"), ("file", "AllowedCPUs of system.slice")]).text("message")
    );
    let pid = intruded.text("actor.pid");
    show(&format!("taskset -cp {pid}"));
    assert_eq!(affinity(pid.parse().unwrap()), pool);
    sh("systemctl stop backup");
    drop(poller);
    say("Done. The agent's records are in /tmp/records.jsonl on the node.");
    // It keeps running, for `--shell`.
    std::mem::forget(agent);
}

/// For `cargo xtask picture`.
pub fn picture() {
    let agent = Agent::start("");
    Node::start_device_plugin();
    let _dpdk = Pod::exclusive("dpdk", 2).with_device().start();
    let (_db, web) = (Pod::exclusive("db", 1).start(), Pod::shared("web").start());
    web.wait_for_first_update();
    Node::wait_for_pool(&web, &agent);
    sh(&format!("/bin/echo 0,3 > {}", web.cgroup.file("cpuset.cpus")));
    agent.finding("cpu-double-pin", &web.name());
    println!("{}", sh("allocguard status --color always"));
}
