//! Making a repair outlast `systemctl daemon-reload`, which writes each unit's stored value again.
//!
//! A property is set only where it is wrong, because setting one makes systemd apply all of the unit's
//! settings again, its device filter included. systemd is slow to answer, so this runs beside the main loop.

use std::collections::BTreeMap;
use std::path::Path;

use allocguard_core::model::{CgroupId, CpuSet, FileChange, Resource};
use anyhow::Result;
use tokio::task::JoinSet;

use crate::clients::systemd;
use crate::host::cgroups::Hierarchy;
use crate::host::cpusets::read_list;
use crate::host::devices::filter::Place;

type Key = (CgroupId, Resource);

struct Unit {
    properties: systemd::Properties,
    cgroup_path: String,
    filters: Place,
}

impl Unit {
    /// On cgroup v1 systemd leaves cpusets alone.
    fn of(hierarchy: &Hierarchy, cgroup_path: &str) -> Option<Self> {
        let properties =
            systemd::Properties::of(systemd::unit_of(cgroup_path).filter(|_| !hierarchy.is_v1())?);
        Some(Self {
            properties,
            cgroup_path: cgroup_path.to_owned(),
            filters: Place::of(hierarchy, cgroup_path),
        })
    }

    async fn set(&mut self, resource: Resource, value: &CpuSet) -> Result<()> {
        self.properties.set(Some((resource, value)), &self.filters.read().allowed()?).await
    }

    fn change(&self, (workload, resource): Key, previous: &CpuSet, value: &CpuSet) -> FileChange {
        let (cgroup, file) = (self.cgroup_path.as_str().into(), systemd::property(resource).to_owned());
        FileChange { workload, cgroup, file, previous: previous.list(), value: value.list() }
    }

    fn warn(&self, error: &anyhow::Error) {
        tracing::warn!("the repair of {} may not outlast a reload: {error:#}", self.properties.unit);
    }
}

pub struct Answer {
    pub key: Key,
    unit: Unit,
    stored: Result<CpuSet>,
    /// What it held before, if it has just been set.
    replaced: Option<CpuSet>,
    /// How often the property has been set in this check.
    attempts: u32,
}

const MAX_ATTEMPTS: u32 = 3;

#[derive(Default)]
pub struct Units {
    tasks: JoinSet<Answer>,
    /// The checks under way, and whether each was asked for again meanwhile.
    busy: BTreeMap<Key, bool>,
}

impl Units {
    pub fn check(&mut self, key: Key, hierarchy: &Hierarchy, cgroup_path: &str) {
        match (self.busy.get_mut(&key), Unit::of(hierarchy, cgroup_path)) {
            (Some(again), _) => *again = true,
            (None, Some(unit)) => self.ask(key, unit, None, 0),
            (None, None) => {}
        }
    }

    /// Asks systemd for its value. `set_first` is a value to set before that, and the value that it replaces.
    fn ask(&mut self, key: Key, mut unit: Unit, set_first: Option<(CpuSet, CpuSet)>, attempts: u32) {
        self.busy.insert(key, false);
        self.tasks.spawn(async move {
            let (value, replaced) = set_first.unzip();
            let stored = async {
                if let Some(value) = value {
                    unit.set(key.1, &value).await?;
                }
                unit.properties.allowed(key.1).await
            };
            Answer { key, stored: stored.await, replaced, unit, attempts }
        });
    }

    pub async fn next_answer(&mut self) -> Answer {
        loop {
            match self.tasks.join_next().await {
                Some(Ok(answer)) => return answer,
                Some(Err(_)) => {}
                None => std::future::pending().await,
            }
        }
    }

    /// `right` are the values that systemd may hold now, the preferred one first. Every change is read
    /// back and compared again, so one that the ledger has overtaken is redone.
    pub fn act_on(&mut self, answer: Answer, right: Option<Vec<CpuSet>>) -> Option<FileChange> {
        let Answer { key, unit, stored, replaced, attempts } = answer;
        let again = self.busy.remove(&key).unwrap_or(false);
        let stored = stored.inspect_err(|error| unit.warn(error)).ok()?;
        let change = replaced
            .filter(|replaced| *replaced != stored)
            .map(|replaced| unit.change(key, &replaced, &stored));
        match right {
            _ if again => self.ask(key, unit, None, attempts),
            Some(right) if !right.contains(&stored) && attempts < MAX_ATTEMPTS => {
                self.ask(key, unit, right.into_iter().next().map(|value| (value, stored)), attempts + 1);
            }
            _ => {}
        }
        change
    }
}

/// Tells systemd what the repair of `key` has added to this cgroup above its workload.
pub fn widen(
    hierarchy: &Hierarchy,
    directory: &Path,
    key: Key,
) -> impl Future<Output = Option<FileChange>> + use<> {
    let (unit, file) =
        (Unit::of(hierarchy, &hierarchy.path_at(directory)), hierarchy.configured_file(directory, key.1));
    async move {
        let mut unit = unit?;
        let stored = unit.properties.allowed(key.1).await.inspect_err(|error| unit.warn(error)).ok()?;
        let now = read_list(file).filter(|now| !stored.is_empty() && !now.is_subset(&stored))?;
        unit.set(key.1, &now).await.inspect_err(|error| unit.warn(error)).ok()?;
        Some(unit.change(key, &stored, &now))
    }
}
