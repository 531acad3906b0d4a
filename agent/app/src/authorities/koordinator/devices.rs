//! Koordinator's device allocations. They are per pod, and name a GPU by its minor.

use allocguard_core::model::{DeviceAllocation, Holder};

use super::pod::{Allocation, Device, containers};
use crate::authorities::devices::{Handout, Resolver};
use crate::clients::kubernetes::{Container, Pod};
use crate::host::devices::nvidia;

pub fn allocations(pod: &Pod, allocation: &Allocation, resolver: &mut Resolver) -> Vec<DeviceAllocation> {
    let mut all = Vec::new();
    for device in &allocation.devices {
        let asks_for_it = |container: &&Container| {
            container
                .resources
                .limits
                .keys()
                .chain(container.resources.requests.keys())
                .any(|name| name.contains(&device.r#type))
        };
        let mut members: Vec<_> =
            containers(pod).filter(asks_for_it).map(|container| &*container.name).collect();
        members.extend(members.is_empty().then_some(""));
        let found = resolve(device, resolver);
        all.extend(members.into_iter().map(|member| DeviceAllocation {
            holder: Holder::new(&allocation.uid, member),
            pod: Some((allocation.namespace.clone(), allocation.name.clone())),
            resource: format!("koordinator.sh/{}", device.r#type).into(),
            ..found.clone()
        }));
    }
    all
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
