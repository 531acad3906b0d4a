//! CPUs and memory nodes: whether each workload runs where it was promised, and alone if that was promised too.

mod case;
mod guards;
mod history;
mod judging;
mod logging;
mod moves;
mod narrowings;
mod owners;
mod pinning;
mod pools;
mod promises;
mod repairs;
mod rest;
mod rules;
mod unplaced;
mod verdicts;
pub mod widening;
mod windows;
mod writes;

use std::collections::BTreeMap;

use self::case::CaseMut;
use self::history::History;
pub use self::history::IN_FLIGHT;
use self::narrowings::Narrowings;
use self::pinning::Pinning;
use self::pools::Pools;
use self::rest::Rest;
use self::windows::Windows;
use super::Subject;
use crate::decisions::Decisions;
use crate::known::Known;
use crate::ledger::Change;
use crate::model::{AuthorityId, CgroupId, CgroupState, CpuSet, Holder, Resource, Role, Time};
use crate::workloads::Tracked;

#[derive(Default)]
pub struct Cpus {
    node: NodeCpus,
    /// Each known workload has one.
    pinnings: BTreeMap<CgroupId, Pinning>,
    /// By process, the moves back that have been asked for.
    moves: BTreeMap<u32, moves::PendingMove>,
}

/// What is remembered of one authority's promises, apart from any one workload.
#[derive(Default)]
struct Promises {
    /// The history that a new shared workload starts with.
    pool: History,
    /// The exclusive CPUs that each holder was last given, until its group ends.
    entitled: BTreeMap<Holder, CpuSet>,
    /// When the ledger last came in changed. A round reads its workloads before that.
    changed_at: Time,
    /// When the orchestrator last moved a running workload.
    last_update: Option<Time>,
}

/// What is remembered of the node as a whole.
#[derive(Default)]
struct NodeCpus {
    promises: BTreeMap<AuthorityId, Promises>,
    /// The running workloads to which each exclusive CPU belongs.
    owners: BTreeMap<u32, Vec<CgroupId>>,
    are_owners_stale: bool,
    /// CPUs that the ledger has taken from an owner who still runs on them.
    vacating: CpuSet,
    pools: Pools,
    windows: Windows,
    narrowed: Narrowings,
}

/// Pairs each workload with its pinning. Both maps have the same keys, so this needs no lookups.
fn with_pinnings<'a>(
    known: &'a Known,
    pinnings: &'a mut BTreeMap<CgroupId, Pinning>,
) -> impl Iterator<Item = (&'a Tracked, &'a mut Pinning)> {
    known.workloads.iter().zip(pinnings.values_mut())
}

impl NodeCpus {
    /// A workload's own history, or that of the pool entry to which it refers.
    fn history<'a>(&'a self, pinning: &'a Pinning, resource: Resource) -> &'a History {
        let pool = pinning.pool.filter(|_| resource == Resource::Cpus);
        pool.and_then(|id| self.pools.history(id)).unwrap_or(&pinning.placement(resource).history)
    }

    /// The exclusive CPUs that this workload was last given, even if its entry has gone since.
    fn entitlement_of(&self, tracked: &Tracked) -> Option<&CpuSet> {
        self.promises.get(&tracked.judge)?.entitled.get(tracked.holder())
    }
}

impl Subject for Cpus {
    fn follow_ledgers(&mut self, known: &Known, out: &mut Decisions, changes: &[Change]) {
        let NodeCpus { promises, pools, .. } = &mut self.node;
        for Change { authority, earlier, .. } in changes {
            let promises = promises.entry(*authority).or_default();
            let gap = promises.follow_pool(known, known.ledgers.get(*authority), earlier.as_ref());
            let awake = out.worklist.awake().filter_map(|cgroup| known.workloads.get(cgroup));
            for tracked in awake {
                let Some(pinning) = self.pinnings.get_mut(&tracked.cgroup) else { continue };
                pools.release(known, tracked.cgroup, pinning);
                if tracked.judge == *authority {
                    promises.update(known, tracked, pinning, gap.as_ref());
                }
            }
            for (deputy, history) in pools.histories_mut(known).filter(|(one, _)| one.judge == *authority) {
                promises.update_cpus(known, deputy, history, gap.as_ref());
            }
        }
        // Events that follow in this round are judged by the new owners.
        self.index_owners(known);
    }

    fn track(&mut self, known: &Known, _out: &mut Decisions, tracked: &Tracked) {
        let promises = self.node.promises.entry(tracked.judge).or_default();
        self.pinnings.insert(tracked.cgroup, promises.first_pinning(known, tracked));
    }

