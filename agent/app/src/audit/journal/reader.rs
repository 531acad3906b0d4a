//! Reading the journal in the order of `seq`, also while it grows.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use super::segments::{Entry, Series};

struct Cursor {
    series: Series,
    /// The open file, with its first `seq`.
    file: Option<(u64, BufReader<File>)>,
    /// A line that has no end yet.
    partial: Vec<u8>,
    head: Option<Entry>,
}

impl Cursor {
    fn read_line(&mut self, after: u64) -> io::Result<bool> {
        let Some((_, file)) = &mut self.file else { return Ok(false) };
        file.read_until(b'\n', &mut self.partial)?;
        if !self.partial.ends_with(b"\n") {
            return Ok(false);
        }
        self.head = Entry::parse(&self.partial).filter(|entry| entry.seq > after);
        self.partial.clear();
        Ok(true)
    }

    fn fill(&mut self, folder: &Path, after: u64, until: u64) -> io::Result<()> {
        self.head.take_if(|head| head.seq <= after);
        while self.head.is_none() {
            if self.read_line(after)? {
                continue;
            }
            let current = self.file.as_ref().map(|(first, _)| *first);
            let mut later = self.series.segments(folder)?;
            later.retain(|first| Some(*first) > current && *first <= until);
            let Some(&next) = later.iter().rfind(|first| **first <= after).or(later.first()) else { break };
            // The file was finished before the next began, but perhaps after the read above.
            if self.read_line(after)? {
                continue;
            }
            match File::open(self.series.path(folder, next)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                opened => (self.file, self.partial) = (Some((next, BufReader::new(opened?))), Vec::new()),
            }
        }
        Ok(())
    }
}

pub struct Reader {
    folder: PathBuf,
    cursors: Vec<Cursor>,
    /// The last `seq` that was handed out.
    pub after: u64,
}

impl Reader {
    pub fn new(folder: &Path, series: &[Series], after: u64) -> Self {
        let cursor =
            |series: &Series| Cursor { series: *series, file: None, partial: Vec::new(), head: None };
        Self { folder: folder.to_owned(), cursors: series.iter().map(cursor).collect(), after }
    }

    /// `None` if there is no more for now. Records up to `until` must have been written already.
    pub fn next(&mut self, until: u64) -> io::Result<Option<Entry>> {
        let Self { folder, cursors, after } = self;
        let is_next =
            |cursor: &Cursor| cursor.head.as_ref().is_some_and(|head| Some(head.seq) == after.checked_add(1));
        // A series with nothing new costs a look at the folder, so the one that gave the last record goes first.
        // The second pass finds what was written to one series before the record that the other has shown.
        for index in (0..cursors.len()).cycle().take(2 * cursors.len()) {
            if cursors.iter().any(is_next) {
                break;
            }
            cursors.get_mut(index).map_or(Ok(()), |cursor| cursor.fill(folder, *after, until))?;
        }
        cursors.sort_by_key(|cursor| {
            cursor.head.as_ref().filter(|head| head.seq > *after).map_or(u64::MAX, |head| head.seq)
        });
        let entry = cursors.first_mut().and_then(|cursor| cursor.head.take_if(|head| head.seq <= until));
        *after = entry.as_ref().map_or(*after, |entry| entry.seq);
        Ok(entry)
    }
}
