//! Every record, on disk. The agent only queues them, so a slow, full or read-only disk never holds it up.

mod reader;
mod recovery;
mod search;
mod segments;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;

pub use self::reader::Reader;
use self::recovery::{Open, check_format, note_finding, recover};
pub use self::search::{newest_first, oldest, seq_before};
pub use self::segments::{Entry, Limits, Series};
use self::writer::Writer;
use super::losses::{Losses, Stage};
use crate::host::files::make_folder;
use crate::text;

pub const FOLDER: &str = "journal";
/// How much of each series waits in memory before the oldest record is lost.
const QUEUE_BYTES: usize = 2 << 20;
const FLUSH_LIMIT: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    bytes: usize,
}

impl Queue {
    fn pop_if(&mut self, is_due: impl Fn(&Entry, usize) -> bool) -> Option<Entry> {
        let entry = self.entries.pop_front_if(|entry| is_due(entry, self.bytes))?;
        self.bytes -= entry.line.len();
        Some(entry)
    }
}

struct State {
    /// Each series has a queue of its own, so a flood of events cannot push findings out.
    queues: [Queue; 2],
    newest: u64,
    durable: u64,
    /// The series that is being written, up to which `seq`, and how many of those the queue has dropped.
    run: Option<(Series, u64, u64)>,
    failure: Option<String>,
    /// The newest `seq` at the last failed write, and once the disk has taken that, the newest at that moment.
    backlog_end: u64,
    open: Open,
    limits: Limits,
    is_stopping: bool,
}

impl State {
    fn is_empty(&self) -> bool {
        self.queues.iter().all(|queue| queue.entries.is_empty())
    }

    /// The oldest records, for as long as they are of one series and fit in a part of a file.
    fn begin_run(&mut self) -> Option<(Series, Vec<Entry>)> {
        let [events, findings] = &self.queues;
        let oldest = |queue: &Queue| queue.entries.front().map_or(u64::MAX, |entry| entry.seq);
        let (series, own, other) = match oldest(events) < oldest(findings) {
            true => (Series::Events, events, findings),
            false => (Series::Findings, findings, events),
        };
        let mut bytes = 0;
        let fits = |entry: &&Entry| {
            let has_room = bytes <= self.limits.segment_bytes() / 4;
            bytes += entry.line.len() as u64;
            has_room && entry.seq < oldest(other)
        };
        let run: Vec<_> = own.entries.iter().take_while(fits).cloned().collect();
        self.run = Some((series, run.last()?.seq, 0));
        Some((series, run))
    }

    /// A record that is not on disk is shown only if it came during a failure, so that a follower has what the journal has.
    fn readable(&self) -> u64 {
        if self.failure.is_some() { self.newest } else { self.durable.max(self.backlog_end) }
    }
}

struct Shared {
    folder: PathBuf,
    state: Mutex<State>,
    wake: Condvar,
    readable: watch::Sender<u64>,
    losses: Losses,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn announce(&self, state: &State) {
        self.readable
            .send_if_modified(|known| std::mem::replace(known, state.readable()) != state.readable());
    }

    fn end_run(&self, result: Result<()>) {
        let mut state = self.state();
        let Some((series, last, dropped)) = state.run.take() else { return };
        match result {
            Ok(()) => {
                if let Some(queue) = state.queues.get_mut(series as usize) {
                    while queue.pop_if(|entry, _| entry.seq <= last).is_some() {}
                }
                state.durable = last;
                // On a full disk a short run can still fit in a file's last block, which is no recovery.
                if last >= state.backlog_end && state.failure.take().is_some() {
                    state.backlog_end = state.newest;
                }
            }
            Err(error) => {
                self.losses.add(Stage::Journal, dropped);
                (state.failure, state.backlog_end) = (Some(format!("{error:#}")), state.newest);
            }
        }
        self.announce(&state);
    }
}

#[derive(Clone)]
pub struct Journal(Arc<Shared>);

/// What the journal held at the start, and a way to wait for its thread.
pub struct Opened {
    pub last_seq: u64,
    pub is_torn: bool,
    finished: mpsc::Receiver<()>,
}

pub fn folder(state_dir: &Path) -> PathBuf {
    state_dir.join(FOLDER)
}

/// Reads the journal from the disk, for when no agent runs.
pub fn read(state_dir: &Path, series: &[Series], after: u64) -> Result<Reader> {
    let folder = folder(state_dir);
    Series::Findings
        .segments(&folder)
        .with_context(|| format!("cannot read the journal in {}", folder.display()))?;
    check_format(&folder)?;
    Ok(Reader::new(&folder, series, after))
}

pub fn open_findings(state_dir: &Path) -> Vec<Entry> {
    recover(&folder(state_dir)).open.into_values().collect()
}

/// Changes a small file beside the journal's own without taking new room, and syncs it.
pub fn overwrite(state_dir: &Path, name: &str, content: &[u8]) -> Result<()> {
    let folder = folder(state_dir);
    make_folder(&folder)?;
    check_format(&folder)?;
    let file = File::options().write(true).create(true).truncate(false).open(folder.join(name))?;
    file.write_all_at(content, 0).and_then(|()| file.sync_data())?;
    Ok(File::open(folder)?.sync_all()?)
}

