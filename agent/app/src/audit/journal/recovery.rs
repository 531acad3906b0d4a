//! Opening the journal, whatever became of the last run.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::segments::{Entry, Series};

pub const FORMAT: &str = "1";
/// The findings that were open when a file was last deleted, which may have had their records.
pub const OPEN_FILE: &str = "open.jsonl";

/// The last record of each open finding, by the finding's id.
pub type Open = BTreeMap<String, Entry>;

#[derive(Default)]
pub struct Recovered {
    pub last_seq: u64,
    pub is_torn: bool,
    pub open: Open,
}

/// A folder with no word on its format has no records either.
pub fn check_format(folder: &Path) -> Result<()> {
    let path = folder.join("format");
    match crate::text::read_typed(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        read => {
            let (found, _) = read.with_context(|| format!("cannot read {}", path.display()))?;
            let found = found.trim();
            ensure!(
                [FORMAT, ""].contains(&found),
                "{} says {found:?}, and this release knows only format {FORMAT}",
                path.display()
            );
            Ok(())
        }
    }
}

/// Each line, as a record if it is a whole one.
fn lines(path: &Path) -> impl Iterator<Item = Option<Entry>> + use<> {
    let mut file = fs::metadata(path)
        .is_ok_and(|found| found.is_file())
        .then(|| File::open(path).ok())
        .flatten()
        .map(BufReader::new);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        (file.as_mut()?.read_until(b'\n', &mut line).ok()? > 0).then(|| Entry::parse(&line))
    })
}

pub fn note_finding(open: &mut Open, entry: &Entry) {
    #[derive(Deserialize)]
    struct Marked {
        id: String,
        state: String,
    }
    match serde_json::from_slice(&entry.line) {
        Ok(Marked { id, state }) if state == "open" => open.insert(id, entry.clone()),
        Ok(Marked { id, .. }) => open.remove(&id),
        Err(_) => None,
    };
}

pub fn recover(folder: &Path) -> Recovered {
    let (mut recovered, mut torn_after) = (Recovered::default(), None);
    lines(&folder.join(OPEN_FILE)).flatten().for_each(|entry| note_finding(&mut recovered.open, &entry));
    for series in Series::BOTH {
        let segments = series.segments(folder).unwrap_or_default();
        let wanted = if series == Series::Findings { segments.len() } else { 1 };
        for first in segments.iter().rev().take(wanted).rev() {
            let (mut last, mut is_torn) = (first.saturating_sub(1), false);
            for entry in lines(&series.path(folder, *first)) {
                is_torn = entry.is_none();
                let Some(entry) = entry else { continue };
                last = last.max(entry.seq);
                if series == Series::Findings {
                    note_finding(&mut recovered.open, &entry);
                }
            }
            recovered.last_seq = recovered.last_seq.max(last);
            torn_after = torn_after.max(is_torn.then_some((last, series as u8, *first)));
        }
    }
    // Each run begins with a new file of findings, so an older tear has been reported.
    let began = Series::Findings.segments(folder).unwrap_or_default().pop().unwrap_or(0);
    recovered.is_torn = torn_after.is_some_and(|(last, series, first)| {
        began <= last || (series, first) == (Series::Findings as u8, began)
    });
    recovered
}
