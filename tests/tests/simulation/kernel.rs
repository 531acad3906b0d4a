//! Cgroups, the programs' maps and the ring buffer. Refusals of writes are decided by `allocguard_abi`.

use std::collections::BTreeMap;
use std::time::Duration;

use allocguard_abi::cpulist::{Masks, Parser, fingerprint};
use allocguard_abi::policy::{Control, Permit, SetRule};
use allocguard_core::engine::Input;
use allocguard_core::model::{
    CgroupId, CpuGuard, CpuSet, CpusetFile, DeviceGuard, DeviceNumber, Guard, Outcome, PolicyChange, PoolId,
    SetGuard, Time, Workload,
};
use bytemuck::Zeroable;

use crate::Dice;
use crate::world::{CPUS, online_cpus};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writer {
    Systemd,
    Runtime,
    Nomad,
    Agent,
    Intruder,
}

pub enum Event {
    Created(CgroupId),
    Started(CgroupId),
    Removed(CgroupId),
    Write {
        at: Time,
        cgroup: CgroupId,
        value: CpuSet,
        previous: CpuSet,
        writer: Writer,
        is_outer: bool,
        outcome: Outcome,
    },
    Open {
        at: Time,
        cgroup: CgroupId,
        device: DeviceNumber,
        outcome: Outcome,
    },
}

pub struct Cgroup {
    pub workload: Workload,
    pub cpus: CpuSet,
    /// In crun's child.
    pub leaf: Option<CpuSet>,
    /// It has taken its CPUs from all others, as CRI-O has it do.
    pub is_partition: bool,
    /// What systemd writes again at a reload.
    pub unit_cpus: CpuSet,
    pub running: bool,
}

/// One agent's programs. They stay when it dies, until the next one has armed its own.
pub struct Programs {
    control: Control,
    masks: Masks,
    lenient_masks: Masks,
    /// The version of the ledger's folder that the witnesses were shown.
    pub witnessed: u64,
    guards: BTreeMap<CgroupId, Guard>,
    pools: BTreeMap<PoolId, SetGuard>,
    devices: BTreeMap<DeviceNumber, bool>,
    /// An update has failed, and the maps have not been reset since.
    is_broken: bool,
}

impl Programs {
    pub fn new() -> Self {
        Self {
            control: Control::zeroed(),
            masks: Masks::zeroed(),
            lenient_masks: Masks::zeroed(),
            witnessed: 0,
            guards: BTreeMap::new(),
            pools: BTreeMap::new(),
            devices: BTreeMap::new(),
            is_broken: false,
        }
    }

    fn apply(&mut self, change: PolicyChange, now: Time) {
        match change {
            PolicyChange::Reset => {
                *self = Self { witnessed: self.witnessed, masks: self.masks, ..Self::new() }
            }
            PolicyChange::Arm(_) if self.is_broken => {}
            PolicyChange::Disarm => self.control.lease_end_ns = 0,
            PolicyChange::Arm(generation) => {
                self.control.generation = generation;
                self.control.lease_end_ns = (now + Duration::from_secs(3600)).as_nanos() as u64;
            }
            PolicyChange::Masks(masks) => {
                self.masks.protected[0] = masks.protected.words().first().copied().unwrap_or(0);
                self.lenient_masks.protected[0] = masks.lenient.words().first().copied().unwrap_or(0);
            }
            PolicyChange::Workload(cgroup, None) => drop(self.guards.remove(&cgroup)),
            PolicyChange::Workload(cgroup, Some(guard)) => drop(self.guards.insert(cgroup, guard)),
            PolicyChange::Pool(id, None) => drop(self.pools.remove(&id)),
            PolicyChange::Pool(id, Some(guard)) => drop(self.pools.insert(id, guard)),
            PolicyChange::Devices(devices) => self.devices = devices,
            PolicyChange::Holds(_) => {}
        }
    }

    fn refuses(&self, cgroup: CgroupId, value: &CpuSet, writer: Writer, kernel: &Kernel) -> bool {
        let now = nanoseconds(kernel.now);
        let by_rule = |rule: &SetRule| {
            let masks = if rule.is_lenient(now) { &self.lenient_masks } else { &self.masks };
            let value = Parser::run(value.to_string().as_bytes(), CPUS, masks).unwrap().summary().unwrap();
            let is_authoritys = matches!(writer, Writer::Systemd | Writer::Runtime | Writer::Nomad);
            rule.refuses(value, now) && !(is_authoritys && rule.spares_orchestrator(value, now))
        };
        self.is_current(kernel) && self.cpu_guard(cgroup).is_some_and(|guard| by_rule(&rule(guard)))
    }

