//! Who did something, and for whom.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Time;

/// The process that did something.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Actor {
    pub pid: u32,
    /// The kernel's short name for the task.
    pub name: Arc<str>,
    pub executable: Arc<str>,
    pub parent: Arc<str>,
    pub parent_pid: u32,
    pub cgroup: Arc<str>,
    #[serde(flatten)]
    pub identity: Option<Arc<Identity>>,
    #[serde(flatten)]
    pub request: Option<Arc<Callers>>,
    /// When it acted. A process that a scan has found has no such time.
    #[serde(skip)]
    pub acted_at: Option<Time>,
}

/// Whose process it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    pub uid: u32,
    /// The user who logged in, which stays the same through `sudo` and `su`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login_uid: Option<u32>,
    /// The controlling terminal, as the kernel names it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terminal: Option<String>,
    /// The processes above its parent, the nearest first.
    pub ancestors: Vec<Ancestor>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ancestor {
    pub pid: u32,
    pub name: String,
}

/// Who asked, where the actor is systemd or the container runtime.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Callers {
    /// It was connected at the time, and its arguments ask for this change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<Actor>,
    /// It asked systemd to reload, which writes again what someone else has stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reloaded_by: Option<Actor>,
    /// These were connected at the time, and their arguments do not tell what they asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub possible_callers: Vec<Actor>,
}

impl Actor {
    pub fn caller(&self) -> Option<&Self> {
        self.request.as_ref()?.caller.as_ref()
    }

    /// Whether its program's name begins so. A daemon's threads can have names of their own.
    pub fn is_named(&self, start: &str) -> bool {
        self.name.starts_with(start)
            || self.executable.rsplit('/').next().is_some_and(|file| file.starts_with(start))
    }

    /// Whether both are the same program, run in the same place by the same person. Most writers are short-lived, so
    /// the pid says nothing.
    pub fn is_like(&self, other: &Self) -> bool {
        fn user(actor: &Actor) -> Option<(u32, Option<u32>, Option<&str>)> {
            actor.identity.as_ref().map(|own| (own.uid, own.login_uid, own.terminal.as_deref()))
        }
        (&self.executable, &self.name, &self.cgroup, user(self))
            == (&other.executable, &other.name, &other.cgroup, user(other))
            && match (self.caller(), other.caller()) {
                (Some(one), Some(other)) => one.is_like(other),
                (one, other) => one.is_none() && other.is_none(),
            }
    }

    /// A sentence of which it is the subject. There is one for each event, so this does without the formatter.
    pub fn sentence(&self, rest: &[&str]) -> String {
        let mut text = String::with_capacity(160);
        if let Some(caller) = self.caller() {
            caller.push_name(&mut text);
            text.push_str(" through ");
        }
        self.push_name(&mut text);
        if let Some(reloader) = self.request.as_ref().and_then(|request| request.reloaded_by.as_ref()) {
            text.push_str(" on a reload by ");
            reloader.push_name(&mut text);
        }
        rest.iter().for_each(|part| text.push_str(part));
        text
    }

    fn push_name(&self, text: &mut String) {
        let program = if self.executable.is_empty() { &self.name } else { &self.executable };
        for part in [program, " (pid ", itoa::Buffer::new().format(self.pid), ")"] {
            text.push_str(part);
        }
    }
}

impl std::fmt::Display for Actor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.sentence(&[]))
    }
}
