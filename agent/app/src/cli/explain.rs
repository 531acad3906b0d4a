//! `allocguard explain`: who was promised one thing, who can reach it, and who last changed it.

use std::collections::BTreeMap;

use allocguard_core::engine::WorkloadView;
use allocguard_core::model::{CpuSet, Intrusion, Rule, WorkloadName, names};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Output, intruders, runbook, status};
use crate::audit::Stored;
use crate::audit::journal::{self, Entry, Series};
use crate::daemon::client;
use crate::daemon::control::Wanted;
use crate::host::devices::number_at;
use crate::monitor::overview::{Device, OpenFinding, Overview};
use crate::settings::Settings;
use crate::text;

const MOST_INTRUDERS: usize = 10;
const MOST_CHANGES: usize = 10;
/// How much of each series of the journal is searched.
const RECENT_BYTES: u64 = 16 << 20;
const SHORTEST_ID: usize = 8;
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
    /// Slurm's by its number, or Nomad's by its name
    Job,
    /// libvirt's, by its name
    Domain,
    /// By its name, or by eight or more of the first digits of its id
    Container,
    /// By the name that records give it, or the first parts of that
    Workload,
    /// By its name in a finding. This prints its entry in the runbook
    Rule,
}

impl Kind {
    fn title(self, name: &str) -> String {
        let word = match self {
            Self::Alloc => "Allocation ",
            Self::Job => "Job ",
            Self::Domain => "Domain ",
            Self::Container => "Container ",
            _ => "",
        };
        format!("{word}{name}")
    }

    fn is_named(self, name: &str, workload: &WorkloadName) -> bool {
        let is = |own: &Option<String>| own.as_deref() == Some(name);
        let begins = |id: &Option<String>, least| {
            name.len() >= least && id.as_ref().is_some_and(|id| id.starts_with(name))
        };
        match self {
            Self::Alloc => begins(&workload.allocation, 1),
            Self::Job => is(&workload.job),
            Self::Domain => is(&workload.domain),
            // A name such as `db` is the beginning of many an id.
            Self::Container => is(&workload.container) || begins(&workload.container_id, SHORTEST_ID),
            _ => names(name, &workload.name),
        }
    }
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
    /// Who has really run on its exclusive CPUs, the worst first.
    intruders: Vec<Intrusion>,
    /// What can be said if nobody has. `None` if it has no such CPUs.
    #[serde(skip)]
    absence: Option<String>,
    /// Only those are there that could be named.
    are_intruders_partial: bool,
    workloads: Vec<WorkloadView>,
    devices: Vec<Device>,
    findings: Vec<OpenFinding>,
    /// The oldest comes first.
    changes: Vec<Stored>,
    #[serde(skip_serializing_if = "Option::is_none")]
    no_history: Option<String>,
}

/// Which records bear on the subject.
struct Concerns<'a> {
    /// The line of each has this text, so the others need not be parsed.
    text: String,
    test: Box<dyn Fn(&Stored) -> bool + 'a>,
}

impl<'a> Concerns<'a> {
    /// Of `text`, only a beginning counts that JSON spells as it is.
    fn new(text: &str, test: impl Fn(&Stored) -> bool + 'a) -> Self {
        let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || "/-_.".contains(*letter);
        Self {
            text: String::from_iter(text.chars().take_while(is_plain)).trim_end_matches('/').to_owned(),
            test: Box::new(test),
        }
    }

    fn select(&self, entry: Entry) -> Option<(u64, Stored)> {
        Some((
            entry.seq,
            entry.has(&self.text).then(|| Stored::parse(&entry.line)).flatten().filter(&self.test)?,
        ))
    }
}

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
    let is_offline = core.is_none();
    let explanation =
        Explanation { subject, promised_to, reached_by, ..Explanation::of_cpus(&cpu, overview) };
    // A write counts if it gives the CPU to a cgroup or takes it away.
    let concerns = move |record: &Stored| {
        let has = |field| record.text(field).parse().is_ok_and(|cpus: CpuSet| cpus.intersects(&cpu));
        match (record.text("rule"), record.text("file")) {
            // What the kernel shows of an owner can still include a CPU that is offline.
            ("cpu-offline", _) => has("expected") && (is_offline || !has("observed")),
            ("config-drift", _) => is_offline && has("expected") != has("observed"),
            ("mems-drift" | "topology-stale", _) => false,
            ("", "cpuset.cpus") if record.number("errno") == 0 => has("previous") != has("observed"),
            ("", _) => record.text("event") == "work-steered" && has("observed"),
            _ => has("expected") != has("observed"),
        }
    };
    Ok((explanation, Concerns::new("", concerns)))
}

fn of_device<'a>(path: &str, overview: &Overview) -> Result<(Explanation, Concerns<'a>)> {
    let number = number_at(path).map(|number| number.to_string());
    let device = overview.devices.iter().find(|one| one.path == path || Some(&one.number) == number.as_ref());
    let Some(Device { path, number, owners, open_in }) = device.cloned() else {
        ensure!(number.is_some(), "{path} is not a device node, and no allocation names it");
        let subject = format!("{path}, which no orchestrator hands out, so its opens are not watched");
        return Ok((Explanation { subject, ..Explanation::default() }, Concerns::new(path, |_| false)));
    };
    let explanation = Explanation {
        subject: format!("{path} ({number})"),
        promised_to: owners.iter().map(ToString::to_string).collect(),
        reached_by: open_in.unwrap_or_default(),
        ..Explanation::default()
    };
    let text = path.clone();
    let concerns = move |record: &Stored| {
        let mut words = ["message", "expected", "observed"]
            .into_iter()
            .flat_map(|field| record.text(field).split([' ', ',', ';', '(', ')']));
        words.any(|word| word.trim_end_matches('.') == path)
    };
    Ok((explanation, Concerns::new(&text, concerns)))
}

