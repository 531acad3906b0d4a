//! `allocguard summary`: whether it is safe to turn on `enforce`, by what the journal says it would have done.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use super::{FOUND, Output, parse_time};
use crate::audit::Stored;
use crate::audit::journal::{self, Series};
use crate::daemon::client;
use crate::daemon::control::Request;
use crate::monitor::overview::Overview;
use crate::settings::StateDir;
use crate::text::{self, date};

/// An upgrade or a restart takes less.
const NOTABLE_ABSENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    /// From this long ago, or from this date in UTC
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "7d")]
    since: SystemTime,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    place: StateDir,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Verdict {
    /// Nothing would have been refused, repaired or held, and all was seen.
    Safe,
    Unsure,
    WouldAct,
}

#[derive(Serialize)]
struct Row {
    workload: String,
    rule: String,
    action: String,
    count: u64,
    last: String,
}

#[derive(Serialize)]
struct Summary {
    since: String,
    verdict: Verdict,
    actions: Vec<Row>,
    gaps: Vec<String>,
    /// The settings that would exempt what was found, as TOML for the configuration file.
    exemptions: String,
}

/// What the journal says of one period.
#[derive(Default)]
struct Tally {
    /// By id, the last record of each finding that was open at some time in it.
    findings: BTreeMap<String, Stored>,
    lost_events: u64,
    /// What was out of reach in the run that the period began in, and in any later one.
    uncovered: BTreeSet<String>,
    first: Option<SystemTime>,
    stopped: Option<SystemTime>,
    is_running: bool,
    absences: Vec<String>,
}

impl Tally {
    fn take(&mut self, record: Stored, since: SystemTime) {
        let (time, is_inside) = (record.time(), since <= record.time());
        self.first.get_or_insert(time);
        match (record.text("type"), record.text("status")) {
            ("finding", _) if is_inside || record.text("state") == "open" => {
                drop(self.findings.insert(record.text("id").to_owned(), record.clone()))
            }
            ("finding", _) => drop(self.findings.remove(record.text("id"))),
            ("gap", _) if is_inside && ["kernel", "journal"].contains(&record.text("stage")) => {
                self.lost_events += record.number("count")
            }
            ("event", _) if is_inside && record.text("event") != "setup-unchecked" => {
                self.uncovered.insert(record.text("message").to_owned());
            }
            ("agent", "stopped") => (self.stopped, self.is_running) = (Some(time), false),
            ("agent", "ready") => {
                let stopped = self.stopped.take();
                if std::mem::replace(&mut self.is_running, true) && is_inside {
                    self.absences
                        .push(format!("An agent ended without a word, at some time before {}.", date(time)));
                }
                self.note_absence(stopped, time, since);
            }
            _ => {}
        }
        if let Some(coverage) = record.0.get("coverage").and_then(Value::as_object) {
            if !is_inside {
                self.uncovered.clear();
            }
            let missing = coverage.iter().filter(|(_, one)| one["status"] == "missing");
            self.uncovered
                .extend(missing.map(|(name, one)| {
                    format!("No {name}: {}.", one["detail"].as_str().unwrap_or_default())
                }));
            self.uncovered.extend(
                coverage
                    .is_empty()
                    .then(|| "There were no kernel hooks, so only lasting faults were seen.".to_owned()),
            );
        }
    }

    fn note_absence(&mut self, stopped: Option<SystemTime>, back: SystemTime, since: SystemTime) {
        if let Some(from) =
            stopped.map(|stopped| stopped.max(since)).filter(|from| *from + NOTABLE_ABSENCE < back)
        {
            self.absences.push(format!("No agent ran from {} to {}.", date(from), date(back)));
        }
    }

