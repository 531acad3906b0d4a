//! How much allocguard may do, and where it is to do less.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Rule, Subject, WorkloadName, names};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Audit,
    Repair,
    Enforce,
}

/// A milder mode for whatever matches all of the given conditions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Override {
    pub subject: Option<Subject>,
    pub rule: Option<Rule>,
    pub namespace: Option<String>,
    /// A workload's name, its first parts, or its beginning with a final `*`.
    pub workload: Option<String>,
    pub mode: Mode,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Modes {
    pub default: Mode,
    pub overrides: Vec<Override>,
}

impl Modes {
    /// The mildest mode that applies. With no workload, the strictest that any can get.
    pub fn of(&self, rule: Rule, workload: Option<&WorkloadName>) -> Mode {
        let namespace = workload.and_then(|workload| workload.namespace.as_deref());
        let is_named = |pattern: &str| workload.is_some_and(|workload| names(pattern, &workload.name));
        let applies = |entry: &&Override| {
            entry.namespace.as_deref().is_none_or(|own| Some(own) == namespace)
                && entry.workload.as_deref().is_none_or(is_named)
        };
        self.overrides_of(rule).filter(applies).map(|entry| entry.mode).fold(self.default, Mode::min)
    }

    fn overrides_of(&self, rule: Rule) -> impl Iterator<Item = &Override> {
        self.overrides.iter().filter(move |entry| {
            entry.subject.is_none_or(|subject| subject == rule.subject())
                && entry.rule.is_none_or(|own| own == rule)
        })
    }

    pub fn enforces_cpusets(&self) -> bool {
        [Rule::CpuDoublePin, Rule::CpuDrift, Rule::MemsDrift]
            .iter()
            .any(|rule| self.of(*rule, None) == Mode::Enforce)
    }

    pub fn holds_starts(&self) -> bool {
        self.of(Rule::DeviceNotReady, None) == Mode::Enforce
    }

    /// The mode for a workload that may be any.
    pub fn mildest_of(&self, rule: Rule) -> Mode {
        self.overrides_of(rule).map(|entry| entry.mode).fold(self.default, Mode::min)
    }

    pub fn enforces_devices(&self) -> bool {
        self.of(Rule::DeviceForeign, None) == Mode::Enforce
    }
}
