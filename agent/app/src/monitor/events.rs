//! Turning the kernel's events, which speak of cgroup ids, into the engine's inputs.

use std::collections::BTreeSet;
use std::time::Duration;

use allocguard_core::engine::Input;
use allocguard_core::model::{Actor, CgroupId, CpusetWrite, DeviceOpen, Outcome, TaskMove, Time};

use super::{Gathered, Monitor};
use crate::kernel::{Happening, KernelEvent};

/// After an open, when to look whether the descriptor was kept.
const DESCRIPTOR_DELAY: Duration = Duration::from_secs(1);

impl Monitor {
    pub(super) async fn take_in(&mut self, event: KernelEvent, gathered: &mut Gathered) {
        let cgroup = event.cgroup;
        let workload = self.tree.workload(cgroup);
        self.timings.writes.extend(matches!(event.what, Happening::Write { .. }).then_some(event.at));
        match &event.what {
            Happening::LedgerTouched | Happening::Unbound(_) | Happening::Held(_) => self.request_ledger(),
            Happening::Created { parent, name } => {
                if self.tree.add(cgroup, *parent, name) {
                    self.classify(cgroup, Some(event.at), gathered).await;
                }
            }
            Happening::Removed => {
                self.remove_cgroup(cgroup, gathered);
                gathered.touched.extend(workload);
            }
            Happening::Started if self.unnamed.contains(&cgroup) => {
                self.classify(cgroup, None, gathered).await
            }
            Happening::Started => {
                gathered.touched.extend(workload);
                self.expect_descriptors(workload, Some(event.actor.pid), event.at);
            }
            Happening::Received(_) => self.expect_descriptors(workload, None, event.at),
            Happening::RuntimeCalled => self.callers.note(event.at, &event.actor),
            Happening::Opened(_) => {
                if let Some(workload) = workload.filter(|workload| !self.observations_due.has(*workload)) {
                    self.observations_due.add(workload, event.at + DESCRIPTOR_DELAY);
                }
            }
            Happening::Moved { affinity, origin, pid } => {
                if let Some(known) = workload.and_then(|workload| self.workloads.get_mut(&workload)) {
                    let is_from_outside = self.tree.workload(*origin).is_none();
                    if is_from_outside && !affinity.is_empty() {
                        known.arrived_with.get_or_insert_with(|| affinity.clone());
                    }
                }
                gathered.touched.extend(workload.into_iter().chain(self.tree.workload(*origin)));
                self.expect_descriptors(workload, Some(*pid), event.at);
            }
            Happening::Write { resource, value, .. } if event.outcome == Outcome::Done => {
                gathered.touched.extend(workload);
                let outer = if workload == Some(cgroup) { cgroup } else { self.outer_of(cgroup) };
                if let Some(known) = self.workloads.get_mut(&outer) {
                    known.written_at[*resource as usize] = event.at;
                    known.last_writes.insert(*resource, (event.at, value.clone()));
                }
                // An empty value takes nothing away, and systemd writes many of those.
                let may_restrict = workload.is_none() || self.authority.kind().names_by_ledger;
                if may_restrict && value.as_ref().is_none_or(|value| !value.is_empty()) {
                    for below in self.workloads_below(cgroup) {
                        gathered.inputs.push(Input::AncestorWritten(below, *resource, self.actor_of(&event)));
                        gathered.touched.insert(below);
                    }
                }
            }
            Happening::ConfigWritten(name) => {
                self.authority.note_configuration_write(name, self.actor_of(&event));
                self.request_ledger();
            }
            Happening::Socket(what) => self.note_socket_event(&event, what),
            Happening::BindFailed(bind) => self.note_failed_bind(&event, bind),
            Happening::Write { .. } | Happening::Denied(..) => {}
        }
        gathered.inputs.extend(self.input_for(event, true));
    }

