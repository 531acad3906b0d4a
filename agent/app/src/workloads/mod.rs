//! Who is who: the node's cgroups, the workloads among them, and the processes of each.

mod finding;
mod origins;
mod requests;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;

use allocguard_core::model::{Actor, AuthorityId, CgroupId, CgroupState, CpuSet, Role, Time, Workload};

pub use self::origins::RuntimeClients;
pub use self::requests::OpenCalls;
pub use self::values::Values;
use crate::authorities::Kind;
use crate::host::cgroups::{self, Hierarchy, Tree};
use crate::host::folder::Folder;
use crate::host::placing::Placing;
use crate::host::processes;
use crate::kernel::KernelEvent;
use crate::settings::Settings;

pub struct Inventory {
    pub hierarchy: Hierarchy,
    pub tree: Tree,
    /// Boxed, since a map keeps room for up to twice the values that it has.
    pub workloads: BTreeMap<CgroupId, Box<Record>>,
    /// Containers that could not be named, and so are not judged.
    unnamed: BTreeSet<CgroupId>,
    settings: Settings,
}

/// What is kept about a workload between two looks.
pub struct Record {
    pub workload: Workload,
    /// Its cgroup as it was last read.
    pub state: CgroupState,
    /// The cgroup inside it where its runtime keeps the processes.
    pub leaf: Option<CgroupId>,
    /// The leaf or else its own cgroup, with the folder of that, while patrols keep it open.
    pub folder: Option<(CgroupId, Rc<Folder>)>,
    /// One of its processes.
    pub process: Option<i32>,
    /// A process has joined it since the last thorough look.
    pub has_newcomer: bool,
    /// A digest of its devices, from before they were last inspected.
    pub glimpse: Option<u64>,
    /// By resource, when a write to it or its leaf was last seen.
    pub written_at: [Time; 2],
    /// The affinity that its first process had asked for before it came.
    pub arrived_with: Option<CpuSet>,
    /// A process of it has been compared with the mounts that it was promised.
    pub mounts_seen: bool,
    /// By resource, when its file was last written by others, and what.
    pub last_writes: [Option<(Time, Option<CpuSet>)>; 2],
}

impl Record {
    fn new(workload: Workload) -> Self {
        let (state, leaf, folder, process, glimpse, written_at, arrived_with, mounts_seen, last_writes) =
            Default::default();
        Self {
            workload,
            state,
            leaf,
            folder,
            process,
            has_newcomer: false,
            glimpse,
            written_at,
            arrived_with,
            mounts_seen,
            last_writes,
        }
    }

    pub fn role(&self) -> Role {
        self.workload.role
    }

    pub fn kind(&self) -> &'static Kind {
        Kind::of(self.workload.authority)
    }
}

impl Inventory {
    pub fn new(settings: &Settings, hierarchy: Hierarchy) -> Self {
        let (tree, workloads, unnamed) = Default::default();
        Self { hierarchy, tree, workloads, unnamed, settings: settings.clone() }
    }

    pub fn workload(&self, id: CgroupId) -> Option<&Workload> {
        self.workloads.get(&id).map(|record| &record.workload)
    }

    pub fn has_workloads_of(&self, authority: AuthorityId) -> bool {
        self.workloads.values().any(|record| record.workload.authority == authority)
    }

    pub fn directory(&self, id: CgroupId) -> PathBuf {
        self.hierarchy.directory(&self.tree.path(id))
    }

    pub fn placing(&self, id: CgroupId) -> Placing {
        let leaf = self.workloads.get(&id).and_then(|record| record.leaf);
        Placing { directory: self.directory(id), leaf: leaf.map(|leaf| self.directory(leaf)) }
    }

    pub fn actor_of(&self, event: &KernelEvent) -> Actor {
        Actor { cgroup: self.tree.path(event.actor_cgroup), ..event.actor.clone() }
    }

    /// The workload whose leaf this cgroup is, or else the cgroup itself.
    pub fn outer_of(&self, id: CgroupId) -> CgroupId {
        let has_it =
            |workload: &CgroupId| self.workloads.get(workload).is_some_and(|record| record.leaf == Some(id));
        self.tree.workload(id).filter(has_it).unwrap_or(id)
    }

    /// Whether other workloads can be inside this one, as in a ledger file or in Nomad's pool.
    pub fn may_have_workloads_inside(&self, id: CgroupId) -> bool {
        self.workloads
            .get(&id)
            .is_some_and(|record| record.kind().names_by_ledger || record.kind().is_secondary)
    }

    /// The processes of a workload, without those of the workloads inside it.
    pub fn own_processes(&self, id: CgroupId) -> Vec<i32> {
        let in_cgroup = |id| cgroups::processes(&self.directory(id));
        let mut pids = in_cgroup(id);
        if self.may_have_workloads_inside(id) {
            let inner: BTreeSet<_> = self.workloads_below(id).into_iter().flat_map(in_cgroup).collect();
            pids.retain(|pid| !inner.contains(pid));
        }
        pids
    }

    pub fn workloads_below(&self, id: CgroupId) -> Vec<CgroupId> {
        let parent = |id: &CgroupId| self.tree.get(*id)?.parent;
        let is_below =
            |workload: &CgroupId| std::iter::successors(parent(workload), parent).any(|above| above == id);
        self.workloads.range(id..).map(|(workload, _)| *workload).filter(is_below).collect()
    }

    pub fn workload_pids(&self) -> BTreeSet<i32> {
        self.workloads.keys().flat_map(|id| self.own_processes(*id)).collect()
    }

    pub fn has_unnamed(&self) -> bool {
        !self.unnamed.is_empty()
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
