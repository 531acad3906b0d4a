//! Faults of CPUs and memory nodes.

use std::sync::Arc;

use crate::model::{Actor, CpuSet, Fault, ParentLimit, Resource, Rule, Severity, WorkloadName};

const EMPTY_POOL: &str =
    "the shared pool is empty, so leave a CPU out of the exclusive ones or run it on another node";

/// The values that honour a promise: all of `least`, and nothing outside `most`.
#[derive(Clone, Debug, PartialEq)]
pub struct Range {
    pub least: CpuSet,
    pub most: CpuSet,
    /// The part of `most` that the authority only may have had in mind. That excuses its own writers, and no others.
    pub unsure: CpuSet,
}

impl Range {
    pub fn exactly(set: &CpuSet) -> Self {
        Self { least: set.clone(), most: set.clone(), unsure: CpuSet::default() }
    }

    pub fn within(most: CpuSet) -> Self {
        Self { least: CpuSet::default(), most, unsure: CpuSet::default() }
    }

    /// Any of these may have been promised while nobody looked.
    pub fn perhaps_within(most: CpuSet) -> Self {
        Self { least: CpuSet::default(), unsure: most.clone(), most }
    }

    /// The most that is known to be promised.
    pub fn sure(&self) -> CpuSet {
        if self.unsure.is_empty() { self.most.clone() } else { &self.most - &self.unsure }
    }

    pub fn surely_admits(&self, value: &CpuSet, ignored: &CpuSet) -> bool {
        self.admits(value, ignored) && !(value - ignored).intersects(&self.unsure)
    }

    pub fn is_exact(&self) -> bool {
        self.least == self.most
    }

    /// The value to name as expected, and to repair towards.
    pub fn target(&self) -> &CpuSet {
        if self.least.is_empty() { &self.most } else { &self.least }
    }

    pub fn admits(&self, value: &CpuSet, ignored: &CpuSet) -> bool {
        (&self.least - ignored).is_subset(value) && (value - ignored).is_subset(&self.most)
    }
}

/// How a workload came to a wrong value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause<'a> {
    /// It was found that way.
    Unknown,
    Written(&'a Actor),
    /// It did not come to it, because the write was refused.
    Attempted(&'a Actor),
    /// The ledger moved on and the cgroup did not.
    NeverUpdated,
    /// Its own file is right, and a cgroup above or beside it takes the effect away.
    Overridden(Option<&'a Actor>, Option<&'a ParentLimit>),
}

/// A workload on the wrong CPUs or memory nodes.
pub struct Misplacement<'a> {
    pub workload: &'a Arc<WorkloadName>,
    pub resource: Resource,
    pub expected: &'a CpuSet,
    pub observed: &'a CpuSet,
    pub cause: Cause<'a>,
    /// The value is in the cgroup above the runtime's leaf.
    pub is_outer: bool,
}

impl Misplacement<'_> {
    /// One `cpu-double-pin` for each running owner that is reached, with the CPUs; or else one drift.
    pub fn faults(&self, victims: &[(Arc<WorkloadName>, CpuSet)]) -> Vec<Fault> {
        let Self { workload, resource, expected, observed, cause, is_outer } = self;
        let unit = if *resource == Resource::Cpus { "CPUs" } else { "memory nodes" };
        let what = if *is_outer { format!("the outer cgroup of {workload}") } else { workload.to_string() };
        let (situation, actor) = match *cause {
            Cause::Unknown if *is_outer => {
                (format!("The outer cgroup of {workload} is on {unit} {observed}"), None)
            }
            Cause::Unknown => (format!("{what} is on {unit} {observed}"), None),
            Cause::Written(actor) => (format!("{actor} put {what} on {unit} {observed}"), Some(actor)),
            Cause::Attempted(actor) => {
                (format!("{actor} tried to put {what} on {unit} {observed}"), Some(actor))
            }
            Cause::NeverUpdated => (format!("No update has moved {what} from {unit} {observed}"), None),
            Cause::Overridden(actor, Some(ParentLimit { cgroup, value })) => {
                (format!("The limit of {value} on {cgroup} leaves {what} on {unit} {observed}"), actor)
            }
            Cause::Overridden(actor, None) => {
                (format!("A parent cgroup or a cpuset partition leaves {what} on {unit} {observed}"), actor)
            }
        };
        let fault =
            |rule, message| Fault::new(rule, message).of(workload).by(actor).comparing(expected, observed);
        if victims.is_empty() {
            let rule = if *resource == Resource::Cpus { Rule::CpuDrift } else { Rule::MemsDrift };
            let given =
                if expected.is_empty() { EMPTY_POOL.to_owned() } else { format!("it was given {expected}") };
            return vec![fault(rule, format!("{situation}, but {given}."))];
        }
        let place = if expected.is_empty() {
            EMPTY_POOL.to_owned()
        } else {
            format!("{workload} belongs on {expected}")
        };
        let double_pin = |(owner, cpus): &(Arc<WorkloadName>, CpuSet)| {
            let message = format!("{situation}, but {owner} holds {cpus} exclusively; {place}.");
            fault(Rule::CpuDoublePin, message).against(owner).about(owner)
        };
        victims.iter().map(double_pin).collect()
    }
}

