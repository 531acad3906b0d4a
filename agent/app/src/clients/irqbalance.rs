//! The CPUs that a running irqbalance keeps interrupts off, through the socket of its user interface.

use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::time::Duration;

use allocguard_core::model::CpuSet;
use anyhow::{Context, Result};
use nix::sys::socket::{ControlMessage, MsgFlags, UnixCredentials, sendmsg};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use super::in_time;
use crate::host::{masks, processes};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: u64 = 1 << 20;

pub fn find() -> Option<i32> {
    processes::named(|name| name == "irqbalance").next().map(|process| process.pid)
}

async fn call(pid: i32, request: &str) -> Result<String> {
    let path = format!("/run/irqbalance/irqbalance{pid}.sock");
    let exchange = async {
        let stream = UnixStream::connect(&path).await?;
        // It serves only a message that comes with root's credentials.
        let credentials = [ControlMessage::ScmCredentials(&UnixCredentials::new())];
        sendmsg::<()>(
            stream.as_raw_fd(),
            &[IoSlice::new(request.as_bytes())],
            &credentials,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        let mut reply = String::new();
        stream.take(MAX_REPLY_BYTES).read_to_string(&mut reply).await?;
        Ok(reply)
    };
    in_time(TIMEOUT, exchange).await.with_context(|| format!("irqbalance does not answer at {path}"))
}

pub async fn ban(pid: i32) -> Result<CpuSet> {
    let reply = call(pid, "setup").await?;
    reply
        .rsplit_once("BANNED ")
        .and_then(|(_, mask)| masks::parse(mask))
        .context("irqbalance does not tell its ban")
}

/// This replaces its ban until it restarts. It takes effect, and shows in [`ban`], at its next round.
pub async fn set_ban(pid: i32, cpus: &CpuSet) -> Result<()> {
    let list = if cpus.is_empty() { "NULL".to_owned() } else { cpus.list() };
    call(pid, &format!("settings cpus {list}")).await.map(drop)
}
