//! What the agent tells the world. A record gets its `seq` here, and goes to stdout and the journal; sinks and
//! followers read it from there.

mod cluster;
pub mod journal;
mod losses;
mod metrics;
mod numbering;
mod plain_line;
mod record;
mod silences;
mod sinks;
mod stored;
mod stream;

use std::collections::BTreeMap;
use std::io::BufWriter;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allocguard_core::model::{EventKind, Finding, Mode, Time};
use anyhow::Result;
use tokio::runtime::Handle;

pub use self::cluster::{Cluster, Taint, TaintPolicy};
use self::journal::{Entry, Journal, Opened, Series};
use self::losses::Losses;
pub use self::losses::Stage;
pub use self::metrics::Metrics;
use self::numbering::Numbering;
pub use self::record::{Body, Status, schema, summary};
use self::record::{Record, SCHEMA};
pub use self::silences::{Silence, Silences};
use self::sinks::Sinks;
pub use self::stored::Stored;
pub use self::stream::Log;
use self::stream::Stream;
use crate::clients::in_time;
use crate::host::clock;
use crate::settings::Settings;
use crate::text;

/// All that the agent keeps in its state folder.
pub const STATE_ENTRIES: [&str; 3] = [journal::FOLDER, sinks::CURSORS, silences::FILE];
/// While a stage keeps losing records, how often that is said.
const GAP_INTERVAL: Duration = Duration::from_secs(10);
/// The main loop waits no longer for the disk.
const SAVE_TIME: Duration = Duration::from_secs(1);
/// A record that is made later than this after its act also says when that was.
const LATE: Duration = Duration::from_secs(1);
const LAST_DELIVERY: Duration = Duration::from_secs(2);

pub struct Audit {
    node: String,
    numbering: Numbering,
    stream: Stream,
    pub journal: Journal,
    opened: Opened,
    was_failing: bool,
    /// The `seq` of the last gap that counts holes in the journal.
    last_journal_gap: u64,
    /// The `seq` of the last record that is no event.
    pub last_notable: u64,
    losses: Losses,
    /// When each stage may have its next `gap`.
    next_gaps: BTreeMap<Stage, Time>,
    sinks: Sinks,
    /// Runs sinks and the control socket, apart from the main loop.
    pub runtime: Handle,
    pub metrics: Arc<Metrics>,
    pub cluster: Option<Cluster>,
    pub silences: Silences,
}

fn start_runtime() -> Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("delivery".to_owned())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

impl Audit {
    pub fn start(settings: &Settings, run_dir: &Path) -> Result<Self> {
        let (state_dir, losses) = (settings.state_dir(), Losses::default());
        let (journal, opened) = Journal::open(&state_dir, settings.journal_limits(), losses.clone())?;
        let (numbering, loss) = Numbering::start(&state_dir, run_dir, &opened);
        losses.add(Stage::Journal, loss.records);
        let mut audit = Self {
            node: settings.node_name(),
            numbering,
            stream: Stream::start(BufWriter::with_capacity(64 << 10, std::io::stdout()), losses.clone())?,
            journal,
            opened,
            was_failing: false,
            last_journal_gap: 0,
            last_notable: 0,
            losses,
            next_gaps: BTreeMap::new(),
            sinks: Sinks::default(),
            runtime: start_runtime()?,
            metrics: Metrics::new().into(),
            cluster: None,
            silences: Silences::load(&state_dir),
        };
        audit.metrics.name_node(&audit.node);
        audit.configure(settings);
        let jump = (loss.skipped > 0).then(|| Body::jump(loss.skipped));
        audit.publish(jump.or_else(|| loss.was_cut_off.then(Body::cut_off)));
        Ok(audit)
    }

    pub fn configure(&mut self, settings: &Settings) {
        self.journal.set_limits(settings.journal_limits());
        let Self { node, journal, losses, runtime, .. } = self;
        self.sinks.start(
            &settings.sinks(),
            &sinks::Context {
                node,
                seq: self.numbering.last,
                state_dir: &settings.state_dir(),
                journal,
                losses,
                runtime,
            },
        );
    }

    /// Returns the open findings as their last records have them.
    pub fn open_findings(&self) -> Vec<Finding> {
        let parse = |entry: &Entry| {
            let mut finding: Finding = serde_json::from_slice(&entry.line).ok()?;
            finding.since =
                finding.since.or_else(|| Some(Stored::parse(&entry.line)?.text("time").to_owned()));
            Some(finding)
        };
        self.journal.open_findings().iter().filter_map(parse).collect()
    }

