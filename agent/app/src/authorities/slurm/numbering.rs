//! Slurm numbers CPUs as hwloc orders them: by socket, then by what is nested in that, down to a core's threads.

use std::cmp::Reverse;

use allocguard_core::model::CpuSet;

use crate::host::cpusets;

const GROUPS: [&str; 5] = [
    "topology/core_siblings_list",
    "topology/die_cpus_list",
    "cache/index3/shared_cpu_list",
    "cache/index2/shared_cpu_list",
    "topology/thread_siblings_list",
];

pub fn kernels_cpus_in_slurms_order() -> Vec<u32> {
    let nodes = cpusets::numa_nodes();
    let groups_of = |cpu| {
        let own = GROUPS
            .iter()
            .filter_map(|file| cpusets::read_list(format!("/sys/devices/system/cpu/cpu{cpu}/{file}")));
        own.chain(nodes.values().filter(|cpus| cpus.contains(cpu)).cloned()).collect()
    };
    ordered(&cpusets::online_cpus().unwrap_or_default(), groups_of)
}

/// Of two groups inside a third, the one with the lower first CPU comes first.
fn ordered(cpus: &CpuSet, groups_of: impl Fn(u32) -> Vec<CpuSet>) -> Vec<u32> {
    let mut order = Vec::from_iter(cpus.iter());
    order.sort_by_cached_key(|cpu| {
        let mut groups = groups_of(*cpu);
        groups.sort_by_key(|group| Reverse(group.len()));
        Vec::from_iter(groups.iter().filter_map(|group| group.iter().next()).chain([*cpu]))
    });
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cores_threads_and_a_sockets_cores_come_together() {
        let order = |groups: &[&str]| {
            let groups: Vec<CpuSet> = groups.iter().map(|list| list.parse().unwrap()).collect();
            ordered(&"0-7".parse().unwrap(), |cpu| {
                groups.iter().filter(|one| one.contains(cpu)).cloned().collect()
            })
        };
        let cores = ["0,4", "1,5", "2,6", "3,7"];
        assert_eq!(order(&[&cores[..], &["0-7"]].concat()), [0, 4, 1, 5, 2, 6, 3, 7]);
        assert_eq!(order(&[&cores[..], &["0,2,4,6", "1,3,5,7"]].concat()), [0, 4, 2, 6, 1, 5, 3, 7]);
    }
}
