//! Disarming by a label of the Kubernetes node. The label is mirrored to a file, which outlasts the agent and an
//! outage of the API.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::task::JoinSet;

use crate::clients::kubernetes::{KnownLabels, NodeLabels, Server};
use crate::host::switch;
use crate::settings::Settings;

const FIRST_ANSWER: Duration = Duration::from_secs(5);

pub struct DisarmLabel(Option<Result<Followed>>);

struct Followed {
    key: String,
    labels: NodeLabels,
    /// Ends the mirroring when this is dropped.
    _mirror: JoinSet<()>,
}

fn mirror(key: &str, known: &KnownLabels) {
    let Some(labels) = &known.labels else { return };
    let is_set = labels.get(key).is_some_and(|value| !value.eq_ignore_ascii_case("false"));
    if let Err(error) = switch::set_disarmed_by_label(is_set.then_some(key)) {
        tracing::warn!("{error:#}");
    }
}

fn follow(key: &str, settings: &Settings) -> Result<Followed> {
    let server = Server::find(settings.kubeconfig.as_deref(), &settings.node_name())?;
    let labels = NodeLabels::follow(server.context("nothing says how to reach the API; see --kubeconfig")?);
    let (own_key, mut changes) = (key.to_owned(), labels.subscribe());
    let mirroring = async move {
        while changes.changed().await.is_ok() {
            mirror(&own_key, &changes.borrow_and_update());
        }
    };
    Ok(Followed { key: key.to_owned(), labels, _mirror: JoinSet::from_iter([mirroring]) })
}

impl DisarmLabel {
    pub fn follow(settings: &Settings) -> Self {
        let key = settings.disarm_label.as_deref().filter(|key| !key.is_empty());
        if key.is_none() {
            let _ = switch::set_disarmed_by_label(None);
        }
        Self(key.map(|key| follow(key, settings)))
    }

    /// Waits briefly for the server, which after a reboot is the only one that knows.
    pub async fn settle(&mut self) {
        if let Some(Ok(Followed { key, labels, .. })) = &mut self.0 {
            let _ = tokio::time::timeout(FIRST_ANSWER, labels.first_answer()).await;
            mirror(key, &labels.snapshot());
        }
    }

    pub fn problem(&self) -> Option<String> {
        let why = match self.0.as_ref()? {
            Ok(followed) => followed.labels.snapshot().problem.clone()?,
            Err(error) => format!("{error:#}"),
        };
        Some(format!("changes of the disarm label, since the node cannot be read: {why}"))
    }
}
