//! Following the ledger: what each workload is promised, and whether the ledger can be believed.

use std::collections::BTreeMap;

use super::Engine;
use super::findings::Scope;
use super::node::Tracked;
use crate::model::{
    CgroupId, CpuLedger, CpuSet, Holder, Ledger, Limit, Listing, Resource, Role, Time, Workload,
};
use crate::rules::cpu::Range;
use crate::rules::ledger::{conflict, contradictions, unusable};

/// What has been concluded from the ledger so far.
#[derive(Default)]
pub struct Memory {
    /// By file: since when it has been in doubt, and whether that has been reported.
    doubts: BTreeMap<String, (Time, bool)>,
    /// The CPU ledger gives something out twice, so nothing is done towards it.
    pub contradictory: bool,
    /// The last readable CPU ledger.
    last_cpus: Option<CpuLedger>,
}

impl Memory {
    pub fn unreported_doubts(&self) -> impl Iterator<Item = String> {
        self.doubts.iter().filter(|(_, (_, reported))| !reported).map(|(file, _)| file.clone())
    }
}

fn pool_range(cpus: &CpuLedger) -> Range {
    match cpus.pool_is_a_limit {
        true => Range::within(cpus.pool.clone()),
        false => Range {
            least: &cpus.pool - &cpus.withheld,
            most: &cpus.pool | &cpus.returning,
            unsure: &cpus.returning - &cpus.pool,
        },
    }
}

impl Engine {
    pub(super) fn set_online(&mut self, online: CpuSet) {
        if self.node.online != online {
            self.node.online = online;
            self.update_ignored();
            self.all_dirty = true;
        }
    }

    fn update_ignored(&mut self) {
        let known =
            self.promises.last_cpus.iter().flat_map(|cpus| cpus.exclusive.values().chain([&cpus.pool]));
        self.node.ignored = &(&CpuSet::union_of(known) - &self.node.online) | &self.free_for_all();
    }

    /// CPUs that are shared on purpose, or on which the authorities disagree.
    fn free_for_all(&self) -> CpuSet {
        CpuSet::union_of(
            self.unsettled_disputes().map(|dispute| &dispute.cpus).chain([&self.settings.shared_cpus]),
        )
    }

    pub(super) fn set_ledger(&mut self, ledger: Ledger, now: Time) {
        if ledger == self.ledger {
            return;
        }
        self.ledger = ledger;
        self.generation = None;
        self.ledger_confirmed = false;
        self.all_dirty = true;
        self.index_grants();
        let tasks = self.client().into_iter().flat_map(|client| &client.tasks);
        self.node.names = tasks.map(|(holder, task)| (holder.clone(), task.name.clone())).collect();
        let gap = self.follow_pool(now);
        self.update_ignored();
        let mut workloads = std::mem::take(&mut self.node.workloads);
        for tracked in workloads.values_mut() {
            self.update_promises(tracked, gap.as_ref(), now);
        }
        self.node.workloads = workloads;
        // Events that follow in this round are judged by the new owners.
        self.index_owners();
    }

    /// Returns the pools that may have been missed, and until when.
    fn follow_pool(&mut self, now: Time) -> Option<(Range, Time)> {
        let Some(cpus) = &self.ledger.cpus.value else {
            if self.ledger.cpus.doubt.is_none() {
                self.pool.promise(None, now);
                self.promises.last_cpus = None;
                self.entitled.clear();
            }
            return None;
        };
        let is_first = self.promises.last_cpus.is_none();
        let before = self.promises.last_cpus.replace(cpus.clone()).unwrap_or_default();
        let gap = (cpus.gaps != before.gaps).then(|| {
            // Whoever held the same CPUs before and after held them throughout, unless it has departed.
            let steady = cpus.exclusive.iter().filter(|(holder, set)| {
                before.exclusive.get(holder) == Some(set) && !set.intersects(&cpus.returning)
            });
            let everything = CpuSet::union_of([&self.node.online, &cpus.pool]);
            (
                Range::perhaps_within(&everything - &CpuSet::union_of(steady.map(|(_, set)| set))),
                cpus.gap_ended,
            )
        });
        if let Some((range, ended)) = &gap {
            self.pool.gap(range.clone(), *ended, now);
        }
        if is_first && self.ledger.roster.is_some() {
            // Saves may have failed just before, which no file shows. A pool that harms no owner gets the
            // benefit of that doubt for a reconcile period and a bit.
            let held = &CpuSet::union_of(cpus.exclusive.values()) - &cpus.returning;
            self.pool.gap(
                Range::perhaps_within(&self.node.online - &held),
                now.saturating_sub(self.ledger.grace * 3 / 10),
                now,
            );
        }
        self.pool.promise(Some(pool_range(cpus)), now);
        if !self.has_own_writers() {
            // Whoever edits such a ledger means it when an entry goes.
            self.entitled.clear();
        }
        self.entitled.extend(cpus.exclusive.iter().map(|(holder, set)| (holder.clone(), set.clone())));
        gap
    }

