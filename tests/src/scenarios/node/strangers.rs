//! What operators and their scripts do to a real node.

use allocguard_core::model::CpuSet;

use crate::harness::{Agent, Container, Node, Pod, Record, check, is_refused, sh, try_sh, wait_for};

scenarios![
    twenty_updates_through_the_runtime_do_not_pull_the_brake[Node, Long],
    a_kubelets_restart_excuses_no_script[Node, Long],
    a_limit_on_the_pods_slice_stays[UsualNode, Long],
    a_kubelet_that_loses_its_state_moves_an_owner[UsualNode, Long],
    disarm_keeps_what_it_cannot_undo[UsualNode, Long],
];

fn twenty_updates_through_the_runtime_do_not_pull_the_brake() {
    let dpdk = Pod::exclusive("dpdk", 2).start();
    let web = Pod::shared("web").with_containers(20).start();
    let find = |number| wait_for("a container", || Container::find_named("web", &format!("c{number}")));
    let (many, pool) = (Vec::from_iter((0..20).map(find)), Node::pool());
    many.iter().for_each(Container::wait_for_first_update);
    Node::wait_out_grace();
    for mode in ["repair", "enforce"] {
        let agent = Agent::start(&format!("--mode {mode} --action-limit 2"));
        // That waits for the grace of the agent's own start.
        wait_for("the first to be undone", || {
            web.update_as_crictl("0-3");
            agent.catch_up();
            agent.all(&[("other.name", &dpdk.name())]).pop()
        });
        for container in &many {
            container.update_as_crictl("0-3");
        }
        many.iter().for_each(|container| container.wait_for_cpus(&pool));
        for number in 0..20 {
            agent.finding("cpu-double-pin", &format!("default/web-lab/c{number}"));
        }
        assert!(!agent.rules_fired().contains(&"action-limit-reached".to_owned()));
        agent.stop();
    }
}

fn a_kubelets_restart_excuses_no_script() {
    let (dpdk, web) = (Pod::exclusive("dpdk", 2).start(), Pod::shared("web").start());
    let agent = Agent::start("--mode enforce");
    for restarts_kubelet in [false, true] {
        assert!(!restarts_kubelet || Node::try_restart());
        agent.expect_refusal(|| is_refused(web.cgroup.set_cpus("0-3")));
        let finding = agent.record(&[("state", "open"), ("action", "refused"), ("actor.name", "scenarios")]);
        agent.resolution(finding.expect(&[("workload.name", &web.name())]));
        assert_eq!(web.affinity(), Node::pool());
    }
    Node::wait_out_grace();
    assert!(agent.all(&[("state", "open")]).iter().all(|finding| finding.text("actor.name") == "scenarios"));
    assert_eq!(dpdk.affinity(), dpdk.cgroup.cpus());
}

fn a_limit_on_the_pods_slice_stays() {
    let agent = Agent::start("--mode enforce");
    let (web, dpdk) = (Pod::shared("web").start(), Pod::exclusive("dpdk", 2).start());
    sh("systemctl set-property --runtime kubepods.slice AllowedCPUs=1-3");
    assert_eq!(check("").0, 0);
    agent.expect_silence();
    assert_eq!(web.affinity(), Node::pool().trim_start_matches(['0', ',', '-']));

    Pod::exclusive("last", 1).start();
    let finding = agent.record(&[("workload.name", &web.name()), ("other.name", &dpdk.name())]);
    assert!(finding.text("message").contains("limit of 1-3 on /kubepods.slice"), "{finding:?}");
    assert_eq!(sh("systemctl show --value --property AllowedCPUs kubepods.slice"), "1-3");
}

fn a_kubelet_that_loses_its_state_moves_an_owner() {
    let (web, dpdk) = (Pod::shared("web").start(), Pod::exclusive("dpdk", 1).start());
    let (agent, first) = (Agent::start("--mode repair"), dpdk.affinity());
    Node::wait_out_grace();
    sh("systemctl stop kubelet && rm /var/lib/kubelet/cpu_manager_state");
    Node::configure(&format!("reservedSystemCPUs: \"{first}\""));
    assert!(Node::try_restart());
    let moved = wait_for("the owner to be moved", || Some(dpdk.affinity()).filter(|cpus| *cpus != first));
    agent.record(&[("rule", "entitlement-lost"), ("expected", &first), ("observed", &moved)]);
    web.wait_for_cpus(&Node::pool());
    agent.catch_up();
    // systemd's write is the one that moves it, and runc's follows.
    let own_move = agent
        .all(&[("event", "cpuset-write"), ("workload.name", &dpdk.name()), ("observed", &moved)])
        .remove(0);
    let seq = |record: &Record| record.text("seq").parse::<u64>().unwrap();
    let early = agent.all(&[("event", "pool-applied")]).into_iter().filter(|one| seq(one) < seq(&own_move));
    for narrowing in early {
        let cpus: CpuSet = narrowing.text("observed").parse().unwrap();
        assert!(!cpus.intersects(&first.parse().unwrap()), "{narrowing:?}");
    }
}

fn disarm_keeps_what_it_cannot_undo() {
    sh("systemctl stop kubelet");
    Node::configure("cpuManagerReconcilePeriod: 1h");
    assert!(Node::try_restart());
    let web = Pod::shared("web").start();
    let agent = Agent::start("--mode repair");
    Pod::exclusive("dpdk", 2).start();
    web.wait_for_cpus(&Node::pool());
    agent.kill();
    sh("systemctl stop containerd");
    let ran = try_sh("allocguard disarm");
    assert!(ran.code == 2 && ran.stderr.contains(&web.id), "{ran:?}");
    assert_eq!(web.affinity(), Node::pool());
    sh("systemctl start containerd && allocguard disarm");
    assert_eq!([web.affinity(), sh("cat /run/allocguard/narrowed.json")], ["0-3", "{}"]);
}
