//! One workload, together with all that a verdict on it rests on. Most of this subject is methods of these two.

use super::history::History;
use super::pinning::Pinning;
use super::{Cpus, NodeCpus};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::ledger::CurrentLedger;
use crate::model::{CgroupId, CpuSet, Fault, Mode, Resource, Rule};
use crate::safety::{LedgerPart, Safety};
use crate::workloads::Tracked;

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub(super) known: &'a Known,
    /// The ledger that judges the workload.
    pub(super) ledger: &'a CurrentLedger,
    pub(super) safety: &'a Safety,
    pub(super) node: &'a NodeCpus,
    pub(super) tracked: &'a Tracked,
    pub(super) pinning: &'a Pinning,
}

pub(super) struct CaseMut<'a> {
    pub known: &'a Known,
    pub ledger: &'a CurrentLedger,
    pub out: &'a mut Decisions,
    pub node: &'a mut NodeCpus,
    pub tracked: &'a Tracked,
    pub pinning: &'a mut Pinning,
}

impl Cpus {
    pub fn case<'a>(&'a self, known: &'a Known, safety: &'a Safety, cgroup: CgroupId) -> Option<Case<'a>> {
        self.case_of(known, safety, known.workloads.get(cgroup)?)
    }

    pub(super) fn case_of<'a>(
        &'a self,
        known: &'a Known,
        safety: &'a Safety,
        tracked: &'a Tracked,
    ) -> Option<Case<'a>> {
        Some(Case {
            known,
            ledger: known.ledger_of(tracked),
            safety,
            node: &self.node,
            tracked,
            pinning: self.pinnings.get(&tracked.cgroup)?,
        })
    }

    pub(super) fn case_mut<'a>(
        &'a mut self,
        known: &'a Known,
        out: &'a mut Decisions,
        tracked: &'a Tracked,
    ) -> Option<CaseMut<'a>> {
        let pinning = self.pinnings.get_mut(&tracked.cgroup)?;
        if self.node.pools.release(known, tracked.cgroup, pinning) {
            out.worklist.add(tracked.cgroup);
        }
        Some(CaseMut { known, ledger: known.ledger_of(tracked), out, node: &mut self.node, tracked, pinning })
    }
}

impl<'a> Case<'a> {
    /// What the file asks for. An empty one asks for whatever the parent has.
    pub(super) fn value(self, resource: Resource) -> &'a CpuSet {
        let file = self.tracked.state.file(resource);
        match &file.outer {
            Some(outer) if self.pinning.placement(resource).is_outer_worse => outer,
            _ if file.configured.is_empty() => &file.effective,
            _ => &file.configured,
        }
    }

    pub(super) fn history(self, resource: Resource) -> &'a History {
        self.node.history(self.pinning, resource)
    }

    pub(super) fn own_cpus(self) -> Option<&'a CpuSet> {
        self.ledger.own_cpus(self.tracked.holder())
    }

    /// Whether it has had exclusive CPUs, even if its entry has gone since.
    pub(super) fn is_entitled(self) -> bool {
        self.node.entitlement_of(self.tracked).is_some()
    }

    pub(super) fn mode_of(self, rule: Rule) -> Mode {
        self.safety.mode_of(rule, self.tracked.name())
    }

    pub(super) fn may_act_on(self, resource: Resource) -> bool {
        self.safety.may_act_on(self.ledger, self.tracked.holder(), resource)
    }

    pub(super) fn is_in_doubt(self, resource: Resource) -> bool {
        self.ledger.is_in_doubt(self.tracked.holder(), resource)
    }
}

impl CaseMut<'_> {
    pub fn case(&self) -> Case<'_> {
        Case {
            known: self.known,
            ledger: self.ledger,
            safety: &self.out.safety,
            node: self.node,
            tracked: self.tracked,
            pinning: self.pinning,
        }
    }

    /// What the brake counts this workload's repairs and refusals towards.
    pub fn part(&self, resource: Resource) -> LedgerPart {
        (self.tracked.judge, resource.into())
    }

    pub fn strike(&mut self, resource: Resource, fault: Fault, times: u64) {
        self.out.findings.strike(Scope::Cpuset(self.tracked.cgroup, resource), fault, times, self.known.now);
    }
}
