//! Reading where a workload runs.

use allocguard_core::model::{CgroupId, CgroupState, Resource, Role};

use super::unseen::Unseen;
use crate::host::folder::Folder;
use crate::host::{cgroups, clock, processes};
use crate::workloads::Inventory;

/// Only a `thorough` look, as in a scan, goes through the workload's threads.
pub fn observe(
    inventory: &mut Inventory,
    unseen: &mut Unseen,
    id: CgroupId,
    thorough: bool,
) -> Option<CgroupState> {
    let (at, hierarchy, placing) = (clock::now(), &inventory.hierarchy, inventory.placing(id));
    let has_workloads_inside =
        || inventory.may_have_workloads_inside(id) && !inventory.workloads_below(id).is_empty();
    let record = inventory.workloads.get(&id)?;
    // Processes first: once one of them runs, the values read afterwards are the runtime's final ones.
    let childless = Some(Folder::open(&placing.directory)?).filter(Folder::is_leaf);
    let pids = match &childless {
        Some(cgroup) if record.role() == Role::Sandbox => cgroups::own_threads(cgroup),
        Some(cgroup) => cgroups::own_processes(cgroup),
        None => cgroups::processes(&placing.directory),
    };
    let running =
        !pids.is_empty() && (record.state.running || pids.iter().any(|pid| processes::is_workload(*pid)));
    let is_more_than_a_pause = || pids.len() > 1 && !pids.iter().all(|pid| processes::is_pause(*pid));
    let is_at_work = running
        && (record.role() == Role::Unplaced || (record.role() == Role::Sandbox && is_more_than_a_pause()));
    let read = |resource| {
        let own = childless.as_ref().and_then(|cgroup| hierarchy.read_own_cpuset(cgroup, resource));
        let mut file = own.or_else(|| placing.read(hierarchy, resource))?;
        if file.effective != file.configured && !file.configured.is_empty() {
            if resource == Resource::Cpus && childless.is_none() && !has_workloads_inside() {
                placing.add_partitions(hierarchy, &mut file);
            }
            file.limit = placing.limit_on(hierarchy, resource, &file.configured);
        }
        if resource == Resource::Cpus && hierarchy.is_v1() {
            file.ceiling = placing.directory.parent().map(|above| hierarchy.effective(above, resource));
        }
        if resource == Resource::Cpus && is_at_work && childless.is_none() {
            file.effective = placing.reach_of_threads(hierarchy);
        }
        Some(file)
    };
    let mut state = CgroupState { at, running, is_at_work, leaf: record.leaf, ..CgroupState::default() };
    if record.role().is_placed() || is_at_work {
        (state.cpus, state.mems) = (read(Resource::Cpus)?, read(Resource::Mems)?);
    }
    match record.role() {
        // On cgroup v1 it has no CPUs until its first allocation.
        Role::Pool => state.running = !state.cpus.effective.is_empty(),
        role if thorough && role.is_placed() => {
            let inherited =
                processes::inherited_affinity(&pids, &state.cpus.effective, record.arrived_with.as_ref());
            // A partition below the processes takes CPUs from them, as CRI-O's does beside shared CPUs.
            state.inherited_affinity =
                inherited.filter(|mask| *mask != hierarchy.effective(placing.inner(), Resource::Cpus));
        }
        _ => state.inherited_affinity.clone_from(&record.state.inherited_affinity),
    }
    let record = inventory.workloads.get_mut(&id)?;
    unseen.compare(id, record, &state);
    let process = pids.first().copied();
    record.has_newcomer = !thorough && (record.has_newcomer || record.process != process);
    (record.state, record.process) = (state.clone(), process);
    Some(state)
}
