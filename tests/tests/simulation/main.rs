//! The shipped rounds, engine and in-kernel logic, among a simulated kubelet, Nomad, runtime, systemd and kernel.
//!
//! A seed decides how their steps interleave, when the agent stalls or crashes, when a disk is full, a peer hangs, a
//! map update fails or a hook is skipped, and what kind of node it is.
//! `SIMULATION_SCHEDULES` sets how many seeds run, and `SIMULATION_SEED` runs one with a trace.

mod agent;
mod authorities;
mod kernel;
mod kubelet;
mod nomad;
mod world;

use std::time::Duration;

use allocguard_core::engine::Settings;
use allocguard_core::model::{CgroupId, CpuSet, Fault, Mode, Modes, Rule, Time};

use self::agent::Agent;
use self::kernel::{Kernel, Traits, Writer};
use self::kubelet::{Kubelet, PERIOD};
use self::world::{CPUS, World};

const BUSY_STEPS: u32 = 200;
/// These show races that the first few thousand seeds miss, for as long as a seed makes the same schedule.
const RARE_SEEDS: [u64; 7] = [36_352, 131_722, 175_359, 235_199, 344_178, 370_396, 484_075];
const RESTART: Duration = Duration::from_secs(2);
/// For a fault that has an event. That is less than a question to a hung peer takes.
const AT_ONCE: Duration = Duration::from_millis(200);
/// For a fault that has none.
const IN_TIME: Duration = Duration::from_secs(15);
/// A value with no known writer may be a passing one of Nomad's client.
const NOMADS_GRACE: Duration = Duration::from_secs(10);

pub struct Dice(u64);

impl Dice {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 29) >> 16) as usize % limit
    }
}

struct Run {
    seed: u64,
    settings: Settings,
    world: World,
    agent: Agent,
}

/// How the fault at the end of a run comes about.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Trial {
    Plain,
    /// A new agent allows for pools that it may have missed.
    AfterARestart,
    WithNoEvent,
    /// The fault comes while the agent waits for the kubelet's answer to a save.
    DuringAReading,
    /// The kubelet answers nothing, and Nomad's API is down.
    BesideHungPeers,
    /// The fault is on Nomad's side, while the kubelet hangs and its file is damaged.
    BesideADamagedKubelet,
}

impl Run {
    fn restart_agent(&mut self) {
        self.agent = Agent::start(self.settings.clone(), &mut self.world);
    }

    fn run_busily(&mut self) {
        while self.world.busy_steps > 0 {
            self.world.random_step();
            if self.world.is_agent_dead {
                self.world.pass(RESTART);
                self.restart_agent();
            }
            if self.agent.next_round(&mut self.world) <= self.world.kernel.now && self.world.dice.below(4) > 0
            {
                self.agent.round(&mut self.world);
            }
        }
        let World { kernel, kubelet, nomad, .. } = &mut self.world;
        (kubelet.is_hung, nomad.is_api_down, kernel.fails_next_update) = Default::default();
        kubelet.free_disk(kernel);
        if self.world.is_agent_dead {
            self.restart_agent();
        }
    }

    fn run_quietly(&mut self, time: Duration) {
        let end = self.world.kernel.now + time;
        while self.world.kernel.now < end {
            self.world.settle();
            match self.agent.next_round(&mut self.world).min(end).saturating_sub(self.world.kernel.now) {
                Duration::ZERO => self.agent.round(&mut self.world),
                pause => self.world.pass(pause.min(Duration::from_millis(2500))),
            }
        }
    }

    fn faults(&self) -> impl Iterator<Item = &Fault> {
        self.world.disk.findings.iter().map(|finding| &finding.fault)
    }

    fn faults_of(&self, cgroup: CgroupId) -> impl Iterator<Item = &Fault> {
        self.faults().filter(move |fault| {
            fault.workload.as_ref().is_some_and(|own| own.name == format!("c{}", cgroup.0))
        })
    }

    fn expect_health(&self) {
        let (seed, world) = (self.seed, &self.world);
        let untrue = self.faults().find(|fault| fault.rule != Rule::LedgerUnusable);
        assert_eq!(untrue.map(|fault| &fault.message), None, "seed {seed}");
        for (cgroup, cpus) in [world.kubelet.placements(), world.nomad.placements()].concat() {
            assert!(
                world.kernel.file(cgroup).holds(&cpus),
                "seed {seed}: {cgroup:?} was left on the wrong CPUs"
            );
        }
    }