    fn gaps(mut self, since: SystemTime) -> Vec<String> {
        self.note_absence(self.stopped, SystemTime::now(), since);
        let start = match self.first {
            Some(first) => (since + NOTABLE_ABSENCE < first)
                .then(|| format!("The journal begins only at {}.", date(first))),
            None => Some("The journal has no records.".to_owned()),
        };
        let lost =
            (self.lost_events > 0).then(|| format!("{} events or records were lost.", self.lost_events));
        start.into_iter().chain(self.absences).chain(lost).chain(self.uncovered).collect()
    }
}

/// A TOML string. JSON's escapes are TOML's too.
fn quoted(text: &str) -> String {
    text::inert_json(Value::from(text).to_string())
}

/// A controller ends its pods' names with hashes, of letters that spell no word.
fn without_hashes(pod: &str) -> String {
    let is_hash = |part: &str| {
        part.len() >= 5 && part.chars().all(|letter| "bcdfghjklmnpqrstvwxz2456789".contains(letter))
    };
    let kept = pod.split('-').count() - pod.rsplit('-').take(2).take_while(|part| is_hash(part)).count();
    match pod.split('-').take(kept).collect::<Vec<_>>().join("-") {
        stem if stem.is_empty() || stem == pod => pod.to_owned(),
        stem => stem + "-*",
    }
}

fn exemptions<'a>(findings: impl Iterator<Item = &'a Stored>) -> String {
    let (mut infrastructure, mut overrides) = (BTreeSet::new(), BTreeSet::new());
    for finding in findings {
        let [rule, namespace, pod, job] =
            ["rule", "workload.namespace", "workload.pod", "workload.job"].map(|path| finding.text(path));
        if rule == "device-foreign" && !namespace.is_empty() {
            infrastructure.insert(quoted(&format!("{namespace}/{}{job}", without_hashes(pod))));
            continue;
        }
        let place = match namespace {
            "" => "# This is for all workloads: the one concerned has no namespace.\n".to_owned(),
            _ => format!("namespace = {}\n", quoted(namespace)),
        };
        overrides.insert(format!("\n[[override]]\nrule = {}\n{place}mode = \"audit\"\n", quoted(rule)));
    }
    let infrastructure = (!infrastructure.is_empty())
        .then(|| format!("infrastructure = [{}]\n", Vec::from_iter(infrastructure).join(", ")));
    infrastructure.into_iter().chain(overrides).collect::<String>().trim_start().to_owned()
}

pub fn run(Options { since, output, place }: &Options) -> Result<u8> {
    let (settings, mut tally) = (place.settings()?, Tally::default());
    client::wait_for_journal(&settings)?;
    // A finding can outlive the file that has its record.
    let open = journal::open_findings(&settings.state_dir())
        .into_iter()
        .filter_map(|entry| Stored::parse(&entry.line));
    tally.findings.extend(open.map(|record| (record.text("id").to_owned(), record)));
    client::stored_records(&settings, &[Series::Findings], 0, |entry| {
        Stored::parse(&entry.line).into_iter().for_each(|record| tally.take(record, *since));
        true
    })?;
    // An open finding's record has only its first count and action.
    let overview: Option<Overview> = client::ask(&settings, Request::Overview { with_users: false })?;
    for open in overview.iter().flat_map(|overview| &overview.findings) {
        let record = tally.findings.entry(open.finding.id.clone()).or_insert(Stored(serde_json::json!({})));
        if let (Some(known), Ok(Value::Object(now))) = (record.0.as_object_mut(), serde_json::to_value(open))
        {
            known.extend(now);
        }
    }
    tally.absences.extend(
        (overview.is_none() && tally.is_running).then(|| "The last agent ended without a word.".to_owned()),
    );
    tally.uncovered.extend(
        overview.iter().flat_map(|overview| &overview.unguarded).map(|what| format!("Not checked: {what}.")),
    );

    let findings = std::mem::take(&mut tally.findings);
    let mut rows = BTreeMap::<_, (u64, String)>::new();
    for finding in findings.values().filter(|finding| finding.text("action") != "none") {
        let (count, last) = rows
            .entry(["workload.name", "rule", "action"].map(|path| finding.text(path).to_owned()))
            .or_default();
        (*count, *last) = (*count + finding.number("count"), date(finding.time()).max(last.clone()));
    }
    let exemptions =
        exemptions(findings.values().filter(|finding| finding.text("action").starts_with("would-")));
    let gaps = tally.gaps(*since);
    let verdict = match (exemptions.is_empty(), gaps.is_empty()) {
        (false, _) => Verdict::WouldAct,
        (true, false) => Verdict::Unsure,
        (true, true) => Verdict::Safe,
    };
    let actions = rows.into_iter().map(|([workload, rule, action], (count, last))| Row {
        workload,
        rule,
        action,
        count,
        last,
    });
    let summary = Summary { since: date(*since), verdict, actions: actions.collect(), gaps, exemptions };
    output.print(&summary, || summary.text())?;
    Ok(if verdict == Verdict::Safe { 0 } else { FOUND })
}

