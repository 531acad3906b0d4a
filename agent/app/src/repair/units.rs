//! Making a repair outlast `systemctl daemon-reload`, which writes each unit's stored value again.
//!
//! A property is set only where it is wrong, because setting one makes systemd apply all of the unit's
//! settings again, its device filter included. systemd is slow to answer, so this runs beside the main loop.

use std::collections::BTreeMap;
use std::path::Path;

use allocguard_core::model::{CgroupId, CpuSet, Resource};
use anyhow::Result;
use tokio::task::JoinSet;

use crate::clients::systemd;
use crate::host::cgroups::Hierarchy;
use crate::host::cpusets::read_list;
use crate::host::devices::filter::Place;

type Key = (CgroupId, Resource);

pub struct Answer {
    pub key: Key,
    unit: String,
    filters: Place,
    stored: Result<CpuSet>,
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
        // On cgroup v1 systemd leaves cpusets alone.
        match (self.busy.get_mut(&key), systemd::unit_of(cgroup_path).filter(|_| !hierarchy.is_v1())) {
            (Some(again), _) => *again = true,
            (None, Some(unit)) => {
                self.ask(key, (unit.to_owned(), Place::of(hierarchy, cgroup_path)), None, 0)
            }
            (None, None) => {}
        }
    }

    fn ask(&mut self, key: Key, (unit, filters): (String, Place), set_first: Option<CpuSet>, attempts: u32) {
        self.busy.insert(key, false);
        self.tasks.spawn(async move {
            let stored = async {
                if let Some(value) = set_first {
                    let assignments = vec![systemd::assignment(key.1, &value)];
                    systemd::set_properties(&unit, assignments, &filters.read().allowed()?).await?;
                }
                systemd::allowed(&unit, key.1).await
            };
            Answer { key, stored: stored.await, unit, filters, attempts }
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
    pub fn act_on(
        &mut self,
        Answer { key, unit, filters, stored, attempts }: Answer,
        right: Option<Vec<CpuSet>>,
    ) {
        let again = self.busy.remove(&key).unwrap_or(false);
        match (stored, right) {
            (Err(error), _) => tracing::warn!("the repair of {unit} may not outlast a reload: {error:#}"),
            (Ok(_), _) if again => self.ask(key, (unit, filters), None, attempts),
            (Ok(stored), Some(right)) if !right.contains(&stored) && attempts < MAX_ATTEMPTS => {
                self.ask(key, (unit, filters), right.into_iter().next(), attempts + 1);
            }
            _ => {}
        }
    }
}

/// Tells systemd what a repair has added to this cgroup above a workload.
pub fn widen(hierarchy: &Hierarchy, directory: &Path, resource: Resource) {
    let path = format!("/{}", directory.strip_prefix(&hierarchy.root).unwrap_or(directory).display());
    let Some(unit) = systemd::unit_of(&path).filter(|_| !hierarchy.is_v1()).map(str::to_owned) else {
        return;
    };
    let (file, filters) = (hierarchy.configured_file(directory, resource), Place::of(hierarchy, &path));
    tokio::spawn(async move {
        let told = async {
            let stored = systemd::allowed(&unit, resource).await?;
            match read_list(file).filter(|now| !stored.is_empty() && !now.is_subset(&stored)) {
                Some(now) => {
                    let assignments = vec![systemd::assignment(resource, &now)];
                    systemd::set_properties(&unit, assignments, &filters.read().allowed()?).await
                }
                None => Ok(()),
            }
        };
        if let Err(error) = told.await {
            tracing::warn!("the repair of {unit} may not outlast a reload: {error:#}");
        }
    });
}
