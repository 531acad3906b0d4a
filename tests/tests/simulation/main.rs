//! The real engine and the real in-kernel logic, among a simulated kubelet, runtime, systemd and kernel.
//!
//! A seed decides how their steps interleave, when the agent stalls or crashes, and when a disk is full.
//! `SIMULATION_SCHEDULES` sets how many seeds run, and `SIMULATION_SEED` runs one with a trace.

mod agent;
mod kernel;
mod kubelet;

use std::time::Duration;

use allocguard_core::model::{CpuSet, Mode, Rule, Time};

use self::agent::Agent;
use self::kernel::{Kernel, Writer};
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

/// Returns whether a fault could be injected at the end.
fn run(seed: u64, trace: bool) -> bool {
    let mut dice = Dice(seed.wrapping_mul(0x2545_f491_4f6c_dd1d));
    let mode = [Mode::Enforce, Mode::Enforce, Mode::Repair, Mode::Audit][dice.below(4)];
    let agent = Agent::new(mode, dice.below(3) > 0);
    let mut world = World {
        dice,
        kernel: Kernel::new(seed, Time::from_secs(100), trace),
        kubelet: Kubelet::new(),
        agent,
    };
    (0..BUSY_STEPS).for_each(|_| world.random_step());

    world.kubelet.free_disk(&mut world.kernel);
    world.agent.stall(Time::ZERO);
    world.run_quietly(4);
    let untrue: Vec<_> =
        world.agent.findings.iter().filter(|finding| finding.fault.rule != Rule::LedgerUnusable).collect();
    assert!(untrue.is_empty(), "seed {seed}: {}", untrue[0].fault.message);
    let placed = world.kubelet.placements();
    for (cgroup, cpus) in &placed {
        assert_eq!(world.kernel.cpus(*cgroup), cpus, "seed {seed}: {cgroup:?} was left on the wrong CPUs");
    }

    let Some((victim, right)) = placed.get(world.dice.below(placed.len().max(1))).cloned() else {
        return false;
    };
    let wrong = CpuSet::from_words([1 + world.dice.below((1 << CPUS) - 1) as u64]);
    if wrong == right {
        return false;
    }
    world.agent.findings.clear();
    let stuck = world.kernel.write(victim, &wrong, Writer::Intruder);
    world.agent.finish_rounds(&mut world.kernel, &world.kubelet);
    let names_victim = |name: &str| name == format!("c{}", victim.0);
    let mut found = world.agent.findings.iter().map(|finding| &finding.fault);
    assert!(
        found.any(|fault| fault.workload.as_ref().is_some_and(|name| names_victim(&name.name))
            && fault.actor.is_some()),
        "seed {seed}: the fault was missed"
    );
    // An agent that takes over a narrowing cannot know that the runtime no longer has the first value.
    let may_be_stored = world.kernel.cgroups[&victim].workload.initial_cpus.as_ref() == Some(&wrong);
    assert!(stuck == (mode != Mode::Enforce) || (stuck && may_be_stored), "seed {seed}: {mode}");
    assert_eq!(
        world.kernel.cpus(victim),
        if mode == Mode::Audit { &wrong } else { &right },
        "seed {seed}: {mode}"
    );
    true
}

/// In these a pool comes and goes unseen, behind failed saves or a stalled agent.
#[test]
fn schedules_that_are_rare_among_the_first_thousands() {
    for seed in [35_938, 44_894, 206_109, 369_606, 695_057] {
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
