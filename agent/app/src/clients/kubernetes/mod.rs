//! Following one node's pods and its NodeResourceTopology object.

mod pod;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use allocguard_core::model::Time;
use anyhow::{Context, Result, bail, ensure};
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::{Notify, watch};

use tokio::time::sleep;

use self::pod::Metadata;
pub use self::pod::{Container, Labels, Pod};
use super::following::{Following, Known};
use super::in_time;
use crate::host::clock;

const ANSWER_TIME: Duration = Duration::from_secs(5);
/// A watch that has gone dead looks like a quiet one, so each is short.
const WATCH_TIME: Duration = Duration::from_secs(10);
const TOPOLOGY_LIFE: Duration = Duration::from_secs(60);
/// A full read is costly for the server.
const LEAST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
const MAX_BYTES: usize = 32 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    items: Vec<Pod>,
}

#[derive(Deserialize)]
struct Change<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Failure {
    code: u16,
    message: String,
}

/// What is known. A failure leaves all of it in place.
#[derive(Default)]
pub struct Snapshot {
    /// By UID.
    pub pods: BTreeMap<String, Pod>,
    /// The annotations of the NodeResourceTopology object.
    pub topology: Labels,
    /// When the last full read began.
    pub read_at: Option<Time>,
    /// Why it may be out of date.
    pub problem: Option<String>,
}

impl Known for Snapshot {
    fn has_been_tried(&self) -> bool {
        self.read_at.is_some() || self.problem.is_some()
    }
}

pub type Api = Following<Snapshot>;

struct Follower {
    node: String,
    kubeconfig: Option<Kubeconfig>,
    snapshot: watch::Sender<Snapshot>,
    wanted: Arc<Notify>,
}

impl Api {
    /// `None` if nothing says how to reach an API server. `keep` picks the labels and annotations to hold on to.
    pub fn follow(kubeconfig: Option<&Path>, node: String, keep: fn(&str) -> bool) -> Result<Option<Self>> {
        let kubeconfig = match kubeconfig {
            Some(path) => {
                let read = || anyhow::Ok(crate::text::read(path).map(|_| Kubeconfig::read_from(path))??);
                Some(read().with_context(|| format!("cannot use {}", path.display()))?)
            }
            None => Kubeconfig::from_env().context("cannot use the file in KUBECONFIG")?,
        };
        if kubeconfig.is_none() && std::env::var_os("KUBERNETES_SERVICE_HOST").is_none() {
            return Ok(None);
        }
        let is_name = |letter: char| letter.is_ascii_alphanumeric() || ".-".contains(letter);
        ensure!(
            !node.is_empty() && node.chars().all(is_name),
            "{node:?} is not the name of a Kubernetes node; see --node-name"
        );
        Ok(Some(Self::start(|snapshot, wanted| Follower { node, kubeconfig, snapshot, wanted }.run(keep))))
    }
}

/// `None` if there is no such thing.
async fn get(client: &Client, path: &str) -> Result<Option<Body>> {
    let reply = client.send(http::Request::get(path).body(Body::empty())?).await?;
    match reply.status() {
        StatusCode::OK => Ok(Some(reply.into_body())),
        StatusCode::NOT_FOUND => Ok(None),
        status => bail!("{status}: {}", read::<Failure>(reply.into_body()).await.unwrap_or_default().message),
    }
}

