//! CPUs and devices that one authority gives to a workload alone, while another gives them to its own.

use std::collections::BTreeMap;

use super::{CurrentLedger, Ledgers};
use crate::model::{CpuSet, DeviceNode, Holder, HostPath, Role};
use crate::workloads::{Tracked, Workloads};

pub struct Overlap<'a> {
    pub owner: &'a Tracked,
    /// The first of the other authority's workloads that can run on the CPUs.
    pub other: &'a Tracked,
    /// The owner's authority, and the other.
    pub titles: [String; 2],
    pub cpus: CpuSet,
}

pub struct DeviceOverlap<'a> {
    pub path: &'a HostPath,
    /// The owner and the other, and then their authorities.
    pub holders: [&'a Holder; 2],
    pub titles: [&'a str; 2],
}

/// Where a workload can run with its authority's consent. Anywhere else is a fault of that workload alone.
fn rightful_reach(ledger: &CurrentLedger, tracked: &Tracked) -> CpuSet {
    let effective = &tracked.state.cpus.effective;
    match (ledger.own_cpus(tracked.holder()), ledger.last_cpus()) {
        (_, Some(cpus)) if let Some(pin) = cpus.pins.get(tracked.holder()) => effective & &pin.most,
        (Some(own), Some(cpus)) if tracked.workload.role == Role::AlsoOnPool => {
            effective & &(own | &cpus.pool)
        }
        (Some(own), _) => effective & own,
        (None, Some(cpus)) => effective & &(&cpus.pool | &cpus.returning),
        // A ledger that has never been read may have promised anything.
        (None, None) if ledger.cpus.doubt.is_some() => CpuSet::default(),
        (None, None) => effective.clone(),
    }
}

impl Ledgers {
    /// Whether more than one authority runs workloads of its own.
    fn can_overlap(&self) -> bool {
        self.iter().filter(|ledger| ledger.base.is_none()).nth(1).is_some()
    }

    /// Whether a workload that comes onto these CPUs, or leaves them, can begin or end an overlap.
    pub fn may_overlap_on(&self, cpus: &CpuSet) -> bool {
        self.can_overlap() && cpus.intersects(&self.exclusive)
    }

    /// Goes by where the workloads can really run, so a limit on one authority's parent cgroup keeps the two apart.
    pub(super) fn overlaps<'a>(&self, workloads: &'a Workloads) -> Vec<Overlap<'a>> {
        if !self.can_overlap() {
            return Vec::new();
        }
        let running = || workloads.iter().filter(|tracked| tracked.is_judged());
        let own_cpus = |tracked: &Tracked| self.get(tracked.judge).own_cpus(tracked.holder());
        let reaches: Vec<_> = running()
            .map(|tracked| {
                (
                    tracked,
                    &(&rightful_reach(self.get(tracked.judge), tracked) & &self.exclusive) - &self.ignored,
                )
            })
            .filter(|(_, reach)| !reach.is_empty())
            .collect();
        let overlap = |owner: &'a Tracked| {
            let own = own_cpus(owner)?;
            // Two owners of one CPU are one overlap, which the earlier of them has.
            let is_foreign = |other: &Tracked| {
                other.workload.authority != owner.workload.authority
                    && (owner.cgroup < other.cgroup
                        || own_cpus(other).is_none_or(|theirs| !theirs.intersects(own)))
            };
            let mut others =
                reaches.iter().filter(|(other, reach)| reach.intersects(own) && is_foreign(other)).peekable();
            let other = others.peek()?.0;
            let cpus = own & &CpuSet::union_of(others.map(|(_, reach)| reach));
            Some(Overlap {
                owner,
                other,
                titles: [owner, other].map(|one| self.get(one.judge).title.clone()),
                cpus,
            })
        };
        running().filter_map(overlap).collect()
    }

    /// Devices that are named by their nodes have no ids to compare, and no authority that keeps two holders apart.
    pub(super) fn device_overlaps(&self, workloads: &Workloads) -> Vec<DeviceOverlap<'_>> {
        let names_nodes = |ledger: &CurrentLedger| ledger.terms.is_read_on_demand;
        if !self.iter().any(|ledger| names_nodes(ledger) && !ledger.allocations().is_empty()) {
            return Vec::new();
        }
        let mut given = BTreeMap::<_, Vec<(&CurrentLedger, &Holder, &DeviceNode)>>::new();
        for ledger in self.iter() {
            let is_live = |holder: &Holder| workloads.group_runs(&holder.group);
            for allocation in ledger.allocations().iter().filter(|one| one.standing || is_live(&one.holder)) {
                for node in allocation.nodes.iter().filter(|node| !node.borrowed || node.promised) {
                    given.entry(node.owned_number()).or_default().push((ledger, &allocation.holder, node));
                }
            }
        }
        given.remove(&None);
        let mut overlaps = Vec::new();
        for all in given.values() {
            let owner = all.iter().find(|(.., node)| !node.borrowed && !node.divided);
            let Some((own, owner, node)) = owner else { continue };
            let rivals = all.iter().filter(|(theirs, other, _)| {
                other.group != owner.group
                    && (names_nodes(own) || names_nodes(theirs))
                    && !workloads.members(&other.group).any(|member| member.workload.manages_devices)
            });
            overlaps.extend(rivals.map(|(theirs, other, _)| DeviceOverlap {
                path: &node.host_path,
                holders: [owner, other],
                titles: [&own.title, &theirs.title],
            }));
        }
        overlaps
    }
}
