//! `allocguard explain`: who was promised one thing, who can reach it, and who last changed it.

use std::collections::{BTreeMap, VecDeque};

use allocguard_core::engine::WorkloadView;
use allocguard_core::model::{CpuSet, WorkloadName};
use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::{Output, status};
use crate::audit::journal::{self, Series};
use crate::audit::{Stored, names};
use crate::daemon::client;
use crate::host::devices::number_at;
use crate::monitor::overview::{Device, OpenFinding, Overview};
use crate::settings::Settings;
use crate::text;

const MOST_CHANGES: usize = 10;
/// How much of the journal's events is searched.
const RECENT_BYTES: u64 = 16 << 20;
const WIDTH: usize = 100;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// By number
    Cpu,
    /// By its path on the host
    Device,
    /// As NAMESPACE/NAME
    Pod,
    /// Nomad's, by the beginning of its id
    #[value(alias = "allocation")]
    Alloc,
    /// By the name that records give it, or the first parts of that
    Workload,
}

#[derive(clap::Args)]
pub struct Options {
    kind: Kind,
    name: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Default, Serialize)]
struct Explanation {
    subject: String,
    promised_to: Vec<String>,
    /// Of a CPU, who can run on it. Of a device, who has it open. Of a workload, who is on its CPUs or devices.
    reached_by: Vec<String>,
    workloads: Vec<WorkloadView>,
    devices: Vec<Device>,
    findings: Vec<OpenFinding>,
    /// The oldest comes first.
    changes: VecDeque<Stored>,
    #[serde(skip_serializing_if = "Option::is_none")]
    no_history: Option<String>,
}

/// Whether a record bears on the subject. It is shown each record in turn.
type Concerns<'a> = Box<dyn FnMut(&Stored) -> bool + 'a>;

fn of_cpu<'a>(number: &str, overview: &Overview) -> Result<(Explanation, Concerns<'a>)> {
    let Some(cpu) = number.parse().ok().and_then(|number| CpuSet::from_members([number]).ok()) else {
        bail!("{number:?} is not the number of a CPU")
    };
    let core = overview
        .cores
        .iter()
        .find_map(|(node, cores)| Some((node, cores.iter().find(|core| core.intersects(&cpu))?)));
    let subject = match core {
        Some((node, core)) => format!("CPU {cpu}, on NUMA node {node}, in the core with CPUs {core}"),
        None if overview.offline_cpus.intersects(&cpu) => format!("CPU {cpu}, which is offline"),
        None => bail!("this node has no CPU {cpu}"),
    };
    let with = |cpus: fn(&WorkloadView) -> &CpuSet| -> Vec<_> {
        overview
            .workloads
            .iter()
            .filter(|one| cpus(one).intersects(&cpu))
            .map(|one| one.name.to_string())
            .collect()
    };
    let (mut promised_to, reached_by) = (with(|one| &one.exclusive_cpus), with(|one| &one.cpus));
    if promised_to.is_empty() && overview.exclusive_cpus.intersects(&cpu) {
        promised_to.push("a workload that does not run".to_owned());
    }
    // A write counts if it gives the CPU to a cgroup or takes it away.
    let mut had = BTreeMap::new();
    let concerns = move |record: &Stored| {
        let has = |field| record.text(field).parse().is_ok_and(|cpus: CpuSet| cpus.intersects(&cpu));
        match (record.text("rule"), record.text("file")) {
            ("mems-drift" | "config-drift" | "topology-stale", _) => false,
            ("", "cpuset.cpus") if record.number("errno") == 0 => {
                had.insert(record.text("cgroup").to_owned(), has("observed")).unwrap_or(false)
                    != has("observed")
            }
            ("", _) => false,
            _ => has("expected") != has("observed"),
        }
    };
    Ok((Explanation { subject, promised_to, reached_by, ..Explanation::default() }, Box::new(concerns)))
}

fn of_device<'a>(path: &str, overview: &Overview) -> Result<(Explanation, Concerns<'a>)> {
    let number = number_at(path).map(|number| number.to_string());
    let device = overview.devices.iter().find(|one| one.path == path || Some(&one.number) == number.as_ref());
    let Some(Device { path, number, owners, open_in }) = device.cloned() else {
        ensure!(number.is_some(), "{path} is not a device node, and no allocation names it");
        let subject = format!("{path}, which no orchestrator hands out, so its opens are not watched");
        return Ok((Explanation { subject, ..Explanation::default() }, Box::new(|_| false)));
    };
    let explanation = Explanation {
        subject: format!("{path} ({number})"),
        promised_to: owners.iter().map(ToString::to_string).collect(),
        reached_by: open_in.unwrap_or_default(),
        ..Explanation::default()
    };
    let concerns = move |record: &Stored| {
        let mut words = ["message", "expected", "observed"]
            .into_iter()
            .flat_map(|field| record.text(field).split([' ', ',', ';', '(', ')']));
        words.any(|word| word.trim_end_matches('.') == path)
    };
    Ok((explanation, Box::new(concerns)))
}

