//! Records as OTLP logs.

use std::time::UNIX_EPOCH;

use opentelemetry_proto::tonic::collector::logs::v1::{ExportLogsServiceRequest, ExportLogsServiceResponse};
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::labels::{self, Level};
use crate::audit::Stored;
use crate::audit::journal::Entry;

/// OpenTelemetry's conventions name this namespace for the ids of instances.
const INSTANCE_NAMESPACE: u128 = 0x4d63009a_8d0f_11ee_aad7_4c796ed8e320;

fn text(text: &str) -> Value {
    Value::StringValue(text.to_owned())
}

fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue { key: key.to_owned(), value: Some(AnyValue { value: Some(value) }), ..KeyValue::default() }
}

fn log(entry: &Entry) -> Option<LogRecord> {
    let record = Stored::parse(&entry.line)?;
    let (severity, name) = match Level::of(&record) {
        Level::Error => (SeverityNumber::Error, "ERROR"),
        Level::Warning => (SeverityNumber::Warn, "WARN"),
        Level::Info => (SeverityNumber::Info, "INFO"),
    };
    let seq = attribute("allocguard.seq", Value::IntValue(entry.seq.cast_signed()));
    let attributes =
        labels::fields(&record).map(|(path, value)| attribute(&format!("allocguard.{path}"), text(value)));
    Some(LogRecord {
        time_unix_nano: record.time().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
        severity_number: severity.into(),
        severity_text: name.to_owned(),
        body: Some(AnyValue { value: Some(text(String::from_utf8_lossy(&entry.line).trim_end())) }),
        attributes: [seq].into_iter().chain(attributes).collect(),
        ..LogRecord::default()
    })
}

/// Returns a UUID of version 5. It outlasts restarts, since receivers index by it. The node's name tells cloned
/// machines apart, and the machine's id tells apart nodes of one name in two clusters.
fn instance_id(machine: &str, node: &str) -> String {
    let name = [&INSTANCE_NAMESPACE.to_be_bytes(), machine.as_bytes(), b"/", node.as_bytes()].concat();
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, &name);
    let bits = u128::from_be_bytes(hash.as_ref().first_chunk().copied().unwrap_or_default());
    let (version, variant) = (0x5 << 76, 0b10 << 62);
    let mut id = format!("{:032x}", bits & !(0xf << 76 | 0b11 << 62) | version | variant);
    [20, 16, 12, 8].into_iter().for_each(|place| id.insert(place, '-'));
    id
}

pub fn encode(node: &str, batch: &[Entry]) -> Vec<u8> {
    let machine = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
    let attributes = [
        ("service.name", "allocguard"),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", &instance_id(machine.trim(), node)),
        ("host.name", node),
    ];
    let attributes = attributes.map(|(key, value)| attribute(key, text(value))).into();
    let logs = ResourceLogs {
        resource: Some(Resource { attributes, ..Resource::default() }),
        scope_logs: vec![ScopeLogs {
            log_records: batch.iter().filter_map(log).collect(),
            ..ScopeLogs::default()
        }],
        ..ResourceLogs::default()
    };
    ExportLogsServiceRequest { resource_logs: vec![logs] }.encode_to_vec()
}

/// How many records the receiver has turned down for good.
pub fn rejected(reply: &[u8]) -> u64 {
    let partial = ExportLogsServiceResponse::decode(reply).ok().and_then(|reply| reply.partial_success);
    partial.and_then(|partial| partial.rejected_log_records.try_into().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    /// Python's `uuid.uuid5` gave the expected value.
    #[test]
    fn an_instance_id_is_a_uuid_of_version_5() {
        assert_eq!(super::instance_id("0123", "node-1"), "94514767-257a-5e76-bdf1-4bf77186c01f");
    }
}
