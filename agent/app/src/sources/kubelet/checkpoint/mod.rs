//! The kubelet's state files. They have no version field, so each is recognised by its shape.

mod checksum;
mod cpu;
mod device;
mod memory;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub use self::checksum::Checksum;
pub use self::cpu::{CpuEntry, CpuState};
pub use self::device::{DeviceEntry, DeviceState};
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
                fields = object(data).context("in `data`")?;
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
        } else {
            bail!("it is JSON, but not a CPU, memory or device checkpoint of the kubelet")
        }
    }

    pub fn checksum(&self) -> Checksum {
        match self {
            Self::Cpu(state) => state.checksum,
            Self::Memory(state) => state.checksum,
            Self::Device(state) => state.checksum,
        }
    }
}

type Fields = Map<String, Value>;

/// The top-level fields, with their names in lower case: Go reads them without regard to case.
fn object(text: &str) -> Result<Fields> {
    if text.trim().is_empty() {
        bail!("the file is empty");
    }

    match serde_json::from_str(text) {
        Ok(Value::Object(fields)) => Ok(lower_case(fields)),
        Ok(_) => bail!("it is JSON, but not an object"),
        Err(error) if error.is_eof() => {
            bail!("the file is cut off at line {}, column {}", error.line(), error.column())
        }
        Err(error) => bail!("it is not valid JSON: {error}"),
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
