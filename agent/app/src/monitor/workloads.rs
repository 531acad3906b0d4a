//! Finding the workloads among the cgroups.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use allocguard_core::engine::Input;
use allocguard_core::model::{
    CgroupId, CgroupState, CpuSet, Event, EventKind, Resource, Role, Time, Workload,
};
use anyhow::Result;

use super::{Gathered, Monitor};
use crate::audit::Body;
use crate::authorities::{Absent, Recognition, bundle};
use crate::host::folder::Folder;
use crate::host::{cgroups, processes};

#[derive(Default)]
pub struct Known {
    pub workload: Option<Workload>,
    /// As last read.
    pub state: CgroupState,
    /// The cgroup inside it where its runtime keeps the processes.
    pub leaf: Option<CgroupId>,
    /// That cgroup or else its own, with its folder, while patrols keep that open.
    pub folder: Option<(CgroupId, Rc<Folder>)>,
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
        let renames = self.authority.kind().names_by_ledger;
        let Some(cgroup) =
            self.tree.live.get(&id).filter(|_| renames || !self.workloads.contains_key(&id)).cloned()
        else {
            return;
        };
        let enclosing = cgroup.parent.and_then(|parent| self.tree.workload(parent));
        // A cluster that runs inside a pod is that pod's own business.
        let recognition = match enclosing {
            Some(_) if !renames => Recognition::NotAWorkload,
            _ => self.authority.recognise(&cgroup.path, created_at.is_none()).await,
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

    pub(super) fn absent_entries(&self) -> Vec<Absent> {
        let present = LazyCell::new(|| BTreeSet::from_iter(self.entries_with_cgroups()));
        self.authority.absent_entries(&|name| present.contains(name))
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
            self.authority.forget(&path);
        }
        self.unnamed.remove(&id);
        self.tree.remove(id);
    }

    /// One workload can be inside another, as in a ledger file or Nomad's pool, whose processes are then not the outer one's.
    pub(super) fn own_processes(&self, id: CgroupId) -> Vec<i32> {
        let in_cgroup = |id| cgroups::processes(&self.hierarchy.directory(&self.tree.path(id)));
        let mut pids = in_cgroup(id);
        if self.authority.kind().names_by_ledger {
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
