//! Which workloads need no new verdict when the ledger changes for others.

use super::case::Case;
use super::pinning::Placement;
use crate::model::{Listing, Request, Resource, Role, Time};

#[derive(Clone, Copy, PartialEq)]
pub enum Rest {
    None,
    /// Its promise is its own entry, or it has none.
    Alone,
    /// Its promise is the pool.
    WithPool,
}

impl Placement {
    /// Whether it was right at its last verdict, with no grace running and nothing under way.
    fn is_calm(&self, now: Time) -> bool {
        self.history.is_steady()
            && !self.undecided
            && self.suspect_since.is_none()
            && self.wrong_write.is_none()
            && self.excused_write.is_none()
            && self.ours.is_none()
            && self.write_pending.is_none()
            && self.no_write_before <= now
            && self.fight.opponent(now).is_none()
    }
}

impl Case<'_> {
    /// Call this right after its verdict.
    pub(super) fn rest(self) -> Rest {
        let Self { known, ledger, tracked, pinning, .. } = self;
        let (workload, file) = (&tracked.workload, &tracked.state.cpus);
        if !workload.role.is_placed() {
            return if tracked.state.is_at_work { Rest::None } else { Rest::Alone };
        }
        let is_calm =
            |resource| pinning.placement(resource).is_calm(known.now) && !self.is_in_doubt(resource);
        let is_ordinary = workload.role == Role::Ordinary
            && workload.added_cpus.is_empty()
            && !matches!(tracked.listing, Listing::PodOnly | Listing::Departed)
            && !known.is_under_an_api(tracked);
        if !tracked.is_judged()
            || !is_ordinary
            || !Resource::BOTH.into_iter().all(is_calm)
            || ledger.is_contradictory
        {
            return Rest::None;
        }
        if ledger.last_cpus().is_none() || self.own_cpus().is_some() {
            return Rest::Alone;
        }
        let asks_for_no_cpus = matches!(
            (known.setup.requests.get(tracked.holder()), workload.whole_cpus),
            (Some(Request { exclusive_cpus: 0, .. }), _) | (None, None)
        );
        let holds_one_value = pinning.placement(Resource::Cpus).delivered.as_ref() == Some(&file.configured)
            && file.outer.as_ref().is_none_or(|outer| *outer == file.configured);
        let is_on_pool = !self.is_entitled() && ledger.limit_of(tracked.holder()).is_none();
        if is_on_pool && asks_for_no_cpus && holds_one_value { Rest::WithPool } else { Rest::None }
    }
}
