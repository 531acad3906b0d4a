//! Following the labels of one node.

use std::convert::Infallible;

use anyhow::Result;
use serde::Deserialize;
use tokio::sync::watch;

use super::listing::{Change, Listing};
use super::pod::Metadata;
use super::{LEDGER_PAUSE, LONGEST_WATCH, Labels, Server};
use crate::clients::backoff::{Backoff, jittered};
use crate::clients::following::{ApiState, Following};

#[derive(Deserialize)]
struct Node {
    metadata: Metadata,
}

/// A failure leaves the labels in place.
#[derive(Default)]
pub struct KnownLabels {
    pub labels: Option<Labels>,
    pub problem: Option<String>,
}

impl ApiState for KnownLabels {
    fn has_been_tried(&self) -> bool {
        self.labels.is_some() || self.problem.is_some()
    }
}

pub type NodeLabels = Following<KnownLabels>;

impl NodeLabels {
    pub fn follow(server: Server) -> Self {
        Self::start(|known, _| async move {
            let mut backoff = Backoff::default();
            loop {
                let Err(error) = follow(&server, &known, &mut backoff).await;
                known.send_modify(|known| known.problem = Some(format!("{error:#}")));
                // Short, because this is an emergency stop.
                tokio::time::sleep(backoff.next(4 * LEDGER_PAUSE)).await;
            }
        })
    }
}

async fn follow(
    server: &Server,
    known: &watch::Sender<KnownLabels>,
    backoff: &mut Backoff,
) -> Result<Infallible> {
    let connection = server.connect().await?;
    let set = |Node { metadata }| {
        known
            .send_if_modified(|known| known.labels.replace(metadata.labels.clone()) != Some(metadata.labels));
    };
    let apply = |change| match change {
        Change::Watching => drop(known.send_if_modified(|known| known.problem.take().is_some())),
        Change::Put(node) => set(node),
        Change::Deleted(_) => {}
    };
    let path = format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", server.node);
    let (mut listing, nodes) = Listing::read(&connection, path, false).await?;
    nodes.into_iter().for_each(set);
    loop {
        listing.watch(jittered(LONGEST_WATCH), apply).await?;
        backoff.reset();
    }
}
