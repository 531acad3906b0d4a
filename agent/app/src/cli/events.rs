//! `allocguard events`: the journal, filtered.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, SystemTime};

use allocguard_core::model::{Rule, Severity, names};
use anyhow::Result;
use clap::ValueEnum;

use super::{Format, complain, parse_time};
use crate::audit::Stored;
use crate::audit::journal::{self, Entry};
use crate::daemon::client;
use crate::daemon::control::Wanted;
use crate::settings::{Settings, StateDir};
use crate::text;
use crate::text::parse_name;

const RECONNECT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Type {
    Finding,
    Event,
    Gap,
    Agent,
}

#[derive(clap::Args)]
pub struct Options {
    /// Go on printing new records, also across restarts of the agent
    #[arg(long, short)]
    follow: bool,
    /// End when stdin does. A runtime leaves a command running when its `kubectl exec` has gone
    #[arg(long, hide = true)]
    end_with_stdin: bool,
    /// Begin after the record with this seq
    #[arg(long, value_name = "N", default_value_t = 0)]
    after_seq: u64,
    /// From this long ago, such as 2h, or from this date, which is in UTC unless it has an offset
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Up to this long ago, or up to this date
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Only findings of these rules
    #[arg(long, value_delimiter = ',', value_parser = parse_name::<Rule>)]
    rule: Vec<Rule>,
    /// Only findings of at least this severity: info, warning or critical
    #[arg(long, value_parser = parse_name::<Severity>)]
    severity: Option<Severity>,
    /// Only records about this workload, pod, job or namespace; a final * matches any ending
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
    /// Only records of these types
    #[arg(long, value_delimiter = ',')]
    r#type: Vec<Type>,
    /// How to print them [default: text on a terminal, and else json, one record a line]
    #[arg(long, short, env = "ALLOCGUARD_OUTPUT", value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    place: StateDir,
}

/// A pod or a job is also found without its namespace.
fn is_about(record: &Stored, pattern: &str) -> bool {
    ["workload", "other"].iter().any(|party| {
        let [name, namespace] = ["name", "namespace"].map(|field| record.text(&format!("{party}.{field}")));
        let bare = name
            .strip_prefix(namespace)
            .and_then(|rest| rest.strip_prefix('/'))
            .filter(|_| !namespace.is_empty());
        names(pattern, name) || bare.is_some_and(|bare| names(pattern, bare))
    })
}

impl Options {
    fn wanted(&self, after: u64) -> Wanted {
        let takes_events = self.rule.is_empty()
            && self.severity.is_none()
            && (self.r#type.is_empty() || self.r#type.contains(&Type::Event));
        // A reader that is told of each missing `seq` needs them all.
        let skips_events = !takes_events && self.after_seq == 0 && !self.follow;
        Wanted { after, follow: self.follow, since: self.since.filter(|_| self.after_seq == 0), skips_events }
    }

    fn wants(&self, record: &Stored) -> bool {
        let is_of = |r#type: &Type| {
            r#type.to_possible_value().is_some_and(|name| name.get_name() == record.text("type"))
        };
        self.since.is_none_or(|since| since <= record.time())
            && self.until.is_none_or(|until| record.time() <= until)
            && (self.rule.is_empty() || self.rule.iter().any(|rule| rule.to_string() == record.text("rule")))
            && self.severity.is_none_or(|least| {
                parse_name(record.text("severity")).is_ok_and(|own: Severity| least <= own)
            })
            && (self.r#type.is_empty() || self.r#type.iter().any(is_of))
    }
}

pub fn line(record: &Stored) -> String {
    let next = record.next_step().map(|step| format!("    Next: {step}\n")).unwrap_or_default();
    format!(
        "{} #{} {}: {}\n{next}",
        record.date(),
        record.number("seq"),
        record.title(),
        text::inert(record.text("message"))
    )
}

struct Printer<'a> {
    options: &'a Options,
    is_text: bool,
    last: u64,
    /// Only a reader that counts on each `seq` is told of those that have expired.
    minds_holes: bool,
    is_closed: bool,
    /// Some record has been about the workload that is asked for.
    has_met_workload: bool,
}

impl Printer<'_> {
    /// Returns whether anyone still reads.
    fn print(&mut self, entry: Entry) -> bool {
        let expected = std::mem::replace(&mut self.last, entry.seq) + 1;
        if self.minds_holes && entry.seq > expected && entry.holes().skipped == 0 {
            complain(&format!("records {expected} to {} are not in the journal", entry.seq - 1));
        }
        let is_about_it =
            |record: &Stored| self.options.workload.as_ref().is_none_or(|name| is_about(record, name));
        let record = Stored::parse(&entry.line).filter(is_about_it);
        self.has_met_workload |= record.is_some();
        if let Some(record) = record.filter(|record| self.options.wants(record)) {
            let text = if self.is_text {
                line(&record)
            } else {
                text::inert_json(String::from_utf8_lossy(&entry.line).into_owned())
            };
            self.is_closed = io::stdout().write_all(text.as_bytes()).is_err();
        }
        !self.is_closed
    }

    fn print_stored(&mut self, settings: &Settings) -> Result<()> {
        client::stored_records(settings, self.options.wanted(self.last), |entry| self.print(entry))
    }

    fn finish(&self) -> u8 {
        if let Some(name) = self.options.workload.as_ref().filter(|_| !self.has_met_workload) {
            complain(&format!("none of the records that were searched is about a workload named {name:?}"));
        }
        0
    }
}

pub fn run(options: &Options) -> Result<u8> {
    if options.end_with_stdin {
        std::thread::Builder::new().spawn(|| {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            std::process::exit(0)
        })?;
    }
    let settings = options.place.settings()?;
    let is_text = options.output.map_or_else(|| io::stdout().is_terminal(), |format| format == Format::Text);
    let mut printer = Printer {
        options,
        is_text,
        last: options.after_seq,
        minds_holes: options.after_seq > 0,
        is_closed: false,
        has_met_workload: false,
    };
    let (folder, mut read_at) = (journal::folder(&settings.state_dir()), None);
    loop {
        let before = printer.last;
        if let Some(live) = client::live_records(&settings, options.wanted(printer.last))? {
            let newest = live.newest;
            if newest < printer.last {
                complain(&format!(
                    "the agent is only at seq {newest}; if its journal was lost, begin again without --after-seq"
                ));
            }
            let print = |entry: Entry| {
                printer.minds_holes |= printer.last >= newest;
                printer.print(entry)
            };
            if live.each(print) {
                return Ok(printer.finish());
            }
        }
        if !options.follow {
            return printer.print_stored(&settings).map(|()| printer.finish());
        }
        // Each run of an agent adds a file.
        let changed_at = folder.metadata().and_then(|folder| folder.modified()).ok();
        if changed_at.is_some()
            && (std::mem::replace(&mut read_at, changed_at) != changed_at || printer.last != before)
        {
            printer.print_stored(&settings)?;
        }
        if printer.is_closed {
            return Ok(0);
        }
        printer.minds_holes |= printer.last > 0;
        std::thread::sleep(RECONNECT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_found_with_or_without_its_namespace() {
        let record = Stored(serde_json::json!({"other": {"name": "prod/db-0/main", "namespace": "prod"}}));
        assert!(
            ["prod", "prod/db-0", "db-0", "db-*", "db-0/main"].iter().all(|name| is_about(&record, name))
        );
        assert!(!["db", "main", "test/db-0"].iter().any(|name| is_about(&record, name)));
    }
}
