//! Showing findings where `kubectl describe` looks: as Events, and as a condition of the node. The node's own
//! object and its taint go the same way. All are sent by tasks beside the main loop, which never waits for them.

mod node;
mod queue;
mod state;
mod taint;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use allocguard_core::engine::Integrity;
use allocguard_core::model::Finding;
use anyhow::Result;
use http::Method;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::queue::{Event, Key, Object, Queue};
pub use self::taint::{Taint, TaintPolicy};
use crate::clients::backoff::{Backoff, jittered};
use crate::clients::kubernetes::{Connection, Refusal, Server};
use crate::fleet::NodeState;
use crate::host::clock;
use crate::text::date;

const CONDITION: &str = "AllocationsIntact";
/// Each write of a node goes out to all that watch nodes.
const HEARTBEAT: Duration = Duration::from_secs(1200);
const CONDITION_PACE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const LAST_WORD: Duration = Duration::from_secs(5);

/// Each thing that cannot be published, with why.
type Problems = watch::Sender<BTreeMap<&'static str, String>>;

pub struct Cluster {
    server: Server,
    queue: watch::Sender<Queue>,
    integrity: watch::Sender<Option<Integrity>>,
    state: watch::Sender<Option<NodeState>>,
    taint: watch::Sender<Option<Taint>>,
    problems: Problems,
    reported: Vec<&'static str>,
    tasks: JoinSet<()>,
}

/// One kind of write, with its connection and its failures.
struct Writer {
    server: Server,
    connection: Option<Connection>,
    what: &'static str,
    problems: Problems,
    backoff: Backoff,
}

impl Writer {
    /// Put it back after a success, so that a failure leads to a new one.
    async fn take_connection(&mut self) -> Result<Connection> {
        match self.connection.take() {
            Some(connection) => Ok(connection),
            None => self.server.connect().await,
        }
    }

    async fn write(&mut self, method: Method, path: &str, content: &Value) -> Result<()> {
        let connection = self.take_connection().await?;
        connection.write(method, path, content).await?;
        self.connection = Some(connection);
        Ok(())
    }

    /// Waits after a failure. Returns whether there was none.
    async fn conclude(&mut self, result: Result<()>) -> bool {
        let Err(error) = result else {
            self.backoff.reset();
            self.problems.send_modify(|problems| drop(problems.remove(self.what)));
            return true;
        };
        self.problems.send_modify(|problems| drop(problems.insert(self.what, format!("{error:#}"))));
        sleep(self.backoff.next(LONGEST_PAUSE)).await;
        false
    }

