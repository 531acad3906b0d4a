//! Reading two runs' programs as one. While both are attached, most things make an event in each ring, and some, such as
//! a refusal, in only one.

use allocguard_core::model::{CgroupId, Outcome, Time};

use super::{Events, Happening, KernelEvent};

pub struct Handover {
    rings: Vec<Events>,
    /// The own events whose twins have not been met, each with its time.
    unmatched: Vec<(Time, Sighting)>,
    pub taken: u64,
    pub is_over: bool,
}

/// What two programs say alike of one call.
type Sighting = (u32, CgroupId, Outcome, Happening);

impl Handover {
    pub fn new(rings: Vec<Events>) -> Self {
        Self { rings, unmatched: Vec::new(), taken: 0, is_over: false }
    }

    pub fn drain(&mut self) -> Vec<KernelEvent> {
        self.rings.iter_mut().flat_map(Events::drain).collect()
    }

    /// Adds to `own` those of the `earlier` programs' events that the own programs have not seen.
    pub fn merge(&mut self, earlier: Vec<KernelEvent>, own: &mut Vec<KernelEvent>) {
        let sighting =
            |event: &KernelEvent| (event.actor.pid, event.cgroup, event.outcome, event.what.clone());
        self.unmatched.extend(own.iter().map(|event| (event.at, sighting(event))));
        for event in earlier {
            // On a function the kernel runs the newest program first. So an equal event that is later is of a later call,
            // except on a tracepoint, where the order is the other way round.
            let is_from_tracepoint = matches!(
                event.what,
                Happening::Created { .. } | Happening::Removed | Happening::Started | Happening::Moved { .. }
            );
            let wanted = sighting(&event);
            let is_twin =
                |(at, own): &(Time, Sighting)| (*at <= event.at || is_from_tracepoint) && *own == wanted;
            match self.unmatched.iter().position(is_twin) {
                Some(twin) => drop(self.unmatched.remove(twin)),
                None => {
                    self.taken += 1;
                    own.push(KernelEvent { is_inherited: true, ..event });
                }
            }
        }
        own.sort_by_key(|event| event.at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_calls_in_a_row_count_once_each() {
        let events = |times: &[u64]| {
            let event = |at: &u64| KernelEvent {
                at: Time::from_micros(*at),
                cgroup: CgroupId(1),
                what: Happening::LedgerTouched,
                outcome: Outcome::Done,
                actor: Default::default(),
                actor_cgroup: CgroupId(1),
                is_inherited: false,
                repeat: None,
            };
            times.iter().map(event).collect::<Vec<_>>()
        };
        let mut handover = Handover::new(Vec::new());
        let mut merged = |earlier, own| {
            let mut own = events(own);
            handover.merge(events(earlier), &mut own);
            Vec::from_iter(own.iter().map(|event| event.at.as_micros()))
        };
        assert_eq!(merged(&[11, 21, 31], &[30, 40]), [11, 21, 30, 40]);
        assert_eq!(merged(&[41, 51], &[50, 60]), [50, 60]);
    }
}
