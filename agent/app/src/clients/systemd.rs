//! A unit's cpuset and device properties, through `systemctl`. That is on every machine that has systemd, and a
//! D-Bus client would cost more memory than this rare use deserves.

use std::convert::Infallible;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::Duration;

use allocguard_core::model::{CpuSet, DeviceKind, Resource};
use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use tokio::time::{Interval, MissedTickBehavior};

use crate::host::devices::filter::DeviceRule;

const TIMEOUT: Duration = Duration::from_secs(30);
/// An earlier one hides the same name in a later one.
pub const UNIT_FOLDERS: [&str; 5] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

/// The unit whose cgroup this is, if systemd manages it.
pub fn unit_of(cgroup_path: &str) -> Option<&str> {
    let unit = unit_by_name(cgroup_path)?;
    // A scope has no file but the one that systemd writes for it, and its own has none.
    let proof = if unit.ends_with(".scope") && cgroup_path != "/init.scope" {
        Path::new("transient").join(unit)
    } else {
        "system".into()
    };
    Path::new("/run/systemd").join(proof).exists().then_some(unit)
}

/// Whether the unit has a file, or its template has.
pub fn is_installed(unit: &str) -> bool {
    let template = unit
        .split_once('@')
        .zip(unit.rsplit_once('.'))
        .map(|((name, _), (_, kind))| format!("{name}@.{kind}"));
    let has = |name: &str| UNIT_FOLDERS.iter().any(|folder| Path::new(folder).join(name).exists());
    has(unit) || template.is_some_and(|template| has(&template))
}

/// A slice's name spells out the slices above it. Nomad's `nomad.slice/share.slice` only looks like one.
fn unit_by_name(cgroup_path: &str) -> Option<&str> {
    let (above, unit) = cgroup_path.rsplit_once('/')?;
    let mut parent = String::new();
    for slice in above.split('/').skip(1).chain(unit.ends_with(".slice").then_some(unit)) {
        let stem = slice.strip_suffix(".slice").filter(|stem| stem.starts_with(&parent))?;
        parent = format!("{stem}-");
    }
    [".scope", ".service", ".slice"].iter().any(|kind| unit.ends_with(kind)).then_some(unit)
}

/// Lets the units that are ordered after a `Type=notify` agent start.
pub fn notify_ready() -> io::Result<()> {
    notify("READY=1")
}

/// Tells systemd that the main loop still turns, if the unit asks for that.
pub struct Watchdog(Option<Interval>);

impl Watchdog {
    pub fn from_environment() -> Self {
        let limit = std::env::var("WATCHDOG_USEC").ok().and_then(|text| text.parse::<u64>().ok());
        let mut pace = limit.map(|micros| tokio::time::interval(Duration::from_micros(micros / 3 + 1)));
        pace.iter_mut().for_each(|pace| pace.set_missed_tick_behavior(MissedTickBehavior::Delay));
        Self(pace)
    }

    /// Never returns. It makes progress only while the main loop polls it.
    pub async fn feed(&mut self) -> Infallible {
        let Some(pace) = &mut self.0 else { return std::future::pending().await };
        loop {
            pace.tick().await;
            let _ = notify("WATCHDOG=1");
        }
    }
}

/// The sd-notify crate cannot reach an abstract socket.
fn notify(message: &str) -> io::Result<()> {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(&socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address).map(drop)
}

pub fn property(resource: Resource) -> &'static str {
    if resource == Resource::Cpus { "AllowedCPUs" } else { "AllowedMemoryNodes" }
}

async fn systemctl(arguments: &[&str]) -> Result<String> {
    let run =
        Command::new("systemctl").args(arguments).env_remove("NOTIFY_SOCKET").kill_on_drop(true).output();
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

pub fn assignment(resource: Resource, value: &CpuSet) -> String {
    format!("{}={value}", property(resource))
}

/// Lasts until the unit or the machine stops. Any change makes systemd rebuild the unit's device filter, so
/// the `devices` that are to get through are added to it in the same step.
pub async fn set_properties(unit: &str, mut assignments: Vec<String>, devices: &[DeviceRule]) -> Result<()> {
    let stored = systemctl(&["show", "--property", "DevicePolicy,DeviceAllow", "--", unit]).await?;
    // A unit with neither has no filter, and the first rule would give it one.
    let has_filter = stored.lines().any(|line| !["DevicePolicy=auto", "DeviceAllow=", ""].contains(&line));
    for (kind, major, minor, how) in devices.iter().filter(|_| has_filter) {
        let kind = if *kind == DeviceKind::Char { "char" } else { "block" };
        let name =
            minor.map_or_else(|| format!("{kind}-{major}"), |minor| format!("/dev/{kind}/{major}:{minor}"));
        let rule = format!("DeviceAllow={name} {how}");
        if !stored.lines().any(|line| line.starts_with(&rule)) {
            assignments.push(rule);
        }
    }
    if assignments.is_empty() {
        return Ok(());
    }
    let arguments: Vec<_> = ["set-property", "--runtime", "--", unit]
        .into_iter()
        .chain(assignments.iter().map(String::as_str))
        .collect();
    systemctl(&arguments).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::unit_by_name;

    #[test]
    fn only_systemds_own_slices_hold_units() {
        assert_eq!(unit_by_name("/kubepods.slice/kubepods-pod1.slice/a.scope"), Some("a.scope"));
        assert_eq!(unit_by_name("/nomad.slice"), Some("nomad.slice"));
        for path in ["/nomad.slice/share.slice", "/nomad.slice/reserve.slice/a.b.scope", "/a.service/b.scope"]
        {
            assert_eq!(unit_by_name(path), None, "{path}");
        }
    }
}
