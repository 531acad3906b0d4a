//! Host processes that have a workload's device open. That is a fault only where the device has room for one user.

use super::Devices;
use super::rules::access;
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::model::{Actor, DeviceNumber, Listing};

impl Devices {
    pub fn on_host_descriptors(&mut self, out: &mut Decisions, held: Vec<(DeviceNumber, Actor)>) {
        out.worklist.add_node_if(held != self.on_the_host);
        self.on_the_host = held;
    }

    pub(super) fn judge_lockouts(&self, known: &Known, out: &mut Decisions) {
        let lockout = |(number, actor): &(DeviceNumber, Actor)| {
            let device = self.managed.get(number).filter(|device| device.can_be_locked())?;
            // Under Kata no container runs here, and a hypervisor on the host has the device on the pod's behalf.
            let mut members = device.holders.iter().flat_map(|holder| {
                let members = known.workloads.members(&holder.group);
                members.filter(move |one| holder.member.is_empty() || one.holder() == holder)
            });
            let owner = members.find(|one| one.is_judged() && one.listing != Listing::Departed)?;
            Some(access::locked_out(owner.name(), (*number, &device.host_path), actor))
        };
        out.findings.set(Scope::Lockouts, self.on_the_host.iter().filter_map(lockout).collect(), known.now);
    }
}
