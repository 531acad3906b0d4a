//! Telling when a plugin's ids are shares of a node. Plugins do not say so, and with one holder so far the
//! allocations do not show it.

use std::collections::{BTreeMap, BTreeSet};

use allocguard_core::model::{DeviceAllocation, DeviceKind, DeviceNode};

use crate::host::devices::sysfs;
use crate::host::files::names_in;

/// The major of devices that have nothing to do with each other.
const MISC_MAJOR: u32 = 10;

#[derive(Default)]
pub struct Sharing {
    /// By resource and host path: whether it is shared, and among how many ids. A verdict of shared stands,
    /// since a restarting kubelet forgets the ids for a while.
    verdicts: BTreeMap<(String, String), (bool, usize)>,
}

impl Sharing {
    /// `registered` are all ids of the allocation's resource.
    pub fn mark(&mut self, allocation: &mut DeviceAllocation, registered: &BTreeSet<String>) {
        let DeviceAllocation { resource, ids, nodes, hardware, .. } = allocation;
        // As Intel's GPU plugin names them: card0-0, card0-1.
        let are_replicas = ids.iter().filter_map(|id| id.rsplit_once('-')).any(|(device, _)| {
            nodes.iter().any(|node| file_name(node) == device)
                && registered.iter().filter(|id| id.rsplit_once('-').is_some_and(|id| id.0 == device)).count()
                    > 1
        });
        for node in nodes {
            let is_named = node.vfio_group().is_some()
                || ids.iter().any(|id| id == file_name(node) || **id == *node.host_path)
                || hardware.iter().any(|one| node.leads_to.contains(&one.id));
            if is_named || node.borrowed {
                continue;
            }
            let verdict =
                self.verdicts.entry((resource.to_string(), node.host_path.to_string())).or_default();
            if !verdict.0 && verdict.1 != registered.len() && node.present {
                *verdict = (are_replicas || registered.len() > count_alike(node), registered.len());
            }
            node.divided |= verdict.0;
        }
    }
}

fn file_name(node: &DeviceNode) -> &str {
    node.host_path.rsplit('/').next().unwrap_or_default()
}

/// How many nodes of this kind the host has. More ids than that cannot have one each.
fn count_alike(node: &DeviceNode) -> usize {
    let stem = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "");
    let (folder, name) = node.host_path.rsplit_once('/').unwrap_or_default();
    let by_name = names_in(folder).iter().filter(|other| stem(other) == stem(name)).count();
    let number = node.number.filter(|number| (number.kind, number.major) != (DeviceKind::Char, MISC_MAJOR));
    by_name.max(number.map_or(0, sysfs::count_with_major))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each of the `given` nodes is shared, where the host has those and `spare`.
    fn shared(given: &[&str], spare: &[&str], ids: &[&str]) -> Vec<bool> {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &&str| folder.path().join(name).display().to_string();
        given.iter().chain(spare).for_each(|name| std::fs::write(path(name), "").unwrap());
        let node = |name| DeviceNode { host_path: path(name).into(), present: true, ..Default::default() };
        let nodes = given.iter().map(node).collect();
        let mut allocation = DeviceAllocation { ids: vec![ids[0].into()], nodes, ..Default::default() };
        Sharing::default().mark(&mut allocation, &ids.iter().map(|id| id.to_string()).collect());
        allocation.nodes.iter().map(|node| node.divided).collect()
    }

    #[test]
    fn more_ids_than_nodes_are_shares() {
        assert_eq!(shared(&["sev"], &[], &["sev0", "sev1"]), [true]);
        assert_eq!(shared(&["uverbs0", "umad0"], &["uverbs1", "umad1"], &["0", "1", "2"]), [true, true]);
        assert_eq!(
            shared(&["card0", "renderD128"], &["card1", "renderD129"], &["card0-0", "card0-1"]),
            [true, true]
        );
        assert_eq!(shared(&["npu0", "npu_manager"], &["npu1"], &["f3a9", "77c1"]), [false, true]);
    }

    #[test]
    fn a_node_for_each_id_is_exclusive() {
        assert_eq!(shared(&["ttyUSB0"], &[], &["f3a9"]), [false]);
        assert_eq!(
            shared(&["card0", "renderD128"], &["card1", "renderD129"], &["card0-0", "card1-0"]),
            [false; 2]
        );
        assert_eq!(shared(&["left"], &["right"], &["left", "right"]), [false]);
    }
}
