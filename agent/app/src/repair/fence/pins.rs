//! Before Linux 6.2, a change of a cpuset resets the affinity of each thread in it. A fence must not unpin the host's.
//!
//! A later kernel keeps each thread's wish itself, so nothing is found reset there, and nothing is set.

use std::collections::BTreeMap;
use std::path::PathBuf;

use allocguard_core::model::{CpuSet, Resource};

use super::site::HOSTS;
use crate::host::cgroups::{self, Hierarchy};
use crate::host::{processes, run_dir};

/// A fence cuts the masks down, so this has them whole, by thread.
const FILE: &str = "fence-pins.json";

/// The host's threads that have asked for less than all CPUs, each with that wish and its cgroup.
pub struct Pins(BTreeMap<i32, (CpuSet, PathBuf)>);

/// Where a thread with this wish runs in a cgroup that has `all`.
fn granted(wish: &CpuSet, all: &CpuSet) -> CpuSet {
    Some(wish & all).filter(|common| !common.is_empty()).unwrap_or_else(|| all.clone())
}

impl Pins {
    pub fn read(hierarchy: &Hierarchy) -> Self {
        let (saved, mut pins) = (run_dir::load::<BTreeMap<i32, CpuSet>>(FILE), BTreeMap::new());
        for (directory, cgroup) in HOSTS.iter().flat_map(|path| cgroups::subtree(&hierarchy.directory(path)))
        {
            let all = hierarchy.effective(&directory, Resource::Cpus);
            for thread in cgroups::own_threads(&cgroup) {
                let Some(mask) = processes::affinity(thread) else { continue };
                // One that was born behind the fence has inherited what was left of the first process's wish.
                let earlier = saved.get(&thread).or(saved.get(&1)).filter(|wish| granted(wish, &all) == mask);
                let wish = earlier.cloned().or(Some(mask).filter(|mask| !all.is_subset(mask)));
                pins.extend(wish.map(|wish| (thread, (wish, directory.clone()))));
            }
        }
        let _ =
            run_dir::save(FILE, &BTreeMap::from_iter(pins.iter().map(|(thread, (wish, _))| (thread, wish))));
        Self(pins)
    }

    pub fn restore(self, hierarchy: &Hierarchy) {
        for (thread, (wish, directory)) in self.0 {
            let all = hierarchy.effective(&directory, Resource::Cpus);
            let wanted = granted(&wish, &all);
            if wanted != all && processes::affinity(thread) == Some(all) {
                let _ = processes::set_affinity(thread, &wanted);
            }
        }
    }

    /// No fence is left.
    pub fn forget() {
        let _ = std::fs::remove_file(run_dir::run_file(FILE));
    }
}
