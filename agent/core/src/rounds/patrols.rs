//! How much of the node is looked at every five seconds.
//!
//! A scan reads some ten files for each workload. So a busy node with working hooks is patrolled instead:
//! a glance at every other container, and at a few values that change when much else does.

use std::collections::BTreeSet;
use std::time::Duration;

use super::tour::Tour;
use super::{Node, Rounds};
use crate::model::{CgroupId, Time};

pub const LOOK_INTERVAL: Duration = Duration::from_secs(5);
const SCAN_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Look {
    /// Only what events have touched is looked at.
    #[default]
    Events,
    Patrol,
    Scan,
}

#[derive(Default)]
pub struct Schedule {
    next_look: Time,
    pub next_scan: Time,
    /// A scan is to be made at once. A look that is under way does not count.
    pub is_scan_wanted: bool,
    last_visited: Option<CgroupId>,
    /// Patrols take turns, between two halves of the containers.
    is_odd: bool,
    /// Workloads that have started since the last look.
    pub newcomers: BTreeSet<CgroupId>,
}

impl Schedule {
    pub fn next_look(&self) -> Time {
        if self.is_scan_wanted { Time::ZERO } else { self.next_look }
    }

    /// Asking is the dearest part of a patrol, and every ten seconds is soon enough. But only an answer renews the
    /// `lease`, so a short one must not wait for that.
    pub fn asks_the_authorities(&self, lease: Duration) -> bool {
        self.is_odd || lease < 4 * LOOK_INTERVAL
    }

    pub fn finish(&mut self, look: Look, now: Time) {
        self.is_odd ^= look == Look::Patrol;
        if look != Look::Events {
            self.next_look = now + LOOK_INTERVAL;
        }
        if look == Look::Scan {
            self.next_scan = now + SCAN_INTERVAL;
            self.newcomers.clear();
        }
    }
}

impl Rounds {
    /// Also returns whether it is a scan that was asked for.
    pub(super) fn choose_look(&mut self, node: &mut impl Node, now: Time) -> (Look, bool) {
        if now < self.schedule.next_look() {
            return (Look::Events, false);
        }
        let may_patrol = node.allows_patrol(self) && !self.engine.suspects_a_device();
        let was_asked_for = std::mem::take(&mut self.schedule.is_scan_wanted);
        if was_asked_for {
            (self.schedule.next_look, self.schedule.next_scan) = (Time::ZERO, Time::ZERO);
        }
        (if may_patrol && now < self.schedule.next_scan { Look::Patrol } else { Look::Scan }, was_asked_for)
    }

    /// One whose turn it is, those that a glance finds changed, and those that something is or may be wrong with.
    pub(super) fn plan_patrol(&mut self, now: Time) -> Tour {
        let watched: Vec<_> = self.engine.placed_or_working().collect();
        let in_turn = watched.iter().find(|id| Some(**id) > self.schedule.last_visited).or(watched.first());
        self.schedule.last_visited = in_turn.copied();
        // The halves go by a hash, so that a container keeps its half while others come and go.
        let is_odd = |id: &CgroupId| id.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 63 == 1;
        let half: Vec<_> = watched.iter().copied().filter(|id| is_odd(id) == self.schedule.is_odd).collect();
        let mut chosen = std::mem::take(&mut self.schedule.newcomers);
        chosen.extend(self.engine.troubled_workloads().chain(self.schedule.last_visited));
        Tour::new(half, chosen, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patrols_ask_twice_in_each_lease_and_no_more_often_than_that_takes() {
        for (lease, expected) in [(10, 4), (19, 4), (20, 2), (3600, 2)] {
            let mut schedule = Schedule::default();
            let asks = |_: &u32| {
                schedule.finish(Look::Patrol, schedule.next_look());
                schedule.asks_the_authorities(Duration::from_secs(lease))
            };
            assert_eq!((0..4).filter(asks).count(), expected, "{lease} s");
        }
    }
}
