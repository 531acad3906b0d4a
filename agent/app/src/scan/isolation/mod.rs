//! Reading who has run on the exclusive CPUs.

mod census;
mod interrupts;
mod runners;
pub mod tuning;

use std::time::Duration;

use allocguard_core::engine::{Engine, Input};
use allocguard_core::model::{CgroupId, CpuSet, CpuTimes, Stays, Time};

use self::census::Census;
use self::interrupts::Interrupts;
use self::runners::{Runners, Sighting};
use crate::host::{cgroups, clock, cpu_times, cpusets, processes, threads};
use crate::kernel::{Tracer, Visited};
use crate::workloads::Inventory;

/// The counters come in hundredths of a second.
const SHORTEST_WINDOW: Duration = Duration::from_millis(500);
/// A reading is made this much early or late if a patrol then wakes the agent anyway.
const SLACK: Duration = Duration::from_millis(400);
const RETRY: Duration = Duration::from_secs(10);
/// How long one request to watch lasts.
const ATTENTION: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct IsolationScan {
    /// A command that looks once leaves this off, unless it is going to wait for a window.
    pub is_on: bool,
    due: Option<Time>,
    /// When the last window began and ended.
    window: (Time, Time),
    watched_until: Time,
    /// How many readings in a row someone has looked on.
    watched_readings: u32,
    text: String,
    /// `nohz_full`, and that together with `isolcpus`.
    boot_sets: Option<(CpuSet, CpuSet)>,
    interrupts: Interrupts,
    census: Census,
    /// The counters cannot be read.
    pub is_blind: bool,
}

impl IsolationScan {
    pub fn due(&self) -> Option<Time> {
        self.due
    }

    /// Call this at the end of each round.
    pub fn plan(&mut self, engine: &Engine) {
        let last = self.window.1;
        let due = |wanted| match self.watched_readings {
            _ if self.is_blind => last + RETRY,
            0 if last < self.watched_until => last + SHORTEST_WINDOW,
            0 => wanted + SLACK,
            _ => wanted,
        };
        self.due = engine.next_cpu_times().filter(|_| self.is_on).map(due);
    }

    pub fn is_due(&self, now: Time, is_patrol: bool) -> bool {
        let early = if is_patrol && self.watched_until <= self.window.1 { 2 * SLACK } else { Duration::ZERO };
        self.due.is_some_and(|due| due <= now + early)
    }

    /// Has short windows read, with all threads, for a few seconds. Returns whether one of those is complete, or none can be.
    pub fn watch(&mut self, engine: &Engine) -> bool {
        self.watched_until = clock::now() + ATTENTION;
        self.plan(engine);
        self.watched_readings > 1 || self.due.is_none() || self.is_blind
    }

    pub fn read_times(
        &mut self,
        inventory: &Inventory,
        engine: &Engine,
        tracer: Option<&mut Tracer>,
    ) -> Option<Input> {
        let (totals, at) = (cpu_times::read(&mut self.text), clock::now());
        let (began, is_watched) = (self.window.1, at < self.watched_until);
        (self.window, self.is_blind) = ((began, at), totals.is_none());
        self.watched_readings = if is_watched { self.watched_readings.saturating_add(1) } else { 0 };
        let totals = totals?;
        let visits = tracer.and_then(|tracer| {
            tracer.turn_over(at).inspect_err(|error| tracing::warn!("cannot read the trace: {error:#}")).ok()
        });
        let mut runners = Runners { inventory, engine, interrupts: &mut self.interrupts };
        let stays = |Visited { name, visits }| {
            let (cpu, cgroup) = (visits.cpu, CgroupId(visits.cgroup));
            let (ran, longest) =
                (Duration::from_nanos(visits.total_ns), Duration::from_nanos(visits.longest_ns));
            let runner = runners
                .describe(Sighting { cpu, cgroup, name, flags: visits.flags, ran }, || Some(visits.pid));
            Stays { runner, cpu, ran, count: visits.count, longest }
        };
        let stays = visits.map(|all| all.into_iter().map(stays).collect());
        let interrupts = self.interrupts.count(totals.interrupts, engine.exclusive_cpus(), self.window);
        let (_, isolated) = self
            .boot_sets
            .get_or_insert_with(|| (cpusets::nohz_full(), &cpusets::nohz_full() | &cpusets::isolcpus()));
        // Every host process inherits its CPUs from the first.
        let shunned = processes::affinity(1).map(|own| engine.online_cpus() - &own).unwrap_or_default();
        let (cpus, are_interrupts_timed, set_apart) =
            (totals.cpus, totals.are_interrupts_timed, &*isolated | &shunned);
        Some(Input::CpuTimes(
            CpuTimes { at, cpus, are_interrupts_timed, interrupts, stays, set_apart, is_watched }.into(),
        ))
    }

    pub fn read_usage(&self, inventory: &Inventory, owners: &[CgroupId]) -> Input {
        let usage = |id: &CgroupId| {
            let record = inventory.workloads.get(id)?;
            // With no tick, a running thread's time would else be up to a second old.
            if self
                .boot_sets
                .as_ref()
                .is_some_and(|(tickless, _)| tickless.intersects(&record.state.cpus.effective))
            {
                cgroups::threads(&inventory.directory(*id))
                    .into_iter()
                    .for_each(|thread| drop(threads::stat(thread)));
            }
            let folder =
                record.folder.as_ref().filter(|(cgroup, _)| cgroup == id).map(|(_, folder)| &**folder);
            inventory.hierarchy.usage(&inventory.tree.path(*id), folder)
        };
        Input::Usage(owners.iter().map(usage).collect())
    }

    pub fn read_threads(
        &mut self,
        inventory: &Inventory,
        engine: &Engine,
        cpus: &CpuSet,
        only: Option<&[CgroupId]>,
    ) -> Input {
        let runners = Runners { inventory, engine, interrupts: &mut self.interrupts };
        Input::Threads(self.census.take(runners, cpus, only, self.window))
    }

    /// This interrupt has been moved.
    pub fn note_move(&mut self, number: u32) {
        self.interrupts.forget_place(number);
    }
}