    fn observe(&mut self, known: &Known, out: &mut Decisions, tracked: &Tracked, state: &CgroupState) {
        let has_started_or_stopped = state.running != tracked.state.running;
        self.node.are_owners_stale |= has_started_or_stopped && self.concerns_others(tracked);
        let Some(pinning) = self.pinnings.get_mut(&tracked.cgroup) else { return };
        self.node.pools.release(known, tracked.cgroup, pinning);
        pinning.observe(tracked, state, known.now);
        let may_have_vacated =
            pinning.held.intersects(&self.node.vacating) && state.cpus != tracked.state.cpus;
        out.worklist.add_node_if(may_have_vacated || (has_started_or_stopped && pinning.began_off_ledger()));
    }

    fn forget(&mut self, known: &Known, out: &mut Decisions, tracked: &Tracked) {
        if let Some(mut case) = self.case_mut(known, out, tracked) {
            // It may have been written to just before it went.
            Resource::BOTH.into_iter().for_each(|resource| case.report_passing_write(resource));
        }
        self.pinnings.remove(&tracked.cgroup);
        self.node.narrowed.remove(tracked.cgroup);
        self.node.windows.set(known, out, tracked.cgroup, Vec::new());
    }

    fn concerns_others(&self, tracked: &Tracked) -> bool {
        tracked.workload.role == Role::Sandbox || self.node.entitlement_of(tracked).is_some()
    }

    fn judge_node(&mut self, known: &Known, out: &mut Decisions) {
        for (authority, promises) in &mut self.node.promises {
            let ledger = known.ledgers.get(*authority);
            if let Some(at) = promises.pool.expire(ledger.reconciler, ledger.grace, known.caught_up) {
                out.worklist.add_node_at(at);
            }
            let is_kept = |holder: &Holder| {
                known.workloads.has_group(&holder.group) || ledger.own_cpus(holder).is_some()
            };
            promises.entitled.retain(|holder, _| is_kept(holder));
        }
        self.index_owners(known);
        self.forget_vacated(known);
        self.judge_pools(known, out);
    }

    fn judge_workload(&mut self, known: &Known, out: &mut Decisions, tracked: &Tracked) {
        let Some(pinning) = self.pinnings.get_mut(&tracked.cgroup) else { return };
        self.node.pools.release(known, tracked.cgroup, pinning);
        let mut case =
            CaseMut { known, ledger: known.ledger_of(tracked), out, node: &mut self.node, tracked, pinning };
        if tracked.workload.role.is_placed() {
            case.judge_cpusets();
            case.judge_entitlement();
        } else {
            case.judge_unplaced();
        }
        let rest = case.case().rest();
        if pinning.placement(Resource::Cpus).ours.is_none() {
            self.node.narrowed.remove(tracked.cgroup);
        }
        pinning.rests_alone = rest == Rest::Alone;
        if rest == Rest::WithPool {
            self.node.pools.admit(&out.safety, tracked, pinning);
        }
    }

    fn is_at_rest(&self, _known: &Known, tracked: &Tracked) -> bool {
        self.pinnings
            .get(&tracked.cgroup)
            .is_some_and(|pinning| pinning.rests_alone || pinning.pool.is_some())
    }

    fn undecided(&self, known: &Known) -> Vec<String> {
        let waiting = self.awaiting_verdicts().filter_map(|cgroup| known.workloads.get(cgroup));
        waiting.map(|tracked| tracked.name().to_string()).collect()
    }
}

impl Cpus {
    pub fn awaiting_verdicts(&self) -> impl Iterator<Item = CgroupId> {
        let is_undecided =
            |pinning: &Pinning| Resource::BOTH.iter().any(|one| pinning.placement(*one).undecided);
        self.pinnings.iter().filter(move |(_, pinning)| is_undecided(pinning)).map(|(cgroup, _)| *cgroup)
    }

    /// Whether each workload that this authority judges has its verdict.
    pub fn is_settled(&self, known: &Known, authority: AuthorityId, resource: Resource) -> bool {
        let is_its_own = |cgroup| known.workloads.get(cgroup).is_some_and(|one| one.judge == authority);
        !known.ledgers.get(authority).is_wholly_in_doubt(resource)
            && !self
                .pinnings
                .iter()
                .any(|(cgroup, one)| one.placement(resource).undecided && is_its_own(*cgroup))
    }

    pub fn has_promise(&self, cgroup: CgroupId, resource: Resource) -> bool {
        self.pinnings.get(&cgroup).is_some_and(|one| self.node.history(one, resource).current().is_some())
    }

    pub fn narrowed(&self) -> impl Iterator<Item = (CgroupId, &CpuSet)> {
        self.node.narrowed.all().iter().filter_map(|cgroup| self.narrowing_of(*cgroup))
    }

    pub fn take_fresh_narrowings(&mut self) -> impl Iterator<Item = (CgroupId, &CpuSet)> {
        self.node.narrowed.take_fresh().into_iter().filter_map(|cgroup| self.narrowing_of(cgroup))
    }

    fn narrowing_of(&self, cgroup: CgroupId) -> Option<(CgroupId, &CpuSet)> {
        Some((cgroup, self.pinnings.get(&cgroup)?.placement(Resource::Cpus).ours.as_ref()?))
    }
}
