//! Making a repair outlast `systemctl daemon-reload`, which writes each unit's stored value again.
//!
//! A property is set only where it is wrong, because setting one makes systemd apply all of the unit's
//! settings again, its device filter included. systemd is slow to answer, so this runs beside the main loop.

use std::collections::BTreeMap;

use allocguard_core::model::{CgroupId, CpuSet, Resource};
use anyhow::Result;
use tokio::task::JoinSet;

use crate::clients::systemd;

type Key = (CgroupId, Resource);

pub struct Answer {
    pub key: Key,
    unit: String,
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
    pub fn check(&mut self, key: Key, cgroup_path: &str) {
        match (self.busy.get_mut(&key), systemd::unit_of(cgroup_path)) {
            (Some(again), _) => *again = true,
            (None, Some(unit)) => self.ask(key, unit.to_owned(), None, 0),
            (None, None) => {}
        }
    }

    fn ask(&mut self, key: Key, unit: String, set_first: Option<CpuSet>, attempts: u32) {
        self.busy.insert(key, false);
        self.tasks.spawn(async move {
            let stored = async {
                if let Some(value) = set_first {
                    systemd::set_allowed(&unit, key.1, &value).await?;
                }
                systemd::allowed(&unit, key.1).await
            };
            Answer { key, stored: stored.await, unit, attempts }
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
    pub fn act_on(&mut self, Answer { key, unit, stored, attempts }: Answer, right: Option<Vec<CpuSet>>) {
        let again = self.busy.remove(&key).unwrap_or(false);
        match (stored, right) {
            (Err(error), _) => tracing::warn!("the repair of {unit} may not outlast a reload: {error:#}"),
            (Ok(_), _) if again => self.ask(key, unit, None, attempts),
            (Ok(stored), Some(right)) if !right.contains(&stored) && attempts < MAX_ATTEMPTS => {
                self.ask(key, unit, right.into_iter().next(), attempts + 1);
            }
            _ => {}
        }
    }
}
