//! The published topology, Events and the node's condition, in a real API server. The scenarios publish as an
//! exporter would, and bind pods as a scheduler would.

use serde_json::{Value, json};

use crate::harness::{Agent, Api, Container, Node, Pod, check, is_refused, make_devices, sh, wait_until};

scenarios![
    a_change_of_scope_is_followed_to_a_rejected_pod[UsualNode, Long],
    the_agent_guards_without_the_api_and_says_what_it_cannot_do[UsualNode, Long],
    pod_specs_show_a_missing_device_and_a_late_plugin[UsualNode, Long],
    a_late_agent_asks_the_kubelet_if_it_may[UsualNode, Long],
];

fn topology(scope: &str) -> Value {
    let zone = |node, allocatable| {
        let cpu = json!({"name": "cpu", "capacity": "2", "allocatable": allocatable, "available": "0"});
        json!({"name": format!("node-{node}"), "type": "Node", "resources": [cpu]})
    };
    let attributes = [("topologyManagerPolicy", "single-numa-node"), ("topologyManagerScope", scope)];
    json!({"attributes": attributes.map(|(name, value)| json!({"name": name, "value": value})), "zones": [zone(0, "1"), zone(1, "2")]})
}

fn wait_for_condition(api: &Api, expected: &str) {
    wait_until(&format!("the condition to be {expected}"), || api.condition() == expected);
}

