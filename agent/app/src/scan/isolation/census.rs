//! What each thread on some CPUs has done since the last reading.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allocguard_core::model::{CgroupId, CpuSet, ThreadRun, Time};
use procfs::process::Stat;

use super::runners::{Runners, Sighting};
use crate::host::cpu_times::from_ticks;
use crate::host::folder::Folder;
use crate::host::{cgroups, processes, threads};
use crate::workloads::Inventory;

/// One thread's totals.
#[derive(Clone, Copy, Default)]
struct Totals {
    started: Time,
    cpu: u32,
    is_runnable: bool,
    ran: Duration,
    waited: Duration,
    children_ran: Duration,
    migrations: Option<u64>,
}

impl Totals {
    fn read(thread: i32, stat: &Stat, cpu: u32) -> Option<Self> {
        let [ran, waited] = threads::times(thread)?;
        Some(Self {
            started: from_ticks(stat.starttime),
            cpu,
            is_runnable: stat.state == 'R',
            ran,
            waited,
            children_ran: from_ticks(stat.cutime.saturating_add(stat.cstime).try_into().unwrap_or(0)),
            migrations: threads::migrations(thread),
        })
    }
}

#[derive(Default)]
pub struct Census {
    /// The threads that were on the CPUs, at the end of the window that ended then.
    last: (Time, BTreeMap<i32, Totals>),
}

/// The cgroups whose threads can be on these CPUs. A sandbox's cpuset is not read, so that is one of them.
fn within_reach<'a>(
    inventory: &'a Inventory,
    cpus: &'a CpuSet,
    only: Option<&'a [CgroupId]>,
) -> impl Iterator<Item = CgroupId> {
    let is_wanted = move |workload: Option<CgroupId>| match only {
        Some(owners) => workload.is_some_and(|id| owners.contains(&id)),
        None => workload.and_then(|id| inventory.workloads.get(&id)).is_none_or(|record| {
            record.state.cpus.effective.is_empty() || record.state.cpus.effective.intersects(cpus)
        }),
    };
    inventory.tree.live.iter().filter(move |(_, cgroup)| is_wanted(cgroup.workload)).map(|(id, _)| *id)
}

impl Census {
    /// Tells of the threads that were on these CPUs at both ends of the window, or were born in it.
    pub fn take(
        &mut self,
        mut runners: Runners,
        cpus: &CpuSet,
        only: Option<&[CgroupId]>,
        (began, ended): (Time, Time),
    ) -> Vec<ThreadRun> {
        let (taken_at, before) = std::mem::replace(&mut self.last, (ended, BTreeMap::new()));
        let (inventory, mut runs, mut parents) = (runners.inventory, Vec::new(), BTreeSet::new());
        for cgroup in within_reach(inventory, cpus, only) {
            for thread in Folder::open(&inventory.directory(cgroup)).iter().flat_map(cgroups::own_threads) {
                // Each of these steps is dearer than the one before, and rules most threads out.
                let Some(affinity) = processes::affinity(thread).filter(|mask| mask.intersects(cpus)) else {
                    continue;
                };
                let Some(stat) = threads::stat(thread) else { continue };
                let cpu = stat.processor.map(i32::cast_unsigned).filter(|cpu| cpus.contains(*cpu));
                let Some(now) = cpu.and_then(|cpu| Totals::read(thread, &stat, cpu)) else { continue };
                self.last.1.insert(thread, now);
                let known = before
                    .get(&thread)
                    .copied()
                    .filter(|old| taken_at == began && old.started == now.started);
                let newborn = Totals { migrations: Some(0), cpu: now.cpu, ..Totals::default() };
                let Some(old) = known.or((now.started >= began).then_some(newborn)) else { continue };
                let (ran, waited) = (now.ran.saturating_sub(old.ran), now.waited.saturating_sub(old.waited));
                let was_runnable = old.is_runnable && now.is_runnable && old.cpu == now.cpu;
                if ran.is_zero() && waited.is_zero() && !was_runnable {
                    continue;
                }
                let children_ran = now.children_ran.saturating_sub(old.children_ran);
                let seen = Sighting {
                    cpu: now.cpu,
                    cgroup,
                    name: stat.comm,
                    flags: stat.flags,
                    ran: ran + children_ran,
                };
                let runner = runners.describe(seen, || threads::process_of(thread));
                runs.push(ThreadRun {
                    cpu: now.cpu,
                    ran,
                    waited,
                    // Each thread of a process shows the same children.
                    children_ran: if parents.insert(runner.actor.pid) {
                        children_ran
                    } else {
                        Duration::ZERO
                    },
                    runner,
                    affinity,
                    has_stayed: old.migrations.is_some() && old.migrations == now.migrations,
                    was_runnable,
                });
            }
        }
        runs
    }
}
