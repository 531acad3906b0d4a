//! The open findings. A lasting or flapping fault is opened once and resolved once.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::{Action, Actor, CgroupId, Fault, Finding, Resource, Rule, State, Time};

/// How long a fault must stay away before it is resolved. Doubles each time it comes back.
const FIRST_QUIET: Duration = Duration::from_secs(3);
const LONGEST_QUIET: Duration = Duration::from_secs(600);
/// How long a resolved finding is remembered for that.
const MEMORY: Duration = Duration::from_secs(900);

/// The part of the node that one judgement covers completely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Ledger,
    Brake,
    DeviceNodes,
    Holds,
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

struct Entry {
    finding: Finding,
    /// When the fault was last seen to end; `None` while it lasts.
    ended: Option<Time>,
    quiet: Duration,
}

impl Entry {
    fn due(&self) -> Option<Time> {
        Some(self.ended? + if self.finding.state == State::Open { self.quiet } else { self.quiet + MEMORY })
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

/// FNV-1a. A cgroup's id alone would come up again after a reboot.
fn key_of(scope: Scope, fault: &Fault) -> String {
    let workload = fault.workload.as_ref().map(|name| &name.name);
    let text = format!("{scope:?} {} {} {workload:?}", fault.rule, fault.about);
    let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("{hash:016x}")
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
            self.entry(scope, fault, 0).ended = None;
        }
    }

    /// Counts `times` occurrences of a fault that need not last, such as a refused write.
    pub fn strike(&mut self, scope: Scope, fault: Fault, times: u64, now: Time) {
        let entry = self.entry(scope, fault, times);
        entry.ended = entry.ended.map(|_| now);
        let due = entry.due();
        self.next_due = earliest(self.next_due, due);
    }

    fn entry(&mut self, scope: Scope, fault: Fault, times: u64) -> &mut Entry {
        let key = (fault.rule, fault.about.clone());
        let entry = self.scopes.entry(scope).or_default().entry(key).or_insert_with(|| Entry {
            finding: Finding {
                id: String::new(),
                key: String::new(),
                state: State::Resolved,
                fault: fault.clone(),
                count: 0,
            },
            ended: Some(Time::ZERO),
            quiet: FIRST_QUIET / 2,
        });
        let is_new = entry.finding.state == State::Resolved;
        *self.actions.entry(fault.action).or_default() += times.max(is_new.into());
        if is_new {
            self.opened += 1;
            let key = key_of(scope, &fault);
            let (id, count) = match self.carried.remove(&key) {
                Some(earlier) => (earlier.id, earlier.count + times),
                None => (format!("{}-{}", self.id_prefix, self.opened), times.max(1)),
            };
            entry.finding = Finding { id, key, state: State::Open, fault, count };
            entry.quiet = (entry.quiet * 2).min(LONGEST_QUIET);
            self.changes.push(entry.finding.clone());
        } else if times > 0 {
            entry.finding.count += times;
            entry.finding.fault = fault;
        }
        entry
    }

    /// Resolves at once whatever is open in `scope`, which is gone for good.
    pub fn close(&mut self, scope: Scope) {
        let entries = self.scopes.remove(&scope).into_iter().flat_map(BTreeMap::into_values);
        let open = entries.map(|entry| entry.finding).filter(|finding| finding.state == State::Open);
        self.changes.extend(open.map(|finding| Finding { state: State::Resolved, ..finding }));
    }

    /// Resolves what has been quiet for long enough, and hands over all changes of state.
    pub fn take_changes(&mut self, now: Time) -> Vec<Finding> {
        if self.next_due.is_some_and(|due| due <= now) {
            let is_due = |entry: &Entry| entry.due().is_some_and(|due| due <= now);
            for entries in self.scopes.values_mut() {
                for entry in
                    entries.values_mut().filter(|entry| entry.finding.state == State::Open && is_due(entry))
                {
                    entry.finding.state = State::Resolved;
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
