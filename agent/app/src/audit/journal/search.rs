//! Finding a place in the journal without reading all that comes before it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::{Duration, SystemTime};

use itertools::Itertools;

use super::segments::{Entry, Series};
use super::{folder, read};
use crate::text::date;

/// A file's date comes from a coarser clock than a record's.
const DATE_SLACK: Duration = Duration::from_secs(2);

/// A `seq` up to which all records are older than `since`.
pub fn seq_before(state_dir: &Path, since: SystemTime) -> u64 {
    let (folder, since) = (folder(state_dir), since.checked_sub(DATE_SLACK).unwrap_or(since));
    // Dates in this form sort as text.
    let date = date(since);
    let is_recent = |line: &Vec<u8>| {
        let key = br#""time":""#;
        memchr::memmem::find(line, key).and_then(|at| line.get(at + key.len()..)) >= Some(date.as_bytes())
    };
    let (mut first_recent, mut newest_file) = (None::<u64>, 0);
    for series in Series::BOTH {
        let segments = series.segments(&folder).unwrap_or_default();
        newest_file = newest_file.max(segments.last().copied().unwrap_or(0));
        let files = segments.iter().filter_map(|first| File::open(series.path(&folder, *first)).ok());
        let is_old =
            |file: &File| file.metadata().and_then(|own| own.modified()).is_ok_and(|date| date < since);
        let lines = files
            .filter(|file| !is_old(file))
            .flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
        let first = lines.filter(is_recent).find_map(|line| Entry::parse(&[&line[..], b"\n"].concat()));
        first_recent = first_recent.into_iter().chain(first.map(|entry| entry.seq)).min();
    }
    first_recent.unwrap_or(newest_file).saturating_sub(1)
}

pub fn oldest(state_dir: &Path, series: Series) -> Option<Entry> {
    read(state_dir, &[series], 0).ok()?.next(u64::MAX).ok()?
}

/// The records among `seqs` that have this `text`. No further file is read after `most_bytes`.
pub fn newest_first(
    state_dir: &Path,
    series: Series,
    seqs: RangeInclusive<u64>,
    most_bytes: u64,
    text: &str,
) -> impl Iterator<Item = Entry> {
    let (folder, finder, mut bytes) = (folder(state_dir), memchr::memmem::Finder::new(text), 0);
    let (from, until) = (*seqs.start(), *seqs.end());
    let segments = series.segments(&folder).unwrap_or_default().into_iter().rev();
    let segments =
        segments.filter(move |first| *first <= until).take_while_inclusive(move |first| from < *first);
    let contents = segments.map_while(move |first| {
        let content =
            (bytes < most_bytes).then(|| fs::read(series.path(&folder, first)).unwrap_or_default())?;
        bytes += content.len() as u64;
        Some(content)
    });
    let entries = contents.flat_map(move |content| {
        let (finder, mut end) = (finder.clone(), content.len());
        std::iter::from_fn(move || {
            let start = memchr::memrchr(b'\n', content.get(..end.checked_sub(1)?)?).map_or(0, |at| at + 1);
            let line = content.get(start..std::mem::replace(&mut end, start))?;
            Some(finder.find(line).and_then(|_| Entry::parse(line)))
        })
    });
    entries.flatten().filter(move |entry| seqs.contains(&entry.seq))
}
