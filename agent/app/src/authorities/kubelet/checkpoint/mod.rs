//! The kubelet's state files. They have no version field, so each is recognised by its shape.

mod checksum;
mod cpu;
mod device;
mod dra;
mod memory;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub use self::checksum::Checksum;
pub use self::cpu::{CpuEntry, CpuState};
pub use self::device::{DeviceEntry, DeviceState};
pub use self::dra::{ClaimedDevice, DraState};
pub use self::memory::MemoryState;

#[derive(Debug, Serialize)]
#[serde(tag = "kind")]
pub enum Checkpoint {
    #[serde(rename = "cpu_manager_state")]
    Cpu(CpuState),
    #[serde(rename = "memory_manager_state")]
    Memory(MemoryState),
    #[serde(rename = "kubelet_internal_checkpoint")]
    Device(DeviceState),
    #[serde(rename = "dra_manager_state")]
    Dra(DraState),
}

impl Checkpoint {
    /// A wrong checksum is not an error here: what the file says can still be shown.
    pub fn parse(text: &str) -> Result<Self> {
        let mut fields = object(text)?;
        // Later versions keep the content in a string, with a checksum over that string.
        let wrapped = match fields.get("data") {
            Some(Value::String(data)) => {
                let stored = fields.get("datachecksum").or(fields.get("checksum")).and_then(Value::as_u64);
                let checksum = Checksum::compare(stored, &format!("(string){data}"));
                let content = object(data).context("in `data`")?;
                if content.get("kind").is_some_and(|kind| kind == "DRACheckpoint") {
                    return DraState::from_fields(content, data, stored).map(Self::Dra);
                }
                fields = content;
                Some(checksum)
            }
            _ => None,
        };
        if fields.contains_key("defaultcpuset") {
            CpuState::from_fields(fields, wrapped).map(Self::Cpu)
        } else if fields.contains_key("machinestate") {
            MemoryState::from_fields(fields, wrapped).map(Self::Memory)
        } else if fields.get("data").is_some_and(Value::is_object) {
            DeviceState::from_fields(fields).map(Self::Device)
        } else if fields.contains_key("version") && fields.contains_key("checksum") {
            DraState::from_alpha_fields(fields).map(Self::Dra)
        } else {
            bail!("it is JSON, but not a CPU, memory or device checkpoint of the kubelet")
        }
    }

    pub fn checksum(&self) -> Checksum {
        match self {
            Self::Cpu(state) => state.checksum,
            Self::Memory(state) => state.checksum,
            Self::Device(state) => state.checksum,
            Self::Dra(state) => state.checksum,
        }
    }
}

type Fields = Map<String, Value>;

/// The top-level fields, with their names in lower case: Go reads them without regard to case.
fn object(text: &str) -> Result<Fields> {
    match crate::text::parse_saved_json(text)? {
        Value::Object(fields) => Ok(lower_case(fields)),
        _ => bail!("it is JSON, but not an object"),
    }
}

fn lower_case(fields: Fields) -> Fields {
    fields.into_iter().map(|(name, value)| (name.to_lowercase(), value)).collect()
}

/// A field that is absent or null has its default value, as in Go.
fn take<T: DeserializeOwned + Default>(fields: &mut Fields, name: &str) -> Result<T> {
    let value = fields.remove(&name.to_lowercase()).filter(|value| !value.is_null());
    value.map_or_else(
        || Ok(T::default()),
        |value| serde_json::from_value(value).map_err(|error| anyhow!("in `{name}`: {error}")),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_checkpoints() {
        let samples = [
            r#"{"policyName":"static","defaultCpuSet":"0,3","entries":{"u":{"c":"1-2"}},"checksum":1}"#,
            r#"{"data":"{\"policyName\":\"static\",\"defaultCpuSet\":\"0\",\"entries\":{}}","checksum":1}"#,
            r#"{"policyName":"Static","machineState":{"0":{"numberOfAssignments":1,"cells":[0],"memoryMap":{"memory":
                {"total":9,"systemReserved":1,"allocatable":8,"reserved":2,"free":6}}}},
                "entries":{"u":{"c":[{"numaAffinity":[0],"type":"memory","size":2}]}},"checksum":1}"#,
            r#"{"Data":{"PodDeviceEntries":[{"PodUID":"u","ContainerName":"c","ResourceName":"r","DeviceIDs":{"0":["x"]},
                "AllocResp":"GgwKAi9jEgIvaBoCcnc="}],"RegisteredDevices":{"r":["x"]}},"Checksum":1}"#,
            r#"{"Checksum":1,"Data":"{\"kind\":\"DRACheckpoint\",\"ClaimInfoStateList\":[{\"ClaimName\":\"c\",\"PodUIDs\":{\"u\":{}},\"DriverState\":{\"d\":{\"Devices\":[{\"CDIDeviceIDs\":[\"a/b=c\"]}]}}}]}"}"#,
        ];
        crate::fuzz::text(&samples, |text| Checkpoint::parse(text).is_ok());
    }
}
