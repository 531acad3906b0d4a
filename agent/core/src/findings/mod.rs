//! The open findings. A lasting or flapping fault is opened once and resolved once, and revised
//! in between if its facts change.

mod key;

use std::collections::BTreeMap;
use std::time::Duration;

use self::key::key_of;
use crate::model::{Action, Actor, CgroupId, Fault, Finding, Resource, Rule, Severity, State, Time};

/// How long a fault must stay away before it is resolved. Doubles each time it comes back.
const FIRST_QUIET: Duration = Duration::from_secs(3);
const LONGEST_QUIET: Duration = Duration::from_secs(600);
/// How long a resolved finding is remembered for that.
const MEMORY: Duration = Duration::from_secs(900);
/// The least time between a finding's record and its revision, so that facts that flap cannot flood the log.
const REVISION_PAUSE: Duration = Duration::from_secs(10);

/// The part of the node that one judgement covers completely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Ledger,
    Brake,
    DeviceNodes,
    Holds,
    /// The devices that host processes keep from their owners.
    Lockouts,
    Sockets,
    /// Socket paths that the ledger gives out twice.
    PromisedSockets,
    Mounts,
    NriDuplicates,
    NriPlugins,
    /// Where two authorities disagree.
    Disputes,
    Config,
    Alignment,
    PublishedTopology,
    /// What follows from a change of policy, or from the state of the node, for pods that never ran.
    Admissions,
    Cpuset(CgroupId, Resource),
    /// A workload's CPUs, apart from the value of its file.
    CpuHealth(CgroupId),
    Tasks(CgroupId),
    Descriptors(CgroupId),
    /// A workload's own devices, as it sees them.
    Reach(CgroupId),
    Start(CgroupId),
}

impl Scope {
    pub fn cgroup(self) -> Option<CgroupId> {
        use Scope::*;
        match self {
            Cpuset(id, _) | CpuHealth(id) | Tasks(id) | Descriptors(id) | Reach(id) | Start(id) => Some(id),
            _ => None,
        }
    }

    pub fn all_of(cgroup: CgroupId) -> [Self; 7] {
        let [cpus, mems] = Resource::BOTH.map(|resource| Self::Cpuset(cgroup, resource));
        [
            cpus,
            mems,
            Self::CpuHealth(cgroup),
            Self::Tasks(cgroup),
            Self::Descriptors(cgroup),
            Self::Reach(cgroup),
            Self::Start(cgroup),
        ]
    }
}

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

struct Entry {
    finding: Finding,
    /// When the fault was last seen to end; `None` while it lasts.
    ended: Option<Time>,
    quiet: Duration,
    /// What the finding's last record said, and when.
    recorded: (Facts, Time),
    /// The facts that the fault last had while it lasted. A refused write has others, and changes nothing.
    lasting: Facts,
    /// The lasting fault, if its facts are no longer those of that record.
    revised: Option<Box<Fault>>,
}

impl Entry {
    /// When it is to be revised, resolved or forgotten.
    fn due(&self) -> Option<Time> {
        match (self.ended, self.finding.state) {
            (None, _) => self.revised.as_ref().map(|_| self.recorded.1 + REVISION_PAUSE),
            (Some(ended), State::Open) => Some(ended + self.quiet),
            (Some(ended), State::Resolved) => Some(ended + self.quiet + MEMORY),
        }
    }

    fn follow(&mut self, mut fault: Fault) {
        self.ended = None;
        // With the same facts the old text stays, since only that may name the writer, or a refusal since.
        if self.lasting.are_those_of(&fault) {
            return;
        }
        let earlier = &self.finding.fault;
        fault.actor = fault.actor.or_else(|| earlier.actor.clone());
        // `summary` goes by the last record, which must not forget what another mode would have done.
        if fault.action == Action::None
            && matches!(earlier.action, Action::WouldRefuse | Action::WouldRepair | Action::WouldHold)
        {
            fault.action = earlier.action;
        }
        self.lasting = Facts::of(&fault);
        self.revised = (self.lasting != self.recorded.0).then(|| fault.clone().into());
        self.take_facts_of(fault);
    }

    fn take_facts_of(&mut self, fault: Fault) {
        if !Facts::of(&fault).are_those_of(&self.finding.fault) {
            self.finding.fault = fault;
        }
    }

