//! The real engine and the real in-kernel logic, among a simulated kubelet, runtime, systemd and kernel.
//!
//! A seed decides how their steps interleave, when the agent stalls or crashes, when a disk is full and which
//! hooks are skipped, and whether the node has crun and partitions.
//! `SIMULATION_SCHEDULES` sets how many seeds run, and `SIMULATION_SEED` runs one with a trace.

mod agent;
mod kernel;
mod kubelet;

use std::time::Duration;

use allocguard_core::model::{CgroupId, CpuSet, Mode, Rule, Time};

use self::agent::Agent;
use self::kernel::{Kernel, Traits, Writer};
use self::kubelet::Kubelet;

const CPUS: u32 = 6;
const BUSY_STEPS: u32 = 250;

pub struct Dice(u64);

impl Dice {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 29) >> 16) as usize % limit
    }
}

pub fn all_cpus() -> CpuSet {
    CpuSet::from_words([(1 << CPUS) - 1])
}

struct World {
    dice: Dice,
    kernel: Kernel,
    kubelet: Kubelet,
    agent: Agent,
}

impl World {
    fn pass(&mut self, time: Duration) {
        self.kernel.now += time;
        self.kubelet.start_overdue(&mut self.kernel);
        // The kubelet may be late, but not by a whole period, and a call that it has begun ends soon.
        while self.kubelet.is_overdue(self.kernel.now) {
            self.kubelet.reconcile(&mut self.kernel);
        }
    }

    fn random_step(&mut self) {
        let Self { dice, kernel, kubelet, agent } = self;
        match dice.below(100) {
            0..6 => kubelet.admit(dice, kernel),
            6..9 => kubelet.end_pod(dice, kernel),
            9..27 => kubelet.advance_pod(dice, kernel),
            27..40 => kubelet.reconcile(kernel),
            40..42 => kernel.reload_systemd(),
            42 => kubelet.restart(kernel),
            43 if dice.below(4) == 0 => kubelet.disk_full ^= true,
            44 => agent.crash(kernel.now),
            45 => agent.stall(kernel.now + Duration::from_secs(dice.below(40) as u64)),
            46..54 => {
                let time = Duration::from_millis(dice.below(4000) as u64);
                self.pass(time);
            }
            _ => agent.step(kernel, kubelet),
        }
        self.pass(Duration::from_millis(1));
    }

    fn run_quietly(&mut self, periods: u32) {
        for _ in 0..periods {
            self.pass(kubelet::PERIOD);
            self.kubelet.finish_work(&mut self.kernel);
            self.agent.finish_rounds(&mut self.kernel, &self.kubelet);
        }
    }
}

impl World {
    #[track_caller]
    fn expect_health(&self, seed: u64) {
        let mut untrue =
            self.agent.findings.iter().filter(|finding| finding.fault.rule != Rule::LedgerUnusable);
        assert_eq!(untrue.next().map(|finding| &finding.fault.message), None, "seed {seed}");
        for (cgroup, cpus) in self.kubelet.placements() {
            assert!(
                self.kernel.file(cgroup).holds(&cpus),
                "seed {seed}: {cgroup:?} was left on the wrong CPUs"
            );
        }
    }

    /// Someone takes one CPU of the pool for themselves, which leaves the shared containers the rest.
    fn make_a_harmless_partition(&mut self) {
        let pool = &self.kubelet.memory.pool;
        let last = pool.last().filter(|_| pool.len() > 1 && self.kernel.traits.has_partitions);
        self.kernel.foreign_partition = CpuSet::from_members(last.map(u64::from)).unwrap();
    }

