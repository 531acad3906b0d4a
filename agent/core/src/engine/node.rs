//! The engine's picture of the node: its workloads, and indices over the ledger.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::devices::WorkloadDevices;
use super::history::{History, Standing};
use super::restraint::Fight;
use crate::model::{
    Actor, CgroupId, CgroupState, CpuSet, Guard, Holder, Listing, Origin, Resource, Time, Workload,
    WorkloadName,
};

/// A write that the ledger does not account for.
#[derive(Clone)]
pub struct WrongWrite {
    pub at: Time,
    pub value: CpuSet,
    pub actor: Actor,
    pub origin: Origin,
    pub is_outer: bool,
    /// `enforce` would have refused it.
    pub is_refusable: bool,
    /// Wrong writes since the last judgement, this one included.
    pub unreported: u64,
}

/// All that is remembered about one cpuset file.
#[derive(Default)]
pub struct Placement {
    pub history: History,
    /// The last right value that came from others. The runtime and systemd keep it and may write it again.
    pub delivered: Option<CpuSet>,
    /// The value at first sight, until a write is seen.
    pub found: Option<CpuSet>,
    /// The value that allocguard wrote, until the orchestrator writes the same or anyone something else.
    pub ours: Option<CpuSet>,
    /// When allocguard last wrote a pool here, and which.
    pub own_write: Option<(Time, CpuSet)>,
    /// Who wrote last, and whether that was a right value.
    pub last_writer: Option<(Actor, bool)>,
    /// Who last wrote a right value, unless that was allocguard.
    pub restorer: Option<Actor>,
    /// Who last wrote to a cgroup above, while the effect of that is in question.
    pub ancestor_writer: Option<Actor>,
    pub wrong_write: Option<WrongWrite>,
    /// The last write, if only a grace let it pass. It is judged when that ends.
    pub excused_write: Option<WrongWrite>,
    /// The cgroup above the runtime's leaf is further from the promise than the leaf, and so is the one to judge.
    pub is_outer_worse: bool,
    /// The last write was a stranger's, and only the state can show whether it was a wrong one.
    pub has_strangers_value: bool,
    /// Who has emptied the file, for as long as it stays empty.
    pub emptied_by: Option<Actor>,
    /// Since when the file, or its effect, has looked wrong.
    pub suspect_since: Option<Time>,
    pub write_pending: Option<super::repairs::PendingWrite>,
    pub no_write_before: Time,
    pub fight: Fight,
    /// There is no verdict yet, though there is something to judge.
    pub undecided: bool,
}

impl Placement {
    /// Whether a stranger has put this value there, and it was not the promised one.
    pub fn is_strangers(&self, value: &CpuSet) -> bool {
        let is_theirs = |write: &WrongWrite| write.origin == Origin::Stranger && write.value == *value;
        self.has_strangers_value || self.wrong_write.as_ref().is_some_and(is_theirs)
    }

    /// The grace has ended with the value still in place, so its write was a wrong one after all.
    pub fn revoke_excuse(&mut self) {
        if let Some(write) = self.excused_write.take().filter(|_| self.wrong_write.is_none()) {
            (self.wrong_write, self.delivered) = (Some(write), None);
        }
    }

    /// Takes note of a right value that came from others.
    pub fn deliver(&mut self, value: &CpuSet, ignored: &CpuSet, at: Time) {
        if self.delivered.replace(value.clone()).is_some_and(|before| before != *value) {
            self.history.reached(value, ignored, at);
        }
    }
}

pub struct Tracked {
    pub workload: Workload,
    pub state: CgroupState,
    pub first_seen: Time,
    pub running_since: Time,
    pub listing: Listing,
    /// Of the CPUs that it was created on.
    pub first_standing: Standing,
    /// The exclusive CPUs that it started on, followed through resizes.
    pub home: Option<CpuSet>,
    /// The CPUs that have been its own, as far as it has not left them since.
    pub held: CpuSet,
    placements: [Placement; 2],
    pub devices: WorkloadDevices,
    /// What the kernel was last told.
    pub guard: Option<Guard>,
}

impl Tracked {
    pub fn new(workload: Workload, now: Time) -> Self {
        Self {
            workload,
            state: CgroupState::default(),
            first_seen: now,
            running_since: now,
            listing: Listing::Unknown,
            first_standing: Standing::Current,
            home: None,
            held: CpuSet::default(),
            placements: Default::default(),
            devices: Default::default(),
            guard: None,
        }
    }

    pub fn placement(&self, resource: Resource) -> &Placement {
        &self.placements[resource as usize]
    }

    pub fn placement_mut(&mut self, resource: Resource) -> &mut Placement {
        &mut self.placements[resource as usize]
    }

    pub fn name(&self) -> &Arc<WorkloadName> {
        &self.workload.name
    }

    /// Whether any part of what it may have will do.
    pub fn has_only_a_limit(&self, resource: Resource) -> bool {
        self.placement(resource).history.current().is_some_and(|range| range.least.is_empty())
    }

