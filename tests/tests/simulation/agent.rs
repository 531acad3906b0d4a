//! The shipped rounds on the simulated node. The rest of the world can move at each point where the agent does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use allocguard_core::engine::{Effect, Input, Settings};
use allocguard_core::model::{
    Actor, AuthorityId, CgroupId, CgroupState, CpuSet, CpusetWrite, DeviceOpen, Finding, Origin, Resource,
    Time,
};
use allocguard_core::rounds::{Baseline, Batch, Look, Node, Pace, Reading, Rounds};

use crate::authorities::{KUBELET, KubeletReader, NOMAD};
use crate::kernel::{Event, Programs, Writer};
use crate::world::{World, online_cpus};

/// What outlasts a crash.
#[derive(Default)]
pub struct Disk {
    narrowed: Vec<(CgroupId, CpuSet)>,
    pub findings: Vec<Finding>,
}

/// What the agent's I/O side remembers.
#[derive(Default)]
struct Readers {
    /// Each known workload, with its effective CPUs as they were last read.
    workloads: BTreeMap<CgroupId, CpuSet>,
    /// The version of the ledger's folder at the last baseline.
    watched: u64,
    /// The CPUs that were in partitions at the last look.
    partitions: CpuSet,
    kubelet: KubeletReader,
    /// The ring buffer wakes its reader once, and not again until that has emptied it.
    was_woken: bool,
    /// Nothing else happens between its system calls.
    is_alone: bool,
}

pub struct Agent {
    rounds: Rounds,
    readers: Readers,
    is_starting: bool,
}

struct Host<'a> {
    world: &'a mut World,
    readers: &'a mut Readers,
}

impl Agent {
    pub fn start(settings: Settings, world: &mut World) -> Self {
        world.kernel.note(format_args!("the agent starts"));
        (world.is_agent_dead, world.kubelet.owes_an_answer) = (false, true);
        world.kernel.programs.push(Programs::new());
        world.kernel.ring.clear();
        let mut rounds = Rounds::new(settings);
        rounds.is_patient = true;
        rounds.inherited =
            world.disk.narrowed.iter().map(|(id, cpus)| Input::Narrowed(*id, cpus.clone())).collect();
        let readers = Readers { kubelet: KubeletReader::new(&world.kubelet), ..Readers::default() };
        Self { rounds, readers, is_starting: true }
    }

    /// When it next makes a round, as the daemon's loop would.
    pub fn next_round(&mut self, world: &mut World) -> Time {
        let has_news = std::mem::take(&mut world.nomad.has_news);
        if has_news {
            self.rounds.request_ledger_now();
        }
        let has_events = !self.readers.was_woken && !world.kernel.ring.is_empty();
        match world.kubelet.has_answered() || has_events || has_news {
            true => Time::ZERO,
            false => self.rounds.next_round(&mut Host { world, readers: &mut self.readers }),
        }
    }

    pub fn round(&mut self, world: &mut World) {
        self.readers.was_woken |= !world.kernel.ring.is_empty();
        let Ok(()) = self.rounds.round(&mut Host { world, readers: &mut self.readers });
        if self.is_starting && !self.rounds.is_waiting() && !world.is_agent_dead {
            (self.is_starting, self.rounds.is_patient) = (false, false);
            world.kernel.programs.drain(..world.kernel.programs.len() - 1);
        }
    }
}

