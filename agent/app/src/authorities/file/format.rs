//! The format of a ledger file, which `docs/ledger-file.md` describes.

use std::path::Path;
use std::time::Duration;

use allocguard_abi::policy::{MAX_DEVICES, MAX_GRANTS};
use allocguard_core::model::{CpuLedger, CpuSet, DeviceAllocation, DeviceLedger, Holder, Ledger, Part, Time};
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::authorities::devices::{Handout, Resolver};
use crate::host::devices::sysfs;
use crate::{settings, text};

const VERSION: u32 = 1;
/// Eight times the CPUs that a machine can have. Each can take a kibibyte.
const MOST_SETS: usize = 65_536;
/// Four times as many as the kernel can guard.
const MOST_DEVICES: usize = 4 * MAX_DEVICES as usize;
/// Twice as many as the kernel can hold. A device that workloads share is a grant to each.
const MOST_GRANTS: usize = 2 * MAX_GRANTS as usize;
pub const DEFAULT_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct LedgerFile {
    pub(super) version: Option<u32>,
    #[serde(alias = "shared-cpus")]
    pub shared_cpus: Option<CpuSet>,
    #[serde(default, deserialize_with = "settings::duration", skip_serializing)]
    pub(super) grace: Option<Duration>,
    /// Required, so that a file cut off at its start does not read as "nothing is allocated".
    #[serde(alias = "workload")]
    pub workloads: Vec<Entry>,
    /// The workloads' positions, in the order of their [`Entry::place`].
    #[serde(skip)]
    by_place: Vec<usize>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub(super) name: Option<String>,
    pub cgroup: Option<String>,
    pub unit: Option<String>,
    pub cpus: Option<CpuSet>,
    pub mems: Option<CpuSet>,
    #[serde(default)]
    pub devices: Vec<String>,
    #[serde(default)]
    pub infrastructure: bool,
}

impl Entry {
    pub fn name(&self) -> &str {
        self.name.as_deref().or(self.unit.as_deref()).or(self.cgroup.as_deref()).unwrap_or("(unnamed)")
    }

    pub fn holder(&self) -> Holder {
        Holder::new(self.name(), "")
    }

    /// Whether it names a unit, and the unit or the cgroup.
    fn place(&self) -> (bool, &str) {
        (self.unit.is_some(), self.unit.as_deref().or(self.cgroup.as_deref()).unwrap_or_default())
    }

    fn normalise(&mut self) -> Result<()> {
        let name = self.name().to_owned();
        ensure!(!name.trim().is_empty(), "a workload has an empty `name`, `unit` or `cgroup`");
        match (&mut self.cgroup, &mut self.unit) {
            (Some(path), None) => {
                let below = ["/sys/fs/cgroup/cpuset/", "/sys/fs/cgroup/"]
                    .iter()
                    .find_map(|mount| path.strip_prefix(mount));
                *path = format!("/{}", below.unwrap_or(path).trim_matches('/'));
                ensure!(path != "/", "workload {name:?} is the root cgroup, which holds the whole machine");
            }
            (None, Some(unit))
                if [".service", ".scope", ".slice"].iter().any(|kind| unit.ends_with(kind)) => {}
            (None, Some(unit)) => *unit += ".service",
            _ => bail!("workload {name:?} needs exactly one of `cgroup` and `unit`"),
        }
        for (key, set) in [("cpus", &self.cpus), ("mems", &self.mems)] {
            ensure!(
                !set.as_ref().is_some_and(CpuSet::is_empty),
                "`{key}` of workload {name:?} is empty; leave it out"
            );
        }
        match self
            .devices
            .iter()
            .find(|device| !device.starts_with('/') && sysfs::pci_address(device).is_none())
        {
            Some(device) => bail!(
                "device {device:?} of workload {name:?} is neither an absolute path nor a PCI address such as 0000:3b:02.0"
            ),
            None => Ok(()),
        }
    }