    /// Each workload's guard, with its pool's in place of a reference to that.
    pub fn guards(&self) -> Vec<Guard> {
        let whole = |(cgroup, guard): (&CgroupId, &Guard)| Guard {
            cpus: CpuGuard::Own(self.cpu_guard(*cgroup).cloned().unwrap_or_default()),
            ..guard.clone()
        };
        self.guards.iter().filter(|_| !self.is_broken).map(whole).collect()
    }

    fn cpu_guard(&self, cgroup: CgroupId) -> Option<&SetGuard> {
        match &self.guards.get(&cgroup)?.cpus {
            CpuGuard::Own(guard) => Some(guard),
            CpuGuard::Pool(id) => self.pools.get(id),
        }
    }

    fn refuses_open(&self, cgroup: CgroupId, device: DeviceNumber, kernel: &Kernel) -> bool {
        let is_foreign =
            |guard: &Guard| guard.devices != DeviceGuard::Off && !guard.granted.contains(&device);
        self.is_current(kernel)
            && self.devices.get(&device) == Some(&true)
            && self.guards.get(&cgroup).is_some_and(is_foreign)
    }

    fn is_current(&self, kernel: &Kernel) -> bool {
        self.control.is_armed(kernel.generation, nanoseconds(kernel.now))
            && self.witnessed == kernel.ledger_version
    }
}

fn nanoseconds(time: Time) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn rule(guard: &SetGuard) -> SetRule {
    let permit = |(set, until): (&CpuSet, &Time)| Permit {
        fingerprint: fingerprint(set.words()),
        until_ns: nanoseconds(*until),
    };
    let mut rule = SetRule::new(&Vec::from_iter(guard.permitted.iter().map(permit)), guard.only_protected);
    rule.stored = guard.stored.as_ref().map_or(rule.stored, |set| permit((set, &Time::MAX)));
    [rule.spared_until_ns, rule.lenient_until_ns] =
        [guard.spared_until, guard.lenient_until].map(nanoseconds);
    rule
}

/// What sets one kind of node apart.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub has_crun: bool,
    pub has_partitions: bool,
    /// It skips one hook in four.
    pub is_preemptible: bool,
    /// It is patrolled, as a node with many workloads is.
    pub is_large: bool,
    pub has_nomad: bool,
}

pub struct Kernel {
    pub seed: u64,
    trace: bool,
    pub now: Time,
    pub traits: Traits,
    skips: Dice,
    pub generation: u64,
    pub ledger_version: u64,
    pub has_skipped_a_write: bool,
    pub has_skipped_a_start: bool,
    pub fails_next_update: bool,
    /// The CPUs of a partition that is nobody's workload.
    pub foreign_partition: CpuSet,
    pub cgroups: BTreeMap<CgroupId, Cgroup>,
    pub programs: Vec<Programs>,
    pub ring: Vec<Event>,
    last_id: u64,
}

