//! DRA: the claims in the kubelet's file, with what only the API says of them and of their drivers' other devices.

use std::collections::BTreeSet;
use std::path::Path;

use allocguard_core::model::{DeviceAllocation, DeviceNode, Holder, ResourceName, Time, Unhealthy};
use allocguard_core::rounds::Pace;

use super::checkpoint::{ClaimedDevice, DraState};
use crate::authorities::devices::{Handout, Resolver, is_gpu};
use crate::authorities::dra_cpu;
use crate::clients::kubernetes::dra::{Allocated, Dra, SliceDevice};
use crate::clients::kubernetes::{Api, Pod, Server};
use crate::host::devices::sysfs::pci_address;
use crate::host::files::names_in;

/// The API is followed from the first sign of a driver on, so other nodes cost its server nothing.
#[derive(Default)]
pub struct Claims {
    dra: Option<Dra>,
    /// The first sign came after the first reading. Only that one waits for the API.
    is_late: bool,
    /// As it was last looked up, unless the slices have changed since.
    stock: Option<Vec<(ResourceName, DeviceNode)>>,
}

fn has_a_driver(root: &Path) -> bool {
    let plugins = root.join("plugins");
    let listens = |name: &String| {
        ["dra.sock", "plugin.sock"].iter().any(|socket| plugins.join(name).join(socket).exists())
    };
    names_in(&plugins).iter().any(listens)
}

impl Claims {
    pub fn ask(&mut self, server: Option<&Server>, root: &Path, state: Option<&DraState>) {
        let claims = state.into_iter().flat_map(|state| &state.claims);
        let keys: BTreeSet<_> =
            claims.map(|claim| (claim.namespace.clone(), claim.name.clone(), claim.uid.clone())).collect();
        if let Some(server) =
            server.filter(|_| self.dra.is_none() && (!keys.is_empty() || has_a_driver(root)))
        {
            self.dra = Some(Dra::follow(server.clone()));
        }
        self.is_late |= self.dra.is_none();
        self.dra.iter().for_each(|dra| dra.want(keys.clone()));
    }

    pub fn is_followed(&self) -> bool {
        self.dra.is_some()
    }

    pub fn is_asking(&self) -> bool {
        !self.is_late && self.dra.as_ref().is_some_and(|dra| !dra.resources.has_been_tried())
    }

    pub async fn changed(&mut self) {
        match &mut self.dra {
            Some(dra) => dra.resources.changed().await,
            None => std::future::pending().await,
        }
        self.stock = None;
    }

    pub fn mark_seen(&mut self) {
        if self.dra.as_mut().is_some_and(|dra| dra.resources.take_change()) {
            self.stock = None;
        }
    }

    /// By a short name for it, what goes unchecked and why.
    pub fn unchecked(&self) -> Option<(String, String)> {
        let known = self.dra.as_ref()?.resources.snapshot();
        let why = known.claim_problem.as_ref().or(known.slice_problem.as_ref())?;
        Some((
            "dra".to_owned(),
            format!("DRA's admin access and unallocated devices, since the API cannot be read: {why}"),
        ))
    }

    /// Until its claim has been read, a device has no id: a claim with admin access rightly names one that another has.
    pub fn allocations(
        &self,
        state: &DraState,
        api: Option<&Api>,
        resolver: &mut Resolver,
    ) -> Vec<DeviceAllocation> {
        let (known, mut allocations) = (self.dra.as_ref().map(|dra| dra.resources.snapshot()), Vec::new());
        for claim in &state.claims {
            let key = (claim.namespace.clone(), claim.name.clone(), claim.uid.clone());
            let results = known.as_ref().and_then(|known| known.claims.get(&key)).into_iter().flatten();
            for device in claim.devices.iter().filter(|device| device.driver != dra_cpu::DRIVER) {
                let is_it = |one: &&Allocated| {
                    (&one.driver, &one.pool, &one.device) == (&device.driver, &device.pool, &device.name)
                };
                // One claim can have a device both ways, and then owns it.
                let result = results.clone().filter(is_it).min_by_key(|one| one.admin_access);
                let mut handout = device.handout();
                handout.borrowed = result.is_some_and(|one| one.admin_access);
                handout.divided |= result.is_some_and(|one| one.share_id.is_some());
                let is_sole = result.is_some() && !handout.borrowed && !handout.divided;
                let (found, id) =
                    (resolver.resolve(&handout), is_sole.then(|| format!("{}/{}", device.pool, device.name)));
                allocations.extend(claim.pod_uids.iter().map(|uid| DeviceAllocation {
                    holder: Holder::new(uid, ""),
                    resource: device.driver.as_str().into(),
                    unhealthy: api.and_then(|api| unhealthy(api.snapshot().pods.get(uid)?, device)),
                    claim: Some(claim.uid.as_str()).filter(|uid| !uid.is_empty()).map(Into::into),
                    ids: id.iter().cloned().collect(),
                    ..found.clone()
                }));
            }
        }
        allocations
    }

