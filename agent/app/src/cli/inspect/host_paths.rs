//! The host paths of a checkpoint's devices, which the checkpoint names only indirectly.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{Content, Report};
use crate::authorities::cdi;
use crate::authorities::devices::{Handout, Resolver};
use crate::authorities::kubelet::checkpoint::Checkpoint;

/// A CDI name is looked up in the specs that were given with the checkpoint, of which a later one wins.
pub fn add(reports: &mut [Report], on_node: bool) {
    let mut by_name = BTreeMap::new();
    for report in &*reports {
        if let Some(Content::CdiSpec(spec)) = &report.content {
            by_name
                .extend(spec.devices.iter().map(|device| (device.name.clone(), device.host_paths.clone())));
        }
    }
    let mut resolver = on_node.then(|| Resolver::new(cdi::DEFAULT_FOLDERS.map(PathBuf::from).into()));
    let mut paths_of = |handout: Handout| {
        let mut paths: Vec<String> = handout.nodes.iter().map(|[path, ..]| (*path).to_owned()).collect();
        paths.extend(handout.cdi_names.iter().filter_map(|name| by_name.get(*name)).flatten().cloned());
        paths.extend(
            resolver
                .iter_mut()
                .flat_map(|here| here.resolve(&handout).nodes)
                .map(|node| node.host_path.to_string()),
        );
        let mut seen = std::collections::BTreeSet::new();
        paths.retain(|path| !path.is_empty() && seen.insert(path.clone()));
        paths
    };
    for report in reports {
        match &mut report.content {
            Some(Content::Checkpoint(Checkpoint::Device(state))) => {
                state.entries.iter_mut().for_each(|entry| entry.host_paths = paths_of(entry.handout()));
            }
            Some(Content::Checkpoint(Checkpoint::Dra(state))) => {
                let devices = state.claims.iter_mut().flat_map(|claim| &mut claim.devices);
                devices.for_each(|device| device.host_paths = paths_of(device.handout()));
            }
            _ => {}
        }
    }
}
