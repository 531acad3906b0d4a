//! What allocguard says about the next restart, held against a real kubelet's restart.

use std::fs;

use crate::harness::{Agent, Node, Pod, Record, check, replace_file, sh};

scenarios![
    a_flag_that_changes_the_cpu_policy_is_reported_until_it_has_taken[Node],
    each_forecast_of_a_restart_comes_true[UsualNode, Long],
    a_kubelet_does_not_restart_with_a_shared_cpu_offline[UsualNode, Long],
];

fn a_flag_that_changes_the_cpu_policy_is_reported_until_it_has_taken() {
    let agent = Agent::start("--mode enforce");
    sh("sed -i 's/$/ --cpu-manager-policy=none/' /etc/kubernetes/flags");
    let finding = agent.finding("config-drift", "");
    finding.expect(&[
        ("expected", "static"),
        ("observed", "none"),
        ("severity", "critical"),
        ("actor.name", "sed"),
    ]);
    assert!(
        finding.text("message").starts_with("--cpu-manager-policy is none in /etc/kubernetes/flags"),
        "{finding:?}"
    );
    assert!(!Node::try_restart());
    sh("systemctl stop kubelet; mv /run/allocguard/starts.json /tmp");
    assert_eq!(check("").1[0].text("observed"), "none", "the unit alone shows it");
    sh("rm /var/lib/kubelet/cpu_manager_state");
    assert!(Node::try_restart());
    agent.resolution(&finding);
    assert_eq!(check("").0, 0);
    assert_eq!(agent.all(&[("rule", "config-drift"), ("state", "open"), ("severity", "critical")]).len(), 1);
}

fn each_forecast_of_a_restart_comes_true() {
    Node::configure("memoryManagerPolicy: Static\nreservedMemory: [{numaNode: 0, limits: {memory: 10Mi}}]");
    sh("rm /var/lib/kubelet/memory_manager_state");
    assert!(Node::try_restart());
    let _agent = Agent::start("");
    assert_eq!(Pod::exclusive("app", 2).start().cgroup.cpus(), "2-3");
    let (good, mut mistakes) = (fs::read_to_string(Node::CONFIG).unwrap(), Vec::new());
    for edit in [
        "reservedSystemCPUs: 0",
        "reservedSystemCPUs: 0-2",
        "reservedSystemCPUs: '9'",
        "reservedSystemCPUs: ''",
        "cpuManagerPolicyOptions: {full-pcpus-only: true}",
        "cpuManagerPolicyOptions: {strict-cpu-reservation: 'true'}",
        "kubeReserved: {memory: 1Mi}",
        "reservedMemory: [{numaNode: 1, limits: {memory: 10Mi}}]",
        "memoryManagerPolicy: None",
        "topologyManagerScope: Pod",
        "a: b: c",
        "reservedSystemCPUs: 0,1",
        "cpuManagerPolicyOptions: {full-pcpus-only: 'True'}",
    ] {
        replace_file(Node::CONFIG, &format!("{good}{edit}\n"));
        let drifts: Vec<Record> =
            check("").1.into_iter().filter(|one| one.text("rule") == "config-drift").collect();
        let foresees_failure = drifts.iter().any(|one| one.text("severity") == "critical");
        if drifts.is_empty() || foresees_failure == Node::try_restart() {
            mistakes.push((edit, drifts));
        }
    }
    assert!(mistakes.is_empty(), "{mistakes:#?}");
}

fn a_kubelet_does_not_restart_with_a_shared_cpu_offline() {
    let agent = Agent::start("");
    agent.expect_silence();
    sh("echo 0 > /sys/devices/system/cpu/cpu1/online");
    let finding = agent.finding("config-drift", "");
    finding.expect(&[("severity", "critical")]);
    assert!(finding.text("message").contains("CPUs 1, which are not online"), "{finding:?}");
    assert!(!Node::try_restart());
    assert!(sh("journalctl -u kubelet -o cat").contains("match with CPUs in state"));

    sh("echo 1 > /sys/devices/system/cpu/cpu1/online");
    agent.resolution(&finding);
    assert!(Node::try_restart());
    assert_eq!(agent.rules_fired(), ["config-drift"]);
}
