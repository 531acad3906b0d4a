//! The kubelet's device allocations, from its device plugin and DRA checkpoints.

use std::collections::BTreeMap;
use std::time::Duration;

use allocguard_core::model::{DeviceAllocation, DeviceNode, Holder, Outage, ResourceName, Time};

use super::checkpoint::{DeviceEntry, DeviceState, DraState};
use crate::authorities::devices::{Handout, Resolver};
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

/// They have no `ids`: a claim with admin access rightly names a device that another has, and the file does
/// not say which claims have it.
pub fn from_claims(state: &DraState, resolver: &mut Resolver) -> Vec<DeviceAllocation> {
    let mut allocations = Vec::new();
    for claim in &state.claims {
        for device in &claim.devices {
            let found = resolver.resolve(&device.handout());
            let of_pod = |uid: &String| DeviceAllocation {
                holder: Holder::new(uid, ""),
                resource: device.driver.as_str().into(),
                ..found.clone()
            };
            allocations.extend(claim.pod_uids.iter().map(of_pod));
        }
    }
    allocations
}

/// A DRA driver that hands out CPUs moves the containers without a claim too.
pub fn cpu_driver(state: &DraState) -> Option<String> {
    let mut drivers = state.claims.iter().flat_map(|claim| &claim.devices).map(|device| &device.driver);
    let driver = drivers.find(|name| name.split(['.', '-']).any(|word| word == "cpu"))?;
    Some(format!("the DRA driver {driver} places containers"))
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
