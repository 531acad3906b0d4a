//! What the engine can be asked between two inputs: for the next look, for people and for metrics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Engine, SocketRefusals};
use crate::findings::Scope;
use crate::model::{
    Action, CgroupId, Connection, CpuSet, DeviceNode, DeviceNumber, Finding, GroupId, Mode, Remark, Resource,
    Setup, Sockets, Solitude, Time, Tuning, WorkloadName,
};
use crate::safety::Matter;
use crate::workloads::Tracked;

/// A running workload.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WorkloadView {
    pub name: Arc<WorkloadName>,
    /// What it was promised alone.
    pub exclusive_cpus: CpuSet,
    pub promised_mems: CpuSet,
    /// Where it can run.
    pub cpus: CpuSet,
    pub mems: CpuSet,
    /// The part of `cpus` that another workload holds exclusively.
    pub intrudes_on: CpuSet,
}

/// Findings and safety.
impl Engine {
    pub fn open_findings(&self) -> impl Iterator<Item = &Finding> {
        self.out.findings.open()
    }

    /// The open findings whose faults hold at this moment.
    pub fn lasting_findings(&self) -> impl Iterator<Item = &Finding> {
        self.out.findings.lasting()
    }

    /// What looks wrong but may yet turn out to be in order, described for people.
    pub fn undecided(&self) -> Vec<String> {
        let of_subjects = self.subjects.iter().flat_map(|subject| subject.undecided(&self.known));
        of_subjects.chain(self.known.ledgers.undecided()).collect()
    }

    /// The open findings whose counts have risen since their last records.
    pub fn findings_with_unrecorded_counts(&self) -> impl Iterator<Item = &Finding> {
        self.out.findings.with_unrecorded_counts()
    }

    /// The workloads with an open finding, or with a verdict still to come.
    pub fn troubled_workloads(&self) -> impl Iterator<Item = CgroupId> {
        self.out
            .findings
            .open_scopes()
            .filter_map(Scope::cgroup)
            .chain(self.subjects.cpus.awaiting_verdicts())
    }

    /// Whether a finding is open or on its way that only new readings of the ledger and the node's set-up can end.
    pub fn awaits_a_reading(&self, now: Time) -> bool {
        self.subjects.config.awaits_exporter(&self.known, now)
            || self.out.findings.open_scopes().any(|scope| scope.cgroup().is_none())
    }

    /// How often each action was taken in this run.
    pub fn actions(&self) -> &BTreeMap<Action, u64> {
        &self.out.findings.actions
    }

    /// The mode really in effect.
    pub fn mode(&self) -> Mode {
        self.out.safety.mode()
    }

    /// The parts of the ledger for which the action limit was reached.
    pub fn held_by_the_brake(&self) -> Vec<&'static str> {
        self.out.safety.brake.held().map(Matter::name).collect()
    }
}

/// The ledger and the workloads.
impl Engine {
    /// Each part of the ledger, and whether it can be believed.
    pub fn ledger_parts(&self) -> impl Iterator<Item = (&'static str, bool)> + use<> {
        self.known.ledgers.parts().into_iter()
    }

    /// When the authority that has been silent longest last stood behind its ledger.
    pub fn confirmed_at(&self) -> Option<Time> {
        let confirmations = self.known.ledgers.iter().map(|ledger| ledger.confirmation);
        confirmations.map(|own| own.heard_at).min().flatten()
    }

    /// Whether some graces stand still, because nothing is there to apply their ledger.
    pub fn is_outage(&self) -> bool {
        self.known.ledgers.iter().any(|ledger| ledger.is_outage())
    }

    /// The running tasks that cannot be judged, described for people.
    pub fn unchecked_tasks(&self) -> impl Iterator<Item = String> {
        self.known.ledgers.iter().flat_map(|ledger| ledger.unchecked_tasks())
    }

    /// Why cpusets are not judged, if something else places containers.
    pub fn unchecked_cpusets(&self) -> impl Iterator<Item = &String> {
        self.known.ledgers.overrulings().into_iter()
    }

    /// What cannot be checked of work outside containers, described for people.
    pub fn unchecked_work(&self) -> impl Iterator<Item = String> {
        let working = self.known.workloads.iter().filter(|tracked| tracked.state.is_at_work);
        working.map(|tracked| {
            format!("the memory nodes and device nodes of {}, which is no container", tracked.name())
        })
    }

