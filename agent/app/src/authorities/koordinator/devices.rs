//! Koordinator's device allocations. They are per pod, and name a GPU by its minor.

use std::collections::{BTreeMap, BTreeSet};

use allocguard_core::model::{DeviceAllocation, DeviceNode, GroupId, Holder};

use super::pod::{Allocation, Device, containers};
use crate::authorities::devices::{Handout, Resolver};
use crate::clients::kubernetes::{Container, Pod};
use crate::host::devices::nvidia;

pub struct Devices {
    resolver: Resolver,
    has_warned: bool,
}

impl Devices {
    pub fn new(resolver: Resolver) -> Self {
        Self { resolver, has_warned: false }
    }

    /// The pods among the keys of `reservations` have passed their devices on.
    pub fn allocations(
        &mut self,
        pods: &[(&Pod, Allocation)],
        reservations: &BTreeMap<GroupId, GroupId>,
    ) -> Vec<DeviceAllocation> {
        self.resolver.begin_pass();
        let gpus = pods.iter().flat_map(|(_, one)| &one.devices).filter(|device| device.r#type == "gpu");
        let minors: BTreeSet<_> = gpus.map(|device| device.minor).collect();
        let mut all = Vec::new();
        for (pod, allocation) in pods {
            for device in &allocation.devices {
                let mut found = resolve(device, &mut self.resolver);
                found.nodes.extend(self.injected_card(device, &minors));
                if reservations.contains_key(&*allocation.uid) {
                    found.nodes.iter_mut().for_each(|node| node.borrowed = true);
                    (found.ids, found.shares) = Default::default();
                }
                all.extend(for_containers(pod, allocation, device, found));
            }
        }
        all
    }

    /// koordlet hands the minor to NVIDIA's runtime, which reads it as an index, and so may put in another card.
    /// That is this pod's too, unless it is among the allocated `minors`.
    fn injected_card(&mut self, device: &Device, minors: &BTreeSet<i64>) -> Option<DeviceNode> {
        let index = usize::try_from(device.minor).ok().filter(|_| device.r#type == "gpu")?;
        let minor = self.resolver.minor_at(index).filter(|minor| i64::from(*minor) != device.minor)?;
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "Koordinator's GPU {index} is /dev/nvidia{index}, but NVIDIA's runtime gives its pod /dev/nvidia{minor}; both are allowed"
            );
        }
        let (path, inside) = (nvidia::host_path(&format!("nvidia{minor}")), format!("/dev/nvidia{minor}"));
        let found = self.resolver.resolve(&Handout {
            nodes: vec![[&path, &inside, ""]],
            divided: !device.is_whole(),
            borrowed: minors.contains(&minor.into()),
            ..Handout::default()
        });
        found
            .nodes
            .into_iter()
            .next()
            .filter(|node| node.present)
            .map(|node| DeviceNode { optional: true, ..node })
    }
}

/// One copy for each container that asks for such a device, or else one for the whole pod.
fn for_containers(
    pod: &Pod,
    allocation: &Allocation,
    device: &Device,
    found: DeviceAllocation,
) -> Vec<DeviceAllocation> {
    let asks_for_it = |container: &&Container| {
        container
            .resources
            .limits
            .keys()
            .chain(container.resources.requests.keys())
            .any(|name| name.contains(&device.r#type))
    };
    let mut members: Vec<_> = containers(pod).filter(asks_for_it).map(|container| &*container.name).collect();
    members.extend(members.is_empty().then_some(""));
    let of_member = |member| DeviceAllocation {
        holder: Holder::new(&allocation.uid, member),
        pod: Some((allocation.namespace.clone(), allocation.name.clone())),
        resource: format!("koordinator.sh/{}", device.r#type).into(),
        ..found.clone()
    };
    members.into_iter().map(of_member).collect()
}

fn resolve(device: &Device, resolver: &mut Resolver) -> DeviceAllocation {
    if !device.virtual_functions.is_empty() {
        let names = device.virtual_functions.iter().map(String::as_str).collect();
        return DeviceAllocation {
            ids: device.virtual_functions.clone(),
            ..resolver.resolve(&Handout { names, ..Handout::default() })
        };
    }
    let is_nvidia = device.r#type == "gpu" && nvidia::is_installed();
    let names = [format!("nvidia{}", device.minor), "nvidiactl".to_owned()].into_iter().filter(|_| is_nvidia);
    let paths: Vec<_> = names.map(|name| (nvidia::host_path(&name), format!("/dev/{name}"))).collect();
    let mut found = resolver.resolve(&Handout {
        nodes: paths.iter().map(|(host, inside)| [&**host, &**inside, ""]).collect(),
        names: device.id.as_deref().into_iter().collect(),
        divided: !device.is_whole(),
        ..Handout::default()
    });
    // Whether the nodes are put into the container depends on koordlet's feature gates.
    found.nodes.iter_mut().for_each(|node| node.optional = true);
    // Only a GPU's minor says which device it is.
    let id = if device.r#type == "gpu" { Some(format!("gpu {}", device.minor)) } else { device.id.clone() };
    let ids = id.filter(|_| !device.shares.is_empty()).into_iter().collect();
    DeviceAllocation { ids, shares: device.shares.clone(), ..found }
}
