//! Records on standard output. A reader that stalls loses records, which are counted, and never stalls the agent.

use std::io::{self, BufWriter, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, SystemTime};

use super::record::{Body, Record, SCHEMA};

const QUEUE_LENGTH: usize = 4096;
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

pub struct Stream {
    node: String,
    seq: u64,
    queue: SyncSender<Vec<u8>>,
    finished: Receiver<()>,
    unreported_losses: u64,
}

impl Stream {
    pub fn start(node: String, output: impl Write + Send + 'static) -> io::Result<Self> {
        let (queue, lines) = mpsc::sync_channel::<Vec<u8>>(QUEUE_LENGTH);
        let (finish, finished) = mpsc::channel();
        thread::Builder::new().name("records".to_owned()).spawn(move || {
            let mut output = BufWriter::new(output);
            while let Ok(first) = lines.recv() {
                // If the reader has gone there is nobody to tell, and guarding goes on.
                let _ =
                    [first].into_iter().chain(lines.try_iter()).try_for_each(|line| output.write_all(&line));
                let _ = output.flush();
            }
            let _ = finish.send(());
        })?;
        Ok(Self { node, seq: 0, queue, finished, unreported_losses: 0 })
    }

    /// Returns whether there was room.
    pub fn send(&mut self, body: &Body) -> bool {
        let sent = self.report_losses() && self.try_send(body);
        self.unreported_losses += u64::from(!sent);
        sent
    }

    /// Returns whether nothing is left to report.
    pub fn report_losses(&mut self) -> bool {
        if self.unreported_losses > 0 && self.try_send(&Body::gap("stdout", self.unreported_losses)) {
            self.unreported_losses = 0;
        }
        self.unreported_losses == 0
    }

    fn try_send(&mut self, body: &Body) -> bool {
        let time =
            humantime::format_rfc3339_micros(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string();
        let record = Record { schema: SCHEMA, seq: self.seq + 1, time, node: &self.node, body };
        let sent = serde_json::to_vec(&record).is_ok_and(|mut line| {
            line.push(b'\n');
            self.queue.try_send(line).is_ok()
        });
        self.seq += u64::from(sent);
        sent
    }

    /// Gives the reader a moment to take what is queued.
    pub fn finish(self) {
        drop(self.queue);
        let _ = self.finished.recv_timeout(FLUSH_LIMIT);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use serde_json::Value;

    use super::*;

    #[test]
    fn a_stalled_reader_loses_records_and_is_told_how_many() {
        let (reader, writer) = io::pipe().unwrap();
        let mut stream = Stream::start("n".into(), writer).unwrap();
        let total = 3 * QUEUE_LENGTH;
        let sent = (0..total).filter(|_| stream.send(&Body::gap("kernel", 1))).count();
        assert!(sent < total);
        let lines = thread::spawn(|| {
            BufReader::new(reader).lines().map(|line| line.unwrap().parse().unwrap()).collect::<Vec<Value>>()
        });
        while !stream.report_losses() {
            thread::yield_now();
        }
        drop(stream);
        let records = lines.join().unwrap();
        assert!(records.iter().zip(1..).all(|(record, seq)| record["seq"] == seq));
        assert_eq!(records.iter().map(|record| record["count"].as_u64().unwrap()).sum::<u64>(), total as u64);
    }
}
