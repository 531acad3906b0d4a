//! Turning the kernel's events, which speak of cgroup ids, into the engine's inputs.

use std::collections::BTreeSet;
use std::sync::Arc;

use allocguard_core::engine::{Engine, Input};
use allocguard_core::model::{Actor, CgroupId, CpusetWrite, DeviceOpen, Outcome, Steering, TaskMove};
use allocguard_core::rounds::{Batch, Rounds};

use super::Host;
use crate::kernel::{Happening, KernelEvent, Service, SocketHappening, Steered};
use crate::scan::devices::DESCRIPTOR_DELAY;

impl Host {
    pub(super) fn take_in(&mut self, rounds: &mut Rounds, batch: &mut Batch, mut event: KernelEvent) {
        self.note_callers(&mut event);
        // No workload has a state yet in the first round, so its events are judged after the scan.
        let is_first_round = self.is_first_round;
        if !(is_first_round && event.is_inherited) {
            self.follow(rounds, batch, &event);
        } else if let Happening::Socket(what) = &event.what {
            self.sockets.note_event(&self.inventory, &self.authorities, &event, what);
        } else if let Happening::Created { parent, name } = &event.what
            && self.inventory.tree.add(event.cgroup, *parent, name)
        {
            // It has come and gone. Its path is still of use in the records of what happened to it.
            self.inventory.tree.remove(event.cgroup);
        }
        match is_first_round {
            true => self.inherited.events.push(event),
            false => batch.inputs.extend(self.input_for(&rounds.engine, event, false)),
        }
    }

    fn note_callers(&mut self, event: &mut KernelEvent) {
        match &mut event.what {
            Happening::Call(connection, call) => {
                let (connection, call) = (*connection, call.take());
                if call.as_ref().is_some_and(|call| call.service == Service::Runtime) {
                    self.runtime_clients.note(event.at, &event.actor);
                }
                self.open_calls.note(connection, event.at, self.inventory.actor_of(event), call);
            }
            Happening::Write { .. } if !self.open_calls.is_empty() => {
                let path = self.inventory.tree.path(event.cgroup);
                event.actor.request = self.open_calls.callers_of(&event.actor, event.at, &path).map(Arc::new);
            }
            _ => {}
        }
    }