    /// The nodes of all devices in the node's slices, allocated or not.
    pub fn stock(&mut self, resolver: &mut Resolver, pace: Pace) -> Vec<(ResourceName, DeviceNode)> {
        let known = self.stock.take().filter(|_| pace == Pace::Urgent);
        let stock = known.unwrap_or_else(|| self.look_up_stock(resolver));
        self.stock.insert(stock).clone()
    }

    fn look_up_stock(&self, resolver: &mut Resolver) -> Vec<(ResourceName, DeviceNode)> {
        let Some(known) = self.dra.as_ref().map(|dra| dra.resources.snapshot()) else { return Vec::new() };
        let mut stock = Vec::new();
        for spec in known.slices.iter().flat_map(|slices| slices.values()).map(|slice| &slice.spec) {
            for device in &spec.devices {
                let cdi_name = resolver.cdi_name_for(&spec.driver, &device.name);
                let found = resolver.resolve(&Handout {
                    cdi_names: cdi_name.as_deref().into_iter().collect(),
                    names: hardware_of(device).collect(),
                    divided: device.allow_multiple_allocations,
                    ..Handout::default()
                });
                let present = found.nodes.into_iter().filter(|node| node.present && !node.borrowed);
                stock.extend(present.map(|node| (spec.driver.as_str().into(), node)));
            }
        }
        stock
    }
}

/// The kubelet names the device by its first CDI name, or else by its place.
fn unhealthy(pod: &Pod, device: &ClaimedDevice) -> Option<Unhealthy> {
    let place = format!("{}/{}/{}", device.driver, device.pool, device.name);
    let is_named = pod.unhealthy_devices().any(|id| *id == place || device.cdi_devices.first() == Some(id));
    is_named.then(|| Unhealthy { ids: vec![device.name.clone()], plugins_needed: 0, at: Time::ZERO })
}

/// The PCI addresses and GPU UUIDs among its attributes, apart from those of what it is a part of.
fn hardware_of(device: &SliceDevice) -> impl Iterator<Item = &str> {
    let is_about_another = |name: &str| {
        let name = name.rsplit('/').next().unwrap_or(name).to_lowercase();
        name.starts_with("pf") || ["parent", "root", "phys"].iter().any(|word| name.contains(word))
    };
    // A MIG device has the address of its whole GPU.
    let is_part = device.texts().any(|(_, text)| text.starts_with("MIG-"));
    let own =
        device.texts().filter(move |(name, _)| !is_part && !is_about_another(name)).map(|(_, text)| text);
    own.filter(|text| is_gpu(text) || pci_address(text).is_some())
}

/// A DRA driver that hands out CPUs moves the containers without a claim too.
pub fn cpu_driver(state: &DraState) -> Option<String> {
    let mut drivers = state.claims.iter().flat_map(|claim| &claim.devices).map(|device| &device.driver);
    let driver = drivers.find(|name| name.split(['.', '-']).any(|word| word == "cpu"))?;
    Some(format!("the DRA driver {driver} places containers"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_device_that_the_status_calls_unhealthy_is() {
        let [driver, pool, name] = ["dra.lab.test", "lab", "gpu0"].map(str::to_owned);
        let cdi_devices = vec!["lab.test/gpu=0".to_owned()];
        let device =
            ClaimedDevice { driver, pool, name, share_id: None, cdi_devices, host_paths: Vec::new() };
        let is_unhealthy = |(id, health)| {
            let status =
                json!({"allocatedResourcesStatus": [{"resources": [{"resourceID": id, "health": health}]}]});
            let pod = serde_json::from_value(json!({"status": {"containerStatuses": [status]}})).unwrap();
            unhealthy(&pod, &device).is_some()
        };
        assert!(
            [("lab.test/gpu=0", "Unhealthy"), ("dra.lab.test/lab/gpu0", "Unhealthy")]
                .into_iter()
                .all(is_unhealthy)
        );
        assert!(
            ![("lab.test/gpu=0", "Unknown"), ("lab.test/gpu=1", "Unhealthy")].into_iter().any(is_unhealthy)
        );
    }

    #[test]
    fn only_a_devices_own_addresses_count() {
        let own =
            |device| Vec::from_iter(hardware_of(&serde_json::from_value(device).unwrap()).map(str::to_owned));
        let [pf, vf] = ["0000:3b:00.0", "0000:3b:02.1"].map(|address| json!({"string": address}));
        let attributes = json!({"lab.test/pfPciAddress": pf, "pciAddress": vf, "numa": {"int": 0}});
        assert_eq!(own(json!({"attributes": attributes})), ["0000:3b:02.1"]);
        assert_eq!(own(json!({"basic": {"attributes": attributes}})), ["0000:3b:02.1"]);
        assert!(own(json!({"attributes": {"uuid": {"string": "MIG-1"}, "pciBusID": pf}})).is_empty());
    }
}
