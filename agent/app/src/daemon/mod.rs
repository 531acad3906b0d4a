//! The agent: starting, waiting for something to happen, making a round, and stopping.

pub mod handover;
mod http;
pub mod lock;
pub mod switch;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocguard_core::engine::Input;
use allocguard_core::model::{CpuSet, Event, EventKind, Mode};
use anyhow::{Context, Result};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use self::handover::Starts;
use crate::audit::{Body, Cluster, Metrics, Status, Stream};
use crate::clients::systemd;
use crate::host::cgroups::Hierarchy;
use crate::host::{clock, processes};
use crate::kernel::pins::{self, Pinned};
use crate::kernel::{self, Kernel};
use crate::monitor::Monitor;
use crate::repair::narrowed;
use crate::settings::Settings;
use crate::sources::Watch;

const RUN_DIR: &str = "/run/allocguard";

/// A file that lasts until the next boot.
pub fn run_file(name: &str) -> PathBuf {
    Path::new(RUN_DIR).join(name)
}

fn create_run_dir() -> Result<()> {
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(RUN_DIR)
        .with_context(|| format!("cannot create {RUN_DIR}"))
}

struct Daemon {
    monitor: Monitor,
    stream: Stream,
    metrics: Arc<Metrics>,
    cluster: Option<Cluster>,
    pinned: Option<Pinned>,
    switches: Watch,
    disarmed: bool,
    /// As last saved.
    starts: Starts,
    /// The CPUs that the agent was started on, and those of them that it keeps to now.
    allowed_cpus: CpuSet,
    own_cpus: CpuSet,
}

pub async fn run(settings: &Settings) -> Result<()> {
    let is_root = nix::unistd::geteuid().is_root();
    let _lock = is_root.then(lock::acquire).transpose()?;
    let mut stop = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let address = settings.listen();
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}; see --listen"))?;
    let mut daemon = Daemon::start(settings, is_root).await?;
    tokio::spawn(http::serve(listener, daemon.metrics.clone()));
    if let Err(error) = systemd::notify_ready() {
        tracing::warn!("cannot tell systemd that the agent is ready: {error}");
    }

    let readable = |source: &dyn AsFd| {
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        anyhow::Ok(unsafe {
            AsyncFd::register_with_interest(source.as_fd().try_clone_to_owned()?, Interest::READABLE)
        }?)
    };
    let (files, switches) = (readable(&daemon.monitor.watch)?, readable(&daemon.switches)?);
    let events = daemon.monitor.kernel.as_ref().map(|kernel| readable(kernel)).transpose()?;
    loop {
        let pause = daemon.monitor.next_round().saturating_sub(clock::now());
        let [terminate, interrupt] = &mut stop;
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            () = wake(events.as_ref()) => {}
            () = wake(Some(&files)) => {}
            () = wake(Some(&switches)) => {}
            () = tokio::time::sleep(pause) => {}
            () = daemon.monitor.source.api_changed() => daemon.monitor.request_ledger_now(),
            Some(result) = daemon.monitor.access_repairs.join_next() => daemon.monitor.feed_all(result),
            answer = daemon.monitor.units.next_answer() => {
                let right = daemon.monitor.engine.unit_values(answer.key.0, answer.key.1, clock::now());
                daemon.monitor.units.act_on(answer, right);
            }
        }
        daemon.follow_switch();
        daemon.round().await;
    }
    daemon.stop(settings).await;
    Ok(())
}

/// The round that follows reads everything, so readiness can be cleared beforehand.
async fn wake(source: Option<&AsyncFd<OwnedFd>>) {
    match source {
        Some(source) if let Ok(mut guard) = source.readable().await => guard.clear_ready(),
        _ => std::future::pending().await,
    }
}

