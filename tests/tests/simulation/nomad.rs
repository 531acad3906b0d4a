//! A second orchestrator on the node, with two cores of its own and an API whose watch lags.

use std::collections::BTreeMap;

use allocguard_core::engine::IN_FLIGHT;
use allocguard_core::model::{
    ApiLedger, CgroupId, CpuLedger, CpuSet, Doubt, Holder, Ledger, Part, TaskRunner, Terms, Time, Workload,
    WorkloadName,
};
use allocguard_core::rounds::Reading;

use crate::Dice;
use crate::authorities::NOMAD;
use crate::kernel::{Kernel, Writer};
use crate::kubelet::kubelets_cpus;
use crate::world::online_cpus;

#[derive(Default)]
pub struct Nomad {
    /// By the servers' record: each task's core, and its cgroup once it has one.
    tasks: BTreeMap<Holder, (CpuSet, Option<CgroupId>)>,
    placed: u32,
    pub is_api_down: bool,
    /// What the agent's follower has: the cores, when it read them, and whether its last attempt failed.
    snapshot: (BTreeMap<Holder, CpuSet>, Time, bool),
    pub is_read_wanted: bool,
    pub has_news: bool,
}

fn cores() -> CpuSet {
    &online_cpus() - &kubelets_cpus()
}

impl Nomad {
    /// Places a task, starts one or ends one.
    pub fn step(&mut self, dice: &mut Dice, kernel: &mut Kernel) {
        let free = &cores() - &CpuSet::union_of(self.tasks.values().map(|(core, _)| core));
        match self.tasks.keys().nth(dice.below(3)).cloned() {
            Some(holder) if let Some(cgroup) = self.tasks[&holder].1 => {
                kernel.remove(cgroup);
                self.tasks.remove(&holder);
            }
            Some(_) => self.start_tasks(kernel),
            None if let Some(core) = free.iter().next() => {
                self.placed += 1;
                let core = CpuSet::from_members([core.into()]).unwrap();
                self.tasks.insert(Holder::new(&format!("alloc{}", self.placed), "main"), (core, None));
            }
            None => {}
        }
    }

    pub fn start_tasks(&mut self, kernel: &mut Kernel) {
        for (holder, (core, cgroup)) in self.tasks.iter_mut().filter(|(_, (_, cgroup))| cgroup.is_none()) {
            let created_at = kernel.now;
            let id = *cgroup.insert(kernel.create(|id| {
                let name = WorkloadName { name: format!("c{}", id.0), ..WorkloadName::default() };
                Workload { authority: NOMAD, created_at, ..Workload::new(holder.clone(), name) }
            }));
            kernel.write(id, core, Writer::Nomad);
            kernel.start(id, false);
        }
    }

    /// The follower's query comes back, if there is anything for it to say.
    pub fn answer(&mut self, now: Time) {
        let cores = self.tasks.iter().map(|(holder, (core, _))| (holder.clone(), core.clone())).collect();
        let (known, _, has_failed) = &mut self.snapshot;
        if self.is_api_down {
            self.has_news |= !std::mem::replace(has_failed, true);
        } else if std::mem::take(&mut self.is_read_wanted) || *has_failed || *known != cores {
            (self.snapshot, self.has_news) = ((cores, now, false), true);
        }
    }

    pub fn reading(&self) -> Reading {
        let (exclusive, read_at, has_failed) = self.snapshot.clone();
        let runner = TaskRunner { program: "Nomad".into(), ..TaskRunner::default() };
        let groups = exclusive.keys().map(|holder| holder.group.clone()).collect();
        let api = Some(ApiLedger { groups, runner: Some(runner), ..ApiLedger::default() });
        let cpus = match has_failed {
            true => Part::unreadable(Doubt::new("record", "no answer")),
            false => Part::trusted(CpuLedger {
                pool: &cores() - &CpuSet::union_of(exclusive.values()),
                exclusive,
                ..CpuLedger::default()
            }),
        };
        let terms = Terms { entries_are_for_life: true, ..Terms::NONE };
        let ledger = Ledger { terms, cpus, api, grace: IN_FLIGHT, ..Ledger::default() };
        Reading { ledger, vouched: true, api_read_at: Some(read_at), ..Reading::default() }
    }

    /// Where each running task belongs.
    pub fn placements(&self) -> Vec<(CgroupId, CpuSet)> {
        self.tasks.values().filter_map(|(core, cgroup)| Some(((*cgroup)?, core.clone()))).collect()
    }
}