    /// Keeps the inventory and the scans up with what has happened.
    fn follow(&mut self, rounds: &mut Rounds, batch: &mut Batch, event: &KernelEvent) {
        let Self { inventory, authorities, devices, .. } = self;
        let (cgroup, workload) = (event.cgroup, inventory.tree.workload(event.cgroup));
        self.output.writes.extend(matches!(event.what, Happening::Write { .. }).then_some(event.at));
        match &event.what {
            Happening::LedgerTouched | Happening::Unbound(_) | Happening::Held(_) => rounds.request_ledger(),
            Happening::Created { parent, name } => {
                if inventory.tree.add(cgroup, *parent, name) {
                    inventory.classify(cgroup, Some(event.at), authorities, batch);
                    self.repairs.fence.note_new_cgroup(cgroup, *parent);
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
            Happening::Opened(device) => match workload {
                Some(id) => {
                    rounds.plan_look(id, event.at + DESCRIPTOR_DELAY);
                    if inventory.workloads.get(&id).is_some_and(|record| record.kind().terms.plugs_devices) {
                        rounds.request_ledger();
                    }
                }
                None => devices.note_open_on_the_host(&rounds.engine, *device),
            },
            Happening::Moved { affinity, origin, pid } => {
                if let Some(record) = workload.and_then(|workload| inventory.workloads.get_mut(&workload)) {
                    record.has_newcomer = true;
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
                        record.last_writes[*resource as usize] = Some((event.at, value.clone()));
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
                            inventory.actor_of(event),
                        ));
                        batch.touched.insert(below);
                    }
                }
            }
            Happening::ConfigWritten(name) => {
                authorities
                    .iter_mut()
                    .for_each(|own| own.note_configuration_write(name, inventory.actor_of(event)));
                rounds.request_ledger();
            }
            Happening::Socket(what) => self.sockets.note_event(inventory, authorities, event, what),
            Happening::BindFailed(bind) => self.mounts.note_failed_bind(inventory, authorities, event, bind),
            Happening::Steered(steered, cpus) => {
                self.repairs.fence.note_steering(cpus.as_ref());
                if let Steered::Interrupt(number) = steered {
                    self.isolation.note_move(*number);
                }
            }
            Happening::Write { .. }
            | Happening::OwnWrite(_)
            | Happening::Denied(..)
            | Happening::Call(..) => {}
        }
    }

    pub(super) fn remove_cgroup(&mut self, id: CgroupId, batch: &mut Batch) {
        self.has_a_workload_gone |= self.inventory.workloads.contains_key(&id);
        self.mounts.note_ended_container(&self.inventory, &self.authorities, id);
        self.inventory.remove_cgroup(id, &mut self.authorities, batch);
        self.values.forget(id);
    }

    fn input_for(&mut self, engine: &Engine, event: KernelEvent, is_past_judging: bool) -> Option<Input> {
        let known = self.inventory.tree.get(event.cgroup);
        let workload = known.and_then(|known| known.workload);
        let is_a_workloads = workload.is_some() && matches!(event.what, Happening::Write { .. });
        let origin = if is_a_workloads {
            self.runtime_clients.origin_of(&event, &self.inventory, engine)
        } else {
            Default::default()
        };
        let actor = Actor { cgroup: self.inventory.tree.path(event.actor_cgroup), ..event.actor };
        let KernelEvent { at, cgroup, outcome, repeat, .. } = event;
        match event.what {
            Happening::Write { resource, text, value } => {
                let cgroup_path =
                    known.map_or_else(|| format!("cgroup {}", cgroup.0), |known| (*known.path).to_owned());
                let previous = self.values.get((cgroup, resource), at);
                if outcome == Outcome::Done && self.inventory.tree.live.contains_key(&cgroup) {
                    self.values.set((cgroup, resource), value.as_ref(), at);
                }
                let is_near_workloads = previous != value
                    && (workload.is_some()
                        || self.inventory.is_unnamed(cgroup)
                        || !self.inventory.workloads_below(cgroup).is_empty());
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
                    previous,
                    is_near_workloads,
                    is_past_judging,
                    repeat,
                };
                Some(Input::Write(write.into()))
            }
            // The orchestrator's write of the same value is worth a record, since that ends allocguard's part.
            Happening::OwnWrite(resource) if self.inventory.tree.live.contains_key(&cgroup) => {
                self.values.set((cgroup, resource), None, at);
                None
            }
            Happening::Opened(device) => {
                let refused = workload.filter(|_| outcome == Outcome::Refused);
                let is_filtered =
                    refused.is_some_and(|id| self.devices.is_filtered(&self.inventory, id, device));
                Some(Input::Open(DeviceOpen {
                    at,
                    workload,
                    device,
                    outcome,
                    is_filtered,
                    is_past_judging,
                    actor,
                }))
            }
            Happening::Denied(device, wanted) if !is_past_judging => {
                Some(Input::Denied(workload?, device, wanted))
            }
            // A kernel thread has no executable.
            Happening::Unbound(name) => {
                Some(Input::Unbound(name, Some(actor).filter(|actor| !actor.executable.is_empty())))
            }
            Happening::Socket(SocketHappening::NriBarred) => Some(Input::Barred(actor.pid, at)),
            Happening::Steered(steered, cpus) if outcome == Outcome::Done && !is_past_judging => {
                let (what, file) = steered.describe();
                Some(Input::Steered(Steering { what, file, cpus, actor }.into()))
            }
            Happening::Held(pod) => Some(Input::Held(pod, at)),
            Happening::Moved { pid, origin, .. } => {
                let from = self
                    .inventory
                    .tree
                    .workload(origin)
                    .filter(|_| !is_past_judging)
                    .map(|left| (left, origin));
                Some(Input::Moved(TaskMove { pid, workload: workload?, from, actor }))
            }
            _ => None,
        }
    }

    /// Feeds what happened before the first scan. The ledger before its last change is unknown, so of what is older than
    /// that only the refusals are findings: the kernel judged those by the ledger of their time.
    pub(super) fn replay_inherited(&mut self, rounds: &mut Rounds) {
        let (inherited, ledger_changed_at) =
            (std::mem::take(&mut self.inherited), rounds.ledger_changed_at());
        self.is_first_round = false;
        rounds.feed(self, inherited.holds);
        // What a runtime does to a cgroup before its workload starts is never judged.
        let mut unstarted = BTreeSet::new();
        for event in inherited.events {
            let workload = self.inventory.tree.workload(event.cgroup);
            match event.what {
                Happening::Created { .. } if workload == Some(event.cgroup) => unstarted.insert(workload),
                Happening::Started => unstarted.remove(&workload),
                _ => false,
            };
            let is_past_judging = event.outcome != Outcome::Refused
                && (event.at <= ledger_changed_at || unstarted.contains(&workload));
            let input = self.input_for(&rounds.engine, event, is_past_judging);
            rounds.feed(self, input);
        }
    }
}
