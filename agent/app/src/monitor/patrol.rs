//! How much of the node is looked at every five seconds.
//!
//! A scan reads some ten files for each workload, and no event is handled meanwhile. So a busy node with working
//! hooks is patrolled instead: a few containers in turn, and a few values that change when much else does.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use allocguard_core::model::{CgroupId, CpuSet, Resource, Role, Time};

use super::Monitor;
use crate::host::{clock, cpusets};
use crate::kernel::{Capability, Status};

pub const INTERVAL: Duration = Duration::from_secs(5);
/// With no more workloads than this, each look is a scan.
const FEW_WORKLOADS: usize = 20;
const CONTAINERS_PER_PATROL: usize = 5;
const SCAN_INTERVAL: Duration = Duration::from_secs(3600);
/// A read also looks the allocated devices up on the host.
pub const READ_INTERVAL: Duration = Duration::from_secs(300);
const HOOKS: [Capability; 3] = [Capability::CgroupEvents, Capability::TaskMoves, Capability::CpusetWrites];

#[derive(Clone, Copy, PartialEq)]
pub enum Look {
    /// Only at what events have touched.
    Events,
    Patrol,
    Scan,
}

#[derive(Default)]
pub struct Schedule {
    pub next_look: Time,
    next_scan: Time,
    /// As it was before the last scan.
    machine: Machine,
    last_visited: Option<CgroupId>,
    /// Workloads that have started since the last look.
    pub newcomers: BTreeSet<CgroupId>,
}

#[derive(Default, PartialEq)]
struct Machine {
    online: Option<CpuSet>,
    /// A cpuset partition takes its CPUs out of these.
    of_root: Option<CpuSet>,
    /// Rises whenever a device comes, goes or changes its driver.
    uevents: Option<String>,
}

impl Schedule {
    pub fn request_scan(&mut self) {
        (self.next_look, self.next_scan) = (Time::ZERO, Time::ZERO);
    }

    pub fn finish(&mut self, look: Look) {
        if look != Look::Events {
            self.next_look = clock::now() + INTERVAL;
        }
        if look == Look::Scan {
            self.next_scan = clock::now() + SCAN_INTERVAL;
            self.newcomers.clear();
        }
    }
}

impl Monitor {
    pub(super) fn choose_look(&mut self, now: Time) -> Look {
        if now < self.schedule.next_look {
            return Look::Events;
        }
        let machine = Machine {
            online: cpusets::online_cpus(),
            of_root: cpusets::read_list(self.hierarchy.effective_file(&self.hierarchy.root, Resource::Cpus)),
            uevents: fs::read_to_string("/sys/kernel/uevent_seqnum").ok(),
        };
        let is_proven = |hook| {
            self.kernel
                .as_ref()
                .is_some_and(|kernel| matches!(kernel.coverage.get(hook), Some(Status::Proven(_))))
        };
        let may_patrol = now < self.schedule.next_scan
            && machine == self.schedule.machine
            && self.workloads.len() > FEW_WORKLOADS
            && HOOKS.iter().all(is_proven)
            && !self.source.names_by_ledger()
            && !self.engine.suspects_a_device();
        self.schedule.machine = machine;
        if may_patrol { Look::Patrol } else { Look::Scan }
    }

    /// Those whose turn it is, and those that something is or may be wrong with.
    pub(super) fn workloads_to_patrol(&mut self) -> BTreeSet<CgroupId> {
        let last = self.schedule.last_visited;
        let containers =
            self.workloads.iter().filter(|(_, known)| known.role() != Role::Sandbox).map(|(id, _)| *id);
        let in_turn =
            containers.clone().filter(|id| Some(*id) > last).chain(containers).take(CONTAINERS_PER_PATROL);
        let mut chosen: BTreeSet<_> = in_turn.inspect(|id| self.schedule.last_visited = Some(*id)).collect();
        chosen.extend(self.engine.troubled_workloads().chain(std::mem::take(&mut self.schedule.newcomers)));
        chosen
    }
}
