//! One line of the audit log. The field names are a public interface.

use std::sync::Arc;

use allocguard_core::model::{Event, Finding, Mode, State, Time};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;

use super::journal::Series;
use super::losses::Stage;
use super::numbering::LEAST_JUMP;
use super::plain_line;
use super::silences::Silence;
use crate::host::clock;
use crate::kernel::Coverage;
use crate::text::{date, inert, inert_json};

pub const SCHEMA: u32 = 1;

/// One line of allocguard's audit log. Later releases add fields and values, and rename none.
#[derive(Serialize, JsonSchema)]
#[schemars(title = "allocguard record")]
pub struct Record<'a> {
    #[schemars(extend("const" = SCHEMA))]
    pub schema: u32,
    /// Rises by one with each record, across restarts, except where a `gap` says that numbers were `skipped`.
    pub seq: u64,
    #[schemars(extend("format" = "date-time"))]
    pub time: &'a str,
    /// When its actor acted, if that was more than a second before `time`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "date-time"))]
    pub occurred: Option<&'a str>,
    pub node: &'a str,
    #[serde(flatten)]
    pub body: &'a Body,
}

impl Record<'_> {
    /// Returns the record as one line of JSON, with its line end.
    pub fn to_line(&self, buffer: &mut Vec<u8>) -> Option<Arc<[u8]>> {
        if !plain_line::write(self, buffer) {
            *buffer = inert_json(serde_json::to_string(self).ok()?).into();
        }
        buffer.push(b'\n');
        Some(buffer[..].into())
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Body {
    /// A broken promise.
    Finding {
        #[serde(flatten)]
        finding: Box<Finding>,
        /// The id of the silence that covers it.
        #[serde(skip_serializing_if = "Option::is_none")]
        silenced_by: Option<String>,
    },
    /// A change that is in order.
    Event(Box<Event>),
    /// Events or records that were lost.
    Gap {
        #[schemars(extend("enum" = Stage::NAMES))]
        stage: &'static str,
        #[serde(skip_serializing_if = "Option::is_none")]
        sink: Option<String>,
        count: u64,
        /// How many numbers `seq` has passed over, since records that are lost may have had them.
        #[serde(skip_serializing_if = "Option::is_none")]
        skipped: Option<u64>,
        message: String,
    },
    /// A change in the agent itself.
    Agent {
        status: Status,
        version: &'static str,
        mode: Mode,
        message: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        coverage: Option<Coverage>,
        /// When the node booted. Only `ready` has it.
        #[serde(skip_serializing_if = "Option::is_none")]
        booted: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        silence: Option<Box<Silence>>,
    },
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "AgentStatus")]
pub enum Status {
    Ready,
    Coverage,
    Disarmed,
    Armed,
    ActionLimitReached,
    Reloaded,
    ReloadFailed,
    Silenced,
    SilenceEnded,
    JournalFailing,
    JournalRecovered,
    Stopped,
}

pub fn schema() -> schemars::Schema {
    SchemaSettings::draft2020_12().for_serialize().into_generator().into_root_schema_for::<Record>()
}

impl Body {
    pub fn gap(stage: Stage, count: u64) -> Self {
        let message = match &stage {
            // The record of the jump was itself lost.
            Stage::Journal if count >= LEAST_JUMP => return Self::jump(count),
            Stage::Kernel => {
                format!("{count} events were missed or could not be judged.")
            }
            Stage::Stdout => {
                format!("{count} records were not printed, since the reader of stdout fell behind.")
            }
            Stage::Journal => format!("{count} records did not reach the journal."),
            Stage::Kubernetes => {
                format!("{count} Kubernetes Events were not sent, since too many were waiting.")
            }
            Stage::Sink(name) => format!("{count} records were not delivered to the sink {name}."),
        };
        Self::Gap {
            stage: stage.name(),
            sink: if let Stage::Sink(name) = stage { Some(name) } else { None },
            count,
            skipped: None,
            message,
        }
    }

    /// `seq` has passed over so many numbers.
    pub fn jump(skipped: u64) -> Self {
        let message = "Records may be missing, as after a power cut or with a disk that cannot be written, so seq has jumped ahead.";
        Self::Gap {
            stage: Stage::Journal.name(),
            sink: None,
            count: 0,
            skipped: Some(skipped),
            message: message.to_owned(),
        }
    }

    pub fn cut_off() -> Self {
        let message = "The last agent was cut off, so what it was judging at that moment may be missing.";
        Self::Gap {
            stage: Stage::Kernel.name(),
            sink: None,
            count: 0,
            skipped: None,
            message: message.to_owned(),
        }
    }

    /// When the act happened that this record tells of.
    pub fn acted_at(&self) -> Option<Time> {
        match self {
            Self::Event(event) => event.actor.as_ref()?.acted_at,
            Self::Finding { finding, .. } if finding.state == State::Open => {
                finding.fault.actor.as_ref()?.acted_at
            }
            _ => None,
        }
    }

    pub fn agent(status: Status, mode: Mode, message: impl ToString) -> Self {
        let (version, message) = (env!("CARGO_PKG_VERSION"), message.to_string());
        let booted = matches!(status, Status::Ready).then(|| date(clock::booted()));
        Self::Agent { status, version, mode, message, coverage: None, booted, silence: None }
    }

    pub fn with_coverage(mut self, new: Coverage) -> Self {
        if let Self::Agent { coverage, .. } = &mut self {
            *coverage = Some(new);
        }
        self
    }

    pub fn with_silence(mut self, new: Silence) -> Self {
        if let Self::Agent { silence, .. } = &mut self {
            *silence = Some(new.into());
        }
        self
    }

    pub fn series(&self) -> Series {
        match self {
            Self::Event(event) if !event.event.is_about_coverage() => Series::Events,
            _ => Series::Findings,
        }
    }
}

/// A finding as one line for a terminal.
pub fn summary(finding: &Finding) -> String {
    inert(&format!("{} {}: {}", finding.fault.severity, finding.fault.rule, finding.fault.message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_current_and_each_rule_has_a_runbook_entry() {
        let published: serde_json::Value =
            include_str!("../../../../docs/record.schema.json").parse().unwrap();
        assert_eq!(published, schema().to_value(), "run `allocguard schema > docs/record.schema.json`");
        for rule in published["$defs"]["Rule"]["enum"].as_array().unwrap() {
            let heading = format!("\n## {}\n", rule.as_str().unwrap());
            assert!(include_str!("../../../../docs/runbook.md").contains(&heading), "{heading}");
        }
    }
}
