//! Each setting that a fence can change, and the list of those that it has. The list outlives the agent, so that the next
//! one, or `disarm`, can put them back.

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocguard_core::model::{CpuSet, Resource};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::clients::{irqbalance, systemd};
use crate::host::cgroups::Hierarchy;
use crate::host::cpusets::{self, PARTITION_FILE};
use crate::host::{folder, interrupts, masks, run_dir};
use crate::repair::write;

const FILE: &str = "fence.json";
/// An agent that has been stopped in the middle of a pass must not keep `disarm` waiting.
const LOCK_ATTEMPTS: u32 = 200;
const LOCK_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Place {
    /// By its cgroup. An empty set is no limit.
    Unit(String),
    /// By its cgroup. An empty set is no partition.
    Partition(String),
    /// By its pid.
    Irqbalance(i32),
    Interrupt(u32),
    /// A file with a mask.
    Mask(String),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Post {
    /// What it held before any fence.
    pub original: CpuSet,
    pub value: CpuSet,
    /// What it may still show, until `value` has been read back. irqbalance shows a ban only after its next round.
    pub replaced: Vec<CpuSet>,
    /// The unit had a value that was set at run time before, so the file for that is to stay.
    pub had_drop_in: bool,
}

pub fn exist() -> bool {
    run_dir::run_file(FILE).exists()
}

pub fn load() -> Vec<(Place, Post)> {
    run_dir::load(FILE)
}

pub fn save(posts: &[(&Place, &Post)]) -> Result<()> {
    if posts.is_empty() {
        let _ = fs::remove_file(run_dir::run_file(FILE));
        return Ok(());
    }
    run_dir::save(FILE, &posts)
}

/// An agent and a command take turns, for as long as the result is kept.
pub async fn lock() -> Option<File> {
    let file = File::create(run_dir::run_file("fence.lock")).ok()?;
    for _ in 0..LOCK_ATTEMPTS {
        if file.try_lock().is_ok() {
            return Some(file);
        }
        tokio::time::sleep(LOCK_PAUSE).await;
    }
    None
}

fn unit_name(cgroup: &str) -> &str {
    cgroup.rsplit('/').next().unwrap_or(cgroup)
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unit(cgroup) => write!(f, "AllowedCPUs of {}", unit_name(cgroup)),
            Self::Partition(cgroup) => write!(f, "the partition of {cgroup}"),
            Self::Irqbalance(_) => f.write_str("irqbalance's ban"),
            Self::Interrupt(number) => f.write_str(&interrupts::affinity_file(*number)),
            Self::Mask(file) => f.write_str(file),
        }
    }
}

impl Place {
    /// The file in which `systemctl set-property --runtime` has put a unit's value. Even an empty one hides the unit's own.
    pub fn drop_in(&self) -> Option<PathBuf> {
        let Self::Unit(cgroup) = self else { return None };
        let file = |folder| {
            PathBuf::from(format!("/run/systemd/{folder}/{}.d/50-AllowedCPUs.conf", unit_name(cgroup)))
        };
        ["system.control", "transient"].into_iter().map(file).find(|file| file.exists())
    }

    /// `None` if it is gone.
    pub async fn read(&self, hierarchy: &Hierarchy) -> Result<Option<CpuSet>> {
        Ok(match self {
            Self::Unit(cgroup) if hierarchy.directory(cgroup).exists() => {
                Some(hierarchy.configured(&hierarchy.directory(cgroup), Resource::Cpus))
            }
            // A stopped service keeps its properties.
            Self::Unit(cgroup) if self.drop_in().is_some() => {
                Some(systemd::Properties::of(unit_name(cgroup)).allowed(Resource::Cpus).await?)
            }
            Self::Unit(_) => None,
            Self::Partition(cgroup) => {
                let directory = hierarchy.directory(cgroup);
                let kind = folder::read(&directory.join(PARTITION_FILE));
                kind.map(|kind| {
                    if kind.trim() == "member" {
                        CpuSet::default()
                    } else {
                        hierarchy.configured(&directory, Resource::Cpus)
                    }
                })
            }
            Self::Irqbalance(pid) if irqbalance::find() == Some(*pid) => Some(irqbalance::ban(*pid).await?),
            Self::Irqbalance(_) => None,
            Self::Interrupt(number) => interrupts::affinity(*number),
            Self::Mask(file) => masks::read(file),
        })
    }

    pub async fn write(&self, hierarchy: &Hierarchy, value: &CpuSet) -> Result<()> {
        match self {
            Self::Unit(cgroup) => {
                let mut unit = systemd::Properties::of(unit_name(cgroup));
                // A cpuset with processes cannot be emptied, so clearing alone would leave the old set in force.
                let all = cpusets::read_list("/sys/devices/system/cpu/possible").unwrap_or_default();
                if value.is_empty() {
                    unit.set(Some((Resource::Cpus, &all)), &[]).await?;
                }
                unit.set(Some((Resource::Cpus, value)), &[]).await
            }
            Self::Partition(cgroup) => set_partition(&hierarchy.directory(cgroup), !value.is_empty()),
            Self::Irqbalance(pid) => irqbalance::set_ban(*pid, value).await,
            Self::Interrupt(number) => Ok(write(interrupts::affinity_file(*number).as_ref(), value.list())?),
            Self::Mask(file) => Ok(write(file.as_ref(), masks::spell(value))?),
        }
    }
}

/// The kernel takes the write in any case, and tells only afterwards whether the partition is valid.
fn set_partition(directory: &Path, is_wanted: bool) -> Result<()> {
    let file = directory.join(PARTITION_FILE);
    write(&file, if is_wanted { "root" } else { "member" })?;
    let (state, has_failed) =
        (folder::read(&file).unwrap_or_default(), is_wanted && !cpusets::is_partition(directory));
    if has_failed {
        write(&file, "member")?;
    }
    ensure!(!has_failed, "the kernel calls it {}", state.trim());
    Ok(())
}
