//! What a round needs of the machine. The agent does this with real I/O, and the simulation with a model.

use std::collections::BTreeSet;

use super::{Batch, Look, Rounds};
use crate::engine::{Effect, Input};
use crate::model::{AuthorityId, CgroupId, CgroupState, CpuSet, Ledger, Setup, Time};

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Thorough,
    /// Refusals wait for the reading, so what no changed file concerns may be taken over from the last.
    Urgent,
}

/// What one authority has promised.
#[derive(Default)]
pub struct Reading {
    pub ledger: Ledger,
    pub setup: Option<Setup>,
    /// The authority stands behind the ledger, so the kernel may refuse by it.
    pub vouched: bool,
    /// When a file behind the ledger last changed.
    pub changed_at: Time,
    /// When the last full read of an API behind the ledger began.
    pub api_read_at: Option<Time>,
}

/// The state of things just before the authorities are asked.
pub struct Baseline {
    pub authorities: Vec<AuthorityId>,
    /// The kernel's generation, if it can tell when the ledgers are out of date.
    pub generation: Option<u64>,
    /// The kernel ought to be able to tell and cannot, so this is to be tried again.
    pub has_failed: bool,
    /// A ledger's file has changed since the last baseline.
    pub has_changed: bool,
}

/// No method may wait for another program. One that is given the [`Rounds`] can feed inputs and ask for later work.
pub trait Node: Sized {
    type Error;

    fn now(&self) -> Time;

    /// When this needs a round for reasons of its own.
    fn next_due(&self) -> Option<Time>;

    // The kernel's events.

    /// Whether any event has been lost since the last call.
    fn take_losses(&mut self) -> bool;

    /// Whether an event waits. This is asked between any two steps of a look, so it must be cheap.
    fn has_events(&mut self) -> bool;

    /// Adds each event so far to the batch, as an input and as the workloads that it touches.
    fn take_events(&mut self, rounds: &mut Rounds, batch: &mut Batch);

    // The workloads.

    /// Called before each patrol or scan. Returns whether a patrol would do, and would save enough to be worth it.
    fn allows_patrol(&mut self, rounds: &mut Rounds) -> bool;

    /// Goes through all cgroups. Adds the workloads that are new or gone to the batch, and returns all that there are.
    fn scan_cgroups(&mut self, batch: &mut Batch) -> Result<BTreeSet<CgroupId>, Self::Error>;

    /// Returns those of the workloads that a cheap look finds changed.
    fn glance_at(&mut self, rounds: &mut Rounds, workloads: &[CgroupId]) -> BTreeSet<CgroupId>;

    fn observe(&mut self, cgroup: CgroupId, is_thorough: bool) -> Option<CgroupState>;

    /// The online CPUs, and in a scan the memory nodes too.
    fn read_machine(&mut self, look: Look) -> Vec<Input>;

    // The authorities.

    /// Whether a ledger itself says which cgroups are workloads.
    fn names_by_ledger(&self) -> bool;

    /// Whether cgroups may be recognised otherwise than at the last call.
    fn has_new_names(&mut self) -> bool;

    /// Whether a ledger's file has changed since the last baseline.
    fn has_ledger_changed(&mut self) -> bool;

    /// Whether the kernel finds so. It notices more than a watch does, and costs more to ask.
    fn finds_ledger_changed(&mut self) -> bool;

    /// Shows the kernel the ledgers' files, and then watches them anew.
    fn take_baseline(&mut self) -> Baseline;

    /// Begins a reading, in place of any question that is under way.
    fn ask(&mut self, authority: AuthorityId);

    /// Begins to ask whether the last reading still holds, which is cheaper.
    fn ask_again(&mut self, authority: AuthorityId);

    fn is_asking(&mut self, authority: AuthorityId) -> bool;

    /// Ends a reading. While the answer is still to come, this gives what the files alone say.
    fn read(&mut self, authority: AuthorityId, pace: Pace) -> Reading;

    /// The answer to [`Self::ask_again`].
    fn is_as_last_read(&mut self, authority: AuthorityId) -> bool;

    // The other subjects' looks.

    /// Called when the ledgers, the events and the cpusets have been fed.
    fn before_verdicts(&mut self, rounds: &mut Rounds, batch: &Batch);

    /// Called when those have been judged, for looks that depend on the result.
    fn after_verdicts(&mut self, rounds: &mut Rounds, batch: &Batch);

    // Acting.

    /// Returns the input that answers the effect, if that is known at once.
    fn carry_out(&mut self, rounds: &mut Rounds, effect: Effect) -> Option<Input>;

    fn has_saved_narrowing(&self, cgroup: CgroupId, cpus: &CpuSet) -> bool;

    /// Keeps this list where the next agent finds it. A cgroup that is about to be written again is in it twice.
    fn save_narrowings(&mut self, narrowings: &mut dyn Iterator<Item = (CgroupId, &CpuSet)>);
}
