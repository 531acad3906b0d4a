//! What is looked at, when, and in which order the engine hears of it.
//!
//! A round collects the kernel's events, reads the cgroups that they touch, and then makes sure of the ledgers, so
//! that no ledger is older than anything it is compared with. It feeds the ledgers first, then the events, then the
//! cgroups' states, and ends with [`Input::Tick`], which does the judging. A patrol or a scan takes many such batches.

mod agenda;
mod node;
mod patrols;
mod readings;
mod tour;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use self::agenda::Agenda;
pub use self::node::{Baseline, Node, Pace, Reading};
use self::patrols::Schedule;
pub use self::patrols::{LOOK_INTERVAL, Look};
use self::readings::Readings;
use self::tour::Tour;
use crate::engine::{Effect, Engine, Input, Purpose, Settings};
use crate::model::{CgroupId, Time};

/// Each repair is judged once more. A writer that keeps interfering waits for the next round.
const MAX_TICKS: usize = 4;
/// How long a tour goes on while no event comes, before the agent's other work gets a turn.
const LONGEST_STRETCH: Duration = Duration::from_millis(10);

pub struct Rounds {
    pub engine: Engine,
    /// Each round waits for every answer, however long that takes. That suits a start, and a command that looks once.
    pub is_patient: bool,
    /// If it is kept, all that the engine was fed, and when.
    pub recording: Option<Vec<(Time, Input)>>,
    /// What an earlier agent has left, to be fed once the first scan has found the workloads.
    pub inherited: Vec<Input>,
    is_first: bool,
    schedule: Schedule,
    readings: Readings,
    agenda: Agenda,
    tour: Tour,
    /// A round whose verdicts wait for an authority's answer.
    waiting: Option<Batch>,
    /// Events may have come while a round waited. The kernel tells of them only once, so another round follows at once.
    has_waited: bool,
}

/// What one round has gathered, to be fed after the ledgers.
#[derive(Default)]
pub struct Batch {
    /// Every event before this time is in the batch.
    pub started: Time,
    pub look: Look,
    pub inputs: Vec<Input>,
    /// The workloads whose cpusets are read.
    pub touched: BTreeSet<CgroupId>,
    /// The workloads whose turn it is, by the look or because a verdict waits. Their devices are looked at too.
    pub due: BTreeSet<CgroupId>,
    /// The look has more workloads, which later batches bring.
    pub is_partial: bool,
    has_events: bool,
    has_losses: bool,
    states: Vec<Input>,
}

impl Rounds {
    pub fn new(settings: Settings) -> Self {
        let (recording, inherited, schedule, readings, agenda, tour, waiting) = Default::default();
        let engine = Engine::new(settings);
        Self {
            engine,
            is_patient: false,
            recording,
            inherited,
            is_first: true,
            schedule,
            readings,
            agenda,
            tour,
            waiting,
            has_waited: false,
        }
    }

    /// Makes a round, or goes on with the one that waits.
    pub fn round<N: Node>(&mut self, node: &mut N) -> Result<(), N::Error> {
        let ends_by = node.now() + LONGEST_STRETCH;
        while self.make_batch(node)? && !self.tour.is_over() && node.now() < ends_by {}
        Ok(())
    }

    /// Returns whether another batch may follow at once. What an event has produced is handed out first.
    fn make_batch<N: Node>(&mut self, node: &mut N) -> Result<bool, N::Error> {
        let mut batch = match self.waiting.take() {
            Some(batch) => batch,
            None => self.gather(node, Batch::default())?,
        };
        self.begin_due_reading(node);
        if node.has_new_names() {
            self.request_scan();
            batch = self.gather(node, batch)?;
            self.begin_due_reading(node);
        }
        let has_events = batch.has_events;
        match self.readings.are_awaited(node, self.is_patient) {
            true => (self.waiting, self.has_waited) = (Some(batch), true),
            false => self.judge(node, batch),
        }
        Ok(!has_events && !self.is_waiting())
    }

