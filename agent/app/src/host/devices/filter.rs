//! The device filters over a workload: programs on cgroup v2, and `devices.list` on v1.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use allocguard_core::model::{DeviceKind, DeviceNumber, Passage, Permissions};
use anyhow::{Context, Result, ensure};

use super::program::Program;
use crate::host::bpf;
use crate::host::cgroups::Hierarchy;
use crate::host::processes;

pub const DEVICE_GUARD: &str = "device_guard";
const SYSTEMDS_PROGRAM: &str = "sd_devices";
const MAX_INSTRUCTIONS: usize = 1 << 16;
/// No device has it, so only a rule for all minors allows it.
const UNUSED_MINOR: u32 = 0xf_fffe;

/// The kind, the major, the minor unless it is any, and the access.
pub type DeviceRule = (DeviceKind, u32, Option<u32>, Permissions);

pub struct Attached {
    id: u32,
    name: String,
    pub descriptor: OwnedFd,
    pub program: Program,
}

/// The programs on a cgroup v2 directory: all that apply to it if `effective`, or else its own.
pub fn programs(directory: &Path, effective: bool) -> io::Result<Vec<Attached>> {
    let read = |id| {
        let descriptor = bpf::program_by_id(id)?;
        let (name, instructions) = bpf::read_program(descriptor.as_fd(), MAX_INSTRUCTIONS)?;
        Ok(Attached { id, name, descriptor, program: Program(instructions) })
    };
    let mut programs: Vec<_> = bpf::device_programs(File::open(directory)?.as_fd(), effective)?
        .into_iter()
        .map(read)
        .collect::<io::Result<_>>()?;
    programs.retain(|attached| attached.name != DEVICE_GUARD);
    Ok(programs)
}

/// Where a workload's filters are.
pub struct Place {
    pub list: Option<PathBuf>,
    /// Its cgroup v2 directory, and then the one inside it where crun keeps the processes.
    pub unified: Vec<PathBuf>,
}

impl Place {
    pub fn of(hierarchy: &Hierarchy, cgroup_path: &str) -> Self {
        let below = |root: &Option<PathBuf>| {
            Some(root.as_ref()?.join(cgroup_path.trim_start_matches('/')))
                .filter(|directory| directory.exists())
        };
        let own = below(&hierarchy.unified);
        let inner = own.as_ref().map(|own| own.join("container")).filter(|inner| inner.exists());
        Self { list: below(&hierarchy.devices), unified: own.into_iter().chain(inner).collect() }
    }

    pub fn read(&self) -> Filter {
        Filter {
            list: self.list.as_ref().map(|directory| fs::read_to_string(directory.join("devices.list"))),
            programs: self.unified.last().map_or(Ok(Vec::new()), |directory| programs(directory, true)),
        }
    }
}

pub struct Filter {
    list: Option<io::Result<String>>,
    programs: io::Result<Vec<Attached>>,
}

/// One line of `devices.list`. A list that allows all hides its exceptions.
fn line_allows(line: &str, device: DeviceNumber, wanted: Permissions) -> bool {
    let [kind, major, minor, access] = line.split([' ', ':']).collect::<Vec<_>>()[..] else { return false };
    let matches = |rule: &str, number| rule == "*" || rule.parse() == Ok(number);
    (kind == "a" || (kind == "b") == (device.kind == DeviceKind::Block))
        && matches(major, device.major)
        && matches(minor, device.minor)
        && Permissions::parse(access).covers(wanted)
}

