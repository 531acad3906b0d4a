//! What a receiver can sort and filter records by, without parsing them.

use crate::audit::Stored;

/// The name under which journald and syslog file the records.
pub const IDENTIFIER: &str = "allocguard";
const FIELDS: [&str; 8] = ["type", "id", "rule", "state", "action", "event", "workload.name", "other.name"];

/// Each has syslog's number.
#[derive(Clone, Copy)]
pub enum Level {
    Error = 3,
    Warning = 4,
    Info = 6,
}

impl Level {
    pub fn of(record: &Stored) -> Self {
        match (record.text("type"), record.text("state"), record.text("severity")) {
            (_, "open", "critical") => Self::Error,
            (_, "open", "warning") | ("gap", ..) => Self::Warning,
            _ => Self::Info,
        }
    }
}

/// Returns the path and the value of each such field that the record has.
pub fn fields(record: &Stored) -> impl Iterator<Item = (&'static str, &str)> {
    FIELDS.into_iter().map(|path| (path, record.text(path))).filter(|(_, value)| !value.is_empty())
}
