//! Sending the journal on. Each sink has a task and a cursor of its own, which moves only past what was taken.

mod otlp;
mod post;
#[cfg(test)]
mod tests;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::post::{Answer, post};
use super::journal::{Entry, Journal};
use super::losses::{Losses, Stage};
use crate::clients::backoff::Backoff;
use crate::clients::in_time;
use crate::host::files::{make_folder, replace_file};
use crate::settings::Sink;
use crate::text;

pub const CURSORS: &str = "cursors";
const BATCH_BYTES: usize = 512 << 10;
/// Lets a batch fill.
const LINGER: Duration = Duration::from_millis(500);
const ANSWER_TIME: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Default)]
pub struct Progress {
    /// The last `seq` that is done with.
    pub cursor: u64,
    pub failure: Option<String>,
}

#[derive(Default)]
pub struct Sinks {
    progress: Vec<(String, watch::Receiver<Progress>)>,
    tasks: JoinSet<()>,
}

pub struct Context<'a> {
    pub node: &'a str,
    /// The last one given out.
    pub seq: u64,
    pub state_dir: &'a Path,
    pub journal: &'a Journal,
    pub losses: &'a Losses,
    pub runtime: &'a Handle,
}

struct Delivery {
    sink: Sink,
    node: String,
    cursor_file: PathBuf,
    progress: watch::Sender<Progress>,
    losses: Losses,
}

impl Sinks {
    /// A new sink begins with the next record. One whose cursor is damaged begins again with the oldest.
    pub fn start(&mut self, sinks: &[Sink], context: &Context) {
        let before = std::mem::take(self);
        for sink in sinks {
            let (cursor_file, newest) = (context.state_dir.join(CURSORS).join(sink.name()), context.seq);
            let running =
                before.progress().find(|(name, _)| *name == sink.name()).map(|(_, progress)| progress.cursor);
            let cursor = running.unwrap_or_else(|| match text::read_typed(&cursor_file) {
                Err(error) if error.kind() == ErrorKind::NotFound => newest,
                read => {
                    read.ok().and_then(|(content, _)| content.trim().parse().ok()).unwrap_or(0).min(newest)
                }
            });
            let (progress, receiver) = watch::channel(Progress { cursor, failure: None });
            let (node, losses) = (context.node.to_owned(), context.losses.clone());
            let delivery = Delivery { sink: sink.clone(), node, cursor_file, progress, losses };
            self.progress.push((sink.name().to_owned(), receiver));
            self.tasks.spawn_on(delivery.run(context.journal.clone()), context.runtime);
        }
    }

    pub fn progress(&self) -> impl Iterator<Item = (&str, Progress)> {
        self.progress.iter().map(|(name, progress)| (&**name, progress.borrow().clone()))
    }

    /// Returns once each sink has this `seq`, or fails.
    pub async fn reach(&mut self, seq: u64) {
        for (_, progress) in &mut self.progress {
            let _ = progress.wait_for(|progress| progress.cursor >= seq || progress.failure.is_some()).await;
        }
    }
}

impl Delivery {
    async fn run(self, journal: Journal) {
        let cursor = self.progress.borrow().cursor;
        self.advance(cursor).await;
        let mut tail = journal.tail(cursor);
        loop {
            let batch = tail.take(BATCH_BYTES);
            if batch.is_empty() {
                tail.wait().await;
                sleep(LINGER).await;
            }
            let (mut rest, mut most) = (&batch[..], usize::MAX);
            while !rest.is_empty() {
                let (part, after) = rest.split_at(most.min(rest.len()));
                match self.deliver(part).await {
                    true => rest = after,
                    false => most = part.len() / 2,
                }
            }
        }
    }

    /// Returns whether the batch is done with. If not, it is too large.
    async fn deliver(&self, batch: &[Entry]) -> bool {
        let (mut backoff, name) = (Backoff::default(), self.sink.name());
        let rejected = loop {
            let (failure, wanted) = match in_time(ANSWER_TIME, post(&self.sink, &self.node, batch)).await {
                Ok(Answer::Taken { rejected }) => break rejected.min(batch.len() as u64),
                Ok(Answer::TooLarge) if batch.len() > 1 => return false,
                // The gap that this leaves is a small record. Should that be too large as well, all is.
                Ok(Answer::TooLarge) if batch.iter().any(|entry| entry.line.len() > 1024) => break 1,
                Ok(Answer::TooLarge) => ("it takes nothing, however small".to_owned(), None),
                Ok(Answer::Refused(status, wanted)) => (format!("it answers {status}"), wanted),
                Err(error) => (text::inert(&format!("{error:#}")), None),
            };
            if self.progress.borrow().failure.is_none() {
                tracing::warn!("cannot deliver to the sink {name}, and will try again: {failure}");
            }
            self.progress.send_modify(|progress| progress.failure = Some(failure));
            sleep(backoff.next(LONGEST_PAUSE).max(wanted.unwrap_or_default().min(LONGEST_RETRY_AFTER))).await;
        };
        // The journal no longer had the others.
        let last = batch.last().map_or(0, |entry| entry.seq);
        let missed = last.saturating_sub(self.progress.borrow().cursor + batch.len() as u64);
        self.losses.add(Stage::Sink(name.to_owned()), missed + rejected);
        self.advance(last).await;
        true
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
