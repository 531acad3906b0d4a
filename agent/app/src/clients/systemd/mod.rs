//! systemd: its units, and what the agent tells it of itself.

mod dbus;
mod properties;

use std::convert::Infallible;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::Duration;

use tokio::time::{Interval, MissedTickBehavior};

pub use self::properties::{Properties, property};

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
