//! The brake, for when allocguard itself may be wrong.
//!
//! If the ledger disagrees with the orchestrator's own writes, or with cgroups that nobody has touched, and does so
//! for many workloads at once, the ledger is the likelier fault. An outsider's writes are no such sign, and never count.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::ledger::rules::action_limit_reached;
use crate::messages::Effect;
use crate::model::{CgroupId, Resource, Time};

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

    /// Holds the matter of this name.
    pub(super) fn hold(&mut self, name: &str) {
        for matter in Matter::ALL.into_iter().filter(|matter| matter.name() == name) {
            self.of(matter).is_held = true;
        }
    }

    /// The operator says that the ledger is right. Returns whether anything was held.
    pub fn release(&mut self) -> bool {
        let was_held = self.held().next().is_some();
        for pressure in self.0.iter_mut().filter(|pressure| pressure.is_held) {
            *pressure =
                Pressure { cleared: std::mem::take(&mut pressure.disagreeing), ..Pressure::default() };
        }
        was_held
    }

    /// Pulls or releases the brake. Nobody can be said to agree until a matter `is_settled`, with a verdict on each workload.
    pub fn judge(out: &mut Decisions, limit: usize, now: Time, is_settled: impl Fn(Matter) -> bool) {
        let Decisions { safety, worklist, effects, findings } = out;
        for matter in Matter::ALL {
            let pressure = safety.brake.of(matter);
            pressure.counted.retain(|_, at| now < *at + WINDOW);
            let waiting = std::mem::take(&mut pressure.waiting);
            let all_agree = pressure.is_held && pressure.disagreeing.is_empty() && is_settled(matter);
            if !pressure.is_held && pressure.counted.len() > limit {
                pressure.is_held = true;
                worklist.add_node();
                effects.push(Effect::ActionLimitReached(matter.name()));
            } else if !pressure.is_held {
                pressure.cleared.extend(&waiting);
                waiting.into_iter().for_each(|cgroup| worklist.add(cgroup));
            } else if all_agree && now < pressure.held_until {
                worklist.add_node_at(pressure.held_until);
            } else if all_agree {
                *pressure = Pressure::default();
                worklist.add_node();
            }
        }
        let faults = safety.brake.held().map(|matter| action_limit_reached(matter.name(), limit)).collect();
        findings.set(Scope::Brake, faults, now);
    }
}
