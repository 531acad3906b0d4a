//! Choosing the cgroups that a fence limits.

use std::collections::BTreeSet;

use allocguard_core::model::{CgroupId, CpuSet, FencePlan};

use crate::authorities::Authorities;
use crate::clients::systemd;
use crate::host::cgroups::Hierarchy;
use crate::workloads::Inventory;

/// Where systemd keeps the host's own work. Any other slice is someone's, as `kubepods.slice` and `machine.slice` are.
pub const HOSTS: [&str; 3] = ["/init.scope", "/system.slice", "/user.slice"];

/// All that a pass needs to know.
pub struct Site {
    pub hierarchy: Hierarchy,
    pub plan: FencePlan,
    /// The cgroups of the units that are to be limited.
    pub units: Vec<String>,
    /// The cgroups that are too new to be given a limit.
    pub starting: BTreeSet<String>,
    /// The owners that are to be partitions, each with its CPUs.
    pub partitions: Vec<(String, CpuSet)>,
    /// The CPUs that neither of those keeps host processes off.
    pub unfenced: CpuSet,
}

/// Containers have scopes too, and may be given any CPU.
fn is_hosts_unit(path: &str) -> bool {
    systemd::unit_of(path).is_some_and(|unit| {
        !unit.ends_with(".scope") || ["init.", "session-", "run-"].iter().any(|start| unit.starts_with(start))
    })
}

impl Site {
    pub fn bare(hierarchy: Hierarchy) -> Self {
        let (plan, units, starting, partitions, unfenced) = Default::default();
        Self { hierarchy, plan, units, starting, partitions, unfenced }
    }

    /// Also returns the cgroups in which a new unit would have to be limited too.
    pub fn survey(
        inventory: &Inventory,
        plan: &FencePlan,
        authorities: &Authorities,
    ) -> (Self, BTreeSet<CgroupId>) {
        let mut site = Self { plan: plan.clone(), ..Self::bare(inventory.hierarchy.clone()) };
        let mut open = BTreeSet::new();
        if plan.cpus.is_empty() {
            return (site, open);
        }
        if !inventory.hierarchy.is_v1() && systemd::unit_of("/system.slice").is_some() {
            open = site.choose_units(inventory, authorities);
        } else {
            site.choose_partitions(inventory);
        }
        (site, open)
    }

    /// A slice that has workloads, or can get some while no agent runs, is left open, and its other units are limited.
    fn choose_units(&mut self, inventory: &Inventory, authorities: &Authorities) -> BTreeSet<CgroupId> {
        let mut in_force = authorities.kinds().filter(|kind| !authorities.is_only_watched(kind));
        let may_gain_workloads =
            in_force.any(|kind| kind.names_by_ledger || (kind.is_secondary && kind.base.is_none()));
        // What an authority runs that is only watched stays a part of the host.
        let counts = |id: &CgroupId| {
            inventory.workloads.get(id).is_some_and(|one| !authorities.is_only_watched(one.kind()))
        };
        let parent = |id: &CgroupId| inventory.tree.get(*id)?.parent;
        let above: BTreeSet<_> = inventory
            .workloads
            .keys()
            .filter(|id| counts(id))
            .flat_map(|id| std::iter::successors(parent(id), parent))
            .collect();
        let mut open = BTreeSet::from_iter(inventory.hierarchy.id_of("/"));
        for (id, cgroup) in &inventory.tree.live {
            let is_at_the_top = cgroup.path.rfind('/') == Some(0);
            let is_candidate = cgroup.parent.is_some_and(|parent| open.contains(&parent))
                && (!is_at_the_top || HOSTS.contains(&&*cgroup.path))
                && !cgroup.workload.as_ref().is_some_and(counts);
            if is_candidate && (above.contains(id) || (may_gain_workloads && cgroup.path.ends_with(".slice")))
            {
                open.insert(*id);
            } else if is_candidate && is_hosts_unit(&cgroup.path) {
                self.units.push(cgroup.path.to_string());
            }
        }
        open
    }

    /// Directly below the root, a partition follows its cgroup's `cpuset.cpus` and ends with it. Further down it needs sets
    /// in the cgroups above, which would outlive it. Before Linux 6.7, which brought the file that is looked for here,
    /// it makes the kernel refuse its CPUs to its siblings.
    fn choose_partitions(&mut self, inventory: &Inventory) {
        for (owner, cpus) in &self.plan.self_contained {
            let path = inventory.tree.path(*owner);
            if path.rfind('/') == Some(0)
                && inventory.directory(*owner).join("cpuset.cpus.exclusive").exists()
            {
                self.partitions.push((path.to_string(), cpus.clone()));
            }
        }
        self.unfenced = &self.plan.cpus - &CpuSet::union_of(self.partitions.iter().map(|(_, cpus)| cpus));
    }
}
