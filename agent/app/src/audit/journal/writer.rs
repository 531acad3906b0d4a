//! The thread that writes the journal. A run of one series is synced before the next is written, so whatever
//! survives a power cut has no hole.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use allocguard_core::model::Time;
use anyhow::{Context, Result};

use super::recovery::{FORMAT, OPEN_FILE, check_format};
use super::segments::{Entry, Limits, Series};
use super::{Shared, State};
use crate::host::clock;
use crate::host::files::{make_folder, replace_file};

/// Lets a burst share one sync.
const GATHER: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_IDLE: Duration = Duration::from_secs(3600);

struct Segment {
    file: File,
    path: PathBuf,
    bytes: u64,
    began: Time,
}

pub struct Writer {
    shared: Arc<Shared>,
    /// Keeps a second agent out.
    lock: Option<File>,
    segments: [Option<Segment>; 2],
}

impl Writer {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, lock: None, segments: [None, None] }
    }

    pub fn run(mut self) {
        loop {
            let state = self.shared.state();
            let (idle, is_idle) = (state.limits.segment_age().min(LONGEST_IDLE), |state: &mut State| {
                state.is_empty() && !state.is_stopping
            });
            let (state, waited) = self
                .shared
                .wake
                .wait_timeout_while(state, idle, is_idle)
                .unwrap_or_else(PoisonError::into_inner);
            let is_stopping = state.is_stopping;
            drop(state);
            if waited.timed_out() {
                self.prune();
                continue;
            }
            if !is_stopping {
                std::thread::sleep(GATHER);
            }
            let is_written = self.write_all();
            if is_stopping {
                return;
            }
            if !is_written {
                drop(
                    self.shared
                        .wake
                        .wait_timeout_while(self.shared.state(), RETRY, |state| !state.is_stopping),
                );
            }
        }
    }

    fn write_all(&mut self) -> bool {
        loop {
            let Some((series, run)) = self.shared.state().begin_run() else { return true };
            let result = self.write(series, &run);
            if result.is_err() {
                // Its end is in doubt, so nothing more is added to it.
                let abandoned = self.segments.get_mut(series as usize).and_then(Option::take);
                // Lines that did get through could later be counted as lost.
                abandoned.map(|own| {
                    if own.bytes == 0 { fs::remove_file(own.path) } else { own.file.set_len(own.bytes) }
                });
            }
            let is_written = result.is_ok();
            self.shared.end_run(result);
            if !is_written {
                return false;
            }
        }
    }

    fn write(&mut self, series: Series, run: &[Entry]) -> Result<()> {
        let limits = self.shared.state().limits;
        let bytes = Entry::join(run);
        let has_room = |segment: &Segment| {
            segment.bytes + bytes.len() as u64 <= limits.segment_bytes()
                && clock::now() < segment.began + limits.segment_age()
                && segment.file.metadata().is_ok_and(|file| file.nlink() > 0)
        };
        let current = self.segments.get_mut(series as usize).and_then(Option::take).filter(has_room);
        let segment = match current {
            Some(segment) => segment,
            None => self.begin_segment(series, run.first().map_or(0, |entry| entry.seq))?,
        };
        let segment = self.segments.get_mut(series as usize).context("no such series")?.insert(segment);
        let written = segment.file.write_all(&bytes).and_then(|()| segment.file.sync_data());
        written.with_context(|| format!("cannot write {}", segment.path.display()))?;
        segment.bytes += bytes.len() as u64;
        Ok(())
    }

    fn begin_segment(&mut self, series: Series, first: u64) -> Result<Segment> {
        let folder = &self.shared.folder;
        make_folder(folder)?;
        let directory = File::open(folder)?;
        if self.lock.as_ref().is_none_or(|held| held.metadata().is_ok_and(|found| found.nlink() == 0)) {
            check_format(folder)?;
            directory
                .try_lock()
                .ok()
                .with_context(|| format!("another agent writes to {}", folder.display()))?;
            if !folder.join("format").exists() {
                replace_file(&folder.join("format"), format!("{FORMAT}\n").as_bytes())?;
            }
            // An agent that was killed may have written its last run and not synced it.
            for series in Series::BOTH {
                if let Some(first) = series.segments(folder)?.last() {
                    let _ = File::open(series.path(folder, *first)).and_then(|file| file.sync_data());
                }
            }
            self.lock = Some(directory.try_clone()?);
        }
        // A file of this name can hold only what a torn write left.
        let path = series.path(folder, first);
        let file = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
        directory.sync_all()?;
        self.prune();
        Ok(Segment { file, path, bytes: 0, began: clock::now() })
    }

    fn prune(&self) {
        let (folder, limits): (_, Limits) = (&self.shared.folder, self.shared.state().limits);
        for series in Series::BOTH.into_iter().filter(|_| self.lock.is_some()) {
            let expired = series.expired(folder, limits);
            if series == Series::Findings && !expired.is_empty() {
                let open = Entry::join(self.shared.state().open.values());
                if replace_file(&folder.join(OPEN_FILE), &open).is_err() {
                    continue;
                }
            }
            expired.iter().rev().for_each(|path| drop(fs::remove_file(path)));
        }
    }
}