    pub fn began_off_ledger(&self) -> bool {
        matches!(self.first_standing, Standing::Possible | Standing::Never)
    }

    pub fn was_seen_created(&self) -> bool {
        !self.workload.created_at.is_zero()
            && self.first_seen < self.workload.created_at + super::cpusets::SETTLE
    }

    pub fn is_undecided(&self) -> bool {
        self.placements.iter().any(|placement| placement.undecided)
    }

    pub fn is_judged(&self) -> bool {
        self.state.running && self.workload.role.is_placed()
    }
}

#[derive(Default)]
pub struct Node {
    pub workloads: BTreeMap<CgroupId, Tracked>,
    groups: BTreeMap<Arc<str>, BTreeSet<CgroupId>>,
    pub online: CpuSet,
    pub memory_nodes: CpuSet,
    /// Offline or shared on purpose: left out of every comparison.
    pub ignored: CpuSet,
    /// Every CPU that the ledger gives to someone alone.
    pub exclusive: CpuSet,
    /// The running workloads to which each exclusive CPU belongs.
    pub owners: BTreeMap<u32, Vec<CgroupId>>,
    pub owners_stale: bool,
    /// CPUs that the ledger has taken from an owner who still runs on them.
    pub vacating: CpuSet,
    /// What the ledger calls holders, where it names them.
    pub names: BTreeMap<Holder, Arc<WorkloadName>>,
}

impl Node {
    pub fn insert(&mut self, cgroup: CgroupId, tracked: Tracked) {
        self.groups.entry(tracked.workload.holder.group.clone()).or_default().insert(cgroup);
        self.workloads.insert(cgroup, tracked);
    }

    pub fn remove(&mut self, cgroup: CgroupId) -> Option<Tracked> {
        let tracked = self.workloads.remove(&cgroup)?;
        let group = &tracked.workload.holder.group;
        if self.groups.get_mut(group).is_some_and(|members| members.remove(&cgroup) && members.is_empty()) {
            self.groups.remove(group);
        }
        Some(tracked)
    }

    pub fn members(&self, group: &str) -> impl Iterator<Item = (CgroupId, &Tracked)> {
        self.groups.get(group).into_iter().flatten().filter_map(|id| Some((*id, self.workloads.get(id)?)))
    }

    pub fn narrowed_to(&self, cgroup: CgroupId) -> Option<&CpuSet> {
        self.workloads.get(&cgroup)?.placement(Resource::Cpus).ours.as_ref()
    }

    pub fn group_runs(&self, group: &str) -> bool {
        self.members(group).any(|(_, member)| member.state.running)
    }

    /// The holder's newest cgroup that runs, or else its newest.
    pub fn find(&self, holder: &Holder) -> Option<&Tracked> {
        self.members(&holder.group)
            .map(|(_, member)| member)
            .filter(|member| member.workload.holder == *holder)
            .max_by_key(|member| member.state.running)
    }

    /// A name for a holder, also when it has no cgroup yet.
    pub fn name_of(&self, holder: &Holder) -> Arc<WorkloadName> {
        if let Some(tracked) = self.find(holder).filter(|tracked| tracked.workload.role.is_placed()) {
            return tracked.name().clone();
        }
        if let Some(name) = self.names.get(holder) {
            return name.clone();
        }
        let sibling = self.members(&holder.group).next().map(|(_, sibling)| &**sibling.name());
        Arc::new(match sibling {
            Some(WorkloadName { namespace: Some(namespace), pod: Some(pod), .. }) => {
                WorkloadName::of_pod(namespace, pod, holder)
            }
            _ => WorkloadName { name: holder.group.to_string(), ..WorkloadName::default() },
        })
    }

    /// The other running owners that `value` reaches, each with the CPUs concerned. `own` is what the
    /// ledger gives to `cgroup` itself, which members of its group may share.
    pub fn victims(&self, cgroup: CgroupId, value: &CpuSet, own: Option<&CpuSet>) -> Vec<(CgroupId, CpuSet)> {
        let holder = self.workloads.get(&cgroup).map(|tracked| &tracked.workload.holder);
        let mut reached: BTreeMap<CgroupId, Vec<u64>> = BTreeMap::new();
        for cpu in (&(value & &self.exclusive) - &self.ignored).iter() {
            for owner in self.owners.get(&cpu).into_iter().flatten() {
                let theirs = self.workloads.get(owner).map(|tracked| &tracked.workload.holder);
                let same_group = theirs.map(|holder| &holder.group) == holder.map(|holder| &holder.group);
                if !(same_group && own.is_some_and(|own| own.iter().any(|own| own == cpu))) {
                    reached.entry(*owner).or_default().push(cpu.into());
                }
            }
        }
        reached
            .into_iter()
            .map(|(owner, cpus)| (owner, CpuSet::from_members(cpus).unwrap_or_default()))
            .collect()
    }
}
