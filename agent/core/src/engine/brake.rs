//! The brake, for when allocguard itself may be wrong.
//!
//! If the ledger disagrees with the orchestrator's own writes, or with cgroups that nobody has touched, and does so
//! for many workloads at once, the ledger is the likelier fault. An outsider's writes are no such sign, and never count.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::findings::Scope;
use super::{Effect, Engine};
use crate::model::{CgroupId, Finding, Mode, Resource, Rule, Time};
use crate::rules::ledger::action_limit_reached;

const WINDOW: Duration = Duration::from_secs(10);

/// A part of the ledger that the brake can hold alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Matter {
    Cpus,
    Mems,
    Devices,
}

impl Matter {
    const ALL: [Self; 3] = [Self::Cpus, Self::Mems, Self::Devices];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpus => "CPUs",
            Self::Mems => "memory nodes",
            Self::Devices => "devices",
        }
    }
}

impl From<Resource> for Matter {
    fn from(resource: Resource) -> Self {
        if resource == Resource::Cpus { Self::Cpus } else { Self::Mems }
    }
}

#[derive(Default)]
struct Pressure {
    counted: BTreeMap<CgroupId, Time>,
    /// Those that the ledger may be wrong about.
    disagreeing: BTreeSet<CgroupId>,
    /// A repair waits for the end of the tick, so that none of too many is made.
    waiting: BTreeSet<CgroupId>,
    cleared: BTreeSet<CgroupId>,
    is_held: bool,
    /// A refused write leaves the cgroup as the ledger has it, so the orchestrator gets the time to try again.
    held_until: Time,
}

#[derive(Default)]
pub struct Brake([Pressure; 3]);

impl Brake {
    fn of(&mut self, matter: Matter) -> &mut Pressure {
        &mut self.0[matter as usize]
    }

    pub fn holds(&self, matter: Matter) -> bool {
        self.0[matter as usize].is_held
    }

    pub fn held(&self) -> impl Iterator<Item = Matter> {
        Matter::ALL.into_iter().filter(|matter| self.holds(*matter))
    }

    pub fn disagrees(&mut self, matter: Matter, cgroup: CgroupId) {
        self.of(matter).disagreeing.insert(cgroup);
    }

    pub fn agrees(&mut self, matter: Matter, cgroup: CgroupId) {
        let pressure = self.of(matter);
        pressure.disagreeing.remove(&cgroup);
        pressure.cleared.remove(&cgroup);
    }

    pub fn forget(&mut self, cgroup: CgroupId) {
        Matter::ALL.into_iter().for_each(|matter| self.agrees(matter, cgroup));
    }

    /// Whether a repair that counts may be made now. If it may later, the workload is judged again.
    pub fn admits(&mut self, matter: Matter, cgroup: CgroupId, now: Time) -> bool {
        let pressure = self.of(matter);
        pressure.disagreeing.insert(cgroup);
        if !pressure.is_held && !pressure.cleared.contains(&cgroup) {
            pressure.counted.insert(cgroup, now);
            pressure.waiting.insert(cgroup);
        }
        !pressure.is_held && pressure.cleared.contains(&cgroup)
    }

    pub fn count_refusal(&mut self, matter: Matter, cgroup: CgroupId, now: Time, retry_by: Time) {
        let pressure = self.of(matter);
        pressure.counted.insert(cgroup, now);
        pressure.held_until = retry_by;
    }
}

impl Engine {
    /// A brake that an earlier run left holding goes on, until this run sees agreement.
    pub(super) fn carry_brake(&mut self, findings: &[Finding]) {
        let open = findings
            .iter()
            .map(|finding| &finding.fault)
            .filter(|fault| fault.rule == Rule::ActionLimitReached);
        for fault in open.filter(|_| self.settings.modes.default >= Mode::Repair) {
            for matter in
                Matter::ALL.into_iter().filter(|matter| fault.observed.as_deref() == Some(matter.name()))
            {
                self.brake.of(matter).is_held = true;
            }
        }
    }

    /// The operator says that the ledger is right.
    pub(super) fn release_brake(&mut self) {
        for pressure in self.brake.0.iter_mut().filter(|pressure| pressure.is_held) {
            *pressure =
                Pressure { cleared: std::mem::take(&mut pressure.disagreeing), ..Pressure::default() };
            self.all_dirty = true;
        }
    }

    pub(super) fn judge_brake(&mut self, now: Time) {
        let limit = self.settings.action_limit;
        for matter in Matter::ALL {
            let is_settled = self.brake.holds(matter) && self.is_settled(matter);
            let pressure = self.brake.of(matter);
            pressure.counted.retain(|_, at| now < *at + WINDOW);
            let waiting = std::mem::take(&mut pressure.waiting);
            if !pressure.is_held && pressure.counted.len() > limit {
                (pressure.is_held, self.all_dirty) = (true, true);
                self.effects.push(Effect::ActionLimitReached(matter.name()));
            } else if !pressure.is_held {
                pressure.cleared.extend(&waiting);
                self.dirty.extend(waiting);
            } else if is_settled && pressure.disagreeing.is_empty() && now < pressure.held_until {
                self.timers.insert((pressure.held_until, None));
            } else if is_settled && pressure.disagreeing.is_empty() {
                (*pressure, self.all_dirty) = (Pressure::default(), true);
            }
        }
        let faults = self.brake.held().map(|matter| action_limit_reached(matter.name(), limit)).collect();
        self.findings.set(Scope::Brake, faults, now);
    }

    /// Whether each workload has its verdict, without which nobody can be said to agree.
    fn is_settled(&self, matter: Matter) -> bool {
        let resource = match matter {
            Matter::Cpus => Resource::Cpus,
            Matter::Mems => Resource::Mems,
            Matter::Devices => return self.ledger.devices.doubt.is_none() && !self.suspects_a_device(),
        };
        !self.is_in_doubt(resource)
            && self.node.workloads.values().all(|tracked| !tracked.placement(resource).undecided)
    }
}
