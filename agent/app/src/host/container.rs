//! Running from a container.
//!
//! The agent's threads enter the host's mount and cgroup namespaces. So it needs no host mounts, finds any
//! distribution's paths, and has the host's programs. The first thread stays behind: a runtime's `exec` joins
//! that thread's namespaces, and only there do the cluster's names resolve.

use std::fs::{self, File};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{OnceLock, mpsc};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use tokio::sync::oneshot;

/// The new thread gets as much stack as a process's first thread has.
const STACK_BYTES: usize = 8 << 20;

/// Something for the thread that has stayed behind.
type Errand = Box<dyn FnOnce() + Send>;

struct Container {
    root: File,
    errands: mpsc::Sender<Errand>,
}

static LEFT: OnceLock<Container> = OnceLock::new();

pub fn is_left() -> bool {
    LEFT.get().is_some()
}

/// Runs `work` on the host, and ends the process with its result. Returns only if no thread can be started.
pub fn leave_for(work: impl FnOnce(Result<()>) -> u8 + Send + 'static) -> io::Result<()> {
    let (errands, asked) = mpsc::channel::<Errand>();
    let root = File::open("/")?;
    LEFT.get_or_init(|| Container { root, errands });
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        // Without this, a panic would leave the first thread waiting for ever.
        let code = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(enter_host())));
        std::process::exit(code.map_or(101, i32::from))
    })?;
    asked.into_iter().for_each(|errand| errand());
    Ok(())
}

fn enter_host() -> Result<()> {
    let hosts = |kind| {
        let path = format!("/proc/1/ns/{kind}");
        File::open(&path).with_context(|| format!("cannot open {path}, which takes CAP_SYS_PTRACE"))
    };
    let (mounts, cgroups) = (hosts("mnt")?, hosts("cgroup")?);
    ensure!(
        fs::read_link("/proc/1/ns/mnt")? != fs::read_link("/proc/self/ns/mnt")?,
        "the first process is in this mount namespace. Give the container the host's PID namespace"
    );
    unshare(CloneFlags::CLONE_FS)
        .and_then(|()| setns(cgroups, CloneFlags::CLONE_NEWCGROUP))
        .and_then(|()| setns(mounts, CloneFlags::CLONE_NEWNS))
        .context("that takes CAP_SYS_ADMIN and CAP_SYS_CHROOT")
}

/// Where a file of the container's own can be reached. Outside a container, that is where it is.
pub fn own_file(path: &Path) -> PathBuf {
    let Some(container) = LEFT.get() else { return path.to_owned() };
    Path::new("/proc/self/fd")
        .join(container.root.as_raw_fd().to_string())
        .join(path.strip_prefix("/").unwrap_or(path))
}

/// Resolves a name by the container's `resolv.conf` and `hosts`, if the agent has left a container.
pub async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let Some(container) = LEFT.get() else {
        return Ok(tokio::net::lookup_host((host, port)).await?.collect());
    };
    let ((sender, answer), host) = (oneshot::channel(), host.to_owned());
    let look_up = move || sender.send((host, port).to_socket_addrs().map(Vec::from_iter));
    // A name server that hangs must not hold up the other sinks.
    let _ = container.errands.send(Box::new(|| drop(std::thread::Builder::new().spawn(look_up))));
    answer.await.map_err(|_| io::Error::other("cannot start a thread to look the name up"))?
}

/// Replaces this process by a program that is back in the container. Returns only a failure.
pub fn exec_inside(mut program: Command) -> io::Error {
    let Some(container) = LEFT.get() else { return program.exec() };
    let (sender, failure) = mpsc::channel();
    let _ = container.errands.send(Box::new(move || drop(sender.send(program.exec()))));
    failure.recv().unwrap_or_else(io::Error::other)
}