async fn read<T: DeserializeOwned>(body: Body) -> Result<T> {
    let bytes = Limited::new(body, MAX_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes();
    Ok(serde_json::from_slice(&bytes)?)
}

async fn object(client: &Client, path: &str) -> Result<Option<Object>> {
    match get(client, path).await? {
        Some(body) => read(body).await.map(Some),
        None => Ok(None),
    }
}

fn slim(mut pod: Pod, keep: fn(&str) -> bool) -> (String, Pod) {
    pod.metadata.resource_version.clear();
    pod.spec.keep_host_paths();
    pod.metadata.labels.retain(|key, _| keep(key));
    pod.metadata.annotations.retain(|key, _| keep(key));
    (pod.metadata.uid.clone(), pod)
}

impl Follower {
    async fn run(self, keep: fn(&str) -> bool) {
        let mut pause = LEAST_PAUSE;
        loop {
            let began = clock::now();
            let Err(error) = self.follow(keep).await;
            // A list that works beside a watch that does not is still a failure.
            let has_worked = self.snapshot.borrow().problem.is_none() && began + WATCH_TIME < clock::now();
            pause = if has_worked { LEAST_PAUSE } else { (2 * pause).min(LONGEST_PAUSE) };
            let problem = format!("{error:#}");
            if self.snapshot.borrow().problem.is_none() {
                tracing::warn!("cannot follow the pods of node {}: {problem}", self.node);
            }
            self.snapshot.send_modify(|known| known.problem = Some(problem));
            sleep(pause).await;
        }
    }

    async fn follow(&self, keep: fn(&str) -> bool) -> Result<std::convert::Infallible> {
        let client = Client::try_from(match self.kubeconfig.clone() {
            Some(file) => Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?,
            None => Config::incluster()?,
        })?;
        loop {
            let mut version = self.read_all(&client, keep).await?;
            let asked = async {
                sleep(LEAST_PAUSE).await;
                self.wanted.notified().await;
            };
            let watching = async {
                let mut topology_due = clock::now() + TOPOLOGY_LIFE;
                loop {
                    let least = sleep(LEAST_PAUSE);
                    in_time(WATCH_TIME + ANSWER_TIME, self.watch(&client, &mut version, keep)).await?;
                    if topology_due <= clock::now() {
                        topology_due = clock::now() + TOPOLOGY_LIFE;
                        let new = self.topology(&client).await;
                        self.snapshot.send_if_modified(|known| {
                            std::mem::replace(&mut known.topology, new) != known.topology
                        });
                    }
                    least.await;
                }
            };
            tokio::select! {
                () = asked => {}
                failed = watching => return failed,
            }
        }
    }

    fn pods_path(&self) -> String {
        format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", self.node)
    }

    /// With no version given, the server answers from its store as it is now. Returns that version.
    async fn read_all(&self, client: &Client, keep: fn(&str) -> bool) -> Result<String> {
        let began = clock::now();
        let list = in_time(ANSWER_TIME, object(client, &self.pods_path()))
            .await?
            .context("the server has no pods")?;
        ensure!(!list.metadata.resource_version.is_empty(), "the answer is not a list of pods");
        let topology = self.topology(client).await;
        self.snapshot.send_modify(|known| {
            known.pods = list.items.into_iter().map(|pod| slim(pod, keep)).collect();
            (known.topology, known.read_at) = (topology, Some(began));
        });
        Ok(list.metadata.resource_version)
    }

    /// It only narrows where shared pods may run, so on a failure the last one will do.
    async fn topology(&self, client: &Client) -> Labels {
        let path = format!("/apis/topology.node.k8s.io/v1alpha1/noderesourcetopologies/{}", self.node);
        match in_time(ANSWER_TIME, object(client, &path)).await {
            Ok(found) => found.unwrap_or_default().metadata.annotations,
            Err(error) => {
                tracing::debug!("cannot read the node's topology: {error:#}");
                self.snapshot.borrow().topology.clone()
            }
        }
    }

    async fn watch(&self, client: &Client, version: &mut String, keep: fn(&str) -> bool) -> Result<()> {
        let (pods, seconds) = (self.pods_path(), WATCH_TIME.as_secs());
        let path = format!(
            "{pods}&watch=1&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={version}"
        );
        let (mut body, mut pending) =
            (get(client, &path).await?.context("the server has no pods")?, Vec::new());
        self.snapshot.send_if_modified(|known| known.problem.take().is_some());
        while let Some(frame) = body.frame().await {
            pending.extend(frame?.into_data().unwrap_or_default());
            ensure!(
                pending.len() <= MAX_BYTES,
                "a change is larger than the limit of {} MiB",
                MAX_BYTES >> 20
            );
            while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = pending.drain(..=end).collect();
                *version = self.apply(serde_json::from_slice(&line)?, keep)?;
            }
        }
        Ok(())
    }

    /// Returns the change's version.
    fn apply(&self, Change { r#type, object }: Change, keep: fn(&str) -> bool) -> Result<String> {
        if r#type == "ERROR" {
            let Failure { code, message } = serde_json::from_str(object.get())?;
            bail!("{code}: {message}");
        }
        let pod: Pod = serde_json::from_str(object.get())?;
        let (version, (uid, pod)) = (pod.metadata.resource_version.clone(), slim(pod, keep));
        self.snapshot.send_if_modified(|known| match r#type {
            "DELETED" => known.pods.remove(&uid).is_some(),
            "ADDED" | "MODIFIED" => known.pods.insert(uid, pod.clone()) != Some(pod),
            _ => false,
        });
        Ok(version)
    }
}
