//! Carrying out what the engine asks for.

use std::collections::VecDeque;
use std::path::Path;

use allocguard_core::engine::{Effect, Input, Purpose};
use allocguard_core::model::{CgroupId, CpuSet, FileChange, Resource, Time};

use super::Monitor;
use crate::audit::{Body, Status};
use crate::host::{clock, switch};
use crate::repair::cpusets::{Change, Failure, Writer};
use crate::repair::{self, narrowed, units};

/// Each repair is judged once more. A writer that keeps interfering waits for the next round.
const MAX_TICKS: usize = 4;

impl Monitor {
    pub fn feed_all(&mut self, inputs: impl IntoIterator<Item = Input>) {
        let (mut inputs, mut answers) = (inputs.into_iter().fuse(), VecDeque::new());
        while let Some(input) = inputs.next().or_else(|| answers.pop_front()) {
            let now = clock::now();
            self.recording.iter_mut().for_each(|recording| recording.push((now, input.clone())));
            let (mut effects, mut is_saved) = (self.engine.step(input, now).into_iter(), false);
            loop {
                let coming = effects.as_slice();
                if !is_saved && matches!(coming, [Effect::Write { purpose: Purpose::FollowPool, .. }, ..]) {
                    self.save_narrowed(coming);
                    is_saved = true;
                }
                let Some(effect) = effects.next() else { break };
                answers.extend(self.carry_out(effect));
            }
        }
    }

