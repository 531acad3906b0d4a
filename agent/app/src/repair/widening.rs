//! Working out how far the cgroups above an owner must be widened, and whom that would let onto exclusive CPUs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use allocguard_core::model::{CpuSet, Resource};

use crate::host::cgroups::{self, Hierarchy};
use crate::host::cpusets::is_partition;
use crate::host::placing::{Placing, has_threads};

/// The other workloads, by their directories.
pub struct Neighbours {
    pub exclusive: CpuSet,
    pub owners: Vec<(PathBuf, CpuSet)>,
    /// Pause containers, which are on every CPU and never run.
    pub idle: Vec<PathBuf>,
}

/// The new values, from the top down. They only add, so that nobody loses anything. An error says who would gain.
pub fn plan(
    hierarchy: &Hierarchy,
    placing: &Placing,
    resource: Resource,
    needed: &CpuSet,
    neighbours: &Neighbours,
) -> Result<BTreeMap<PathBuf, CpuSet>, String> {
    let wider = |above: &Path| {
        let limit = Some(hierarchy.configured(above, resource))
            .filter(|limit| !limit.is_empty() && !needed.is_subset(limit))?;
        // Another owner that the limit has cut off would otherwise fall back on this one's CPUs.
        let others = neighbours
            .owners
            .iter()
            .filter(|(owner, _)| resource == Resource::Cpus && owner.starts_with(above));
        Some((above.to_owned(), CpuSet::union_of(others.map(|(_, cpus)| cpus).chain([&limit, needed]))))
    };
    let values: BTreeMap<_, _> = placing.ancestors(hierarchy).filter_map(wider).collect();
    let Some(top) = values.keys().next().filter(|_| resource == Resource::Cpus) else { return Ok(values) };
    // A partition that has some of the needed CPUs is about to be dissolved.
    let from_above = &hierarchy.effective(top.parent().unwrap_or(top), resource) | needed;
    let outlook = Outlook { hierarchy, repaired: &placing.directory, values: &values, neighbours };
    match outlook.newcomer(top, &from_above) {
        Some((newcomer, cpus)) => Err(format!(
            "widening {} would let {} onto the exclusive CPUs {cpus}",
            hierarchy.path_at(top),
            hierarchy.path_at(&newcomer)
        )),
        None => Ok(values),
    }
}

struct Outlook<'a> {
    hierarchy: &'a Hierarchy,
    repaired: &'a Path,
    values: &'a BTreeMap<PathBuf, CpuSet>,
    neighbours: &'a Neighbours,
}

impl Outlook<'_> {
    /// The first cgroup from here down whose processes would gain exclusive CPUs that are not theirs.
    fn newcomer(&self, directory: &Path, from_above: &CpuSet) -> Option<(PathBuf, CpuSet)> {
        let is_idle = self.neighbours.idle.iter().any(|idle| idle == directory)
            || directory.file_name().is_some_and(|name| name.to_string_lossy().contains("conmon"));
        let planned = self.values.get(directory);
        if directory == self.repaired || is_idle || (planned.is_none() && is_partition(directory)) {
            return None;
        }
        let common =
            &planned.cloned().unwrap_or_else(|| self.hierarchy.configured(directory, Resource::Cpus))
                & from_above;
        let effective = if common.is_empty() { from_above } else { &common };
        let own = self.neighbours.owners.iter().filter(|(owner, _)| directory.starts_with(owner));
        let had = self.hierarchy.effective(directory, Resource::Cpus);
        let gained = &(effective & &self.neighbours.exclusive)
            - &CpuSet::union_of(own.map(|(_, cpus)| cpus).chain([&had]));
        if !gained.is_empty() && has_threads(directory) {
            return Some((directory.to_owned(), gained));
        }
        cgroups::children(directory).iter().find_map(|child| self.newcomer(child, effective))
    }
}