fn of_workloads<'a>(
    subject: String,
    overview: &Overview,
    is_it: impl Fn(&str, &str) -> bool + 'a,
) -> (Explanation, Concerns<'a>) {
    let is_named = |name: &WorkloadName| is_it(&name.name, name.allocation.as_deref().unwrap_or_default());
    let workloads: Vec<_> = overview.workloads.iter().filter(|one| is_named(&one.name)).cloned().collect();
    let devices: Vec<_> = overview
        .devices
        .iter()
        .filter(|one| one.owners.iter().any(|owner| is_named(owner)))
        .cloned()
        .collect();
    let own = CpuSet::union_of(workloads.iter().map(|one| &one.exclusive_cpus));
    let intruders = overview
        .workloads
        .iter()
        .filter(|one| one.intrudes_on.intersects(&own))
        .map(|one| one.name.to_string());
    let users = devices.iter().flat_map(|one| one.open_in.iter().flatten().cloned());
    let reached_by =
        intruders.chain(users).filter(|name| workloads.iter().all(|own| own.name.name != *name)).collect();
    let concerns = move |record: &Stored| {
        ["workload", "other"].iter().any(|party| {
            is_it(record.text(&format!("{party}.name")), record.text(&format!("{party}.allocation")))
        })
    };
    (Explanation { subject, reached_by, workloads, devices, ..Explanation::default() }, Box::new(concerns))
}

pub async fn run(Options { kind, name, output, settings }: Options) -> Result<u8> {
    let overview = status::overview(&settings, !matches!(kind, Kind::Cpu)).await?;
    let (mut explanation, mut concerns) = match kind {
        Kind::Cpu => of_cpu(&name, &overview)?,
        Kind::Device => of_device(&name, &overview)?,
        Kind::Pod if name.split('/').count() != 2 => bail!("{name:?} is not of the form NAMESPACE/NAME"),
        Kind::Pod | Kind::Workload => of_workloads(name.clone(), &overview, |own, _| names(&name, own)),
        Kind::Alloc => of_workloads(format!("Allocation {name}"), &overview, |_, id| {
            !name.is_empty() && id.starts_with(&name)
        }),
    };
    let as_record = |finding: &OpenFinding| Stored(serde_json::to_value(finding).unwrap_or_default());
    explanation.findings =
        overview.findings.iter().filter(|finding| concerns(&as_record(finding))).cloned().collect();
    let (settings, changes) = (settings.state_dir_only().settings()?, &mut explanation.changes);
    let mut keep = |entry: journal::Entry| {
        changes.extend(Stored::parse(&entry.line).filter(&mut concerns));
        changes.drain(..changes.len().saturating_sub(MOST_CHANGES));
        true
    };
    let after = journal::recent(&settings.state_dir(), RECENT_BYTES);
    if !client::live_records(&settings, after, false)?.is_some_and(|live| live.each(&mut keep)) {
        explanation.no_history = client::stored_records(&settings, &Series::BOTH, after, keep)
            .err()
            .map(|error| format!("{error:#}"));
    }
    let Explanation { workloads, devices, findings, changes, .. } = &explanation;
    let is_workload = !matches!(kind, Kind::Cpu | Kind::Device);
    let is_unknown = workloads.is_empty() && devices.is_empty() && findings.is_empty() && changes.is_empty();
    ensure!(!(is_workload && is_unknown), "{name:?} does not run on this node, and is in no recent record");
    output.print(&explanation, || explanation.text(kind))?;
    Ok(0)
}

impl Explanation {
    fn text(&self, kind: Kind) -> String {
        let line = |title: &str, names: &[String], none: &str| {
            text::wrap(
                &format!("  {title:<14}"),
                &if names.is_empty() { none.to_owned() } else { names.join(", ") },
                WIDTH,
            )
        };
        let mut text = text::inert(&self.subject) + "\n";
        text += &match kind {
            Kind::Cpu => {
                line("Promised to", &self.promised_to, "nobody alone")
                    + &line("In reach of", &self.reached_by, "no workload")
            }
            Kind::Device => {
                line("Promised to", &self.promised_to, "nobody")
                    + &line("Open in", &self.reached_by, "no workload")
            }
            _ => {
                let row = |one: &WorkloadView| {
                    let [a, b, c, d] = [&one.exclusive_cpus, &one.cpus, &one.promised_mems, &one.mems]
                        .map(CpuSet::to_string);
                    [one.name.to_string(), a, b, c, d]
                };
                let table = text::tabulate(
                    ["WORKLOAD", "OWN CPUS", "RUNS ON", "OWN MEMORY", "USES MEMORY"],
                    self.workloads.iter().map(row),
                );
                let table = if self.workloads.is_empty() { "It does not run now.\n" } else { &table };
                let devices: Vec<_> = self.devices.iter().map(|one| one.path.clone()).collect();
                let table: String = table.lines().map(|line| format!("  {line}\n")).collect();
                table + &line("Devices", &devices, "none") + &line("Intruders", &self.reached_by, "none")
            }
        };
        text += if self.findings.is_empty() { "No open findings.\n" } else { "Open findings\n" };
        for fault in self.findings.iter().map(|one| &one.finding.fault) {
            text += &text::wrap(
                "  ",
                &format!(
                    "{} {}: {} Next: {}",
                    fault.severity,
                    fault.rule,
                    fault.message,
                    fault.rule.next_step()
                ),
                WIDTH,
            );
        }
        text += &match &self.no_history {
            Some(why) => format!("No history: {}.\n", text::inert(why)),
            None if self.changes.is_empty() => "No recent changes.\n".to_owned(),
            None => "Recent changes, in UTC\n".to_owned(),
        };
        let change = |one: &Stored| {
            text::wrap(
                &format!("  {}  ", one.date()),
                &format!("{}: {}", one.title(), one.text("message")),
                WIDTH,
            )
        };
        text + &self.changes.iter().map(change).collect::<String>()
    }
}
