//! A unit's cpuset and device properties.

use std::io;
use std::time::Duration;

use allocguard_core::model::{CpuSet, DeviceKind, Resource};
use anyhow::{Context, Result};
use backon::{ConstantBuilder, Retryable};

use super::dbus::{Call, Peer, Reader, Writer};
use crate::clients::in_time;
use crate::host::devices::filter::DeviceRule;

/// `systemctl` uses it too. It works without a bus daemon.
const SOCKET: &str = "/run/systemd/private";
const MANAGER: &str = "/org/freedesktop/systemd1";
const TIMEOUT: Duration = Duration::from_secs(30);

pub fn property(resource: Resource) -> &'static str {
    if resource == Resource::Cpus { "AllowedCPUs" } else { "AllowedMemoryNodes" }
}

/// It stays connected until it is dropped, since a connection costs systemd more than a call.
pub struct Properties {
    pub unit: String,
    systemd: Option<Peer>,
}

impl Properties {
    pub fn of(unit: &str) -> Self {
        Self { unit: unit.to_owned(), systemd: None }
    }

    /// While systemd executes itself anew, it hangs up and its socket is away for a moment.
    async fn call(&mut self, call: &Call<'_>) -> Result<Reader> {
        let is_cut_off = |error: &anyhow::Error| {
            error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() != io::ErrorKind::PermissionDenied)
        };
        let attempt = || {
            let connected = self.systemd.take();
            async move {
                match connected {
                    Some(systemd) => systemd.call(call).await,
                    None => Peer::connect(SOCKET).await?.call(call).await,
                }
            }
        };
        let attempts = attempt.retry(ConstantBuilder::new().with_max_times(5));
        let answer = in_time(TIMEOUT, attempts.sleep(tokio::time::sleep).when(is_cut_off)).await;
        let (systemd, reply) = answer.with_context(|| format!("cannot call {} of systemd", call.method))?;
        self.systemd = Some(systemd);
        Ok(reply)
    }

    async fn get(&mut self, property: &str) -> Result<Reader> {
        let escape = |byte: u8| {
            if byte.is_ascii_alphabetic() { char::from(byte).into() } else { format!("_{byte:02x}") }
        };
        let object = format!("{MANAGER}/unit/{}", self.unit.bytes().map(escape).collect::<String>());
        let kind = match self.unit.rsplit('.').next() {
            Some("scope") => "Scope",
            Some("slice") => "Slice",
            _ => "Service",
        };
        let (interface, mut body) = ("org.freedesktop.DBus.Properties", Writer::default());
        body.text(&format!("org.freedesktop.systemd1.{kind}")).text(property);
        self.call(&Call { object: &object, interface, method: "Get", signature: "ss", body: &body }).await
    }

    pub async fn allowed(&mut self, resource: Resource) -> Result<CpuSet> {
        let mut reply = self.get(property(resource)).await?;
        let mut bits =
            reply.variant("ay").and_then(Reader::bytes).context("systemd's answer is not a set")?;
        bits.resize(bits.len().next_multiple_of(8), 0);
        Ok(CpuSet::from_words(bits.as_chunks().0.iter().copied().map(u64::from_le_bytes)))
    }

    /// Those of the `devices` that the unit's filter lacks, each with its permissions.
    async fn lacking(&mut self, devices: &[DeviceRule]) -> Result<Vec<(String, String)>> {
        if devices.is_empty() {
            return Ok(Vec::new());
        }
        let policy = self.get("DevicePolicy").await?.variant("s").and_then(Reader::text);
        let mut reply = self.get("DeviceAllow").await?;
        let stored =
            reply.variant("a(ss)").and_then(|list| list.structs(|rule| rule.text().zip(rule.text())));
        let (policy, stored) = policy.zip(stored).context("its answer is not a device filter")?;
        // A unit with neither has no filter, and the first rule would give it one.
        let has_filter = policy != "auto" || !stored.is_empty();
        let spell = |(kind, major, minor, how): &DeviceRule| {
            let kind = if *kind == DeviceKind::Char { "char" } else { "block" };
            let name = minor
                .map_or_else(|| format!("{kind}-{major}"), |minor| format!("/dev/{kind}/{major}:{minor}"));
            (name, how.to_string())
        };
        let is_stored = |(name, how): &(String, String)| {
            stored.iter().any(|rule| rule.0 == *name && rule.1.starts_with(how))
        };
        Ok(devices.iter().map(spell).filter(|rule| has_filter && !is_stored(rule)).collect())
    }

    /// Lasts until the unit or the machine stops. Any change makes systemd rebuild the unit's device filter, so
    /// the `devices` that are to get through are added to it in the same step.
    pub async fn set(&mut self, cpuset: Option<(Resource, &CpuSet)>, devices: &[DeviceRule]) -> Result<()> {
        let rules = self.lacking(devices).await?;
        if cpuset.is_none() && rules.is_empty() {
            return Ok(());
        }
        // An empty list of devices would clear the stored one.
        let changes = cpuset.map(Some).into_iter().chain((!rules.is_empty()).then_some(None));
        let (mut body, is_until_a_reboot) = (Writer::default(), true);
        body.text(&self.unit).number(is_until_a_reboot.into()).structs(changes, |change, cpuset| {
            match cpuset {
                Some((resource, set)) => {
                    let bits = Vec::from_iter(set.words().iter().flat_map(|word| word.to_le_bytes()));
                    change.text(property(resource)).signature("ay").bytes(&bits)
                }
                None => change.text("DeviceAllow").signature("a(ss)").structs(&rules, |rule, (name, how)| {
                    rule.text(name).text(how);
                }),
            };
        });
        let (interface, method) = ("org.freedesktop.systemd1.Manager", "SetUnitProperties");
        self.call(&Call { object: MANAGER, interface, method, signature: "sba(sv)", body: &body })
            .await
            .map(drop)
    }
}
