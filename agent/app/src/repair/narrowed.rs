//! The cgroups that hold a pool which their orchestrator did not send. The list outlives the agent, so that
//! the next one, or `disarm`, can undo that.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use allocguard_core::model::{CgroupId, CpuSet, Resource};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::host::cgroups::Hierarchy;
use crate::host::run_dir;
use crate::host::watch::Watch;
use crate::settings::Settings;
use crate::sources::{Pace, Source};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    pub cpus: CpuSet,
}

pub type Narrowed = BTreeMap<CgroupId, Entry>;

const FILE: &str = "narrowed.json";

pub fn load() -> Narrowed {
    run_dir::load(FILE)
}

pub fn save(narrowed: &Narrowed) -> Result<()> {
    run_dir::save(FILE, narrowed)
}

/// Gives each cgroup what its orchestrator believes it has, so that its later updates add up again.
/// Returns how many were changed.
pub async fn undo(settings: &Settings) -> Result<usize> {
    let narrowed = load();
    if narrowed.is_empty() {
        return Ok(0);
    }
    let (hierarchy, mut source) = (Hierarchy::find()?, Source::new(settings)?);
    source.locate();
    let pool = source
        .read(&mut Watch::new()?, Pace::Thorough)
        .await
        .ledger
        .cpus
        .usable()
        .map(|cpus| cpus.pool.clone());
    let mut changed = 0;
    for (id, Entry { path, cpus }) in narrowed {
        let directory = hierarchy.directory(&path);
        let holds = |cpus: &CpuSet| {
            fs::metadata(&directory).is_ok_and(|metadata| metadata.ino() == id.0)
                && hierarchy
                    .read_cpuset(&directory, Resource::Cpus)
                    .is_some_and(|file| file.configured == *cpus)
        };
        let mut held = cpus;
        // A second round catches an update of the kubelet's that the first one overwrote.
        for round in 0..2 {
            let sent = source.last_sent(&path).await.or(pool.clone());
            if let Some(sent) = sent.filter(|sent| *sent != held && holds(&held)) {
                super::set_cpuset(&hierarchy, &directory, Resource::Cpus, &sent)
                    .with_context(|| format!("cannot restore {path}"))?;
                changed += usize::from(round == 0);
                held = sent;
            }
        }
    }
    save(&Narrowed::new())?;
    Ok(changed)
}
