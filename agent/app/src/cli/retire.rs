//! `allocguard retire`, the chart's uninstall hook. A pod cannot tell its removal from an upgrade, in which the
//! programs must stay. So before the DaemonSets are deleted, their pods are replaced by ones that purge.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use http::Method;
use serde::Deserialize;
use serde_json::json;

use super::print;
use crate::clients::kubernetes::{Connection, Refusal, Server, is_name};

const POLL: Duration = Duration::from_secs(2);

/// What each of the chart's hooks is given.
#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    pub namespace: String,
    #[arg(long, value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    pub daemon_sets: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Counts {
    generation: u64,
    observed_generation: u64,
    desired_number_scheduled: u64,
    updated_number_scheduled: u64,
    number_ready: u64,
}

#[derive(Deserialize)]
struct DaemonSet {
    metadata: Counts,
    status: Counts,
}

async fn is_purged(connection: &Connection, path: &str) -> Result<()> {
    let DaemonSet { metadata, status } = connection.get(path).await?;
    ensure!(status.observed_generation >= metadata.generation, "its controller has not seen the change");
    let left = status
        .desired_number_scheduled
        .saturating_sub(status.updated_number_scheduled.min(status.number_ready));
    ensure!(left == 0, "{left} of its nodes are not purged");
    Ok(())
}

pub async fn run(Options { namespace, timeout, daemon_sets }: Options) -> Result<u8> {
    ensure!(
        daemon_sets.iter().chain([&namespace]).all(|name| is_name(name)),
        "a name is not a Kubernetes name"
    );
    let connection = Server::find(None, "none")?.context("there is no API server")?.connect().await?;
    let path = |name| format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}");
    let purging = json!({"spec": {
        "minReadySeconds": 0,
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "100%"}},
        "template": {"spec": {"containers": [{"name": "allocguard", "args": ["purge", "--stay"], "startupProbe": null}]}},
    }});
    let deadline = Instant::now() + timeout;
    for is_waiting in [false, true] {
        for name in &daemon_sets {
            loop {
                let result = match is_waiting {
                    false => connection.write(Method::PATCH, &path(name), &purging).await,
                    true => is_purged(&connection, &path(name)).await,
                };
                match result {
                    Err(error) if Refusal::code_of(&error) == Some(404) => break,
                    Err(error) if Instant::now() > deadline => bail!(
                        "DaemonSet {name}: {error:#}. See its pods. `helm uninstall --no-hooks` leaves those nodes as they are"
                    ),
                    Err(_) => tokio::time::sleep(POLL).await,
                    Ok(()) => break,
                }
            }
        }
    }
    print("Every node has been purged.\n").map(|_| 0)
}