    fn allocation(&self, resolver: &mut Resolver) -> DeviceAllocation {
        let (paths, names): (Vec<_>, _) =
            self.devices.iter().map(String::as_str).partition(|device| device.starts_with('/'));
        let nodes = paths.into_iter().map(|path| [path, path, ""]).collect();
        DeviceAllocation {
            holder: self.holder(),
            resource: "ledger file".into(),
            ids: self.devices.iter().filter_map(|device| sysfs::pci_address(device)).collect(),
            standing: true,
            ..resolver.resolve(&Handout { nodes, names, ..Handout::default() })
        }
    }
}

/// Counts what takes far more memory than its text.
#[derive(Default)]
pub(super) struct Tally {
    sets: usize,
    grants: usize,
    /// An owner's allocation, and the finding for a missing device, each take many times what a grant does.
    owners: usize,
    missing: usize,
}

impl Tally {
    pub(super) fn add(&mut self, entries: &[Entry]) -> Result<()> {
        self.sets += entries.iter().flat_map(|entry| [&entry.cpus, &entry.mems]).flatten().count();
        ensure!(self.sets <= MOST_SETS, "it has more than the limit of {MOST_SETS} `cpus` and `mems`");
        for entry in entries {
            ensure!(
                entry.devices.len() <= MOST_DEVICES,
                "a workload has more than the limit of {MOST_DEVICES} devices"
            );
            self.add_grants(entry.devices.len())?;
        }
        Ok(())
    }

    fn add_grants(&mut self, count: usize) -> Result<()> {
        self.grants += count;
        ensure!(self.grants <= MOST_GRANTS, "it has more than the limit of {MOST_GRANTS} grants of a device");
        Ok(())
    }

    /// Only now is it known what is in a folder, and what is missing.
    fn add_resolved(&mut self, found: &DeviceAllocation) -> Result<()> {
        self.owners += 1;
        self.missing += found.nodes.iter().filter(|node| !node.present).count()
            + found.hardware.iter().filter(|hardware| !hardware.present).count();
        for (count, what) in [(self.owners, "workloads with devices"), (self.missing, "missing devices")] {
            ensure!(count <= MOST_DEVICES, "it has more than the limit of {MOST_DEVICES} {what}");
        }
        self.add_grants(found.nodes.len())
    }
}

/// Returns the later of two positions that have the same key.
fn sort_and_find_twin<Key: Ord>(order: &mut [usize], key: impl Fn(usize) -> Key) -> Option<usize> {
    order.sort_unstable_by_key(|at| (key(*at), *at));
    order.array_windows().find(|[one, next]| key(*one) == key(*next)).map(|[_, later]| *later)
}

impl LedgerFile {
    pub fn parse(path: &Path, content: &str) -> Result<Self> {
        ensure!(text::content_lines(content).next().is_some(), "the file is empty");
        let mut file: Self = match text::is_toml(path, content) && content.len() > text::toml::PIECE_TOKENS {
            true => super::pieces::parse(content, text::toml::PIECE_TOKENS)?,
            false => text::parse_document(path, content)?,
        };
        Tally::default().add(&file.workloads)?;
        let version = file.version.unwrap_or(VERSION);
        ensure!(version == VERSION, "it has format version {version}, and this allocguard reads {VERSION}");
        ensure!(file.grace.is_none_or(|grace| grace.as_secs() <= 86_400), "`grace` is longer than a day");
        file.workloads.iter_mut().try_for_each(Entry::normalise)?;
        let entries = &file.workloads;
        let mut order = Vec::from_iter(0..entries.len());
        let twice = sort_and_find_twin(&mut order, |at| entries[at].name())
            .or_else(|| sort_and_find_twin(&mut order, |at| entries[at].place()));
        if let Some(at) = twice {
            bail!("workload {:?} is listed twice", entries[at].name());
        }
        Ok(Self { by_place: order, ..file })
    }

    /// The first entry that names this cgroup.
    pub fn entry_for(&self, cgroup_path: &str) -> Option<&Entry> {
        let mut components = cgroup_path.trim_start_matches('/').rsplit('/');
        // A unit of the same name inside a container or a user's session is another unit.
        let unit = components.next().filter(|_| components.all(|name| name.ends_with(".slice")));
        let find = |place| {
            let found = self.by_place.binary_search_by_key(&place, |at| self.workloads[*at].place());
            Some(self.by_place[found.ok()?])
        };
        let places = [(false, cgroup_path)].into_iter().chain(unit.map(|unit| (true, unit)));
        self.workloads.get(places.filter_map(find).min()?)
    }

