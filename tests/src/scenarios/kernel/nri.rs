//! NRI connections. A listener that reads and never answers stands in for the runtime.

use crate::harness::{Agent, Bench, Cgroup, FakeKubelet, NRI_SOCKET, Plugin, check, sh, try_sh, wait_until};

scenarios![
    a_second_registration_is_named_and_other_connections_are_silent,
    the_hook_on_sends_waits_for_an_nri_socket_and_has_a_switch,
    a_duplicate_that_is_older_than_the_agent,
    enforce_keeps_one_connection_of_a_plugin_that_multiplies,
    a_short_overlap_and_the_switch_leave_both_connections,
    enforce_gives_up_on_a_plugin_whose_retries_keep_growing,
    a_dropped_plugin_is_lost_with_the_containers_that_missed_it,
    cpusets_that_an_nri_plugin_owns_are_not_judged,
];

const A: &str = "lab/a/main";
const S: &str = "lab/s/main";

fn runtime() -> (Plugin, Cgroup) {
    let cgroup = Cgroup::create("/runtime");
    sh("mkdir -p /run/nri");
    (Plugin::start(&cgroup, &format!("runtime {NRI_SOCKET}")), cgroup)
}

/// Waits for something that needs the connections' names. `None` if the kernel has skipped a hook that reads them.
#[track_caller]
fn wait_unless_skipped(agent: &Agent, what: &str, holds: impl Fn() -> bool) -> Option<()> {
    let skips = |program| agent.metric(&format!(r#"allocguard_hook_skips_total{{program="{program}"}}"#));
    wait_until(what, || holds() || skips("nri_connected").max(skips("nri_sent")) > Some(0));
    holds().then_some(())
}

/// Under `PREEMPT_RT`, about one in a hundred plugins that connect several times at once loses a name.
fn repeat_if_skipped(attempt: fn() -> Option<()>) {
    let skipped = (0..3).take_while(|_| attempt().is_none()).inspect(|_| println!("A hook was skipped."));
    assert!(skipped.count() < 3, "a hook was skipped in each attempt");
}

#[track_caller]
fn registrations(agent: &Agent, count: usize) -> Option<()> {
    wait_unless_skipped(agent, "the registrations", || {
        agent.all(&[("event", "nri-registered")]).len() == count
    })
}

fn a_second_registration_is_named_and_other_connections_are_silent() {
    repeat_if_skipped(|| {
        let (_kubelet, a, s) = FakeKubelet::start();
        let _runtime = runtime();
        let agent = Agent::start("");
        let first = Plugin::nri(&a, "give-up", "00-nri/nri.sock 00-other 10-other");
        registrations(&agent, 3)?;
        drop(first);
        let first = Plugin::nri(&a, "give-up", "00-nri/nri.sock 00-other 10-other");
        registrations(&agent, 6)?;
        assert_eq!(check("").0, 0);
        agent.expect_silence();

        // It reaches the socket under another name, as koordlet does.
        let script = "mount --bind /run/nri /dev/lab && exec socket-plugin nri /dev/lab/nri.sock give-up 00-nri/nri.sock";
        let second = Plugin::run(&s, &format!("exec unshare -m -n sh -c '{script}'"));
        let finding = agent.finding("nri-duplicate", S);
        finding.expect(&[
            ("other.name", A),
            ("actor.pid", &second.pid()),
            ("severity", "critical"),
            ("action", "would-repair"),
        ]);
        assert!(
            finding.text("message").contains("00-nri/nri.sock")
                && finding.text("message").contains(&first.pid())
        );
        assert!(
            check("").1[0].text("message").contains("00-nri/nri.sock"),
            "check learns the names from the agent"
        );
        drop(second);
        agent.resolution(&finding);
        Some(())
    });
}

fn the_hook_on_sends_waits_for_an_nri_socket_and_has_a_switch() {
    repeat_if_skipped(|| {
        Bench::empty();
        let is_hooked = || !try_sh("find /sys/fs/bpf -name nri_sent").stdout.is_empty();
        let agent = Agent::start("");
        assert!(!is_hooked());
        // In a folder that no setting names.
        let cgroup = Cgroup::create("/runtime");
        let _runtime =
            Plugin::run(&cgroup, "mkdir -p /run/lab && exec socket-plugin runtime /run/lab/nri.sock");
        agent.record(&[("coverage.nri-registrations.status", "proven")]);
        let _plugin = Plugin::start(&cgroup, "nri /run/lab/nri.sock give-up 00-a 00-a");
        registrations(&agent, 2)?;
        agent.record(&[("rule", "nri-duplicate"), ("severity", "critical"), ("workload.name", "/runtime")]);
        assert!(is_hooked());
        agent.stop();
        let _agent = Agent::start("--watch-nri false");
        assert!(!is_hooked());
        Some(())
    });
}

fn a_duplicate_that_is_older_than_the_agent() {
    let (_kubelet, a, s) = FakeKubelet::start();
    let _runtime = runtime();
    let _others = [Plugin::nri(&s, "give-up", "10-one"), Plugin::nri(&s, "give-up", "20-two")];
    assert_eq!(check("").0, 0);
    let plugin = Plugin::nri(&a, "give-up", "00-a 00-a");
    wait_until("both connections", || plugin.sockets() == 2);
    let (code, findings) = check("");
    assert_eq!((code, findings.len()), (1, 1));
    let agent = Agent::start("--mode enforce");
    for finding in [&findings[0], &agent.finding("nri-duplicate", A)] {
        finding.expect(&[("observed", "2 connections"), ("severity", "warning"), ("action", "none")]);
        assert!(finding.text("message").contains("did not see under which names"));
    }
}

fn enforce_keeps_one_connection_of_a_plugin_that_multiplies() {
    repeat_if_skipped(|| {
        let (_kubelet, a, _s) = FakeKubelet::start();
        let (runtime, cgroup) = runtime();
        let agent = Agent::start("--mode enforce");
        let plugin = Plugin::nri(&a, "multiply", "00-a 00-a");
        registrations(&agent, 2)?;
        let finding = agent.finding("nri-duplicate", A);
        agent.resolution(&finding).expect(&[("action", "repaired")]);
        plugin.wait_for("not permitted", 4);
        assert_eq!((plugin.count("closed"), agent.all(&[("event", "nri-registered")]).len()), (1, 2));

        // With its one connection gone, the plugin must get through, though no agent runs.
        agent.kill();
        // A dying runtime could still take a connection, whose close would add a retry loop.
        std::fs::remove_file(NRI_SOCKET).unwrap();
        drop(runtime);
        let runtime = Plugin::start(&cgroup, &format!("runtime {NRI_SOCKET}"));
        wait_until("all four retry loops to connect", || runtime.sockets() == 5);
        let agent = Agent::start("--mode enforce");
        wait_unless_skipped(&agent, "the next agent to keep one", || runtime.sockets() == 2)?;
        wait_until("its records", || agent.all(&[("event", "nri-ended")]).len() == 3);
        Some(())
    });
}

fn a_short_overlap_and_the_switch_leave_both_connections() {
    repeat_if_skipped(|| {
        let (_kubelet, a, s) = FakeKubelet::start();
        let _runtime = runtime();
        let agent = Agent::start("--mode enforce");
        let old = Plugin::nri(&a, "give-up", "00-a");
        registrations(&agent, 1)?;
        let new = Plugin::nri(&s, "give-up", "00-a");
        let finding = agent.finding("nri-duplicate", S);
        drop(old);
        agent.resolution(&finding).expect(&[("action", "none")]);
        agent.stop();

        let agent = Agent::start("--mode enforce --end-nri-duplicates false --plugin-grace 8s");
        let (second, clock) = (Plugin::nri(&a, "give-up", "00-a"), Plugin::nri(&a, "give-up", "99-clock"));
        registrations(&agent, 3)?;
        drop(clock);
        agent.record(&[("rule", "plugin-lost"), ("observed", "99-clock")]);
        assert_eq!([&new, &second].map(|plugin| plugin.count("closed")), [0, 0]);
        Some(())
    });
}

fn enforce_gives_up_on_a_plugin_whose_retries_keep_growing() {
    repeat_if_skipped(|| {
        let (_kubelet, a, _s) = FakeKubelet::start();
        let _runtime = runtime();
        let agent = Agent::start("--mode enforce");
        let plugin = Plugin::nri(&a, "explode", "00-a 00-a");
        wait_unless_skipped(&agent, "the duplicate", || {
            agent.all(&[("event", "nri-registered")]).len() >= 2
        })?;
        wait_until("the agent to give up", || {
            agent
                .all(&[("rule", "nri-duplicate")])
                .iter()
                .any(|one| one.text("message").contains("has stopped ending"))
        });
        assert!(plugin.sockets() > 1 && agent.all(&[("event", "nri-ended")]).len() <= 3);
        Some(())
    });
}

fn a_dropped_plugin_is_lost_with_the_containers_that_missed_it() {
    let (mut kubelet, a, _s) = FakeKubelet::start();
    let (runtime, cgroup) = runtime();
    let agent = Agent::start("--plugin-grace 3s");
    let plugin = Plugin::nri(&a, "give-up", "00-pinner");
    registrations(&agent, 1).unwrap();
    drop(runtime);
    plugin.wait_for("closed", 1);
    agent.expect_lasting_silence();

    let _runtime = Plugin::start(&cgroup, &format!("runtime {NRI_SOCKET}"));
    let (_pinned, _unpinned) = (kubelet.container("c", "main", "0-1"), kubelet.container("b", "main", ""));
    let lost = agent.finding("plugin-lost", A);
    lost.expect(&[("observed", "00-pinner")]);
    agent.finding("plugin-lost", "lab/b/main").expect(&[("observed", "0-3")]);
    agent.finding("cpu-double-pin", "lab/b/main").expect(&[("other.name", A)]);
    assert!(
        agent.all(&[("workload.name", "lab/c/main")]).iter().all(|record| record.text("type") == "event")
    );
    let _again = Plugin::nri(&a, "give-up", "00-pinner");
    agent.resolution(&lost);
}

fn cpusets_that_an_nri_plugin_owns_are_not_judged() {
    for name in ["90-resource-manager", "50-unheard-of"] {
        let (mut kubelet, a, s) = FakeKubelet::start();
        let _runtime = runtime();
        let agent = Agent::start("--mode enforce");
        let _plugin = Plugin::nri(&a, "give-up", name);
        registrations(&agent, 1).unwrap();
        let mut placed = None;
        if name == "50-unheard-of" {
            assert!(
                crate::harness::is_refused(s.set_cpus("2")),
                "a plugin that places nothing changes nothing"
            );
            placed = Some(kubelet.container("b", "main", "3"));
        }
        agent.record(&[("event", "cpusets-unchecked")]);
        agent.catch_up();
        s.set_cpus("1-2").unwrap();
        assert!(agent.rules_fired().len() <= 1 && s.cpus() == "1-2");
        let ran = try_sh("allocguard check --nri-policy false");
        assert!(ran.code == 2 && ran.stdout.contains("not checked: cpusets, since"), "{ran:?}");
        // A policy that allocguard knows should have a cache.
        let unusable = check("").1.iter().any(|finding| finding.text("rule") == "ledger-unusable");
        assert_eq!(unusable, name == "90-resource-manager");
        drop(placed);
    }
}
