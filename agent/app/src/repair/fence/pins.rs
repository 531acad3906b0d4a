//! Before Linux 6.2, a change of a cpuset resets the affinity of each thread in it. A fence must not unpin the host's.

use std::path::PathBuf;

use allocguard_core::model::{CpuSet, Resource};

use super::site::HOSTS;
use crate::host::cgroups::{self, Hierarchy};
use crate::host::processes;

/// The host's threads that keep to less than their cgroup's CPUs, each with that cgroup and its mask.
pub struct Pins(Vec<(i32, PathBuf, CpuSet)>);

impl Pins {
    pub fn read(hierarchy: &Hierarchy) -> Self {
        let mut pins = Vec::new();
        for (directory, cgroup) in HOSTS.iter().flat_map(|path| cgroups::subtree(&hierarchy.directory(path)))
        {
            let all = hierarchy.effective(&directory, Resource::Cpus);
            let masks = cgroups::own_threads(&cgroup)
                .into_iter()
                .filter_map(|thread| Some((thread, processes::affinity(thread)?)));
            pins.extend(
                masks
                    .filter(|(_, mask)| !all.is_subset(mask))
                    .map(|(thread, mask)| (thread, directory.clone(), mask)),
            );
        }
        Self(pins)
    }

    pub fn restore(self, hierarchy: &Hierarchy) {
        for (thread, directory, mask) in self.0 {
            let all = hierarchy.effective(&directory, Resource::Cpus);
            let wanted = &mask & &all;
            if !wanted.is_empty() && wanted != all && processes::affinity(thread) == Some(all) {
                let _ = processes::set_affinity(thread, &wanted);
            }
        }
    }
}
