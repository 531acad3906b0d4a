//! What each intruder has taken from one holding, lately and in all.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::attribution::Taking;
use super::meter::share;
use crate::model::{CpuSet, Intruder, Intrusion, Time};

/// The rule, and at most each percentage, is about so much of the past.
pub const LATELY: Duration = Duration::from_secs(10);
/// An intruder that has stayed away for this long is forgotten.
const MEMORY: Duration = Duration::from_secs(900);
const MOST_FOR_EACH_CPU: usize = 32;

struct Recent {
    from: Time,
    until: Time,
    taken: Duration,
    /// What counts towards the rule.
    displaced: Duration,
}

pub struct Tally {
    /// Its latest description, with the sums of all its times.
    pub sum: Taking,
    recent: VecDeque<Recent>,
    last_seen: Time,
}

impl Tally {
    fn since(&self, start: Time, amount: fn(&Recent) -> Duration) -> Duration {
        let part =
            |one: &Recent| amount(one).mul_f64(share(one.until.saturating_sub(start), one.until - one.from));
        self.recent.iter().map(part).sum()
    }

    pub fn displaced_lately(&self, now: Time) -> Duration {
        self.since(now.saturating_sub(LATELY), |one| one.displaced)
    }
}

#[derive(Default)]
pub struct Tallies {
    all: BTreeMap<(u32, Intruder), Tally>,
    measured: Duration,
    /// When the last window ended.
    pub until: Time,
}

impl Tallies {
    pub fn iter(&self) -> impl Iterator<Item = &Tally> {
        self.all.values()
    }

    /// For how long an intruder would be here.
    pub fn remembered(&self) -> Duration {
        self.measured.min(MEMORY)
    }

    pub fn add_window(&mut self, (from, until): (Time, Time), takings: Vec<Taking>, cpus: &CpuSet) {
        (self.measured, self.until) = (self.measured + (until - from), until);
        for mut taking in takings {
            let displaced = if taking.is_avoidable { taking.displaced } else { Duration::ZERO };
            let window = Recent { from, until, taken: taking.taken, displaced };
            let new = || Tally { sum: Taking::default(), recent: VecDeque::new(), last_seen: until };
            let tally = self.all.entry((taking.cpu, taking.intruder.clone())).or_insert_with(new);
            taking.taken += tally.sum.taken;
            taking.count = taking.count.into_iter().chain(tally.sum.count).reduce(u64::saturating_add);
            taking.longest = taking.longest.max(tally.sum.longest);
            taking.is_estimate |= tally.sum.is_estimate;
            (tally.sum, tally.last_seen) = (taking, until);
            tally.recent.push_back(window);
        }
        self.all.retain(|(cpu, _), tally| {
            tally.recent.retain(|one| until < one.until + LATELY);
            until < tally.last_seen + MEMORY && cpus.contains(*cpu)
        });
        self.forget_the_least(MOST_FOR_EACH_CPU * cpus.len());
    }

    fn forget_the_least(&mut self, room: usize) {
        let Some(surplus @ 1..) = self.all.len().checked_sub(room) else { return };
        let weight = |one: &Tally| (one.displaced_lately(self.until), one.last_seen, one.sum.taken);
        let mut ranked: Vec<_> = self.all.iter().map(|(key, tally)| (weight(tally), key.clone())).collect();
        ranked.sort();
        ranked.iter().take(surplus).for_each(|(_, key)| drop(self.all.remove(key)));
    }

    /// The percentages leave out what was before `named_since`, since nobody had a name then.
    pub fn intrusions(&self, named_since: Option<Time>) -> Vec<Intrusion> {
        let start = self.until - self.measured.min(LATELY);
        let start = named_since.filter(|since| *since < self.until).map_or(start, |since| since.max(start));
        let micros = |time: Duration| time.as_micros().try_into().unwrap_or(u64::MAX);
        let intrusion = |tally: &Tally| Intrusion {
            intruder: tally.sum.intruder.clone(),
            cpus: CpuSet::only(tally.sum.cpu),
            pid: tally.sum.actor.as_ref().map(|actor| actor.pid),
            percent: 100.0 * share(tally.since(start, |one| one.taken), self.until - start),
            total_us: micros(tally.sum.taken),
            count: tally.sum.count,
            longest_us: tally.sum.longest.map(micros),
            is_estimate: tally.sum.is_estimate,
        };
        self.iter().map(intrusion).collect()
    }
}
