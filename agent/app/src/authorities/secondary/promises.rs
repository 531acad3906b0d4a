//! Putting a secondary authority's ledger together.

use std::collections::BTreeMap;
use std::sync::Arc;

use allocguard_core::model::{
    ApiLedger, CpuLedger, CpuSet, DeviceAllocation, DeviceLedger, Doubt, GroupId, Holder, Ledger, Limit,
    Overlay, Part, Task, TaskRunner, Time, WorkloadName,
};
use anyhow::{Context, Result};

use super::GRACE;
use crate::authorities::{Reading, kubelet};
use crate::host::clock;

pub struct Promises {
    pub cpus: CpuLedger,
    pub mems: BTreeMap<Holder, CpuSet>,
    pub devices: DeviceLedger,
    api: ApiLedger,
    tasks: BTreeMap<Holder, Task>,
    began_at: Time,
}

/// An empty list is no pin.
pub fn cpu_list(text: &str) -> Result<Option<CpuSet>> {
    let start = || String::from_iter(text.chars().take(40));
    let cpus: CpuSet = text.parse().with_context(|| format!("{:?} is not a list of numbers", start()))?;
    Ok(Some(cpus).filter(|cpus| !cpus.is_empty()))
}

impl Promises {
    /// Call this before the records are read.
    pub fn begin() -> Self {
        let (mems, devices, api, tasks) = Default::default();
        let cpus = CpuLedger { has_no_pool: true, ..CpuLedger::default() };
        Self { cpus, mems, devices, api, tasks, began_at: clock::now() }
    }

    /// The group is on record, though it may be promised nothing.
    pub fn list(&mut self, group: &GroupId) {
        self.api.groups.insert(group.clone());
    }

    /// A record that was saved at this time is part of the ledger.
    pub fn note_save(&mut self, at: Time) {
        self.devices.changed_at = self.devices.changed_at.max(at);
    }

    /// Part of what this running workload was promised cannot be checked. `why` follows its name in a sentence.
    pub fn leave_unchecked(&mut self, holder: &Holder, name: &Arc<WorkloadName>, why: String) {
        let task = Task {
            name: name.clone(),
            is_running: true,
            is_located: true,
            obstacle: Some(why),
            socket: None,
        };
        self.tasks.insert(holder.clone(), task);
    }

    /// The group's own record cannot be read. The other groups stay guarded.
    pub fn doubt(&mut self, group: &GroupId, doubt: Doubt) {
        self.api.unreadable_cpus.insert(group.clone(), doubt.clone());
        self.api.unreadable_devices.insert(group.clone(), doubt);
    }

    pub fn pin(&mut self, holder: &Holder, cpus: &CpuSet, is_exclusive: bool) {
        match is_exclusive {
            true => drop(self.cpus.exclusive.insert(holder.clone(), cpus.clone())),
            false => drop(self.cpus.pins.insert(holder.clone(), Limit::exactly(cpus))),
        }
    }

    /// A device that is not exclusive has no owner, and still has to be there.
    pub fn give(&mut self, holder: &Holder, resource: &str, mut found: DeviceAllocation, is_exclusive: bool) {
        for node in found.nodes.iter_mut().filter(|node| !is_exclusive && !node.borrowed) {
            (node.borrowed, node.promised) = (true, true);
        }
        self.devices.allocations.push(DeviceAllocation {
            holder: holder.clone(),
            resource: resource.into(),
            ..found
        });
    }

    /// For an authority that runs its own workloads. `writers` are its daemon and then the programs that write for it.
    pub fn applied_by(mut self, writers: &[&str]) -> Reading {
        let mut names = writers.iter().map(|name| (*name).to_owned());
        let (program, tasks) = (names.next().unwrap_or_default(), std::mem::take(&mut self.tasks));
        self.api.runner = Some(TaskRunner { program, helpers: names.collect(), tasks });
        self.into_reading()
    }

    fn into_reading(self) -> Reading {
        let changed_at = self.devices.changed_at;
        let ledger = Ledger {
            cpus: Part::trusted(self.cpus),
            mems: Part::trusted(self.mems),
            devices: Part::trusted(self.devices),
            grace: GRACE,
            api: Some(self.api),
            ..Ledger::default()
        };
        Reading { ledger, setup: None, vouched: true, changed_at, api_read_at: Some(self.began_at) }
    }
}

/// Whether one of these plugins has any of the parts in its name.
pub fn is_connected(nri_plugins: &[String], placer: &[&str]) -> bool {
    nri_plugins.iter().any(|name| placer.iter().any(|part| name.contains(part)))
}

/// For a plugin that places the kubelet's containers, and has any of these parts in its name.
pub fn laid_over_the_kubelet(promises: Promises, placer: &[&str], doubt: Option<Doubt>) -> Reading {
    let mut reading = promises.into_reading();
    let (ledger, placer) = (&mut reading.ledger, placer.iter().map(|part| (*part).to_owned()).collect());
    ledger.overlay = Some(Overlay { base: kubelet::KIND.id(), placer, ..Overlay::default() });
    ledger.devices = Part::default();
    ledger.api.iter_mut().for_each(|api| api.unreadable_devices.clear());
    // The kubelet's memory manager keeps its say, unless the plugin has taken that too.
    ledger.mems.value.take_if(|mems| mems.is_empty());
    if let Some(doubt) = doubt {
        ledger.mems.doubt = ledger.mems.value.is_some().then(|| doubt.clone());
        ledger.cpus = Part::unreadable(doubt);
    }
    reading
}
