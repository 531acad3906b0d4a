//! Talking to other programs on the node. Only the fields that allocguard reads are declared.

mod asked;
pub mod backoff;
pub mod cri;
mod following;
mod grpc;
pub mod http;
pub mod irqbalance;
pub mod kubernetes;
pub mod nomad;
pub mod pod_resources;
pub mod program;
pub mod proxy;
#[cfg(test)]
pub mod scripted;
pub mod systemd;
pub mod tls;

use std::time::Duration;

use anyhow::{Context, Result};

pub use self::asked::Asked;

pub async fn in_time<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, work)
        .await
        .ok()
        .with_context(|| format!("no answer in {} s", limit.as_secs_f32()))?
}