    pub(super) fn settle(&mut self) {
        for _ in 0..MAX_TICKS {
            self.feed_all([Input::Tick]);
            if self.engine.next_tick().is_none_or(|due| due > clock::now()) || self.watch.has_changed() {
                break;
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) -> Option<Input> {
        match effect {
            Effect::Finding(finding) => self.records.push(Body::Finding { finding, silenced_by: None }),
            Effect::Event(event) => self.records.push(Body::Event(event)),
            Effect::Policy(change) => self.kernel.as_mut()?.policy.apply(change),
            Effect::Write { cgroup, resource, value, purpose } => {
                return Some(self.write(cgroup, resource, &value, purpose));
            }
            Effect::CheckUnit(cgroup, resource) => {
                self.units.check((cgroup, resource), &self.hierarchy, &self.tree.path(cgroup))
            }
            Effect::RestoreAccess(cgroup, nodes) => self.restore_access(cgroup, nodes),
            Effect::ScanDescriptors => self.next_descriptor_scan = Time::ZERO,
            Effect::MoveBack { pid, from, to } => {
                let [from, to] = [from, to]
                    .map(|id| self.tree.live.get(&id).map(|cgroup| self.hierarchy.directory(&cgroup.path)));
                let done = from.zip(to).is_some_and(|(from, to)| repair::move_back(pid, &from, &to));
                return Some(Input::MovedBack { pid, done });
            }
            Effect::Observe(cgroup, at) => self.observations_due.add(cgroup, at),
            Effect::EndConnections { kept, ended } => return Some(self.end_connections(kept, &ended)),
            Effect::LookAtSockets(at) => self.plugins.look_at(at),
            Effect::ReadApi => self.authority.read_afresh(),
            Effect::ConfirmLedger => self.request_ledger(),
            Effect::ActionLimitReached(what) => {
                let message = format!(
                    "Refusals and repairs are suspended for {what}, since the ledger is the likelier fault."
                );
                self.records.push(Body::agent(Status::ActionLimitReached, self.engine.mode(), message));
            }
        }
        None
    }

    fn write(&mut self, cgroup: CgroupId, resource: Resource, value: &CpuSet, purpose: Purpose) -> Input {
        // A change that comes during the write starts the next round, which corrects it.
        if self.watch.has_changed() {
            return Input::NotWritten(cgroup, resource);
        }
        if purpose == Purpose::Repair && switch::reason_disarmed().is_some() {
            self.feed_all([Input::Disarmed(true)]);
            return Input::NotWritten(cgroup, resource);
        }
        let Some(placing) = self.tree.live.contains_key(&cgroup).then(|| self.placing(cgroup)) else {
            return Input::Wrote { cgroup, resource, state: None, obstacle: None };
        };
        let (mut writer, needed) =
            (Writer::new(&self.hierarchy, resource), self.engine.needed_of(cgroup, resource, value));
        let written = match needed.is_empty() {
            true => writer.share(&placing, value),
            false => writer.restore(&placing, (value, &needed), || self.neighbours(cgroup)),
        };
        if purpose == Purpose::Repair {
            self.report_changes((cgroup, resource), &placing.directory, writer.changes);
        }
        let obstacle = match &written {
            Err(Failure::Obstacle(why)) => Some(why.clone()),
            Err(Failure::Io(error)) => {
                tracing::warn!(
                    "cannot write {value} to {} of {:?}: {error}",
                    resource.file_name(),
                    self.tree.path(cgroup)
                );
                None
            }
            Ok(()) => None,
        };
        if let Some(known) = self.workloads.get_mut(&cgroup) {
            known.written_at[resource as usize] = clock::now();
        }
        let state = written.ok().and_then(|()| self.observe(cgroup, false));
        let cause = self.workloads.get_mut(&cgroup).and_then(|known| known.last_writes.remove(&resource));
        if let Some((at, _)) = cause.filter(|(_, wrong)| {
            purpose == Purpose::Repair && state.is_some() && wrong.as_ref() != Some(value)
        }) {
            self.timings.repairs.push(clock::now().saturating_sub(at));
        }
        Input::Wrote { cgroup, resource, state, obstacle }
    }

    fn report_changes(&mut self, key: (CgroupId, Resource), workload: &Path, changes: Vec<Change>) {
        for Change { file, previous, value } in changes {
            let directory = file.parent().unwrap_or(&file);
            if directory != workload {
                // That cgroup may be another workload's, and the agent's own writes have no events.
                self.unseen.explained_at = clock::now();
            }
            if directory != workload && workload.starts_with(directory) {
                let told = units::widen(&self.hierarchy, directory, key);
                self.slow_repairs.spawn(async { Some(Input::Changed(told.await?.into())) });
            }
            let (cgroup, name) = (self.hierarchy.path_at(directory), file.file_name().unwrap_or_default());
            let change =
                FileChange { workload: key.0, cgroup, file: name.to_string_lossy().into(), previous, value };
            self.feed_all([Input::Changed(change.into())]);
        }
    }

    /// Takes the engine's narrowings since the last call, and tells whether the saved list lacks one.
    pub(super) fn take_unsaved_narrowings(&mut self) -> bool {
        self.engine
            .take_fresh_narrowings()
            .any(|(id, cpus)| self.narrowed.get(&id).is_none_or(|saved| saved.cpus != *cpus))
    }

    /// Saves the list before the `coming` writes are made, so that a crash between the two loses nothing.
    pub(super) fn save_narrowed(&mut self, coming: &[Effect]) {
        let writes = coming.iter().filter_map(|effect| match effect {
            Effect::Write { cgroup, value, purpose: Purpose::FollowPool, .. } => Some((*cgroup, value)),
            _ => None,
        });
        let entry = |(id, cpus): (CgroupId, &CpuSet)| {
            let leaf = self
                .workloads
                .get(&id)
                .and_then(|known| known.leaf)
                .map(|leaf| self.tree.path(leaf).to_string());
            (id, narrowed::Entry { path: self.tree.path(id).to_string(), cpus: cpus.clone(), leaf })
        };
        let now: narrowed::Narrowed = self.engine.narrowed().chain(writes).map(entry).collect();
        if now != self.narrowed {
            if let Err(error) = narrowed::save(&now) {
                tracing::warn!("{error:#}");
            }
            self.narrowed = now;
        }
    }
}
