//! Finding the workloads among the cgroups, and reading their state.

use std::collections::{BTreeMap, BTreeSet};

use allocguard_core::engine::Input;
use allocguard_core::model::{CgroupId, CgroupState, CpuSet, Resource, Role, Time, Workload};
use anyhow::Result;

use super::{Gathered, Monitor};
use crate::host::folder::Folder;
use crate::host::{cgroups, clock, processes};
use crate::sources::Recognition;

#[derive(Default)]
pub struct Known {
    pub workload: Option<Workload>,
    running: bool,
    created_at: Time,
    /// The affinity that its first process had asked for before it came.
    pub arrived_with: Option<CpuSet>,
    inherited_affinity: Option<CpuSet>,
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
        if self.unnamed.remove(&id) && matches!(recognition, Recognition::Workload(_)) {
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
    }

    pub(super) fn remove_cgroup(&mut self, id: CgroupId, gathered: &mut Gathered) {
        self.note_ended_container(id);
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
        let at = clock::now();
        let (known, directory) =
            (self.workloads.get_mut(&id)?, self.hierarchy.directory(&self.tree.path(id)));
        // Processes first: once one of them runs, the values read afterwards are the runtime's final ones.
        let leaf = Some(Folder::open(&directory)?).filter(Folder::is_leaf);
        let pids = leaf.as_ref().map_or_else(|| cgroups::processes(&directory), cgroups::own_processes);
        let was_running = known.running;
        known.running =
            !pids.is_empty() && (was_running || pids.iter().any(|pid| processes::is_workload(*pid)));
        if known.role() == Role::Sandbox {
            return Some(CgroupState { at, running: known.running, ..CgroupState::default() });
        }
        self.schedule.newcomers.extend((known.running && !was_running).then_some(id));
        let read = |resource| {
            let own = leaf.as_ref().and_then(|leaf| self.hierarchy.read_own_cpuset(leaf, resource));
            own.or_else(|| self.hierarchy.read_cpuset(&directory, resource))
        };
        let (cpus, mems) = (read(Resource::Cpus)?, read(Resource::Mems)?);
        if known.role() == Role::Pool {
            // On cgroup v1 it has no CPUs until its first allocation.
            known.running = !cpus.effective.is_empty();
        } else if thorough {
            known.inherited_affinity =
                processes::inherited_affinity(&pids, &cpus.effective, known.arrived_with.as_ref());
        }
        Some(CgroupState {
            at,
            running: known.running,
            cpus,
            mems,
            inherited_affinity: known.inherited_affinity.clone(),
        })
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