impl Summary {
    fn text(&self) -> String {
        let verdict = match self.verdict {
            Verdict::Safe => {
                "Safe: enforce would have refused, repaired or held nothing more, and nothing was out of sight."
            }
            Verdict::Unsure => {
                "Not certain: enforce would have refused, repaired or held nothing more, but not all was seen."
            }
            Verdict::WouldAct => {
                "Not yet: enforce would have acted. Mend each cause, or exempt what is legitimate."
            }
        };
        let mut text = format!("Since {}\n{verdict}\n", self.since);
        if !self.actions.is_empty() {
            let row = |one: &Row| {
                [
                    one.workload.clone(),
                    one.rule.clone(),
                    one.action.clone(),
                    one.count.to_string(),
                    one.last.clone(),
                ]
            };
            text += &format!(
                "\n{}",
                text::tabulate(
                    ["WORKLOAD", "RULE", "ACTION", "TIMES", "LAST RECORD"],
                    self.actions.iter().map(row)
                )
            );
        }
        if !self.gaps.is_empty() {
            text += &format!(
                "\nGaps in coverage\n{}",
                self.gaps.iter().map(|gap| text::wrap("  - ", gap, 100)).collect::<String>()
            );
        }
        if !self.exemptions.is_empty() {
            text += &format!(
                "\nExemptions for the configuration file. Keep only those that are legitimate:\n\n{}",
                self.exemptions
            );
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_controllers_hashes_become_a_pattern() {
        let pods = ["dcgm-exporter-x7k2p", "web-7d4b9c8f6d-x7k2p", "db-0", "redis-cache", "x7k2p"];
        assert_eq!(pods.map(without_hashes), ["dcgm-exporter-*", "web-*", "db-0", "redis-cache", "x7k2p"]);
    }

    #[test]
    fn the_period_has_what_was_open_in_it_and_says_when_nobody_watched() {
        let (mut tally, at) =
            (Tally::default(), |hour: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(3600 * hour));
        let finding = |id, state| json!({"type": "finding", "id": id, "state": state});
        let agent = |status| json!({"type": "agent", "status": status});
        for (hour, mut record) in [
            (1, agent("ready")),
            (1, finding("over", "open")),
            (1, finding("lasting", "open")),
            (2, finding("over", "resolved")),
            (3, agent("stopped")),
            (6, agent("ready")),
            (7, json!({"type": "gap", "stage": "kernel", "count": 4})),
            (8, agent("ready")),
        ] {
            record["time"] = date(at(hour)).into();
            tally.take(Stored(record), at(5));
        }
        assert!(tally.findings.keys().eq(["lasting"]));
        assert_eq!(
            tally.gaps(at(5)),
            [
                "No agent ran from 1970-01-01T05:00:00Z to 1970-01-01T06:00:00Z.",
                "An agent ended without a word, at some time before 1970-01-01T08:00:00Z.",
                "4 events or records were lost.",
            ]
        );
    }
}
