//! Faults of CPUs and memory nodes.

use std::sync::Arc;

use crate::model::{Actor, CpuSet, Fault, Resource, Rule, Severity, WorkloadName};

/// The values that honour a promise: all of `least`, and nothing outside `most`.
#[derive(Clone, Debug, PartialEq)]
pub struct Range {
    pub least: CpuSet,
    pub most: CpuSet,
}

impl Range {
    pub fn exactly(set: &CpuSet) -> Self {
        Self { least: set.clone(), most: set.clone() }
    }

    pub fn within(most: CpuSet) -> Self {
        Self { least: CpuSet::default(), most }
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
    Overridden(Option<&'a Actor>),
}

/// A workload on the wrong CPUs or memory nodes.
pub struct Misplacement<'a> {
    pub workload: &'a Arc<WorkloadName>,
    pub resource: Resource,
    pub expected: &'a CpuSet,
    pub observed: &'a CpuSet,
    pub cause: Cause<'a>,
}

impl Misplacement<'_> {
    /// One `cpu-double-pin` for each running owner that is reached, with the CPUs; or else one drift.
    pub fn faults(&self, victims: &[(Arc<WorkloadName>, CpuSet)]) -> Vec<Fault> {
        let Self { workload, resource, expected, observed, cause } = self;
        let unit = if *resource == Resource::Cpus { "CPUs" } else { "memory nodes" };
        let (situation, actor) = match *cause {
            Cause::Unknown => (format!("{workload} is on {unit} {observed}"), None),
            Cause::Written(actor) => (format!("{actor} put {workload} on {unit} {observed}"), Some(actor)),
            Cause::Attempted(actor) => {
                (format!("{actor} tried to put {workload} on {unit} {observed}"), Some(actor))
            }
            Cause::NeverUpdated => (format!("No update has moved {workload} from {unit} {observed}"), None),
            Cause::Overridden(actor) => (
                format!("A parent cgroup or a cpuset partition leaves {workload} on {unit} {observed}"),
                actor,
            ),
        };
        let fault =
            |rule, message| Fault::new(rule, message).of(workload).by(actor).comparing(expected, observed);
        if victims.is_empty() {
            let rule = if *resource == Resource::Cpus { Rule::CpuDrift } else { Rule::MemsDrift };
            return vec![fault(rule, format!("{situation}, but it was given {expected}."))];
        }
        let double_pin = |(owner, cpus): &(Arc<WorkloadName>, CpuSet)| {
            let message = format!(
                "{situation}, but {owner} holds {cpus} exclusively; {workload} belongs on {expected}."
            );
            fault(Rule::CpuDoublePin, message).against(owner).about(owner)
        };
        victims.iter().map(double_pin).collect()
    }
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
