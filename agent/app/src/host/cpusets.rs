//! The CPUs and memory nodes of the machine and of its cgroups.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use allocguard_core::model::{CpuSet, CpusetFile, Resource};

use super::cgroups::Hierarchy;
use super::folder::{self, Folder};

pub const PARTITION_FILE: &str = "cpuset.cpus.partition";

pub fn read_list(path: impl AsRef<Path>) -> Option<CpuSet> {
    folder::read(path.as_ref())?.parse().ok()
}

pub fn online_cpus() -> Option<CpuSet> {
    read_list("/sys/devices/system/cpu/online")
}

pub fn memory_nodes() -> Option<CpuSet> {
    read_list("/sys/devices/system/node/has_memory")
}

/// The online CPUs of each NUMA node. Empty on a kernel without NUMA.
pub fn numa_nodes() -> BTreeMap<u32, CpuSet> {
    let online = online_cpus().unwrap_or_default();
    let cpus =
        |node| Some((node, &read_list(format!("/sys/devices/system/node/node{node}/cpulist"))? & &online));
    read_list("/sys/devices/system/node/online").unwrap_or_default().iter().filter_map(cpus).collect()
}

/// The CPUs that share a core, for each core that is online.
pub fn cores(cpus: &CpuSet) -> Vec<CpuSet> {
    let (mut cores, mut left) = (Vec::new(), cpus.clone());
    while let Some(cpu) = { left.iter().next() } {
        let alone = CpuSet::from_members([cpu.into()]).unwrap_or_default();
        let siblings = read_list(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        let core = &(&siblings.unwrap_or_default() & &left) | &alone;
        left = &left - &core;
        cores.push(core);
    }
    cores
}

/// One more than the highest CPU that can ever be online.
pub fn cpu_count() -> u32 {
    read_list("/sys/devices/system/cpu/possible")
        .and_then(|cpus| cpus.last())
        .map_or(CpuSet::LIMIT, |last| last + 1)
}

fn stem(resource: Resource) -> &'static str {
    if resource == Resource::Cpus { "cpus" } else { "mems" }
}

impl Hierarchy {
    pub fn configured_file(&self, directory: &Path, resource: Resource) -> PathBuf {
        directory.join(self.configured_name(resource))
    }

    pub fn effective_file(&self, directory: &Path, resource: Resource) -> PathBuf {
        directory.join(self.effective_name(resource))
    }

    fn configured_name(&self, resource: Resource) -> String {
        [self.prefix, stem(resource)].concat()
    }

    fn effective_name(&self, resource: Resource) -> String {
        let (prefix, stem) = (self.prefix, stem(resource));
        if self.is_v1() { [prefix, "effective_", stem] } else { [prefix, stem, ".effective"] }.concat()
    }

    /// `None` if it has no such files. A cgroup that has them, and no children, needs none of a `Placing`'s care.
    pub fn read_own_cpuset(&self, cgroup: &Folder, resource: Resource) -> Option<CpusetFile> {
        let configured = cgroup.read(&self.configured_name(resource))?.parse().ok()?;
        Some(CpusetFile::new(configured, self.own_effective(cgroup, resource)?))
    }

    /// Empty also if it has no such file.
    pub fn configured(&self, directory: &Path, resource: Resource) -> CpuSet {
        read_list(self.configured_file(directory, resource)).unwrap_or_default()
    }

    /// `None` if the cgroup lacks the controller, and so has its parent's.
    pub fn own_effective(&self, cgroup: &Folder, resource: Resource) -> Option<CpuSet> {
        cgroup.read_often(&self.effective_name(resource))?.parse().ok()
    }

    /// Without the controller a cgroup has no such files, and runs where its nearest ancestor with it does.
    pub fn effective(&self, directory: &Path, resource: Resource) -> CpuSet {
        let mut above = directory.ancestors().take_while(|ancestor| ancestor.starts_with(&self.root));
        above.find_map(|ancestor| read_list(self.effective_file(ancestor, resource))).unwrap_or_default()
    }
}

/// Whether it has taken its CPUs away from all other cgroups. An invalid partition has not.
pub fn is_partition(directory: &Path) -> bool {
    fs::read_to_string(directory.join(PARTITION_FILE))
        .is_ok_and(|kind| ["root", "isolated"].contains(&kind.trim()))
}

/// The CPUs that a boot argument has taken out of load balancing.
pub fn isolcpus() -> CpuSet {
    read_list("/sys/devices/system/cpu/isolated").unwrap_or_default()
}

/// The CPUs whose tick stops while they have one task.
pub fn nohz_full() -> CpuSet {
    read_list("/sys/devices/system/cpu/nohz_full").unwrap_or_default()
}