    /// A process can bring a descriptor along, or be handed one.
    fn expect_descriptors(&mut self, workload: Option<CgroupId>, process: Option<u32>, at: Time) {
        if let Some(workload) = workload.filter(|_| self.engine.manages_devices()) {
            self.descriptors_due
                .entry((workload, process.map(u32::cast_signed)))
                .or_insert(at + DESCRIPTOR_DELAY);
        }
    }

    pub(super) fn actor_of(&self, event: &KernelEvent) -> Actor {
        Actor { cgroup: self.tree.path(event.actor_cgroup), ..event.actor.clone() }
    }

    /// Unless it is to be `judged`, the event is passed on as if no workload were involved.
    fn input_for(&self, event: KernelEvent, judged: bool) -> Option<Input> {
        let known = self.tree.get(event.cgroup);
        let workload = known.and_then(|known| known.workload).filter(|_| judged);
        let is_a_workloads = workload.is_some() && matches!(event.what, Happening::Write { .. });
        let origin = if is_a_workloads { self.origin_of(&event) } else { Default::default() };
        let actor = Actor { cgroup: self.tree.path(event.actor_cgroup), ..event.actor };
        let KernelEvent { at, cgroup, outcome, .. } = event;
        match event.what {
            Happening::Write { resource, text, value } => {
                let cgroup_path =
                    known.map_or_else(|| format!("cgroup {}", cgroup.0), |known| (*known.path).to_owned());
                let leaf = workload.and_then(|workload| self.workloads.get(&workload)?.leaf);
                let is_outer = leaf.is_some() && workload == Some(cgroup);
                let workload = workload.filter(|_| !(is_outer && self.hierarchy.is_v1()));
                let cgroup = workload.filter(|_| leaf == Some(cgroup)).unwrap_or(cgroup);
                let write = CpusetWrite {
                    at,
                    cgroup,
                    cgroup_path,
                    workload,
                    resource,
                    text,
                    value,
                    outcome,
                    actor,
                    origin,
                    is_outer,
                };
                Some(Input::Write(write.into()))
            }
            Happening::Opened(device) => {
                Some(Input::Open(DeviceOpen { at, workload, device, outcome, actor }))
            }
            Happening::Denied(device, wanted) => Some(Input::Denied(workload?, device, wanted)),
            // A kernel thread has no executable.
            Happening::Unbound(name) => {
                Some(Input::Unbound(name, Some(actor).filter(|actor| !actor.executable.is_empty())))
            }
            Happening::Held(pod) => Some(Input::Held(pod, at)),
            Happening::Moved { pid, origin, .. } => {
                let from = self.tree.workload(origin).map(|left| (left, origin));
                Some(Input::Moved(TaskMove { pid, workload: workload?, from, actor }))
            }
            _ => None,
        }
    }

    /// What happened while no agent ran. The ledger before its last change is unknown, so of what is older
    /// than that only the refusals are findings: the kernel judged those by the ledger of their time.
    pub(super) fn replay_inherited(&mut self, ledger_changed_at: Time) {
        let holds = std::mem::take(&mut self.inherited_holds);
        self.feed_all(holds);
        // What a runtime does to a cgroup before its workload starts is never judged.
        let mut unstarted = BTreeSet::new();
        for event in std::mem::take(&mut self.inherited) {
            let workload = self.tree.workload(event.cgroup);
            match &event.what {
                Happening::Socket(what) => self.note_socket_event(&event, what),
                Happening::RuntimeCalled => self.callers.note(event.at, &event.actor),
                _ => {}
            }
            match event.what {
                Happening::Created { .. } if workload == Some(event.cgroup) => unstarted.insert(workload),
                Happening::Started => unstarted.remove(&workload),
                _ => false,
            };
            let judged = event.outcome == Outcome::Refused
                || (event.at > ledger_changed_at && !unstarted.contains(&workload));
            let input = self.input_for(event, judged);
            self.feed_all(input);
        }
    }
}
