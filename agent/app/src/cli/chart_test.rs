//! `helm test`. A DaemonSet's init container runs `doctor` on each node, and one pod gathers what they have left in
//! their statuses. So nothing needs the right to execute in a privileged pod.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};

use super::fleet::Groups;
use super::retire::Options;
use super::{FOUND, doctor, print};
use crate::clients::kubernetes::{Connection, Form, Server, is_name};
use crate::host::container;
use crate::settings::Settings;

const POLL: Duration = Duration::from_secs(3);
const LIST_TIME: Duration = Duration::from_secs(60);
/// The kubelet keeps the last 4 KiB of a message, shared among the pod's containers.
const MOST_MESSAGE_BYTES: usize = 2000;
const PASSED: &str = "ok";

/// Succeeds whatever it finds, so that the kubelet does not run it again.
pub async fn try_node(settings: Settings) -> Result<u8> {
    let report = doctor::examine(&super::prepare(settings)?).await?;
    let missing = Vec::from_iter(report.missing()).join("\n");
    let message =
        if missing.is_empty() { PASSED } else { &missing[..missing.floor_char_boundary(MOST_MESSAGE_BYTES)] };
    std::fs::write(container::own_file(Path::new("/dev/termination-log")), message)?;
    print(&report.text()).map(|_| 0)
}

/// Each node's message, or else what its pod waits for. Also returns how many nodes have no pod yet.
async fn read_trials(
    connection: &Connection,
    namespace: &str,
    name: &str,
) -> Result<(Vec<(String, Result<String, String>)>, u64)> {
    let set: Value =
        connection.get(&format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}")).await?;
    ensure!(set["status"]["observedGeneration"].is_u64(), "the controller has not seen DaemonSet {name}");
    let (mut trials, mut from) = (Vec::new(), String::new());
    loop {
        let path = format!(
            "/api/v1/namespaces/{namespace}/pods?labelSelector=allocguard/test%3D{name}&limit=100&continue={from}"
        );
        let page: Value = connection.get_as(Form::Whole, &path, LIST_TIME).await?;
        let is_its_own =
            |pod: &&Value| pod["metadata"]["ownerReferences"][0]["uid"] == set["metadata"]["uid"];
        for pod in page["items"].as_array().into_iter().flatten().filter(is_its_own) {
            let (status, text) = (&pod["status"]["initContainerStatuses"][0], |value: &Value| {
                value.as_str().map(str::to_owned)
            });
            let ended = ["state", "lastState"]
                .into_iter()
                .map(|when| &status[when]["terminated"])
                .find(|end| end.is_object());
            let outcome =
                ended.map(|end| text(&end["message"]).or_else(|| text(&end["reason"])).unwrap_or_default());
            let waits_for = || text(&status["state"]["waiting"]["reason"]).unwrap_or("no answer".to_owned());
            trials.push((
                text(&pod["spec"]["nodeName"]).unwrap_or("(not scheduled)".to_owned()),
                outcome.ok_or_else(waits_for),
            ));
        }
        from = page["metadata"]["continue"].as_str().unwrap_or_default().to_owned();
        if from.is_empty() {
            let lacking = set["status"]["desiredNumberScheduled"]
                .as_u64()
                .unwrap_or(0)
                .saturating_sub(trials.len() as u64);
            return Ok((trials, lacking));
        }
    }
}

pub async fn gather(Options { namespace, timeout, daemon_sets }: Options) -> Result<u8> {
    ensure!(
        daemon_sets.iter().chain([&namespace]).all(|name| is_name(name)),
        "a name is not a Kubernetes name"
    );
    let connection = Server::find(None, "none")?.context("there is no API server")?.connect().await?;
    let (deadline, mut faults, mut passed) = (Instant::now() + timeout, Groups::default(), 0);
    for name in &daemon_sets {
        let read = loop {
            let read = read_trials(&connection, &namespace, name).await;
            let is_whole = read
                .as_ref()
                .is_ok_and(|(trials, lacking)| *lacking == 0 && trials.iter().all(|(_, one)| one.is_ok()));
            if is_whole || deadline < Instant::now() {
                break read;
            }
            tokio::time::sleep(POLL).await;
        };
        // Helm leaves the hooks of a test that has failed.
        let path = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}");
        let _ = connection.write(Method::DELETE, &path, &json!({"propagationPolicy": "Background"})).await;
        let (trials, lacking) = read?;
        if lacking > 0 {
            faults.add(name, &format!("{lacking} of its nodes got no pod; see its Events"));
        }
        for (node, outcome) in trials {
            match outcome {
                Ok(message) if message == PASSED => passed += 1,
                Ok(message) if !message.is_empty() => {
                    message.lines().for_each(|line| faults.add(&node, line))
                }
                other => {
                    faults.add(&node, &format!("doctor has not run: {}", other.err().unwrap_or_default()))
                }
            }
        }
    }
    print(&format!("Nodes on which doctor has found nothing missing: {passed}\n{}", faults.text("Missing")))?;
    Ok(if faults.is_empty() && passed > 0 { 0 } else { FOUND })
}
