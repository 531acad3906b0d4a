//! The agent: starting, waiting for something to happen, making a round, and stopping.

pub mod client;
pub mod control;
mod guard;
pub mod host_copy;
pub mod http;
mod label;
pub mod lock;
mod node_state;
pub mod succession;

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};

use self::control::Request;
use self::guard::Guard;
use self::label::DisarmLabel;
use crate::audit::{Audit, Body, Silence, Stage, Status};
use crate::clients::systemd;
use crate::host::files::make_folder;
use crate::host::run_dir::RUN_DIR;
use crate::host::{container, processes};
use crate::memory;
use crate::monitor::Monitor;
use crate::settings::Settings;

struct Daemon {
    /// The settings from flags and variables alone. A reload merges the file into them again.
    flags: Settings,
    guard: Guard,
    audit: Audit,
    /// The guard's descriptors.
    wakers: Vec<AsyncFd<OwnedFd>>,
    label: DisarmLabel,
    /// The process that has asked for the node.
    successor: Option<u32>,
}

/// Returns the process that it has stopped for, unless a signal stopped it.
pub async fn run(flags: Settings, settings: Settings) -> Result<Option<u32>> {
    let is_root = nix::unistd::geteuid().is_root();
    // Like the port and the control socket, it is held for as long as this program runs.
    let _lock = std::mem::ManuallyDrop::new(is_root.then(succession::take_node).transpose()?);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let (listener, state_dir) = (http::bind(settings.listen()).await?, settings.state_dir());
    let run_dir = if is_root { RUN_DIR.into() } else { state_dir.clone() };
    let _ = make_folder(&run_dir);
    let _ = processes::raise_descriptor_limit();
    let mut audit = Audit::start(&settings, &run_dir)?;
    let mut calls = control::start(&run_dir, state_dir, &audit);
    let mut label = DisarmLabel::follow(&settings);
    label.settle().await;
    let guard = Guard::start(settings, &mut audit, None).await?;
    tokio::spawn(http::serve(listener, audit.metrics.clone()));
    if let Err(error) = systemd::notify_ready() {
        tracing::warn!("cannot tell systemd that the agent is ready: {error}");
    }

    let mut daemon = Daemon { flags, wakers: wakers(&guard)?, guard, audit, label, successor: None };
    memory::return_all();
    let mut watchdog = systemd::Watchdog::from_environment();
    while daemon.successor.is_none() {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => drop(daemon.reload().await),
            Some((request, reply)) = calls.recv() => drop(reply.send(daemon.answer(request).await)),
            never = watchdog.feed() => match never {},
            () = wake(&daemon.wakers) => {}
            () = daemon.guard.monitor.wait_for_work() => {}
        }
        daemon.guard.label_problem = daemon.label.problem();
        daemon.guard.round(&mut daemon.audit).await;
    }
    drop(calls);
    let last = daemon.guard.stop(&mut daemon.audit).await;
    daemon.audit.finish(last).await;
    Ok(daemon.successor)
}

fn wakers(guard: &Guard) -> Result<Vec<AsyncFd<OwnedFd>>> {
    let kernel = guard.monitor.host.kernel.as_ref().map(AsFd::as_fd);
    let sources =
        [guard.monitor.host.authorities.watch.as_fd(), guard.switches.as_fd()].into_iter().chain(kernel);
    let register = |source: std::os::fd::BorrowedFd| {
        let owned = source.try_clone_to_owned()?;
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        Ok(unsafe { AsyncFd::register_with_interest(owned, Interest::READABLE) }?)
    };
    sources.map(register).collect()
}

/// The round that follows reads everything, so readiness can be cleared beforehand.
async fn wake(sources: &[AsyncFd<OwnedFd>]) {
    use std::task::Poll;
    std::future::poll_fn(|context| {
        let mut is_ready = |source: &AsyncFd<OwnedFd>| match source.poll_read_ready(context) {
            Poll::Ready(Ok(mut guard)) => {
                guard.clear_ready();
                true
            }
            _ => false,
        };
        if sources.iter().any(&mut is_ready) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await
}

impl Daemon {
    async fn answer(&mut self, request: Request) -> Result<Value> {
        let (status, what, silence) = match request {
            Request::Overview { with_users } => {
                let mut overview = self.guard.overview(&self.audit, with_users);
                overview.not_covered.extend(self.label.problem());
                return Ok(serde_json::to_value(overview)?);
            }
            Request::Watch => {
                let Monitor { host, rounds, .. } = &mut self.guard.monitor;
                return Ok(host.isolation.watch(&rounds.engine).into());
            }
            Request::HandOver { successor } => {
                self.successor = container::is_left().then_some(successor);
                return Ok(self.successor.is_some().into());
            }
            Request::Reload => return self.reload().await.map(|()| "The configuration is reloaded.".into()),
            Request::Records(_) => bail!("records are not asked of the main loop"),
            Request::Silence(silence, finding) => {
                (Status::Silenced, "begins", self.add_silence(silence, finding)?)
            }
            Request::EndSilence(id) => (Status::SilenceEnded, "was ended", self.audit.silences.end(&id)?),
        };
        // By the time that the command returns, maintenance holds.
        self.guard.monitor.rounds.request_scan();
        self.guard.follow_switch(&mut self.audit);
        Ok(self
            .audit
            .note_silence(status, self.guard.monitor.rounds.engine.mode(), what, silence)
            .await
            .into())
    }

    fn add_silence(&mut self, mut silence: Silence, finding: Option<String>) -> Result<Silence> {
        if let Some(id) = finding {
            let found = self.audit.open_findings().into_iter().find(|finding| finding.id == id);
            let found = found.with_context(|| {
                format!("no open finding has the id {id:?}; `allocguard status` lists them")
            })?;
            (silence.key, silence.rule) = (Some(found.key), Some(found.fault.rule));
        }
        self.audit.silences.add(silence.clone())?;
        Ok(silence)
    }

    async fn reload(&mut self) -> Result<()> {
        let result = self.try_reload().await;
        if let Err(error) = &result {
            let why = format!("{error:#}").replace(":\n  ", ": ").replace("\n  ", "; ");
            let message = format!("The configuration was not reloaded, and the earlier one stays: {why}.");
            self.audit.publish([Body::agent(
                Status::ReloadFailed,
                self.guard.monitor.rounds.engine.mode(),
                message,
            )]);
        }
        result
    }

    async fn try_reload(&mut self) -> Result<()> {
        let settings = self.flags.clone().load()?;
        if let Some(key) = settings.needs_restart(&self.guard.settings) {
            bail!("{key} can be changed only by a restart");
        }
        let unjudged = self.guard.last_round(&mut self.audit).await;
        self.guard = Guard::start(settings, &mut self.audit, Some(&self.guard)).await?;
        self.audit.lose(Stage::Kernel, unjudged);
        self.label = DisarmLabel::follow(&self.guard.settings);
        self.audit.configure(&self.guard.settings);
        memory::return_all();
        // The new configuration is in force by now, so this is no failure of the reload.
        self.wakers = wakers(&self.guard)
            .inspect_err(|error| tracing::error!("until a restart, changes are found only by scans: {error}"))
            .unwrap_or_default();
        Ok(())
    }
}