impl Filter {
    pub fn passage(&self, device: DeviceNumber, wanted: Permissions) -> Passage {
        match &self.list {
            Some(Ok(list)) if !list.lines().any(|line| line_allows(line, device, wanted)) => {
                let filter =
                    "its devices.list, which systemd and the runtime rewrite at a reload or an update";
                return Passage::Denied(filter.to_owned(), None);
            }
            Some(Err(_)) => return Passage::Unknown,
            _ => {}
        }
        let Ok(programs) = &self.programs else { return Passage::Unknown };
        let with_verdict =
            |verdict| programs.iter().filter(move |one| one.program.allows(device, wanted) == verdict);
        match with_verdict(Some(false)).max_by_key(|one| one.name == SYSTEMDS_PROGRAM) {
            Some(one) if one.name == SYSTEMDS_PROGRAM => Passage::Denied(
                "systemd's device filter, which it rebuilds from the unit's DeviceAllow at a reload or an update".to_owned(),
                processes::describe(1, "/init.scope").map(Box::new),
            ),
            Some(one) => Passage::Denied(format!("the device filter with program id {}, such as a runtime installs", one.id), None),
            None if with_verdict(None).next().is_some() => Passage::Unknown,
            None => Passage::Allowed,
        }
    }

    /// What the programs let the workload open. One that gives no verdict is left out, unless it is systemd's: the
    /// others stay in place when systemd rebuilds its own.
    pub fn allowed(self) -> Result<Vec<DeviceRule>> {
        let all = self.programs.context("cannot read its device filter")?;
        let any = DeviceNumber { kind: DeviceKind::Char, major: 0, minor: UNUSED_MINOR };
        let (programs, unknown): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|one| one.program.allows(any, Permissions::default()).is_some());
        ensure!(
            unknown.iter().all(|one| one.name != SYSTEMDS_PROGRAM),
            "systemd's device filter is not understood"
        );
        let numbers: BTreeSet<_> = programs.iter().flat_map(|one| one.program.constants()).collect();
        let widest = |kind, major, minor| {
            let allows = |wanted: &Permissions| {
                programs
                    .iter()
                    .all(|one| one.program.allows(DeviceNumber { kind, major, minor }, *wanted) == Some(true))
            };
            ["rw", "r", "w"].map(Permissions::parse).into_iter().find(allows)
        };
        let mut allowed = Vec::new();
        for (kind, major) in
            numbers.iter().flat_map(|major| [DeviceKind::Char, DeviceKind::Block].map(|kind| (kind, *major)))
        {
            let for_all = widest(kind, major, UNUSED_MINOR);
            allowed.extend(for_all.map(|how| (kind, major, None, how)));
            let singles = numbers
                .iter()
                .filter_map(|minor| Some((kind, major, Some(*minor), widest(kind, major, *minor)?)));
            allowed.extend(singles.filter(|(.., how)| Some(*how) != for_all));
        }
        Ok(allowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_filter_that_is_understood_says_what_to_keep() {
        let gpu = DeviceNumber { kind: DeviceKind::Char, major: 195, minor: 1 };
        let (how, denies_all) = (Permissions::parse("rw"), Program(vec![0xb7, 0x95]));
        let attached = |name: &str, program| Attached {
            id: 0,
            name: name.into(),
            descriptor: File::open("/").unwrap().into(),
            program,
        };
        let allowed = |programs| Filter { list: None, programs }.allowed().ok();
        let with_a_stranger = vec![
            attached(SYSTEMDS_PROGRAM, denies_all.allowing(gpu, how)),
            attached("other", Program(Vec::new())),
        ];
        assert_eq!(allowed(Ok(with_a_stranger)), Some(vec![(gpu.kind, 195, Some(1), how)]));
        assert_eq!(allowed(Ok(vec![attached(SYSTEMDS_PROGRAM, Program(Vec::new()))])), None);
        assert_eq!(allowed(Err(io::ErrorKind::PermissionDenied.into())), None);
    }

    #[test]
    fn fuzz_device_lists() {
        let device = DeviceNumber { kind: DeviceKind::Char, major: 195, minor: 1 };
        crate::fuzz::text(&["c 195:1 rwm", "a *:* rwm"], |line| {
            line_allows(line, device, Permissions::default())
        });
    }
}