    fn update_promises(&self, tracked: &mut Tracked, gap: Option<&(Range, Time)>, now: Time) {
        let (holder, role) = (tracked.workload.holder.clone(), tracked.workload.role);
        if self.ledger.cpus.value.is_some() || self.ledger.cpus.doubt.is_none() {
            let promised = self.promised_cpus(&tracked.workload);
            let history = &mut tracked.placement_mut(Resource::Cpus).history;
            let was_resized = history.current().is_some_and(|range| Some(range) != promised.as_ref());
            let follows_pool = role.is_placed() && !self.entitled.contains_key(&holder);
            if let Some((range, ended)) = gap.filter(|_| follows_pool || was_resized) {
                history.gap(range.clone(), *ended, now);
            }
            history.promise(promised, now);
        }
        if self.ledger.mems.value.is_some() || self.ledger.mems.doubt.is_none() {
            let promised =
                self.ledger.mems.value.as_ref().and_then(|mems| mems.get(&holder)).map(Range::exactly);
            tracked.placement_mut(Resource::Mems).history.promise(promised, now);
        }
    }

    /// `None` also for a workload whose entry has vanished: it is reported, and never moved.
    fn promised_cpus(&self, workload: &Workload) -> Option<Range> {
        let cpus = self.promises.last_cpus.as_ref().filter(|_| !self.is_off_record(&workload.holder))?;
        match (cpus.exclusive.get(&workload.holder), workload.role) {
            (Some(own), Role::AlsoOnPool) => {
                let pool = pool_range(cpus);
                Some(Range { least: own | &pool.least, most: own | &pool.most, unsure: &pool.unsure - own })
            }
            (Some(own), _) if workload.added_cpus.is_empty() => Some(Range::exactly(own)),
            (Some(own), _) => {
                let added = &workload.added_cpus - &CpuSet::union_of(cpus.exclusive.values());
                Some(Range::exactly(&(own | &added)))
            }
            (None, _) if self.entitled.contains_key(&workload.holder) => None,
            (None, Role::Ordinary) => Some(match cpus.limits.get(&workload.holder.group) {
                Some(limit) => Range::within(limit.most.clone()),
                None => pool_range(cpus),
            }),
            (None, Role::AlsoOnPool | Role::Pool) => Some(pool_range(cpus)),
            (None, Role::InPool) => {
                Some(Range { least: pool_range(cpus).least, ..Range::within(&self.node.online | &cpus.pool) })
            }
            (None, Role::SelfPlaced) => {
                Some(Range::within(&self.node.online - &CpuSet::union_of(cpus.exclusive.values())))
            }
            (None, Role::Sandbox | Role::Unplaced) => None,
        }
    }

    pub(super) fn last_cpus(&self) -> Option<&CpuLedger> {
        self.promises.last_cpus.as_ref()
    }

    /// Whether the authority applies its ledger itself. Anyone's script applies a ledger file.
    pub(super) fn has_own_writers(&self) -> bool {
        self.ledger.api.is_some() || !self.last_cpus().is_some_and(|cpus| cpus.pool_is_a_limit)
    }

    pub(super) fn limit_of(&self, holder: &Holder) -> Option<&Limit> {
        self.promises.last_cpus.as_ref()?.limits.get(&holder.group)
    }

    /// The running owners that `value` reaches, each with the CPUs concerned, apart from those lent to this workload.
    pub(super) fn victims(&self, cgroup: CgroupId, value: &CpuSet) -> Vec<(CgroupId, CpuSet)> {
        let workload = self.node.workloads.get(&cgroup).map(|tracked| &tracked.workload);
        let Some(Workload { holder, .. }) = workload.filter(|workload| workload.role != Role::InPool) else {
            return Vec::new();
        };
        match self.limit_of(holder) {
            Some(limit) => self.node.victims(cgroup, &(value - &limit.most), None),
            None => self.node.victims(cgroup, value, self.own_cpus(holder)),
        }
    }

    pub(super) fn own_cpus(&self, holder: &Holder) -> Option<&CpuSet> {
        self.promises.last_cpus.as_ref()?.exclusive.get(holder)
    }

    pub(super) fn begin_tracking(&self, workload: Workload, now: Time) -> Tracked {
        let mut tracked = Tracked::new(workload.clone(), now);
        tracked.home = self.first_own_cpus(&workload);
        tracked.held = tracked.home.clone().unwrap_or_default();
        if workload.role == Role::Ordinary && !self.entitled.contains_key(&workload.holder) {
            tracked.placement_mut(Resource::Cpus).history = self.pool.clone();
        } else {
            tracked.placement_mut(Resource::Cpus).history.promise(self.promised_cpus(&workload), now);
        }
        self.update_promises(&mut tracked, None, now);
        if let Some(initial) = workload.initial_cpus.as_ref().filter(|_| workload.role == Role::Ordinary) {
            let history = &tracked.placement(Resource::Cpus).history;
            tracked.first_standing = history.standing(initial, &self.node.ignored, workload.created_at);
        }
        for resource in Resource::BOTH {
            if let Some(initial) = workload.initial(resource) {
                tracked.placement_mut(resource).history.began_with(initial, workload.created_at);
            }
        }
        tracked
    }

