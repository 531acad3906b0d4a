//! Plugins that start without a mount that they were promised. A crash loop is one finding.

use std::collections::BTreeMap;

use crate::engine::Engine;
use crate::engine::findings::Scope;
use crate::model::{Holder, MountCheck, Time};
use crate::rules::plugin;

/// The last start of each plugin, for as long as it is a bad one.
pub type Memory = BTreeMap<Holder, MountCheck>;

impl Engine {
    pub(in crate::engine) fn on_mounts(&mut self, check: MountCheck, now: Time) {
        if check.missing.is_empty() {
            self.plugins.mounts.remove(&check.holder);
        } else if !self.knows_bad_start(&check) {
            self.findings.strike(Scope::Mounts, plugin::mounts_missing(&check), 1, now);
            self.plugins.mounts.insert(check.holder.clone(), check);
        }
        self.judge_mounts(now);
    }

    pub fn knows_bad_start(&self, check: &MountCheck) -> bool {
        self.plugins.mounts.get(&check.holder).is_some_and(|last| last.start == check.start)
    }

    /// Between two starts a plugin may have no cgroup.
    pub(in crate::engine) fn judge_mounts(&mut self, now: Time) {
        let (node, api) = (&self.node, &self.ledger.api);
        self.plugins.mounts.retain(|Holder { group, .. }, _| {
            node.members(group).next().is_some() || api.as_ref().is_some_and(|api| api.groups.contains(group))
        });
        self.findings.set(
            Scope::Mounts,
            self.plugins.mounts.values().map(plugin::mounts_missing).collect(),
            now,
        );
    }
}
