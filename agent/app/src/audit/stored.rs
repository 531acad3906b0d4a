//! A record as it is read back. It may be a later release's, so nothing is taken for granted.

use std::time::SystemTime;

use allocguard_core::model::{Action, Rule};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::text::{inert, parse_name};

#[derive(Clone, Serialize, Deserialize)]
pub struct Stored(pub Value);

impl Stored {
    pub fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok()
    }

    /// Returns the field at a dotted path, or nothing if there is none.
    pub fn text(&self, path: &str) -> &str {
        path.split('.')
            .try_fold(&self.0, |value, key| value.get(key))
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    pub fn number(&self, key: &str) -> u64 {
        self.0.get(key).and_then(Value::as_u64).unwrap_or(0)
    }

    pub fn time(&self) -> SystemTime {
        humantime::parse_rfc3339(self.text("time")).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    pub fn next_step(&self) -> Option<&'static str> {
        let rule = Rule::deserialize(self.0.get("rule").filter(|_| self.text("state") == "open")?).ok()?;
        Some(rule.next_step(parse_name(self.text("action")).unwrap_or(Action::None), None))
    }

    /// Returns when it happened, to the second and in UTC.
    pub fn date(&self) -> String {
        let field = if self.text("occurred").is_empty() { "time" } else { "occurred" };
        inert(&self.text(field).chars().take(19).collect::<String>().replace('T', " "))
    }

    /// What kind of record it is, in a few words.
    pub fn title(&self) -> String {
        let words = match self.text("type") {
            "finding" if self.text("state") == "resolved" => vec!["resolved", self.text("rule")],
            "finding" => vec![self.text("severity"), self.text("rule")],
            other => vec![other, self.text("event"), self.text("status"), self.text("stage")],
        };
        let action = Some(self.text("action")).filter(|action| !["", "none"].contains(action));
        let notes: Vec<_> =
            action.into_iter().chain((!self.text("silenced_by").is_empty()).then_some("silenced")).collect();
        let notes = if notes.is_empty() { String::new() } else { format!(" ({})", notes.join(", ")) };
        inert(&(words.into_iter().filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ") + &notes))
    }
}
