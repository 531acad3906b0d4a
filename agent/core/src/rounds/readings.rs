//! When the authorities are asked, and what is done while an answer is on its way.
//!
//! A reading begins with a baseline: the kernel learns which files to watch, and its generation is noted. A change at
//! any later moment then leaves the policy stale. If no file changes between the baseline and an authority's answer,
//! the files and the answer describe the same moment.
//!
//! While no file has changed, the last ledger stands and nothing waits for the answer. After a change it is out of
//! date, so verdicts wait a moment for the authority, which has only just saved. Then they go by the files alone.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Batch, Look, Node, Pace, Rounds};
use crate::engine::Input;
use crate::model::{AuthorityId, Time};

/// The kubelet's rate limit is shared with every other client of PodResources.
const LEAST_PAUSE: Duration = Duration::from_millis(100);
const RETRY_UNVOUCHED: Duration = Duration::from_secs(1);
/// By then the files have said all that they can alone, so it is enough to ask whether the authority is still silent.
const MOST_UNVOUCHED_READINGS: u32 = 3;
/// A reading also looks the allocated devices up on the host.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// How long verdicts wait for an authority whose files have changed.
const PATIENCE: Duration = Duration::from_millis(250);
/// How often a reading starts again because a file has changed in the middle of it.
const MOST_ATTEMPTS: u32 = 4;

#[derive(Default)]
pub struct Readings {
    followed: BTreeMap<AuthorityId, Progress>,
    pub due: Option<Time>,
    /// When the authorities that have not vouched for their ledgers are next asked whether that is still so.
    pub recheck_due: Option<Time>,
    /// When the last reading began, or else ended.
    pub read_at: Time,
    /// When a file behind the ledgers last changed.
    pub changed_at: Time,
    /// When the files were first found changed, and how many readings have begun since. `None` once they are read.
    outdated: Option<(Time, u32)>,
    has_baseline_failed: bool,
}

#[derive(Default)]
struct Progress {
    question: Option<Question>,
    /// The engine has the ledger of the files as they are, confirmed or not.
    is_up_to_date: bool,
    /// The authority has let verdicts wait in vain, and has not answered since.
    is_slow: bool,
    /// How many readings of the files as they are have ended without its word.
    unvouched: u32,
}

#[derive(Clone, Copy)]
enum Question {
    Reading { at: Time, generation: Option<u64> },
    Recheck { at: Time },
}

impl Readings {
    pub fn request(&mut self) {
        self.request_at(self.read_at + LEAST_PAUSE);
    }

    pub fn request_at(&mut self, at: Time) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    pub fn are_outdated(&self) -> bool {
        self.outdated.is_some()
    }

    pub fn are_answered(&self) -> bool {
        self.followed.values().all(|one| one.question.is_none())
    }

    pub fn patience_ends(&self) -> Option<Time> {
        self.outdated.map(|(since, _)| since + PATIENCE)
    }

    fn ask_again(&mut self, node: &mut impl Node, is_wanted: impl Fn(&Progress) -> bool) {
        for (authority, followed) in &mut self.followed {
            if followed.question.is_none() && is_wanted(followed) {
                followed.question = Some(Question::Recheck { at: node.now() });
                node.ask_again(*authority);
            }
        }
    }

    /// Whether the verdicts of this round are to wait for an answer.
    pub fn are_awaited(&self, node: &mut impl Node, is_patient: bool) -> bool {
        let is_patient = is_patient && self.outdated.is_none_or(|(_, attempts)| attempts <= MOST_ATTEMPTS);
        let is_soon = self.patience_ends().is_some_and(|end| node.now() < end);
        let is_worth_it = |one: &Progress| is_patient || (is_soon && !one.is_up_to_date && !one.is_slow);
        let mut asked = self.followed.iter().filter(|(_, one)| one.question.is_some() && is_worth_it(one));
        asked.any(|(authority, _)| node.is_asking(*authority))
    }
}

impl Rounds {
    /// Begins a reading if one is due, and again for as long as the files change under it.
    pub(super) fn begin_due_reading(&mut self, node: &mut impl Node) {
        let mut attempts = 0;
        let is_due = |readings: &Readings, now| readings.due.is_some_and(|due| due <= now);
        while (node.has_ledger_changed() || is_due(&self.readings, node.now())) && attempts < MOST_ATTEMPTS {
            self.begin_reading(node);
            attempts += 1;
        }
        if self.readings.recheck_due.take_if(|due| *due <= node.now()).is_some() {
            self.readings.ask_again(node, |one| one.unvouched > 0);
        }
    }

