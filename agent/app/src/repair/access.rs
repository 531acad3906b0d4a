//! Giving a workload back the devices that a filter denies it.
//!
//! On cgroup v2 every program must allow an open, so one more program would not help: those that deny are
//! changed. systemd's is changed through systemd, or the next reload would undo it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use allocguard_core::model::{DeviceKind, DeviceNode, DeviceNumber, Permissions};
use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};

use crate::clients::systemd;
use crate::host::devices::filter::{self, DeviceRule, Place};
use crate::host::{bpf, cgroups};

/// Succeeds only if a new process in the workload's cgroup is then let through to each node.
pub async fn restore(place: Place, cgroup_path: String, nodes: Vec<DeviceNode>) -> Result<()> {
    let grants: Vec<_> = nodes.iter().filter_map(|node| Some((node.number?, node.permissions))).collect();
    if let Some(unit) = systemd::unit_of(&cgroup_path) {
        // Whatever else was allowed behind systemd's back must outlast this change too.
        let mut rules = place.read().allowed()?;
        rules.extend(
            grants
                .iter()
                .map(|(device, how)| -> DeviceRule { (device.kind, device.major, Some(device.minor), *how) }),
        );
        systemd::Properties::of(unit).set(None, &rules).await?;
    }
    if let Some(directory) = &place.list {
        for (DeviceNumber { kind, major, minor }, how) in &grants {
            let kind = if *kind == DeviceKind::Char { 'c' } else { 'b' };
            super::write(&directory.join("devices.allow"), format!("{kind} {major}:{minor} {how}"))
                .context("cannot write devices.allow")?;
        }
    }
    for directory in &place.unified {
        extend_programs(directory, &grants).context("cannot replace a device filter")?;
    }
    nodes.iter().try_for_each(|node| try_from_inside(&place, node))
}

/// Only the workload's own. One further up is the operator's policy for more than this workload.
fn extend_programs(directory: &Path, grants: &[(DeviceNumber, Permissions)]) -> io::Result<()> {
    for attached in filter::programs(directory, false)? {
        let denied =
            grants.iter().filter(|(device, how)| attached.program.allows(*device, *how) == Some(false));
        let extended = denied.fold(None, |so_far, (device, how)| {
            Some(Option::as_ref(&so_far).unwrap_or(&attached.program).allowing(*device, *how))
        });
        if let Some(extended) = extended {
            bpf::replace_device_program(
                File::open(directory)?.as_fd(),
                attached.descriptor.as_fd(),
                &extended.0,
            )?;
        }
    }
    Ok(())
}

/// Makes the kernel's own permission check for an open, and stops short of the driver: a real open could
/// arm a watchdog, or take a VFIO group just as its owner wants it.
fn try_from_inside(place: &Place, node: &DeviceNode) -> Result<()> {
    let directories: Vec<_> = place.list.iter().chain(place.unified.last()).collect();
    let is_frozen = |directory: &&std::path::PathBuf| {
        fs::read_to_string(directory.join("cgroup.events")).is_ok_and(|events| events.contains("frozen 1"))
    };
    ensure!(!directories.iter().any(is_frozen), "the workload is frozen");
    let path = std::ffi::CString::new(&*node.host_path)?;
    let mut wanted = AccessFlags::empty();
    wanted.set(AccessFlags::R_OK, node.permissions.read);
    wanted.set(AccessFlags::W_OK, node.permissions.write);
    // SAFETY: `access` neither allocates nor takes a lock.
    unsafe { cgroups::probe_from(directories, move || access(path.as_c_str(), wanted)) }
        .with_context(|| format!("{} still fails", node.host_path))
}
