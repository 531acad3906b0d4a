//! The open findings. A lasting or flapping fault is opened once and resolved once, and revised
//! in between if its facts change.

mod entry;
mod key;
mod scope;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use itertools::Either;

use self::entry::{Entry, conclude};
use self::key::key_of;
pub use self::scope::Scope;
use crate::model::{Action, Actor, Ending, Fault, Finding, Rule, State, Time};

pub struct Findings {
    id_prefix: String,
    opened: u64,
    scopes: BTreeMap<Scope, BTreeMap<(Rule, String), Entry>>,
    /// Each scope with an open finding, and maybe others. The open ones are gone through after every round.
    maybe_open: BTreeSet<Scope>,
    changes: Vec<Finding>,
    next_due: Option<Time>,
    /// By key, what an earlier run left open and this one has yet to find.
    carried: BTreeMap<String, Finding>,
    pub actions: BTreeMap<Action, u64>,
    /// The date at [`Time::ZERO`].
    pub booted: SystemTime,
}

/// The finding as it is recorded.
fn record_of(entry: &Entry, booted: SystemTime) -> Finding {
    let date =
        || humantime::format_rfc3339_millis((booted + entry.began).max(SystemTime::UNIX_EPOCH)).to_string();
    let since = entry.earlier.as_ref().map_or_else(date, |(_, since)| since.clone());
    Finding { since: Some(since), ..entry.finding.clone() }
}

/// How long before this date the fault of an earlier run's finding began.
fn age_at(date: SystemTime, finding: &Finding) -> Option<Duration> {
    Some(date.duration_since(humantime::parse_rfc3339(finding.since.as_ref()?).ok()?).unwrap_or_default())
}

impl Findings {
    pub fn new(id_prefix: String) -> Self {
        let (scopes, maybe_open, changes, carried, actions) = Default::default();
        Self {
            id_prefix,
            opened: 0,
            scopes,
            maybe_open,
            changes,
            next_due: None,
            carried,
            actions,
            booted: SystemTime::UNIX_EPOCH,
        }
    }

    /// One that is found again keeps its id.
    pub fn carry(&mut self, findings: Vec<Finding>, now: Time) {
        for finding in findings {
            if let Some(twin) = self.carried.insert(finding.key.clone(), finding) {
                self.resolve_unseen(twin, now);
            }
        }
    }

    /// Whom this run or an earlier one has blamed for a fault that is still open.
    pub fn blamed_for(&self, scope: Scope, fault: &Fault) -> Option<&Actor> {
        let entry =
            self.scopes.get(&scope).and_then(|entries| entries.get(&(fault.rule, fault.about.clone())));
        let open = entry.filter(|entry| entry.ended.is_none()).map(|entry| &entry.finding);
        open.or_else(|| self.carried.get(&key_of(scope, fault)))?.fault.actor.as_ref()
    }

    /// What an earlier run left open, and this one has yet to find.
    pub fn carried(&self) -> impl Iterator<Item = &Fault> {
        self.carried.values().map(|finding| &finding.fault)
    }

    pub fn resolve_carried(&mut self, is_over: impl Fn(&Fault) -> bool, now: Time) {
        let over: Vec<_> = self.carried.extract_if(.., |_, finding| is_over(&finding.fault)).collect();
        over.into_iter().for_each(|(_, finding)| self.resolve_unseen(finding, now));
    }

    fn resolve_unseen(&mut self, mut finding: Finding, now: Time) {
        let lasted = age_at(self.booted + now, &finding);
        conclude(&mut finding, lasted, Ending::Unseen, None);
        self.changes.push(finding);
    }

    /// States that `faults`, and no others, now hold in `scope`.
    pub fn set(&mut self, scope: Scope, faults: Vec<Fault>, now: Time) {
        for ((rule, about), entry) in self.scopes.get_mut(&scope).into_iter().flatten() {
            if entry.ended.is_none()
                && !faults.iter().any(|fault| fault.rule == *rule && fault.about == *about)
            {
                entry.ended = Some(now);
                self.next_due = earliest(self.next_due, entry.due());
            }
        }
        for fault in faults {
            self.update(scope, fault, 0, now, |entry, fault, _| entry.follow(fault));
        }
    }

