//! `allocguard doctor`: loads every program, tries it, and unloads it again.

use std::time::Duration;

use allocguard_core::model::{AuthorityId, Ledger};
use anyhow::Result;
use serde::Serialize;

use super::{FOUND, Output};
use crate::authorities::{Authorities, Coverage, Kind, Reading};
use crate::host::cgroups::{Hierarchy, Tree};
use crate::host::{clock, switch};
use crate::kernel::{Kernel, Status, pins};
use crate::settings::Settings;
use crate::starts::Starts;
use crate::text;

/// For Slurm's controller.
const LONGEST_WAIT: Duration = Duration::from_secs(35);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Serialize)]
pub struct Report {
    kernel: String,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: String,
    #[serde(flatten)]
    status: Status,
}

pub async fn run(options: Options) -> Result<u8> {
    let report = examine(&super::prepare(options.settings)?).await?;
    options.output.print(&report, || report.text())?;
    Ok(if report.missing().next().is_some() { FOUND } else { 0 })
}

fn unusable(ledger: &Ledger) -> Option<Status> {
    let of_workloads = ledger
        .api
        .iter()
        .filter(|_| Kind::of(Kind::id_of(&ledger.name)).is_secondary)
        .flat_map(|api| api.unreadable_cpus.values());
    let doubt = [&ledger.cpus.doubt, &ledger.mems.doubt, &ledger.devices.doubt]
        .into_iter()
        .flatten()
        .chain(of_workloads)
        .next()?;
    Some(Status::Missing(format!("{} cannot be used: {}", doubt.file, doubt.cause)))
}

/// Each workload of these has a record of its own, so the workloads have to be found first.
async fn secondary_statuses(authorities: &mut Authorities) -> Vec<(String, Status)> {
    let mut tree = Tree::default();
    let _ = Hierarchy::find().and_then(|hierarchy| tree.rescan(&hierarchy.root));
    tree.live.values().for_each(|cgroup| drop(authorities.recognise(&cgroup.path, false, false)));
    authorities.suspect_placers();
    let (mut readings, deadline) = (authorities.read_all().await, clock::now() + LONGEST_WAIT);
    while authorities.wait_for_an_answer(deadline).await {
        readings = authorities.read_all().await;
    }
    let status = |coverage: Coverage| {
        let own =
            readings.iter().map(|(_, reading)| &reading.ledger).find(|ledger| ledger.name == coverage.name);
        let status = own.and_then(unusable).unwrap_or(Status::Proven(coverage.to_string()));
        (coverage.name, status)
    };
    authorities.coverage().into_iter().map(status).collect()
}

/// The worst that holds of any ledger that has no row of its own.
fn ledger_status(authorities: &Authorities, readings: &[(AuthorityId, Reading)]) -> Status {
    let ledgers =
        || readings.iter().filter(|(id, _)| !Kind::of(*id).is_secondary).map(|(_, reading)| &reading.ledger);
    let has_placer = authorities.kinds().any(|kind| kind.base.is_some());
    let (Ok(found), []) = (authorities.describe(), &authorities.missing()[..]) else {
        return Status::Waiting(authorities.missing().join("; "));
    };
    if let Some(status) = ledgers().find_map(unusable) {
        status
    } else if let Some((id, _)) = readings.iter().find(|(_, reading)| !reading.vouched) {
        Status::Waiting(format!("{found}; nothing is refused until {}", Kind::of(*id).proof))
    } else if !has_placer
        && ledgers().any(|one| one.terms.is_open_to_nri)
        && ledgers().all(|one| one.cpus.value.is_none())
    {
        Status::Proven(format!("{found}; its CPU policy is not static, so cpusets are not judged"))
    } else {
        Status::Proven(found)
    }
}

