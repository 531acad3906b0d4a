//! The sums that the trace of context switches keeps, and the trials of the isolation hooks.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use allocguard_abi::isolation::{MAX_VISITORS, Turn, Visits, Window, turn};
use allocguard_core::model::{CgroupId, CpuSet, Time};
use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, MapData};
use aya::{Ebpf, EbpfLoader};

use super::policy::{Plain, take};
use super::trial::seen;
use super::{Capability, Happening, Kernel, KernelEvent, Status};
use crate::host::{clock, interrupts, threads};
use crate::text::lossy;

pub struct Tracer {
    turns: Array<MapData, Plain<Turn>>,
    visits: HashMap<MapData, u64, Plain<Visits>>,
    window: Array<MapData, Plain<Window>>,
    /// Copies of what is in the maps.
    current: Window,
    installed: BTreeMap<u32, CgroupId>,
}

pub struct Visited {
    pub name: String,
    pub visits: Visits,
}

impl Tracer {
    /// The maps are made in any case, so without a trace they are to be small.
    pub(super) fn size_maps(loader: &mut EbpfLoader, cpu_count: Option<u32>) {
        let (cpus, visitors) = cpu_count.map_or((1, 1), |count| (count, MAX_VISITORS));
        loader.map_max_entries("TURNS", cpus).map_max_entries("VISITS", visitors);
    }

    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            turns: take(ebpf, "TURNS")?,
            visits: take(ebpf, "VISITS")?,
            window: take(ebpf, "WINDOW")?,
            current: Window::default(),
            installed: BTreeMap::new(),
        })
    }

    /// A CPU that the kernel does not have is left out.
    pub fn set_owners(&mut self, owners: &[(CgroupId, CpuSet)]) {
        let wanted: BTreeMap<_, _> =
            owners.iter().flat_map(|(owner, cpus)| cpus.iter().map(move |cpu| (cpu, *owner))).collect();
        for (cpu, _) in self.installed.extract_if(.., |cpu, _| !wanted.contains_key(cpu)) {
            let _ = self.turns.set(cpu, Plain(Turn::default()), 0);
        }
        let since_ns = clock::now().as_nanos() as u64;
        for (cpu, owner) in wanted {
            let turn = Plain(Turn { owner: owner.0, since_ns, ..Turn::default() });
            if self.installed.get(&cpu) != Some(&owner) && self.turns.set(cpu, turn, 0).is_ok() {
                self.installed.insert(cpu, owner);
            }
        }
    }

    /// Begins a new window, and returns the visits of the last.
    pub fn turn_over(&mut self, now: Time) -> Result<Vec<Visited>> {
        let (last, now) = (self.current, now.as_nanos() as u64);
        self.current = Window { began_ns: now, number: last.number + 1 };
        self.window.set(0, Plain(self.current), 0)?;
        let mut all: Vec<_> =
            self.installed.keys().filter_map(|cpu| self.visit_under_way(*cpu, last, now)).collect();
        let is_over = |(_, Plain(visits)): &(u64, Plain<Visits>)| visits.window != self.current.number as u32;
        for (key, Plain(visits)) in self.visits.iter().flatten().filter(is_over).collect::<Vec<_>>() {
            self.visits.remove(&key)?;
            let name =
                bytemuck::bytes_of(&visits.name).iter().copied().take_while(|byte| *byte != 0).collect();
            all.push(Visited { name: lossy(name), visits });
        }
        Ok(all)
    }

    /// One that never leaves would else never be named. It is counted when it does.
    fn visit_under_way(&self, cpu: u32, window: Window, now: u64) -> Option<Visited> {
        let Plain(turn) = self.turns.get(&cpu, 0).ok()?;
        let longest_ns = now.checked_sub(turn.since_ns).filter(|_| turn.whose == turn::VISITOR)?;
        let thread = turn.thread.cast_signed();
        let (stat, pid) = (threads::stat(thread)?, threads::process_of(thread)?);
        let total_ns = longest_ns.min(now.saturating_sub(window.began_ns));
        let visits = Visits {
            total_ns,
            longest_ns,
            cgroup: turn.cgroup,
            cpu,
            pid,
            flags: stat.flags,
            ..Visits::default()
        };
        Some(Visited { name: stat.comm, visits })
    }

    /// Gives this thread's CPU to an owner that does not exist, and sleeps.
    fn try_out(&mut self, own_pid: u32) -> Result<()> {
        const ATTEMPTS: usize = 20;
        let mut is_seen = || {
            let cpu = CpuSet::only(nix::sched::sched_getcpu()?.try_into()?);
            self.set_owners(&[(CgroupId(u64::MAX), cpu)]);
            std::thread::sleep(Duration::from_millis(1));
            self.set_owners(&[]);
            anyhow::Ok(self.turn_over(clock::now())?.iter().any(|one| one.visits.pid == own_pid))
        };
        // The thread may be moved to another CPU in between.
        let outcome = (0..ATTEMPTS).map(|_| is_seen()).find(|outcome| !matches!(outcome, Ok(false)));
        ensure!(outcome.transpose()?.is_some(), "the hook attached, but did not see a context switch");
        Ok(())
    }
}

impl Kernel {
    pub(super) fn prove_isolation(&mut self) {
        let own = self.events.own_pid;
        if let Some(result) = self.tracer.as_mut().map(|tracer| tracer.try_out(own)) {
            self.conclude(Capability::SwitchTracing, "a context switch was seen", result);
        }
        if !self.has_proven(Capability::SwitchTracing) {
            self.tracer = None;
        }
        let file = std::fs::File::options().write(true).open(interrupts::WORKQUEUES);
        match file.with_context(|| format!("cannot open {}", interrupts::WORKQUEUES)) {
            Ok(mut file) => {
                // This is no mask, so nothing changes.
                let _ = file.write(b"x");
                let is_it = |event: &KernelEvent| {
                    event.actor.pid == own && matches!(event.what, Happening::Steered(..))
                };
                let result = seen(&self.events.pick(is_it), "a write", is_it);
                self.conclude(Capability::QueueSteering, "a write to a workqueue's mask was seen", result);
            }
            Err(error) if self.is_waiting(Capability::QueueSteering) => {
                self.coverage.insert(Capability::QueueSteering, Status::Waiting(format!("{error:#}")));
            }
            Err(_) => {}
        }
    }
}
