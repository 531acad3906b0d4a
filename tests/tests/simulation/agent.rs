//! The agent's rounds around the real engine, cut at each point where the real one makes a system call.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use allocguard_core::engine::{Effect, Engine, Input, Settings};
use allocguard_core::model::{
    Actor, CgroupId, CgroupState, CpuLedger, CpuSet, CpusetWrite, Doubt, Finding, Ledger, Mode, Modes,
    Origin, Part, Resource, Roster, Time,
};

use crate::all_cpus;
use crate::kernel::{Event, Kernel, Programs, Writer};
use crate::kubelet::{Kubelet, PERIOD};

const RESTART: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Load,
    Drain,
    Observe,
    NoteGeneration,
    ReadLedger,
    Act,
}

pub struct Agent {
    settings: Settings,
    engine: Engine,
    phase: Phase,
    paused_until: Time,
    inputs: Vec<Input>,
    effects: VecDeque<Effect>,
    generation: (u64, Time),
    /// The last ledger, and the kubelet's count of saves at the time.
    last: Option<(CpuLedger, u64)>,
    /// Kept on disk, so it survives a crash.
    narrowed: BTreeMap<CgroupId, CpuSet>,
    failed_saves: u64,
    disagreed: bool,
    is_first_round: bool,
    pub findings: Vec<Finding>,
}

fn state_of(kernel: &Kernel, id: CgroupId) -> Option<CgroupState> {
    let cgroup = kernel.cgroups.get(&id)?;
    let cpus = kernel.file(id);
    Some(CgroupState { at: kernel.now, running: cgroup.running, cpus, ..CgroupState::default() })
}

impl Agent {
    pub fn new(mode: Mode, narrow_early: bool) -> Self {
        let settings = Settings {
            modes: Modes { default: mode, overrides: Vec::new() },
            narrow_early,
            // Two workloads would pull the brake, if anything here counted towards it.
            action_limit: 1,
            ..Settings::default()
        };
        Self {
            engine: Engine::new(settings.clone()),
            settings,
            phase: Phase::Load,
            paused_until: Time::ZERO,
            inputs: Vec::new(),
            effects: VecDeque::new(),
            generation: (0, Time::ZERO),
            last: None,
            narrowed: BTreeMap::new(),
            failed_saves: 0,
            disagreed: false,
            is_first_round: true,
            findings: Vec::new(),
        }
    }

    pub fn crash(&mut self, now: Time) {
        let fresh = Self::new(self.settings.modes.default, self.settings.narrow_early);
        let dead = std::mem::replace(self, fresh);
        (self.narrowed, self.findings, self.paused_until) = (dead.narrowed, dead.findings, now + RESTART);
    }

    pub fn stall(&mut self, until: Time) {
        self.paused_until = until;
    }

    pub fn finish_rounds(&mut self, kernel: &mut Kernel, kubelet: &Kubelet) {
        for _ in 0..2 {
            kernel.now += Duration::from_millis(1);
            self.step(kernel, kubelet);
            while self.phase != Phase::Drain {
                self.step(kernel, kubelet);
            }
        }
    }

    pub fn step(&mut self, kernel: &mut Kernel, kubelet: &Kubelet) {
        if kernel.now < self.paused_until {
            return;
        }
        self.phase = match self.phase {
            Phase::Load => {
                kernel.note(format_args!("the agent starts"));
                kernel.programs.push(Programs::new());
                kernel.ring.clear();
                self.failed_saves = kubelet.failed_saves;
                self.inputs = kernel
                    .cgroups
                    .iter()
                    .map(|(id, cgroup)| Input::Workload(*id, cgroup.workload.clone().into()))
                    .collect();
                self.inputs.extend(self.narrowed.iter().map(|(id, cpus)| Input::Narrowed(*id, cpus.clone())));
                self.feed(Input::Online(all_cpus()), kernel);
                Phase::Drain
            }
            Phase::Drain => {
                self.inputs.extend(kernel.ring.drain(..).filter_map(input_for));
                self.inputs.push(Input::CaughtUp(kernel.now));
                Phase::Observe
            }
            Phase::Observe => {
                self.inputs.extend(
                    kernel.cgroups.keys().filter_map(|id| Some(Input::Observed(*id, state_of(kernel, *id)?))),
                );
                Phase::NoteGeneration
            }
            Phase::NoteGeneration => {
                self.generation = (kernel.show_witnesses(), kernel.now);
                Phase::ReadLedger
            }
            Phase::ReadLedger => {
                let ledger = Input::Ledger(self.read_ledger(kubelet, kernel.now).into());
                let confirmed =
                    Input::Confirmed { at: self.generation.1, generation: Some(self.generation.0) };
                kernel.note(format_args!("the agent reads {:?}", self.last));
                for input in [ledger, confirmed]
                    .into_iter()
                    .chain(std::mem::take(&mut self.inputs))
                    .chain([Input::Tick])
                {
                    self.feed(input, kernel);
                }
                Phase::Act
            }
            Phase::Act => self.act(kernel, kubelet),
        };
    }

