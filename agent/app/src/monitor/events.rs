//! Turning the kernel's events, which speak of cgroup ids, into the engine's inputs.

use std::collections::BTreeSet;

use allocguard_core::engine::{Engine, Input};
use allocguard_core::model::{Actor, CgroupId, CpusetWrite, DeviceOpen, Outcome, TaskMove};
use allocguard_core::rounds::{Batch, Rounds};

use super::Host;
use crate::kernel::{Happening, KernelEvent, SocketHappening};
use crate::scan::devices::DESCRIPTOR_DELAY;

impl Host {
    pub(super) fn take_in(&mut self, rounds: &mut Rounds, batch: &mut Batch, event: KernelEvent) {
        let Self { inventory, authorities, devices, .. } = self;
        let (cgroup, workload) = (event.cgroup, inventory.tree.workload(event.cgroup));
        self.output.writes.extend(matches!(event.what, Happening::Write { .. }).then_some(event.at));
        match &event.what {
            Happening::LedgerTouched | Happening::Unbound(_) | Happening::Held(_) => rounds.request_ledger(),
            Happening::Created { parent, name } => {
                if inventory.tree.add(cgroup, *parent, name) {
                    inventory.classify(cgroup, Some(event.at), authorities, batch);
                }
            }
            Happening::Removed => {
                self.remove_cgroup(cgroup, batch);
                batch.touched.extend(workload);
            }
            Happening::Started if inventory.is_unnamed(cgroup) => {
                inventory.classify(cgroup, None, authorities, batch)
            }
            Happening::Started => {
                batch.touched.extend(workload);
                devices.expect_descriptors(&rounds.engine, workload, Some(event.actor.pid), event.at);
            }
            Happening::Received(_) => devices.expect_descriptors(&rounds.engine, workload, None, event.at),
            Happening::RuntimeCalled => self.callers.note(event.at, &event.actor),
            Happening::Opened(device) => match workload {
                Some(id) => rounds.plan_look(id, event.at + DESCRIPTOR_DELAY),
                None => devices.note_open_on_the_host(&rounds.engine, *device),
            },
            Happening::Moved { affinity, origin, pid } => {
                if let Some(record) = workload.and_then(|workload| inventory.workloads.get_mut(&workload)) {
                    let is_from_outside = inventory.tree.workload(*origin).is_none();
                    if is_from_outside && !affinity.is_empty() {
                        record.arrived_with.get_or_insert_with(|| affinity.clone());
                    }
                }
                batch.touched.extend(workload.into_iter().chain(inventory.tree.workload(*origin)));
                devices.expect_descriptors(&rounds.engine, workload, Some(*pid), event.at);
            }
            Happening::Write { resource, value, .. } if event.outcome == Outcome::Done => {
                batch.touched.extend(workload);
                let outer = if workload == Some(cgroup) { cgroup } else { inventory.outer_of(cgroup) };
                let may_restrict = match inventory.workloads.get_mut(&outer) {
                    Some(record) => {
                        record.written_at[*resource as usize] = event.at;
                        record.last_writes.insert(*resource, (event.at, value.clone()));
                        record.kind().names_by_ledger
                    }
                    None => workload.is_none_or(|id| inventory.may_have_workloads_inside(id)),
                };
                // An empty value takes nothing away, and systemd writes many of those.
                if may_restrict && value.as_ref().is_none_or(|value| !value.is_empty()) {
                    for below in inventory.workloads_below(cgroup) {
                        batch.inputs.push(Input::AncestorWritten(
                            below,
                            *resource,
                            inventory.actor_of(&event),
                        ));
                        batch.touched.insert(below);
                    }
                }
            }
            Happening::ConfigWritten(name) => {
                authorities
                    .iter_mut()
                    .for_each(|own| own.note_configuration_write(name, inventory.actor_of(&event)));
                rounds.request_ledger();
            }
            Happening::Socket(what) => self.sockets.note_event(inventory, authorities, &event, what),
            Happening::BindFailed(bind) => self.mounts.note_failed_bind(inventory, authorities, &event, bind),
            Happening::Write { .. } | Happening::Denied(..) => {}
        }
        batch.inputs.extend(self.input_for(&rounds.engine, event, true));
    }

    pub(super) fn remove_cgroup(&mut self, id: CgroupId, batch: &mut Batch) {
        self.mounts.note_ended_container(&self.inventory, &self.authorities, id);
        self.inventory.remove_cgroup(id, &mut self.authorities, batch);
    }

    /// Unless it is to be `judged`, the event is passed on as if no workload were involved.
    fn input_for(&mut self, engine: &Engine, event: KernelEvent, judged: bool) -> Option<Input> {
        let known = self.inventory.tree.get(event.cgroup);
        let workload = known.and_then(|known| known.workload).filter(|_| judged);
        let is_a_workloads = workload.is_some() && matches!(event.what, Happening::Write { .. });
        let origin = if is_a_workloads {
            self.callers.origin_of(&event, &self.inventory, engine)
        } else {
            Default::default()
        };
        let actor = Actor { cgroup: self.inventory.tree.path(event.actor_cgroup), ..event.actor };
        let KernelEvent { at, cgroup, outcome, .. } = event;
        match event.what {
            Happening::Write { resource, text, value } => {
                let cgroup_path =
                    known.map_or_else(|| format!("cgroup {}", cgroup.0), |known| (*known.path).to_owned());
                let leaf = workload.and_then(|workload| self.inventory.workloads.get(&workload)?.leaf);
                let is_outer = leaf.is_some() && workload == Some(cgroup);
                let workload = workload.filter(|_| !(is_outer && self.inventory.hierarchy.is_v1()));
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
                let refused = workload.filter(|_| outcome == Outcome::Refused);
                let is_filtered =
                    refused.is_some_and(|id| self.devices.is_filtered(&self.inventory, id, device));
                Some(Input::Open(DeviceOpen { at, workload, device, outcome, is_filtered, actor }))
            }
            Happening::Denied(device, wanted) => Some(Input::Denied(workload?, device, wanted)),
            // A kernel thread has no executable.
            Happening::Unbound(name) => {
                Some(Input::Unbound(name, Some(actor).filter(|actor| !actor.executable.is_empty())))
            }
            Happening::Socket(SocketHappening::NriBarred) => Some(Input::Barred(actor.pid, at)),
            Happening::Held(pod) => Some(Input::Held(pod, at)),
            Happening::Moved { pid, origin, .. } => {
                let from = self.inventory.tree.workload(origin).map(|left| (left, origin));
                Some(Input::Moved(TaskMove { pid, workload: workload?, from, actor }))
            }
            _ => None,
        }
    }

    /// What happened while no agent ran. The ledger before its last change is unknown, so of what is older
    /// than that only the refusals are findings: the kernel judged those by the ledger of their time.
    pub(super) fn replay_inherited(&mut self, rounds: &mut Rounds) {
        let (inherited, ledger_changed_at) =
            (std::mem::take(&mut self.inherited), rounds.ledger_changed_at());
        rounds.feed(self, inherited.holds);
        // What a runtime does to a cgroup before its workload starts is never judged.
        let mut unstarted = BTreeSet::new();
        for event in inherited.events {
            let workload = self.inventory.tree.workload(event.cgroup);
            match &event.what {
                Happening::Socket(what) => {
                    self.sockets.note_event(&self.inventory, &self.authorities, &event, what)
                }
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
            let input = self.input_for(&rounds.engine, event, judged);
            rounds.feed(self, input);
        }
    }
}