    pub fn ledger(&self, online: &CpuSet, changed_at: Time, resolver: &mut Resolver) -> Result<Ledger> {
        let sets = |pick: fn(&Entry) -> &Option<CpuSet>| {
            self.workloads.iter().filter_map(move |entry| Some((entry.holder(), pick(entry).clone()?)))
        };
        let mut cpus = CpuLedger {
            exclusive: sets(|entry| &entry.cpus).collect(),
            pool_is_a_limit: true,
            ..CpuLedger::default()
        };
        cpus.pool =
            self.shared_cpus.clone().unwrap_or_else(|| online - &CpuSet::union_of(cpus.exclusive.values()));
        resolver.begin_pass();
        let with_devices = self.workloads.iter().filter(|entry| !entry.devices.is_empty());
        let mut tally = Tally::default();
        let counted = |found: DeviceAllocation| tally.add_resolved(&found).map(|()| found);
        let allocations =
            with_devices.map(|entry| entry.allocation(resolver)).map(counted).collect::<Result<_>>()?;
        Ok(Ledger {
            cpus: Part::trusted(cpus),
            mems: Part::trusted(sets(|entry| &entry.mems).collect()),
            devices: Part::trusted(DeviceLedger { allocations, stock: Vec::new(), changed_at }),
            grace: self.grace.unwrap_or(DEFAULT_GRACE),
            ..Ledger::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(content: &str) -> Result<LedgerFile> {
        LedgerFile::parse(Path::new("ledger"), content)
    }

    #[test]
    fn toml_and_yaml_give_the_same_ledger() {
        let toml = "[[workload]]\nunit = \"dpdk\"\ncpus = \"2,3\"\nmems = 0\n[[workload]]\ncgroup = \"/sys/fs/cgroup/web/\"\n";
        let yaml = "workloads:\n- unit: dpdk.service\n  cpus: 2-3\n  mems: [0]\n- cgroup: web\n";
        let [toml, yaml] = [toml, yaml].map(|text| {
            parse(text)
                .unwrap()
                .ledger(&"0-3".parse().unwrap(), Time::ZERO, &mut Resolver::new(Vec::new()))
                .unwrap()
        });
        assert_eq!(toml, yaml);
        assert_eq!(toml.cpus.value.unwrap().pool.to_string(), "0-1");
    }

    #[test]
    fn a_unit_is_matched_only_under_the_system_manager() {
        let file = parse("[[workload]]\nunit = \"db.service\"").unwrap();
        assert!(file.entry_for("/system.slice/db.service").is_some());
        assert!(file.entry_for("/user.slice/user@1000.service/app.slice/db.service").is_none());
    }

    #[test]
    fn mistakes_are_named() {
        for (content, cause) in [
            ("# nothing yet\n", "empty"),
            ("version = 1\n", "workloads"),
            ("version = 2\nworkloads = []", "version 2"),
            ("[[workload]]\nname = \"a\"", "exactly one of"),
            ("[[workload]]\nunit = \"a\"\ncpu = \"1\"", "line 3"),
            ("[[workload]]\nunit = \"a\"\ncpus = \"3-1\"", "backwards"),
            ("[[workload]]\nunit = \"a\"\n[[workload]]\nunit = \"a.service\"", "twice"),
        ] {
            let error = format!("{:#}", parse(content).unwrap_err());
            assert!(error.contains(cause), "{content:?} gave {error}");
        }
    }

    #[test]
    fn fuzz_ledger_files() {
        let samples = [
            "version = 1\ngrace = '5s'\n[[workload]]\nunit = 'a-b@c.service'\ncpus = [1, '2-3']\ndevices = ['/dev/a', '0000:00:01.0']\n",
            "shared_cpus: 0\nworkloads:\n- {name: a, cgroup: /a/b, cpus: 1-2, mems: 0}\n- unit: a-b.slice\n",
        ];
        crate::fuzz::text(&samples, |text| LedgerFile::parse(Path::new("ledger"), text).is_ok());
    }
}