    pub fn setup(&self) -> &Setup {
        &self.known.setup
    }

    pub fn online_cpus(&self) -> &CpuSet {
        &self.known.online
    }

    pub fn exclusive_cpus(&self) -> &CpuSet {
        &self.known.ledgers.exclusive
    }

    /// The workloads whose cpusets are judged.
    pub fn placed_or_working(&self) -> impl Iterator<Item = CgroupId> {
        let judged =
            self.known.workloads.iter().filter(|one| one.workload.role.is_placed() || one.state.is_at_work);
        judged.map(|tracked| tracked.cgroup)
    }

    pub fn runs(&self, cgroup: CgroupId) -> bool {
        self.known.workloads.get(cgroup).is_some_and(|tracked| tracked.state.running)
    }

    pub fn name_of(&self, cgroup: CgroupId) -> Option<&WorkloadName> {
        self.known.workloads.get(cgroup).map(|tracked| &**tracked.name())
    }

    pub fn is_orchestrators_agent(&self, cgroup: CgroupId) -> bool {
        self.known
            .workloads
            .get(cgroup)
            .is_some_and(|one| self.known.ledgers.is_orchestrators_agent(one.holder()))
    }

    pub fn exclusive_cpus_of(&self, cgroup: CgroupId) -> Option<&CpuSet> {
        let tracked = self.known.workloads.get(cgroup)?;
        self.known.ledger_of(tracked).own_cpus(tracked.holder())
    }

    fn running(&self) -> impl Iterator<Item = &Tracked> {
        self.known.workloads.iter().filter(|tracked| tracked.is_judged() || tracked.state.is_at_work)
    }

    /// How many [`Self::workload_views`] there are.
    pub fn running_workloads(&self) -> usize {
        self.running().count()
    }

    pub fn workload_views(&self) -> Vec<WorkloadView> {
        let views = self.running().map(|tracked| {
            let ledger = self.known.ledger_of(tracked);
            let mems = ledger.mems.value.as_ref().and_then(|mems| mems.get(tracked.holder()));
            WorkloadView {
                name: tracked.name().clone(),
                exclusive_cpus: ledger.own_cpus(tracked.holder()).cloned().unwrap_or_default(),
                promised_mems: mems.cloned().unwrap_or_default(),
                cpus: tracked.state.cpus.effective.clone(),
                mems: tracked.state.mems.effective.clone(),
                intrudes_on: self.subjects.cpus.intrusion_of(&self.known, tracked),
            }
        });
        views.collect()
    }
}

/// CPUs and memory nodes.
impl Engine {
    pub fn has_promised_mems(&self, cgroup: CgroupId) -> bool {
        self.subjects.cpus.has_promise(cgroup, Resource::Mems)
    }

    /// The cgroups that hold a value of allocguard's which the orchestrator does not know of.
    pub fn narrowed(&self) -> impl Iterator<Item = (CgroupId, &CpuSet)> {
        self.subjects.cpus.narrowed()
    }

    /// Those of [`Self::narrowed`] whose value may be new since this was last called.
    pub fn take_fresh_narrowings(&mut self) -> impl Iterator<Item = (CgroupId, &CpuSet)> {
        self.subjects.cpus.take_fresh_narrowings()
    }

    /// How many writes look wrong, and are in no record yet.
    pub fn unjudged_writes(&self) -> u64 {
        self.subjects.cpus.unjudged_writes()
    }

    /// The part of a repair's value that has to take effect.
    pub fn needed_of(&self, cgroup: CgroupId, resource: Resource, value: &CpuSet) -> CpuSet {
        let case = self.subjects.cpus.case(&self.known, &self.out.safety, cgroup);
        case.map(|case| case.needed(resource, value)).unwrap_or_default()
    }

    /// The values that systemd may hold for this cgroup, the one to set first. `None` if it is to be left alone.
    pub fn unit_values(&self, cgroup: CgroupId, resource: Resource, now: Time) -> Option<Vec<CpuSet>> {
        self.subjects.cpus.case(&self.known, &self.out.safety, cgroup)?.unit_values(resource, now)
    }
}

