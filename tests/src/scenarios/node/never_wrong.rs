//! Whatever a healthy node goes through causes no refusal, no repair and no finding.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::harness::{Agent, Cgroup, Container, Node, Pod, check, is_refused, sh, try_sh, wait_until};

scenarios![
    restarts_reloads_and_init_containers[Node, Long],
    a_stopped_or_dead_agent_blocks_nothing[Node, Long],
    a_starved_agent_blocks_nothing[UsualNode, Long],
    a_full_disk_under_the_checkpoint[UsualNode, Long],
    a_busy_node_is_patrolled[UsualNode, Long],
    half_an_hour_of_churn[UsualNode, Long],
];

#[track_caller]
fn expect_no_refusal() {
    assert_eq!(try_sh("journalctl --no-pager | grep -i 'cpuset.*not permitted'").stdout, "");
}

fn restarts_reloads_and_init_containers() {
    let agent = Agent::start("--mode enforce");
    let web = Pod::shared("web").start();
    let app = Pod::exclusive("app", 1).with_helpers(!Node::is_old()).start();
    Node::wait_for_pool(&web, &agent);
    let app = app.crash();
    sh("systemctl daemon-reload && systemctl restart containerd kubelet");
    let other = Pod::exclusive("other", 1).start();
    Node::wait_for_pool(&web, &agent);
    agent.expect_silence();
    agent.stop();

    let agent = Agent::start("--mode enforce");
    app.delete();
    other.delete();
    web.wait_for_cpus("0-3");
    assert_eq!(check("").0, 0);
    agent.expect_silence();
    expect_no_refusal();
}

fn a_stopped_or_dead_agent_blocks_nothing() {
    let web = Pod::shared("web").start();
    let agent = Agent::start("--mode enforce");
    agent.wait_until_armed();
    agent.signal(Signal::SIGSTOP);
    let first = Pod::exclusive("first", 2).start();
    web.wait_for_cpus(&Node::pool());
    let second = Pod::exclusive("second", 1).start();
    web.wait_for_cpus("0");
    agent.signal(Signal::SIGCONT);
    agent.wait_until_armed();
    agent.expect_silence();

    agent.kill();
    assert!(is_refused(first.cgroup.set_cpus("0-3")));
    first.delete();
    second.delete();
    web.wait_for_cpus("0-3");
    let agent = Agent::start("--mode enforce");
    assert!(agent.rules_fired().len() <= 1, "only the test's own write was refused");
    expect_no_refusal();
}

fn a_starved_agent_blocks_nothing() {
    Node::start_device_plugin();
    let web = Pod::shared("web").start();
    let agent = Agent::start("--mode enforce");
    agent.wait_until_armed();
    // A thousandth of a CPU, the least that the kernel gives.
    let cage = Cgroup::create("/cage");
    cage.write("cpu.max", "1000 1000000").unwrap();
    cage.write("cgroup.procs", &agent.pid().to_string()).unwrap();
    for name in ["first", "second"] {
        let pod = Pod::exclusive(name, 2).with_device().start();
        assert_eq!(pod.open_device("/dev/accel").code, 0);
        web.wait_for_cpus(&Node::pool());
        pod.delete();
    }
    assert!(!cage.read("cpu.stat").contains("nr_throttled 0"));
    cage.write("cpu.max", "max").unwrap();
    web.wait_for_cpus("0-3");
    agent.expect_silence();
    expect_no_refusal();
}

/// The pods' own folders are elsewhere, so that only the checkpoints are affected.
fn a_full_disk_under_the_checkpoint() {
    sh(
        "systemctl stop kubelet && cd /var/lib && mv kubelet real && mkdir kubelet && mount -t tmpfs -o size=1m none kubelet",
    );
    sh(
        "mkdir /var/lib/kubelet/pods && mount --bind /var/lib/real/pods /var/lib/kubelet/pods && systemctl start kubelet",
    );
    let web = Pod::shared("web").start();
    let first = Pod::exclusive("first", 2).start();
    let agent = Agent::start("--mode enforce");
    web.wait_for_cpus(&Node::pool());
    try_sh("cat /dev/zero > /var/lib/kubelet/filler");

    first.delete();
    web.wait_for_cpus("0-3");
    assert_ne!(Node::pool(), "0-3", "the release was not saved");
    agent.expect_silence();

    // The kubelet starts no pod until it can save again. Its next save then skips a pool.
    sh("rm /var/lib/kubelet/filler");
    let _second = Pod::exclusive("second", 1).start();
    Node::wait_for_pool(&web, &agent);
    agent.expect_silence();
    expect_no_refusal();
}

fn a_busy_node_is_patrolled() {
    Node::install_devices();
    Node::run_plugin("accel");
    let names: Vec<_> = (0..10).map(|number| format!("web{number}")).collect();
    names.iter().for_each(|name| Pod::shared(name).submit());
    let owner = Pod::shared("owner").with_device().start();
    let webs: Vec<_> = names.iter().map(|name| Container::wait_for(name)).collect();
    let agent = Agent::start("--mode enforce");
    assert!(agent.get("/metrics").contains("allocguard_workloads 22\n"));

    let dpdk = Pod::exclusive("dpdk", 2).start();
    sh("systemctl restart kubelet");
    Node::wait_out_grace();
    agent.expect_silence();
    expect_no_refusal();
    agent.expect_refusal(|| is_refused(webs[0].cgroup.set_cpus("0-3")));
    agent.finding("cpu-double-pin", &webs[0].name()).expect(&[("other.name", &dpdk.name())]);

    // No hook sees this, so it is a patrol that finds it.
    assert_eq!(owner.exec("rm /dev/accel").code, 0);
    agent.finding("device-missing", &owner.name());
}

fn half_an_hour_of_churn() {
    Node::start_device_plugin();
    let web = Pod::shared("web").start();
    let mut agent = Agent::start("--mode enforce");
    let end = Instant::now() + Duration::from_secs(30 * 60);
    let mut round = 0;
    while Instant::now() < end {
        round += 1;
        let names = ["a", "b", "s"].map(|kind| format!("{kind}{round}"));
        // The node has three CPUs to give, and an init container may keep one of its own.
        let first = if round % 3 == 0 {
            Pod::exclusive(&names[0], 1).with_helpers(true)
        } else {
            Pod::exclusive(&names[0], 2)
        };
        first.with_device().submit();
        Pod::shared(&names[2]).privileged().submit();
        Pod::exclusive(&names[1], 1).submit();
        if round % 4 == 0 {
            agent.signal(Signal::SIGSTOP);
        }
        let [a, b, s] = names.map(|name| Container::wait_for(&name));
        agent.signal(Signal::SIGCONT);
        assert_eq!(a.open_device("/dev/accel").code, 0);
        let b = if round % 2 == 0 { b.crash() } else { b };
        [a, b, s].into_iter().for_each(Container::delete);
        wait_until("the kubelet to release the CPUs", || Node::pool() == "0-3");
        agent.expect_silence();
        match round % 5 {
            1 => drop(sh("systemctl daemon-reload")),
            2 => drop(sh("systemctl restart containerd")),
            3 => {
                agent.kill();
                agent = Agent::start("--mode enforce");
            }
            _ => {}
        }
    }
    web.wait_for_cpus("0-3");
    agent.expect_silence();
    expect_no_refusal();
    println!("{round} rounds of three pods each");
}
