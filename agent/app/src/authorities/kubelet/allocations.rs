//! The kubelet's device allocations, from its device plugins' checkpoint.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use allocguard_core::model::{
    DeviceAllocation, DeviceKind, DeviceNode, DeviceNumber, Holder, Outage, ResourceName, Time, Unhealthy,
    Workload,
};

use super::checkpoint::{DeviceEntry, DeviceState};
use crate::authorities::devices::{Handout, Resolver};
use crate::host::clock;
use crate::host::devices::{nvidia, sysfs};
use crate::host::files::names_in;

/// Its folders are named `<namespace>_<pod>_<uid>`, and outlast a reboot.
const POD_LOGS: &str = "/var/log/pods";
/// A node can have hundreds of unallocated functions, so they are not looked up at every read.
const STOCK_LIFE: Duration = Duration::from_secs(15);

pub fn from_plugins(state: &DeviceState, resolver: &mut Resolver) -> Vec<DeviceAllocation> {
    let allocation = |entry: &DeviceEntry| DeviceAllocation {
        holder: Holder::new(&entry.pod_uid, &entry.container),
        resource: entry.resource.as_str().into(),
        ids: entry.device_ids.iter().cloned().collect(),
        ..resolver.resolve(&entry.handout())
    };
    state.entries.iter().map(allocation).collect()
}

/// With their pods' names, since a pod that waits for its plugin has no container to tell them.
pub fn add_outages(allocations: &mut [DeviceAllocation], outages: Vec<Option<Outage>>) {
    let logs = if outages.iter().any(Option::is_some) { names_in(POD_LOGS) } else { Vec::new() };
    let by_uid = logs.iter().filter_map(|name| name.rsplit_once('_')).map(|(pod, uid)| (uid, pod));
    let pods: BTreeMap<_, _> = by_uid.collect();
    for (allocation, outage) in allocations.iter_mut().zip(outages) {
        let pod = pods.get(&*allocation.holder.group).and_then(|pod| pod.split_once('_'));
        (allocation.pod, allocation.outage) =
            (pod.map(|(namespace, pod)| (namespace.into(), pod.into())), outage);
    }
}

/// Says of each of the file's entries which devices their plugin has left out of its last list. `plugin_dir` has the sockets.
pub fn add_health(
    allocations: &mut [DeviceAllocation],
    (state, written): (&DeviceState, Time),
    plugin_dir: &Path,
) {
    // A plugin that has begun to listen since the last save has yet to send its list.
    let have_all_spoken = LazyCell::new(|| {
        let files =
            fs::read_dir(plugin_dir).into_iter().flatten().flatten().flat_map(|entry| entry.metadata());
        files.filter(|file| file.file_type().is_socket()).all(|socket| clock::modified(&socket) <= written)
    });
    for allocation in allocations {
        let Some(healthy) = state.registered.get(&*allocation.resource) else { continue };
        let ids: Vec<_> = allocation.ids.iter().filter(|id| !healthy.contains(id)).cloned().collect();
        // The kubelet empties the list of a plugin that has gone too.
        let plugins_needed = if healthy.is_empty() { state.registered.len() } else { 0 };
        allocation.unhealthy = (!ids.is_empty() && (plugins_needed == 0 || *have_all_spoken))
            .then_some(Unhealthy { ids, plugins_needed, at: written });
    }
}

/// Where a spec was gone before it could be read, the runtime's record of the `containers` still shows the nodes.
pub fn add_nodes_from_bundles<'a>(
    allocations: &mut [DeviceAllocation],
    containers: impl Iterator<Item = &'a Workload> + Clone,
    resolver: &mut Resolver,
) {
    let is_lost = |one: &&mut DeviceAllocation| {
        one.nodes.is_empty() && one.lost_spec.as_ref().is_some_and(|lost| !lost.lends)
    };
    for allocation in allocations.iter_mut().filter(is_lost) {
        let Holder { group, member } = &allocation.holder;
        let own = containers
            .clone()
            .filter(|one| one.holder.group == *group && (member.is_empty() || one.holder.member == *member));
        // A block device there may be a volume that other pods share.
        let numbers =
            own.flat_map(|one| &one.initial_devices).filter(|number| number.kind == DeviceKind::Char);
        let likely = |number: &DeviceNumber| nvidia::host_path(&format!("nvidia{}", number.minor));
        let paths: Vec<_> = numbers.filter_map(|number| sysfs::node_path(*number, &likely(number))).collect();
        // Nothing says any more whether a claim's devices were its own.
        let divided = allocation.ids.is_empty() || allocation.ids.iter().any(|id| id.contains("::"));
        let host_nodes = paths.iter().map(String::as_str).collect();
        allocation.nodes = resolver.resolve(&Handout { host_nodes, divided, ..Handout::default() }).nodes;
    }
}

/// The nodes of all registered devices, allocated or not.
#[derive(Default)]
pub struct Stock {
    nodes: Vec<(ResourceName, DeviceNode)>,
    looked_up: Option<(Time, Time)>,
    /// By resource, what comes before an id to make its host path, where allocations have shown that.
    prefixes: BTreeMap<String, String>,
}

impl Stock {
    pub fn nodes(
        &mut self,
        state: &DeviceState,
        file_written: Time,
        now: Time,
        resolver: &mut Resolver,
    ) -> Vec<(ResourceName, DeviceNode)> {
        let is_fresh = |(at, written): (Time, Time)| now < at + STOCK_LIFE && written == file_written;
        if !self.looked_up.is_some_and(is_fresh) {
            self.looked_up = Some((now, file_written));
            self.look_up(state, resolver);
        }
        self.nodes.clone()
    }

    fn look_up(&mut self, state: &DeviceState, resolver: &mut Resolver) {
        for entry in &state.entries {
            let paths = entry.response.device_nodes.iter().map(|node| &node.host_path);
            let mut prefixes = paths
                .flat_map(|path| entry.device_ids.iter().filter_map(|id| path.strip_suffix(id.as_str())));
            // Only a whole file name: an id such as "0" ends many paths by chance.
            if let Some(prefix) = prefixes.find(|prefix| prefix.is_empty() || prefix.ends_with('/')) {
                self.prefixes.insert(entry.resource.clone(), prefix.to_owned());
            }
        }
        self.nodes.clear();
        for (resource, id) in
            state.registered.iter().flat_map(|(resource, ids)| ids.iter().map(move |id| (resource, id)))
        {
            let (device, divided) = id.split_once("::").map_or((&**id, false), |(device, _)| (device, true));
            let path = self.prefixes.get(resource).map(|prefix| format!("{prefix}{id}"));
            let nodes = path.iter().map(|path| [path.as_str(), "", ""]).collect();
            let found =
                resolver.resolve(&Handout { nodes, names: vec![device], divided, ..Handout::default() });
            self.nodes.extend(
                found
                    .nodes
                    .into_iter()
                    .filter(|node| node.present)
                    .map(|node| (resource.as_str().into(), node)),
            );
        }
    }
}