impl Daemon {
    /// Returns once the hooks are proven and the first scan is done.
    async fn start(settings: &Settings, is_root: bool) -> Result<Self> {
        let hierarchy = Hierarchy::find()?;
        let earlier = if is_root { pins::all()? } else { Vec::new() };
        let mut kernel = Kernel::start(&hierarchy, settings)
            .inspect_err(|error| tracing::warn!("no kernel hooks: {error:#}. Faults are found by scans, without their writers, and nothing is refused"))
            .ok();
        let pinned = kernel.as_mut().and_then(|kernel| {
            kernel
                .pin()
                .inspect_err(|error| tracing::warn!("refusals will end with this process: {error:#}"))
                .ok()
        });
        let cutoff = kernel.as_ref().map_or_else(clock::now, |kernel| kernel.attached_at);
        let unread = earlier
            .iter()
            .filter_map(Pinned::unread_events)
            .flatten()
            .filter(|event| event.at < cutoff)
            .collect();
        let mut monitor = Monitor::new(settings, settings.engine(), hierarchy, kernel)?;
        monitor.inherit(unread, narrowed::load());
        let starts = handover::load(Starts::FILE);
        monitor.recall(&starts);
        let allowed_cpus = processes::affinity(std::process::id().cast_signed()).unwrap_or_default();
        let server = monitor.source.kubelet().and_then(|kubelet| kubelet.server.clone());
        let mut daemon = Self {
            cluster: server.filter(|_| settings.report_to_cluster != Some(false)).map(Cluster::start),
            monitor,
            stream: Stream::start(settings.node_name(), std::io::stdout())?,
            metrics: Metrics::new().into(),
            pinned,
            switches: Watch::new()?,
            disarmed: false,
            starts,
            own_cpus: allowed_cpus.clone(),
            allowed_cpus,
        };
        daemon.follow_switch();
        let records = daemon.monitor.round().await?;
        daemon.publish(records);
        daemon.follow_nri_socket();
        // Only now, with the new policy armed, do the earlier programs go.
        for old in earlier {
            let lost = old.unreported_losses();
            daemon.publish((lost > 0).then(|| Body::gap("kernel", lost)));
            old.remove()?;
        }
        daemon.after_round();
        for what in daemon.monitor.unchecked_sources() {
            tracing::warn!("not checked: {what}");
        }
        let source =
            daemon.monitor.source.describe().unwrap_or_else(|missing| format!("nothing yet ({missing})"));
        daemon.report_coverage(
            Status::Ready,
            format!("allocguard is ready, and takes allocations from {source}."),
        );
        Ok(daemon)
    }

