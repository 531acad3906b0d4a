//! Following one holding from window to window: whether its threads are worth reading, and what is wrong on it.

use std::collections::BTreeSet;
use std::time::Duration;

use super::attribution::{Evidence, Taking};
use super::holdings::Holding;
use super::meter::{Meter, Window, share};
use super::rules;
use super::tallies::{LATELY, Tallies};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::model::{
    Action, CpuSet, CpuTimes, FunctionOwners, IntruderKind, Intrusion, Mode, Reconciler, Rule, ThreadRun,
    Time,
};

/// Together with the short windows that follow it, this names a busy intruder within 15 seconds.
const USUAL_WINDOW: Duration = Duration::from_secs(10);
/// While a new suspicion is looked into.
const SHORT_WINDOW: Duration = Duration::from_secs(2);
/// While one lasts, and at most before the first.
pub const MEDIUM_WINDOW: Duration = Duration::from_secs(5);
/// From this share of a CPU on, it is worth a look now and then at who uses what the owner leaves idle.
const WORTH_A_LOOK: f64 = 0.01;

pub struct Watch {
    pub holding: Holding,
    pub tallies: Tallies,
    /// The owner's total time is not known.
    pub is_partial: bool,
    since: Time,
    /// `None` until the first reading.
    meter: Option<Meter>,
    /// The window that is being closed, and whether the meter has a reading of it.
    window: Option<(Window, bool)>,
    /// The threads are read at the end of each window, until one has ended after this.
    looks_until: Option<Time>,
    /// When the first of those readings was made.
    looks_since: Option<Time>,
    suspected_since: Option<Time>,
    /// What its open findings are about.
    open: BTreeSet<String>,
}

impl Watch {
    pub fn new(holding: Holding, since: Time) -> Self {
        let (tallies, is_partial, meter, window, looks_until, looks_since, suspected_since, open) =
            Default::default();
        Self {
            holding,
            tallies,
            is_partial,
            since,
            meter,
            window,
            looks_until,
            looks_since,
            suspected_since,
            open,
        }
    }

    /// The same owner's watch, for CPUs or members that may have changed.
    pub fn over(self, holding: Holding, now: Time) -> Self {
        if holding == self.holding {
            return self;
        }
        match holding.cpus.is_subset(&self.holding.cpus) {
            true => Self { tallies: self.tallies, open: self.open, ..Self::new(holding, self.since) },
            false => Self { open: self.open, ..Self::new(holding, now) },
        }
    }

    /// How long a window that begins then should be.
    pub fn window_length(&self, at: Time) -> Duration {
        match self.suspected_since {
            Some(since) if at < since + LATELY => SHORT_WINDOW,
            _ if self.wants_threads() || self.meter.is_none() => MEDIUM_WINDOW,
            _ => USUAL_WINDOW,
        }
    }

    pub fn intrusions(&self) -> Vec<Intrusion> {
        self.tallies.intrusions(self.looks_since)
    }

    pub fn wants_threads(&self) -> bool {
        self.looks_until.is_some()
    }

    /// Has the threads read now and at the end of the next window.
    pub fn look_once(&mut self, at: Time) {
        self.looks_until = self.looks_until.max(Some(at));
    }

    /// Takes in the members' total times. Returns whether others use CPUs that the owner seems not to want.
    pub fn measure(
        &mut self,
        known: &Known,
        [began, ended]: [&CpuTimes; 2],
        usage: &[Option<Duration>],
    ) -> bool {
        let usage = usage.iter().copied().sum::<Option<Duration>>().filter(|_| self.holding.is_confined);
        let window = Window::between(began, ended, &self.holding.cpus);
        self.is_partial = usage.is_none();
        let Some(meter) = self.meter.as_mut().filter(|_| !window.loads.is_empty()) else {
            self.meter = Some(Meter::beginning_at(usage));
            return false;
        };
        let taken = meter.advance(&window, usage);
        let timed = window.loads.iter().filter(|_| ended.are_interrupts_timed).map(|load| load.interrupts);
        let by_tasks = taken.unwrap_or_else(|| window.busy()).saturating_sub(timed.sum());
        // On a CPU that is mostly idle, most of that cannot have been in the owner's way.
        let in_the_way = by_tasks.mul_f64(window.highest_load());
        let threshold = known.settings.intrusion_threshold.mul_f64(window.length.div_duration_f64(LATELY));
        if in_the_way > threshold / 2 {
            self.suspected_since.get_or_insert(ended.at);
            self.looks_until = Some(ended.at + LATELY);
        }
        let is_used = share(by_tasks, window.length) > WORTH_A_LOOK;
        self.window = Some((window, taken.is_some()));
        is_used && !self.wants_threads()
    }

    /// Ends the window, and returns what was taken in it. `None` if it was not measured.
    pub fn close(
        &mut self,
        known: &Known,
        functions: &FunctionOwners,
        [began, times]: [&CpuTimes; 2],
        threads: &[ThreadRun],
    ) -> Option<Vec<(u32, IntruderKind, Duration)>> {
        if self.looks_until.take_if(|until| *until < times.at).is_some() {
            (self.looks_since, self.suspected_since) = (None, None);
        } else if self.wants_threads() {
            self.looks_since.get_or_insert(times.at);
        }
        let (window, is_metered) = self.window.take()?;
        let evidence = Evidence { known, holding: &self.holding, functions, window: &window, times, threads };
        let mut takings = evidence.takings(self.meter.as_mut().filter(|_| is_metered));
        for taking in takings.iter_mut().filter(|one| one.intruder.kind == IntruderKind::Workload) {
            taking.is_avoidable &= !self.is_in_grace(known, began.at);
        }
        let stolen =
            takings.iter().map(|Taking { cpu, intruder, taken, .. }| (*cpu, intruder.kind, *taken)).collect();
        self.tallies.add_window((began.at, times.at), takings, &self.holding.cpus);
        Some(stolen)
    }

    /// Whether other workloads may be on these CPUs at this time because the authority has yet to move them.
    fn is_in_grace(&self, known: &Known, at: Time) -> bool {
        self.holding.owners(known).map(|owner| known.ledger_of(owner)).any(|ledger| match ledger.reconciler {
            Reconciler::UpSince(up) => at < self.since.max(up) + ledger.grace,
            Reconciler::Down => true,
        })
    }

    /// Returns whether a new finding is about the host's own work.
    pub fn judge(&mut self, known: &Known, out: &mut Decisions, set_apart: &CpuSet) -> bool {
        let mut faults = rules::intruded(known, &self.holding, &self.tallies, set_apart, &self.open);
        if (faults.is_empty() && self.open.is_empty()) || self.holding.is_in_doubt(known) {
            return false;
        }
        let mut is_new = false;
        for fault in faults.iter_mut().filter(|fault| fault.workload.is_none()) {
            let is_only_audited = |owner| out.safety.mode_of(Rule::CpuIntruded, owner) == Mode::Audit;
            if known.settings.fence && fault.other.as_deref().is_some_and(is_only_audited) {
                fault.action = Action::WouldRepair;
            }
            is_new |= !self.open.contains(&fault.about);
        }
        self.open = faults.iter().map(|fault| fault.about.clone()).collect();
        out.findings.set(Scope::Intruders(self.holding.first()), faults, known.now);
        is_new
    }
}
