//! How much time others took on a holding's CPUs: all that the CPUs were busy, less all that the owner ran.
//!
//! Both counters are coarse, but they are totals, so their errors cancel from one window to the next. The difference
//! is therefore kept as a balance, and is booked only once it is more than those errors could make.

use std::time::Duration;

use crate::model::{CpuSet, CpuTimes};

/// Idle time comes in hundredths of a second, and a running task's time lags by up to a tick.
const ERROR: Duration = Duration::from_millis(20);
const ERROR_FOR_EACH_CPU: Duration = Duration::from_millis(5);
/// The scheduler's clock is not the one that NTP steers. They may differ by one part in so many.
const DRIFT: u32 = 5000;

/// One CPU in one window.
pub struct Load {
    pub cpu: u32,
    pub busy: Duration,
    pub interrupts: Duration,
    pub hard_interrupts: Duration,
}

pub struct Window {
    pub length: Duration,
    pub loads: Vec<Load>,
}

impl Window {
    /// A CPU whose counters stand still is left out, since it has been offline.
    pub fn between(before: &CpuTimes, after: &CpuTimes, cpus: &CpuSet) -> Self {
        let length = after.at.saturating_sub(before.at);
        let load = |cpu: u32| {
            let [old, new] = [before, after].map(|times| *times.cpus.get(cpu as usize)?);
            let (old, new) = old.zip(new).filter(|(old, new)| old != new)?;
            let busy = length.saturating_sub(new.idle.saturating_sub(old.idle));
            Some(Load {
                cpu,
                busy,
                interrupts: new.interrupts.saturating_sub(old.interrupts),
                hard_interrupts: new.hard_interrupts.saturating_sub(old.hard_interrupts),
            })
        };
        Self { length, loads: cpus.iter().filter_map(load).collect() }
    }

    pub fn busy(&self) -> Duration {
        self.loads.iter().map(|load| load.busy).sum()
    }

    /// The share of the window for which the busiest CPU was busy.
    pub fn highest_load(&self) -> f64 {
        share(self.loads.iter().map(|load| load.busy).max().unwrap_or_default(), self.length)
    }
}

/// From 0 to 1.
pub fn share(part: Duration, whole: Duration) -> f64 {
    if whole.is_zero() { 0.0 } else { part.div_duration_f64(whole).min(1.0) }
}

#[derive(Default)]
pub struct Meter {
    usage: Option<Duration>,
    /// In nanoseconds.
    balance: i128,
    error: Duration,
}

impl Meter {
    pub fn beginning_at(usage: Option<Duration>) -> Self {
        Self { usage, ..Self::default() }
    }

    /// Takes in the owner's total time, and returns what others took in the window, if that can be told.
    pub fn advance(&mut self, window: &Window, usage: Option<Duration>) -> Option<Duration> {
        let before = std::mem::replace(&mut self.usage, usage);
        let (ran, busy) = (usage?.checked_sub(before?)?, window.busy());
        self.error = ERROR + ERROR_FOR_EACH_CPU * window.loads.len() as u32;
        self.balance += nanos(busy) - nanos(ran) - nanos(busy / DRIFT);
        Some(busy.saturating_sub(ran))
    }

    /// What has been taken and has no name yet.
    pub fn unexplained(&self) -> Duration {
        Duration::from_nanos(self.balance.try_into().unwrap_or(0))
    }

    pub fn explain(&mut self, time: Duration) {
        self.balance -= nanos(time);
    }

    /// Ends the window, and returns the time that is to be booked as unattributed.
    pub fn settle(&mut self) -> Duration {
        let rest = Some(self.unexplained()).filter(|rest| *rest > self.error).unwrap_or_default();
        // A debt that the errors cannot have made would hide what comes later.
        self.balance = (self.balance - nanos(rest)).max(-4 * nanos(self.error));
        rest
    }
}

fn nanos(time: Duration) -> i128 {
    time.as_nanos().cast_signed()
}
