//! Following one node's pods and its NodeResourceTopology object.

pub mod dra;
mod listing;
mod node;
mod pauses;
mod pod;
mod server;
#[cfg(test)]
mod tests;
mod topology;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allocguard_core::model::Time;
use anyhow::{Result, bail};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use self::listing::{Change, Listing};
pub use self::node::{KnownLabels, NodeLabels};
pub use self::pod::{Container, Labels, Pod};
pub use self::server::{Connection, Form, Refusal, Server, is_name};
pub use self::topology::Topology;
use super::backoff::{Backoff, jittered};
use super::following::{ApiState, Following};
use crate::host::clock;

/// A watch that has gone dead looks like a quiet one, so each is short while a ledger rests on it.
const LEDGER_WATCH: Duration = Duration::from_secs(10);
const LEDGER_PAUSE: Duration = Duration::from_secs(16);
const LONGEST_WATCH: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A full read is costly for the server.
const LEAST_PAUSE: Duration = Duration::from_millis(500);

/// What is known. A failure leaves all of it in place.
#[derive(Default)]
pub struct Snapshot {
    /// The node's pods, by their UIDs.
    pub pods: BTreeMap<String, Pod>,
    /// When the last full read of them began.
    pub read_at: Option<Time>,
    /// Why they may be out of date.
    pub problem: Option<String>,
    /// `Some` once it has been asked for, and empty if there is no such object.
    pub topology: Option<Topology>,
    pub topology_problem: Option<String>,
    is_ledger: AtomicBool,
}

impl ApiState for Snapshot {
    fn has_been_tried(&self) -> bool {
        (self.read_at.is_some() || self.problem.is_some())
            && (self.topology.is_some() || self.topology_problem.is_some())
    }
}

pub type Api = Following<Snapshot>;

struct Follower {
    server: Server,
    keep: fn(&str) -> bool,
    snapshot: watch::Sender<Snapshot>,
    wanted: Arc<Notify>,
}

impl Api {
    /// `keep` picks the pods' labels and annotations to hold on to.
    pub fn follow(server: Server, keep: fn(&str) -> bool) -> Self {
        Self::start(|snapshot, wanted| async move {
            let follower = Follower { server, keep, snapshot, wanted };
            let pods = follower.keep_trying(|| follower.follow_pods(), |known| &mut known.problem);
            let topology =
                follower.keep_trying(|| follower.follow_topology(), |known| &mut known.topology_problem);
            tokio::join!(pods, topology);
        })
    }

    /// From now on allocations are taken from the pods, so a failure must show soon.
    pub fn treat_as_ledger(&self) {
        if !self.snapshot().is_ledger.swap(true, Ordering::Relaxed) {
            self.read_afresh();
        }
    }
}

impl Follower {
    fn is_ledger(&self) -> bool {
        self.snapshot.borrow().is_ledger.load(Ordering::Relaxed)
    }

    async fn keep_trying<Attempt: Future<Output = Result<Infallible>>>(
        &self,
        follow: impl Fn() -> Attempt,
        problem: fn(&mut Snapshot) -> &mut Option<String>,
    ) {
        let mut backoff = Backoff::default();
        loop {
            let began = clock::now();
            let Err(error) = follow().await;
            self.snapshot.send_modify(|known| {
                // A list that works beside a watch that does not is still a failure.
                if problem(known).replace(format!("{error:#}")).is_none()
                    && began + LEDGER_WATCH < clock::now()
                {
                    backoff.reset();
                }
            });
            let is_urgent = self.is_ledger() && self.snapshot.borrow().problem.is_some();
            sleep(backoff.next(if is_urgent { LEDGER_PAUSE } else { LONGEST_PAUSE })).await;
        }
    }

    async fn follow_pods(&self) -> Result<Infallible> {
        let connection = self.server.connect().await?;
        let slim = |pod: Pod| (pod.metadata.uid.clone(), pod.slim(self.keep));
        let apply = |change| {
            self.snapshot.send_if_modified(|known| match change {
                Change::Watching => known.problem.take().is_some(),
                Change::Deleted(pod) => known.pods.remove(&slim(pod).0).is_some(),
                Change::Put(pod) => {
                    let (uid, pod) = slim(pod);
                    known.pods.insert(uid, pod.clone()) != Some(pod)
                }
            });
        };
        loop {
            let (began, path) =
                (clock::now(), format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", self.server.node));
            // A server that has just failed is spared the costly kind of read, unless a ledger rests on it.
            let may_be_cached = !self.is_ledger() && self.snapshot.borrow().problem.is_some();
            let (mut listing, pods) = Listing::read(&connection, path, may_be_cached).await?;
            self.snapshot.send_modify(|known| {
                (known.pods, known.read_at) = (pods.into_iter().map(slim).collect(), Some(began))
            });
            let asked = async {
                sleep(LEAST_PAUSE).await;
                self.wanted.notified().await;
            };
            let watching = async {
                loop {
                    listing
                        .watch(if self.is_ledger() { LEDGER_WATCH } else { jittered(LONGEST_WATCH) }, apply)
                        .await?;
                }
            };
            tokio::select! {
                () = asked => {}
                failed = watching => return failed,
            }
        }
    }

    async fn follow_topology(&self) -> Result<Infallible> {
        let connection = self.server.connect().await?;
        let set = |new: Topology| {
            self.snapshot.send_if_modified(|known| known.topology.replace(new.clone()) != Some(new));
        };
        let apply = |change| match change {
            Change::Watching => {
                self.snapshot.send_if_modified(|known| known.topology_problem.take().is_some());
            }
            Change::Put(new) => set(new),
            Change::Deleted(_) => set(Topology::default()),
        };
        for version in ["v1alpha2", "v1alpha1"] {
            let node = &self.server.node;
            let path = format!(
                "/apis/topology.node.k8s.io/{version}/noderesourcetopologies?fieldSelector=metadata.name%3D{node}"
            );
            let (mut listing, mut found) = match Listing::read(&connection, path, false).await {
                Err(error) if Refusal::code_of(&error) == Some(404) => continue,
                other => other?,
            };
            set(found.pop().unwrap_or_default());
            loop {
                listing.watch(jittered(LONGEST_WATCH), apply).await?;
            }
        }
        set(Topology::default());
        bail!("the cluster has no NodeResourceTopology kind")
    }
}