/// Work in a sandbox, or beside its pod's containers, can run on `cpus` of `owner`.
pub fn unplaced_work(
    workload: &Arc<WorkloadName>,
    (owner, cpus): (&Arc<WorkloadName>, &CpuSet),
    (allowed, effective): (&CpuSet, &CpuSet),
) -> Fault {
    let message = format!(
        "{workload} works outside the containers that are placed, on CPUs {effective}, but {owner} holds {cpus} \
         exclusively; limit its cgroup to {allowed}, or move one of the two to another node."
    );
    Fault::new(Rule::CpuDoublePin, message)
        .of(workload)
        .against(owner)
        .about(owner)
        .comparing(allowed, effective)
}

pub fn sandbox_off_its_cpus(workload: &Arc<WorkloadName>, given: &CpuSet, effective: &CpuSet) -> Fault {
    let message = format!(
        "{workload} does its pod's work on CPUs {effective}, but the pod was given {given}; its runtime does not apply \
         the containers' cpusets."
    );
    Fault::new(Rule::CpuDrift, message).of(workload).comparing(given, effective)
}

pub fn owner_moved(workload: &Arc<WorkloadName>, had: &CpuSet, has: &CpuSet) -> Fault {
    let message = format!(
        "{workload} started on CPUs {had} exclusively and still runs, but the ledger now gives it {has}; recreate it, \
         since threads that it has pinned do not follow."
    );
    Fault::new(Rule::EntitlementLost, message).of(workload).about("moved").comparing(had, has)
}

pub fn offline(
    workload: &Arc<WorkloadName>,
    given: &CpuSet,
    online: &CpuSet,
    effective: &CpuSet,
) -> Option<Fault> {
    let gone = given - online;
    (!gone.is_empty()).then(|| {
        let message = format!(
            "Hotplug took CPUs {gone} of {workload} offline, which leaves it on {effective}; bring them back or \
             recreate the workload."
        );
        Fault::new(Rule::CpuOffline, message).of(workload).comparing(given, effective)
    })
}

pub fn affinity_narrowed(workload: &Arc<WorkloadName>, cpuset: &CpuSet, affinity: &CpuSet) -> Fault {
    let message = format!(
        "{workload} has CPUs {cpuset} but inherited an affinity of {affinity}; check CPUAffinity on the runtime's \
         service."
    );
    Fault::new(Rule::AffinityNarrowed, message).of(workload).comparing(cpuset, affinity)
}

pub fn entitlement_lost(workload: &Arc<WorkloadName>, had: &CpuSet, effective: &CpuSet) -> Fault {
    let message = format!(
        "{workload} held CPUs {had} exclusively and still runs, but the ledger has lost its entry; recreate it."
    );
    Fault::new(Rule::EntitlementLost, message).of(workload).comparing(had, effective)
}

pub fn entitled_by_spec(workload: &Arc<WorkloadName>, count: usize, effective: &CpuSet) -> Fault {
    let message = format!(
        "{workload} is entitled to {count} exclusive CPUs by its spec, and has no entry in the ledger; recreate it."
    );
    Fault::new(Rule::EntitlementLost, message)
        .of(workload)
        .comparing(format!("{count} exclusive CPUs"), effective)
}

/// Only `info`: a pod with pod-level resources looks the same on the node, and rightly gets no CPUs of its own.
pub fn never_seen_exclusive(workload: &Arc<WorkloadName>, count: usize, effective: &CpuSet) -> Fault {
    let message = format!(
        "{workload} is Guaranteed with {count} whole CPUs and has no entry in the ledger; recreate it, unless its \
         pod sets pod-level resources."
    );
    Fault { severity: Severity::Info, ..Fault::new(Rule::EntitlementLost, message) }
        .of(workload)
        .about("inferred")
        .comparing(format!("{count} exclusive CPUs"), effective)
}

pub fn writer_fight(
    workload: &Arc<WorkloadName>,
    resource: Resource,
    writer: &Actor,
    restorer: Option<&Actor>,
) -> Fault {
    let file = resource.file_name();
    let restorer = restorer.map_or_else(|| "allocguard".to_owned(), Actor::to_string);
    let message = format!(
        "{writer} keeps undoing what {restorer} writes to {file} of {workload}, so repairs there have stopped; stop \
         that writer."
    );
    Fault::new(Rule::WriterFight, message).of(workload).by(Some(writer)).about(file)
}

/// A task of `origin` now runs in the cgroup of `host`.
pub fn task_moved_across(
    origin: &Arc<WorkloadName>,
    host: &Arc<WorkloadName>,
    host_is_exclusive: bool,
    pid: u32,
    mover: &Actor,
) -> Fault {
    let rule = if host_is_exclusive { Rule::CpuDoublePin } else { Rule::CpuDrift };
    let message = format!(
        "{mover} moved process {pid} of {origin} onto the CPUs of {host}, by moving it to that cgroup."
    );
    Fault::new(rule, message).of(origin).against(host).by(Some(mover)).about(format!("task in {host}"))
}
