//! Saying when an authority or its runtime stops answering, and when it answers again.

use std::time::Duration;

use allocguard_core::model::{Event, EventKind, Time};

/// An ordinary restart takes less, and gets no record.
const BRIEF: Duration = Duration::from_secs(10);

struct Outage {
    who: &'static str,
    since: Time,
    is_recorded: bool,
}

#[derive(Default)]
pub struct Outages(Vec<Outage>);

pub fn consequence(who: &str) -> String {
    format!("what only {who} knows, since it does not answer")
}

impl Outages {
    /// `silent` are those that do not answer now.
    pub fn follow(&mut self, silent: &[&'static str], now: Time) -> Vec<Event> {
        let ended = self.0.extract_if(.., |outage| !silent.contains(&outage.who));
        let mut events: Vec<_> = ended
            .filter(|outage| outage.is_recorded)
            .map(|outage| outage.so_far(EventKind::AuthorityBack, now))
            .collect();
        for who in silent {
            if self.0.iter().all(|outage| outage.who != *who) {
                self.0.push(Outage { who, since: now, is_recorded: false });
            }
        }
        for outage in self.0.iter_mut().filter(|outage| !outage.is_recorded && outage.since + BRIEF <= now) {
            outage.is_recorded = true;
            let message = format!("Not checked: {}.", consequence(outage.who));
            events.push(Event {
                observed: Some(outage.who.to_owned()),
                ..Event::new(EventKind::AuthoritySilent, message, None)
            });
        }
        events
    }

    /// Returns how long each has lasted so far, since the next agent will count anew.
    pub fn last_words(&self, now: Time) -> impl Iterator<Item = Event> {
        self.0
            .iter()
            .filter(|outage| outage.is_recorded)
            .map(move |outage| outage.so_far(EventKind::AuthoritySilent, now))
    }
}

impl Outage {
    fn so_far(&self, kind: EventKind, now: Time) -> Event {
        let lasted = now.saturating_sub(self.since);
        let seconds = humantime::format_duration(Duration::from_secs(lasted.as_secs()));
        let tense = if kind == EventKind::AuthorityBack { "did not answer" } else { "has not answered" };
        Event {
            observed: Some(self.who.to_owned()),
            duration_ms: lasted.as_millis().try_into().ok(),
            ..Event::new(kind, format!("For {seconds}, {} {tense}.", self.who), None)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_outage_that_lasts_is_recorded() {
        let mut outages = Outages::default();
        let steps =
            [(0, true), (9, true), (10, false), (20, true), (30, true), (40, true), (45, false), (60, false)];
        let recorded = steps.into_iter().flat_map(|(now, is_silent)| {
            let events = outages.follow(if is_silent { &["x"] } else { &[] }, Time::from_secs(now));
            events.into_iter().map(move |event| (now, event.event, event.duration_ms))
        });
        assert_eq!(
            Vec::from_iter(recorded),
            [(30, EventKind::AuthoritySilent, None), (45, EventKind::AuthorityBack, Some(25_000))]
        );
        [100, 110].into_iter().for_each(|now| drop(outages.follow(&["x"], Time::from_secs(now))));
        assert_eq!(outages.last_words(Time::from_secs(500)).next().unwrap().duration_ms, Some(400_000));
    }
}
