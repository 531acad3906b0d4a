//! What an agent has seen begin, for the next one.

use std::collections::BTreeMap;

use allocguard_core::model::{Action, Finding, GroupId, Time};
use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::authorities::kubelet::SetupHistory;
use crate::host::run_dir;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Starts {
    /// By resource, when its plugin was first seen ready. A later restart of the plugin then misleads nobody.
    pub first_ready: BTreeMap<String, Time>,
    /// By pod UID, so that an agent that keeps restarting cannot hold a pod for ever.
    pub held_since: BTreeMap<GroupId, Time>,
    /// By socket inode, the names of NRI plugins. They can be seen only as they register.
    pub nri_names: BTreeMap<u64, String>,
    pub setup: SetupHistory,
    /// By id, the `count` and `actions` of the open findings whose last records have lower ones.
    pub counts: BTreeMap<String, (u64, BTreeMap<Action, u64>)>,
}

const FILE: &str = "starts.json";

impl Starts {
    pub fn load() -> Self {
        run_dir::load(FILE)
    }

    /// Returns these findings with what was counted after their last records.
    pub fn recount(&self, mut findings: Vec<Finding>) -> Vec<Finding> {
        for finding in &mut findings {
            if let Some(later) = self.counts.get(&finding.id).filter(|(count, _)| *count > finding.count) {
                (finding.count, finding.actions) = later.clone();
            }
        }
        findings
    }

    pub fn save(&self) -> Result<()> {
        run_dir::save(FILE, self)
    }
}