/// How many of the numbers after `seq` the journal has a record of, or counts in a gap.
pub fn accounted_after(state_dir: &Path, seq: u64) -> u64 {
    let Ok(mut reader) = read(state_dir, &Series::BOTH, seq) else { return 0 };
    std::iter::from_fn(|| reader.next(u64::MAX).ok()?).map(|entry| 1 + entry.holes().total()).sum()
}

impl Journal {
    pub fn open(state_dir: &Path, limits: Limits, losses: Losses) -> Result<(Self, Opened)> {
        let folder = folder(state_dir);
        let found = check_format(&folder).map(|()| recover(&folder)).unwrap_or_default();
        let last_seq = found.last_seq;
        let (queues, run, failure) = Default::default();
        let state = State {
            queues,
            newest: last_seq,
            durable: last_seq,
            run,
            failure,
            backlog_end: 0,
            open: found.open,
            limits,
            is_stopping: false,
        };
        let readable = watch::Sender::new(last_seq);
        let shared = Arc::new(Shared { folder, state: state.into(), wake: Condvar::new(), readable, losses });
        let (writer, (finish, finished)) = (Writer::new(shared.clone()), mpsc::channel());
        std::thread::Builder::new().name("journal".to_owned()).spawn(move || {
            writer.run();
            drop(finish);
        })?;
        Ok((Self(shared), Opened { last_seq, is_torn: found.is_torn, finished }))
    }

    pub fn append(&self, series: Series, entry: Entry) {
        let state = &mut *self.0.state();
        if series == Series::Findings {
            note_finding(&mut state.open, &entry);
        }
        let (was_idle, mut lost) = (state.is_empty(), 0);
        let Some(queue) = state.queues.get_mut(series as usize) else { return };
        (state.newest, queue.bytes) = (entry.seq, queue.bytes + entry.line.len());
        queue.entries.push_back(entry);
        while let Some(oldest) = queue.pop_if(|_, bytes| bytes > QUEUE_BYTES) {
            // A gap that is lost itself hands on what it counted.
            let count = 1 + oldest.holes().total();
            match &mut state.run {
                Some((own, last, dropped)) if *own == series && oldest.seq <= *last => *dropped += count,
                _ => lost += count,
            }
        }
        self.0.losses.add(Stage::Journal, lost);
        self.0.announce(state);
        if was_idle {
            self.0.wake.notify_one();
        }
    }

    pub fn set_limits(&self, limits: Limits) {
        self.0.state().limits = limits;
    }

    /// Why it cannot be written, if so.
    pub fn failure(&self) -> Option<String> {
        self.0.state().failure.as_deref().map(text::inert)
    }

    /// The records of the findings that are open.
    pub fn open_findings(&self) -> Vec<Entry> {
        self.0.state().open.values().cloned().collect()
    }

    /// The last `seq` on disk.
    pub fn written(&self) -> u64 {
        self.0.state().durable
    }

    pub fn newest(&self) -> u64 {
        self.0.state().newest
    }

    pub fn tail(&self, after: u64) -> Tail {
        self.tail_of(&Series::BOTH, after)
    }

    pub fn tail_of(&self, series: &'static [Series], after: u64) -> Tail {
        let reader = Reader::new(&self.0.folder, series, after);
        Tail { reader, series, readable: self.0.readable.subscribe(), shared: self.0.clone() }
    }

    /// Gives the disk a moment to take what is queued.
    pub fn finish(&self, opened: &Opened) {
        self.0.state().is_stopping = true;
        self.0.wake.notify_one();
        let _ = opened.finished.recv_timeout(FLUSH_LIMIT);
    }
}

/// Follows the journal of a running agent.
pub struct Tail {
    shared: Arc<Shared>,
    reader: Reader,
    series: &'static [Series],
    readable: watch::Receiver<u64>,
}

impl Tail {
    /// Empty if there is no more for now.
    pub fn take(&mut self, most_bytes: usize) -> Vec<Entry> {
        self.readable.mark_unchanged();
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < most_bytes {
            let Some(entry) = self.next() else { break };
            bytes += entry.line.len();
            batch.push(entry);
        }
        batch
    }

    fn next(&mut self) -> Option<Entry> {
        let after = self.reader.after;
        let (durable, queued) = {
            let state = self.shared.state();
            let first = |queue: &Queue| {
                queue.entries.get(queue.entries.partition_point(|entry| entry.seq <= after)).cloned()
            };
            let queued = (self.series.iter())
                .filter_map(|series| state.queues.get(*series as usize))
                .filter_map(first)
                .filter(|entry| entry.seq <= state.readable())
                .min_by_key(|entry| entry.seq);
            (state.durable, queued)
        };
        let stored = if after < durable { self.reader.next(durable).ok().flatten() } else { None };
        stored.or(queued).inspect(|entry| self.reader.after = entry.seq)
    }

    /// Returns once there may be more.
    pub async fn wait(&mut self) {
        let _ = self.readable.changed().await;
    }

    /// Returns once the records up to this `seq` can be read.
    pub async fn reach(&self, seq: u64) {
        let _ = self.readable.clone().wait_for(|readable| *readable >= seq).await;
    }
}
