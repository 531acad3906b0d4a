//! `kubectl allocguard`. With no kubelet, a script stands in for `kubectl exec`.

use std::fs;
use std::process::Command;

use allocguard_tests::harness::{LocalApi, Ran, run, sh, wait_until};
use serde_json::{Value, json};

use super::{CHECKPOINT, Member, wait_for_state};
use crate::built_agent;

fn plugin(api: &LocalApi, user: &str, arguments: &str) -> Ran {
    run(&mut api.kubectl(user, &format!("allocguard {arguments}")))
}

/// Each node with its verdict, in their order.
fn verdicts(ran: &Ran) -> Vec<String> {
    let report: Value = ran.stdout.parse().unwrap_or_else(|_| panic!("{ran:?}"));
    let line = |node: &Value| format!("{} {}", node["node"], node["verdict"]).replace('"', "");
    report["nodes"].as_array().unwrap().iter().map(line).collect()
}

fn with_finding(severity: &str, workload: &str) -> Value {
    let finding = json!({"rule": "cpu-drift", "severity": severity, "program": "/usr/bin/tuned", "workloads": [workload],
        "message": "It was\u{1b}[2J moved."});
    json!({"open": {severity: 1}, "findings": [finding]})
}

#[test]
fn only_a_node_that_is_known_to_be_clean_is_shown_so() {
    let api = LocalApi::start("127.0.0.33", &built_agent(), "");
    let states = [
        ("clean", json!({"pool": "dpdk", "aFieldOfALaterRelease": 1})),
        ("warned", with_finding("warning", "shop/web/main")),
        ("wrong-1", with_finding("critical", "shop/db/main")),
        ("wrong-2", with_finding("critical", "lab/db/main")),
        ("blind", json!({"unchecked": "The kubelet does not answer."})),
        ("crashing", json!({})),
        ("down", json!({})),
        ("evicted", json!({"pod": "allocguard/gone"})),
        ("silent", json!({"heartbeat": sh("date -u +%FT%TZ -d '13 minutes ago'")})),
        ("stopped", json!({"hasStopped": true})),
    ];
    for (node, fields) in states {
        api.add_node_with_pod(node);
        api.publish(node, fields);
    }
    api.add_node("bare");
    api.set_pod_ready("crashing", false);
    let lost = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    api.call("PATCH", "/api/v1/nodes/down/status", lost);
    let cordoned = json!({"metadata": {"labels": {"rack": "7"}}, "spec": {"unschedulable": true}});
    api.call("PATCH", "/api/v1/nodes/clean", cordoned);

    let all = plugin(&api, "operator", "status -o json");
    let unknown = ["bare", "blind", "crashing", "down", "evicted", "silent", "stopped"];
    let expected = [
        &["wrong-1 critical".to_owned(), "wrong-2 critical".to_owned()][..],
        &unknown.map(|node| format!("{node} unknown")),
        &["warned warning".to_owned(), "clean clean".to_owned()],
    ];
    assert_eq!((all.code, verdicts(&all)), (1, expected.concat()));
    assert_eq!(plugin(&api, "operator", "status -l rack=7 --context lab").code, 0);
    assert_eq!(plugin(&api, "operator", "status -l rack=7,allocguard/pool=dpdk").code, 0);
    assert!(
        plugin(&api, "operator", "status -l allocguard/pool!=dpdk,rack").stderr.contains("found no node")
    );
    assert!(plugin(&api, "viewer", "status -l rack!=7").stderr.contains("right to list nodes"));
    assert_eq!(plugin(&api, "operator", "status --node clean,bare").code, 2);
    assert!(plugin(&api, "operator", "status -l rack=8").stderr.contains("found no node"));

    let findings = plugin(&api, "viewer", "findings").stdout;
    assert!(findings.starts_with("critical cpu-drift by /usr/bin/tuned: 2 open"), "{findings}");
    assert!(!findings.contains('\u{1b}'));
    let of_one_team = plugin(&api, "viewer", "findings -n lab").stdout;
    assert!(of_one_team.contains("lab/db/main") && !of_one_team.contains("shop"), "{of_one_team}");

    // A viewer sees the states and nothing else.
    let pool = plugin(&api, "viewer", "status -l allocguard/pool=dpdk -o json");
    assert_eq!(verdicts(&pool), ["clean clean"]);
    for (user, answer) in [("viewer", "no"), ("operator", "yes")] {
        let may = run(&mut api.kubectl(user, "auth can-i create pods --subresource exec -n allocguard"));
        assert_eq!(may.stdout, answer);
    }
    let refused = plugin(&api, "viewer", "disarm --node clean");
    assert!(refused.code == 2 && refused.stdout.contains("forbidden"), "{refused:?}");
}

#[test]
fn a_hung_node_delays_no_other_and_is_never_counted_as_done() {
    const HOST: &str = "127.0.0.34";
    let api = LocalApi::start(HOST, &built_agent(), "");
    api.add_node_with_pod("hung");
    api.publish(
        "hung",
        json!({"disarmLabel": "allocguard/disarmed", "disarmedBy": "maintenance until noon"}),
    );
    let member = Member::start(&api, HOST, "well", "");
    let exec = format!(
        "#!/bin/sh\n[ $4 = agent-hung ] && exec tail -f /dev/null --pid $PPID\nshift 8\nALLOCGUARD_CONFIG={:?} {:?} \"$@\" ||\n\
         {{ code=$?; echo command terminated with exit code $code >&2; exit $code; }}\n",
        member.host.path("config.toml"),
        built_agent()
    );
    fs::write(api.path("script"), exec).unwrap();
    sh(&format!("install {:?} {:?}", api.path("script"), api.path("exec")));
    let asking = |arguments: &str| {
        let mut plugin = api.as_user("operator", Command::new(api.path("kubectl-allocguard")));
        plugin.env("KUBECTL_PATH", api.path("exec")).args(arguments.split(' '));
        plugin
    };

    // The first streams from each node, and the second asks only those whose objects have changed.
    api.add_node("bare");
    let _followers = [("streamed", 3), ("polled", 2)].map(|(name, parallel)| {
        let arguments = format!("events --follow --since 1h --timeout 10m --parallel {parallel}");
        member.host.spawn_by(asking(&arguments), name)
    });
    let followed = |name| fs::read_to_string(member.host.path(name)).unwrap();
    wait_until("the first record", || {
        ["streamed", "polled"].map(followed).iter().all(|text| text.contains("is ready"))
    });
    member.host.write(CHECKPOINT, "broken");
    for name in ["streamed", "polled"] {
        wait_until(name, || followed(name).contains("ledger-unusable"));
        assert_eq!(followed(name).matches("is ready").count(), 1);
    }
    wait_for_state(&api, "well", "broken", |state| state["findings"][0]["rule"] == "ledger-unusable");

    let events = run(&mut asking("events --timeout 5s --node hung,well"));
    assert!(
        events.code == 2 && events.stdout.contains("well ") && events.stderr.contains("hung: "),
        "{events:?}"
    );
    let summary = run(&mut asking("summary --timeout 5s -o json"));
    let report: Value = summary.stdout.parse().unwrap();
    assert_eq!((summary.code, &report["nodes"]["unknown"]), (1, &json!(["bare", "hung"])));
    let disarming = run(&mut asking("disarm --timeout 3s --node hung"));
    assert!(disarming.code == 2 && disarming.stdout.contains("has not confirmed"), "{disarming:?}");
    assert_eq!(api.read("/api/v1/nodes/hung")["metadata"]["labels"]["allocguard/disarmed"], "true");
}
