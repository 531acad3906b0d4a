//! `allocguard check`: the agent's own rounds, without hooks, until everything is decided.

use std::time::Duration;

use allocguard_core::engine;
use allocguard_core::model::{Finding, Modes, Severity};
use anyhow::Result;
use serde::Serialize;

use super::{FAILED, FOUND, Output};
use crate::audit::summary;
use crate::daemon::handover::{self, Starts};
use crate::host::cgroups::Hierarchy;
use crate::host::clock;
use crate::host::reach::{self, Intruder};
use crate::monitor::Monitor;
use crate::settings::Settings;
use crate::text;

const RECHECK: Duration = Duration::from_millis(500);
/// A little over the longest usual grace.
const LONGEST_WAIT: Duration = Duration::from_secs(35);

#[derive(clap::Args)]
pub struct Options {
    /// Also list the host tasks and interrupts that can run on exclusive CPUs
    #[arg(long, env = "ALLOCGUARD_ISOLATION")]
    isolation: bool,
    /// Also list each managed device, its owners, and the workloads that have it open
    #[arg(long, env = "ALLOCGUARD_DEVICES")]
    devices: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Serialize)]
struct Report {
    node: String,
    source: Option<String>,
    workloads: usize,
    findings: Vec<Finding>,
    /// What could not be judged, and why.
    unchecked: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    isolation: Option<Vec<Intruder>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    devices: Option<Vec<Device>>,
}

#[derive(Serialize)]
struct Device {
    path: String,
    number: String,
    owners: Vec<String>,
    open_in: Vec<String>,
}

fn devices(monitor: &Monitor) -> Vec<Device> {
    let mut users = monitor.device_users();
    let managed = monitor.engine.managed_devices().map(|(number, path, owners)| Device {
        path: path.to_owned(),
        number: number.to_string(),
        owners: owners.iter().map(ToString::to_string).collect(),
        open_in: users.remove(&number).unwrap_or_default(),
    });
    managed.collect()
}

pub async fn run(options: Options) -> Result<u8> {
    let settings = super::prepare(options.settings, true)?;
    let audit = engine::Settings { modes: Modes::default(), ..settings.engine() };
    let mut monitor = Monitor::new(&settings, audit, Hierarchy::find()?, None)?;
    monitor.recall(&Starts { held_since: Default::default(), ..handover::load(Starts::FILE) });
    monitor.source.wait_for_api().await;
    let deadline = clock::now() + LONGEST_WAIT.max(settings.engine().plugin_grace + 4 * RECHECK);
    monitor.round().await?;
    // Just after an allocation, a lagging workload and a double pin look alike. Time tells them apart.
    let is_worth_waiting = |monitor: &Monitor| {
        let engine = &monitor.engine;
        engine.suspects_a_device()
            || engine.setup().is_settling
            || monitor.next_mount_verdict().is_some()
            || !(engine.undecided().is_empty() || engine.is_outage())
    };
    while is_worth_waiting(&monitor) && clock::now() < deadline {
        tokio::time::sleep(RECHECK).await;
        monitor.request_scan();
        monitor.round().await?;
    }

    let mut unchecked = Vec::new();
    let source = monitor.source.describe().inspect_err(|missing| unchecked.push(missing.to_string())).ok();
    let why = if monitor.engine.is_outage() {
        "the orchestrator or the runtime is down"
    } else {
        "the ledger keeps changing"
    };
    unchecked.extend(
        monitor.engine.undecided().iter().map(|what| format!("{what} is not as promised, but {why}")),
    );
    unchecked.extend(
        monitor
            .unnamed_containers()
            .iter()
            .map(|path| format!("no runtime could name the container in {path}")),
    );
    if monitor.engine.manages_devices() && !nix::unistd::geteuid().is_root() {
        unchecked.push("only root can see which devices other users' processes hold".to_owned());
    }
    unchecked.extend(monitor.unchecked_sources().chain(monitor.engine.unchecked_tasks()));
    // Some allocations can never be checked, which must not fail every check of a healthy node.
    let is_complete = unchecked.is_empty();
    unchecked.extend(monitor.engine.unchecked_devices().cloned());
    unchecked.extend(monitor.engine.unchecked_cpusets().cloned());
    unchecked.extend(monitor.engine.setup().unchecked.values().cloned());
    if monitor.plugins.is_blind() {
        unchecked.push("plugins' sockets, which only root on the host can see".to_owned());
    }
    let report = Report {
        node: settings.node_name(),
        source,
        workloads: monitor.workload_count(),
        findings: monitor.engine.lasting_findings().cloned().collect(),
        unchecked,
        devices: options.devices.then(|| devices(&monitor)),
        isolation: options
            .isolation
            .then(|| reach::intruders(monitor.engine.exclusive_cpus(), &monitor.workload_pids())),
    };
    options.output.print(&report, || report.text())?;
    let has_findings = report.findings.iter().any(|finding| finding.fault.severity > Severity::Info);
    Ok(match (has_findings, is_complete) {
        _ if monitor.source.is_denied() => {
            super::complain("the ledger cannot be read by this user; run the check as root");
            FAILED
        }
        (true, _) => FOUND,
        (false, true) => 0,
        (false, false) => FAILED,
    })
}

impl Report {
    fn text(&self) -> String {
        let mut lines: Vec<String> = self.findings.iter().map(summary).collect();
        lines.extend(self.unchecked.iter().map(|what| format!("not checked: {}", text::inert(what))));
        if let Some(devices) = &self.devices {
            let row = |one: &Device| {
                [one.path.clone(), one.number.clone(), one.owners.join(", "), one.open_in.join(", ")]
            };
            lines.push(text::tabulate(["DEVICE", "NUMBER", "OWNERS", "OPEN IN"], devices.iter().map(row)));
        }
        match &self.isolation {
            Some(intruders) => {
                let row = |one: &Intruder| {
                    [one.kind.to_owned(), one.id.to_string(), one.name.clone(), one.cpus.to_string()]
                };
                lines.push(text::tabulate(
                    ["HOST", "ID", "NAME", "EXCLUSIVE CPUS"],
                    intruders.iter().map(row),
                ));
            }
            None if self.source.is_some() => {
                lines.push("Host tasks and interrupts are not checked; see --isolation.".to_owned())
            }
            None => {}
        }
        if let Some(source) = &self.source {
            lines.push(format!(
                "Findings: {}. Workloads: {}. Source: {}.",
                self.findings.len(),
                self.workloads,
                text::inert(source)
            ));
        }
        lines.join("\n") + "\n"
    }
}
