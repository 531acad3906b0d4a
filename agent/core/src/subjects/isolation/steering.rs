//! Changes that send the kernel's own work to an exclusive CPU.

use std::collections::BTreeMap;

use crate::decisions::Decisions;
use crate::known::Known;
use crate::model::{CpuSet, Event, EventKind, Steering};

/// Pods' interfaces come and go, each with files of its own.
const MOST_FILES: usize = 4096;

#[derive(Default)]
pub struct Masks {
    /// Of each file, the last mask if that was recorded.
    recorded: BTreeMap<String, CpuSet>,
}

impl Masks {
    /// The agent has written to this file, which makes no event.
    pub fn forget(&mut self, file: &str) {
        self.recorded.remove(file);
    }

    pub fn on_change(
        &mut self,
        known: &Known,
        out: &mut Decisions,
        Steering { what, file, cpus, actor }: Steering,
    ) {
        let exclusive = &known.ledgers.exclusive - &known.ledgers.ignored;
        let previous = self.recorded.remove(&file);
        let reached = cpus.as_ref().map_or_else(|| exclusive.clone(), |cpus| cpus & &exclusive);
        if reached.is_empty() {
            return;
        }
        if self.recorded.len() >= MOST_FILES {
            self.recorded.clear();
        }
        self.recorded.extend(cpus.clone().map(|cpus| (file.clone(), cpus)));
        let message = match &cpus {
            Some(_) if previous == cpus => return,
            Some(cpus) => format!("{actor} steered {what} to CPUs {cpus}, of which {reached} are exclusive."),
            None => format!(
                "{actor} steered {what} by a mask that is too long to read, and may have exclusive CPUs."
            ),
        };
        let (observed, previous) = (cpus.map(|cpus| cpus.list()), previous.map(|cpus| cpus.list()));
        let event = Event::new(EventKind::WorkSteered, message, None);
        out.record(Event { actor: Some(actor), file: Some(file), observed, previous, ..event });
    }
}
