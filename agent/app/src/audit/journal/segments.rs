//! The journal's files. Each holds lines of one series, and is named after its first `seq`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

/// A small file takes a whole block.
const LEAST_BYTES: u64 = 4096;

/// Events have files and a share of their own, so that no flood of them pushes out anything else.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Series {
    Events,
    Findings,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub bytes: u64,
    pub age: Duration,
}

/// One record, with its line end.
#[derive(Clone, Debug)]
pub struct Entry {
    pub seq: u64,
    pub line: Arc<[u8]>,
}

/// The numbers that one `gap` of the journal accounts for.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Holes {
    count: u64,
    pub skipped: u64,
}

impl Holes {
    pub fn total(&self) -> u64 {
        self.count.saturating_add(self.skipped)
    }
}

impl Entry {
    /// Whether its line has this text. A value has no bare quotes, so `"key":` can only be a key.
    pub fn has(&self, text: &str) -> bool {
        memchr::memmem::find(&self.line, text.as_bytes()).is_some()
    }

    pub fn holes(&self) -> Holes {
        self.has(r#""stage":"journal""#)
            .then(|| serde_json::from_slice(&self.line).ok())
            .flatten()
            .unwrap_or_default()
    }

    /// Their lines, one after the other.
    pub fn join<'a>(entries: impl IntoIterator<Item = &'a Self>) -> Vec<u8> {
        entries.into_iter().map(|entry| &*entry.line).collect::<Vec<_>>().concat()
    }

    /// `None` for a line that is torn or damaged.
    pub fn parse(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Numbered {
            seq: u64,
        }
        let Numbered { seq } = serde_json::from_str(str::from_utf8(line).ok()?.strip_suffix('\n')?).ok()?;
        Some(Self { seq, line: line.into() })
    }
}

impl Limits {
    pub fn segment_bytes(self) -> u64 {
        self.bytes / 32
    }

    pub fn segment_age(self) -> Duration {
        self.age / 16
    }
}

impl Series {
    pub const BOTH: [Self; 2] = [Self::Events, Self::Findings];

    /// Both, or else the one without the events.
    pub fn with_events_if(are_wanted: bool) -> &'static [Self] {
        if are_wanted { &Self::BOTH } else { &[Self::Findings] }
    }

    fn prefix(self) -> &'static str {
        if self == Self::Events { "events-" } else { "findings-" }
    }

    pub fn path(self, folder: &Path, first: u64) -> PathBuf {
        folder.join(format!("{}{first:020}.jsonl", self.prefix()))
    }

    /// The first `seq` of each file, in order.
    pub fn segments(self, folder: &Path) -> io::Result<Vec<u64>> {
        let files = fs::read_dir(folder)?
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        let first = |name: &str| name.strip_prefix(self.prefix())?.strip_suffix(".jsonl")?.parse().ok();
        let mut found: Vec<_> = files.filter_map(|entry| first(entry.file_name().to_str()?)).collect();
        found.sort_unstable();
        Ok(found)
    }

    /// The files past the limits, with room left for the newest to fill. That one stays: it knows the last `seq`.
    pub fn expired(self, folder: &Path, limits: Limits) -> Vec<PathBuf> {
        let share = if self == Self::Events { limits.bytes / 4 * 3 } else { limits.bytes / 4 };
        let mut used = limits.segment_bytes();
        let newest_first = self.segments(folder).unwrap_or_default().into_iter().rev();
        let older = newest_first.skip(1).map(|first| self.path(folder, first));
        let is_kept = |path: &PathBuf| {
            let Ok(file) = fs::metadata(path) else { return true };
            used += file.len().max(LEAST_BYTES);
            used <= share
                && file
                    .modified()
                    .ok()
                    .and_then(|date| date.elapsed().ok())
                    .is_none_or(|age| age < limits.age)
        };
        older.skip_while(is_kept).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_journal_lines() {
        let sample = br#"{"schema":1,"seq":7,"time":"2026-01-01T00:00:00.000000Z","type":"finding","id":"a","state":"open"}
"#;
        crate::fuzz::bytes(&[sample], |line| {
            Entry::parse(line).is_some() & crate::audit::Stored::parse(line).is_some()
        });
    }
}
