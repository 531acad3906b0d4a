//! Records on standard output. A reader that stalls misses records, and never stalls the agent.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use super::journal::Series;

const QUEUE_LENGTH: usize = 4096;
/// Room beyond that, which events may not take.
const RESERVE: usize = 1024;
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

pub struct Stream {
    queue: Sender<Arc<[u8]>>,
    waiting: Arc<AtomicUsize>,
    finished: Receiver<()>,
}

impl Stream {
    pub fn start(output: impl Write + Send + 'static) -> io::Result<Self> {
        let ((queue, lines), (finish, finished)) = (mpsc::channel::<Arc<[u8]>>(), mpsc::channel());
        let stream = Self { queue, waiting: Arc::default(), finished };
        let waiting = stream.waiting.clone();
        thread::Builder::new().name("records".to_owned()).spawn(move || {
            let mut output = BufWriter::new(output);
            while let Ok(first) = lines.recv() {
                for line in [first].into_iter().chain(lines.try_iter()) {
                    // If the reader has gone there is nobody to tell, and guarding goes on.
                    let _ = output.write_all(&line);
                    waiting.fetch_sub(1, Ordering::Relaxed);
                }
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

    /// Returns whether there was room.
    pub fn send(&self, series: Series, line: &Arc<[u8]>) -> bool {
        let has_room = self.has_room(series);
        if has_room {
            self.waiting.fetch_add(1, Ordering::Relaxed);
            let _ = self.queue.send(line.clone());
        }
        has_room
    }

    /// Gives the reader a moment to take what is queued.
    pub fn finish(self) {
        drop(self.queue);
        let _ = self.finished.recv_timeout(FLUSH_LIMIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_reader_misses_events_before_findings() {
        let (reader, writer) = io::pipe().unwrap();
        let stream = Stream::start(writer).unwrap();
        let event = [b'e'; 1000].as_slice().into();
        let sent = (0..3 * QUEUE_LENGTH).filter(|_| stream.send(Series::Events, &event)).count();
        assert!(sent < 2 * QUEUE_LENGTH && stream.send(Series::Findings, &b"f".as_slice().into()));
        drop(stream);
        assert_eq!(io::read_to_string(reader).unwrap(), "e".repeat(1000 * sent) + "f");
    }
}
