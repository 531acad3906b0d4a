//! Lines on standard output or standard error. A reader that stalls misses some, and never stalls the agent.

use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::journal::Series;
use super::losses::{Losses, Stage};

const QUEUE_LENGTH: usize = 4096;
/// Room beyond that, which events may not take.
const RESERVE: usize = 1024;
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

pub struct Stream {
    queue: Sender<Vec<Arc<[u8]>>>,
    waiting: Arc<AtomicUsize>,
    finished: Mutex<Receiver<()>>,
}

impl Stream {
    pub fn start(mut output: impl Write + Send + 'static, losses: Losses) -> io::Result<Self> {
        let ((queue, lines), (finish, finished)) = (mpsc::channel::<Vec<Arc<[u8]>>>(), mpsc::channel());
        let stream = Self { queue, waiting: Arc::default(), finished: finished.into() };
        let waiting = stream.waiting.clone();
        thread::Builder::new().name("records".to_owned()).spawn(move || {
            while let Ok(first) = lines.recv() {
                for line in [first].into_iter().chain(lines.try_iter()).flatten() {
                    // If the reader has gone there is nobody to tell, and guarding goes on.
                    let is_lost =
                        output.write_all(&line).is_err_and(|error| error.kind() != ErrorKind::BrokenPipe);
                    losses.add(Stage::Stdout, is_lost.into());
                    waiting.fetch_sub(1, Ordering::Relaxed);
                }
                // What a flush fails on stays in the buffer, and goes out with the next one.
                let _ = output.flush();
            }
            drop(finish);
        })?;
        Ok(stream)
    }

    pub fn has_room(&self, series: Series) -> bool {
        self.waiting.load(Ordering::Relaxed)
            < QUEUE_LENGTH + if series == Series::Events { 0 } else { RESERVE }
    }

    /// Returns how many found no room. They go together, since waking the thread costs more than a line.
    pub fn send(&self, mut lines: Vec<(Series, Arc<[u8]>)>) -> u64 {
        let offered = lines.len();
        lines.retain(|(series, _)| {
            let has_room = self.has_room(*series);
            self.waiting.fetch_add(has_room.into(), Ordering::Relaxed);
            has_room
        });
        let lost = offered - lines.len();
        if !lines.is_empty() {
            let _ = self.queue.send(lines.into_iter().map(|(_, line)| line).collect());
        }
        lost as u64
    }

    /// Gives the reader a moment to take what is queued.
    pub fn finish(self) {
        drop(self.queue);
        let _ = self.finished.lock().map(|finished| finished.recv_timeout(FLUSH_LIMIT));
    }
}

/// The agent's log, which may share a pipe with its records.
#[derive(Clone)]
pub struct Log(Arc<Stream>);

impl Log {
    pub fn start() -> io::Result<Self> {
        Ok(Self(Stream::start(io::stderr(), Losses::default())?.into()))
    }

    /// Gives the reader a moment to take what is queued.
    pub fn drain(&self) {
        let began = std::time::Instant::now();
        while self.0.waiting.load(Ordering::Relaxed) > 0 && began.elapsed() < FLUSH_LIMIT {
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.send(vec![(Series::Events, line.into())]);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_reader_misses_events_before_findings() {
        let (reader, writer) = io::pipe().unwrap();
        let stream = Stream::start(writer, Losses::default()).unwrap();
        let has_room = |series, line: &[u8]| stream.send(vec![(series, line.into())]) == 0;
        let sent = (0..3 * QUEUE_LENGTH).filter(|_| has_room(Series::Events, &[b'e'; 1000])).count();
        assert!(sent < 2 * QUEUE_LENGTH && has_room(Series::Findings, b"f"));
        drop(stream);
        assert_eq!(io::read_to_string(reader).unwrap(), "e".repeat(1000 * sent) + "f");
    }
}
