//! Counting the busy interrupts on exclusive CPUs, without reading each interrupt's files in each window.

use std::collections::BTreeMap;
use std::time::Duration;

use allocguard_core::model::{CpuSet, Interrupt, Time};

use crate::host::interrupts::{self, Catalogue};

/// In a second. One that comes less often is not told apart from the timers.
const LEAST_RATE: f64 = 20.0;
/// One that comes this often could become a finding, so where it goes is checked in each window.
const HIGH_RATE: f64 = 2000.0;
/// For the others, so long after it was last found elsewhere.
const RECHECK: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Interrupts {
    /// By number, as of the last reading.
    totals: Vec<u64>,
    places: BTreeMap<u32, Place>,
    described: BTreeMap<u32, Interrupt>,
    catalogue: Catalogue,
}

enum Place {
    /// It was found to go to no exclusive CPU at this time.
    Elsewhere(Time),
    /// Its count on each CPU at this time.
    Counted(Time, Vec<u32>),
}

impl Interrupts {
    /// A number that is freed is given to another device, which shows in the name.
    pub fn describe(&mut self, number: u32) -> Option<Interrupt> {
        let name = interrupts::name(number)?;
        if self.described.get(&number).is_none_or(|known| known.name != name) {
            self.described.insert(number, self.catalogue.describe(number)?);
        }
        self.described.get(&number).cloned()
    }

    pub fn forget_place(&mut self, number: u32) {
        if matches!(self.places.get(&number), Some(Place::Elsewhere(_))) {
            self.places.remove(&number);
        }
    }

    /// Returns how often each busy interrupt came to each of these CPUs in the window.
    pub fn count(
        &mut self,
        totals: Vec<u64>,
        cpus: &CpuSet,
        (began, ended): (Time, Time),
    ) -> Vec<(u32, Interrupt, u64)> {
        self.catalogue = Catalogue::default();
        let before = std::mem::replace(&mut self.totals, totals);
        let seconds = (ended - began).as_secs_f64();
        let rises = (0u32..)
            .zip(self.totals.iter().zip(&before))
            .map(|(number, (now, then))| (number, now.saturating_sub(*then)));
        let busy: Vec<_> =
            rises.filter(|(_, rise)| *rise > 0 && *rise as f64 >= LEAST_RATE * seconds).collect();
        let (mut earlier, mut counted) = (std::mem::take(&mut self.places), Vec::new());
        for (number, rise) in busy {
            let place = earlier.remove(&number);
            let (place, here) = match place {
                Some(Place::Elsewhere(at)) if ended < at + RECHECK && (rise as f64) < HIGH_RATE * seconds => {
                    (Place::Elsewhere(at), Vec::new())
                }
                Some(Place::Counted(at, counts)) if at == began => {
                    locate(number, rise, Some(counts), cpus, ended)
                }
                Some(Place::Elsewhere(_)) => locate(number, 0, None, cpus, ended),
                _ => locate(number, rise, None, cpus, ended),
            };
            self.places.insert(number, place);
            if let Some(interrupt) = (!here.is_empty()).then(|| self.describe(number)).flatten() {
                counted.extend(here.into_iter().map(|(cpu, count)| (cpu, interrupt.clone(), count)));
            }
        }
        counted
    }
}

/// Returns where it is, and how often it came to each of the `cpus`. With no counts from `before`, that is only as much
/// of its whole `rise` as the other CPUs cannot have had.
fn locate(
    number: u32,
    rise: u64,
    before: Option<Vec<u32>>,
    cpus: &CpuSet,
    now: Time,
) -> (Place, Vec<(u32, u64)>) {
    let is_here = interrupts::destination(number).is_some_and(|own| own.intersects(cpus));
    let Some(counts) = (is_here || before.is_some()).then(|| interrupts::counts(number)).flatten() else {
        return (Place::Elsewhere(now), Vec::new());
    };
    let all: u64 = counts.iter().copied().map(u64::from).sum();
    let on = |cpu: u32| {
        let count = *counts.get(cpu as usize)?;
        let rise = match &before {
            Some(before) => u64::from(count.wrapping_sub(*before.get(cpu as usize)?)).min(rise),
            None => rise.saturating_sub(all - u64::from(count)),
        };
        (rise > 0).then_some((cpu, rise))
    };
    let here = cpus.iter().filter_map(on).collect();
    (if is_here { Place::Counted(now, counts) } else { Place::Elsewhere(now) }, here)
}
