//! Following the ledger into what each workload is promised.

use super::Promises;
use super::history::History;
use super::pinning::Pinning;
use super::rules::Range;
use crate::known::Known;
use crate::ledger::CurrentLedger;
use crate::model::{CpuLedger, CpuSet, Limit, Resource, Role, Time};
use crate::workloads::Tracked;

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

fn range_of(limit: &Limit) -> Range {
    let (most, unsure) = (&limit.most | &limit.unrecorded, &limit.unrecorded - &limit.most);
    Range { least: limit.least.clone(), most, unsure }
}

impl Promises {
    /// Returns the pools that may have been missed since the `earlier` ledger, and until when.
    pub(super) fn follow_pool(
        &mut self,
        known: &Known,
        ledger: &CurrentLedger,
        earlier: Option<&CpuLedger>,
    ) -> Option<(Range, Time)> {
        let Known { online, now, .. } = known;
        self.changed_at = *now;
        let Some(cpus) = &ledger.cpus.value else {
            if ledger.cpus.doubt.is_none() {
                self.pool.promise(None, *now);
                self.entitled.clear();
            }
            return None;
        };
        let gap = (cpus.gaps != earlier.map_or(0, |earlier| earlier.gaps)).then(|| {
            // Whoever held the same CPUs before and after held them throughout, unless it has departed.
            let steady = cpus.exclusive.iter().filter(|(holder, set)| {
                earlier.and_then(|earlier| earlier.exclusive.get(holder)) == Some(set)
                    && !set.intersects(&cpus.returning)
            });
            let unsteady = &(online | &cpus.pool) - &CpuSet::union_of(steady.map(|(_, set)| set));
            (Range::perhaps_within(unsteady), cpus.gap_ended)
        });
        if let Some((range, ended)) = &gap {
            self.pool.gap(range.clone(), *ended, *now);
        }
        if earlier.is_none() && ledger.roster.is_some() {
            // Saves may have failed just before, which no file shows. A pool that harms no owner gets the
            // benefit of that doubt for a reconcile period and a bit.
            let held = &ledger.exclusive - &cpus.returning;
            self.pool.gap(
                Range::perhaps_within(online - &held),
                now.saturating_sub(ledger.grace * 3 / 10),
                *now,
            );
        }
        self.pool.promise(Some(pool_range(cpus)), *now);
        if !ledger.terms.entries_are_for_life {
            // Such an authority means it when an entry goes.
            self.entitled.clear();
        }
        self.entitled.extend(cpus.exclusive.iter().map(|(holder, set)| (holder.clone(), set.clone())));
        gap
    }

    pub(super) fn update(
        &self,
        known: &Known,
        tracked: &Tracked,
        pinning: &mut Pinning,
        gap: Option<&(Range, Time)>,
    ) {
        self.update_cpus(known, tracked, &mut pinning.placement_mut(Resource::Cpus).history, gap);
        let (ledger, holder) = (known.ledger_of(tracked), tracked.holder());
        if ledger.mems.value.is_some() || ledger.mems.doubt.is_none() {
            let range = |nodes: &CpuSet| match ledger.terms.moves_memory_unrecorded {
                true => range_of(&Limit {
                    unrecorded: known.memory_nodes.clone(),
                    ..Limit::within(nodes.clone())
                }),
                false => Range::exactly(nodes),
            };
            let promised = ledger.mems.value.as_ref().and_then(|mems| mems.get(holder)).map(range);
            pinning.placement_mut(Resource::Mems).history.promise(promised, known.now);
        }
    }

    pub(super) fn update_cpus(
        &self,
        known: &Known,
        tracked: &Tracked,
        history: &mut History,
        gap: Option<&(Range, Time)>,
    ) {
        let (ledger, workload) = (known.ledger_of(tracked), &tracked.workload);
        if ledger.cpus.value.is_some() || ledger.cpus.doubt.is_none() {
            let promised = self.promised_cpus(known, tracked);
            let was_resized = || history.current().is_some_and(|range| Some(range) != promised.as_ref());
            let follows_pool = || workload.role.is_placed() && !self.entitled.contains_key(&workload.holder);
            if let Some((range, ended)) = gap.filter(|_| follows_pool() || was_resized()) {
                history.gap(range.clone(), *ended, known.now);
            }
            history.promise(promised, known.now);
        }
    }

