//! What the chart lets an agent do to the cluster.

use allocguard_tests::harness::{LocalApi, wait_for, wait_until};
use serde_json::{Value, json};

use super::{Member, wait_for_state};
use crate::built_agent;

const TAINT: &str = "allocguard/broken";

#[test]
fn an_agent_can_write_only_its_own_nodes_things() {
    let api = LocalApi::start("127.0.0.31", &built_agent(), "taint.enabled=true");
    for node in ["own", "other"] {
        api.add_node_with_pod(node);
        api.publish(node, json!({}));
    }
    let token = api.token_of("own");
    let is_allowed = |method, path: &str, body: Value| {
        let ran = api.try_call(&token, method, &format!("{path}?dryRun=All"), &body);
        assert!(ran.code == 0 || ran.stdout.contains("denied request: an agent may"), "{ran:?}");
        ran.code == 0
    };
    let condition = |kind| json!({"status": {"conditions": [{"type": kind, "status": "False"}]}});
    let taints = |node, change: &dyn Fn(&mut Vec<Value>)| {
        let mut all =
            api.read(&format!("/api/v1/nodes/{node}"))["spec"]["taints"].as_array().unwrap().clone();
        change(&mut all);
        json!({"spec": {"taints": all}})
    };
    let taint =
        |node, key: &str, effect: &str| taints(node, &|all| all.push(json!({"key": key, "effect": effect})));
    wait_until("the policy", || {
        !is_allowed("PATCH", "/api/v1/nodes/other/status", condition("AllocationsIntact"))
    });

    for (node, may) in [("own", true), ("other", false)] {
        let event = json!({"metadata": {"name": "e"}, "involvedObject": {"kind": "Node", "name": node}, "source": {"host": "own"}});
        let writes = [
            ("PATCH", format!("/api/v1/nodes/{node}/status"), condition("AllocationsIntact")),
            ("PATCH", format!("/api/v1/nodes/{node}"), taint(node, TAINT, "NoSchedule")),
            ("PATCH", format!("{}/{node}", LocalApi::STATES), json!({"status": {"mode": "enforce"}})),
            ("POST", "/api/v1/namespaces/default/events".to_owned(), event),
        ];
        for (method, path, body) in writes {
            assert_eq!(is_allowed(method, &path, body), may, "{path} for {node}");
        }
    }
    let beyond_its_job = [
        ("/status", condition("Ready")),
        ("/status", json!({"status": {"allocatable": {"cpu": "99"}}})),
        ("/status", json!({"metadata": {"labels": {"role": "secret"}}})),
        ("", json!({"metadata": {"labels": {"role": "secret"}}})),
        ("", json!({"spec": {"unschedulable": true}})),
        ("", taint("own", TAINT, "NoExecute")),
        ("", taint("own", "another", "NoSchedule")),
        ("", taints("own", &Vec::clear)),
    ];
    for (part, body) in beyond_its_job {
        assert!(!is_allowed("PATCH", &format!("/api/v1/nodes/own{part}"), body.clone()), "{body}");
    }
    api.call("PATCH", "/api/v1/nodes/other/status", condition("Ready"));
}

#[test]
fn lasting_faults_taint_no_more_than_a_share_of_the_pool() {
    const HOST: &str = "127.0.0.32";
    const NODES: [&str; 4] = ["a", "b", "c", "d"];
    let api = LocalApi::start(HOST, &built_agent(), "taint.enabled=true");
    let mut members =
        NODES.map(|node| Member::start(&api, HOST, node, "taint_after = '1s'\ntaint_share = 50"));
    let tainted = || {
        let nodes = api.read("/api/v1/nodes");
        let own = json!({"key": TAINT, "effect": "NoSchedule"});
        let has_it = |place: &usize| {
            let taints = nodes["items"][place]["spec"]["taints"].as_array().unwrap();
            // The server's own, for a node that no controller has seen ready.
            assert_eq!(taints[0]["key"], "node.kubernetes.io/not-ready");
            taints.contains(&own)
        };
        let all = Vec::from_iter((0..NODES.len()).filter(has_it));
        assert!(all.len() <= 2, "{all:?}");
        all
    };
    members[..3].iter().for_each(|member| member.set_policy("static"));
    let first = wait_for("two taints", || Some(tainted()).filter(|all| all.len() == 2));
    assert!(!first.contains(&3));

    // The third takes the place of one that is mended.
    members[first[0]].set_policy("none");
    wait_for_state(&api, NODES[first[0]], "mended", |state| state["open"]["critical"] == 0);
    let others = Vec::from_iter((0..3).filter(|place| *place != first[0]));
    wait_until("the taint to move", || tainted() == others);

    // A silenced finding taints nothing, and nor does the agent's crash untaint.
    members[others[1]].agent = None;
    members[others[0]].host.run("silence --rule config-drift --for 1h --reason test");
    wait_until("the silenced node's taint to go", || tainted() == others[1..]);
    wait_for_state(&api, NODES[others[0]], "unknown, and not clean", |state| {
        state["open"]["critical"] == 0
            && state["unchecked"].as_str().is_some_and(|why| why.contains("does not answer"))
    });
}
