//! One container's agent taking over from another's.
//!
//! Deleting a pod changes the kubelet's state, which suspends refusals until an agent has read it. So in an upgrade
//! the new pod starts first and asks the old one to stop. That one then stands by, and guards again if the new
//! one fails. It must not end for that: a restart makes its pod unready, which has the DaemonSet delete it and go on
//! to the next nodes.

use std::ffi::OsString;
use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::client;
use super::control::Request;
use super::lock::{self, Lock};
use crate::host::container;
use crate::settings::Settings;

/// An agent that is still starting answers only afterwards.
const PATIENCE: Duration = Duration::from_secs(90);
/// Less than the minute after which the chart's readiness probe gives up.
const LONGEST_HANG: Duration = Duration::from_secs(45);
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

#[derive(clap::Args)]
pub struct StandBy {
    successor: i32,
    /// The port that both pods' probes ask.
    address: SocketAddr,
    /// The arguments with which to guard again.
    #[arg(last = true)]
    arguments: Vec<OsString>,
}

fn this_program() -> Command {
    let mut program = Command::new("/proc/self/exe");
    program.arg0("allocguard");
    program
}

/// Replaces this process by one that holds nothing. Returns only a failure.
pub fn make_way_for(successor: u32, address: SocketAddr) -> anyhow::Error {
    let mut program = this_program();
    program
        .args(["stand-by", &successor.to_string(), &address.to_string(), "--"])
        .args(std::env::args_os().skip(1));
    anyhow::Error::from(container::exec_inside(program)).context("cannot stand by")
}

/// Whether someone has the port, and does not answer.
fn is_hung(address: SocketAddr) -> bool {
    let ask = || {
        let mut stream = TcpStream::connect_timeout(&address, ASKING_PACE)?;
        stream.set_read_timeout(Some(ASKING_PACE))?;
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
        stream.read_to_end(&mut Vec::new())
    };
    ask().is_err_and(|error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut))
}

/// Becomes the agent again once the successor has gone. Returns only a failure.
pub fn stand_by(StandBy { successor, address, arguments }: StandBy) -> anyhow::Error {
    let (process, mut last_well) = (Pid::from_raw(successor), Instant::now());
    while successor > 0 && Path::new(&format!("/proc/{successor}")).exists() {
        if last_well.elapsed() > LONGEST_HANG {
            eprintln!(
                "The new agent, pid {successor}, has not answered for {LONGEST_HANG:?}, so it is ended."
            );
            let _ = kill(process, Signal::SIGKILL);
            last_well = Instant::now();
        } else if !is_hung(address) {
            last_well = Instant::now();
        }
        std::thread::sleep(ASKING_PACE);
    }
    anyhow::Error::from(this_program().args(arguments).exec()).context("cannot guard again")
}

/// Whether the node's agent is in the caller's container. The HTTP port cannot tell: both pods share it.
pub fn is_held_here() -> bool {
    let cgroups = |process: &str| fs::read(format!("/proc/{process}/cgroup")).ok();
    lock::last_holder().is_some_and(|pid| cgroups(&pid.to_string()) == cgroups("self"))
}