/// Devices.
impl Engine {
    pub fn is_managed(&self, device: DeviceNumber) -> bool {
        self.subjects.devices.managed().contains_key(&device)
    }

    pub fn manages_devices(&self) -> bool {
        !self.subjects.devices.managed().is_empty()
    }

    /// Each managed device's number, host path and owners.
    pub fn managed_devices(&self) -> impl Iterator<Item = (DeviceNumber, &str, Vec<Arc<WorkloadName>>)> {
        self.subjects.devices.managed().iter().map(|(number, device)| {
            (
                *number,
                &*device.host_path,
                device.holders.iter().map(|holder| self.known.name_of(holder)).collect(),
            )
        })
    }

    /// Each pod or workload that may open devices which are not its own, and why.
    pub fn let_through(&self) -> BTreeMap<String, String> {
        self.subjects.devices.let_through(&self.known)
    }

    /// Whether a host process that opens this device locks an owner out.
    pub fn can_be_locked(&self, device: DeviceNumber) -> bool {
        self.subjects.devices.managed().get(&device).is_some_and(|one| one.can_be_locked())
    }

    pub fn has_lockable_devices(&self) -> bool {
        self.subjects.devices.managed().values().any(|one| one.can_be_locked())
    }

    /// The nodes that this workload must be able to open. Answer with [`super::Input::Inspected`].
    pub fn nodes_to_inspect(&self, cgroup: CgroupId) -> Vec<DeviceNode> {
        self.subjects.devices.nodes_to_inspect(&self.known, cgroup)
    }

    /// Whether a finding about this workload lasts for as long as it keeps some descriptor.
    pub fn watches_descriptors(&self, cgroup: CgroupId) -> bool {
        self.out.findings.has_open(Scope::Descriptors(cgroup))
    }

    /// Whether a look at this workload can end or confirm something, even with no node left to inspect.
    pub fn watches_reach(&self, cgroup: CgroupId) -> bool {
        self.out.findings.has_open(Scope::Reach(cgroup)) || self.subjects.devices.awaits_inspection(cgroup)
    }

    /// Whether a device awaits a second look.
    pub fn suspects_a_device(&self) -> bool {
        self.subjects.devices.is_suspicious()
    }

    pub(crate) fn lease(&self) -> Duration {
        self.known.settings.lease
    }

    /// The parts of live allocations that cannot be checked, described for people.
    pub fn unchecked_devices(&self) -> impl Iterator<Item = &String> {
        self.subjects.devices.unchecked()
    }

    /// The live allocations that name nothing which could be checked, described for people.
    pub fn abstract_allocations(&self) -> impl Iterator<Item = &String> {
        self.subjects.devices.abstract_allocations()
    }

    /// When each held pod first tried to start. The next agent carries on from that.
    pub fn held_since(&self) -> &BTreeMap<GroupId, Time> {
        self.subjects.devices.held_since()
    }
}

/// Plugins.
impl Engine {
    pub fn sockets(&self) -> &Sockets {
        self.subjects.plugins.sockets()
    }

    pub fn socket_refusals(&self) -> SocketRefusals {
        self.subjects.plugins.refusals(&self.known, &self.out.safety)
    }

    /// The last connection of each NRI plugin that is away. The next [`Sockets`] say which of their holders still live.
    pub fn absent_plugins(&self) -> impl Iterator<Item = &Connection> {
        self.subjects.plugins.absent()
    }
}

/// Isolation.
impl Engine {
    /// When the next [`super::Input::CpuTimes`] is wanted.
    pub fn next_cpu_times(&self) -> Option<Time> {
        self.subjects.isolation.next_reading(&self.known)
    }

    pub fn solitudes(&self) -> Vec<Solitude> {
        self.subjects.isolation.solitudes(&self.known)
    }

    /// The CPUs that the host is to be kept off.
    pub fn fenced_cpus(&self) -> CpuSet {
        self.subjects.isolation.fence.cpus()
    }

    /// What the fence does not keep off, and why.
    pub fn fence_gaps(&self) -> impl Iterator<Item = &String> {
        self.subjects.isolation.fence.gaps()
    }

    /// What stands between the owners and having their CPUs alone, the gravest first.
    pub fn review(&self, tuning: &Tuning) -> Vec<Remark> {
        crate::subjects::isolation::review(&self.known, tuning)
    }
}
