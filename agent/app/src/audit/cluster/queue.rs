//! Findings that wait to become Kubernetes Events. Those of one object and reason are one Event with a count.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use allocguard_core::model::{Finding, Severity, State, Time, WorkloadName};

use crate::clients::kubernetes::is_name;
use crate::text::inert;

const MAX_EVENTS: usize = 256;
const MAX_MESSAGE_BYTES: usize = 1024;
const BURST: u32 = 50;
/// Between requests, once the burst is spent.
const PACE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    Node,
    Pod { namespace: String, name: String, uid: String },
}

pub type Key = (Object, String);

#[derive(Clone)]
pub struct Event {
    /// Makes its name unique.
    pub id: u64,
    pub is_warning: bool,
    pub message: String,
    pub count: u64,
    pub first: SystemTime,
    pub last: SystemTime,
    /// The server has it.
    pub exists: bool,
    /// The count that the server has.
    sent: u64,
    turn: u64,
}

#[derive(Default)]
pub struct Queue {
    events: BTreeMap<Key, Event>,
    turns: u64,
    /// When the requests so far would have been made, without the burst.
    paid_until: Time,
}

fn pod(name: &WorkloadName) -> Option<Object> {
    let (namespace, name, uid) = (name.namespace.clone()?, name.pod.clone()?, name.pod_uid.clone()?);
    (is_name(&namespace) && is_name(&name)).then_some(Object::Pod { namespace, name, uid })
}

/// `cpu-double-pin` becomes `CpuDoublePin`.
pub fn reason(rule: impl ToString) -> String {
    let capitalised = |word: &str| word.split_at_checked(1).map(|(first, rest)| first.to_uppercase() + rest);
    rule.to_string().split('-').filter_map(capitalised).collect()
}

pub fn message(text: &str) -> String {
    let mut text = inert(text);
    text.truncate(text.floor_char_boundary(MAX_MESSAGE_BYTES));
    text
}

impl Queue {
    /// Returns how many Events there was no room for.
    pub fn add(&mut self, Finding { state, fault, .. }: &Finding, now: SystemTime) -> u64 {
        let is_open = *state == State::Open;
        let reason = reason(fault.rule) + if is_open { "" } else { "Resolved" };
        let mut pods: Vec<_> = fault
            .workload
            .iter()
            .chain(&fault.other)
            .filter(|_| is_open)
            .filter_map(|name| pod(name))
            .collect();
        pods.dedup();
        let mut lost = 0;
        for object in [Object::Node].into_iter().chain(pods) {
            let key = (object, reason.clone());
            if !self.make_room(&key) {
                lost += 1;
                continue;
            }
            self.turns += 1;
            let (id, turn, message) = (fastrand::u64(..), self.turns, String::new());
            let new = Event {
                id,
                is_warning: false,
                message,
                count: 0,
                first: now,
                last: now,
                exists: false,
                sent: 0,
                turn,
            };
            let event = self.events.entry(key).or_insert(new);
            if event.sent == event.count {
                event.turn = turn;
            }
            event.is_warning = is_open && fault.severity > Severity::Info;
            (event.message, event.count, event.last) = (self::message(&fault.message), event.count + 1, now);
        }
        lost
    }

    /// The node's Events are few, and always have room.
    fn make_room(&mut self, key: &Key) -> bool {
        if self.events.len() < MAX_EVENTS || self.events.contains_key(key) {
            return true;
        }
        let sent = self.events.iter().filter(|(_, event)| event.sent == event.count);
        let oldest = sent.min_by_key(|(_, event)| event.turn).map(|(key, _)| key.clone());
        oldest.is_some_and(|oldest| self.events.remove(&oldest).is_some()) || key.0 == Object::Node
    }

    /// The one that has waited longest. It goes to the back, so that one that fails blocks no other.
    pub fn next(&mut self) -> Option<(Key, Event)> {
        let waiting = self.events.iter_mut().filter(|(_, event)| event.sent < event.count);
        let (key, event) = waiting.min_by_key(|(_, event)| event.turn)?;
        self.turns += 1;
        event.turn = self.turns;
        Some((key.clone(), event.clone()))
    }

    /// Counts a request, and returns how long to wait before the next.
    pub fn pay(&mut self, now: Time) -> Duration {
        self.paid_until = self.paid_until.max(now) + PACE;
        self.paid_until.saturating_sub(now + (BURST - 1) * PACE)
    }

    pub fn note(&mut self, key: &Key, exists: bool, sent: Option<u64>) {
        if let Some(event) = self.events.get_mut(key) {
            (event.exists, event.sent) = (exists, sent.unwrap_or(event.sent));
        }
    }
}

#[cfg(test)]
mod tests {
    use allocguard_core::model::{Fault, Holder, Rule};

    use super::*;

    fn finding(pod: &str, message: &str) -> Finding {
        let name = WorkloadName::of_pod("n", pod, &Holder::new("uid", "main")).into();
        Finding {
            actions: Default::default(),
            since: None,
            duration_ms: None,
            ended_by: None,
            restorer: None,
            id: String::new(),
            key: String::new(),
            state: State::Open,
            fault: Fault::new(Rule::CpuDoublePin, message.into()).of(&name),
            count: 1,
            revision: 0,
        }
    }

    fn drain(queue: &mut Queue) -> Vec<(Key, Event)> {
        std::iter::from_fn(|| queue.next().inspect(|(key, event)| queue.note(key, true, Some(event.count))))
            .collect()
    }

    #[test]
    fn repeats_are_one_event_for_the_pod_and_one_for_the_node() {
        let mut queue = Queue::default();
        (0..1000).for_each(|_| assert_eq!(queue.add(&finding("p", "a\x1b\n"), SystemTime::UNIX_EPOCH), 0));
        let events: Vec<_> = drain(&mut queue)
            .into_iter()
            .map(|((_, reason), event)| (reason, event.count, event.message))
            .collect();
        assert_eq!(events, vec![("CpuDoublePin".to_owned(), 1000, "a\\u{1b}\\n".to_owned()); 2]);
    }

    #[test]
    fn a_name_cannot_steer_a_request_and_a_flood_is_counted() {
        let mut queue = Queue::default();
        queue.add(&finding("../secrets?x", &"é".repeat(2000)), SystemTime::UNIX_EPOCH);
        assert!(
            matches!(&drain(&mut queue)[..], [((Object::Node, _), event)] if event.message.len() == MAX_MESSAGE_BYTES)
        );
        let lost: u64 =
            (0..1000).map(|pod| queue.add(&finding(&format!("p{pod}"), ""), SystemTime::UNIX_EPOCH)).sum();
        assert_eq!((drain(&mut queue).len(), lost), (MAX_EVENTS, 1001 - MAX_EVENTS as u64));
    }

    #[test]
    fn an_hour_has_room_for_the_burst_and_360_more_requests() {
        let (mut queue, mut now, mut requests) = (Queue::default(), Time::ZERO, 0);
        while now <= Time::from_secs(3600) {
            now += queue.pay(now);
            requests += 1;
        }
        assert_eq!(requests, BURST + 360);
    }
}