    /// Counts `times` occurrences of a fault that need not last, such as a refused write.
    pub fn strike(&mut self, scope: Scope, fault: Fault, times: u64, now: Time) {
        self.update(scope, fault, times, now, |entry, fault, is_new| {
            entry.ended = entry.ended.map(|_| now);
            let is_momentary = entry.ended.is_some() && fault.action != Action::Repaired;
            entry.over_at = fault.actor.as_ref().and_then(|actor| actor.acted_at).filter(|_| is_momentary);
            match fault.action {
                Action::Repaired => entry.ending = Some((Ending::Repair, None)),
                Action::Refused if is_new => entry.ending = Some((Ending::Refusal, None)),
                Action::Refused => {}
                _ => entry.ending = None,
            }
            !is_new && times > 0 && entry.repeat(fault, times, now)
        });
    }

    /// Says what has ended those of the faults in `scope` that are over for a reason not yet known.
    pub fn explain_ends(&mut self, scope: Scope, explain: impl Fn(&Fault) -> (Ending, Option<Actor>)) {
        for entry in self.scopes.get_mut(&scope).into_iter().flat_map(BTreeMap::values_mut) {
            if entry.is_open() && entry.ended.is_some() && entry.ending.is_none() {
                let (ending, restorer) = explain(&entry.finding.fault);
                entry.over_at = restorer.as_ref().and_then(|restorer| restorer.acted_at);
                entry.ending = Some((ending, restorer));
            }
        }
    }

    /// Opens the fault's finding unless it is open. `change` is told whether it is new, and returns whether to record it again.
    fn update(
        &mut self,
        scope: Scope,
        fault: Fault,
        times: u64,
        now: Time,
        change: impl FnOnce(&mut Entry, Fault, bool) -> bool,
    ) {
        let name = (fault.rule, fault.about.clone());
        let is_new =
            !self.scopes.get(&scope).and_then(|entries| entries.get(&name)).is_some_and(Entry::is_open);
        *self.actions.entry(fault.action).or_default() += times.max(is_new.into());
        if is_new {
            self.open_finding(scope, &fault, times, now);
        }
        let Some(entry) = self.scopes.get_mut(&scope).and_then(|entries| entries.get_mut(&name)) else {
            return;
        };
        if change(entry, fault, is_new) {
            entry.revise(now);
            self.changes.push(record_of(entry, self.booted));
        }
        self.next_due = earliest(self.next_due, entry.due());
    }

    fn open_finding(&mut self, scope: Scope, fault: &Fault, times: u64, now: Time) {
        self.opened += 1;
        self.maybe_open.insert(scope);
        let key = key_of(scope, fault);
        // The actor of a fault that was found, and not seen to happen, may have acted long before it became one.
        let began =
            fault.actor.as_ref().and_then(|actor| actor.acted_at).filter(|_| times > 0).unwrap_or(now);
        let carried = self.carried.remove(&key);
        let earlier =
            carried.as_ref().and_then(|own| age_at(self.booted + began, own).zip(own.since.clone()));
        let (id, count, mut actions) = match carried {
            Some(earlier) => (earlier.id, earlier.count + times, earlier.actions),
            None => (format!("{}-{}", self.id_prefix, self.opened), times.max(1), BTreeMap::new()),
        };
        if fault.action != Action::None && (times > 0 || actions.is_empty()) {
            *actions.entry(fault.action).or_default() += times.max(1);
        }
        let (since, duration_ms, ended_by, restorer, revision) = Default::default();
        let (state, fault) = (State::Open, fault.clone());
        let name = (fault.rule, fault.about.clone());
        let finding = Finding {
            id,
            key,
            state,
            fault,
            count,
            revision,
            actions,
            since,
            duration_ms,
            ended_by,
            restorer,
        };
        let entries = self.scopes.entry(scope).or_default();
        let mut entry = Entry::open(finding, entries.get(&name), began, now);
        entry.earlier = earlier;
        self.changes.push(record_of(&entry, self.booted));
        entries.insert(name, entry);
    }

