//! Plugins that start without a mount that they were promised. A crash loop is one finding.

use std::collections::BTreeMap;
use std::time::Duration;

use super::rules;
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{Holder, MountCheck, Time};

/// How long a start that lacks a mount has to get to its `bind`, so that the finding can name that too.
const WAIT_FOR_BIND: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Starts {
    /// The last start of each plugin, for as long as it is one without a promised mount.
    bad: BTreeMap<Holder, MountCheck>,
    /// A bad start that still runs, and when it is reported without a `bind`.
    suspected: BTreeMap<Holder, (Time, MountCheck)>,
}

impl Starts {
    pub fn on_check(&mut self, known: &Known, out: &mut Decisions, check: MountCheck) {
        let is_known = self.bad.get(&check.holder).is_some_and(|last| last.start == check.start);
        let suspicion = self.suspected.remove(&check.holder);
        if check.missing.is_empty() {
            self.bad.remove(&check.holder);
        } else if check.is_of_live_process && !is_known {
            let due = suspicion.map_or(known.now + WAIT_FOR_BIND, |(due, _)| due);
            // It gets a second look before it is reported.
            out.effects.extend((known.now < due).then_some(Effect::Observe(check.start.0, due)));
            self.suspected.insert(check.holder.clone(), (due, check));
        } else if !is_known {
            self.report(known, out, check);
        }
        self.judge(known, out);
    }

    fn report(&mut self, known: &Known, out: &mut Decisions, check: MountCheck) {
        out.findings.strike(Scope::Mounts, rules::mounts_missing(&check), 1, known.now);
        self.bad.insert(check.holder.clone(), check);
    }

    pub fn judge(&mut self, known: &Known, out: &mut Decisions) {
        let lasting: Vec<_> = self.suspected.extract_if(.., |_, (due, _)| *due <= known.caught_up).collect();
        lasting.into_iter().for_each(|(_, (_, check))| self.report(known, out, check));
        self.suspected.values().for_each(|(due, _)| out.worklist.add_node_at(*due));
        // Between two starts a plugin may have no cgroup.
        self.bad.retain(|Holder { group, .. }, _| {
            known.workloads.has_group(group)
                || known.ledgers.iter().flat_map(|ledger| &ledger.api).any(|api| api.groups.contains(group))
        });
        out.findings.set(Scope::Mounts, self.bad.values().map(rules::mounts_missing).collect(), known.now);
    }

    pub fn undecided(&self) -> impl Iterator<Item = String> {
        self.suspected.values().map(|(_, check)| check.name.to_string())
    }
}
