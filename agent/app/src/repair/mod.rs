//! The only code that changes the node.

pub mod access;
pub mod narrowed;
pub mod units;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use allocguard_core::model::{CpuSet, Resource};

use crate::host::cgroups::{self, Hierarchy};
use crate::host::cpusets::read_list;
use crate::host::sockets::Handle;

fn write(file: &Path, value: impl ToString) -> io::Result<()> {
    File::options().write(true).open(file)?.write_all(value.to_string().as_bytes())
}

/// Writes one cgroup's own file. Never an empty set, which would mean every CPU.
pub fn set_cpuset(
    hierarchy: &Hierarchy,
    directory: &Path,
    resource: Resource,
    value: &CpuSet,
) -> io::Result<()> {
    if value.is_empty() {
        return Err(io::Error::other("the set is empty"));
    }
    write(&hierarchy.configured_file(&hierarchy.placing_directory(directory, resource), resource), value)
}

/// Writes `value`, and removes whatever keeps its `needed` part from taking effect. If that is empty, any part
/// will do. Returns the cgroups above that were widened.
pub fn restore_cpuset(
    hierarchy: &Hierarchy,
    directory: &Path,
    resource: Resource,
    (value, needed): (&CpuSet, &CpuSet),
) -> io::Result<Vec<PathBuf>> {
    let is_in_effect = || {
        let file = hierarchy.read_cpuset(directory, resource);
        file.is_none_or(|file| needed.is_subset(&file.effective) && file.effective.is_subset(value))
    };
    // cgroup v1 takes nothing that the parent lacks.
    let above = directory.parent().filter(|_| hierarchy.is_v1() && needed.is_empty());
    let fitted =
        above.and_then(|above| hierarchy.read_cpuset(above, resource)).map(|file| &file.effective & value);
    let value = fitted.as_ref().filter(|fitted| !fitted.is_empty()).unwrap_or(value);
    let written = set_cpuset(hierarchy, directory, resource, value);
    if written.is_ok() && is_in_effect() {
        return Ok(Vec::new());
    }
    let needed = if hierarchy.is_v1() || needed.is_empty() { value } else { needed };
    let widened = widen_ancestors(hierarchy, directory, resource, needed)?;
    if resource == Resource::Cpus && !hierarchy.is_v1() && !is_in_effect() {
        dissolve_partitions(&hierarchy.root, directory, needed)?;
    }
    if hierarchy.is_v1() {
        fit_descendants(hierarchy, directory, resource, value)?;
    }
    set_cpuset(hierarchy, directory, resource, value).map(|()| widened)
}

/// Only adds to them, so that no other workload loses anything.
fn widen_ancestors(
    hierarchy: &Hierarchy,
    directory: &Path,
    resource: Resource,
    value: &CpuSet,
) -> io::Result<Vec<PathBuf>> {
    let mut widened = Vec::new();
    let above: Vec<_> =
        directory.ancestors().skip(1).take_while(|ancestor| *ancestor != hierarchy.root).collect();
    for ancestor in above.into_iter().rev() {
        let file = hierarchy.configured_file(ancestor, resource);
        if let Some(theirs) = read_list(&file).filter(|theirs| !theirs.is_empty() && !value.is_subset(theirs))
        {
            write(&file, &theirs | value)?;
            widened.push(ancestor.to_owned());
        }
    }
    Ok(widened)
}

/// Turns partitions that have taken some of `cpus` away from `victim` into ordinary cgroups.
fn dissolve_partitions(below: &Path, victim: &Path, cpus: &CpuSet) -> io::Result<()> {
    for child in cgroups::children(below) {
        let kind = child.join("cpuset.cpus.partition");
        let is_partition =
            fs::read_to_string(&kind).is_ok_and(|kind| ["root", "isolated"].contains(&kind.trim()));
        let holds_them =
            || read_list(child.join("cpuset.cpus.effective")).is_some_and(|theirs| theirs.intersects(cpus));
        if is_partition && !victim.starts_with(&child) && !child.starts_with(victim) && holds_them() {
            write(&kind, "member")?;
        }
        dissolve_partitions(&child, victim, cpus)?;
    }
    Ok(())
}

/// cgroup v1 does not let a cgroup give up what one of its children still has.
fn fit_descendants(
    hierarchy: &Hierarchy,
    directory: &Path,
    resource: Resource,
    value: &CpuSet,
) -> io::Result<()> {
    let file = hierarchy.configured_file(directory, resource);
    let own = read_list(&file).unwrap_or_default();
    write(&file, &own | value)?;
    for child in cgroups::children(directory) {
        let theirs = read_list(hierarchy.configured_file(&child, resource)).unwrap_or_default();
        if !theirs.is_subset(value) {
            let kept = if theirs.intersects(value) { &theirs & value } else { value.clone() };
            fit_descendants(hierarchy, &child, resource, &kept)?;
        }
    }
    write(&file, value)
}

/// Moves a process back, if it is still where it was seen to go.
pub fn move_back(pid: u32, from: &Path, to: &Path) -> bool {
    let is_in = |directory| cgroups::processes(directory).contains(&pid.cast_signed());
    is_in(from) && write(&to.join("cgroup.procs"), pid).is_ok() && is_in(to)
}

/// Ends each of the `others` while `kept` is still connected. Returns those that were ended.
pub fn end_duplicates(kept: Handle, others: impl Iterator<Item = Handle>) -> Vec<u64> {
    others.filter(|other| kept.is_connected() && other.shut_down()).map(|other| other.inode).collect()
}