    /// When the next round is due, unless an event, an answer or a changed file comes first.
    pub fn next_round(&self, node: &mut impl Node) -> Time {
        if node.has_ledger_changed() {
            return Time::ZERO;
        }
        if self.waiting.is_some() {
            return self.readings.patience_ends().unwrap_or(Time::ZERO);
        }
        if self.has_waited || !self.tour.is_over() {
            return Time::ZERO;
        }
        let Readings { due, recheck_due, .. } = self.readings;
        let due = [self.engine.next_tick(), due, recheck_due, self.agenda.next_due(), node.next_due()];
        due.into_iter().flatten().fold(self.schedule.next_look(), Time::min)
    }

    fn gather<N: Node>(&mut self, node: &mut N, mut batch: Batch) -> Result<Batch, N::Error> {
        (batch.started, self.has_waited) = (node.now(), false);
        // Events are taken in by the names of the newest ledger.
        if node.names_by_ledger() && node.has_ledger_changed() {
            self.begin_reading(node);
        }
        let has_losses = node.take_losses();
        if node.has_new_names() || has_losses {
            self.request_scan();
        }
        let (look, was_asked_for) = self.choose_look(node, batch.started);
        let is_looking = look != Look::Events || !self.tour.is_over();
        // Something is known to be missing before a scan is asked for. The brake has to see all revoked devices at once.
        let is_whole = self.is_first
            || self.is_patient
            || was_asked_for
            || (is_looking && self.engine.suspects_a_device());
        batch.has_losses |= has_losses;
        batch.look = batch.look.max(look);

        // Events speak of cgroups by their ids, so at first those have to be known. Later, a scan corrects the events.
        let first_scan = self.is_first.then(|| node.scan_cgroups(&mut batch)).transpose()?;
        batch.has_events |= node.has_events();
        node.take_events(self, &mut batch);
        let is_overdue = self.tour.is_overdue(batch.started);
        let mut visited = if is_overdue { self.remaining_visits(node) } else { BTreeSet::new() };
        match (first_scan, look) {
            (Some(all), _) => self.tour = Tour::new(Vec::new(), all, batch.started),
            (None, Look::Scan) => {
                self.tour = Tour::new(Vec::new(), node.scan_cgroups(&mut batch)?, batch.started)
            }
            (None, Look::Patrol) => self.tour = self.plan_patrol(batch.started),
            (None, Look::Events) => {}
        }
        if is_whole {
            visited.append(&mut self.remaining_visits(node));
        } else if !batch.has_events {
            visited.append(&mut self.next_visits(node));
        }
        batch.is_partial = !self.tour.is_over();
        batch.due.extend(self.agenda.take_due(batch.started).iter().chain(&visited));
        batch.touched.extend(&batch.due);
        batch.states.clear();
        for &cgroup in &batch.touched {
            let Some(state) = node.observe(cgroup, visited.contains(&cgroup)) else { continue };
            self.schedule.newcomers.extend((state.running && !self.engine.runs(cgroup)).then_some(cgroup));
            batch.states.push(Input::Observed(cgroup, state));
        }
        if !batch.states.is_empty() || look == Look::Scan {
            let machine = node.read_machine(look);
            self.feed(node, machine);
        }
        match look {
            Look::Scan => self.request_ledger_now(),
            Look::Patrol => self.patrol_ledgers(node),
            Look::Events => {}
        }
        Ok(batch)
    }

    fn judge(&mut self, node: &mut impl Node, mut batch: Batch) {
        self.feed_ledgers(node, &batch);
        let [events, inherited, states] =
            [&mut batch.inputs, &mut self.inherited, &mut batch.states].map(std::mem::take);
        self.feed(node, events.into_iter().chain(batch.has_losses.then_some(Input::EventsLost)));
        self.feed(node, states);
        self.feed(node, inherited);
        node.before_verdicts(self, &batch);
        self.feed(node, [Input::CaughtUp(batch.started)]);
        self.settle(node);
        node.after_verdicts(self, &batch);

        // An entry that is no longer needed does no harm until the next look.
        let is_unsaved =
            self.engine.take_fresh_narrowings().any(|(id, cpus)| !node.has_saved_narrowing(id, cpus));
        if is_unsaved || batch.look != Look::Events {
            node.save_narrowings(&mut self.engine.narrowed());
        }
        if batch.look != Look::Events && node.finds_ledger_changed() {
            self.request_ledger();
        }
        self.schedule.finish(batch.look, node.now());
        self.is_first = false;
    }

