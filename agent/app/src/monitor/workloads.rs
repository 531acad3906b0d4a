//! Finding the workloads among the cgroups, and reading their state.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use allocguard_core::engine::Input;
use allocguard_core::model::{
    CgroupId, CgroupState, CpuSet, Event, EventKind, Resource, Role, Time, Workload,
};
use anyhow::Result;

use super::{Gathered, Monitor};
use crate::audit::Body;
use crate::host::folder::Folder;
use crate::host::placing::Placing;
use crate::host::{cgroups, clock, processes};
use crate::repair::cpusets::Neighbours;
use crate::sources::file::Absent;
use crate::sources::{Recognition, bundle};

#[derive(Default)]
pub struct Known {
    pub workload: Option<Workload>,
    /// As last read.
    pub state: CgroupState,
    /// The cgroup inside it where its runtime keeps the processes.
    pub leaf: Option<CgroupId>,
    /// One of those processes.
    pub process: Option<i32>,
    /// A digest of its devices, from before they were last inspected.
    pub glimpse: Option<u64>,
    /// By resource, when a write to it or its leaf was last seen.
    pub written_at: [Time; 2],
    created_at: Time,
    /// The affinity that its first process had asked for before it came.
    pub arrived_with: Option<CpuSet>,
    /// A process of it has been compared with the mounts that it was promised.
    pub mounts_seen: bool,
    /// Of each file, when it was last written by others, and what.
    pub last_writes: BTreeMap<Resource, (Time, Option<CpuSet>)>,
}

impl Known {
    pub fn role(&self) -> Role {
        self.workload.as_ref().map_or(Role::Ordinary, |workload| workload.role)
    }
}

impl Monitor {
    pub(super) async fn scan_tree(&mut self, gathered: &mut Gathered) -> Result<()> {
        for gone in self.tree.rescan(&self.hierarchy.root)? {
            self.remove_cgroup(gone, gathered);
        }
        for cgroup in self.tree.live.keys().copied().collect::<Vec<_>>() {
            self.classify(cgroup, None, gathered).await;
        }
        Ok(())
    }

    pub(super) async fn name_the_unnamed(&mut self, gathered: &mut Gathered) {
        for cgroup in self.unnamed.clone() {
            self.classify(cgroup, None, gathered).await;
        }
    }

    /// Works out which workload a cgroup is or belongs to. `created_at` is given for one that was just made.
    pub(super) async fn classify(&mut self, id: CgroupId, created_at: Option<Time>, gathered: &mut Gathered) {
        let renames = self.source.names_by_ledger();
        let Some(cgroup) =
            self.tree.live.get(&id).filter(|_| renames || !self.workloads.contains_key(&id)).cloned()
        else {
            return;
        };
        let enclosing = cgroup.parent.and_then(|parent| self.tree.workload(parent));
        // A cluster that runs inside a pod is that pod's own business.
        let recognition = match enclosing {
            Some(_) if !renames => Recognition::NotAWorkload,
            _ => self.source.recognise(&cgroup.path, created_at.is_none()).await,
        };
        let is_named_late = self.unnamed.remove(&id) && matches!(recognition, Recognition::Workload(_));
        if is_named_late {
            self.tree.adopt_descendants(id);
        }
        let workload = match recognition {
            Recognition::Workload(mut workload) => {
                let known = self.workloads.entry(id).or_default();
                known.created_at = known.created_at.max(created_at.unwrap_or(workload.created_at));
                workload.created_at = known.created_at;
                workload.manages_devices |= self.settings.is_infrastructure(&workload.name);
                known.workload = Some((*workload).clone());
                gathered.inputs.push(Input::Workload(id, workload));
                gathered.touched.insert(id);
                Some(id)
            }
            Recognition::Unnamed => {
                self.unnamed.insert(id);
                None
            }
            Recognition::NotAWorkload => {
                gathered.inputs.extend(self.workloads.remove(&id).map(|_| Input::Gone(id)));
                enclosing
            }
        };
        if let Some(cgroup) = self.tree.live.get_mut(&id) {
            cgroup.workload = workload;
        }
        let is_child = |(_, cgroup): &(&CgroupId, &cgroups::Cgroup)| cgroup.parent == Some(id);
        let children = is_named_late
            .then(|| self.tree.live.range(id..).filter(is_child).map(|(child, _)| *child).collect());
        children.unwrap_or(vec![id]).into_iter().for_each(|cgroup| self.note_leaf(cgroup));
    }