impl Host<'_> {
    /// Judging the workloads that are at rest must change nothing.
    fn expect_no_verdict_was_left_out(&mut self, rounds: &mut Rounds) {
        self.readers.is_alone = true;
        let all: Vec<_> =
            self.readers.workloads.keys().map(|id| Input::Descriptors(*id, Vec::new())).collect();
        let mut outcome_of = |inputs: Vec<Input>| {
            rounds.feed(self, inputs);
            (0..8).for_each(|_| rounds.feed(self, [Input::Tick]));
            let World { kernel, disk, .. } = &self.world;
            let guards = kernel.programs.last().map(Programs::guards);
            let cpus: Vec<_> = kernel.cgroups.values().map(|cgroup| cgroup.cpus.clone()).collect();
            (guards, cpus, disk.findings.len(), rounds.engine.undecided())
        };
        // This has the node judged, and the second has each workload judged.
        let before = outcome_of(vec![Input::Disarmed(false)]);
        let after = outcome_of([all, vec![Input::Disarmed(false)]].concat());
        assert_eq!(before, after, "seed {}: a workload at rest needed a verdict", self.world.kernel.seed);
        self.readers.is_alone = false;
    }

    fn add(&mut self, id: CgroupId, batch: &mut Batch) {
        if let Some(cgroup) =
            self.world.kernel.cgroups.get(&id).filter(|_| !self.readers.workloads.contains_key(&id))
        {
            self.readers.workloads.insert(id, CpuSet::default());
            batch.inputs.push(Input::Workload(id, cgroup.workload.clone().into()));
            batch.touched.insert(id);
        }
    }

    fn remove(&mut self, id: CgroupId, batch: &mut Batch) {
        batch.inputs.extend(self.readers.workloads.remove(&id).map(|_| Input::Gone(id)));
    }

    fn take_in(&mut self, event: Event, batch: &mut Batch) {
        let known = |id| Some(id).filter(|id| self.readers.workloads.contains_key(id));
        match event {
            Event::Created(id) => self.add(id, batch),
            Event::Started(id) => batch.touched.extend(known(id)),
            Event::Removed(id) => self.remove(id, batch),
            Event::Open { at, cgroup, device, outcome } => {
                let open = DeviceOpen {
                    is_past_judging: false,
                    at,
                    workload: known(cgroup),
                    device,
                    outcome,
                    is_filtered: false,
                    actor: Actor::default(),
                };
                batch.inputs.push(Input::Open(open));
            }
            Event::Write { at, cgroup, value, previous, writer, is_outer, outcome } => {
                let origin = match writer {
                    Writer::Runtime | Writer::Nomad => Origin::Orchestrator,
                    Writer::Systemd => Origin::Runtime,
                    Writer::Agent | Writer::Intruder => Origin::Stranger,
                };
                let name = format!("{writer:?}");
                let actor = Actor { executable: name.as_str().into(), name: name.into(), ..Actor::default() };
                let (cgroup_path, text, value, workload) =
                    (String::new(), String::new(), Some(value), known(cgroup));
                let resource = Resource::Cpus;
                batch.touched.extend(workload);
                let write = CpusetWrite {
                    repeat: None,
                    at,
                    cgroup,
                    cgroup_path,
                    workload,
                    resource,
                    text,
                    value,
                    outcome,
                    actor,
                    origin,
                    is_outer,
                    previous: Some(previous),
                    is_near_workloads: false,
                    is_past_judging: false,
                };
                batch.inputs.push(Input::Write(write.into()));
            }
        }
    }
}

