//! Proving the programs on Unix sockets, on sockets of the agent's own. The caller sets their maps anew afterwards.

use std::fs;
use std::io::{IoSlice, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use allocguard_core::model::{CgroupId, Outcome};
use anyhow::{Result, anyhow, ensure};

use super::trial::{SCRATCH, on_scratch, seen};
use super::{Capability, GuardedSocket, Happening, Kernel, KernelEvent, SocketHappening};
use crate::host::mounts::SeenFolder;

fn inode(socket: impl AsFd) -> Result<u64> {
    Ok(nix::sys::stat::fstat(socket)?.st_ino)
}

/// The trial's own failure, for each capability that depends on it.
fn outcome(result: &Result<bool>, otherwise: &str) -> Result<()> {
    ensure!(*result.as_ref().map_err(|error| anyhow!("{error:#}"))?, "the hooks attached, but {otherwise}");
    Ok(())
}

impl Kernel {
    fn own_socket_events(&mut self) -> Vec<KernelEvent> {
        let own = self.events.own_pid;
        self.events.pick(|event| event.actor.pid == own && matches!(event.what, Happening::Socket(_)))
    }

    pub(super) fn prove_sockets(&mut self) {
        let policy = &mut self.sockets;
        let refusal = on_scratch(|| {
            let [path, other] = ["plugin.sock", "other"].map(|name| Path::new(SCRATCH).join(name));
            policy.watch([fs::metadata(SCRATCH)?.ino()], &[]);
            let listener = UnixListener::bind(&path)?;
            let _ = UnixListener::bind(&path);
            let (file, socket) = (fs::metadata(&path)?.ino(), inode(&listener)?);
            let guard = GuardedSocket {
                path: path.clone(),
                file,
                socket,
                owner: CgroupId(u64::MAX),
                spares_host: false,
            };
            policy.refuse(&[guard], &[], |_| true);
            let is_kept = fs::rename(&path, other).is_err() && fs::remove_file(&path).is_err();
            drop(listener);
            let is_freed = fs::remove_file(&path).is_ok();
            drop(UnixListener::bind(&path));
            fs::remove_file(&path)?;
            Ok(is_kept && is_freed)
        });
        self.sockets.refuse(&[], &[], |_| false);
        self.sockets.watch([], &[]);
        let events = self.own_socket_events();
        let removals = events
            .iter()
            .filter(|event| matches!(event.what, Happening::Socket(SocketHappening::Removed { .. })));
        let watched = seen(&events, "a failed bind", |event| matches!(event.outcome, Outcome::Failed(_)))
            .and_then(|()| outcome(&Ok(removals.count() >= 2), "did not see a socket renamed and unlinked"));
        self.conclude(Capability::SocketEvents, "a socket was seen to come and go", watched);
        let refused = outcome(&refusal, "did not refuse exactly the removal of a live socket");
        self.conclude(Capability::SocketRefusal, "a live socket was kept, and a dead one was not", refused);
    }

    pub(super) fn prove_runtime_callers(&mut self) {
        if !self.is_waiting(Capability::RuntimeCallers) {
            return;
        }
        let called = on_scratch(|| {
            let path = Path::new(SCRATCH).join("crio.sock");
            let _listener = UnixListener::bind(&path)?;
            Ok(UnixStream::connect(path).map(drop)?)
        });
        let own = self.events.own_pid;
        let events =
            self.events.pick(|event| event.actor.pid == own && matches!(event.what, Happening::Call(..)));
        let result = called
            .and_then(|()| seen(&events, "a call", |event| matches!(event.what, Happening::Call(_, Some(_)))))
            .and_then(|()| {
                seen(&events, "a call's end", |event| matches!(event.what, Happening::Call(_, None)))
            });
        self.conclude(Capability::RuntimeCallers, "a call to a runtime's socket was seen", result);
    }

    pub(super) fn prove_failed_binds(&mut self) {
        let own = self.events.own_pid;
        let _ = UnixListener::bind("/proc/allocguard/trial.sock");
        let events = self
            .events
            .pick(|event| event.actor.pid == own && matches!(event.what, Happening::BindFailed(_)));
        let dev = SeenFolder::of(nix::unistd::gettid().as_raw(), Path::new("/dev"))
            .and_then(|dev| dev.fingerprint());
        let listed = seen(
            &events,
            "this process's /dev among its mounts",
            |event| matches!(&event.what, Happening::BindFailed(bind) if !bind.is_complete || dev.is_some_and(|dev| bind.mounts.contains(&dev))),
        );
        self.conclude(Capability::FailedBinds, "a failed bind came with its process's mounts", listed);
    }

    pub(super) fn prove_nri(&mut self) {
        let (policy, own) = (&mut self.sockets, self.events.own_pid);
        let refusal = on_scratch(|| {
            let path = Path::new(SCRATCH).join("trial.sock");
            let _listener = UnixListener::bind(&path)?;
            policy.watch([], std::slice::from_ref(&path));
            let mut first = UnixStream::connect(&path)?;
            first.write_all(b"one")?;
            ensure!(
                first.write_vectored(&[b"two", b"six"].map(|part| IoSlice::new(part)))? == 6,
                "a short write"
            );
            policy.refuse(&[], &[(own, inode(&first)?)], |_| true);
            let is_barred = UnixStream::connect(&path).is_err();
            drop(first);
            Ok(is_barred && UnixStream::connect(&path).is_ok())
        });
        self.sockets.refuse(&[], &[], |_| false);
        let sent = self.own_socket_events().into_iter().flat_map(|event| match event.what {
            Happening::Socket(SocketHappening::NriSent { bytes, .. }) => bytes,
            _ => Vec::new(),
        });
        let watched = outcome(&Ok(sent.eq(*b"onetwosix")), "did not see what was sent");
        self.conclude(Capability::NriRegistrations, "a connection's first bytes were seen", watched);
        if !self.policy.is_disarmed() {
            let refused = outcome(&refusal, "did not refuse exactly the second connection");
            self.conclude(
                Capability::NriRefusal,
                "a second connection was refused while the first was open",
                refused,
            );
        }
    }
}
