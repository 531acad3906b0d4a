//! Sending the journal on. Each sink has a task and a cursor of its own, which moves only past what was taken.

mod delivery;
mod journald;
mod labels;
mod otlp;
mod post;
mod syslog;
#[cfg(test)]
mod tests;
mod witnesses;

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use http::StatusCode;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::delivery::Delivery;
use self::witnesses::Witnesses;
use super::journal::Journal;
use super::losses::Losses;
use crate::settings::Sink;
use crate::text;

pub const CURSORS: &str = "cursors";

/// What became of one batch.
enum Answer {
    Taken {
        rejected: u64,
    },
    TooLarge,
    /// The receiver blames the content, though it may say so of anything.
    Bad(StatusCode),
    /// The receiver takes nothing for now, and may have said for how long.
    Refused(StatusCode, Option<Duration>),
}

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
            let delivery = Delivery {
                sink: sink.clone(),
                node: context.node.to_owned(),
                journal: context.journal.clone(),
                cursor_file,
                progress,
                losses: context.losses.clone(),
                witnesses: Witnesses::default(),
            };
            for problem in &sink.otel.problems {
                tracing::warn!("the sink {} ignores a variable: {}", sink.name(), text::inert(problem));
            }
            self.progress.push((sink.name().to_owned(), receiver));
            self.tasks.spawn_on(delivery.run(), context.runtime);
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
