//! The cgroups that hold a pool which their orchestrator did not send. The list outlives the agent, so that
//! the next one, or `disarm`, can undo that.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use allocguard_core::model::{CgroupId, CpuSet, Resource};
use anyhow::{Result, ensure};
use futures_util::future::OptionFuture;
use serde::{Deserialize, Serialize};

use super::cpusets::Writer;
use crate::authorities::{Authorities, Authority};
use crate::host::cgroups::Hierarchy;
use crate::host::placing::Placing;
use crate::host::run_dir;
use crate::settings::Settings;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    pub cpus: CpuSet,
    /// What allocguard wrote before, if it may have ended before it wrote `cpus`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<CpuSet>,
    /// The path of the runtime's leaf.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leaf: Option<String>,
}

impl Entry {
    fn placing(&self, hierarchy: &Hierarchy) -> Placing {
        let leaf = self.leaf.as_ref().map(|leaf| hierarchy.directory(leaf));
        Placing { directory: hierarchy.directory(&self.path), leaf }
    }

    fn is_on(&self, hierarchy: &Hierarchy, cpus: &CpuSet) -> bool {
        self.placing(hierarchy).read(hierarchy, Resource::Cpus).is_some_and(|file| file.has(cpus))
    }
}

pub type Narrowed = BTreeMap<CgroupId, Entry>;

const FILE: &str = "narrowed.json";

pub fn load() -> Narrowed {
    run_dir::load(FILE)
}

pub fn save(narrowed: &Narrowed) -> Result<()> {
    run_dir::save(FILE, narrowed)
}

#[derive(Default)]
pub struct Undone {
    pub restored: usize,
    /// The cgroups that stay on the list, each with why.
    pub kept: Vec<(String, String)>,
}

impl Undone {
    pub fn ensure_whole(&self) -> Result<()> {
        let (path, why) = self.kept.first().cloned().unwrap_or_default();
        ensure!(
            self.kept.is_empty(),
            "{} of the containers that allocguard narrowed may still be narrow, such as {path:?}: {why}. They stay on \
             its list; run `allocguard disarm` again later, or start an agent",
            self.kept.len()
        );
        Ok(())
    }
}

/// Gives each cgroup what its orchestrator believes it has, so that its later updates add up again.
pub async fn undo(settings: &Settings) -> Result<Undone> {
    let (narrowed, mut undone) = (load(), Undone::default());
    if narrowed.is_empty() {
        return Ok(undone);
    }
    let (hierarchy, mut authorities) = (Hierarchy::find()?, Authorities::start(settings)?);
    // Only an authority without an API has its workloads narrowed, and a node has at most one such.
    let reading = authorities.read_all().await.into_iter().find(|(_, reading)| reading.ledger.api.is_none());
    let pool = reading.as_ref().and_then(|(_, reading)| Some(&reading.ledger.cpus.usable()?.pool));
    let authority = reading.as_ref().and_then(|(id, _)| authorities.get(*id));
    let mut kept = Narrowed::new();
    for (id, mut entry) in narrowed {
        if let Some(previous) = entry.previous.take().filter(|cpus| entry.is_on(&hierarchy, cpus)) {
            entry.cpus = previous;
        }
        let before = entry.cpus.clone();
        let outcome = undo_one(&hierarchy, authority, id, &mut entry, pool).await;
        undone.restored += usize::from(entry.cpus != before);
        if let Err(error) = outcome {
            undone.kept.push((entry.path.clone(), format!("{error:#}")));
            kept.insert(id, entry);
        }
    }
    save(&kept).map(|()| undone)
}

/// `entry` follows what is written. Some runtimes never tell what the kubelet sent, and the pool has to do.
async fn undo_one(
    hierarchy: &Hierarchy,
    authority: Option<&dyn Authority>,
    id: CgroupId,
    entry: &mut Entry,
    pool: Option<&CpuSet>,
) -> Result<()> {
    let placing = entry.placing(hierarchy);
    // A second round catches an update of the kubelet's that the first one overwrote.
    for _ in 0..2 {
        let sent = OptionFuture::from(authority.map(|own| own.last_sent(&entry.path))).await.flatten();
        let is_still_ours = fs::metadata(&placing.directory).is_ok_and(|metadata| metadata.ino() == id.0)
            && entry.is_on(hierarchy, &entry.cpus);
        if !is_still_ours {
            break;
        }
        ensure!(
            sent.is_some()
                || OptionFuture::from(authority.map(|own| own.runtime_is_down())).await != Some(true),
            "the container runtime does not answer"
        );
        if let Some(value) = sent.as_ref().or(pool).filter(|value| **value != entry.cpus) {
            Writer::new(hierarchy, Resource::Cpus).share(&placing, value)?;
            entry.cpus = value.clone();
        }
    }
    Ok(())
}