    /// A stranger writes a wrong value to each of these. Returns how many there were.
    fn inject(&mut self, victims: &[(CgroupId, CpuSet)], mode: Mode, seed: u64) -> usize {
        // A partition would take its new value away from all the others.
        self.kernel.cgroups.values_mut().for_each(|cgroup| cgroup.is_partition = false);
        self.kernel.foreign_partition = CpuSet::default();
        let mut faults = Vec::new();
        for (victim, right) in victims {
            let wrong = CpuSet::from_words([1 + self.dice.below((1 << CPUS) - 1) as u64]);
            if wrong != *right {
                let is_applied =
                    self.kernel.write_to(*victim, self.dice.below(2) == 0, &wrong, Writer::Intruder);
                assert_eq!(
                    is_applied,
                    mode != Mode::Enforce,
                    "seed {seed}: {wrong} for {victim:?} in {mode}"
                );
                faults.push((victim, right));
            }
        }
        // A repair that has waited for the brake's count is recorded in a third round.
        (0..2).for_each(|_| self.agent.finish_rounds(&mut self.kernel, &self.kubelet));
        for (victim, right) in &faults {
            let name = format!("c{}", victim.0);
            let found = self.agent.findings.iter().map(|finding| &finding.fault);
            let mut own = found.filter(|fault| fault.workload.as_ref().is_some_and(|own| own.name == name));
            let is_named = own.any(|fault| fault.actor.is_some() || self.kernel.traits.is_preemptible);
            assert!(is_named, "seed {seed}: the fault of {victim:?} was missed");
            assert_eq!(
                self.kernel.file(**victim).holds(right),
                mode != Mode::Audit,
                "seed {seed}: {victim:?} in {mode}"
            );
        }
        let is_braked =
            self.agent.findings.iter().any(|finding| finding.fault.rule == Rule::ActionLimitReached);
        assert!(!is_braked, "seed {seed}: a stranger has pulled the brake");
        faults.len()
    }
}

/// Returns whether a fault could be injected at the end.
fn run(seed: u64, trace: bool) -> bool {
    let mut dice = Dice(seed.wrapping_mul(0x2545_f491_4f6c_dd1d));
    let mode = [Mode::Enforce, Mode::Enforce, Mode::Repair, Mode::Audit][dice.below(4)];
    let agent = Agent::new(mode, dice.below(3) > 0);
    // From dice of their own, so that a seed keeps its schedule.
    let mut node = Dice(!seed);
    let [has_crun, has_partitions, is_preemptible, is_broad, is_in_grace] =
        [2, 3, 3, 2, 3].map(|odds| node.below(odds) == 0);
    let kernel =
        Kernel::new(seed, Time::from_secs(100), Traits { has_crun, has_partitions, is_preemptible }, trace);
    kernel.note(format_args!("{mode}, {:?}", kernel.traits));
    let mut world = World { dice, kernel, kubelet: Kubelet::new(), agent };
    (0..BUSY_STEPS).for_each(|_| world.random_step());

    world.kubelet.free_disk(&mut world.kernel);
    world.agent.stall(Time::ZERO);
    world.run_quietly(4);
    world.make_a_harmless_partition();
    world.run_quietly(2);
    world.expect_health(seed);

    if is_in_grace {
        // A new agent allows for pools that it may have missed. Only a writer's name ends that early.
        world.kernel.traits.is_preemptible = false;
        world.agent.crash(world.kernel.now);
        world.agent.stall(Time::ZERO);
        world.agent.finish_rounds(&mut world.kernel, &world.kubelet);
    }
    world.agent.findings.clear();
    let placed = world.kubelet.placements();
    let first = if is_broad { 0 } else { world.dice.below(placed.len().max(1)) };
    let victims: Vec<_> =
        placed.into_iter().skip(first).take(if is_broad { usize::MAX } else { 1 }).collect();
    world.inject(&victims, mode, seed) > 0
}

/// In these a pool comes and goes unseen, behind failed saves or a stalled agent.
#[test]
fn schedules_that_are_rare_among_the_first_thousands() {
    for seed in [35_938, 44_894, 56_301, 114_176, 206_109, 324_467, 369_606, 526_676, 695_057] {
        run(seed, false);
    }
}

#[test]
fn nothing_legitimate_is_refused_and_every_fault_is_found() {
    let number = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    if let Some(seed) = number("SIMULATION_SEED") {
        run(seed, true);
        return;
    }
    let schedules = number("SIMULATION_SCHEDULES").unwrap_or(5000);
    let threads = std::thread::available_parallelism().unwrap().get();
    let injected: usize = std::thread::scope(|scope| {
        let share = |first| {
            scope.spawn(move || {
                (first as u64..schedules).step_by(threads).filter(|seed| run(*seed, false)).count()
            })
        };
        (0..threads).map(share).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert!(injected as u64 > schedules / 2, "only {injected} of {schedules} schedules got a fault");
}
