//! One sink's task: what it sends next, what it tries again, and what it gives up.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::sleep;

use super::witnesses::Witnesses;
use super::{Answer, Progress, journald, post, syslog};
use crate::audit::Stored;
use crate::audit::journal::{Entry, Journal};
use crate::audit::losses::{Losses, Stage};
use crate::clients::backoff::Backoff;
use crate::clients::in_time;
use crate::host::files::{make_folder, replace_file};
use crate::settings::{Sink, SinkKind};
use crate::text;

const BATCH_BYTES: usize = 512 << 10;
/// A receiver for which a record of this size is too large takes none.
const SMALL_RECORD_BYTES: usize = 1024;
/// Lets a batch fill.
const LINGER: Duration = Duration::from_millis(500);
const ANSWER_TIME: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

pub struct Delivery {
    pub sink: Sink,
    pub node: String,
    pub journal: Journal,
    pub cursor_file: PathBuf,
    pub progress: watch::Sender<Progress>,
    pub losses: Losses,
    pub witnesses: Witnesses,
}

enum Outcome {
    Done { rejected: u64 },
    NeedsHalving,
}

fn is_a_sinks_gap(entry: &Entry) -> bool {
    Stored::parse(&entry.line)
        .is_some_and(|record| record.text("type") == "gap" && record.text("stage") == "sink")
}

impl Delivery {
    pub async fn run(mut self) {
        let cursor = self.progress.borrow().cursor;
        self.advance(cursor).await;
        let mut tail = self.journal.tail(cursor);
        loop {
            let batch = tail.take(BATCH_BYTES);
            if batch.is_empty() {
                tail.wait().await;
                sleep(LINGER).await;
                continue;
            }
            let mut parts = vec![&batch[..]];
            while let Some(part) = parts.pop() {
                let unsent = self.witnesses.leave_out(part);
                match self.deliver(&unsent).await {
                    Outcome::Done { rejected } => {
                        self.count_rejected(&unsent, rejected);
                        self.pass(part).await;
                    }
                    Outcome::NeedsHalving => {
                        let (first, second) = part.split_at(part.len() / 2);
                        parts.extend([second, first]);
                    }
                }
            }
        }
    }

    async fn send(&self, records: &[Entry]) -> Result<Answer> {
        let Self { sink, node, .. } = self;
        let sending = async {
            match sink.kind {
                SinkKind::Otlp | SinkKind::Webhook => post::send(sink, node, records).await,
                SinkKind::Journald => journald::send(sink, records).await,
                SinkKind::Syslog => syslog::send(sink, node, records).await,
            }
        };
        // On the heap, the state of a request takes memory only while there is one.
        Box::pin(in_time(sink.otel.timeout.unwrap_or(ANSWER_TIME), sending)).await
    }

    /// Tries for as long as the fault may be the receiver's.
    async fn deliver(&mut self, records: &[Entry]) -> Outcome {
        let Some(first) = records.first() else { return Outcome::Done { rejected: 0 } };
        let mut backoff = Backoff::default();
        loop {
            let answer = self.send(records).await;
            if !matches!(answer, Ok(Answer::Bad(_))) {
                self.witnesses.expire();
            }
            let (failure, wanted) = match answer {
                Ok(Answer::Taken { rejected }) => return Outcome::Done { rejected },
                Ok(Answer::TooLarge | Answer::Bad(_)) if records.len() > 1 => return Outcome::NeedsHalving,
                Ok(Answer::TooLarge) if first.line.len() > SMALL_RECORD_BYTES => {
                    return Outcome::Done { rejected: 1 };
                }
                Ok(Answer::TooLarge) => ("it takes nothing, however small".to_owned(), None),
                Ok(Answer::Bad(_)) if self.witnesses.speak_against(first.seq) => {
                    return Outcome::Done { rejected: 1 };
                }
                Ok(Answer::Bad(status)) => match self.find_witness(first.seq).await {
                    Ok(()) => continue,
                    Err(wanted) => (
                        format!("it answers {status} to record {}, and has taken no later one", first.seq),
                        wanted,
                    ),
                },
                Ok(Answer::Refused(status, wanted)) => (format!("it answers {status}"), wanted),
                Err(error) => (text::inert(&format!("{error:#}")), None),
            };
            if self.progress.borrow().failure.is_none() {
                tracing::warn!(
                    "cannot deliver to the sink {}, and will try again: {failure}",
                    self.sink.name()
                );
            }
            self.progress.send_modify(|progress| progress.failure = Some(failure));
            sleep(backoff.next(LONGEST_PAUSE).max(wanted.unwrap_or_default().min(LONGEST_RETRY_AFTER))).await;
        }
    }

    /// Offers later records until one is taken. The error has the pause that the receiver asks for, if any.
    async fn find_witness(&mut self, suspect: u64) -> Result<(), Option<Duration>> {
        for seq in self.witnesses.candidates(suspect, self.journal.newest()) {
            let Some(later) = self.journal.tail(seq - 1).take(1).pop() else { break };
            match self.send(std::slice::from_ref(&later)).await {
                Ok(Answer::Taken { rejected: 0 }) => {
                    self.witnesses.add(later.seq);
                    return Ok(());
                }
                Ok(Answer::Taken { .. } | Answer::TooLarge | Answer::Bad(_)) => {}
                Ok(Answer::Refused(_, wanted)) => return Err(wanted),
                Err(_) => break,
            }
        }
        Err(None)
    }

    /// A sink's own `gap` records are left out, or a receiver that rejects them would get one about the last for ever.
    fn count_rejected(&self, records: &[Entry], rejected: u64) {
        if rejected == 0 {
            return;
        }
        let countable = records.iter().filter(|entry| !is_a_sinks_gap(entry)).count() as u64;
        if rejected > countable {
            tracing::warn!("the sink {} has turned down a record of a sink's gap", self.sink.name());
        }
        self.losses.add(Stage::Sink(self.sink.name().to_owned()), rejected.min(countable));
    }

    /// Moves the cursor past this part, and counts the records before its end that the journal no longer had.
    async fn pass(&mut self, part: &[Entry]) {
        let Some(last) = part.last() else { return };
        let skipped: u64 = part.iter().map(|entry| entry.holes().skipped).sum();
        let missed = last.seq.saturating_sub(self.progress.borrow().cursor + part.len() as u64 + skipped);
        self.losses.add(Stage::Sink(self.sink.name().to_owned()), missed);
        self.witnesses.pass(last.seq);
        self.advance(last.seq).await;
    }

    /// A cursor that cannot be saved only means that records are sent twice.
    async fn advance(&self, cursor: u64) {
        let file = self.cursor_file.clone();
        let save = move || {
            file.parent()
                .map_or(Ok(()), make_folder)
                .and_then(|()| replace_file(&file, format!("{cursor}\n").as_bytes()))
        };
        let _ = tokio::task::spawn_blocking(save).await;
        self.progress.send_replace(Progress { cursor, failure: None });
    }
}
