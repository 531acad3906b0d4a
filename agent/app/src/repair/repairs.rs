//! Carrying out the engine's repairs, and keeping track of those that are under way.

use std::path::Path;
use std::time::Duration;

use allocguard_core::engine::{Engine, Input, Purpose};
use allocguard_core::model::{CgroupId, CgroupState, CpuSet, DeviceNode, FileChange, Resource, Role};
use tokio::task::JoinSet;

use super::access;
use allocguard_core::widening::Neighbours;

use super::cpusets::{Change, Failure, Writer};
use super::fence::Fence;
use super::narrowed::{self, Narrowed};
use super::units::{self, Units};
use crate::host::clock;
use crate::host::devices::filter::Place;
use crate::scan::cpusets::observe;
use crate::scan::unseen::Unseen;
use crate::workloads::Inventory;

#[derive(Default)]
pub struct Repairs {
    pub units: Units,
    pub fence: Fence,
    /// The repairs that wait for systemd. Each ends with the input that tells its result.
    slow: JoinSet<Option<Input>>,
    /// The list as it was last saved.
    pub narrowed: Narrowed,
    /// How long each repair took from its bad write, for the metrics.
    pub durations: Vec<Duration>,
}

/// One cpuset write of the engine's.
pub struct Write {
    pub cgroup: CgroupId,
    pub resource: Resource,
    pub value: CpuSet,
    pub purpose: Purpose,
}

fn neighbours(inventory: &Inventory, engine: &Engine, of: CgroupId) -> Neighbours {
    let others = inventory.workloads.iter().filter(|(id, record)| **id != of && record.state.running);
    let idle =
        others.clone().filter(|(_, record)| record.role() == Role::Sandbox && !record.state.is_at_work);
    Neighbours {
        exclusive: engine.exclusive_cpus().clone(),
        owners: others
            .filter_map(|(id, _)| Some((inventory.directory(*id), engine.exclusive_cpus_of(*id)?.clone())))
            .collect(),
        idle: idle.map(|(id, _)| inventory.directory(*id)).collect(),
    }
}

impl Repairs {
    /// Returns the files that a repair has changed, and the answer to the write.
    pub fn write(
        &mut self,
        inventory: &mut Inventory,
        unseen: &mut Unseen,
        engine: &Engine,
        write: Write,
    ) -> (Vec<Input>, Input) {
        let Write { cgroup, resource, ref value, purpose } = write;
        let Some(placing) = inventory.tree.live.contains_key(&cgroup).then(|| inventory.placing(cgroup))
        else {
            return (Vec::new(), Input::Wrote { cgroup, resource, state: None, obstacle: None });
        };
        let (mut writer, needed) =
            (Writer::new(&inventory.hierarchy, resource), engine.needed_of(cgroup, resource, value));
        let written = match needed.is_empty() {
            true => writer.share(&placing, value),
            false => writer.restore(&placing, (value, &needed), || neighbours(inventory, engine, cgroup)),
        };
        let changes = writer.changes.into_iter().filter(|_| purpose == Purpose::Repair);
        let changes = changes
            .map(|change| self.follow_up(inventory, unseen, &write, &placing.directory, change))
            .collect();
        let obstacle = match &written {
            Err(Failure::Obstacle(why)) => Some(why.clone()),
            Err(Failure::Io(error)) => {
                let path = inventory.tree.path(cgroup);
                tracing::warn!("cannot write {value} to {} of {path:?}: {error}", resource.file_name());
                None
            }
            Ok(()) => None,
        };
        if let Some(record) = inventory.workloads.get_mut(&cgroup) {
            record.written_at[resource as usize] = clock::now();
        }
        let state = written.ok().and_then(|()| observe(inventory, unseen, cgroup, false));
        self.note_duration(inventory, &write, state.as_ref());
        (changes, Input::Wrote { cgroup, resource, state, obstacle })
    }

    fn note_duration(&mut self, inventory: &mut Inventory, write: &Write, state: Option<&CgroupState>) {
        let record = inventory.workloads.get_mut(&write.cgroup);
        let Some((at, wrong)) = record.and_then(|record| record.last_writes[write.resource as usize].take())
        else {
            return;
        };
        if write.purpose == Purpose::Repair && state.is_some() && wrong.as_ref() != Some(&write.value) {
            self.durations.push(clock::now().saturating_sub(at));
        }
    }

    /// Tells systemd of a change above the `workload`, and returns the input that records the change.
    fn follow_up(
        &mut self,
        inventory: &Inventory,
        unseen: &mut Unseen,
        write: &Write,
        workload: &Path,
        change: Change,
    ) -> Input {
        let Change { file, previous, value } = change;
        let directory = file.parent().unwrap_or(&file);
        if directory != workload {
            // That cgroup may be another workload's, and the agent's own writes have no events.
            unseen.explained_at = clock::now();
        }
        if directory != workload && workload.starts_with(directory) {
            let told = units::widen(&inventory.hierarchy, directory, (write.cgroup, write.resource));
            self.slow.spawn(async { Some(Input::Changed(told.await?.into())) });
        }
        let (cgroup, file) = (inventory.hierarchy.path_at(directory), file.file_name().unwrap_or_default());
        Input::Changed(
            FileChange {
                workload: write.cgroup,
                cgroup: cgroup.into(),
                file: file.to_string_lossy().into(),
                previous,
                value,
            }
            .into(),
        )
    }

    /// systemd is slow to answer, so this runs beside the main loop.
    pub fn restore_access(&mut self, inventory: &Inventory, id: CgroupId, nodes: Vec<DeviceNode>) {
        let path = inventory.tree.path(id);
        let repair = access::restore(Place::of(&inventory.hierarchy, &path), path.to_string(), nodes);
        self.slow.spawn(async move {
            let result = repair
                .await
                .inspect_err(|error| tracing::warn!("cannot restore the devices of {path:?}: {error:#}"));
            Some(Input::AccessRestored(id, result.is_ok()))
        });
    }

    /// Returns when a repair that runs beside the main loop has got further, with what the engine is to hear of that.
    pub async fn progress(&mut self, engine: &Engine) -> Option<Input> {
        tokio::select! {
            Some(result) = self.slow.join_next() => result.ok().flatten(),
            report = self.fence.next_report() => Some(Input::Fenced(report)),
            answer = self.units.next_answer() => {
                let right = engine.unit_values(answer.key.0, answer.key.1, clock::now());
                self.units.act_on(answer, right).map(|change| Input::Changed(change.into()))
            }
        }
    }

    pub fn save_narrowed<'a>(
        &mut self,
        inventory: &Inventory,
        all: impl Iterator<Item = (CgroupId, &'a CpuSet)>,
    ) {
        let path = |id| inventory.tree.path(id).to_string();
        let mut now = Narrowed::new();
        for (id, cpus) in all {
            let leaf = inventory.workloads.get(&id).and_then(|record| record.leaf).map(path);
            let previous = now.remove(&id).map(|entry| entry.cpus);
            now.insert(id, narrowed::Entry { path: path(id), cpus: cpus.clone(), previous, leaf });
        }
        if now != self.narrowed {
            if let Err(error) = narrowed::save(&now) {
                tracing::warn!("{error:#}");
            }
            self.narrowed = now;
        }
    }
}