    /// Resolves at once whatever is open in `scope`, which is gone for good.
    pub fn close(&mut self, scope: Scope, now: Time) {
        self.maybe_open.remove(&scope);
        let entries = self.scopes.remove(&scope).into_iter().flat_map(BTreeMap::into_values);
        for mut entry in entries.filter(Entry::is_open) {
            entry.resolve(Ending::WorkloadEnd, now);
            self.changes.push(record_of(&entry, self.booted));
        }
    }

    /// Resolves each finding whose fault is over, and records again each other one whose count has risen.
    pub fn record_last_words(&mut self, now: Time) {
        for entry in self.scopes.values_mut().flat_map(BTreeMap::values_mut).filter(|entry| entry.is_open()) {
            match entry.ended {
                Some(_) => entry.resolve(Ending::Recovery, now),
                None if entry.has_unrecorded_count() => entry.revise(now),
                None => continue,
            }
            self.changes.push(record_of(entry, self.booted));
        }
    }

    /// Resolves what has been quiet for long enough, and hands over each finding that is to be recorded.
    pub fn take_changes(&mut self, now: Time) -> Vec<Finding> {
        if self.next_due.is_some_and(|due| due <= now) {
            let is_due = |entry: &Entry| entry.due().is_some_and(|due| due <= now);
            for entries in self.scopes.values_mut() {
                for entry in entries.values_mut().filter(|entry| entry.is_open() && is_due(entry)) {
                    entry.revise_or_resolve(now);
                    self.changes.push(record_of(entry, self.booted));
                }
                entries.retain(|_, entry| !is_due(entry));
            }
            self.scopes.retain(|_, entries| !entries.is_empty());
            self.maybe_open = self.open_scopes().collect();
            self.next_due = self.scopes.values().flat_map(BTreeMap::values).filter_map(Entry::due).min();
        }
        std::mem::take(&mut self.changes)
    }

    pub fn next_due(&self) -> Option<Time> {
        self.next_due
    }

    pub fn open(&self) -> impl Iterator<Item = &Finding> {
        self.open_entries().map(|entry| &entry.finding)
    }

    /// The open findings whose faults have not ended.
    pub fn lasting(&self) -> impl Iterator<Item = &Finding> {
        self.open_entries().filter(|entry| entry.ended.is_none()).map(|entry| &entry.finding)
    }

    /// The open findings whose counts have risen since their last records.
    pub fn with_unrecorded_counts(&self) -> impl Iterator<Item = &Finding> {
        self.open_entries().filter(|entry| entry.has_unrecorded_count()).map(|entry| &entry.finding)
    }

    pub fn has_open(&self, scope: Scope) -> bool {
        self.scopes.get(&scope).is_some_and(|entries| entries.values().any(Entry::is_open))
    }

    pub fn open_scopes(&self) -> impl Iterator<Item = Scope> {
        self.maybe_open.iter().copied().filter(|scope| self.has_open(*scope))
    }

    fn open_entries(&self) -> impl Iterator<Item = &Entry> {
        // A walk is cheaper than a search for each scope, unless most have none.
        let is_dense = 4 * self.maybe_open.len() > self.scopes.len();
        let scopes = match is_dense {
            true => Either::Left(self.scopes.values()),
            false => Either::Right(self.maybe_open.iter().filter_map(|scope| self.scopes.get(scope))),
        };
        scopes.flat_map(BTreeMap::values).filter(|entry| entry.is_open())
    }
}

pub fn earliest(left: Option<Time>, right: Option<Time>) -> Option<Time> {
    left.into_iter().chain(right).min()
}
