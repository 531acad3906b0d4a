//! One finding over its life: when it is recorded again, and how it ends.

use std::time::Duration;

use crate::model::{Action, Actor, Ending, Fault, Finding, Severity, State, Time};

/// How long a fault must stay away before it is resolved. Doubles each time it comes back.
const FIRST_QUIET: Duration = Duration::from_secs(3);
const LONGEST_QUIET: Duration = Duration::from_secs(600);
/// How long a resolved finding is remembered for that.
const MEMORY: Duration = Duration::from_secs(900);
/// The least time between a finding's record and its revision, so that facts that flap cannot flood the log.
const REVISION_PAUSE: Duration = Duration::from_secs(10);
/// Each new writer, value or action gets a record at once, up to this many in the window.
pub(super) const MOST_ACTS: usize = 16;
const ACT_WINDOW: Duration = Duration::from_secs(600);

/// The parts of a fault whose change is worth a new record.
#[derive(PartialEq)]
struct Facts(Severity, Option<String>, Option<String>);

impl Facts {
    fn of(fault: &Fault) -> Self {
        Self(fault.severity, fault.expected.clone(), fault.observed.clone())
    }

    fn are_those_of(&self, fault: &Fault) -> bool {
        (self.0, &self.1, &self.2) == (fault.severity, &fault.expected, &fault.observed)
    }
}

/// Who did what, as one of the finding's records has it.
struct Act {
    actor: Option<Actor>,
    observed: Option<String>,
    recorded_at: Time,
}

impl Act {
    /// A workload that is restarted gets a new cgroup, and its own process is still the same actor.
    fn of(fault: &Fault, now: Time) -> Self {
        let mut actor = fault.actor.clone();
        let is_own =
            |actor: &&mut Actor| fault.workload.as_ref().is_some_and(|own| own.encloses(&actor.cgroup));
        if let Some(actor) = actor.as_mut().filter(is_own) {
            actor.cgroup = Default::default();
        }
        Self { actor, observed: fault.observed.clone(), recorded_at: now }
    }

    fn repeats(&self, earlier: &Self) -> bool {
        let is_same_actor = |actor| earlier.actor.as_ref().is_some_and(|known| known.is_like(actor));
        self.observed == earlier.observed && self.actor.as_ref().is_none_or(is_same_actor)
    }
}

pub(super) struct Entry {
    pub finding: Finding,
    pub began: Time,
    /// How long it had lasted under earlier agents, and since which date.
    pub earlier: Option<(Duration, String)>,
    /// When the fault was last seen to end; `None` while it lasts.
    pub ended: Option<Time>,
    /// When it really ended, where an act shows that it was before it was seen to.
    pub over_at: Option<Time>,
    /// What ended it then, if that is known, and whose write that was.
    pub ending: Option<(Ending, Option<Actor>)>,
    quiet: Duration,
    /// What the finding's last record said, and when.
    recorded: (Facts, Time),
    recorded_count: u64,
    acts: Vec<Act>,
    /// The facts that the fault last had while it lasted. A refused write has others, and changes nothing.
    lasting: Facts,
    /// The lasting fault, if its facts are no longer those of that record.
    revised: Option<Box<Fault>>,
}

impl Entry {
    /// `before` is the entry of the same fault's last finding, if that is remembered.
    pub fn open(finding: Finding, before: Option<&Self>, began: Time, now: Time) -> Self {
        let fault = &finding.fault;
        Self {
            began,
            earlier: None,
            ended: Some(began),
            over_at: None,
            ending: None,
            quiet: before.map_or(FIRST_QUIET, |before| (before.quiet * 2).min(LONGEST_QUIET)),
            recorded: (Facts::of(fault), now),
            recorded_count: finding.count,
            acts: vec![Act::of(fault, now)],
            lasting: Facts::of(fault),
            revised: None,
            finding,
        }
    }

    pub fn is_open(&self) -> bool {
        self.finding.state == State::Open
    }

    pub fn has_unrecorded_count(&self) -> bool {
        self.is_open() && self.finding.count != self.recorded_count
    }

    /// When it is to be revised, resolved or forgotten.
    pub fn due(&self) -> Option<Time> {
        match (self.ended, self.finding.state) {
            (None, _) => self.revised.as_ref().map(|_| self.recorded.1 + REVISION_PAUSE),
            (Some(ended), State::Open) => Some(ended + self.quiet),
            (Some(ended), State::Resolved) => Some(ended + self.quiet + MEMORY),
        }
    }

