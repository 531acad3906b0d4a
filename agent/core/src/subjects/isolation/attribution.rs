//! Giving names to the time that was taken in one window, and telling how much of it the owner had wanted.

use std::collections::BTreeMap;
use std::time::Duration;

use super::holdings::Holding;
use super::meter::{Load, Meter, Window, share};
use crate::known::Known;
use crate::model::{
    Actor, CgroupId, CpuSet, CpuTimes, FunctionOwners, Interrupt, Intruder, IntruderKind, Runner, ThreadRun,
};

/// What entering and leaving an interrupt costs at the least, where the kernel does not time that.
const LEAST_INTERRUPT: Duration = Duration::from_micros(2);
/// No more of a CPU's interrupt time is put down to one interrupt.
const LONGEST_INTERRUPT: Duration = Duration::from_micros(25);
/// Timers and the like have no count here. They get the share of an interrupt that comes this often each second.
const OTHER_INTERRUPTS: f64 = 1000.0;
/// A trace and the scheduler put each switch at slightly different moments. A rest of one part in so many is only that.
const TRACE_TOLERANCE: u32 = 10;
/// The share of the time left to it that an owner takes if it polls.
const INSATIABLE: f64 = 0.95;

/// The time that one intruder took on one CPU in one window.
#[derive(Clone, Default)]
pub struct Taking {
    pub cpu: u32,
    pub intruder: Intruder,
    pub actor: Option<Actor>,
    pub workload: Option<CgroupId>,
    /// It could be kept off, so enough of it is a finding.
    pub is_avoidable: bool,
    pub taken: Duration,
    /// The part of that for which the owner is known to have waited.
    pub displaced: Duration,
    pub count: Option<u64>,
    pub longest: Option<Duration>,
    pub is_estimate: bool,
}

/// All that is known of one holding in one window.
pub struct Evidence<'a> {
    pub known: &'a Known,
    pub holding: &'a Holding,
    pub functions: &'a FunctionOwners,
    pub window: &'a Window,
    pub times: &'a CpuTimes,
    pub threads: &'a [ThreadRun],
}

/// The innermost unit in a cgroup's path, or else the path. The root is nobody's.
fn unit_of(cgroup: &str) -> Option<&str> {
    let is_unit = |name: &&str| [".service", ".scope"].iter().any(|kind| name.ends_with(kind));
    cgroup.rsplit('/').find(is_unit).or(Some(cgroup)).filter(|name| name.len() > 1)
}

fn on_cpu(takings: &[Taking], cpu: u32) -> Duration {
    takings.iter().filter(|one| one.cpu == cpu).map(|one| one.taken).sum()
}

