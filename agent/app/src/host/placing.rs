//! The cgroups that place one workload: its own, the leaf in which crun keeps its processes, and partitions below.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocguard_core::model::{CpuSet, CpusetFile, ParentLimit, Resource};

use super::cgroups::{self, Hierarchy};
use super::cpusets::{is_partition, read_list};
use super::folder::Folder;

pub struct Placing {
    pub directory: PathBuf,
    pub leaf: Option<PathBuf>,
}

impl Placing {
    /// Where the processes are, or above all of them.
    pub fn inner(&self) -> &Path {
        self.leaf.as_ref().unwrap_or(&self.directory)
    }

    /// `None` if the cgroup has gone. On cgroup v1 crun sets its outer cgroup only once, and that cannot move a process.
    pub fn read(&self, hierarchy: &Hierarchy, resource: Resource) -> Option<CpusetFile> {
        let own = hierarchy.configured(&self.directory, resource);
        let in_leaf = self.leaf.as_ref().map(|leaf| hierarchy.configured(leaf, resource));
        let effective = hierarchy.effective(self.inner(), resource);
        let file = match in_leaf.filter(|set| !set.is_empty()) {
            Some(set) => CpusetFile {
                outer: Some(own).filter(|own| !own.is_empty() && !hierarchy.is_v1()),
                ..CpusetFile::new(set, effective)
            },
            None => CpusetFile::new(own, effective),
        };
        self.inner().exists().then_some(file)
    }

    /// A partition inside a workload takes its CPUs out of the `effective` of the cgroups above it. One that is
    /// left with none shows its parent's, which counts only if a process is there.
    pub fn add_partitions(&self, hierarchy: &Hierarchy, file: &mut CpusetFile) {
        let inner = self.inner();
        let may_have_some = is_partition(inner)
            || read_list(inner.join("cpuset.cpus.exclusive")).is_some_and(|set| !set.is_empty());
        let (mut pending, mut taken) =
            (Vec::from_iter(may_have_some.then(|| (inner.to_owned(), false))), CpuSet::default());
        let mut has_others = false;
        while let Some((directory, is_inside)) = pending.pop() {
            let is_one = directory != inner && is_partition(&directory);
            if is_one {
                taken = &taken | &hierarchy.effective(&directory, Resource::Cpus);
            }
            has_others |= !is_inside && !is_one && has_threads(&directory);
            pending
                .extend(cgroups::children(&directory).into_iter().map(|child| (child, is_inside || is_one)));
        }
        if !taken.is_empty() {
            let rest = if has_others { file.effective.clone() } else { &file.effective & &file.configured };
            file.effective = &taken | &rest;
        }
    }

    /// Where its threads can run, whichever cgroups they are in.
    pub fn reach_of_threads(&self, hierarchy: &Hierarchy) -> CpuSet {
        let (mut pending, mut reach) = (vec![self.directory.clone()], CpuSet::default());
        while let Some(directory) = pending.pop() {
            if has_threads(&directory) {
                reach = &reach | &hierarchy.effective(&directory, Resource::Cpus);
            }
            pending.extend(cgroups::children(&directory));
        }
        reach
    }

    /// The cgroup above that leaves the least of `value`, if any lacks some of it.
    pub fn limit_on(
        &self,
        hierarchy: &Hierarchy,
        resource: Resource,
        value: &CpuSet,
    ) -> Option<Arc<ParentLimit>> {
        let limits = self.ancestors(hierarchy).map(|above| (above, hierarchy.configured(above, resource)));
        let lacking = limits.filter(|(_, limit)| !limit.is_empty() && !value.is_subset(limit));
        let (above, limit) = lacking.min_by_key(|(_, limit)| (limit & value).len())?;
        Some(ParentLimit { cgroup: hierarchy.path_at(above).into(), value: limit }.into())
    }

    /// The nearest comes first, and the root is left out.
    pub fn ancestors(&self, hierarchy: &Hierarchy) -> impl Iterator<Item = &Path> {
        self.directory.ancestors().skip(1).take_while(|above| *above != hierarchy.root)
    }
}

/// Threads and not processes, since a threaded cgroup's processes are listed in the one above.
pub fn has_threads(directory: &Path) -> bool {
    Folder::open(directory).is_some_and(|cgroup| !cgroups::own_threads(&cgroup).is_empty())
}