pub async fn examine(settings: &Settings) -> Result<Report> {
    let mut checks = Vec::new();
    let mut note = |name: &str, status| checks.push(Check { name: name.to_owned(), status });
    match Hierarchy::find() {
        Err(error) => note("cgroups", Status::Missing(format!("{error:#}"))),
        Ok(hierarchy) => {
            let version = if hierarchy.is_v1() { 1 } else { 2 };
            note("cgroups", Status::Proven(format!("v{version} at {}", hierarchy.root.display())));
            match Kernel::start(&hierarchy, &settings.with_every_hook()).map(|mut kernel| {
                kernel.attach_nri();
                kernel
            }) {
                Err(error) => note(
                    "ebpf",
                    Status::Missing(format!(
                        "{error:#}. So faults are found by scans only, and nothing is refused"
                    )),
                ),
                Ok(kernel) => kernel.coverage.into_iter().for_each(|(capability, status)| match status {
                    Status::Missing(why) => note(
                        &capability.to_string(),
                        Status::Missing(format!("{why}. So {}", capability.consequence())),
                    ),
                    status => note(&capability.to_string(), status),
                }),
            }
        }
    }

    let mut authorities = Authorities::start(settings)?;
    authorities.recall(&Starts::load());
    authorities.wait_for_api().await;
    let readings = authorities.read_all().await;
    let secondary = secondary_statuses(&mut authorities).await;
    note("ledger", ledger_status(&authorities, &readings));
    secondary.into_iter().for_each(|(name, status)| note(&name, status));
    authorities.unchecked(|_| false).into_iter().for_each(|(name, why)| note(name, Status::Waiting(why)));
    let gaps = readings.into_iter().flat_map(|(_, reading)| reading.setup).flat_map(|setup| setup.unchecked);
    gaps.for_each(|(name, why)| note(&name, Status::Waiting(format!("not checked: {why}"))));
    if let Some(reason) = switch::reason_disarmed() {
        note("switch", Status::Waiting(format!("refusals and repairs are suspended by {reason}")));
    }
    if pins::all().is_ok_and(|pinned| !pinned.is_empty()) {
        note(
            "pins",
            Status::Proven(
                "an agent's programs are in the kernel; `allocguard unload` removes them".to_owned(),
            ),
        );
    }

    checks.extend(missing_trampolines(&checks, std::env::consts::ARCH));

    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().to_owned();
    Ok(Report { kernel, checks })
}

/// Explains error 524 once, for all hooks that failed with it. It is the kernel's own, so libc has no words for it.
fn missing_trampolines(checks: &[Check], architecture: &str) -> Option<Check> {
    checks
        .iter()
        .find(|check| matches!(&check.status, Status::Missing(why) if why.contains("os error 524")))?;
    let remedy = match architecture {
        "aarch64" => {
            "On arm64 that takes Linux 6.4 or a backport, built with neither CONFIG_CFI nor CONFIG_CC_OPTIMIZE_FOR_SIZE"
        }
        _ => "That takes a kernel with the BPF JIT and CONFIG_DYNAMIC_FTRACE_WITH_DIRECT_CALLS",
    };
    let why =
        format!("error 524 means that this kernel cannot attach BPF programs to its functions. {remedy}");
    Some(Check { name: "trampolines".to_owned(), status: Status::Missing(why) })
}

impl Report {
    /// Each thing that is missing, with why.
    pub fn missing(&self) -> impl Iterator<Item = String> {
        self.checks.iter().filter_map(|check| match &check.status {
            Status::Missing(why) => Some(format!("{}: {why}", check.name)),
            _ => None,
        })
    }

    pub fn text(&self) -> String {
        let row = |check: &Check| {
            let (word, detail) = match &check.status {
                Status::Proven(detail) => ("ok", detail),
                Status::Waiting(detail) => ("waiting", detail),
                Status::Missing(detail) => ("MISSING", detail),
            };
            vec![word.to_owned(), check.name.clone(), detail.clone()]
        };
        format!("Linux {}\n{}", self.kernel, text::table(&self.checks.iter().map(row).collect::<Vec<_>>()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_error_524_is_put_down_to_trampolines() {
        let explained = |number, architecture| {
            let why = format!("cannot hook chrdev_open: {}", std::io::Error::from_raw_os_error(number));
            let checks = [Check { name: "char-device-opens".to_owned(), status: Status::Missing(why) }];
            missing_trampolines(&checks, architecture)
                .map(|check| format!("{:?}", check.status).contains("6.4"))
        };
        assert_eq!(
            [explained(524, "aarch64"), explained(524, "x86_64"), explained(22, "aarch64")],
            [Some(true), Some(false), None]
        );
    }
}
