//! Since when each online CPU has been missing from the CPU checkpoint.
//!
//! The kubelet saves each change in two steps, and between them the CPUs concerned are nowhere in the file.

use std::collections::BTreeMap;
use std::time::Duration;

use allocguard_core::model::{CpuSet, Time};

/// Far longer than the second save takes.
const TRANSIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Absences(BTreeMap<u32, Time>);

impl Absences {
    /// Returns those of `absent` that have not been so for long, in a file that was `saved` at that time.
    pub fn follow(&mut self, absent: &CpuSet, saved: Time, now: Time) -> CpuSet {
        self.0 = absent.iter().map(|cpu| (cpu, self.0.get(&cpu).copied().unwrap_or(saved))).collect();
        let recent = self.0.iter().filter(|(_, since)| now < **since + TRANSIT);
        CpuSet::from_members(recent.map(|(cpu, _)| u64::from(*cpu))).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_saves_excuse_no_cpu_that_stays_away() {
        let mut absences = Absences::default();
        for (absent, saved, now, recent) in
            [("1,4", 10, 10, "1,4"), ("4", 11, 11, "4"), ("1,4", 20, 20, "1"), ("1,4", 20, 23, "")]
        {
            let found =
                absences.follow(&absent.parse().unwrap(), Time::from_secs(saved), Time::from_secs(now));
            assert_eq!(found, recent.parse().unwrap());
        }
    }
}
