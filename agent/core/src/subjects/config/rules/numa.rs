//! Whether a workload's CPUs, memory and devices are as close together as the topology policy promises.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{
    CpuSet, Fault, Key, Placed, Rule, Setup, WorkloadName, Zones, has_option, optional_in_key,
};

/// The least number of NUMA nodes that has all of `needed` and is near each device, or less.
fn width<'a>(needed: &'a CpuSet, devices: impl Iterator<Item = &'a CpuSet> + Clone) -> usize {
    let needed = CpuSet::union_of(devices.clone().filter(|near| near.len() == 1).chain(Some(needed)));
    let far = devices.filter(|near| !near.intersects(&needed)).cloned();
    needed.len()
        + far.reduce(|common, near| &common & &near).map_or(0, |common| 1 + usize::from(common.is_empty()))
}

impl Placed {
    /// Containers of one pod can reuse each other's CPUs and devices.
    pub fn merge(&mut self, other: &Self) {
        (self.cpus, self.mems) = (&self.cpus | &other.cpus, &self.mems | &other.mems);
        for (kind, bytes) in &other.bytes {
            let total = self.bytes.entry(kind.clone()).or_default();
            *total = total.saturating_add(*bytes);
        }
        self.devices.extend(other.devices.clone());
        self.predates_policy |= other.predates_policy;
    }

    fn cpu_nodes(&self, zones: &Zones) -> CpuSet {
        let used = zones.iter().filter(|(_, zone)| zone.cpus.intersects(&self.cpus));
        CpuSet::from_members(used.map(|(node, _)| u64::from(*node))).unwrap_or_default()
    }

    fn devices_by_resource(&self) -> BTreeMap<&str, Vec<&CpuSet>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        self.devices
            .iter()
            .for_each(|((resource, _), near)| found.entry(&**resource).or_default().push(near));
        found
    }

    /// How many NUMA nodes its largest request takes on an empty machine, or more.
    fn least_width(&self, zones: &Zones) -> usize {
        let mut sizes: Vec<_> = zones.values().map(|zone| zone.cpus.len()).collect();
        sizes.sort_unstable_by(|left, right| right.cmp(left));
        let for_cpus =
            (1..sizes.len()).find(|count| sizes.iter().take(*count).sum::<usize>() >= self.cpus.len());
        let fits_one = |amounts: &[(&str, u64)]| {
            zones
                .values()
                .any(|zone| amounts.iter().all(|(name, amount)| zone.allocatable.get(*name) >= Some(amount)))
        };
        let bytes: Vec<_> = self.bytes.iter().map(|(kind, bytes)| (&**kind, *bytes)).collect();
        let for_memory = if fits_one(&bytes) { 1 } else { self.mems.len() };
        let for_devices = self.devices_by_resource().into_iter().map(|(resource, devices)| {
            if fits_one(&[(resource, devices.len() as u64)]) { 1 } else { CpuSet::union_of(devices).len() }
        });
        for_devices.chain([for_cpus.unwrap_or(sizes.len()), for_memory]).max().unwrap_or(1)
    }

    fn describe(&self, zones: &Zones) -> String {
        let own = [
            (format!("CPUs {}", self.cpus), self.cpu_nodes(zones)),
            ("memory".to_owned(), self.mems.clone()),
        ];
        let devices = self
            .devices_by_resource()
            .into_iter()
            .map(|(name, near)| (name.to_owned(), CpuSet::union_of(near)));
        let parts = own.into_iter().chain(devices).filter(|(_, nodes)| !nodes.is_empty());
        parts.map(|(what, nodes)| format!("{what} on node {nodes}")).collect::<Vec<_>>().join(", ")
    }
}

/// `none` promises nothing, and `best-effort` admits a misaligned workload on purpose.
pub fn misaligned(name: &Arc<WorkloadName>, placed: &Placed, setup: &Setup) -> Option<Fault> {
    let Setup { policy, zones, .. } = setup;
    let by_node = |options: &String| !has_option(options, "align-by-socket");
    let allowed = match policy.policy.as_deref()? {
        "single-numa-node" => 1,
        "restricted" if setup.config.running.get(&Key::CpuOptions).is_some_and(by_node) => {
            placed.least_width(zones)
        }
        _ => return None,
    };
    if width(&(&placed.cpu_nodes(zones) | &placed.mems), placed.devices.values()) <= allowed {
        return None;
    }
    let history = match (placed.predates_policy, &setup.earlier_policy) {
        (false, _) => String::new(),
        (true, Some(earlier)) => format!("it was admitted under an earlier policy, lately {earlier}, so "),
        (true, None) => {
            "it was admitted by an earlier kubelet, perhaps under an earlier policy, so ".to_owned()
        }
    };
    let promise =
        if allowed == 1 { "one NUMA node".to_owned() } else { format!("at most {allowed} NUMA nodes") };
    let found = placed.describe(zones);
    let message = format!("{name} has {found}, but {policy} promises {promise}; {history}recreate the pod.");
    let about = format!("{name} {} {policy}", optional_in_key(name.pod_uid.as_deref()));
    Some(Fault::new(Rule::NumaMisaligned, message).of(name).about(about).comparing(promise, found))
}