    pub fn publish(&mut self, records: impl IntoIterator<Item = Body>) {
        let records = Vec::from_iter(records);
        if records.is_empty() {
            return;
        }
        self.numbering.announce(records.len() as u64, &self.runtime);
        let (now, date) = (clock::now(), SystemTime::now());
        let stamp = |ago| {
            let then = date.checked_sub(ago).unwrap_or(date).max(SystemTime::UNIX_EPOCH);
            humantime::format_rfc3339_micros(then).to_string()
        };
        let time = stamp(Duration::ZERO);
        let (mut lines, mut buffer) = (Vec::with_capacity(records.len()), Vec::with_capacity(2048));
        for mut body in records {
            match &mut body {
                Body::Agent { message, .. } => tracing::info!("{}", text::inert(message)),
                Body::Event(event) if event.event == EventKind::SetupUnchecked => {
                    tracing::warn!("{}", text::inert(&event.message))
                }
                Body::Finding { finding, silenced_by } => {
                    *silenced_by = self.silences.covering(finding).map(|silence| silence.id.clone());
                    let cluster = self.cluster.as_ref().filter(|_| silenced_by.is_none());
                    self.losses.add(Stage::Kubernetes, cluster.map_or(0, |cluster| cluster.add(finding)));
                }
                Body::Gap { stage, .. } if *stage == Stage::Journal.name() => {
                    self.last_journal_gap = self.numbering.last + 1
                }
                _ => {}
            }
            self.metrics.count(&body);
            self.numbering.last += 1;
            if !matches!(body, Body::Event(_)) {
                self.last_notable = self.numbering.last;
            }
            let (seq, ago) = (self.numbering.last, body.acted_at().map(|at| now.saturating_sub(at)));
            let occurred = ago.filter(|ago| *ago > LATE).map(stamp);
            let record = Record {
                schema: SCHEMA,
                seq,
                time: &time,
                occurred: occurred.as_deref(),
                node: &self.node,
                body: &body,
            };
            match record.to_line(&mut buffer) {
                Some(line) => {
                    self.journal.append(body.series(), Entry { seq, line: line.clone() });
                    lines.push((body.series(), line));
                }
                None => self.losses.add(Stage::Journal, 1),
            }
        }
        self.losses.add(Stage::Stdout, self.stream.send(lines));
    }

    pub fn lose(&self, stage: Stage, count: u64) {
        self.losses.add(stage, count);
    }

    /// Records what the other threads have to tell, and what has expired.
    pub fn catch_up(&mut self, mode: Mode) {
        self.settle(clock::now());
        let failure = self.journal.failure();
        let has_changed = failure.is_some() != self.was_failing;
        if has_changed {
            // Storing `is_some()` in each round compiles to a `setno` that QEMU gets wrong; see docs/development.md.
            self.was_failing = !self.was_failing;
            self.numbering.renew_limit(&self.runtime);
            self.publish([match failure {
                Some(why) => Body::agent(
                    Status::JournalFailing,
                    mode,
                    format!("Records wait in memory, and guarding goes on: {why}."),
                ),
                None => Body::agent(Status::JournalRecovered, mode, "The journal is being written again."),
            }]);
        }
        let (now, can_print) = (clock::now(), self.stream.has_room(Series::Events));
        self.next_gaps.retain(|stage, next| now < *next && !(has_changed && *stage == Stage::Journal));
        let gaps = self
            .losses
            .take(|stage| !self.next_gaps.contains_key(stage) && (can_print || *stage != Stage::Stdout));
        self.next_gaps.extend(gaps.iter().map(|(stage, _)| (stage.clone(), now + GAP_INTERVAL)));
        self.publish(gaps.into_iter().map(|(stage, count)| Body::gap(stage, count)));
        for silence in self.silences.take_expired() {
            drop(self.silences.save(&self.runtime));
            let message = format!("{} (has expired).", silence.describe());
            self.publish([Body::agent(Status::SilenceEnded, mode, message).with_silence(silence)]);
        }
        self.metrics.set_delivery(!self.was_failing, self.numbering.last, self.sinks.progress());
    }

    fn settle(&mut self, now: Time) {
        let written = self.journal.written();
        if self.last_journal_gap <= written && !self.losses.has(&Stage::Journal) {
            self.numbering.settle(written, now);
        }
    }

    /// Returns the record's message.
    pub async fn note_silence(&mut self, status: Status, mode: Mode, what: &str, silence: Silence) -> String {
        let saved = in_time(SAVE_TIME, async { self.silences.save(&self.runtime).await? }).await;
        let unsaved = saved.err().map(|error| format!(" That may not outlast a restart: {error:#}."));
        let message = format!("{} ({what}).{}", silence.describe(), unsaved.unwrap_or_default());
        self.publish([Body::agent(status, mode, &message).with_silence(silence)]);
        message
    }

    /// What keeps records from where they are to go.
    pub fn problems(&self) -> Vec<String> {
        let sinks = self.sinks.progress().filter_map(|(name, progress)| {
            Some(format!(
                "the sink {name} is {} records behind: {}",
                self.numbering.last.saturating_sub(progress.cursor),
                progress.failure?
            ))
        });
        self.journal
            .failure()
            .map(|why| format!("the journal is not written: {why}"))
            .into_iter()
            .chain(sinks)
            .collect()
    }

    pub async fn finish(mut self, last: Body) {
        let gaps = self.losses.take(|_| true).into_iter().map(|(stage, count)| Body::gap(stage, count));
        self.publish(gaps.chain([last]));
        self.journal.finish(&self.opened);
        self.settle(Time::MAX);
        let last = self.numbering.last;
        let released = self.runtime.spawn_blocking(self.numbering.release());
        let cluster = async {
            if let Some(cluster) = self.cluster {
                cluster.stop().await;
            }
        };
        let _ = tokio::join!(
            cluster,
            tokio::time::timeout(LAST_DELIVERY, self.sinks.reach(last)),
            tokio::time::timeout(LAST_DELIVERY, released)
        );
        self.stream.finish();
    }
}
