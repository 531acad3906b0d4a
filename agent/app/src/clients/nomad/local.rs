//! Finding Nomad's client among the processes, and where it listens.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};

use crate::host::processes::{self, namespace};
use crate::text;

/// The kernel spares the writes of processes whose names begin so.
pub const PROGRAM: &str = "nomad";
pub const USUAL_PORT: u16 = 4646;
const SERVER_PORTS: [u16; 2] = [4647, 4648];

#[derive(Clone, Debug, PartialEq)]
pub struct LocalClient {
    pub pid: i32,
    start_time: u64,
    /// `None` with `-dev`, which keeps no state.
    pub state_dir: Option<PathBuf>,
}

impl LocalClient {
    pub fn find() -> Option<Self> {
        processes::named(|name| name.starts_with(PROGRAM)).find_map(|process| Self::from_process(&process))
    }

    fn from_process(process: &Process) -> Option<Self> {
        let stat = process.stat().ok()?;
        // It is sent the token. Anyone can name a process so, and a container can run a cluster of its own.
        let is_beside =
            namespace(process.pid, "pid").is_none_or(|theirs| Some(theirs) == namespace("self", "pid"));
        let arguments = process.cmdline().ok()?;
        if process.status().ok()?.ruid != 0 || !is_beside || arguments.get(1)? != "agent" {
            return None;
        }
        // A server has no such file.
        let state_dir = process.fd().into_iter().flatten().flatten().find_map(|open| match open.target {
            FDTarget::Path(path) if path.ends_with("state.db") => path.parent().map(Path::to_owned),
            _ => None,
        });
        let is_dev = arguments
            .iter()
            .any(|word| word.starts_with('-') && word.trim_start_matches('-').starts_with("dev"));
        (state_dir.is_some() || is_dev).then_some(Self {
            pid: process.pid,
            start_time: stat.starttime,
            state_dir,
        })
    }

    pub fn is_alive(&self) -> bool {
        let stat = Process::new(self.pid).and_then(|process| process.stat());
        stat.is_ok_and(|stat| stat.starttime == self.start_time && stat.state != 'Z')
    }

    pub fn node_id(&self) -> Option<String> {
        Some(text::read(&self.state_dir.as_ref()?.join("client-id")).ok()?.0.trim().to_owned())
    }

    /// Its HTTP API. An agent that is a server too has two more ports, which are the usual ones or else higher.
    pub fn address(&self) -> Option<SocketAddr> {
        let descriptors = Process::new(self.pid).ok()?.fd().ok()?.flatten();
        let own: Vec<_> = descriptors
            .filter_map(|open| if let FDTarget::Socket(inode) = open.target { Some(inode) } else { None })
            .collect();
        let table = procfs::net::tcp().into_iter().chain(procfs::net::tcp6()).flatten();
        let listening = table.filter(|entry| entry.state == TcpState::Listen && own.contains(&entry.inode));
        let address = listening.map(|entry| entry.local_address).min_by_key(|address| {
            (
                address.port() != USUAL_PORT,
                SERVER_PORTS.contains(&address.port()),
                address.port(),
                !address.ip().is_loopback(),
            )
        })?;
        Some(if address.ip().is_unspecified() {
            (Ipv4Addr::LOCALHOST, address.port()).into()
        } else {
            address
        })
    }
}