    /// Takes note if this cgroup is the one that its workload's runtime has made for the processes.
    fn note_leaf(&mut self, id: CgroupId) {
        let Some(cgroup) = self.tree.live.get(&id).filter(|cgroup| cgroup.workload == cgroup.parent) else {
            return;
        };
        if let Some(known) = cgroup.parent.and_then(|parent| self.workloads.get_mut(&parent))
            && known.leaf != Some(id)
            && known.workload.as_ref().is_some_and(|workload| bundle::is_leaf_of(workload, &cgroup.path))
        {
            known.leaf = Some(id);
        }
    }

    /// The workload whose leaf this cgroup is, or else the cgroup itself.
    pub(super) fn outer_of(&self, id: CgroupId) -> CgroupId {
        let has_it =
            |workload: &CgroupId| self.workloads.get(workload).is_some_and(|known| known.leaf == Some(id));
        self.tree.workload(id).filter(has_it).unwrap_or(id)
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

    pub(super) fn absent_entries(&self) -> Vec<Absent> {
        let present = LazyCell::new(|| BTreeSet::from_iter(self.entries_with_cgroups()));
        self.source.absent_entries(|name| present.contains(name))
    }

    fn entries_with_cgroups(&self) -> impl Iterator<Item = &str> {
        self.workloads.values().filter_map(|known| Some(&*known.workload.as_ref()?.holder.group))
    }

    pub(super) fn report_absent_entries(&mut self) {
        for Absent { name, description, is_stopped } in self.absent_entries() {
            if !is_stopped && self.absent_entries.insert(name) {
                let event =
                    Event::new(EventKind::EntryUnchecked, format!("Not checked: {description}."), None);
                self.records.push(Body::Event(event.into()));
            }
        }
    }

    pub(super) fn remove_cgroup(&mut self, id: CgroupId, gathered: &mut Gathered) {
        self.note_ended_container(id);
        if let Some(known) = self.workloads.get_mut(&self.outer_of(id)) {
            known.leaf.take_if(|leaf| *leaf == id);
        }
        gathered.inputs.extend(self.workloads.remove(&id).map(|_| Input::Gone(id)));
        // By now the path may be a later cgroup's.
        let path = self.tree.path(id);
        if self
            .workloads
            .range(id..)
            .all(|(later, _)| self.tree.get(*later).is_none_or(|later| later.path != path))
        {
            self.source.forget(&path);
        }
        self.unnamed.remove(&id);
        self.tree.remove(id);
    }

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
        let has_workloads_inside = || self.source.names_by_ledger() && !self.workloads_below(id).is_empty();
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
                state.inherited_affinity =
                    processes::inherited_affinity(&pids, &state.cpus.effective, known.arrived_with.as_ref());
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

    /// One workload can be inside another, as in a ledger file or Nomad's pool, whose processes are then not the outer one's.
    pub(super) fn own_processes(&self, id: CgroupId) -> Vec<i32> {
        let in_cgroup = |id| cgroups::processes(&self.hierarchy.directory(&self.tree.path(id)));
        let mut pids = in_cgroup(id);
        if self.source.names_by_ledger() {
            let inner: BTreeSet<_> = self.workloads_below(id).into_iter().flat_map(in_cgroup).collect();
            pids.retain(|pid| !inner.contains(pid));
        }
        pids
    }

    pub(super) fn workloads_below(&self, id: CgroupId) -> Vec<CgroupId> {
        let parent = |id: &CgroupId| self.tree.get(*id)?.parent;
        let is_below =
            |workload: &CgroupId| std::iter::successors(parent(workload), parent).any(|above| above == id);
        self.workloads.range(id..).map(|(workload, _)| *workload).filter(is_below).collect()
    }

    pub fn workload_count(&self) -> usize {
        self.workloads.len()
    }

    pub fn workload_pids(&self) -> BTreeSet<i32> {
        self.workloads.keys().flat_map(|id| self.own_processes(*id)).collect()
    }

    /// Running containers that could not be named, by cgroup path.
    pub fn unnamed_containers(&self) -> Vec<String> {
        let paths = self.unnamed.iter().map(|id| self.tree.path(*id));
        paths
            .filter(|path| {
                cgroups::processes(&self.hierarchy.directory(path)).into_iter().any(processes::is_workload)
            })
            .map(|path| path.to_string())
            .collect()
    }
}
