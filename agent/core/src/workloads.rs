//! Who is who: the node's workloads, each as it was last read. Nothing here judges.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::model::{
    AuthorityId, CgroupId, CgroupState, GroupId, Holder, Listing, Role, Roster, Time, Workload, WorkloadName,
};

/// How long a new cgroup may take to get its first value, and hotplug to finish.
pub const SETTLE: Duration = Duration::from_secs(2);

pub struct Tracked {
    pub cgroup: CgroupId,
    pub workload: Workload,
    /// The authority by whose ledger it is judged. That is the one that runs it, unless an overlay claims it.
    pub judge: AuthorityId,
    pub state: CgroupState,
    pub running_since: Time,
    pub listing: Listing,
    /// A write to its `cpuset.cpus` has been seen.
    pub has_been_pinned: bool,
    first_seen: Time,
}

impl Tracked {
    pub fn new(cgroup: CgroupId, workload: Workload, judge: AuthorityId, now: Time) -> Self {
        Self {
            cgroup,
            workload,
            judge,
            state: CgroupState::default(),
            running_since: now,
            listing: Listing::Unknown,
            has_been_pinned: false,
            first_seen: now,
        }
    }

    pub fn name(&self) -> &Arc<WorkloadName> {
        &self.workload.name
    }

    pub fn holder(&self) -> &Holder {
        &self.workload.holder
    }

    pub fn was_seen_created(&self) -> bool {
        !self.workload.created_at.is_zero() && self.first_seen < self.workload.created_at + SETTLE
    }

    /// Whether it runs, and its authority sets its cpuset.
    pub fn is_judged(&self) -> bool {
        self.state.running && self.workload.role.is_placed()
    }
}

#[derive(Default)]
pub struct Workloads {
    all: BTreeMap<CgroupId, Tracked>,
    groups: BTreeMap<GroupId, BTreeSet<CgroupId>>,
}

impl Workloads {
    pub fn get(&self, cgroup: CgroupId) -> Option<&Tracked> {
        self.all.get(&cgroup)
    }

    pub fn get_mut(&mut self, cgroup: CgroupId) -> Option<&mut Tracked> {
        self.all.get_mut(&cgroup)
    }

    /// In the order of their cgroups' ids.
    pub fn iter(&self) -> impl Iterator<Item = &Tracked> {
        self.all.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Tracked> {
        self.all.values_mut()
    }

    pub fn insert(&mut self, tracked: Tracked) {
        self.groups.entry(tracked.holder().group.clone()).or_default().insert(tracked.cgroup);
        self.all.insert(tracked.cgroup, tracked);
    }

    pub fn remove(&mut self, cgroup: CgroupId) {
        let Some(tracked) = self.all.remove(&cgroup) else { return };
        let group = &tracked.holder().group;
        if self.groups.get_mut(group).is_some_and(|members| members.remove(&cgroup) && members.is_empty()) {
            self.groups.remove(group);
        }
    }

    pub fn members(&self, group: &str) -> impl Iterator<Item = &Tracked> {
        self.groups.get(group).into_iter().flatten().filter_map(|id| self.all.get(id))
    }

    pub fn has_group(&self, group: &str) -> bool {
        self.groups.contains_key(group)
    }

    pub fn group_runs(&self, group: &str) -> bool {
        self.members(group).any(|member| member.state.running)
    }

    /// The holder's newest cgroup that runs, or else its newest.
    pub fn find(&self, holder: &Holder) -> Option<&Tracked> {
        self.members(&holder.group)
            .filter(|member| member.holder() == holder)
            .max_by_key(|member| member.state.running)
    }

    /// Notes what a roster that was read `at` this time says of each of its authority's workloads that existed by then.
    pub fn follow_roster(&mut self, authority: AuthorityId, roster: &Roster, at: Time) {
        // The roster has no UIDs. Of two pods with one name, it means the later.
        fn pod_name(tracked: &Tracked) -> (Option<&str>, Option<&str>) {
            (tracked.name().pod.as_deref(), tracked.name().namespace.as_deref())
        }
        let sandboxes = self.iter().filter(|tracked| tracked.workload.role == Role::Sandbox);
        let latest: BTreeMap<_, _> =
            sandboxes.map(|tracked| (pod_name(tracked), &tracked.holder().group)).collect();
        let listing = |tracked: &Tracked| match latest.get(&pod_name(tracked)) {
            _ if tracked.workload.created_at > at || tracked.workload.authority != authority => {
                tracked.listing
            }
            Some(group) if **group != tracked.holder().group => Listing::Departed,
            _ => roster.listing(tracked.name()),
        };
        let listings: Vec<_> = self.iter().map(listing).collect();
        self.all.values_mut().zip(listings).for_each(|(tracked, listing)| tracked.listing = listing);
    }
}
