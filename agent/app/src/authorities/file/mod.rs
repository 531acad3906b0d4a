//! A ledger that the operator writes, for nodes without an orchestrator.

mod format;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use allocguard_core::model::{CpuSet, Doubt, Ledger, Part, Workload, WorkloadName};
use anyhow::{Context, Result};
use async_trait::async_trait;

pub use self::format::LedgerFile;
use self::format::{DEFAULT_GRACE, Entry};
use super::devices::Resolver;
use super::{Absent, Authority, Kind, Pace, Reading, Recognition};
use crate::clients::systemd;
use crate::host::watch::Watch;
use crate::host::{clock, cpusets};
use crate::settings::Settings;
use crate::text;

pub const KIND: Kind = Kind {
    name: "file",
    title: "the ledger file",
    workloads: "workloads",
    is_chosen: |settings| settings.ledger.is_some(),
    is_hinted: |_| false,
    runs_here: |_| false,
    start: |settings| Ok(Box::new(FileAuthority::new(settings)?)),
    names_by_ledger: true,
    has_own_writers: false,
    can_hold_starts: false,
    proof: "it can be read",
};

/// Two of the longest that a kernel can be built with.
const CLOCK_TICK: Duration = Duration::from_millis(20);

struct FileAuthority {
    path: PathBuf,
    /// The last version that could be read. It goes on naming cgroups while the file is broken.
    file: Option<LedgerFile>,
    /// Every CPU seen online, so that hotplug does not look like a change of the pool.
    cpus: CpuSet,
    resolver: Resolver,
}

impl FileAuthority {
    fn new(settings: &Settings) -> Result<Self> {
        let path = std::path::absolute(settings.ledger.as_ref().context("no ledger file is set")?)?;
        Ok(Self { path, file: None, cpus: CpuSet::default(), resolver: Resolver::new(Vec::new()) })
    }

    /// A file's time moves in steps, so a second edit within one step would leave the kernel nothing to see.
    async fn wait_out_time_step(&self) {
        let Ok(found) = fs::metadata(&self.path) else { return };
        let step = if found.ctime_nsec() == 0 { Duration::from_secs(1) } else { Duration::ZERO } + CLOCK_TICK;
        let changed =
            UNIX_EPOCH + Duration::new(found.ctime().try_into().unwrap_or(0), found.ctime_nsec() as u32);
        if let Some(rest) = changed.elapsed().ok().and_then(|age| step.checked_sub(age)) {
            tokio::time::sleep(rest).await;
        }
    }
}

#[async_trait(?Send)]
impl Authority for FileAuthority {
    fn kind(&self) -> &'static Kind {
        &KIND
    }

    fn describe(&self) -> Result<String> {
        Ok(format!("ledger file {}", self.path.display()))
    }

    async fn read(&mut self, watch: &mut Watch, _pace: Pace) -> Reading {
        watch.settle();
        self.wait_out_time_step().await;
        self.cpus = &self.cpus | &cpusets::online_cpus().unwrap_or_default();
        let read = text::read_typed(&self.path).map_err(anyhow::Error::from);
        match read.and_then(|(content, metadata)| Ok((LedgerFile::parse(&self.path, &content)?, metadata))) {
            Ok((file, metadata)) => {
                let changed_at = clock::modified(&metadata);
                let ledger = self.file.insert(file).ledger(&self.cpus, changed_at, &mut self.resolver);
                Reading { ledger, setup: None, vouched: true, changed_at, api_read_at: None }
            }
            Err(error) => {
                let doubt = Doubt::new(self.path.display(), format!("{error:#}"));
                let (cpus, mems, devices) = (
                    Part::unreadable(doubt.clone()),
                    Part::unreadable(doubt.clone()),
                    Part::unreadable(doubt),
                );
                let ledger = Ledger { cpus, mems, devices, grace: DEFAULT_GRACE, ..Ledger::default() };
                Reading { ledger, setup: None, vouched: false, changed_at: clock::now(), api_read_at: None }
            }
        }
    }

    async fn recognise(&mut self, cgroup_path: &str, _may_wait: bool) -> Recognition {
        let Some(entry) =
            self.file.iter().flat_map(|file| &file.workloads).find(|entry| entry.matches(cgroup_path))
        else {
            return Recognition::NotAWorkload;
        };
        let name = WorkloadName {
            name: entry.name().to_owned(),
            cgroup: Some(cgroup_path.to_owned()),
            ..WorkloadName::default()
        };
        Recognition::Workload(
            Workload { manages_devices: entry.infrastructure, ..Workload::new(entry.holder(), name) }.into(),
        )
    }

    fn locate(&mut self) -> Vec<PathBuf> {
        vec![self.path.clone()]
    }

    fn has_new_names(&mut self, watch: &mut Watch) -> bool {
        watch.check_routes();
        watch.has_changed()
    }

    fn absent_entries(&self, has_cgroup: &dyn Fn(&str) -> bool) -> Vec<Absent> {
        let describe = |entry: &Entry| {
            let is_stopped = entry.unit.as_deref().is_some_and(systemd::is_installed);
            let why = match (&entry.unit, &entry.cgroup) {
                (Some(unit), _) if is_stopped => format!("its unit {unit} does not run"),
                (Some(unit), _) => format!("there is no unit {unit}"),
                (None, cgroup) => format!("there is no cgroup {}", cgroup.as_deref().unwrap_or_default()),
            };
            let description = format!("the ledger's workload {:?}, since {why}", entry.name());
            Absent { name: entry.name().to_owned(), description, is_stopped }
        };
        let entries = self.file.iter().flat_map(|file| &file.workloads);
        entries.filter(|entry| !has_cgroup(entry.name())).map(describe).collect()
    }
}
