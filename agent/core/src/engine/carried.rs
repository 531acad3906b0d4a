//! The findings that an earlier run left open, and when those that are not found again are resolved.

use std::time::Duration;

use super::Engine;
use crate::model::{Fault, Finding, Rule};

/// Longer than a fault takes to be found again.
const CARRY_TIME: Duration = Duration::from_secs(45);

/// Whether only time can show that this fault is over, since it is found by watching for a while.
fn takes_time(fault: &Fault) -> bool {
    use Rule::*;
    matches!(
        fault.rule,
        ActionLimitReached
            | WriterFight
            | TopologyStale
            | TopologyChanged
            | DeviceNotReady
            | PluginLost
            | MountMissing
            | CpuIntruded
    )
}

impl Engine {
    pub(super) fn carry(&mut self, findings: Vec<Finding>) {
        self.carried_until = (!findings.is_empty()).then_some(self.known.now + CARRY_TIME);
        self.out.safety.carry(&findings);
        self.out.findings.carry(findings, self.known.now);
    }

    /// Whether [`super::Input::AllSeen`] could resolve anything.
    pub fn awaits_a_whole_look(&self) -> bool {
        self.out.findings.carried().any(|fault| !takes_time(fault))
    }

    /// While the node cannot be judged, a fault's absence says nothing.
    fn can_judge_all(&self) -> bool {
        !self.is_outage() && self.known.ledgers.parts().iter().all(|(_, is_trusted)| *is_trusted)
    }

    /// Whether a longer look could show no more than has been found.
    fn is_all_decided(&self) -> bool {
        !self.suspects_a_device() && !self.known.setup.is_settling && self.undecided().is_empty()
    }

    pub(super) fn resolve_what_a_look_would_show(&mut self) {
        if self.can_judge_all()
            && self.is_all_decided()
            && self.next_tick().is_none_or(|due| self.known.now < due)
        {
            self.out.findings.resolve_carried(|fault| !takes_time(fault), self.known.now);
        }
    }

    pub(super) fn judge_carried(&mut self) {
        let Some(until) = self.carried_until else { return };
        let now = self.known.now;
        if !self.can_judge_all() || self.subjects.config.awaits_exporter(&self.known, now) {
            self.carried_until = Some(now + CARRY_TIME);
        } else if until <= now {
            self.carried_until = None;
            self.out.findings.resolve_carried(|_| true, now);
        }
    }
}