fn of_workloads<'a>(
    (subject, name): (String, &str),
    overview: &Overview,
    is_named: impl Fn(&WorkloadName) -> bool + 'a,
) -> (Explanation, Concerns<'a>) {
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
        let mut parties = ["workload", "other"]
            .into_iter()
            .filter_map(|party| WorkloadName::deserialize(record.0.get(party)?).ok());
        parties.any(|party| is_named(&party))
    };
    (
        Explanation { subject, reached_by, workloads, devices, ..Explanation::of_cpus(&own, overview) },
        Concerns::new(name, concerns),
    )
}

/// The last records that bear on the subject, the oldest first. An agent may have more than the disk has taken.
fn recent_changes(settings: &Settings, concerns: &Concerns) -> Result<Vec<Stored>> {
    let state_dir = settings.state_dir();
    let newest = |series| journal::newest_first(&state_dir, series, 0..=u64::MAX, RECENT_BYTES, "").next();
    let stored = Series::BOTH.into_iter().filter_map(newest).map(|entry| entry.seq).max().unwrap_or(0);
    let mut found = BTreeMap::new();
    for series in Series::BOTH {
        // Nothing is wanted that is older than as many changes as are shown.
        let from = found.keys().nth_back(MOST_CHANGES - 1).copied().unwrap_or(0);
        let entries = journal::newest_first(&state_dir, series, from..=stored, RECENT_BYTES, &concerns.text);
        found.extend(entries.filter_map(|entry| concerns.select(entry)).take(MOST_CHANGES));
    }
    match client::live_records(settings, Wanted { after: stored, ..Wanted::default() })? {
        Some(live) => drop(live.each(|entry| {
            found.extend(concerns.select(entry));
            true
        })),
        // This says why there is nothing, if the journal cannot be read.
        None => drop(journal::read(&state_dir, &[], stored)?),
    }
    let surplus = found.len().saturating_sub(MOST_CHANGES);
    Ok(found.into_values().skip(surplus).collect())
}

fn explain_rule(name: &str, output: &Output) -> Result<u8> {
    let rule: Rule = text::parse_name(name).with_context(|| format!("there is no rule {name:?}"))?;
    let entry = runbook::entry(rule);
    output.print(&serde_json::json!({"rule": rule, "runbook": entry}), || format!("{rule}\n\n{entry}"))?;
    Ok(0)
}

pub async fn run(Options { kind, name, output, settings }: Options) -> Result<u8> {
    if matches!(kind, Kind::Rule) {
        return explain_rule(&name, &output);
    }
    let mut source = status::Source::new(&settings);
    let overview = match kind {
        Kind::Device => source.overview(true).await?,
        _ => source.measured_overview(!matches!(kind, Kind::Cpu)).await?,
    };
    let (mut explanation, concerns) = match kind {
        Kind::Cpu => of_cpu(&name, &overview)?,
        Kind::Device => of_device(&name, &overview)?,
        Kind::Pod if name.split('/').count() != 2 => bail!("{name:?} is not of the form NAMESPACE/NAME"),
        _ => of_workloads((kind.title(&name), &name), &overview, |own| kind.is_named(&name, own)),
    };
    let as_record = |finding: &OpenFinding| Stored(serde_json::to_value(finding).unwrap_or_default());
    explanation.findings =
        overview.findings.iter().filter(|finding| (concerns.test)(&as_record(finding))).cloned().collect();
    match recent_changes(&settings.state_dir_only().settings()?, &concerns) {
        Ok(changes) => explanation.changes = changes,
        Err(error) => explanation.no_history = Some(format!("{error:#}")),
    }
    let Explanation { workloads, devices, findings, changes, .. } = &explanation;
    let is_workload = !matches!(kind, Kind::Cpu | Kind::Device);
    let is_unknown = workloads.is_empty() && devices.is_empty() && findings.is_empty() && changes.is_empty();
    ensure!(!(is_workload && is_unknown), "{name:?} does not run on this node, and is in no recent record");
    output.print(&explanation, || explanation.text(kind, &overview))?;
    Ok(0)
}

impl Explanation {
    fn of_cpus(cpus: &CpuSet, overview: &Overview) -> Self {
        let owners = overview.isolation.iter().filter(|owner| owner.cpus.intersects(cpus));
        let all = owners.clone().flat_map(|owner| &owner.intrusions).filter(|one| one.cpus.intersects(cpus));
        let are_intruders_partial = owners.clone().any(|owner| owner.is_partial);
        let absence = owners.clone().next().map(|_| intruders::absence(owners));
        Self { intruders: Intrusion::ranked(all), absence, are_intruders_partial, ..Self::default() }
    }

    fn text(&self, kind: Kind, overview: &Overview) -> String {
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
                table
                    + &line("Devices", &devices, "none")
                    + &line("In reach of", &self.reached_by, "no other workload")
            }
        };
        if !self.intruders.is_empty() {
            text += if self.are_intruders_partial {
                "Intruders, of those that could be named\n"
            } else {
                "Intruders\n"
            };
            text.extend(
                intruders::table(self.intruders.iter().take(MOST_INTRUDERS))
                    .lines()
                    .map(|line| format!("  {line}\n")),
            );
        } else if let Some(absence) = &self.absence {
            text += &line("Intruders", &[], absence);
        }
        text += if self.findings.is_empty() { "No open findings.\n" } else { "Open findings\n" };
        for fault in self.findings.iter().map(|one| &one.finding.fault) {
            text += &text::wrap(
                "  ",
                &format!(
                    "{} {}: {} Next: {}",
                    fault.severity,
                    fault.rule,
                    fault.message,
                    overview.next_step(fault)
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