    fn revise_or_resolve(&mut self, now: Time) {
        match self.revised.take() {
            Some(fault) if self.ended.is_none() => {
                self.recorded = (Facts::of(&fault), now);
                self.take_facts_of(*fault);
                self.finding.revision += 1;
            }
            _ => self.finding.state = State::Resolved,
        }
    }
}

pub struct Findings {
    id_prefix: String,
    opened: u64,
    scopes: BTreeMap<Scope, BTreeMap<(Rule, String), Entry>>,
    changes: Vec<Finding>,
    next_due: Option<Time>,
    /// By key, what an earlier run left open and this one has yet to find.
    carried: BTreeMap<String, Finding>,
    pub actions: BTreeMap<Action, u64>,
}

impl Findings {
    pub fn new(id_prefix: String) -> Self {
        let (scopes, changes, carried, actions) = Default::default();
        Self { id_prefix, opened: 0, scopes, changes, next_due: None, carried, actions }
    }

    /// One that is found again keeps its id.
    pub fn carry(&mut self, findings: Vec<Finding>) {
        for finding in findings {
            let twin = self.carried.insert(finding.key.clone(), finding);
            self.changes.extend(twin.map(|twin| Finding { state: State::Resolved, ..twin }));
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

    pub fn resolve_carried(&mut self) {
        let gone = std::mem::take(&mut self.carried).into_values();
        self.changes.extend(gone.map(|finding| Finding { state: State::Resolved, ..finding }));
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
            let entry = self.entry(scope, &fault, 0, now);
            entry.follow(fault);
            let due = entry.due();
            self.next_due = earliest(self.next_due, due);
        }
    }

    /// Counts `times` occurrences of a fault that need not last, such as a refused write.
    pub fn strike(&mut self, scope: Scope, fault: Fault, times: u64, now: Time) {
        let entry = self.entry(scope, &fault, times, now);
        if times > 0 {
            entry.finding.fault = fault;
        }
        entry.ended = entry.ended.map(|_| now);
        let due = entry.due();
        self.next_due = earliest(self.next_due, due);
    }

    fn entry(&mut self, scope: Scope, fault: &Fault, times: u64, now: Time) -> &mut Entry {
        let key = (fault.rule, fault.about.clone());
        let entry = self.scopes.entry(scope).or_default().entry(key).or_insert_with(|| Entry {
            finding: Finding {
                id: String::new(),
                key: String::new(),
                state: State::Resolved,
                fault: fault.clone(),
                count: 0,
                revision: 0,
            },
            ended: Some(Time::ZERO),
            quiet: FIRST_QUIET / 2,
            recorded: (Facts::of(fault), now),
            lasting: Facts::of(fault),
            revised: None,
        });
        let is_new = entry.finding.state == State::Resolved;
        *self.actions.entry(fault.action).or_default() += times.max(is_new.into());
        if is_new {
            self.opened += 1;
            let key = key_of(scope, fault);
            let (id, count) = match self.carried.remove(&key) {
                Some(earlier) => (earlier.id, earlier.count + times),
                None => (format!("{}-{}", self.id_prefix, self.opened), times.max(1)),
            };
            entry.finding = Finding { id, key, state: State::Open, fault: fault.clone(), count, revision: 0 };
            (entry.recorded, entry.lasting) = ((Facts::of(fault), now), Facts::of(fault));
            entry.quiet = (entry.quiet * 2).min(LONGEST_QUIET);
            self.changes.push(entry.finding.clone());
        } else {
            entry.finding.count += times;
        }
        entry
    }

    /// Resolves at once whatever is open in `scope`, which is gone for good.
    pub fn close(&mut self, scope: Scope) {
        let entries = self.scopes.remove(&scope).into_iter().flat_map(BTreeMap::into_values);
        let open = entries.map(|entry| entry.finding).filter(|finding| finding.state == State::Open);
        self.changes.extend(open.map(|finding| Finding { state: State::Resolved, ..finding }));
    }

    /// Resolves what has been quiet for long enough, and hands over each finding that is to be recorded.
    pub fn take_changes(&mut self, now: Time) -> Vec<Finding> {
        if self.next_due.is_some_and(|due| due <= now) {
            let is_due = |entry: &Entry| entry.due().is_some_and(|due| due <= now);
            for entries in self.scopes.values_mut() {
                for entry in
                    entries.values_mut().filter(|entry| entry.finding.state == State::Open && is_due(entry))
                {
                    entry.revise_or_resolve(now);
                    self.changes.push(entry.finding.clone());
                }
                entries.retain(|_, entry| !is_due(entry));
            }
            self.scopes.retain(|_, entries| !entries.is_empty());
            self.next_due = self.entries().filter_map(Entry::due).min();
        }
        std::mem::take(&mut self.changes)
    }

    pub fn next_due(&self) -> Option<Time> {
        self.next_due
    }

    pub fn open(&self) -> impl Iterator<Item = &Finding> {
        self.entries().map(|entry| &entry.finding).filter(|finding| finding.state == State::Open)
    }

    /// The open findings whose faults have not ended.
    pub fn lasting(&self) -> impl Iterator<Item = &Finding> {
        self.entries().filter(|entry| entry.ended.is_none()).map(|entry| &entry.finding)
    }

    pub fn has_open(&self, scope: Scope) -> bool {
        self.scopes
            .get(&scope)
            .is_some_and(|entries| entries.values().any(|entry| entry.finding.state == State::Open))
    }

    pub fn open_scopes(&self) -> impl Iterator<Item = Scope> {
        self.scopes.keys().copied().filter(|scope| self.has_open(*scope))
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.scopes.values().flat_map(BTreeMap::values)
    }
}

pub fn earliest(left: Option<Time>, right: Option<Time>) -> Option<Time> {
    left.into_iter().chain(right).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_fault_is_revised_when_its_facts_change_and_no_sooner_than_the_pause() {
        let mut findings = Findings::new("x".into());
        let mut observe = |second, value: &str| {
            let fault = Fault::new(Rule::CpuOffline, format!("at {second}")).comparing("1-3", value);
            findings.set(Scope::Ledger, vec![fault], Time::from_secs(second));
            let changes = findings.take_changes(Time::from_secs(second));
            assert_eq!(findings.open().next().unwrap().fault.observed.as_deref(), Some(value));
            Vec::from_iter(
                changes.iter().map(|one| format!("{} {} {}", one.id, one.revision, one.fault.message)),
            )
        };
        assert_eq!(observe(0, "1-2"), ["x-1 0 at 0"]);
        assert!(observe(30, "1-2").is_empty());
        assert_eq!(observe(31, "1"), ["x-1 1 at 31"]);
        assert!([observe(32, "2"), observe(33, "1"), observe(50, "1")].concat().is_empty());
        assert_eq!(observe(51, "2"), ["x-1 2 at 51"]);
        assert!(observe(52, "3").is_empty());
        assert_eq!(findings.take_changes(Time::from_secs(61))[0].fault.observed.as_deref(), Some("3"));
    }

    #[test]
    fn a_revision_forgets_neither_the_actor_nor_what_would_be_done_nor_a_refusal() {
        let (mut findings, at) = (Findings::new("x".into()), Time::from_secs);
        let fault = |value| Fault::new(Rule::CpuDrift, String::new()).comparing("1-3", value);
        let first =
            fault("1").by(Some(&Actor { pid: 7, ..Actor::default() })).with_action(Action::WouldRepair);
        findings.set(Scope::Ledger, vec![first], at(0));
        findings.set(Scope::Ledger, vec![fault("2")], at(20));
        let revised = findings.take_changes(at(20)).pop().unwrap().fault;
        assert_eq!(
            (revised.observed.unwrap(), revised.actor.unwrap().pid, revised.action),
            ("2".into(), 7, Action::WouldRepair)
        );

        findings.strike(Scope::Ledger, fault("0").with_action(Action::Refused), 1, at(21));
        findings.set(Scope::Ledger, vec![fault("2")], at(22));
        findings.set(Scope::Ledger, Vec::new(), at(23));
        let [last] = &findings.take_changes(at(40))[..] else { panic!("more than its end was recorded") };
        assert_eq!((last.state, last.fault.action), (State::Resolved, Action::Refused));
    }
}
