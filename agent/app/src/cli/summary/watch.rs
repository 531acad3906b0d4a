//! Whether an agent could see everything, all through the period.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::audit::Stored;
use crate::monitor::overview::Overview;
use crate::text::date;

/// An upgrade or a restart takes less.
const NOTABLE_ABSENCE: Duration = Duration::from_secs(60);
/// A planned reboot takes no longer from the agent's stop to the new kernel's start. A server's firmware is slow.
const LONGEST_SHUTDOWN: Duration = Duration::from_secs(900);
/// A kubelet's restart takes less, and so does a boot until the agent is ready.
const LONGEST_START: Duration = Duration::from_secs(300);

pub struct Watch {
    since: SystemTime,
    /// When the journal's first record was made.
    first: Option<SystemTime>,
    lost_events: u64,
    /// What was out of reach in the run that the period began in, and in any later one.
    uncovered: BTreeSet<String>,
    stopped: Option<SystemTime>,
    is_running: bool,
    absences: Vec<String>,
    reboots: Vec<String>,
}

impl Watch {
    pub fn new(since: SystemTime, first: Option<SystemTime>) -> Self {
        let (lost_events, uncovered, stopped, is_running, absences, reboots) = Default::default();
        Self { since, first, lost_events, uncovered, stopped, is_running, absences, reboots }
    }

    pub fn take(&mut self, record: &Stored) {
        let (time, is_inside) = (record.time(), self.since <= record.time());
        match (record.text("type"), record.text("status")) {
            ("finding", _) if is_inside => self.take_finding(record),
            ("gap", _) if is_inside && ["kernel", "journal"].contains(&record.text("stage")) => {
                self.lost_events += record.number("count");
                self.uncovered
                    .extend((record.number("skipped") > 0).then(|| record.text("message").to_owned()));
            }
            ("event", _) if is_inside => self.take_event(record),
            ("agent", "stopped") => (self.stopped, self.is_running) = (Some(time), false),
            ("agent", "ready") => {
                if std::mem::replace(&mut self.is_running, true) && is_inside {
                    self.absences
                        .push(format!("An agent ended without a word, at some time before {}.", date(time)));
                }
                self.note_absence(time, humantime::parse_rfc3339(record.text("booted")).ok());
            }
            _ => {}
        }
        if let Some(coverage) = record.0.get("coverage").and_then(Value::as_object) {
            if !is_inside {
                self.uncovered.clear();
                self.is_running = true;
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

    /// While one of these is open, faults pass unjudged or get no action.
    pub fn take_finding(&mut self, finding: &Stored) {
        let rule = finding.text("rule");
        if ["ledger-unusable", "ledger-conflict", "action-limit-reached"].contains(&rule) {
            let known = format!("Not judged in full, by the {rule} {}: ", finding.text("id"));
            if !self.uncovered.iter().any(|gap| gap.starts_with(&known)) {
                self.uncovered.insert(known + finding.text("message"));
            }
        }
    }

    fn take_event(&mut self, event: &Stored) {
        match event.text("event") {
            "setup-unchecked" => {}
            "authority-silent" | "authority-back"
                if Duration::from_millis(event.number("duration_ms")) < LONGEST_START => {}
            _ => drop(self.uncovered.insert(event.text("message").to_owned())),
        }
    }

    fn note_absence(&mut self, back: SystemTime, booted: Option<SystemTime>) {
        let Some(stopped) = self.stopped.take() else { return };
        let from = stopped.max(self.since);
        let is_planned = |booted: &SystemTime| {
            (stopped..=stopped + LONGEST_SHUTDOWN).contains(&(*booted + Duration::from_secs(1)))
                && back <= *booted + LONGEST_START
        };
        if booted.filter(is_planned).is_some() {
            self.reboots
                .extend((self.since <= back).then(|| format!("From {} to {}.", date(stopped), date(back))));
        } else if from + NOTABLE_ABSENCE < back {
            self.absences.push(format!("No agent ran from {} to {}.", date(from), date(back)));
        }
    }

    /// Returns the gaps and the planned reboots. `now` is the word of the running agent.
    pub fn finish(mut self, now: Option<&Overview>) -> (Vec<String>, Vec<String>) {
        self.note_absence(SystemTime::now(), None);
        self.absences.extend(
            (now.is_none() && self.is_running).then(|| "The last agent ended without a word.".to_owned()),
        );
        self.uncovered
            .extend(now.iter().flat_map(|now| &now.unguarded).map(|what| format!("Not checked: {what}.")));
        let start = match self.first {
            Some(first) => (self.since + NOTABLE_ABSENCE < first)
                .then(|| format!("The journal begins only at {}.", date(first))),
            None => Some("The journal has no records.".to_owned()),
        };
        let lost =
            (self.lost_events > 0).then(|| format!("{} events or records were lost.", self.lost_events));
        (start.into_iter().chain(self.absences).chain(lost).chain(self.uncovered).collect(), self.reboots)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_agent_that_was_killed_after_a_reload_is_missed() {
        let mut watch = Watch::new(SystemTime::now(), Some(SystemTime::UNIX_EPOCH));
        watch.take(&Stored(
            json!({"type": "agent", "status": "reloaded", "coverage": {"task-moves": {"status": "proven"}}}),
        ));
        assert_eq!(watch.finish(None).0, ["The last agent ended without a word."]);
    }

    #[test]
    fn the_period_says_when_nobody_watched_and_a_planned_reboot_is_no_gap() {
        let at = |minute: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(60 * minute);
        let mut watch = Watch::new(at(300), Some(at(1)));
        let (stopped, ready) = (
            || json!({"type": "agent", "status": "stopped"}),
            |booted| json!({"type": "agent", "status": "ready", "booted": date(at(booted))}),
        );
        for (minute, mut record) in [
            (1, ready(0)),
            (180, stopped()),
            (360, ready(0)),
            (370, json!({"type": "gap", "stage": "kernel", "count": 4})),
            (380, ready(0)),
            (400, stopped()),
            (410, ready(408)),
            (420, stopped()),
            (440, ready(421)),
        ] {
            record["time"] = date(at(minute)).into();
            watch.take(&Stored(record));
        }
        let (gaps, reboots) = watch.finish(Some(&Overview::default()));
        assert_eq!(reboots, ["From 1970-01-01T06:40:00Z to 1970-01-01T06:50:00Z."]);
        assert_eq!(
            gaps,
            [
                "No agent ran from 1970-01-01T05:00:00Z to 1970-01-01T06:00:00Z.",
                "An agent ended without a word, at some time before 1970-01-01T06:20:00Z.",
                "No agent ran from 1970-01-01T07:00:00Z to 1970-01-01T07:20:00Z.",
                "4 events or records were lost.",
            ]
        );
    }
}