impl Kernel {
    pub fn new(seed: u64, now: Time, traits: Traits, trace: bool) -> Self {
        Self {
            seed,
            trace,
            now,
            traits,
            skips: Dice(seed),
            generation: 0,
            ledger_version: 0,
            has_skipped_a_write: false,
            has_skipped_a_start: false,
            fails_next_update: false,
            foreign_partition: CpuSet::default(),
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
        self.ring.push(Event::Created(id));
        let leaf = self.traits.has_crun.then(CpuSet::default);
        self.cgroups.insert(
            id,
            Cgroup {
                workload,
                cpus: none.clone(),
                leaf,
                is_partition: false,
                unit_cpus: none,
                running: false,
            },
        );
        id
    }

    pub fn start(&mut self, id: CgroupId, is_exclusive: bool) {
        self.note(format_args!("start {id:?}"));
        let cgroup = self.cgroups.get_mut(&id).unwrap();
        (cgroup.running, cgroup.is_partition) = (true, is_exclusive && self.traits.has_partitions);
        match self.skips_a_hook() {
            true => self.has_skipped_a_start = true,
            false => self.ring.push(Event::Started(id)),
        }
    }

    pub fn remove(&mut self, id: CgroupId) {
        self.note(format_args!("remove {id:?}"));
        self.cgroups.remove(&id);
        self.ring.push(Event::Removed(id));
    }

    fn skips_a_hook(&mut self) -> bool {
        self.traits.is_preemptible && self.skips.below(4) == 0
    }

    /// A save, whether or not it succeeds, or the kubelet's start.
    pub fn touch_ledger(&mut self) {
        self.ledger_version += 1;
        self.generation += u64::from(!self.skips_a_hook());
    }

    /// Returns the generation to arm for.
    pub fn show_witnesses(&mut self) -> u64 {
        let programs = self.programs.last_mut().unwrap();
        self.generation +=
            u64::from(std::mem::replace(&mut programs.witnessed, self.ledger_version) != self.ledger_version);
        self.generation
    }

    /// Changes the newest programs' maps. Returns what the agent's side would tell the engine.
    pub fn apply(&mut self, change: PolicyChange) -> Option<Input> {
        let programs = self.programs.last_mut().unwrap();
        match std::mem::take(&mut self.fails_next_update) {
            true => (programs.is_broken, programs.control.lease_end_ns) = (true, 0),
            false => programs.apply(change, self.now),
        }
        programs.is_broken.then_some(Input::PolicyFailed)
    }

    /// Returns whether the open was let through.
    pub fn open(&mut self, cgroup: CgroupId, device: DeviceNumber) -> bool {
        self.note(format_args!("{cgroup:?} opens {device}"));
        let is_refused = self.programs.iter().any(|programs| programs.refuses_open(cgroup, device, self));
        if self.programs.last().is_some_and(|programs| programs.devices.contains_key(&device)) {
            let outcome = if is_refused { Outcome::Refused } else { Outcome::Done };
            self.ring.push(Event::Open { at: self.now, cgroup, device, outcome });
        }
        !is_refused
    }

    /// The CPUs that partitions have taken, apart from this cgroup's own.
    pub fn partitions(&self, apart_from: Option<CgroupId>) -> CpuSet {
        let partitions =
            self.cgroups.iter().filter(|(id, cgroup)| Some(**id) != apart_from && cgroup.is_partition);
        CpuSet::union_of(partitions.map(|(id, _)| self.cpus(*id)).chain([&self.foreign_partition]))
    }

    /// The innermost value.
    pub fn cpus(&self, id: CgroupId) -> &CpuSet {
        let cgroup = &self.cgroups[&id];
        cgroup.leaf.as_ref().filter(|leaf| !leaf.is_empty()).unwrap_or(&cgroup.cpus)
    }

    pub fn file(&self, id: CgroupId) -> CpusetFile {
        let taken = self.partitions(Some(id));
        let within = |above: CpuSet, own: &CpuSet| if above.intersects(own) { &above & own } else { above };
        let cgroup = &self.cgroups[&id];
        let effective = cgroup.leaf.iter().fold(within(&online_cpus() - &taken, &cgroup.cpus), within);
        let has_both = cgroup.leaf.as_ref().is_some_and(|leaf| !leaf.is_empty()) && !cgroup.cpus.is_empty();
        CpusetFile {
            outer: has_both.then(|| cgroup.cpus.clone()),
            ..CpusetFile::new(self.cpus(id).clone(), effective)
        }
    }

    /// systemd writes the workload's own cgroup, and the others the innermost. Returns whether the value was applied.
    pub fn write(&mut self, id: CgroupId, value: &CpuSet, writer: Writer) -> bool {
        self.write_to(id, writer == Writer::Systemd, value, writer)
    }

    pub fn write_to(&mut self, id: CgroupId, to_own: bool, value: &CpuSet, writer: Writer) -> bool {
        self.note(format_args!("{writer:?} writes {value} to {id:?}, to its own cgroup: {to_own}"));
        let refused = self.programs.iter().any(|programs| programs.refuses(id, value, writer, self));
        let is_skipped = self.skips_a_hook();
        let Some(cgroup) = self.cgroups.get_mut(&id) else { return false };
        assert!(
            !refused || matches!(writer, Writer::Intruder | Writer::Agent),
            "seed {}: {writer:?} was refused {value} for {id:?}",
            self.seed
        );
        if writer == Writer::Systemd {
            cgroup.unit_cpus = value.clone();
        }
        let is_outer = to_own && cgroup.leaf.is_some();
        let file = cgroup.leaf.as_mut().filter(|_| !to_own).unwrap_or(&mut cgroup.cpus);
        let previous = file.clone();
        if !refused {
            *file = value.clone();
        }
        let outcome = if refused { Outcome::Refused } else { Outcome::Done };
        match writer {
            Writer::Agent => {}
            _ if is_skipped && !refused => self.has_skipped_a_write = true,
            _ => self.ring.push(Event::Write {
                at: self.now,
                cgroup: id,
                value: value.clone(),
                previous,
                writer,
                is_outer,
                outcome,
            }),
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
