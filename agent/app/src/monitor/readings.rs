//! Reading where a workload runs.

use std::collections::BTreeSet;

use allocguard_core::engine::Input;
use allocguard_core::model::{CgroupId, CgroupState, Resource, Role};

use super::Monitor;
use crate::host::folder::Folder;
use crate::host::placing::Placing;
use crate::host::{cgroups, clock, processes};
use crate::repair::cpusets::Neighbours;

impl Monitor {
    pub(super) fn observe_all(
        &mut self,
        cgroups: &BTreeSet<CgroupId>,
        thorough: &BTreeSet<CgroupId>,
    ) -> Vec<Input> {
        let observe = |id: &CgroupId| Some(Input::Observed(*id, self.observe(*id, thorough.contains(id))?));
        cgroups.iter().filter_map(observe).collect()
    }

    /// Only a `thorough` look, as in a scan, goes through the workload's threads.
    pub(super) fn observe(&mut self, id: CgroupId, thorough: bool) -> Option<CgroupState> {
        let (at, placing) = (clock::now(), self.placing(id));
        let has_workloads_inside =
            || self.authority.kind().names_by_ledger && !self.workloads_below(id).is_empty();
        let known = self.workloads.get(&id)?;
        // Processes first: once one of them runs, the values read afterwards are the runtime's final ones.
        let childless = Some(Folder::open(&placing.directory)?).filter(Folder::is_leaf);
        let pids = match &childless {
            Some(cgroup) if known.role() == Role::Sandbox => cgroups::own_threads(cgroup),
            Some(cgroup) => cgroups::own_processes(cgroup),
            None => cgroups::processes(&placing.directory),
        };
        let running =
            !pids.is_empty() && (known.state.running || pids.iter().any(|pid| processes::is_workload(*pid)));
        let is_more_than_a_pause = || pids.len() > 1 && !pids.iter().all(|pid| processes::is_pause(*pid));
        let is_at_work = running
            && (known.role() == Role::Unplaced || (known.role() == Role::Sandbox && is_more_than_a_pause()));
        let read = |resource| {
            let own = childless.as_ref().and_then(|cgroup| self.hierarchy.read_own_cpuset(cgroup, resource));
            let mut file = own.or_else(|| placing.read(&self.hierarchy, resource))?;
            if file.effective != file.configured && !file.configured.is_empty() {
                if resource == Resource::Cpus && childless.is_none() && !has_workloads_inside() {
                    placing.add_partitions(&self.hierarchy, &mut file);
                }
                file.limit = placing.limit_on(&self.hierarchy, resource, &file.configured);
            }
            if resource == Resource::Cpus && self.hierarchy.is_v1() {
                file.ceiling =
                    placing.directory.parent().map(|above| self.hierarchy.effective(above, resource));
            }
            if resource == Resource::Cpus && is_at_work && childless.is_none() {
                file.effective = placing.reach_of_threads(&self.hierarchy);
            }
            Some(file)
        };
        let mut state = CgroupState { at, running, is_at_work, leaf: known.leaf, ..CgroupState::default() };
        if known.role().is_placed() || is_at_work {
            (state.cpus, state.mems) = (read(Resource::Cpus)?, read(Resource::Mems)?);
        }
        match known.role() {
            // On cgroup v1 it has no CPUs until its first allocation.
            Role::Pool => state.running = !state.cpus.effective.is_empty(),
            role if thorough && role.is_placed() => {
                let inherited =
                    processes::inherited_affinity(&pids, &state.cpus.effective, known.arrived_with.as_ref());
                // A partition below the processes takes CPUs from them, as CRI-O's does beside shared CPUs.
                state.inherited_affinity = inherited
                    .filter(|mask| *mask != self.hierarchy.effective(placing.inner(), Resource::Cpus));
            }
            _ => state.inherited_affinity.clone_from(&known.state.inherited_affinity),
        }
        self.remember(id, &state, pids.first().copied());
        Some(state)
    }

    fn remember(&mut self, id: CgroupId, state: &CgroupState, process: Option<i32>) {
        let Some(known) = self.workloads.get_mut(&id) else { return };
        let before = std::mem::replace(&mut known.state, state.clone());
        known.process = process;
        self.schedule.newcomers.extend((state.running && !before.running).then_some(id));
        for resource in Resource::BOTH.into_iter().filter(|_| before.running && before.leaf == state.leaf) {
            let (old, new) = (before.file(resource), state.file(resource));
            // A cgroup that loses the controller reads as empty, with no write to it.
            let has_changed =
                (&old.configured, &old.outer) != (&new.configured, &new.outer) && !new.configured.is_empty();
            if has_changed && known.role().is_placed() && known.written_at[resource as usize] < before.at {
                self.unseen.note(id, resource, (before.at, state.at));
            }
        }
    }

    pub(super) fn placing(&self, id: CgroupId) -> Placing {
        let directory = |id| self.hierarchy.directory(&self.tree.path(id));
        Placing {
            directory: directory(id),
            leaf: self.workloads.get(&id).and_then(|known| known.leaf).map(directory),
        }
    }

    pub(super) fn neighbours(&self, of: CgroupId) -> Neighbours {
        let directory = |id: &CgroupId| self.hierarchy.directory(&self.tree.path(*id));
        let others = self.workloads.iter().filter(|(id, known)| **id != of && known.state.running);
        let idle =
            others.clone().filter(|(_, known)| known.role() == Role::Sandbox && !known.state.is_at_work);
        Neighbours {
            exclusive: self.engine.exclusive_cpus().clone(),
            owners: others
                .filter_map(|(id, _)| Some((directory(id), self.engine.exclusive_cpus_of(*id)?.clone())))
                .collect(),
            idle: idle.map(|(id, _)| directory(id)).collect(),
        }
    }
}