impl Evidence<'_> {
    /// Without a `meter`, the total is not known, and nothing is left over as unattributed.
    pub fn takings(&self, meter: Option<&mut Meter>) -> Vec<Taking> {
        let (mut interrupts, mut tasks) = (self.interrupts(), self.certain_tasks());
        let timed = self.window.loads.iter().filter(|_| self.times.are_interrupts_timed);
        let explained =
            tasks.iter().map(|one| one.taken).chain(timed.map(|load| load.interrupts)).sum::<Duration>();
        if let Some(meter) = meter {
            // The meter has only the members' time, and not that of others in their group.
            meter.explain(explained + self.time_of_the_rest_of_the_group());
            if self.times.stays.is_some() {
                meter.explain(explained / TRACE_TOLERANCE);
            }
            let probable = self.probable_tasks(meter.unexplained());
            meter.explain(probable.iter().map(|one| one.taken).sum());
            tasks.extend(probable);
            tasks.extend(self.spread(meter.settle(), &tasks));
        }
        self.window.loads.iter().for_each(|load| self.note_displacement(load, &mut tasks, &mut interrupts));
        tasks.append(&mut interrupts);
        tasks.retain(|one| !one.taken.is_zero());
        tasks
    }

    fn is_own(&self, runner: &Runner) -> bool {
        self.holding.includes(self.known, runner.workload)
    }

    fn threads_here(&self) -> impl Iterator<Item = &ThreadRun> {
        self.threads.iter().filter(|thread| self.holding.cpus.contains(thread.cpu))
    }

    /// A trace has these already.
    fn foreign_threads(&self) -> impl Iterator<Item = &ThreadRun> {
        self.threads_here().filter(|thread| self.times.stays.is_none() && !self.is_own(&thread.runner))
    }

    fn is_confined(&self, thread: &ThreadRun) -> bool {
        !thread.affinity.is_empty() && thread.affinity.is_subset(&self.holding.cpus)
    }

    fn is_certain(&self, thread: &ThreadRun) -> bool {
        thread.has_stayed || self.is_confined(thread)
    }

    fn certain_tasks(&self) -> Vec<Taking> {
        let stays = self.times.stays.iter().flatten();
        let traced = stays.filter(|one| self.holding.cpus.contains(one.cpu) && !self.is_own(&one.runner));
        let traced = traced.map(|one| Taking {
            count: Some(one.count),
            longest: Some(one.longest),
            ..self.of_runner(&one.runner, one.cpu, one.ran)
        });
        let counted = self.foreign_threads().filter(|thread| self.is_certain(thread));
        traced.chain(counted.map(|thread| self.of_runner(&thread.runner, thread.cpu, thread.ran))).collect()
    }

    /// A thread that was at work here at both ends but has moved in between, and the dead children of one that can run
    /// nowhere else. They get no more than is still unexplained.
    fn probable_tasks(&self, unexplained: Duration) -> Vec<Taking> {
        let claim = |thread: &ThreadRun| match self.is_confined(thread) {
            true => thread.children_ran,
            false if thread.was_runnable && !thread.has_stayed => thread.ran,
            false => Duration::ZERO,
        };
        let granted = share(unexplained, self.foreign_threads().map(claim).sum());
        let claimants = self.foreign_threads().filter(|thread| !claim(thread).is_zero());
        claimants.map(|one| self.of_runner(&one.runner, one.cpu, claim(one).mul_f64(granted))).collect()
    }

    fn time_of_the_rest_of_the_group(&self) -> Duration {
        let is_relative = |runner: &Runner| {
            self.is_own(runner) && runner.workload.is_some_and(|id| !self.holding.members.contains(&id))
        };
        match &self.times.stays {
            Some(stays) => {
                let here = stays.iter().filter(|one| self.holding.cpus.contains(one.cpu));
                here.filter(|one| is_relative(&one.runner)).map(|one| one.ran).sum()
            }
            None => self.threads_here().filter(|one| is_relative(&one.runner)).map(|one| one.ran).sum(),
        }
    }

    /// The owner's time is known only for all its CPUs together. So this goes by what each CPU was busy with, as far as
    /// no thread accounts for that.
    fn spread(&self, unattributed: Duration, named: &[Taking]) -> Vec<Taking> {
        if unattributed.is_zero() {
            return Vec::new();
        }
        let open = |load: &Load| {
            let own = self.threads_here().filter(|one| one.cpu == load.cpu && self.is_own(&one.runner));
            let known = on_cpu(named, load.cpu) + own.map(|one| one.ran).sum::<Duration>();
            load.busy.saturating_sub(known).max(Duration::from_nanos(1))
        };
        let weights: Vec<_> = self.window.loads.iter().map(|load| (load.cpu, open(load))).collect();
        let whole = weights.iter().map(|(_, weight)| *weight).sum();
        let part = |(cpu, weight)| Taking {
            cpu,
            taken: unattributed.mul_f64(share(weight, whole)),
            ..Taking::default()
        };
        weights.into_iter().map(part).filter(|one| one.taken >= Duration::from_micros(1)).collect()
    }

    fn interrupts(&self) -> Vec<Taking> {
        let mut by_cpu = BTreeMap::<_, Vec<_>>::new();
        for (cpu, interrupt, count) in
            self.times.interrupts.iter().filter(|one| self.holding.cpus.contains(one.0))
        {
            by_cpu.entry(*cpu).or_default().push((interrupt, *count));
        }
        let mut takings = Vec::new();
        for load in &self.window.loads {
            let here = by_cpu.remove(&load.cpu).unwrap_or_default();
            let others = OTHER_INTERRUPTS * self.window.length.as_secs_f64();
            let all = here.iter().map(|(_, count)| *count as f64).sum::<f64>() + others.max(1.0);
            let mut rest = load.interrupts;
            for (interrupt, count) in here {
                let times = count.try_into().unwrap_or(u32::MAX);
                let part_of =
                    |time: Duration| time.mul_f64(count as f64 / all).min(LONGEST_INTERRUPT * times);
                let measured = part_of(load.interrupts);
                let untimed =
                    if self.times.are_interrupts_timed { Duration::ZERO } else { LEAST_INTERRUPT * times };
                rest = rest.saturating_sub(measured);
                let taken = (measured + untimed).min(self.window.length);
                takings.push(Taking {
                    // Soft interrupts may as well be the owner's own traffic.
                    displaced: (part_of(load.hard_interrupts) + untimed).min(taken),
                    count: Some(count),
                    is_estimate: true,
                    ..self.of_interrupt(interrupt, load.cpu, taken)
                });
            }
            if !rest.is_zero() {
                let name = "timers and other interrupts".to_owned();
                let intruder = Intruder { kind: IntruderKind::Interrupt, name, ..Intruder::default() };
                takings.push(Taking { cpu: load.cpu, intruder, taken: rest, ..Taking::default() });
            }
        }
        takings
    }

    /// An owner's threads also wait for each other, and an intruder also runs while they sleep. So tasks have displaced
    /// no more than the owner waited, and no more than it would have used of their time at its own rate.
    fn note_displacement(&self, load: &Load, tasks: &mut [Taking], interrupts: &mut [Taking]) {
        let (length, foreign) = (self.window.length, on_cpu(tasks, load.cpu));
        let own_threads = self.threads_here().filter(|one| one.cpu == load.cpu && self.is_own(&one.runner));
        // A wait is counted only when it ends.
        let waited =
            |one: &ThreadRun| if one.was_runnable && one.ran.is_zero() { length } else { one.waited };
        let waited = own_threads.map(waited).sum();
        let appetite = 1.0 - share(length.saturating_sub(load.busy), length.saturating_sub(foreign));
        // A burst can be over before the owner's waits are read. One who took all the rest of the time wanted that too.
        let is_insatiable = self.times.stays.is_some() && appetite > INSATIABLE && foreign < length / 2;
        let wanted = if is_insatiable { appetite } else { share(waited, foreign).min(appetite) };
        for task in tasks.iter_mut().filter(|one| one.cpu == load.cpu) {
            task.displaced = task.taken.mul_f64(wanted);
        }
        let timed = if self.times.are_interrupts_timed { load.interrupts } else { Duration::ZERO };
        let running = share(load.busy.saturating_sub(foreign + timed), length.saturating_sub(timed));
        for interrupt in interrupts.iter_mut().filter(|one| one.cpu == load.cpu) {
            interrupt.displaced = interrupt.displaced.mul_f64(running);
        }
    }

    fn of_interrupt(&self, interrupt: &Interrupt, cpu: u32, taken: Duration) -> Taking {
        let (kind, name) = (IntruderKind::Interrupt, interrupt.name.clone());
        let is_foreign = !self.functions.foreign_part(interrupt, &CpuSet::only(cpu)).is_empty();
        Taking {
            cpu,
            intruder: Intruder { kind, name, of: None, interrupt: Some(interrupt.number) },
            is_avoidable: interrupt.is_movable && is_foreign,
            taken,
            ..Taking::default()
        }
    }

    fn of_runner(&self, runner: &Runner, cpu: u32, taken: Duration) -> Taking {
        if let Some(interrupt) = &runner.interrupt {
            return self.of_interrupt(interrupt, cpu, taken);
        }
        let (kind, of, is_avoidable) = match runner.workload.and_then(|id| self.known.workloads.get(id)) {
            Some(tracked) => {
                let limit = self.known.ledger_of(tracked).limit_of(tracked.holder());
                let is_lent = limit.is_some_and(|limit| limit.most.contains(cpu));
                (IntruderKind::Workload, Some(&*tracked.name().name), !is_lent)
            }
            None if runner.is_kernel => (IntruderKind::Kernel, None, false),
            // A workload that has ended since may have had every right to be here.
            None => (IntruderKind::Host, unit_of(&runner.actor.cgroup), runner.workload.is_none()),
        };
        Taking {
            cpu,
            intruder: Intruder {
                kind,
                name: runner.actor.name.to_string(),
                of: of.map(str::to_owned),
                interrupt: None,
            },
            actor: Some(runner.actor.clone()),
            workload: runner.workload,
            is_avoidable,
            taken,
            ..Taking::default()
        }
    }
}