    /// Has what was fed judged.
    pub fn settle(&mut self, node: &mut impl Node) {
        for _ in 0..MAX_TICKS {
            self.feed(node, [Input::Tick]);
            if self.engine.next_tick().is_none_or(|due| due > node.now()) || node.has_ledger_changed() {
                break;
            }
        }
    }

    /// Gives the engine these inputs, has its effects carried out, and gives it their results.
    pub fn feed(&mut self, node: &mut impl Node, inputs: impl IntoIterator<Item = Input>) {
        let (mut inputs, mut answers) = (inputs.into_iter().fuse(), VecDeque::new());
        while let Some(input) = inputs.next().or_else(|| answers.pop_front()) {
            let now = node.now();
            self.recording.iter_mut().for_each(|recording| recording.push((now, input.clone())));
            let (mut effects, mut is_saved) = (self.engine.step(input, now).into_iter(), false);
            loop {
                let coming = effects.as_slice();
                // The list is saved before the writes are made, so that a crash between the two loses nothing.
                if !is_saved && matches!(coming, [Effect::Write { purpose: Purpose::FollowPool, .. }, ..]) {
                    let writes = coming.iter().filter_map(|effect| match effect {
                        Effect::Write { cgroup, value, purpose: Purpose::FollowPool, .. } => {
                            Some((*cgroup, value))
                        }
                        _ => None,
                    });
                    node.save_narrowings(&mut self.engine.narrowed().chain(writes));
                    is_saved = true;
                }
                let Some(effect) = effects.next() else { break };
                answers.extend(self.carry_out(node, effect));
            }
        }
    }

    fn carry_out(&mut self, node: &mut impl Node, effect: Effect) -> Option<Input> {
        match effect {
            Effect::Observe(cgroup, at) => self.agenda.add(cgroup, at),
            Effect::ConfirmLedger => self.request_ledger(),
            // A change that comes during the write starts the next round, which corrects it.
            Effect::Write { cgroup, resource, .. }
                if self.readings.are_outdated() || node.has_ledger_changed() =>
            {
                return Some(Input::NotWritten(cgroup, resource));
            }
            effect => return node.carry_out(self, effect),
        }
        None
    }
}

/// Asking for later work.
impl Rounds {
    pub fn request_scan(&mut self) {
        self.schedule.is_scan_wanted = true;
    }

    /// Makes the next look a scan, without bringing it forward.
    pub fn scan_next(&mut self) {
        self.schedule.next_scan = Time::ZERO;
    }

    /// Has the ledgers read as soon as the authorities can bear it.
    pub fn request_ledger(&mut self) {
        self.readings.request();
    }

    pub fn request_ledger_now(&mut self) {
        self.readings.request_at(Time::ZERO);
    }

    /// Has this workload looked at then, unless a look is planned already.
    pub fn plan_look(&mut self, cgroup: CgroupId, at: Time) {
        if !self.agenda.has(cgroup) {
            self.agenda.add(cgroup, at);
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Whether the engine has each authority's answer to the last reading.
    pub fn has_every_answer(&self) -> bool {
        self.readings.are_answered()
    }

    pub fn is_look_due(&self, now: Time) -> bool {
        self.schedule.next_look() <= now
    }

    pub fn ledger_read_at(&self) -> Time {
        self.readings.read_at
    }

    /// When a file behind the ledgers last changed.
    pub fn ledger_changed_at(&self) -> Time {
        self.readings.changed_at
    }
}
