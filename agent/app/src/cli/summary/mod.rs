//! `allocguard summary`: whether it is safe to turn on `enforce`, by what the journal says it would have done.

mod actions;
pub mod exemptions;
mod watch;

use std::time::SystemTime;

use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;

use self::actions::{Actions, Row};
use self::watch::Watch;
use super::{FOUND, Output, parse_time};
use crate::audit::Stored;
use crate::audit::journal::{self, Entry, Series};
use crate::daemon::client;
use crate::daemon::control::{Request, Wanted};
use crate::monitor::overview::Overview;
use crate::settings::StateDir;
use crate::text::{self, date};

#[derive(clap::Args)]
pub struct Options {
    /// From this long ago, or from this date, which is in UTC unless it has an offset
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
struct Summary {
    since: String,
    verdict: Verdict,
    actions: Vec<Row>,
    gaps: Vec<String>,
    /// The planned reboots, which are no gaps.
    reboots: Vec<String>,
    /// The settings that would exempt what was found, as TOML for the configuration file.
    exemptions: String,
}

pub fn run(Options { since, output, place }: &Options) -> Result<u8> {
    let settings = place.settings()?;
    let (state_dir, parse) = (settings.state_dir(), |entry: Entry| Stored::parse(&entry.line));
    client::wait_for_journal(&settings)?;
    let overview: Option<Overview> = client::ask(&settings, Request::Overview { with_users: false })?;
    let first = journal::oldest(&state_dir, Series::Findings).and_then(parse).map(|record| record.time());
    let (mut watch, mut actions) = (Watch::new(*since, first), Actions::default());

    // How the period begins is in the agent's own records, back to the last that lists its hooks.
    let after = journal::seq_before(&state_dir, *since);
    let earlier =
        journal::newest_first(&state_dir, Series::Findings, 0..=after, u64::MAX, r#""type":"agent""#);
    let earlier = earlier.filter_map(parse).take_while_inclusive(|record| record.0.get("coverage").is_none());
    earlier.collect::<Vec<_>>().iter().rev().for_each(|record| watch.take(record));
    client::stored_records(&settings, Wanted { after, skips_events: true, ..Wanted::default() }, |entry| {
        if let Some(record) = parse(entry) {
            watch.take(&record);
            if record.text("type") == "finding" && *since <= record.time() {
                actions.take(&record);
            }
        }
        true
    })?;
    // A finding that is open now may have no record in the period, or one with an earlier count.
    let open: Vec<_> = match &overview {
        Some(now) => {
            now.findings.iter().filter_map(|one| serde_json::to_value(one).ok()).map(Stored).collect()
        }
        None => journal::open_findings(&state_dir).into_iter().filter_map(parse).collect(),
    };
    for finding in &open {
        actions.take(finding);
        watch.take_finding(finding);
    }

    let (gaps, reboots) = watch.finish(overview.as_ref());
    let exemptions = exemptions::suggest(actions.that_enforce_would_take(settings.modes()));
    let verdict = match (exemptions.is_empty(), gaps.is_empty()) {
        (false, _) => Verdict::WouldAct,
        (true, false) => Verdict::Unsure,
        (true, true) => Verdict::Safe,
    };
    let summary =
        Summary { since: date(*since), verdict, actions: actions.rows(), gaps, reboots, exemptions };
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
        for (title, items) in [("Gaps in coverage", &self.gaps), ("Planned reboots", &self.reboots)] {
            if !items.is_empty() {
                text += &format!(
                    "\n{title}\n{}",
                    String::from_iter(items.iter().map(|item| text::wrap("  - ", item, 100)))
                );
            }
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
