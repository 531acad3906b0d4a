//! Who is who: the node's workloads, each as it was last read. Nothing here judges.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::model::{
    AuthorityId, CgroupId, CgroupState, GroupId, Holder, Listing, PodName, Role, Roster, Time, Workload,
    WorkloadName,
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
    /// Boxed, since a map keeps room for up to twice the values that it has.
    all: BTreeMap<CgroupId, Box<Tracked>>,
    groups: BTreeMap<GroupId, BTreeSet<CgroupId>>,
    /// Those with a pod's name. A roster has no UIDs, so it goes by this.
    pods: BTreeMap<PodName, BTreeSet<CgroupId>>,
    /// The pods of which a roster may say something other than their workloads' listings.
    to_look_up: BTreeSet<PodName>,
}

impl Workloads {
    pub fn get(&self, cgroup: CgroupId) -> Option<&Tracked> {
        self.all.get(&cgroup).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, cgroup: CgroupId) -> Option<&mut Tracked> {
        self.all.get_mut(&cgroup).map(Box::as_mut)
    }

    /// In the order of their cgroups' ids.
    pub fn iter(&self) -> impl Iterator<Item = &Tracked> {
        self.all.values().map(Box::as_ref)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Tracked> {
        self.all.values_mut().map(Box::as_mut)
    }

    pub fn insert(&mut self, tracked: Tracked) {
        self.groups.entry(tracked.holder().group.clone()).or_default().insert(tracked.cgroup);
        if let Some(pod) = tracked.name().pod_name() {
            self.pods.entry(pod.clone()).or_default().insert(tracked.cgroup);
            self.to_look_up.insert(pod);
        }
        self.all.insert(tracked.cgroup, tracked.into());
    }

    pub fn remove(&mut self, cgroup: CgroupId) -> Option<Tracked> {
        let tracked = *self.all.remove(&cgroup)?;
        remove_from(&mut self.groups, &tracked.holder().group, cgroup);
        if let Some(pod) = tracked.name().pod_name() {
            remove_from(&mut self.pods, &pod, cgroup);
            self.to_look_up.remove(&pod);
            self.look_up_again([&pod]);
        }
        Some(tracked)
    }

    pub fn describe_anew(&mut self, cgroup: CgroupId, workload: Workload) {
        if let Some(tracked) = self.remove(cgroup) {
            self.insert(Tracked { workload, ..tracked });
        }
    }

    /// A roster's entries for these pods have changed.
    pub fn look_up_again<'a>(&mut self, pods: impl IntoIterator<Item = &'a PodName>) {
        self.to_look_up.extend(pods.into_iter().filter(|pod| self.pods.contains_key(pod)).cloned());
    }

    pub fn look_up_all_again(&mut self) {
        self.to_look_up.extend(self.pods.keys().cloned());
    }

    pub fn members(&self, group: &str) -> impl Iterator<Item = &Tracked> {
        self.groups.get(group).into_iter().flatten().filter_map(|id| self.get(*id))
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
    /// Returns those of which it says something new.
    pub fn follow_roster(&mut self, authority: AuthorityId, roster: &Roster, at: Time) -> Vec<CgroupId> {
        let Self { all, pods, to_look_up, .. } = self;
        let mut changed = Vec::new();
        to_look_up.retain(|pod| {
            let cgroups = pods.get(pod).into_iter().flatten();
            // Of two pods with one name, the roster means the later.
            let mut sandboxes =
                cgroups.clone().filter_map(|id| all.get(id)).filter(|one| one.workload.role == Role::Sandbox);
            let latest = sandboxes.next_back().map(|sandbox| sandbox.holder().group.clone());
            let mut is_unanswered = false;
            for cgroup in cgroups {
                let Some(tracked) = all.get_mut(cgroup) else { continue };
                let listing = match &latest {
                    _ if tracked.workload.created_at > at || tracked.workload.authority != authority => {
                        is_unanswered = true;
                        continue;
                    }
                    Some(group) if *group != tracked.holder().group => Listing::Departed,
                    _ => roster.listing_in(pod, tracked.name().container.as_ref()),
                };
                changed
                    .extend((std::mem::replace(&mut tracked.listing, listing) != listing).then_some(*cgroup));
            }
            is_unanswered
        });
        changed
    }
}

fn remove_from<K: Ord>(index: &mut BTreeMap<K, BTreeSet<CgroupId>>, key: &K, cgroup: CgroupId) {
    if index.get_mut(key).is_some_and(|members| members.remove(&cgroup) && members.is_empty()) {
        index.remove(key);
    }
}
