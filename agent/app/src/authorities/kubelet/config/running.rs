//! What the running kubelet was started with. It reads its files once, so they tell only while they are older.

use allocguard_core::model::{Key, Time, TopologyPolicy, Values};
use serde::{Deserialize, Serialize};

use super::document::Document;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Running {
    /// The kubelet's start, which also tells it from the next one.
    pub started: Time,
    pub values: Values,
    /// When the first kubelet started that is known to have had this topology policy, and the one before that.
    pub policy_since: Time,
    pub earlier_policy: Option<TopologyPolicy>,
}

pub fn values_of(document: &Document) -> Values {
    let settings = document.settings().into_iter();
    // A flag holds whatever has become of the files.
    let known =
        settings.filter(|(_, setting)| document.unreadable.is_none() || setting.spelling.starts_with("--"));
    known.map(|(key, setting)| (key, setting.value)).collect()
}

pub fn flag_values(document: &Document) -> Values {
    let flags = document.settings().into_iter().filter(|(_, setting)| setting.spelling.starts_with("--"));
    flags.map(|(key, setting)| (key, setting.value)).collect()
}

impl Running {
    pub fn policy(&self) -> TopologyPolicy {
        let known = |key| self.values.get(&key).cloned();
        TopologyPolicy { policy: known(Key::TopologyPolicy), scope: known(Key::TopologyScope) }
    }

    pub fn followed_by(&self, started: Time, values: Values) -> Self {
        let mut next = Self { started, values, ..self.clone() };
        if next.policy() != self.policy() || next.policy().policy.is_none() {
            next.policy_since = started;
            next.earlier_policy = Some(self.policy()).filter(|earlier| earlier.contradicts(&next.policy()));
        }
        next
    }
}
