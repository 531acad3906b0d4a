//! Records as OTLP logs. Only the fields that are sent are declared.

use std::time::UNIX_EPOCH;

use prost::Message;

use crate::audit::Stored;
use crate::audit::journal::Entry;

/// The fields of a record that also become attributes, under `allocguard.`.
const ATTRIBUTES: [&str; 8] =
    ["type", "id", "rule", "state", "action", "event", "workload.name", "other.name"];

#[derive(Message)]
struct Request {
    #[prost(message, repeated, tag = "1")]
    resources: Vec<ResourceLogs>,
}

#[derive(Message)]
struct ResourceLogs {
    #[prost(message, optional, tag = "1")]
    resource: Option<Resource>,
    #[prost(message, repeated, tag = "2")]
    scopes: Vec<ScopeLogs>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct ScopeLogs {
    #[prost(message, repeated, tag = "2")]
    logs: Vec<Log>,
}

#[derive(Message)]
struct Log {
    #[prost(fixed64, tag = "1")]
    nanos: u64,
    #[prost(int32, tag = "2")]
    severity: i32,
    #[prost(string, tag = "3")]
    severity_text: String,
    #[prost(message, optional, tag = "5")]
    body: Option<Any>,
    #[prost(message, repeated, tag = "6")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct Attribute {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, optional, tag = "2")]
    value: Option<Any>,
}

/// One of the two is set.
#[derive(Message)]
struct Any {
    #[prost(string, optional, tag = "1")]
    text: Option<String>,
    #[prost(int64, optional, tag = "3")]
    number: Option<i64>,
}

#[derive(Message)]
struct Reply {
    #[prost(message, optional, tag = "1")]
    partial_success: Option<Rejected>,
}

#[derive(Message)]
struct Rejected {
    #[prost(uint64, tag = "1")]
    count: u64,
}

fn text(text: &str) -> Option<Any> {
    Some(Any { text: Some(text.to_owned()), number: None })
}

fn log(entry: &Entry) -> Option<Log> {
    let record = Stored::parse(&entry.line)?;
    let (severity, name) = match (record.text("type"), record.text("state"), record.text("severity")) {
        (_, "open", "critical") => (17, "ERROR"),
        (_, "open", "warning") | ("gap", ..) => (13, "WARN"),
        _ => (9, "INFO"),
    };
    let seq = Attribute {
        key: "allocguard.seq".to_owned(),
        value: Some(Any { text: None, number: entry.seq.try_into().ok() }),
    };
    let given = ATTRIBUTES.into_iter().filter(|path| !record.text(path).is_empty());
    let attributes =
        given.map(|path| Attribute { key: format!("allocguard.{path}"), value: text(record.text(path)) });
    Some(Log {
        nanos: record.time().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
        severity,
        severity_text: name.to_owned(),
        body: text(String::from_utf8_lossy(&entry.line).trim_end()),
        attributes: [seq].into_iter().chain(attributes).collect(),
    })
}

pub fn encode(node: &str, batch: &[Entry]) -> Vec<u8> {
    let attributes =
        [("service.name", "allocguard"), ("service.version", env!("CARGO_PKG_VERSION")), ("host.name", node)];
    let attributes =
        attributes.map(|(key, value)| Attribute { key: key.to_owned(), value: text(value) }).into();
    let scopes = vec![ScopeLogs { logs: batch.iter().filter_map(log).collect() }];
    Request { resources: vec![ResourceLogs { resource: Some(Resource { attributes }), scopes }] }
        .encode_to_vec()
}

/// How many records the receiver has turned down for good.
pub fn rejected(reply: &[u8]) -> u64 {
    Reply::decode(reply).ok().and_then(|reply| reply.partial_success).map_or(0, |rejected| rejected.count)
}