    pub(super) fn confirm(&mut self, at: Time, generation: Option<u64>) {
        (self.read_at, self.confirmed_at) = (Some(at), Some(at));
        self.generation = generation;
        self.ledger_confirmed = true;
        self.kernel.renew_lease();
        self.all_dirty = true;
    }

    /// Whether refusals and repairs may rest on this part of the ledger.
    pub(super) fn may_act_on(&self, resource: Resource) -> bool {
        self.is_sound(resource) && !self.brake.holds(resource.into())
    }

    pub(super) fn is_sound(&self, resource: Resource) -> bool {
        match resource {
            _ if self.plugins.other_authority.is_some() => false,
            Resource::Cpus => self.ledger.cpus.usable().is_some() && !self.promises.contradictory,
            Resource::Mems => self.ledger.mems.usable().is_some(),
        }
    }

    pub(super) fn is_in_doubt(&self, resource: Resource) -> bool {
        let doubt =
            if resource == Resource::Cpus { &self.ledger.cpus.doubt } else { &self.ledger.mems.doubt };
        doubt.is_some() || self.plugins.other_authority.is_some()
    }

    pub(super) fn index_ledger(&mut self, now: Time) {
        if let Some(at) = self.pool.expire(self.ledger.reconciler, self.ledger.grace, self.caught_up) {
            self.wake_at(at, None);
        }
        let (node, last_cpus) = (&self.node, &self.promises.last_cpus);
        self.entitled.retain(|holder, _| {
            node.members(&holder.group).next().is_some()
                || last_cpus.as_ref().is_some_and(|cpus| cpus.exclusive.contains_key(holder))
        });
        self.index_owners();
        self.update_listings();
        self.judge_disputes(now);
        self.judge_ledger(now);
    }

    pub(super) fn update_listings(&mut self) {
        let (Some(roster), Some(at), true) = (&self.ledger.roster, self.confirmed_at, self.ledger_confirmed)
        else {
            return;
        };
        // The roster has no UIDs. Of two pods with one name, it means the later.
        fn pod_name(tracked: &Tracked) -> (Option<&str>, Option<&str>) {
            (tracked.name().pod.as_deref(), tracked.name().namespace.as_deref())
        }
        let sandboxes = self.node.workloads.values().filter(|tracked| tracked.workload.role == Role::Sandbox);
        let latest: BTreeMap<_, _> =
            sandboxes.map(|tracked| (pod_name(tracked), &tracked.workload.holder.group)).collect();
        let listing = |tracked: &Tracked| match latest.get(&pod_name(tracked)) {
            _ if tracked.workload.created_at > at => tracked.listing,
            Some(group) if **group != tracked.workload.holder.group => Listing::Departed,
            _ => roster.listing(tracked.name()),
        };
        let listings: Vec<_> = self.node.workloads.values().map(listing).collect();
        self.node
            .workloads
            .values_mut()
            .zip(listings)
            .for_each(|(tracked, listing)| tracked.listing = listing);
    }

    fn judge_ledger(&mut self, now: Time) {
        let Ledger { cpus, mems, devices, .. } = &self.ledger;
        let doubts: Vec<_> =
            [&cpus.doubt, &mems.doubt, &devices.doubt].into_iter().flatten().cloned().collect();
        self.promises.doubts.retain(|file, _| doubts.iter().any(|doubt| doubt.file == *file));
        let mut faults = Vec::new();
        for doubt in &doubts {
            let (since, reported) = self.promises.doubts.entry(doubt.file.clone()).or_insert((now, false));
            let due = *since + doubt.patience;
            *reported |= due <= now;
            if *reported {
                faults.push(unusable(doubt));
            } else {
                self.wake_at(due, None);
            }
        }
        let is_live = |holder: &Holder| {
            self.node.find(holder).is_some_and(|tracked| tracked.state.running)
                || self.task(holder).is_some_and(|task| task.is_running)
        };
        let found =
            self.ledger.cpus.value.as_ref().map(|cpus| contradictions(cpus, is_live)).unwrap_or_default();
        let found: Vec<_> =
            found.iter().filter(|found| !found.cpus.is_subset(&self.free_for_all())).collect();
        self.promises.contradictory =
            !found.is_empty() || self.unsettled_disputes().any(|dispute| self.is_fought(dispute));
        faults.extend(found.into_iter().map(|found| conflict(found, |holder| self.node.name_of(holder))));
        self.findings.set(Scope::Ledger, faults, now);
    }
}
