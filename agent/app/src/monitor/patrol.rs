//! How much of the node is looked at every five seconds.
//!
//! A scan reads some ten files for each workload, and no event is handled meanwhile. So a busy node with working
//! hooks is patrolled instead: a glance at every other container, and at a few values that change when much else does.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use allocguard_core::model::{CgroupId, CpuSet, Resource, Time};

use super::Monitor;
use crate::host::{clock, cpusets};
use crate::kernel::Capability;

pub const INTERVAL: Duration = Duration::from_secs(5);
/// With no more workloads than this, each look is a scan.
const FEW_WORKLOADS: usize = 20;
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
    /// Patrols take turns, between two halves of the containers.
    is_odd: bool,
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

    /// Makes the next look a scan, without bringing it forward.
    pub fn scan_next(&mut self) {
        self.next_scan = Time::ZERO;
    }

    /// That is the dearest part of a patrol, and every ten seconds is soon enough.
    pub fn asks_the_authority(&self) -> bool {
        self.is_odd
    }

    pub fn finish(&mut self, look: Look) {
        self.is_odd ^= look == Look::Patrol;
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
        let is_proven =
            |hook: &Capability| self.kernel.as_ref().is_some_and(|kernel| kernel.has_proven(*hook));
        if machine.online != self.schedule.machine.online {
            self.unseen.explained_at = now;
        }
        let may_patrol = now < self.schedule.next_scan
            && machine == self.schedule.machine
            && self.workloads.len() > FEW_WORKLOADS
            && HOOKS.iter().all(is_proven)
            && !self.authority.kind().names_by_ledger
            && !self.engine.suspects_a_device();
        self.schedule.machine = machine;
        if may_patrol { Look::Patrol } else { Look::Scan }
    }

    /// One whose turn it is, those that a glance finds changed, and those that something is or may be wrong with.
    pub(super) fn workloads_to_patrol(&mut self) -> BTreeSet<CgroupId> {
        let watched =
            self.workloads.iter().filter(|(_, known)| known.role().is_placed() || known.state.is_at_work);
        let watched: Vec<_> = watched.map(|(id, _)| *id).collect();
        let in_turn = watched.iter().find(|id| Some(**id) > self.schedule.last_visited).or(watched.first());
        self.schedule.last_visited = in_turn.copied();
        // By a hash and not by position, so that a container keeps its half while others come and go.
        let is_odd = |id: &CgroupId| id.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 63 == 1;
        let half: Vec<_> = watched.iter().copied().filter(|id| is_odd(id) == self.schedule.is_odd).collect();
        let mut chosen = self.glance_at(&half);
        chosen.extend(self.schedule.last_visited);
        chosen.extend(self.engine.troubled_workloads().chain(std::mem::take(&mut self.schedule.newcomers)));
        chosen
    }
}
