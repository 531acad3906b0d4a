//! Keeping the programs in the kernel while no agent runs.
//!
//! Each run pins into a folder of its own, `v<layout version>-<pid>-<time>`. No map is ever shared between
//! runs, so an upgrade needs no migration: the new programs are armed, and then the old folder goes.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocguard_abi::VERSION;
use allocguard_abi::event::counter;
use allocguard_abi::policy::Control;
use anyhow::{Context, Result};
use aya::maps::{Array, Map, MapData};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::policy::Plain;
use super::{Events, Kernel, Link};
use crate::host::devices::filter::DEVICE_GUARD;
use crate::host::{bpf, clock, cpusets};
use crate::text;

const MOUNT: &str = "/sys/fs/bpf";
const ROOT: &str = "/sys/fs/bpf/allocguard";

/// The programs of one run.
pub struct Pinned(PathBuf);

pub fn all() -> Result<Vec<Pinned>> {
    match fs::read_dir(ROOT) {
        Ok(entries) => Ok(entries.flatten().map(|entry| Pinned(entry.path())).collect()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error).context(format!("cannot read {ROOT}")),
    }
}

impl Kernel {
    pub fn pin(&mut self) -> Result<Pinned> {
        if !statfs(MOUNT).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC) {
            mount(Some("bpf"), MOUNT, Some("bpf"), MsFlags::empty(), Some("mode=700"))
                .context("cannot mount bpffs")?;
        }
        let folder =
            Path::new(ROOT).join(format!("v{VERSION}-{}-{}", std::process::id(), clock::now().as_millis()));
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        self.events.map.pin(folder.join("events"))?;
        aya::maps::IterableMap::map(&self.policy.counters).pin(folder.join("counters"))?;
        aya::maps::IterableMap::map(&self.policy.control).pin(folder.join("control"))?;
        self.folder = Some(folder.clone());
        self.pin_links().map(|()| Pinned(folder))
    }

    pub(super) fn pin_links(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        for (name, link) in &mut self.links {
            if let Link::Held(descriptor) = link {
                bpf::pin(descriptor.as_fd(), &folder.join(name))
                    .with_context(|| format!("cannot pin {name}"))?;
                *link = Link::Pinned(folder.join(name));
            }
        }
        Ok(())
    }
}

impl Pinned {
    /// The meaning of each counter is the same in every version, so any release can disarm any other.
    fn counters(&self) -> Result<Array<MapData, u64>> {
        Ok(Map::Array(MapData::from_pin(self.0.join("counters"))?).try_into()?)
    }

    pub fn set_disarmed(&self, disarmed: bool) -> Result<()> {
        let set = || anyhow::Ok(self.counters()?.set(counter::DISARMED, u64::from(disarmed), 0)?);
        set().with_context(|| {
            format!("cannot change the programs in {}; `allocguard unload` removes them", self.0.display())
        })
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// The ring of these programs, if this release can read it.
    pub fn events(&self) -> Option<Events> {
        self.0.file_name()?.to_str()?.strip_prefix(&format!("v{VERSION}-"))?;
        Events::from_map(MapData::from_pin(self.0.join("events")).ok()?, cpusets::cpu_count()).ok()
    }

    /// What these programs do with no agent, in a sentence. `None` if they refuse nothing.
    pub fn refusals(&self) -> Option<String> {
        let has = |programs: &[&str]| programs.iter().any(|name| self.0.join(name).exists());
        let counters =
            self.counters().ok().filter(|own| own.get(&counter::DISARMED, 0).is_ok_and(|flag| flag == 0))?;
        let control = || {
            let map = Map::Array(MapData::from_pin(self.0.join("control")).ok()?);
            Some(Array::<_, Plain<Control>>::try_from(map).ok()?.get(&0, 0).ok()?.0)
        };
        let (generation, now) = (counters.get(&counter::GENERATION, 0).ok()?, clock::now().as_nanos() as u64);
        let what = match has(&["cpuset_guard", DEVICE_GUARD]).then(control) {
            Some(Some(control)) if control.is_armed(generation, now) => {
                let end = clock::booted().checked_add(Duration::from_nanos(control.lease_end_ns))?;
                format!("still refuses, until {} or until the ledger changes", text::date(end))
            }
            Some(None) => "may still refuse, until the lease ends or the ledger changes".to_owned(),
            _ if has(&["start_guard", "unlink_guard", "nri_guard"]) => {
                "no longer refuses cpusets or devices, but keeps any hold or socket guard until that expires"
                    .to_owned()
            }
            _ => return None,
        };
        Some(format!("The kernel {what}. `allocguard disarm` ends that."))
    }

    /// Events lost since an agent last reported that.
    pub fn unreported_losses(&self) -> u64 {
        let count =
            |index| self.counters().ok().and_then(|counters| counters.get(&index, 0).ok()).unwrap_or(0);
        count(counter::LOST_EVENTS).saturating_sub(count(counter::LOSSES_REPORTED))
    }

    /// The kernel detaches a little later, so the programs are disarmed first.
    pub fn remove(&self) -> Result<()> {
        let _ = self.set_disarmed(true);
        if self.exists() {
            fs::remove_dir_all(&self.0).with_context(|| format!("cannot remove {}", self.0.display()))?;
        }
        // This fails, as it should, while another run's folder is there.
        let _ = fs::remove_dir(ROOT);
        Ok(())
    }
}
