//! Cgroups, the programs' maps and the ring buffer. Refusals are decided by `allocguard_abi`.

use std::collections::BTreeMap;
use std::time::Duration;

use allocguard_abi::cpulist::{Masks, Parser, fingerprint};
use allocguard_abi::policy::{Control, SetRule};
use allocguard_core::model::{CgroupId, CpuSet, Outcome, PolicyChange, Time, Workload};
use bytemuck::Zeroable;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writer {
    Systemd,
    Runc,
    Agent,
    Intruder,
}

pub enum Event {
    Created(CgroupId, Box<Workload>),
    Removed(CgroupId),
    Write { at: Time, cgroup: CgroupId, value: CpuSet, writer: Writer, outcome: Outcome },
}

pub struct Cgroup {
    pub workload: Workload,
    pub cpus: CpuSet,
    /// What systemd writes again at a reload.
    pub unit_cpus: CpuSet,
    pub running: bool,
}

/// One agent's programs. They stay when it dies, until the next one has armed its own.
pub struct Programs {
    control: Control,
    masks: Masks,
    rules: BTreeMap<CgroupId, SetRule>,
}

impl Programs {
    pub fn new() -> Self {
        Self { control: Control::zeroed(), masks: Masks::zeroed(), rules: BTreeMap::new() }
    }

    pub fn apply(&mut self, change: PolicyChange, now: Time) {
        match change {
            PolicyChange::Disarm => self.control.lease_end_ns = 0,
            PolicyChange::Arm(generation) => {
                self.control.generation = generation;
                self.control.lease_end_ns = (now + Duration::from_secs(3600)).as_nanos() as u64;
            }
            PolicyChange::Masks { protected, .. } => {
                self.masks.protected[0] = protected.words().first().copied().unwrap_or(0)
            }
            PolicyChange::Workload(cgroup, None) => drop(self.rules.remove(&cgroup)),
            PolicyChange::Workload(cgroup, Some(guard)) => {
                let permitted: Vec<_> =
                    guard.cpus.permitted.iter().map(|set| fingerprint(set.words())).collect();
                self.rules.insert(cgroup, SetRule::new(&permitted, guard.cpus.only_protected));
            }
            PolicyChange::Devices(_) | PolicyChange::Holds(_) => {}
        }
    }

    fn refuses(&self, cgroup: CgroupId, value: &CpuSet, generation: u64, now: Time) -> bool {
        let summary = || {
            Parser::run(value.to_string().as_bytes(), crate::CPUS, &self.masks).unwrap().summary().unwrap()
        };
        self.control.is_armed(generation, now.as_nanos() as u64)
            && self.rules.get(&cgroup).is_some_and(|rule| rule.refuses(summary()))
    }
}

pub struct Kernel {
    seed: u64,
    trace: bool,
    pub now: Time,
    pub generation: u64,
    pub cgroups: BTreeMap<CgroupId, Cgroup>,
    pub programs: Vec<Programs>,
    pub ring: Vec<Event>,
    last_id: u64,
}

impl Kernel {
    pub fn new(seed: u64, now: Time, trace: bool) -> Self {
        Self {
            seed,
            trace,
            now,
            generation: 0,
            cgroups: BTreeMap::new(),
            programs: Vec::new(),
            ring: Vec::new(),
            last_id: 0,
        }
    }

    pub fn note(&self, what: std::fmt::Arguments) {
        if self.trace {
            println!("{:9.3} {what}", self.now.as_secs_f64());
        }
    }

    pub fn create(&mut self, describe: impl FnOnce(CgroupId) -> Workload) -> CgroupId {
        self.last_id += 1;
        let (id, none) = (CgroupId(self.last_id), CpuSet::default());
        let workload = describe(id);
        self.note(format_args!("create {id:?} for {:?}", workload.holder.group));
        self.ring.push(Event::Created(id, workload.clone().into()));
        self.cgroups.insert(id, Cgroup { workload, cpus: none.clone(), unit_cpus: none, running: false });
        id
    }

    pub fn start(&mut self, id: CgroupId) {
        self.note(format_args!("start {id:?}"));
        self.cgroups.get_mut(&id).unwrap().running = true;
    }

    pub fn remove(&mut self, id: CgroupId) {
        self.note(format_args!("remove {id:?}"));
        self.cgroups.remove(&id);
        self.ring.push(Event::Removed(id));
    }

    pub fn cpus(&self, id: CgroupId) -> &CpuSet {
        &self.cgroups[&id].cpus
    }

    /// Returns whether the value was applied.
    pub fn write(&mut self, id: CgroupId, value: &CpuSet, writer: Writer) -> bool {
        self.note(format_args!("{writer:?} writes {value} to {id:?}"));
        let Some(cgroup) = self.cgroups.get_mut(&id) else { return false };
        let refused =
            self.programs.iter().any(|programs| programs.refuses(id, value, self.generation, self.now));
        assert!(
            !refused || matches!(writer, Writer::Intruder | Writer::Agent),
            "seed {}: {writer:?} was refused {value} for {id:?}",
            self.seed
        );
        if writer == Writer::Systemd {
            cgroup.unit_cpus = value.clone();
        }
        if !refused {
            cgroup.cpus = value.clone();
        }
        if writer != Writer::Agent {
            let outcome = if refused { Outcome::Refused } else { Outcome::Done };
            self.ring.push(Event::Write { at: self.now, cgroup: id, value: value.clone(), writer, outcome });
        }
        !refused
    }

    pub fn reload_systemd(&mut self) {
        let units: Vec<_> = self.cgroups.iter().map(|(id, cgroup)| (*id, cgroup.unit_cpus.clone())).collect();
        for (id, cpus) in units.into_iter().filter(|(_, cpus)| !cpus.is_empty()) {
            self.write(id, &cpus, Writer::Systemd);
        }
    }
}