    /// Someone takes one CPU of the pool for themselves, which leaves the shared containers the rest.
    fn make_a_harmless_partition(&mut self) {
        let (kernel, pool) = (&mut self.world.kernel, &self.world.kubelet.memory.pool);
        let last = pool.last().filter(|_| pool.len() > 1 && kernel.traits.has_partitions);
        kernel.foreign_partition = CpuSet::from_members(last.map(u64::from)).unwrap();
    }

    /// Returns the workloads that the trial can be made on.
    fn prepare(&mut self, trial: Trial) -> Vec<(CgroupId, CpuSet)> {
        let World { kernel, kubelet, nomad, .. } = &mut self.world;
        // A partition would take a wrong value away from all the others.
        kernel.cgroups.values_mut().for_each(|cgroup| cgroup.is_partition = false);
        kernel.foreign_partition = CpuSet::default();
        let (pods, tasks) = (kubelet.placements(), nomad.placements());
        match trial {
            Trial::Plain | Trial::WithNoEvent => {
                self.run_quietly(PERIOD);
                [pods, tasks].concat()
            }
            Trial::DuringAReading => {
                kernel.traits.is_preemptible = false;
                self.run_quietly(PERIOD);
                self.world.kernel.touch_ledger();
                self.agent.round(&mut self.world);
                [pods, tasks].concat()
            }
            Trial::AfterARestart => {
                // Only a writer's name ends that grace early.
                kernel.traits.is_preemptible = false;
                self.restart_agent();
                self.run_quietly(AT_ONCE);
                [pods, tasks].concat()
            }
            Trial::BesideHungPeers => {
                (kubelet.is_hung, nomad.is_api_down, kernel.traits.is_preemptible) = (true, true, false);
                self.run_quietly(2 * PERIOD);
                // A shared container that harms nobody waits for the kubelet's word.
                pods.into_iter().filter(|(_, cpus)| *cpus != self.world.kubelet.memory.pool).collect()
            }
            Trial::BesideADamagedKubelet => {
                (kubelet.is_hung, kubelet.is_file_damaged) = (true, true);
                kernel.touch_ledger();
                self.run_quietly(PERIOD);
                tasks
            }
        }
    }

    /// A stranger writes a wrong value to each of these. Returns how many there were.
    fn misplace(&mut self, victims: &[(CgroupId, CpuSet)], trial: Trial) -> usize {
        let (seed, mode) = (self.seed, self.settings.modes.default);
        let (World { dice, kernel, .. }, mut faults) = (&mut self.world, Vec::new());
        for (victim, right) in victims {
            let wrong = CpuSet::from_words([1 + dice.below((1 << CPUS) - 1) as u64]);
            if wrong == *right {
                continue;
            }
            faults.push((*victim, right));
            if trial == Trial::WithNoEvent {
                let cgroup = kernel.cgroups.get_mut(victim).unwrap();
                cgroup.leaf.iter_mut().chain([&mut cgroup.cpus]).for_each(|file| file.clone_from(&wrong));
                continue;
            }
            let is_applied = kernel.write_to(*victim, dice.below(2) == 0, &wrong, Writer::Intruder);
            // Nothing is refused by a ledger that its authority does not confirm.
            let is_refused = mode == Mode::Enforce && trial != Trial::BesideHungPeers;
            assert_eq!(is_applied, !is_refused, "seed {seed}: {wrong} for {victim:?} in {mode}");
        }
        let has_events = trial != Trial::WithNoEvent && !kernel.has_skipped_a_write;
        let grace = if kernel.traits.has_nomad { NOMADS_GRACE } else { Duration::ZERO };
        self.run_quietly(if has_events { AT_ONCE } else { grace + IN_TIME });
        for (victim, right) in &faults {
            let is_named = self.faults_of(*victim).any(|fault| fault.actor.is_some() || !has_events);
            assert!(is_named, "seed {seed}: the fault of {victim:?} was missed");
            let is_right = self.world.kernel.file(*victim).holds(right);
            assert_eq!(is_right, mode != Mode::Audit, "seed {seed}: {victim:?} in {mode}");
        }
        let is_braked = self.faults().any(|fault| fault.rule == Rule::ActionLimitReached);
        assert!(!is_braked, "seed {seed}: a stranger has pulled the brake");
        faults.len()
    }

