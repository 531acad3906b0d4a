//! `dra_manager_state`: the prepared claims of dynamic resource allocation.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::{Checksum, Fields, take};
use crate::authorities::devices::Handout;

#[derive(Debug, Serialize)]
pub struct DraState {
    pub claims: Vec<Claim>,
    pub checksum: Checksum,
}

#[derive(Debug, Serialize)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// Several pods can share a claim.
    pub pod_uids: Vec<String>,
    pub devices: Vec<ClaimedDevice>,
}

#[derive(Debug, Serialize)]
pub struct ClaimedDevice {
    pub driver: String,
    /// This and the name are empty before Kubernetes 1.31.
    pub pool: String,
    pub name: String,
    /// Set if the claim has only a share of the device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_id: Option<String>,
    pub cdi_devices: Vec<String>,
    /// The file has no host paths. `inspect` looks them up.
    pub host_paths: Vec<String>,
}

impl ClaimedDevice {
    pub fn handout(&self) -> Handout<'_> {
        let cdi_names = self.cdi_devices.iter().map(String::as_str).collect();
        Handout { cdi_names, divided: self.share_id.is_some(), ..Handout::default() }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct StoredClaim {
    #[serde(rename = "ClaimUID")]
    claim_uid: String,
    claim_name: String,
    namespace: String,
    #[serde(rename = "PodUIDs")]
    pod_uids: Option<BTreeMap<String, IgnoredAny>>,
    driver_state: Option<BTreeMap<String, DriverState>>,
    /// Before Kubernetes 1.31, the file listed each driver's CDI devices here.
    #[serde(rename = "CDIDevices")]
    cdi_devices: Option<BTreeMap<String, Option<Vec<String>>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DriverState {
    devices: Option<Vec<StoredDevice>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct StoredDevice {
    pool_name: String,
    device_name: String,
    #[serde(rename = "ShareID")]
    share_id: Option<String>,
    #[serde(rename = "CDIDeviceIDs")]
    cdi_device_ids: Option<Vec<String>>,
}

impl From<StoredClaim> for Claim {
    fn from(stored: StoredClaim) -> Self {
        let current = stored.driver_state.into_iter().flatten().flat_map(|(driver, state)| {
            state.devices.into_iter().flatten().map(move |device| (driver.clone(), device))
        });
        let alpha = (stored.cdi_devices.into_iter().flatten()).map(|(driver, cdi_device_ids)| {
            (driver, StoredDevice { cdi_device_ids, ..StoredDevice::default() })
        });
        let device = |(driver, device): (String, StoredDevice)| ClaimedDevice {
            driver,
            pool: device.pool_name,
            name: device.device_name,
            share_id: device.share_id,
            cdi_devices: device.cdi_device_ids.unwrap_or_default(),
            host_paths: Vec::new(),
        };
        Self {
            namespace: stored.namespace,
            name: stored.claim_name,
            uid: stored.claim_uid,
            pod_uids: stored.pod_uids.unwrap_or_default().into_keys().collect(),
            devices: current.chain(alpha).map(device).collect(),
        }
    }
}

impl DraState {
    /// `data` is the string that held the `fields`.
    pub(super) fn from_fields(mut fields: Fields, data: &str, stored: Option<u64>) -> Result<Self> {
        let is_valid = stored == Some(crc32fast::hash(data.as_bytes()).into());
        Ok(Self::new(
            take(&mut fields, "ClaimInfoStateList")?,
            if is_valid { Checksum::Valid } else { Checksum::Invalid },
        ))
    }

    /// The layout of Kubernetes 1.27 to 1.30, whose checksum is not verified.
    pub(super) fn from_alpha_fields(mut fields: Fields) -> Result<Self> {
        ensure!(
            fields.get("version").is_some_and(|version| version == "v1"),
            "it is JSON, but not a checkpoint of the kubelet"
        );
        Ok(Self::new(take(&mut fields, "entries")?, Checksum::Unchecked))
    }

    fn new(claims: Vec<StoredClaim>, checksum: Checksum) -> Self {
        Self { claims: claims.into_iter().map(Claim::from).collect(), checksum }
    }
}
