//! The values that the ledger has lately promised one cgroup.
//!
//! An orchestrator applies its changes a while after it records them, so a cgroup may rightly hold, or be
//! given, an earlier value. That ends when the grace runs out, or sooner when the cgroup has been given a
//! later value: updates to one container do not overtake each other.

use std::time::Duration;

use super::rules::Range;
use crate::model::{CpuSet, Ledger, Reconciler, Time};

/// How long after a change a write of the old value may still be on its way, whatever the cgroup holds.
pub const IN_FLIGHT: Duration = Duration::from_secs(2);
const MAX_EARLIER: usize = 64;

#[derive(Clone, Debug)]
struct Earlier {
    range: Range,
    /// When the ledger stopped promising it.
    ended: Time,
    /// When the cgroup was known to be past it.
    overtaken: Option<Time>,
}

impl Earlier {
    fn is_open(&self, at: Time) -> bool {
        self.overtaken.is_none_or(|overtaken| at < overtaken)
    }

    /// When its grace ends, unless that stands still.
    fn grace_ends(&self, reconciler: Reconciler, grace: Duration) -> Option<Time> {
        match reconciler {
            Reconciler::UpSince(since) => Some(self.ended.max(since) + grace),
            Reconciler::Down => None,
        }
    }
}

/// Each is further from the promise than the one before.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Standing {
    Current,
    /// A value that the ledger is known to have held.
    Earlier,
    /// A value that it may have held while nobody looked.
    Possible,
    Never,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    earlier: Vec<Earlier>,
    current: Option<Range>,
}

impl History {
    pub fn current(&self) -> Option<&Range> {
        self.current.as_ref()
    }

    /// Whether no earlier value is remembered.
    pub fn is_steady(&self) -> bool {
        self.earlier.is_empty()
    }

    pub fn promise(&mut self, range: Option<Range>, now: Time) {
        if self.current != range
            && let Some(range) = std::mem::replace(&mut self.current, range)
        {
            self.push(range, now);
        }
    }

    /// Notes that until `ended` the ledger may have held any value in `range`, unseen.
    pub fn gap(&mut self, range: Range, ended: Time, now: Time) {
        let current = self.current.clone();
        self.promise(None, now);
        self.push(range, ended);
        self.current = current;
    }

    /// Notes the value with which the cgroup was created, which is older than all others.
    pub fn began_with(&mut self, value: &CpuSet, at: Time) {
        self.earlier.insert(0, Earlier { range: Range::exactly(value), ended: at, overtaken: None });
    }

    fn push(&mut self, range: Range, ended: Time) {
        self.earlier.push(Earlier { range, ended, overtaken: None });
        if self.earlier.len() > MAX_EARLIER {
            // A looser memory is safe, and a shorter one is not.
            let oldest = self.earlier.remove(0);
            let next = &mut self.earlier[0];
            let most = &oldest.range.most | &next.range.most;
            let unsure = &most - &(&oldest.range.sure() | &next.range.sure());
            next.range = Range { least: &oldest.range.least & &next.range.least, most, unsure };
            next.ended = next.ended.max(oldest.ended);
            next.overtaken = oldest.overtaken.zip(next.overtaken).map(|(left, right)| left.max(right));
        }
    }

    /// The position of the earliest promise that `value` honours. Exact ones count before loose ones.
    fn find(&self, value: &CpuSet, ignored: &CpuSet, at: Time) -> Option<(usize, &Range)> {
        let open = self.earlier.iter().enumerate().filter(|(_, earlier)| earlier.is_open(at));
        let ranges = open.map(|(index, earlier)| (index, &earlier.range));
        let all = ranges.chain(self.current.iter().map(|range| (self.earlier.len(), range)));
        all.filter(|(_, range)| range.admits(value, ignored))
            .min_by_key(|(index, range)| (range.least != *value && !range.is_exact(), *index))
    }