impl Node for Host<'_> {
    type Error = Infallible;

    fn now(&self) -> Time {
        self.world.kernel.now
    }

    fn next_due(&self) -> Option<Time> {
        None
    }

    fn take_losses(&mut self) -> bool {
        std::mem::take(&mut self.world.kernel.has_skipped_a_write)
    }

    fn has_events(&mut self) -> bool {
        !self.world.kernel.ring.is_empty()
    }

    fn take_events(&mut self, _rounds: &mut Rounds, batch: &mut Batch) {
        self.world.interleave();
        self.readers.was_woken = false;
        std::mem::take(&mut self.world.kernel.ring).into_iter().for_each(|event| self.take_in(event, batch));
    }

    fn allows_patrol(&mut self, rounds: &mut Rounds) -> bool {
        if std::mem::take(&mut self.world.kernel.has_skipped_a_start) {
            rounds.scan_next();
        }
        let partitions = self.world.kernel.partitions(None);
        std::mem::replace(&mut self.readers.partitions, partitions) == self.readers.partitions
            && self.world.kernel.traits.is_large
    }

    fn scan_cgroups(&mut self, batch: &mut Batch) -> Result<BTreeSet<CgroupId>, Infallible> {
        self.world.interleave();
        let present = BTreeSet::from_iter(self.world.kernel.cgroups.keys().copied());
        let known = BTreeSet::from_iter(self.readers.workloads.keys().copied());
        known.difference(&present).for_each(|id| self.remove(*id, batch));
        present.iter().for_each(|id| self.add(*id, batch));
        Ok(present)
    }

    fn glance_at(&mut self, _rounds: &mut Rounds, workloads: &[CgroupId]) -> BTreeSet<CgroupId> {
        let kernel = &self.world.kernel;
        let effective = |id: &CgroupId| kernel.cgroups.contains_key(id).then(|| kernel.file(*id).effective);
        workloads
            .iter()
            .copied()
            .filter(|id| effective(id).as_ref() != self.readers.workloads.get(id))
            .collect()
    }

    fn observe(&mut self, cgroup: CgroupId, _is_thorough: bool) -> Option<CgroupState> {
        self.world.interleave();
        let kernel = &self.world.kernel;
        let (running, cpus) = (kernel.cgroups.get(&cgroup)?.running, kernel.file(cgroup));
        self.readers.workloads.get_mut(&cgroup)?.clone_from(&cpus.effective);
        Some(CgroupState { at: kernel.now, running, cpus, ..CgroupState::default() })
    }

    fn read_machine(&mut self, _look: Look) -> Vec<Input> {
        vec![Input::Online(online_cpus())]
    }

    fn names_by_ledger(&self) -> bool {
        self.world.kernel.traits.has_nomad
    }

    fn has_new_names(&mut self) -> bool {
        false
    }

    fn has_ledger_changed(&mut self) -> bool {
        self.readers.watched != self.world.kernel.ledger_version
    }

    fn finds_ledger_changed(&mut self) -> bool {
        self.world.kernel.programs.last().unwrap().witnessed != self.world.kernel.ledger_version
    }

    fn take_baseline(&mut self) -> Baseline {
        self.world.interleave();
        let generation = (!self.world.is_agent_dead).then(|| self.world.kernel.show_witnesses());
        self.world.interleave();
        let has_changed = self.has_ledger_changed();
        self.readers.watched = self.world.kernel.ledger_version;
        let authorities =
            [KUBELET].into_iter().chain(self.world.kernel.traits.has_nomad.then_some(NOMAD)).collect();
        Baseline { authorities, generation, has_failed: false, has_changed }
    }

    fn ask(&mut self, authority: AuthorityId) {
        if authority == KUBELET {
            self.world.interleave();
            self.readers.kubelet.ask(&mut self.world.kubelet, self.world.kernel.now);
            self.world.interleave();
        }
    }

    fn ask_again(&mut self, authority: AuthorityId) {
        if authority == KUBELET {
            self.world.kubelet.ask(self.world.kernel.now);
        }
    }

    fn is_asking(&mut self, authority: AuthorityId) -> bool {
        authority == KUBELET && self.world.kubelet.is_asked()
    }

    fn read(&mut self, authority: AuthorityId, _pace: Pace) -> Reading {
        let is_steady = !self.has_ledger_changed();
        let World { kernel, kubelet, nomad, .. } = self.world;
        let reading = if authority == KUBELET {
            self.readers.kubelet.read(kubelet, is_steady, kernel.now)
        } else {
            nomad.reading()
        };
        kernel.note(format_args!("the agent reads {:?}, vouched: {}", reading.ledger.cpus, reading.vouched));
        reading
    }

    fn is_as_last_read(&mut self, authority: AuthorityId) -> bool {
        authority == NOMAD || self.readers.kubelet.is_as_last_read(&mut self.world.kubelet)
    }

    fn before_verdicts(&mut self, _rounds: &mut Rounds, _batch: &Batch) {
        self.world.interleave();
    }

    fn after_verdicts(&mut self, rounds: &mut Rounds, _batch: &Batch) {
        // This ends every rest, so most schedules go without it.
        if self.world.kernel.seed.is_multiple_of(4) && self.world.dice.below(4) == 0 {
            self.expect_no_verdict_was_left_out(rounds);
        }
    }

    fn carry_out(&mut self, _rounds: &mut Rounds, effect: Effect) -> Option<Input> {
        // The ledger was checked just before a write, and can still change under it.
        if matches!(effect, Effect::Policy(_) | Effect::Write { .. }) && !self.readers.is_alone {
            self.world.interleave();
        }
        let World { kernel, nomad, disk, is_agent_dead: false, .. } = self.world else { return None };
        if !matches!(effect, Effect::Event(_)) {
            kernel.note(format_args!("the agent does {effect:?}"));
        }
        match effect {
            Effect::Finding(finding) => disk.findings.push(*finding),
            Effect::ReadApi(_) => nomad.is_read_wanted = true,
            Effect::Policy(change) => return kernel.apply(change),
            Effect::Write { cgroup, resource, value, .. } => {
                let is_written = [true, false]
                    .into_iter()
                    .all(|to_own| kernel.write_to(cgroup, to_own, &value, Writer::Agent));
                let state = is_written.then(|| self.observe(cgroup, false)).flatten();
                return Some(Input::Wrote { cgroup, resource, state, obstacle: None });
            }
            _ => {}
        }
        None
    }

    fn has_saved_narrowing(&self, cgroup: CgroupId, cpus: &CpuSet) -> bool {
        self.world.disk.narrowed.iter().rfind(|(id, _)| *id == cgroup).is_some_and(|(_, saved)| saved == cpus)
    }

    fn save_narrowings(&mut self, narrowings: &mut dyn Iterator<Item = (CgroupId, &CpuSet)>) {
        if !self.world.is_agent_dead {
            self.world.disk.narrowed = narrowings.map(|(id, cpus)| (id, cpus.clone())).collect();
        }
    }
}
