//! The shipped alert rules and dashboard.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use allocguard_tests::harness::wait_until;
use serde_json::{Value, json};

use crate::{Host, Running, free_address, get, tool};

const HOST: &str = "127.0.0.14";
const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");
const ALERTS: &str = include_str!("../../../deploy/helm/allocguard/files/prometheus-alerts.yaml");
const DASHBOARD: &str = include_str!("../../../deploy/helm/allocguard/files/grafana-dashboard.json");

#[test]
fn each_alert_fires_and_stays_silent_when_it_should() {
    let cases = include_str!("alerts.yaml");
    for alert in ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(cases.contains(&format!("alertname=\"{alert}\"")), "{alert} has no test");
    }
    let output = tool("promtool")
        .args(["test", "rules", &format!("{DEPLOY}/../tests/tests/operator/alerts.yaml")])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn each_query_has_an_answer_from_a_prometheus_that_scrapes_the_agent() {
    let host = Host::new(HOST, &format!("webhook_url = 'http://{}'", free_address(HOST)));
    host.write("ledger.toml", "broken");
    let _agent = host.start_agent();
    let job = json!({"job_name": "allocguard", "scrape_interval": "1s", "static_configs": [{"targets": [host.address]}]});
    host.write("prometheus.yml", &json!({"scrape_configs": [job]}).to_string());
    let address = free_address(HOST);
    let arguments =
        format!("--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={address}");
    let _prometheus = Running(
        tool("prometheus")
            .args(arguments.split(' '))
            .current_dir(&host.dir)
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    wait_until("Prometheus", || get(&format!("http://{address}/-/ready")).is_some());

    let dashboard: Value = DASHBOARD.parse().unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| {
        target["expr"].as_str().unwrap().replace("$instance", ".+").replace("$__rate_interval", "1m")
    });
    let nodes = dashboard["templating"]["list"][1]["query"]
        .as_str()
        .unwrap()
        .strip_prefix("label_values(")
        .unwrap()
        .replace(", instance)", "");
    let words = ALERTS.split(|letter: char| !letter.is_ascii_lowercase() && letter != '_');
    let alerted: BTreeSet<_> =
        words.filter(|word| word.starts_with("allocguard_")).map(str::to_owned).collect();
    let all: Vec<_> = queries.chain([nodes]).chain(alerted).collect();
    assert!(all.len() > 20);
    for query in all {
        wait_until(&format!("an answer to {query}"), || {
            let mut curl = Command::new("curl");
            curl.args([
                "--noproxy",
                "*",
                "-sS",
                "--data-urlencode",
                &format!("query={query}"),
                &format!("http://{address}/api/v1/query"),
            ]);
            let answer: Value = serde_json::from_slice(&curl.output().unwrap().stdout).unwrap();
            assert_eq!(answer["status"], "success", "{query}: {answer}");
            // Nothing has exclusive CPUs on this machine. The guests' scenarios read that metric.
            answer["data"]["result"] != json!([]) || query.contains("rate(allocguard_stolen_seconds_total{")
        });
    }
}
