//! A unit's cpuset properties, through `systemctl`. That is on every machine that has systemd, and a
//! D-Bus client would cost more memory than this rare use deserves.

use std::path::Path;
use std::time::Duration;

use allocguard_core::model::{CpuSet, Resource};
use anyhow::{Context, Result, ensure};
use tokio::process::Command;

const TIMEOUT: Duration = Duration::from_secs(30);

/// The unit whose cgroup this is, if systemd manages it.
pub fn unit_of(cgroup_path: &str) -> Option<&str> {
    let mut components = cgroup_path.trim_start_matches('/').rsplit('/');
    let unit = components
        .next()
        .filter(|name| [".scope", ".service", ".slice"].iter().any(|kind| name.ends_with(kind)))?;
    (components.all(|name| name.ends_with(".slice")) && Path::new("/run/systemd/system").exists())
        .then_some(unit)
}

fn property(resource: Resource) -> &'static str {
    if resource == Resource::Cpus { "AllowedCPUs" } else { "AllowedMemoryNodes" }
}

async fn systemctl(arguments: &[&str]) -> Result<String> {
    let run = Command::new("systemctl").args(arguments).kill_on_drop(true).output();
    let output = tokio::time::timeout(TIMEOUT, run)
        .await
        .context("systemctl hangs")?
        .context("cannot run systemctl")?;
    ensure!(output.status.success(), "systemctl failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub async fn allowed(unit: &str, resource: Resource) -> Result<CpuSet> {
    Ok(systemctl(&["show", "--value", "--property", property(resource), "--", unit]).await?.parse()?)
}

/// Lasts until the unit or the machine stops.
pub async fn set_allowed(unit: &str, resource: Resource, value: &CpuSet) -> Result<()> {
    systemctl(&["set-property", "--runtime", "--", unit, &format!("{}={value}", property(resource))])
        .await
        .map(drop)
}
