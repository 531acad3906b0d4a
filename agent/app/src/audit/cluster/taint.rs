//! Keeping new pods off a node that has a lasting critical finding, and never off too much of a pool.
//!
//! No agent is in charge of the others. Each first puts a claim on its own object, then counts the pool's claims, and
//! taints only if they are within the share. The server orders those writes and reads, so of any that would pass the
//! share together, the last to claim sees the others and withdraws.

use std::time::Duration;

use anyhow::{Context, Result};
use http::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use super::Writer;
use super::node::{self, List};
use crate::clients::backoff::{Backoff, jittered};
use crate::clients::kubernetes::{Connection, Form, Refusal};
use crate::fleet::{PATH, POOL_LABEL};

/// Of the taint, and of the label that is the claim.
const KEY: &str = "allocguard/broken";
/// A new agent needs a moment to find a fault again.
const SETTLE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const LIST_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq)]
pub struct TaintPolicy {
    /// How long a finding must have lasted.
    pub after: Duration,
    /// The most nodes of the pool, in percent.
    pub share: usize,
    pub pool: String,
}

#[derive(Clone, PartialEq)]
pub struct Taint {
    /// `None` if no taint is wanted at all.
    pub policy: Option<TaintPolicy>,
    pub is_broken: bool,
}

/// The version makes the write fail if someone else has changed the taints.
async fn set_taint(connection: &Connection, name: &str, is_wanted: bool) -> Result<()> {
    let node::Node { metadata, spec } = node::read(connection, name).await?;
    let (own, mut taints): (Vec<_>, Vec<_>) = spec.taints.into_iter().partition(|taint| taint["key"] == KEY);
    if own.is_empty() == is_wanted {
        taints.extend(is_wanted.then(|| json!({"key": KEY, "effect": "NoSchedule"})));
        let patch =
            json!({"metadata": {"resourceVersion": metadata.resource_version}, "spec": {"taints": taints}});
        connection.write(Method::PATCH, &format!("/api/v1/nodes/{name}"), &patch).await?;
    }
    Ok(())
}

async fn set_claim(connection: &Connection, name: &str, is_wanted: bool) -> Result<()> {
    let patch = json!({"metadata": {"labels": {KEY: if is_wanted { json!("true") } else { Value::Null }}}});
    match connection.write_as("merge-patch+json", Method::PATCH, &format!("{PATH}/{name}"), &patch).await {
        Err(error) if !is_wanted && Refusal::code_of(&error) == Some(404) => Ok(()),
        result => result,
    }
}

/// The taint goes first, so that none is ever without its claim.
async fn release(connection: &Connection, name: &str) -> Result<()> {
    set_taint(connection, name, false).await?;
    set_claim(connection, name, false).await
}

/// For an agent that wants no taint, and may have no right to read nodes.
pub async fn remove_if_there(connection: &Connection, name: &str) -> Result<()> {
    match is_tainted(connection, name).await {
        Ok(true) => {
            release(connection, name).await.with_context(|| format!("run `kubectl taint node {name} {KEY}-`"))
        }
        Err(error) if Refusal::code_of(&error) != Some(403) => Err(error),
        _ => Ok(()),
    }
}

async fn is_tainted(connection: &Connection, name: &str) -> Result<bool> {
    let node = node::find(connection, name).await?;
    Ok(node.is_some_and(|node| node.spec.taints.iter().any(|taint| taint["key"] == KEY)))
}

/// Whether the pool is large enough for the other nodes' claims and this one's.
async fn has_room(
    connection: &Connection,
    name: &str,
    TaintPolicy { share, pool, .. }: &TaintPolicy,
) -> Result<bool> {
    let count = async |rest: String| {
        let path = format!("{PATH}?labelSelector={POOL_LABEL}%3D{pool}{rest}");
        let List::<IgnoredAny> { items } = connection.get_as(Form::Metadata, &path, LIST_TIME).await?;
        anyhow::Ok(items.map_or(0, |items| items.len()))
    };
    let claims = 1 + count(format!(",{KEY}&fieldSelector=metadata.name!%3D{name}")).await?;
    let needed = (100 * claims).div_ceil(*share.max(&1));
    Ok(count(format!("&limit={needed}")).await? >= needed)
}

/// Returns whether the node is now tainted.
async fn claim(connection: &Connection, name: &str, policy: &TaintPolicy) -> Result<bool> {
    if has_room(connection, name, policy).await? {
        set_claim(connection, name, true).await?;
        if has_room(connection, name, policy).await? {
            return set_taint(connection, name, true).await.map(|()| true);
        }
    }
    release(connection, name).await.map(|()| false)
}

impl Writer {
    /// Returns how long it takes until this is to be done again.
    async fn follow(&mut self, taint: &Taint, waits: &mut Backoff) -> Result<Duration> {
        let (connection, name) = (self.take_connection().await?, &self.server.node);
        match &taint.policy {
            None => remove_if_there(&connection, name).await.map(|()| Duration::MAX),
            Some(_) if !taint.is_broken => release(&connection, name).await.map(|()| Duration::MAX),
            Some(policy) => Ok(match claim(&connection, name, policy).await? {
                // The pool may shrink.
                true => jittered(LONGEST_PAUSE),
                false => waits.next(LONGEST_PAUSE),
            }),
        }
    }

    pub(super) async fn keep_taint(mut self, mut wanted: watch::Receiver<Option<Taint>>) {
        let mut followed = None;
        loop {
            let Some(taint) = wanted.borrow_and_update().clone() else {
                let _ = wanted.changed().await;
                continue;
            };
            let mut pause = match &taint.policy {
                _ if followed.as_ref() == Some(&taint) && !taint.is_broken => Duration::MAX,
                Some(policy) if taint.is_broken => policy.after,
                _ => SETTLE,
            };
            let mut waits = Backoff::default();
            while timeout(pause, wanted.changed()).await.is_err() {
                let result = self.follow(&taint, &mut waits).await;
                pause = result.as_ref().copied().unwrap_or_default();
                followed = result.is_ok().then(|| taint.clone());
                self.conclude(result.map(drop)).await;
            }
        }
    }
}