    /// Another workload opens an owner's GPU. Returns whether there were two such.
    fn steal_a_gpu(&mut self) -> bool {
        let (seed, World { kernel, kubelet, nomad, .. }) = (self.seed, &mut self.world);
        let Some((owner, gpu)) = kubelet.gpu_owners().pop() else { return false };
        let others = [kubelet.placements(), nomad.placements()].concat();
        let Some((thief, _)) = others.into_iter().rfind(|(cgroup, _)| *cgroup != owner) else { return false };
        assert_eq!(
            kernel.open(thief, gpu),
            self.settings.modes.default != Mode::Enforce,
            "seed {seed}: {thief:?}"
        );
        self.run_quietly(AT_ONCE);
        assert!(
            self.faults_of(thief).any(|fault| fault.rule == Rule::DeviceForeign),
            "seed {seed}: a theft was missed"
        );
        true
    }
}

/// Returns whether a wrong write could be made at the end, and whether a GPU could be stolen.
fn run(seed: u64, trace: bool) -> [bool; 2] {
    let mut dice = Dice(seed.wrapping_mul(0x2545_f491_4f6c_dd1d));
    let settings = Settings {
        modes: Modes {
            default: [Mode::Enforce, Mode::Enforce, Mode::Repair, Mode::Audit][dice.below(4)],
            overrides: Vec::new(),
        },
        narrow_early: dice.below(3) > 0,
        // Two workloads would pull the brake, if anything here counted towards it.
        action_limit: 1,
        ..Settings::default()
    };
    let [has_crun, has_partitions, is_preemptible, is_large, has_nomad, is_broad] =
        [2, 3, 3, 2, 3, 2].map(|odds| dice.below(odds) == 0);
    let trial = match dice.below(8) {
        0 | 1 => Trial::AfterARestart,
        2 => Trial::WithNoEvent,
        3 => Trial::BesideHungPeers,
        6 if settings.modes.default != Mode::Enforce => Trial::DuringAReading,
        4 | 5 if has_nomad => Trial::BesideADamagedKubelet,
        _ => Trial::Plain,
    };
    let traits = Traits { has_crun, has_partitions, is_preemptible, is_large, has_nomad };
    let kernel = Kernel::new(seed, Time::from_secs(100), traits, trace);
    kernel.note(format_args!("{}, {traits:?}, {trial:?}", settings.modes.default));
    let (kubelet, (nomad, disk)) = (Kubelet::new(), Default::default());
    let mut world =
        World { dice, kernel, kubelet, nomad, disk, busy_steps: BUSY_STEPS, is_agent_dead: false };
    let mut run = Run { seed, agent: Agent::start(settings.clone(), &mut world), settings, world };

    run.run_busily();
    run.run_quietly(4 * PERIOD);
    run.make_a_harmless_partition();
    run.run_quietly(2 * PERIOD);
    run.expect_health();

    let has_stolen = run.steal_a_gpu();
    let placed = run.prepare(trial);
    run.world.disk.findings.clear();
    let first = if is_broad { 0 } else { run.world.dice.below(placed.len().max(1)) };
    let victims: Vec<_> =
        placed.into_iter().skip(first).take(if is_broad { usize::MAX } else { 1 }).collect();
    [run.misplace(&victims, trial) > 0, has_stolen]
}

#[test]
fn nothing_legitimate_is_refused_and_every_fault_is_found() {
    let number = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    if let Some(seed) = number("SIMULATION_SEED") {
        run(seed, true);
        return;
    }
    for seed in RARE_SEEDS {
        run(seed, false);
    }
    let schedules = number("SIMULATION_SCHEDULES").unwrap_or(5000);
    let threads = std::thread::available_parallelism().unwrap().get();
    // A long run goes on after a failure, so that it shows all the seeds that fail.
    let outcome_of = |seed| std::panic::catch_unwind(|| run(seed, false)).map_err(|_| seed);
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let share = |first| {
            scope.spawn(move || Vec::from_iter((first as u64..schedules).step_by(threads).map(outcome_of)))
        };
        (0..threads)
            .map(share)
            .collect::<Vec<_>>()
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    let failed = Vec::from_iter(outcomes.iter().filter_map(|outcome| outcome.err()));
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    let [writes, thefts] =
        [0, 1].map(|kind| outcomes.iter().flatten().filter(|outcome| outcome[kind]).count() as u64);
    assert!(
        writes > schedules / 2 && thefts > schedules / 4,
        "only {writes} wrong writes and {thefts} thefts in {schedules} schedules"
    );
}
