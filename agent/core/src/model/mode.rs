//! How much allocguard may do, and where it is to do less.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Rule, Subject};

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
    pub mode: Mode,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Modes {
    pub default: Mode,
    pub overrides: Vec<Override>,
}

impl Modes {
    /// The mildest mode that applies. With no namespace, the strictest that any namespace can get.
    pub fn of(&self, rule: Rule, namespace: Option<&str>) -> Mode {
        let applies = |entry: &&Override| {
            entry.subject.is_none_or(|subject| subject == rule.subject())
                && entry.rule.is_none_or(|own| own == rule)
                && entry.namespace.as_deref().is_none_or(|own| Some(own) == namespace)
        };
        self.overrides.iter().filter(applies).map(|entry| entry.mode).fold(self.default, Mode::min)
    }

    pub fn enforces_cpusets(&self) -> bool {
        [Rule::CpuDoublePin, Rule::CpuDrift, Rule::MemsDrift]
            .iter()
            .any(|rule| self.of(*rule, None) == Mode::Enforce)
    }

    pub fn holds_starts(&self) -> bool {
        self.of(Rule::DeviceNotReady, None) == Mode::Enforce
    }

    /// The mode for a workload that may be in any namespace.
    pub fn mildest_of(&self, rule: Rule) -> Mode {
        let namespaces = self.overrides.iter().map(|entry| entry.namespace.as_deref());
        namespaces.map(|namespace| self.of(rule, namespace)).fold(self.default, Mode::min)
    }

    pub fn enforces_devices(&self) -> bool {
        self.of(Rule::DeviceForeign, None) == Mode::Enforce
    }
}
