//! What an agent leaves for the next one. It lasts until the next boot, and losing it is safe.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use allocguard_core::model::Time;
use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::run_file;
use crate::sources::kubelet::SetupMemory;
use crate::text;

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Starts {
    /// By resource, when its plugin was first seen ready. A later restart of the plugin then misleads nobody.
    pub first_ready: BTreeMap<String, Time>,
    /// By pod UID, so that an agent that keeps restarting cannot hold a pod for ever.
    pub held_since: BTreeMap<Arc<str>, Time>,
    /// By socket inode, the names of NRI plugins. They can be seen only as they register.
    pub nri_names: BTreeMap<u64, String>,
    pub setup: SetupMemory,
}

impl Starts {
    pub const FILE: &str = "starts.json";
}

pub fn load<T: DeserializeOwned + Default>(name: &str) -> T {
    text::read(&run_file(name))
        .ok()
        .and_then(|(content, _)| serde_json::from_str(&content).ok())
        .unwrap_or_default()
}

pub fn save(name: &str, value: &impl Serialize) -> Result<()> {
    let file = run_file(name);
    let temporary = file.with_extension("new");
    let saved =
        fs::write(&temporary, serde_json::to_vec(value)?).and_then(|()| fs::rename(&temporary, &file));
    saved.with_context(|| format!("cannot write {}", file.display()))
}