    pub fn standing(&self, value: &CpuSet, ignored: &CpuSet, at: Time) -> Standing {
        if self.current.as_ref().is_none_or(|range| range.admits(value, ignored)) {
            return Standing::Current;
        }
        match self.find(value, ignored, at) {
            Some((_, range)) if range.is_exact() => Standing::Earlier,
            Some(_) => Standing::Possible,
            None => Standing::Never,
        }
    }

    /// The same by what the ledger is known to have held, so never [`Standing::Possible`].
    pub fn sure_standing(&self, value: &CpuSet, ignored: &CpuSet, at: Time) -> Standing {
        if self.current.as_ref().is_none_or(|range| range.surely_admits(value, ignored)) {
            Standing::Current
        } else if self.open(at).any(|range| range.surely_admits(value, ignored)) {
            Standing::Earlier
        } else {
            Standing::Never
        }
    }

    /// Whether the grace of the gap that admits `value` was over by then. An event can be far older than the last
    /// judgement, or come before the first.
    pub fn is_past_gap(&self, value: &CpuSet, ignored: &CpuSet, at: Time, ledger: &Ledger) -> bool {
        let mut then = self.clone();
        then.expire(ledger.reconciler, ledger.grace, at);
        then.standing(value, ignored, at) == Standing::Never
    }

    /// Notes that the cgroup went from another value to `value`, and so is past everything before it. One
    /// that merely holds a value may have held it all along, while the pool left it and came back.
    pub fn reached(&mut self, value: &CpuSet, ignored: &CpuSet, at: Time) {
        let Some((position, _)) = self.find(value, ignored, at) else { return };
        // Written during a gap, it may be a value of that gap, which others followed.
        let is_within =
            |gap: &Earlier| !gap.range.is_exact() && at <= gap.ended && gap.range.admits(value, ignored);
        let position = self.earlier[..position].iter().position(is_within).unwrap_or(position);
        // A write that was in flight has taken it back, so it is no longer past these.
        self.earlier[position..].iter_mut().for_each(|earlier| earlier.overtaken = None);
        for earlier in &mut self.earlier[..position] {
            earlier.overtaken.get_or_insert(at.max(earlier.ended + IN_FLIGHT));
        }
    }

    /// The promises that a write at `now` may still honour.
    pub fn open(&self, now: Time) -> impl Iterator<Item = &Range> {
        self.earlier
            .iter()
            .filter(move |earlier| earlier.is_open(now))
            .map(|earlier| &earlier.range)
            .chain(&self.current)
    }

    /// The earlier ones of [`Self::open`], each with when it ends if nothing else happens.
    pub fn graces(
        &self,
        reconciler: Reconciler,
        grace: Duration,
        now: Time,
    ) -> impl Iterator<Item = (&Range, Time)> {
        self.earlier.iter().filter(move |earlier| earlier.is_open(now)).map(move |earlier| {
            (&earlier.range, earlier.overtaken.or(earlier.grace_ends(reconciler, grace)).unwrap_or(Time::MAX))
        })
    }

    /// Until when the authority may write values that the ledger never showed.
    pub fn unsure_until(&self, reconciler: Reconciler, grace: Duration, now: Time) -> Time {
        let all =
            self.graces(reconciler, grace, now).chain(self.current.iter().map(|range| (range, Time::MAX)));
        all.filter(|(range, _)| !range.unsure.is_empty()).map(|(_, until)| until).max().unwrap_or_default()
    }

    /// Forgets what is past its grace, and returns when to look again.
    pub fn expire(&mut self, reconciler: Reconciler, grace: Duration, now: Time) -> Option<Time> {
        // One that was overtaken is kept a little longer, for events that are read late.
        let end = |earlier: &Earlier| {
            earlier.overtaken.map(|at| at + IN_FLIGHT).or(earlier.grace_ends(reconciler, grace))
        };
        self.earlier.retain(|earlier| end(earlier).is_none_or(|end| now < end));
        let next_change = |earlier: &Earlier| earlier.overtaken.filter(|at| now < *at).or(end(earlier));
        self.earlier.iter().filter_map(next_change).min()
    }
}