    pub(super) fn begin_reading(&mut self, node: &mut impl Node) {
        let (baseline, readings) = (node.take_baseline(), &mut self.readings);
        let (at, generation) = (node.now(), baseline.generation);
        (readings.due, readings.read_at, readings.has_baseline_failed) = (None, at, baseline.has_failed);
        for authority in &baseline.authorities {
            let followed = readings.followed.entry(*authority).or_default();
            if baseline.has_changed {
                (followed.is_up_to_date, followed.unvouched) = (false, 0);
            }
            let is_under_way = matches!(followed.question, Some(Question::Reading { generation: own, .. }) if own == generation);
            if baseline.has_changed || !is_under_way {
                followed.question = Some(Question::Reading { at, generation });
                node.ask(*authority);
            }
        }
        let gone = readings.followed.extract_if(.., |authority, _| !baseline.authorities.contains(authority));
        let gone: Vec<_> = gone.map(|(authority, _)| Input::AuthorityGone(authority)).collect();
        if readings.followed.values().any(|one| !one.is_up_to_date) {
            readings.outdated.get_or_insert((at, 0)).1 += 1;
        }
        self.feed(node, gone);
    }

    /// Has a patrol ask whether the last reading still holds, or read anew if that would not be enough.
    pub(super) fn patrol_ledgers(&mut self, node: &mut impl Node) {
        let (at, readings) = (node.now(), &mut self.readings);
        if readings.read_at + LONGEST_PAUSE <= at
            || readings.has_baseline_failed
            || self.engine.awaits_a_reading(at)
        {
            readings.request_at(Time::ZERO);
        } else if self.schedule.asks_the_authorities(self.engine.lease()) {
            readings.ask_again(node, |_| true);
        }
    }

    /// Feeds each answer that has come, and the files of each authority whose ledger is out of date without one.
    pub(super) fn feed_ledgers(&mut self, node: &mut impl Node, batch: &Batch) {
        let (readings, mut inputs, mut has_read) = (&mut self.readings, Vec::new(), false);
        // A first round follows a thorough reading, and a device that goes brings a scan of its own.
        let is_urgent = readings.outdated.take().is_some()
            && (self.is_first || (batch.look == Look::Events && !self.engine.suspects_a_device()));
        let mut retry_at = None;
        for (&authority, followed) in &mut readings.followed {
            let Some(question) = followed.question else { continue };
            let is_answered = !node.is_asking(authority);
            followed.question.take_if(|_| is_answered);
            match question {
                Question::Recheck { at } if is_answered => match node.is_as_last_read(authority) {
                    true if followed.unvouched > 0 => {
                        readings.recheck_due = Some(node.now() + RETRY_UNVOUCHED)
                    }
                    true => inputs.push(Input::Reconfirmed(authority, at)),
                    false => retry_at = Some(Time::ZERO),
                },
                Question::Reading { at, generation } if is_answered || !followed.is_up_to_date => {
                    let reading = node.read(authority, if is_urgent { Pace::Urgent } else { Pace::Thorough });
                    let is_vouched = is_answered && reading.vouched;
                    (followed.is_up_to_date, has_read) = (true, true);
                    followed.is_slow = !is_answered || (followed.is_slow && !is_vouched);
                    readings.changed_at = readings.changed_at.max(reading.changed_at);
                    if is_answered {
                        followed.unvouched =
                            if is_vouched { 0 } else { followed.unvouched.saturating_add(1) };
                        let is_settling = reading.setup.as_ref().is_some_and(|setup| setup.is_settling);
                        if is_settling || (1..MOST_UNVOUCHED_READINGS).contains(&followed.unvouched) {
                            retry_at.get_or_insert(node.now() + RETRY_UNVOUCHED);
                        } else if !is_vouched {
                            readings.recheck_due = Some(node.now() + RETRY_UNVOUCHED);
                        }
                    }
                    inputs.push(Input::Ledger(authority, reading.ledger.into()));
                    inputs.push(match is_vouched {
                        true => Input::Confirmed { authority, at, generation },
                        false => Input::Unconfirmed(authority, at),
                    });
                    inputs.extend(reading.setup.map(|setup| Input::Setup(authority, setup.into())));
                    inputs.extend(reading.api_read_at.map(|at| Input::ApiRead(authority, at)));
                }
                _ => {}
            }
        }
        retry_at.into_iter().for_each(|at| readings.request_at(at));
        if has_read {
            readings.read_at = node.now();
            // The watch starts anew a moment after the kernel was shown the files.
            if node.finds_ledger_changed() {
                readings.request();
            }
        }
        self.feed(node, inputs);
    }
}