    async fn round(&mut self) {
        match self.monitor.round().await {
            Ok(records) => self.publish(records),
            Err(error) => {
                tracing::error!("{error:#}");
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
        }
        if self.follow_nri_socket() {
            self.report_coverage(
                Status::Coverage,
                "The node has an NRI socket, which is now watched.".to_owned(),
            );
        }
        self.after_round();
    }

    /// Returns whether hooks were attached.
    fn follow_nri_socket(&mut self) -> bool {
        let monitor = &mut self.monitor;
        let is_attached =
            monitor.plugins.has_nri_socket() && monitor.kernel.as_mut().is_some_and(Kernel::attach_nri);
        if is_attached {
            monitor.watch_sockets();
            monitor.plugins.search_all();
        }
        is_attached
    }

    fn after_round(&mut self) {
        if self.pinned.take_if(|pinned| !pinned.exists()).is_some() {
            self.monitor.kernel = None;
            self.report_coverage(
                Status::Coverage,
                "The programs were unloaded. Until a restart, the agent only scans.".to_owned(),
            );
        }
        if let Some(kernel) = &mut self.monitor.kernel {
            kernel.flush_log();
            if kernel.prove_cpusets() | kernel.prove_unbinds() {
                self.report_coverage(Status::Coverage, "More hooks have now been tried.".to_owned());
            }
        }
        let starts = self.monitor.starts();
        if starts != self.starts {
            let _ = handover::save(Starts::FILE, &starts).inspect_err(|error| tracing::warn!("{error:#}"));
            self.starts = starts;
        }
        if let Some(cluster) = &mut self.cluster {
            cluster.set_integrity(self.monitor.engine.integrity());
            let problems = cluster.new_problems().into_iter();
            self.publish(
                problems.map(|why| Body::Event(Event::new(EventKind::SetupUnchecked, why, None).into())),
            );
        }
        self.stay_off_exclusive_cpus();
        self.stream.report_losses();
        let armed = self.monitor.kernel.as_ref().is_some_and(|kernel| kernel.policy.is_armed());
        self.metrics.set_state(self.monitor.engine.mode(), armed, self.monitor.workload_count());
    }

    fn stay_off_exclusive_cpus(&mut self) {
        let free = self.monitor.free_cpus();
        let wanted = if self.allowed_cpus.intersects(&free) { &self.allowed_cpus & &free } else { free };
        if wanted != self.own_cpus && !wanted.is_empty() {
            if let Err(error) = processes::confine_self(&wanted) {
                tracing::warn!("cannot move the agent to CPUs {wanted}: {error}");
            }
            self.own_cpus = wanted;
        }
    }

    fn follow_switch(&mut self) {
        let was_touched = self.switches.has_changed();
        if !(was_touched || self.monitor.is_scan_due()) {
            return;
        }
        self.switches.follow(&switch::files());
        self.switches.settle();
        let reason = switch::reason_disarmed();
        if reason.is_some() == self.disarmed && !was_touched {
            return;
        }
        self.disarmed = reason.is_some();
        if let Some(kernel) = &mut self.monitor.kernel {
            kernel.policy.set_disarmed(self.disarmed);
        }
        self.monitor.feed_all([Input::Disarmed(self.disarmed)]);
        self.monitor.request_scan();
        let mode = self.monitor.engine.mode();
        self.publish([match reason {
            Some(reason) => Body::agent(
                Status::Disarmed,
                mode,
                format!("Refusals and repairs are suspended by {reason}."),
            ),
            None => Body::agent(Status::Armed, mode, "Refusals and repairs are resumed."),
        }]);
    }

    fn report_coverage(&mut self, status: Status, message: String) {
        let coverage = self.monitor.kernel.as_ref().map(|kernel| kernel.coverage.clone()).unwrap_or_default();
        for (capability, status) in &coverage {
            if let kernel::Status::Missing(why) = status {
                tracing::warn!("no {capability}: {why}. So {}", capability.consequence());
            }
        }
        self.publish([Body::agent(status, self.monitor.engine.mode(), message).with_coverage(coverage)]);
    }

    fn publish(&mut self, records: impl IntoIterator<Item = Body>) {
        for body in records {
            match (&body, &self.cluster) {
                (Body::Agent { message, .. }, _) => tracing::info!("{message}"),
                (Body::Event(event), _) if event.event == EventKind::SetupUnchecked => {
                    tracing::warn!("{}", crate::text::inert(&event.message));
                }
                (Body::Finding(finding), Some(cluster)) => {
                    self.metrics.count_lost("kubernetes", cluster.add(finding))
                }
                _ => {}
            }
            self.metrics.count(&body);
            if !self.stream.send(&body) {
                self.metrics.count_lost("stdout", 1);
            }
        }
    }

    /// In `enforce` the programs stay, so that an upgrade leaves no gap. In the other modes nothing does.
    async fn stop(mut self, settings: &Settings) {
        // With no agent to follow the pool, what it narrowed could stay narrow for good.
        if let Err(error) = narrowed::undo(settings).await {
            tracing::warn!("{error:#}");
        }
        let mode = self.monitor.engine.mode();
        let message = match self.pinned.take() {
            Some(_) if mode == Mode::Enforce => {
                "allocguard has stopped. Refusals go on until the ledger changes, the lease ends or `allocguard unload` is run.".to_owned()
            }
            Some(pinned) if let Err(error) = pinned.remove() => format!("allocguard has stopped, but {error:#}."),
            _ => "allocguard has stopped, and left nothing in the kernel.".to_owned(),
        };
        self.publish([Body::agent(Status::Stopped, mode, message)]);
        if let Some(cluster) = self.cluster {
            cluster.stop().await;
        }
        self.stream.finish();
    }
}
