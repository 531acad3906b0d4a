//! One line of the audit log. The field names are a public interface.

use allocguard_core::model::{Event, Finding, Mode};
use serde::Serialize;

use crate::kernel::Coverage;
use crate::text::inert;

pub const SCHEMA: u32 = 1;

#[derive(Serialize)]
pub struct Record<'a> {
    pub schema: u32,
    pub seq: u64,
    pub time: String,
    pub node: &'a str,
    #[serde(flatten)]
    pub body: &'a Body,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Body {
    Finding(Box<Finding>),
    Event(Box<Event>),
    Gap {
        /// Where they were lost: `kernel` or `stdout`.
        stage: &'static str,
        count: u64,
        message: String,
    },
    Agent {
        status: Status,
        version: &'static str,
        mode: Mode,
        message: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        coverage: Option<Coverage>,
    },
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Ready,
    Coverage,
    Disarmed,
    Armed,
    ActionLimitReached,
    Stopped,
}

impl Body {
    pub fn gap(stage: &'static str, count: u64) -> Self {
        Self::Gap { stage, count, message: format!("{count} events were lost at the stage \"{stage}\".") }
    }

    pub fn agent(status: Status, mode: Mode, message: impl ToString) -> Self {
        Self::Agent {
            status,
            version: env!("CARGO_PKG_VERSION"),
            mode,
            message: message.to_string(),
            coverage: None,
        }
    }

    pub fn with_coverage(mut self, new: Coverage) -> Self {
        if let Self::Agent { coverage, .. } = &mut self {
            *coverage = Some(new);
        }
        self
    }
}

/// A finding as one line for a terminal.
pub fn summary(finding: &Finding) -> String {
    inert(&format!("{} {}: {}", finding.fault.severity, finding.fault.rule, finding.fault.message))
}