    async fn send_event(&mut self, (object, reason): &Key, event: &Event) -> Result<()> {
        let node = self.server.node.clone();
        // `kubectl describe node` looks for the name in place of the UID.
        let (namespace, name, involved) = match object {
            Object::Node => {
                ("default", &node, json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": node}))
            }
            Object::Pod { namespace, name, uid } => (
                &**namespace,
                name,
                json!({"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid}),
            ),
        };
        let stem = name.get(..200).unwrap_or(name).trim_end_matches(['.', '-']);
        let (path, name) =
            (format!("/api/v1/namespaces/{namespace}/events"), format!("{stem}.{:x}", event.id));
        let content = json!({
            "metadata": {"name": name}, "involvedObject": involved, "reason": reason, "message": event.message,
            "type": if event.is_warning { "Warning" } else { "Normal" }, "count": event.count.min(i32::MAX as u64),
            "firstTimestamp": date(event.first), "lastTimestamp": date(event.last),
            "source": {"component": "allocguard", "host": node}, "reportingComponent": "allocguard", "reportingInstance": node,
        });
        match event.exists {
            true => self.write(Method::PATCH, &format!("{path}/{name}"), &content).await,
            false => self.write(Method::POST, &path, &content).await,
        }
    }

    async fn send_events(mut self, queue: watch::Sender<Queue>) {
        let mut changes = queue.subscribe();
        loop {
            let Some((key, event)) = edit(&queue, Queue::next) else {
                let _ = changes.changed().await;
                continue;
            };
            let result = self.send_event(&key, &event).await;
            let is_hopeless = |error: &anyhow::Error| error.to_string().contains("being terminated");
            let (exists, sent) = match result.as_ref().map_err(|error| (Refusal::code_of(error), error)) {
                Ok(()) => (true, Some(event.count)),
                // It has expired, or an earlier attempt did get through.
                Err((Some(404), _)) if event.exists => (false, None),
                Err((Some(409), _)) => (true, None),
                // Its namespace has gone, or is going.
                Err((code, error)) if code == Some(404) || is_hopeless(error) => (false, Some(event.count)),
                Err(_) => {
                    self.conclude(result).await;
                    continue;
                }
            };
            self.conclude(Ok(())).await;
            edit(&queue, |queue| queue.note(&key, exists, sent));
            sleep(edit(&queue, |queue| queue.pay(clock::now()))).await;
        }
    }

    async fn send_condition(&mut self, integrity: &Integrity, since: SystemTime) -> Result<()> {
        let (status, reason, message) = match integrity {
            Integrity::Intact => {
                ("True", "AsPromised".to_owned(), "Each workload has what it was allocated.")
            }
            Integrity::Broken(rule, message) => ("False", queue::reason(rule), &**message),
            Integrity::Unknown(why) => ("Unknown", "NotChecked".to_owned(), &**why),
        };
        let condition = json!({
            "type": CONDITION, "status": status, "reason": reason, "message": queue::message(message),
            "lastHeartbeatTime": date(SystemTime::now()), "lastTransitionTime": date(since),
        });
        let (path, patch) = condition_patch(&self.server, &condition);
        self.write(Method::PATCH, &path, &patch).await
    }

    async fn send_conditions(mut self, mut wanted: watch::Receiver<Option<Integrity>>) {
        let mut last = None;
        loop {
            let Some(integrity) = wanted.borrow_and_update().clone() else {
                let _ = wanted.changed().await;
                continue;
            };
            let status = std::mem::discriminant(&integrity);
            let since =
                last.filter(|(before, _)| *before == status).map_or_else(SystemTime::now, |(_, since)| since);
            let result = self.send_condition(&integrity, since).await;
            if self.conclude(result).await {
                last = Some((status, since));
                sleep(CONDITION_PACE).await;
                let _ = timeout(jittered(HEARTBEAT), wanted.wait_for(|now| now.as_ref() != Some(&integrity)))
                    .await;
            }
        }
    }
}

fn condition_patch(server: &Server, condition: &Value) -> (String, Value) {
    (format!("/api/v1/nodes/{}/status", server.node), json!({"status": {"conditions": [condition]}}))
}

/// Changes the queue without waking its sender.
fn edit<T: Default>(queue: &watch::Sender<Queue>, change: impl FnOnce(&mut Queue) -> T) -> T {
    let mut result = T::default();
    queue.send_if_modified(|queue| {
        result = change(queue);
        false
    });
    result
}

impl Cluster {
    pub fn start(server: Server) -> Self {
        let (queue, integrity, state, taint, problems) = Default::default();
        let mut cluster = Self {
            server,
            queue,
            integrity,
            state,
            taint,
            problems,
            reported: Vec::new(),
            tasks: JoinSet::new(),
        };
        cluster.tasks.spawn(cluster.writer("Events").send_events(cluster.queue.clone()));
        cluster
            .tasks
            .spawn(cluster.writer("the node's condition").send_conditions(cluster.integrity.subscribe()));
        cluster.tasks.spawn(cluster.writer("the node's state").send_states(cluster.state.subscribe()));
        cluster.tasks.spawn(cluster.writer("the node's taint").keep_taint(cluster.taint.subscribe()));
        cluster
    }

    fn writer(&self, what: &'static str) -> Writer {
        let (server, problems) = (self.server.clone(), self.problems.clone());
        Writer { server, connection: None, what, problems, backoff: Backoff::default() }
    }

    /// Returns how many Events there was no room for.
    pub fn add(&self, finding: &Finding) -> u64 {
        let mut lost = 0;
        self.queue.send_modify(|queue| lost = queue.add(finding, SystemTime::now()));
        lost
    }

    pub fn set_integrity(&self, integrity: Integrity) {
        self.integrity.send_if_modified(|known| known.replace(integrity.clone()) != Some(integrity));
    }

    pub fn set_state(&self, state: NodeState, taint: Taint) {
        self.state.send_if_modified(|known| known.replace(state.clone()) != Some(state));
        self.taint.send_if_modified(|known| known.replace(taint.clone()) != Some(taint));
    }

    /// What has begun to fail since the last call.
    pub fn new_problems(&mut self) -> Vec<String> {
        let problems = self.problems.borrow();
        let before = std::mem::replace(&mut self.reported, problems.keys().copied().collect());
        let new = problems.iter().filter(|(what, _)| !before.contains(what));
        new.map(|(what, why)| format!("Cannot publish {what} in the Kubernetes API: {why}.")).collect()
    }

    /// Removes the condition and any taint.
    pub async fn clear_node(server: Server) -> Result<()> {
        let (path, patch) = condition_patch(&server, &json!({"type": CONDITION, "$patch": "delete"}));
        let connection = server.connect().await?;
        connection.write(Method::PATCH, &path, &patch).await?;
        taint::remove_if_there(&connection, &server.node).await
    }

    /// With nobody to keep them current, the condition and the taint must go.
    pub async fn withdraw(mut self) {
        self.tasks.shutdown().await;
        self.send_last_state().await;
        if let Err(error) = Self::clear_node(self.server).await {
            tracing::warn!("cannot remove the node's condition: {error:#}");
        }
    }

    async fn send_last_state(&self) {
        let Some(state) = self.state.borrow().clone() else { return };
        let _ = timeout(
            LAST_WORD,
            self.writer("").send_state(&NodeState { has_stopped: true, ..state }, &mut None),
        )
        .await;
    }

    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        let stopped = Integrity::Unknown("allocguard has stopped.".to_owned());
        let mut writer = self.writer("");
        let _ = tokio::join!(
            timeout(LAST_WORD, writer.send_condition(&stopped, SystemTime::now())),
            self.send_last_state()
        );
    }
}