    fn feed(&mut self, input: Input, kernel: &Kernel) {
        for effect in self.engine.step(input, kernel.now) {
            match effect {
                Effect::Finding(finding) => self.findings.push(*finding),
                Effect::Policy(_) | Effect::Write { .. } => self.effects.push_back(effect),
                _ => {}
            }
        }
    }

    fn act(&mut self, kernel: &mut Kernel, kubelet: &Kubelet) -> Phase {
        let Some(effect) = self.effects.pop_front() else {
            self.narrowed = self.engine.narrowed().map(|(id, cpus)| (id, cpus.clone())).collect();
            if std::mem::take(&mut self.is_first_round) {
                kernel.programs.drain(..kernel.programs.len() - 1);
            }
            return Phase::Drain;
        };
        kernel.note(format_args!("the agent does {effect:?}"));
        match effect {
            Effect::Policy(change) => kernel.programs.last_mut().unwrap().apply(change, kernel.now),
            Effect::Write { cgroup, resource, .. }
                if self.last.as_ref().is_some_and(|(_, saves)| *saves != kubelet.saves) =>
            {
                self.feed(Input::NotWritten(cgroup, resource), kernel);
            }
            Effect::Write { cgroup, resource, value, .. } => {
                self.narrowed.insert(cgroup, value.clone());
                let is_written = [true, false]
                    .into_iter()
                    .all(|to_own| kernel.write_to(cgroup, to_own, &value, Writer::Agent));
                let state = is_written.then(|| state_of(kernel, cgroup)).flatten();
                self.feed(Input::Wrote { cgroup, resource, state, obstacle: None }, kernel);
            }
            _ => {}
        }
        Phase::Act
    }

    /// What the kubelet source makes of the file and of PodResources.
    fn read_ledger(&mut self, kubelet: &Kubelet, now: Time) -> Ledger {
        let (file, memory) = (&kubelet.file, &kubelet.memory);
        let departed =
            file.entries.iter().filter(|(holder, _)| kubelet.active().all(|active| active != *holder));
        let returning = CpuSet::union_of(departed.map(|(_, cpus)| cpus));
        let mut cpus = CpuLedger {
            pool: file.pool.clone(),
            exclusive: file.entries.clone(),
            returning,
            ..CpuLedger::default()
        };
        let (last, saves) = self.last.take().map(|(last, saves)| (last, kubelet.saves - saves)).unzip();
        let is_new = last.as_ref().is_some_and(|last| !cpus.allocates_as(last));
        let is_whole = CpuSet::union_of(file.entries.values().chain([&file.pool])) == all_cpus();

        cpus.follow(&last.unwrap_or_default(), saves, kubelet.modified);
        let agrees = kubelet.active().all(|holder| file.entries.get(holder) == memory.entries.get(holder));
        let has_failed =
            std::mem::replace(&mut self.failed_saves, kubelet.failed_saves) != kubelet.failed_saves;
        let is_behind = !agrees || (!is_whole && !is_new);
        if std::mem::replace(&mut self.disagreed, is_behind) || is_behind || has_failed {
            cpus.note_failed_save(now);
        }
        self.last = Some((cpus.clone(), kubelet.saves));

        let doubt =
            (!is_whole || !agrees).then(|| Doubt { patience: PERIOD, ..Doubt::new("file", "differs") });
        let listed = |holder: &allocguard_core::model::Holder| {
            (
                ("n".to_owned(), holder.group.to_string()),
                [("main".to_owned(), memory.entries.contains_key(holder))].into(),
            )
        };
        let roster = Some(Roster { pods: kubelet.active().map(listed).collect() });
        Ledger { cpus: Part { value: Some(cpus), doubt }, roster, grace: 2 * PERIOD, ..Ledger::default() }
    }
}

fn input_for(event: Event) -> Option<Input> {
    match event {
        Event::Created(id, workload) => Some(Input::Workload(id, workload)),
        Event::Removed(id) => Some(Input::Gone(id)),
        Event::Skipped => Some(Input::EventsLost),
        Event::Write { at, cgroup, value, writer, is_outer, outcome } => {
            let origin = match writer {
                Writer::Runtime => Origin::Orchestrator,
                Writer::Systemd => Origin::Runtime,
                Writer::Agent | Writer::Intruder => Origin::Stranger,
            };
            let actor = Actor { executable: format!("{writer:?}").into(), ..Actor::default() };
            let (cgroup_path, text, value, workload) =
                (String::new(), String::new(), Some(value), Some(cgroup));
            Some(Input::Write(
                CpusetWrite {
                    at,
                    cgroup,
                    cgroup_path,
                    workload,
                    resource: Resource::Cpus,
                    text,
                    value,
                    outcome,
                    actor,
                    origin,
                    is_outer,
                }
                .into(),
            ))
        }
    }
}