fn a_change_of_scope_is_followed_to_a_rejected_pod() {
    Node::configure("topologyManagerPolicy: single-numa-node\ntopologyManagerScope: pod");
    let api = Api::start("static");
    api.define_topology("v1alpha2");
    api.publish_topology(
        "v1alpha2",
        json!({"topologyPolicies": ["SingleNUMANodePodLevel"], "zones": topology("")["zones"]}),
    );
    let agent = Agent::start(&format!("--topology-period 4s {}", Api::AGENT));
    // Container by container, its init container takes a CPU on the NUMA node that is too small for the rest.
    let pod = |name| Pod::exclusive(name, 2).with_helpers(false);
    let fits = api.run(&pod("fits"));
    api.publish_topology("v1alpha2", topology("pod"));
    api.force_delete("fits");
    wait_until("the pod to go", || !fits.cgroup.directory().exists());
    wait_for_condition(&api, "True AsPromised");
    agent.expect_silence();

    sh(&format!("sed -i 's/Scope: pod/Scope: container/' {}", Node::CONFIG));
    let drift = agent.finding("config-drift", "");
    drift.expect(&[("expected", "pod"), ("observed", "container"), ("actor.name", "sed")]);
    assert!(Node::try_restart());
    agent.resolution(&drift);
    let stale = agent.finding("topology-stale", "");
    stale.expect(&[("expected", "container"), ("observed", "pod")]);
    api.publish_topology("v1alpha2", topology("container"));
    agent.resolution(&stale);
    let (old, new) = ("single-numa-node with scope pod", "single-numa-node with scope container");
    agent.finding("topology-changed", "").expect(&[
        ("expected", old),
        ("observed", new),
        ("severity", "info"),
    ]);

    api.submit(&pod("rejected"), json!({}), json!({}));
    agent.finding("topology-stale", "default/rejected-lab").expect(&[("expected", new), ("observed", old)]);
    assert_eq!(agent.rules_fired(), ["config-drift", "topology-stale", "topology-changed", "topology-stale"]);
    wait_until("the pod's Event", || api.events().contains(r#""name":"rejected-lab."#));
    wait_for_condition(&api, "True AsPromised");
    let described = api.kubectl("describe node/lab pod/rejected-lab");
    for (words, lines) in [
        (["AllocationsIntact", "True", "AsPromised"], 1),
        (["Warning", "ConfigDrift", "topologyManagerScope is container"], 1),
        (["Normal", "TopologyChanged", "restart the scheduler"], 1),
        (["Warning", "TopologyStale", "was rejected with TopologyAffinityError"], 2),
    ] {
        let found = described.lines().filter(|line| words.iter().all(|word| line.contains(word)));
        assert_eq!(found.count(), lines, "{words:?} in {described}");
    }
    agent.stop();
    assert_eq!(api.condition(), "Unknown NotChecked");
}

fn the_agent_guards_without_the_api_and_says_what_it_cannot_do() {
    let api = Api::start("static");
    let (app, web) = (api.run(&Pod::exclusive("app", 2)), api.run(&Pod::shared("web")));
    let says = |agent: &Agent, words: [&str; 2]| {
        let is_it =
            |record: &crate::harness::Record| words.iter().all(|word| record.text("message").contains(word));
        wait_until(&format!("a record with {words:?}"), || {
            agent.all(&[("event", "setup-unchecked")]).iter().any(is_it)
        });
    };
    let guarding = || {
        let agent = Agent::start(&format!("--mode enforce {}", Api::AGENT));
        agent.expect_refusal(|| is_refused(web.cgroup.set_cpus("0-3")));
        agent.finding("cpu-double-pin", &web.name()).expect(&[("other.name", &app.name())]);
        agent
    };
    api.forbid_agent();
    let agent = guarding();
    for what in ["pods' specs", "published topology", "Events", "condition"] {
        says(&agent, [what, "403"]);
    }
    api.admit_agent();
    wait_until("the Events that waited", || api.events().matches(r#""reason":"CpuDoublePin""#).count() == 3);
    agent.stop();

    api.signal_server("STOP");
    let agent = guarding();
    says(&agent, ["pods' specs", "no answer"]);
    agent.stop();
    api.signal_server("CONT");

    let agent = Agent::start(Api::AGENT);
    says(&agent, ["published topology", "no NodeResourceTopology kind"]);
    web.cgroup.set_cpus("0-3").unwrap();
    wait_for_condition(&api, "False CpuDoublePin");
    web.cgroup.set_cpus(&Node::pool()).unwrap();
    wait_for_condition(&api, "True AsPromised");
    sh("systemctl stop kubelet");
    wait_for_condition(&api, "Unknown NotChecked");
}

fn pod_specs_show_a_missing_device_and_a_late_plugin() {
    let api = Api::start("static");
    make_devices();
    Node::run_plugin("accel");
    let pod = |name| Pod::shared(name).with_device();
    let first = api.run(&pod("first"));
    assert_eq!(check(Api::AGENT).0, 0);

    // No agent has seen the entry that goes.
    sh("systemctl stop kubelet; rm /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint");
    Node::stop_plugin("accel");
    assert!(Node::try_restart());
    api.run(&Pod::shared("web"));
    Node::run_plugin("accel");
    assert_eq!(Container::find("first").map(|found| found.id), Some(first.id.clone()));
    let agent = Agent::start(Api::AGENT);
    agent.finding("entitlement-lost", &first.name()).expect(&[("expected", "lab.test/accel")]);

    Node::stop_plugin("accel");
    api.submit(&pod("late"), json!({}), json!({}));
    let late = agent.finding("device-not-ready", "default/late-lab");
    late.expect(&[("expected", "lab.test/accel"), ("severity", "warning")]);
    api.force_delete("late");
    agent.resolution(&late);
}

fn a_late_agent_asks_the_kubelet_if_it_may() {
    // The API server is no proxy to 127.0.0.1, so the loopback interface gets another address.
    sh(
        "busybox ip addr add 192.0.2.1/32 dev lo; printf '127.0.0.1 localhost\\n192.0.2.1 lab\\n' > /etc/hosts",
    );
    Node::configure(
        "enableServer: true\naddress: 192.0.2.1\nauthentication: {anonymous: {enabled: true}, webhook: {enabled: false}}",
    );
    let api = Api::start("static");
    api.run(&Pod::shared("web"));
    api.kubectl("get --raw /api/v1/nodes/lab/proxy/configz");
    Node::configure("topologyManagerScope: pod");
    let report = sh(&format!("allocguard check {}", Api::AGENT));
    assert!(report.contains("not checked: what the running kubelet was started with"), "{report}");
    let (code, findings) = check("--kubeconfig /etc/kubernetes/admin.conf");
    assert_eq!((code, findings.len()), (1, 1), "{findings:?}");
    findings[0].expect(&[("expected", "container"), ("observed", "pod")]);

    // A condition that nobody keeps current must not stay.
    sh("touch /run/agent.toml");
    let _agent = Agent::start(&format!("--config /run/agent.toml {}", Api::AGENT));
    wait_until("a condition", || api.condition() != "null null");
    sh("echo 'report_to_cluster = false' > /run/agent.toml && allocguard reload");
    wait_for_condition(&api, "null null");
}
