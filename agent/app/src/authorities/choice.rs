//! Choosing the authority to follow.

use anyhow::Result;

use super::{Authority, KINDS, Kind, kubelet};
use crate::settings::Settings;

fn chosen(settings: &Settings) -> Option<&'static Kind> {
    KINDS.into_iter().find(|kind| (kind.is_chosen)(settings))
}

/// With no sign of any authority, the agent waits for a kubelet.
fn choose(settings: &Settings) -> &'static Kind {
    let is_present = |kind: &&Kind| (kind.is_hinted)(settings) || (kind.runs_here)(settings);
    chosen(settings).or_else(|| KINDS.into_iter().find(is_present)).unwrap_or(&kubelet::KIND)
}

pub fn start(settings: &Settings) -> Result<Box<dyn Authority>> {
    (choose(settings).start)(settings)
}

/// An agent that starts before its orchestrator follows whichever one comes.
pub fn reconsider(current: &mut Box<dyn Authority>, settings: &Settings) {
    let other = current.is_absent().then(|| choose(settings)).filter(|kind| kind.name != current.kind().name);
    let Some(kind) = other else { return };
    match (kind.start)(settings) {
        Ok(authority) => {
            tracing::info!("found {}", kind.title);
            *current = authority;
        }
        Err(error) => tracing::warn!("cannot follow {}: {error:#}", kind.title),
    }
}

/// The authorities that may have made more promises than the ledger has, each with why.
pub fn unchecked(current: &dyn Authority, settings: &Settings) -> Vec<(&'static str, String)> {
    let Kind { name, title, .. } = current.kind();
    let is_left_out =
        |kind: &&Kind| kind.name != *name && chosen(settings).is_none() && (kind.runs_here)(settings);
    let why = |kind: &Kind| {
        format!("{}'s {}, since {title} is the source; see --nomad", kind.title, kind.workloads)
    };
    let others = KINDS.into_iter().filter(is_left_out).map(|kind| (kind.name, why(kind)));
    current.unchecked().into_iter().chain(others).collect()
}