    /// `None` also for a workload whose entry has vanished: it is reported, and never moved.
    fn promised_cpus(&self, known: &Known, tracked: &Tracked) -> Option<Range> {
        let (ledger, workload, online) = (known.ledger_of(tracked), &tracked.workload, &known.online);
        let cpus = ledger.last_cpus().filter(|_| !ledger.is_off_record(&workload.holder))?;
        match (cpus.exclusive.get(&workload.holder), workload.role) {
            _ if let Some(pin) = cpus.pins.get(&workload.holder) => Some(range_of(pin)),
            (None, _) if cpus.has_no_pool => None,
            (Some(own), Role::AlsoOnPool) => {
                let pool = pool_range(cpus);
                Some(Range { least: own | &pool.least, most: own | &pool.most, unsure: &pool.unsure - own })
            }
            (Some(own), _) if workload.added_cpus.is_empty() => Some(Range::exactly(own)),
            (Some(own), _) => {
                let added = &workload.added_cpus - &ledger.exclusive;
                Some(Range::exactly(&(own | &added)))
            }
            (None, _) if self.entitled.contains_key(&workload.holder) => None,
            (None, Role::Ordinary) => {
                Some(cpus.limits.get(&workload.holder.group).map_or_else(|| pool_range(cpus), range_of))
            }
            (None, Role::AlsoOnPool | Role::Pool) => Some(pool_range(cpus)),
            (None, Role::InPool) => {
                Some(Range { least: pool_range(cpus).least, ..Range::within(online | &cpus.pool) })
            }
            (None, Role::SelfPlaced) => Some(Range::within(online - &ledger.exclusive)),
            (None, Role::Sandbox | Role::Unplaced) => None,
        }
    }

    pub(super) fn first_pinning(&mut self, known: &Known, tracked: &Tracked) -> Pinning {
        let workload = &tracked.workload;
        let mut pinning = Pinning::new(self.first_own_cpus(known, tracked));
        if let Some(home) = &pinning.home {
            self.entitled.entry(workload.holder.clone()).or_insert_with(|| home.clone());
        }
        if workload.role == Role::Ordinary && !self.entitled.contains_key(&workload.holder) {
            pinning.placement_mut(Resource::Cpus).history = self.pool.clone();
        } else {
            pinning
                .placement_mut(Resource::Cpus)
                .history
                .promise(self.promised_cpus(known, tracked), known.now);
        }
        self.update(known, tracked, &mut pinning, None);
        if let Some(initial) = workload.initial_cpus.as_ref().filter(|_| workload.role == Role::Ordinary) {
            let history = &pinning.placement(Resource::Cpus).history;
            pinning.first_standing =
                history.standing(initial, &known.ledger_of(tracked).ignored, workload.created_at);
        }
        for resource in Resource::BOTH {
            if let Some(initial) = workload.initial(resource) {
                pinning.placement_mut(resource).history.began_with(initial, workload.created_at);
            }
        }
        pinning
    }

    /// A container that was created on just the CPUs that it asked for had an entry, whether or not this run
    /// has seen it. A pool of that size is no such sign.
    fn first_own_cpus(&self, known: &Known, tracked: &Tracked) -> Option<CpuSet> {
        let workload = &tracked.workload;
        let cpus = workload.initial_cpus.as_ref()? - &workload.added_cpus;
        let is_own = workload.whole_cpus == Some(cpus.len())
            && known.ledger_of(tracked).last_cpus().is_some_and(|cpus| !cpus.pool_is_a_limit)
            && (known.ledger_of(tracked).own_cpus(&workload.holder).is_some()
                || self.pool.open(Time::ZERO).all(|pool| pool.least != cpus));
        is_own.then_some(cpus)
    }
}
