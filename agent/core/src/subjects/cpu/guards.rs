//! What the kernel is to refuse of cpuset writes. That is only what this subject would call wrong.

use super::Cpus;
use super::case::Case;
use super::history::Standing;
use super::rules::Range;
use crate::known::Known;
use crate::ledger::Ledgers;
use crate::model::{CpuGuard, CpuSet, Masks, Mode, PoolId, Resource, Role, Rule, SetGuard, Time};
use crate::safety::Safety;
use crate::workloads::Tracked;

impl Cpus {
    /// The CPUs that no shared workload may take. Unless the node was judged too, these only shrink from the `installed` ones.
    pub fn masks(&self, known: &Known, installed: Option<&Masks>, judged: &[&Tracked]) -> Masks {
        let Ledgers { exclusive, ignored, .. } = &known.ledgers;
        let (protected, lenient) =
            installed.map_or((exclusive, exclusive), |masks| (&masks.protected, &masks.lenient));
        let mut masks =
            Masks { protected: protected.clone(), lenient: lenient.clone(), ignored: ignored.clone() };
        let deputies = self.node.pools.iter(known).map(|(_, deputy)| deputy).filter(|_| installed.is_none());
        for tracked in judged
            .iter()
            .copied()
            .chain(deputies)
            .filter(|one| one.is_judged() && one.workload.role != Role::InPool)
        {
            let Some(pinning) = self.pinnings.get(&tracked.cgroup) else { continue };
            let history = self.node.history(pinning, Resource::Cpus);
            let current = history.current().and_then(limit_in);
            if current.is_some() && !is_shared(known, tracked) {
                continue;
            }
            if let Some(limit) = current.filter(|limit| limit.intersects(&masks.protected)) {
                masks.protected = &masks.protected - &limit;
            }
            for limit in history.open(known.now).filter_map(limit_in) {
                masks.lenient = &masks.lenient - &limit;
            }
        }
        masks
    }

    /// The guards of this workload's CPUs and of its memory nodes.
    pub fn guards(&self, known: &Known, safety: &Safety, tracked: &Tracked) -> (CpuGuard, SetGuard) {
        let case = self.case_of(known, safety, tracked);
        let guard = |resource| case.and_then(|case| case.guard(resource)).unwrap_or_default();
        let pool = case.and_then(|case| case.pinning.pool);
        (pool.map_or_else(|| CpuGuard::Own(guard(Resource::Cpus)), CpuGuard::Pool), guard(Resource::Mems))
    }

    /// The pool entries to which workloads refer.
    pub fn pools<'a>(&'a self, known: &'a Known) -> impl Iterator<Item = (PoolId, &'a Tracked)> {
        self.node.pools.iter(known)
    }

    /// The guard of the pool entry for which this member stands.
    pub fn pool_guard(&self, known: &Known, safety: &Safety, deputy: &Tracked) -> SetGuard {
        self.case_of(known, safety, deputy).and_then(|case| case.guard(Resource::Cpus)).unwrap_or_default()
    }
}

fn is_shared(known: &Known, tracked: &Tracked) -> bool {
    tracked.is_judged()
        && tracked.workload.role != Role::InPool
        && known.ledger_of(tracked).own_cpus(tracked.holder()).is_none()
}

impl Case<'_> {
    fn guard(self, resource: Resource) -> Option<SetGuard> {
        let Self { known, ledger, tracked, .. } = self;
        let (placement, history, now) = (self.pinning.placement(resource), self.history(resource), known.now);
        let current = history.current().filter(|_| tracked.is_judged() && self.may_act_on(resource))?;
        let enforces = |rule| self.mode_of(rule) == Mode::Enforce;
        let drift = if resource == Resource::Cpus { Rule::CpuDrift } else { Rule::MemsDrift };
        let only_protected = !enforces(drift) || limit_in(current).is_some();
        let usable = match resource {
            // The kernel ignores the same CPUs for every workload, so it cannot leave out those of a dispute.
            Resource::Cpus if ledger.has_unsettled_dispute() => false,
            Resource::Cpus => enforces(Rule::CpuDoublePin) && (!only_protected || is_shared(known, tracked)),
            Resource::Mems => !only_protected,
        };
        if !usable {
            return None;
        }
        let (ignored, reconciler, grace) = (ledger.ignored_for(resource), ledger.reconciler, self.grace());
        let stored = placement.delivered.as_ref().or(tracked.workload.initial(resource));
        let mut guard = SetGuard {
            only_protected,
            stored: stored.map(|stored| stored - &ignored),
            // The kernel cannot see an API change its mind.
            spared_until: if known.is_under_an_api(tracked) {
                Time::MAX
            } else {
                history.unsure_until(reconciler, grace, now)
            },
            ..SetGuard::default()
        };
        let mut permit = |value: &CpuSet, until: Time| {
            let known = guard.permitted.entry(value - &ignored).or_default();
            *known = until.max(*known);
        };
        // Writing again what is there changes nothing, and is never refused. Nor is allocguard's own write.
        let file = tracked.state.file(resource);
        let own = placement.write_pending.as_ref().map(|write| &write.value);
        // An earlier value is soon replaced, and must not outlast its grace if the agent does not live to see that.
        let is_passing = |value: &&CpuSet| {
            stored == Some(*value) && history.standing(value, &ignored, now) == Standing::Earlier
        };
        let present = [&file.configured].into_iter().chain(&file.outer).filter(|value| !is_passing(value));
        present.chain(own).for_each(|value| permit(value, Time::MAX));
        for (range, until) in history.graces(reconciler, grace, now).chain([(current, Time::MAX)]) {
            if !range.least.is_empty() {
                permit(&range.least, until);
            }
            if range != current && limit_in(range).is_some() {
                guard.lenient_until = guard.lenient_until.max(until);
            }
        }
        // An empty value is another way to say "all".
        let all = if resource == Resource::Cpus { &known.online } else { &known.memory_nodes };
        if let Some(until) = guard.permitted.get(&(all - &ignored)).copied() {
            let known = guard.permitted.entry(CpuSet::default()).or_default();
            *known = until.max(*known);
        }
        Some(guard)
    }
}

/// The CPUs of which a promise surely allows more than one choice.
pub(super) fn limit_in(range: &Range) -> Option<CpuSet> {
    Some(range.sure()).filter(|sure| *sure != range.least)
}
