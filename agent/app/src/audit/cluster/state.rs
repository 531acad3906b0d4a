//! Publishing the node's own object, when it has changed and for a slow heartbeat.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use http::Method;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{Writer, node};
use crate::clients::backoff::jittered;
use crate::clients::kubernetes::Refusal;
use crate::fleet::{API_VERSION, HEARTBEAT, KIND, NodeState, PATH, POOL_LABEL};
use crate::text::date;

const PACE: Duration = Duration::from_secs(5);

impl Writer {
    /// The object belongs to the Node, whose UID is kept in `owner`, and is deleted with it.
    pub(super) async fn send_state(&mut self, state: &NodeState, owner: &mut Option<String>) -> Result<()> {
        let (connection, name) = (self.take_connection().await?, &self.server.node);
        if owner.is_none() {
            *owner = match node::read(&connection, name).await {
                Err(error) if Refusal::code_of(&error) == Some(403) => None,
                found => Some(found?.metadata.uid),
            };
        }
        let owners = Vec::from_iter(
            owner.iter().map(|uid| json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid})),
        );
        let object = json!({
            "apiVersion": API_VERSION, "kind": KIND,
            "metadata": {"name": name, "labels": {POOL_LABEL: state.pool}, "ownerReferences": owners},
            "status": NodeState { heartbeat: date(SystemTime::now()), ..state.clone() },
        });
        let path = format!("{PATH}/{name}?fieldManager=allocguard&force=true");
        connection.write_as("apply-patch+yaml", Method::PATCH, &path, &object).await?;
        self.connection = Some(connection);
        Ok(())
    }

    pub(super) async fn send_states(mut self, mut wanted: watch::Receiver<Option<NodeState>>) {
        let mut owner = None;
        loop {
            let Some(state) = wanted.borrow_and_update().clone() else {
                let _ = wanted.changed().await;
                continue;
            };
            let result = self.send_state(&state, &mut owner).await;
            // Without the chart, the kind and the right to it are optional.
            if state.pod.is_empty()
                && result.as_ref().is_err_and(|error| matches!(Refusal::code_of(error), Some(403 | 404)))
            {
                sleep(jittered(HEARTBEAT)).await;
            } else if self.conclude(result).await {
                sleep(PACE).await;
                // A node that has been registered anew has another UID.
                if timeout(jittered(HEARTBEAT - PACE), wanted.wait_for(|now| now.as_ref() != Some(&state)))
                    .await
                    .is_err()
                {
                    owner = None;
                }
            }
        }
    }
}
