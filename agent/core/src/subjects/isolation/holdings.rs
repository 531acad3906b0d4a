//! Who has which CPUs alone right now.

use std::sync::Arc;

use crate::known::Known;
use crate::model::{CgroupId, CpuSet, FunctionOwners, Resource, WorkloadName};
use crate::workloads::Tracked;

/// Exclusive CPUs, and the running workloads that have them together. There is nearly always one.
#[derive(Clone, PartialEq)]
pub struct Holding {
    pub cpus: CpuSet,
    pub members: Vec<CgroupId>,
    /// The members can run nowhere else, so all their time is spent here.
    pub is_confined: bool,
}

impl Holding {
    /// The member under which its findings are kept.
    pub fn first(&self) -> CgroupId {
        self.members.first().copied().unwrap_or(CgroupId(0))
    }

    pub fn owners<'a>(&'a self, known: &'a Known) -> impl Iterator<Item = &'a Tracked> {
        self.members.iter().filter_map(|member| known.workloads.get(*member))
    }

    pub fn names(&self, known: &Known) -> Vec<Arc<WorkloadName>> {
        self.owners(known).map(|owner| owner.name().clone()).collect()
    }

    /// Whether this workload is in one group with an owner.
    pub fn includes(&self, known: &Known, workload: Option<CgroupId>) -> bool {
        workload.and_then(|id| known.workloads.get(id)).is_some_and(|one| {
            self.owners(known)
                .any(|owner| known.ledger_of(owner).are_one(&owner.holder().group, &one.holder().group))
        })
    }

    pub fn is_in_doubt(&self, known: &Known) -> bool {
        self.owners(known).any(|owner| !known.ledger_of(owner).is_sound(owner.holder(), Resource::Cpus))
    }
}

fn held_by(known: &Known, tracked: &Tracked) -> Option<CpuSet> {
    let ledger = known.ledger_of(tracked);
    let given = match tracked.state.is_at_work {
        true => known.sandboxs_cpus(tracked),
        false => ledger.own_cpus(tracked.holder()).filter(|_| tracked.is_judged())?.clone(),
    };
    let given = if ledger.is_only_watched { &given - &known.ledgers.exclusive_in_force } else { given };
    Some(&(&given & &known.online) - &ledger.ignored)
        .filter(|cpus| !cpus.is_empty() && ledger.why_overruled.is_none())
}

/// Owners whose CPUs overlap come out as one holding. If they should not overlap, that is the ledger's finding.
pub fn find(known: &Known) -> Vec<Holding> {
    let (mut holdings, mut taken) = (Vec::<Holding>::new(), CpuSet::default());
    for tracked in known.workloads.iter() {
        let Some(mut cpus) = held_by(known, tracked) else { continue };
        let mut members = vec![tracked.cgroup];
        if taken.intersects(&cpus) {
            let own = cpus.clone();
            for other in holdings.extract_if(.., |other| other.cpus.intersects(&own)) {
                cpus = &cpus | &other.cpus;
                members.extend(other.members);
            }
            members.sort();
        }
        taken = &taken | &cpus;
        let mut holding = Holding { cpus, members, is_confined: false };
        let is_confined = holding.owners(known).all(|one| one.state.cpus.effective.is_subset(&holding.cpus));
        holding.is_confined = is_confined;
        holdings.push(holding);
    }
    holdings
}

pub fn function_owners<'a>(known: &Known, holdings: impl Iterator<Item = &'a Holding>) -> FunctionOwners {
    let mut of_group = std::collections::BTreeMap::<_, CpuSet>::new();
    for holding in holdings {
        for owner in holding.owners(known) {
            let cpus = of_group.entry(&owner.holder().group).or_default();
            *cpus = &*cpus | &holding.cpus;
        }
    }
    let mut owners = FunctionOwners::default();
    for allocation in known.ledgers.iter().flat_map(|ledger| ledger.allocations()) {
        let own = of_group.get(&allocation.holder.group).cloned().unwrap_or_default();
        let behind_nodes =
            allocation.nodes.iter().filter(|node| !node.borrowed).flat_map(|node| &node.leads_to);
        for function in allocation.hardware.iter().map(|one| &one.id).chain(behind_nodes) {
            let cpus = owners.0.entry(function.clone()).or_default();
            *cpus = &*cpus | &own;
        }
    }
    owners
}