    /// Takes in that the fault lasts. Returns whether that calls for a record at once.
    pub fn follow(&mut self, mut fault: Fault) -> bool {
        (self.ended, self.over_at, self.ending) = (None, None, None);
        // A value whose write would have been refused is not also one that would be repaired.
        let is_first_action = fault.action != Action::None && self.finding.actions.is_empty();
        if is_first_action {
            self.finding.actions.insert(fault.action, 1);
            self.finding.fault.action = fault.action;
        }
        // With the same facts the old text stays, since only that may name the writer, or a refusal since.
        if self.lasting.are_those_of(&fault) {
            return is_first_action;
        }
        let earlier = &self.finding.fault;
        fault.actor = fault.actor.or_else(|| earlier.actor.clone());
        // A script that goes by the last record must not lose what another mode would have done.
        if fault.action == Action::None
            && matches!(earlier.action, Action::WouldRefuse | Action::WouldRepair | Action::WouldHold)
        {
            fault.action = earlier.action;
        }
        self.lasting = Facts::of(&fault);
        self.revised = (self.lasting != self.recorded.0).then(|| fault.clone().into());
        self.take_facts_of(fault);
        is_first_action
    }

    /// Counts further occurrences. Returns whether they call for a record at once.
    pub fn repeat(&mut self, fault: Fault, times: u64, now: Time) -> bool {
        self.finding.count += times;
        let is_new_action = fault.action != Action::None && !self.finding.actions.contains_key(&fault.action);
        if fault.action != Action::None {
            *self.finding.actions.entry(fault.action).or_default() += times;
        }
        self.acts.retain(|act| now < act.recorded_at + ACT_WINDOW);
        let act = Act::of(&fault, now);
        let is_new_act = self.acts.len() < MOST_ACTS && !self.acts.iter().any(|earlier| act.repeats(earlier));
        self.acts.extend(is_new_act.then_some(act));
        self.finding.fault = fault;
        is_new_act || is_new_action
    }

    fn take_facts_of(&mut self, fault: Fault) {
        if !Facts::of(&fault).are_those_of(&self.finding.fault) {
            self.finding.fault = fault;
        }
    }

    /// Notes that the finding is recorded again as it now stands.
    pub fn revise(&mut self, now: Time) {
        self.revised.take_if(|_| self.lasting.are_those_of(&self.finding.fault));
        (self.recorded, self.recorded_count) = ((Facts::of(&self.finding.fault), now), self.finding.count);
        self.finding.revision += 1;
    }

    pub fn revise_or_resolve(&mut self, now: Time) {
        match self.revised.take() {
            Some(fault) if self.ended.is_none() => {
                self.take_facts_of(*fault);
                self.revise(now);
            }
            _ => self.resolve(Ending::Recovery, now),
        }
    }

    /// `otherwise` is what ended it, unless that is known already.
    pub fn resolve(&mut self, otherwise: Ending, now: Time) {
        let before = self.earlier.as_ref().map_or(Duration::ZERO, |(lasted, _)| *lasted);
        let lasted = before + self.over_at.or(self.ended).unwrap_or(now).saturating_sub(self.began);
        let usual = if self.ended.is_some() { Ending::Recovery } else { otherwise };
        let (ending, restorer) = self.ending.take().unwrap_or((usual, None));
        self.acts = Vec::new();
        conclude(&mut self.finding, Some(lasted), ending, restorer);
    }
}

/// Turns an open finding into a resolved one.
pub(super) fn conclude(
    finding: &mut Finding,
    lasted: Option<Duration>,
    ending: Ending,
    restorer: Option<Actor>,
) {
    let seconds = humantime::format_duration(Duration::from_secs(lasted.unwrap_or_default().as_secs()));
    let time =
        if lasted < Some(Duration::from_secs(1)) { "less than 1s".to_owned() } else { seconds.to_string() };
    let sentence = match (ending, &restorer) {
        (Ending::Refusal, _) => " It was refused.".to_owned(),
        (Ending::Repair, _) => format!(" allocguard repaired it after {time}."),
        (Ending::Write, Some(restorer)) => format!(" {restorer} ended it after {time}."),
        (Ending::Write, None) => format!(" A write ended it after {time}."),
        (Ending::AllocationChange, _) => format!(" A change of the allocations ended it after {time}."),
        (Ending::WorkloadEnd, _) => format!(" It ended with the workload, after {time}."),
        (Ending::Recovery, _) => format!(" It was over after {time}."),
        (Ending::Unseen, _) => " The next agent did not find it again.".to_owned(),
    };
    finding.fault.message.push_str(&sentence);
    (finding.state, finding.ended_by, finding.restorer) = (State::Resolved, Some(ending), restorer);
    finding.duration_ms = lasted.and_then(|lasted| lasted.as_millis().try_into().ok());
}
