//! Records as OTLP logs.

use std::time::UNIX_EPOCH;

use opentelemetry_proto::tonic::collector::logs::v1::{ExportLogsServiceRequest, ExportLogsServiceResponse};
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;

use crate::audit::Stored;
use crate::audit::journal::Entry;

/// The fields of a record that also become attributes, under `allocguard.`.
const ATTRIBUTES: [&str; 8] =
    ["type", "id", "rule", "state", "action", "event", "workload.name", "other.name"];

fn text(text: &str) -> Value {
    Value::StringValue(text.to_owned())
}

fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue { key: key.to_owned(), value: Some(AnyValue { value: Some(value) }), ..KeyValue::default() }
}

fn log(entry: &Entry) -> Option<LogRecord> {
    let record = Stored::parse(&entry.line)?;
    let (severity, name) = match (record.text("type"), record.text("state"), record.text("severity")) {
        (_, "open", "critical") => (SeverityNumber::Error, "ERROR"),
        (_, "open", "warning") | ("gap", ..) => (SeverityNumber::Warn, "WARN"),
        _ => (SeverityNumber::Info, "INFO"),
    };
    let seq = attribute("allocguard.seq", Value::IntValue(entry.seq.cast_signed()));
    let given = ATTRIBUTES.into_iter().filter(|path| !record.text(path).is_empty());
    let attributes = given.map(|path| attribute(&format!("allocguard.{path}"), text(record.text(path))));
    Some(LogRecord {
        time_unix_nano: record.time().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
        severity_number: severity.into(),
        severity_text: name.to_owned(),
        body: Some(AnyValue { value: Some(text(String::from_utf8_lossy(&entry.line).trim_end())) }),
        attributes: [seq].into_iter().chain(attributes).collect(),
        ..LogRecord::default()
    })
}

pub fn encode(node: &str, batch: &[Entry]) -> Vec<u8> {
    let attributes =
        [("service.name", "allocguard"), ("service.version", env!("CARGO_PKG_VERSION")), ("host.name", node)];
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
