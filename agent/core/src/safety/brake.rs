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
use crate::model::{AuthorityId, CgroupId, Resource, Time};

const WINDOW: Duration = Duration::from_secs(10);

/// What the brake can hold alone.
pub type LedgerPart = (AuthorityId, Matter);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Matter {
    Cpus,
    Mems,
    Devices,
}

impl Matter {
    pub const ALL: [Self; 3] = [Self::Cpus, Self::Mems, Self::Devices];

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
    /// The workloads that the ledger may be wrong about.
    disagreeing: BTreeSet<CgroupId>,
    /// A repair waits for the end of the tick, so that none of too many is made.
    waiting: BTreeSet<CgroupId>,
    cleared: BTreeSet<CgroupId>,
    is_held: bool,
    /// A refused write leaves the cgroup as the ledger has it, so the orchestrator gets the time to try again.
    held_until: Time,
}

#[derive(Default)]
pub struct Brake {
    pressures: BTreeMap<LedgerPart, Pressure>,
    /// What an earlier run left held. Its finding names no authority, so this is held for each one of the first round.
    carried: Vec<Matter>,
}

impl Brake {
    pub fn holds(&self, part: LedgerPart) -> bool {
        self.pressures.get(&part).is_some_and(|pressure| pressure.is_held)
    }

    /// What is held for any authority.
    pub fn held(&self) -> impl Iterator<Item = Matter> {
        let is_held = |matter: &Matter| {
            self.carried.contains(matter)
                || self.pressures.iter().any(|((_, own), pressure)| own == matter && pressure.is_held)
        };
        Matter::ALL.into_iter().filter(is_held)
    }

    pub fn disagrees(&mut self, part: LedgerPart, cgroup: CgroupId) {
        self.pressures.entry(part).or_default().disagreeing.insert(cgroup);
    }

    pub fn agrees(&mut self, matter: Matter, cgroup: CgroupId) {
        for (_, pressure) in self.pressures.iter_mut().filter(|((_, own), _)| *own == matter) {
            pressure.disagreeing.remove(&cgroup);
            pressure.cleared.remove(&cgroup);
        }
    }

    pub fn forget(&mut self, cgroup: CgroupId) {
        Matter::ALL.into_iter().for_each(|matter| self.agrees(matter, cgroup));
    }

    /// Whether a repair that counts may be made now. If it may later, the workload is judged again.
    pub fn admits(&mut self, part: LedgerPart, cgroup: CgroupId, now: Time) -> bool {
        let pressure = self.pressures.entry(part).or_default();
        pressure.disagreeing.insert(cgroup);
        if !pressure.is_held && !pressure.cleared.contains(&cgroup) {
            pressure.counted.insert(cgroup, now);
            pressure.waiting.insert(cgroup);
        }
        !pressure.is_held && pressure.cleared.contains(&cgroup)
    }

    pub fn count_refusal(&mut self, part: LedgerPart, cgroup: CgroupId, now: Time, retry_by: Time) {
        let pressure = self.pressures.entry(part).or_default();
        pressure.counted.insert(cgroup, now);
        pressure.held_until = retry_by;
    }

    /// Goes on holding the matter of this name.
    pub(super) fn carry(&mut self, name: &str) {
        self.carried.extend(Matter::ALL.into_iter().filter(|matter| matter.name() == name));
    }

    /// Call this with each ledger that is read.
    pub fn meet(&mut self, authority: AuthorityId) {
        for matter in &self.carried {
            self.pressures.entry((authority, *matter)).or_default().is_held = true;
        }
    }

    /// The operator says that the ledger is right. Returns whether anything was held.
    pub fn release(&mut self) -> bool {
        let was_held = self.held().next().is_some();
        self.carried.clear();
        for pressure in self.pressures.values_mut().filter(|pressure| pressure.is_held) {
            *pressure =
                Pressure { cleared: std::mem::take(&mut pressure.disagreeing), ..Pressure::default() };
        }
        was_held
    }

    /// Pulls or releases the brake. Nobody can be said to agree until a part `is_settled`, with a verdict on each workload.
    pub fn judge(out: &mut Decisions, limit: usize, now: Time, is_settled: impl Fn(LedgerPart) -> bool) {
        let Decisions { safety, worklist, effects, findings } = out;
        safety.brake.carried.clear();
        for (part @ (_, matter), pressure) in &mut safety.brake.pressures {
            pressure.counted.retain(|_, at| now < *at + WINDOW);
            let waiting = std::mem::take(&mut pressure.waiting);
            let all_agree = pressure.is_held && pressure.disagreeing.is_empty() && is_settled(*part);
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
