//! Reserved cores, and the pool that they leave.
//!
//! The client takes an allocation's cores out of the pool some time after the servers record it, and puts them
//! back some time before or after they learn of its end. So only a running task's cores must be out of it.

use std::collections::BTreeMap;

use allocguard_core::model::{CpuLedger, CpuSet, Dispute, Holder};

use crate::clients::nomad::{Allocation, Node};

/// The first version whose pool leaves out the cores that the client keeps for the system.
const EXACT_POOL: [u32; 2] = [1, 7];

/// The live allocations, less those on their way out whose cores or devices a successor already has.
pub fn holding(all: &[Allocation]) -> Vec<&Allocation> {
    let clashes = |old: &Allocation, new: &Allocation| {
        let pairs = old.tasks.iter().flat_map(|old| new.tasks.iter().map(move |new| (old, new)));
        pairs.into_iter().any(|(old, new)| {
            let ids = || old.devices.iter().flat_map(|devices| &devices.ids);
            old.cores.intersects(&new.cores)
                || new.devices.iter().flat_map(|devices| &devices.ids).any(|id| ids().any(|own| own == id))
        })
    };
    let live = || all.iter().filter(|one| one.is_live());
    let is_replaced =
        |old: &Allocation| old.is_leaving() && live().any(|new| new.id != old.id && clashes(old, new));
    live().filter(|one| !is_replaced(one)).collect()
}

/// Remembers the cores with which each task first ran. Many versions choose cores anew for an update in place,
/// and record them, while the client keeps the first ones.
#[derive(Default)]
pub struct FirstCores(BTreeMap<Holder, CpuSet>);

impl FirstCores {
    /// `given` is the client's word on a task that is seen running for the first time.
    pub fn disputes(
        &mut self,
        ledger: &CpuLedger,
        runs: impl Fn(&Holder) -> bool,
        given: impl Fn(&Holder) -> Option<CpuSet>,
    ) -> Vec<Dispute> {
        self.0.retain(|holder, _| ledger.exclusive.contains_key(holder));
        let mut disputes = Vec::new();
        for (holder, recorded) in &ledger.exclusive {
            if runs(holder) && !self.0.contains_key(holder) {
                self.0.insert(holder.clone(), given(holder).unwrap_or_else(|| recorded.clone()));
            }
            if let Some(first) = self.0.get(holder).filter(|first| *first != recorded) {
                let claims =
                    [("Nomad's servers", Some(recorded.clone())), ("its client", Some(first.clone()))];
                disputes.push(Dispute {
                    holder: holder.clone(),
                    claims: claims.map(|(who, cpus)| (who.to_owned(), cpus)),
                    cpus: first | recorded,
                });
            }
        }
        disputes
    }
}

/// `set_aside` is the client's own list of reserved cores.
pub fn ledger(
    allocations: &[&Allocation],
    node: &Node,
    (online, set_aside): (&CpuSet, Option<&CpuSet>),
    runs: impl Fn(&Holder) -> bool,
) -> CpuLedger {
    let mut exclusive = BTreeMap::new();
    for allocation in allocations {
        let with_cores = allocation.tasks.iter().filter(|task| !task.cores.is_empty());
        exclusive
            .extend(with_cores.map(|task| (Holder::new(&allocation.id, &task.name), task.cores.clone())));
    }
    let in_use =
        CpuSet::union_of(exclusive.iter().filter(|(holder, _)| runs(holder)).map(|(_, cores)| cores));
    let is_known = !node.cores.is_empty();
    let usable = if is_known { &node.cores } else { online };
    let pool = usable - &CpuSet::union_of(exclusive.values());
    let widest = if node.is_older_than(EXACT_POOL) { online } else { usable };
    CpuLedger {
        returning: &(widest - &pool) - &in_use,
        withheld: set_aside.filter(|_| is_known).map_or_else(|| pool.clone(), |cores| cores & &pool),
        pool,
        exclusive,
        ..CpuLedger::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clients::nomad::Task;

    fn set(list: &str) -> CpuSet {
        list.parse().unwrap()
    }

    fn allocation(id: &str, desired: &str, status: &str, cores: &str) -> Allocation {
        Allocation {
            id: id.into(),
            desired_status: desired.into(),
            client_status: status.into(),
            tasks: vec![Task { cores: set(cores), ..Task::default() }],
            ..Allocation::default()
        }
    }

    #[test]
    fn a_stopping_allocation_holds_its_cores_until_another_has_them() {
        let all = [
            allocation("stopping", "stop", "running", "1"),
            allocation("replaced", "stop", "running", "2"),
            allocation("successor", "run", "pending", "2"),
            allocation("rival", "run", "running", "2"),
            allocation("ended", "run", "complete", "1"),
        ];
        assert_eq!(
            holding(&all).iter().map(|one| &*one.id).collect::<Vec<_>>(),
            ["stopping", "successor", "rival"]
        );
    }

    #[test]
    fn the_pool_may_be_ahead_of_the_record_or_behind_it() {
        let (running, pending) =
            (allocation("a", "run", "running", "5"), allocation("b", "run", "pending", "4"));
        let bounds = |version: &str, set_aside: Option<&CpuSet>| {
            let node = Node { cores: set("1-5"), version: version.into(), ..Node::default() };
            let cpus =
                ledger(&[&running, &pending], &node, (&set("0-5"), set_aside), |one| &*one.group == "a");
            [cpus.pool, cpus.returning, cpus.withheld].map(|set| set.to_string())
        };
        assert_eq!(bounds("1.11.3", Some(&set("3,5"))), ["1-3", "4", "3"]);
        assert_eq!(bounds("1.6.3+ent", None), ["1-3", "0,4", "1-3"]);
    }
}
