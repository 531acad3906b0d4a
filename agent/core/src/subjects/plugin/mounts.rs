//! Plugins that start without a mount that they were promised. A crash loop is one finding.

use super::{Plugins, rules};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::model::{Holder, MountCheck};

impl Plugins {
    pub fn on_mounts(&mut self, known: &Known, out: &mut Decisions, check: MountCheck) {
        if check.missing.is_empty() {
            self.bad_starts.remove(&check.holder);
        } else if !self.knows_bad_start(&check) {
            out.findings.strike(Scope::Mounts, rules::mounts_missing(&check), 1, known.now);
            self.bad_starts.insert(check.holder.clone(), check);
        }
        self.judge_mounts(known, out);
    }

    pub fn knows_bad_start(&self, check: &MountCheck) -> bool {
        self.bad_starts.get(&check.holder).is_some_and(|last| last.start == check.start)
    }

    pub(super) fn judge_mounts(&mut self, known: &Known, out: &mut Decisions) {
        // Between two starts a plugin may have no cgroup.
        self.bad_starts.retain(|Holder { group, .. }, _| {
            known.workloads.has_group(group)
                || known.ledger.api.as_ref().is_some_and(|api| api.groups.contains(group))
        });
        out.findings.set(
            Scope::Mounts,
            self.bad_starts.values().map(rules::mounts_missing).collect(),
            known.now,
        );
    }
}
