//! One container's agent taking over from another's.
//!
//! Deleting a pod changes the kubelet's state, which suspends refusals until an agent has read it. So in an upgrade
//! the new pod starts first and asks the old one to stop. That one then stands by: if it ended, it would be restarted.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::client;
use super::control::Request;
use super::lock::{self, Lock};
use crate::host::container;
use crate::settings::Settings;

/// An agent that is still starting answers only afterwards.
const PATIENCE: Duration = Duration::from_secs(90);
const LOCK_POLL: Duration = Duration::from_millis(20);
const ASKING_PACE: Duration = Duration::from_secs(1);

/// The node's lock. An agent in a container gets it from one in another container.
pub fn take_node() -> Result<Lock> {
    let (began, mut next_request) = (Instant::now(), Instant::now());
    loop {
        match lock::acquire() {
            Err(error) if container::is_left() && error.is::<lock::Held>() && began.elapsed() < PATIENCE => {
                if Instant::now() >= next_request {
                    let request = Request::HandOver { successor: std::process::id() };
                    // No answer comes from one that is starting or stopping.
                    let is_willing = client::ask(&Settings::default(), request).ok().flatten();
                    ensure!(
                        is_willing != Some(false),
                        "{error}. It runs on the host, so it does not hand over"
                    );
                    next_request = Instant::now() + ASKING_PACE;
                }
                std::thread::sleep(LOCK_POLL);
            }
            result => return result,
        }
    }
}

/// Replaces this process by one that holds nothing, and ends with `successor`. Returns only a failure.
pub fn make_way_for(successor: u32) -> anyhow::Error {
    let error =
        Command::new("/proc/self/exe").arg0("allocguard").args(["stand-by", &successor.to_string()]).exec();
    anyhow::Error::from(error).context("cannot stand by")
}

/// When this returns, the container is restarted and guards again.
pub fn stand_by(successor: u32) {
    while Path::new(&format!("/proc/{successor}")).exists() {
        std::thread::sleep(ASKING_PACE);
    }
}

/// Whether the node's agent is in the caller's container. The HTTP port cannot tell: both pods share it.
pub fn is_held_here() -> bool {
    let cgroups = |process: &str| fs::read(format!("/proc/{process}/cgroup")).ok();
    lock::last_holder().is_some_and(|pid| cgroups(&pid.to_string()) == cgroups("self"))
}
