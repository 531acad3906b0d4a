//! What the agent tells the world. A record gets its `seq` here, and goes to stdout and the journal; sinks and
//! followers read it from there.

mod cluster;
pub mod journal;
mod losses;
mod metrics;
mod plain_line;
mod record;
mod silences;
mod sinks;
mod stored;
mod stream;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufWriter;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allocguard_core::model::{EventKind, Finding, Mode, Time};
use anyhow::Result;
use tokio::runtime::Handle;

pub use self::cluster::Cluster;
use self::journal::{Entry, Journal, Opened, Series};
use self::losses::Losses;
pub use self::losses::Stage;
pub use self::metrics::Metrics;
pub use self::record::{Body, Status, schema, summary};
use self::record::{Record, SCHEMA};
pub use self::silences::{Silence, Silences};
use self::sinks::Sinks;
pub use self::stored::{Stored, names};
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
const LAST_DELIVERY: Duration = Duration::from_secs(2);

pub struct Audit {
    node: String,
    seq: u64,
    /// In memory-backed storage, the last `seq` given out. It tells the next agent what the journal missed.
    seq_file: Option<File>,
    stream: Stream,
    pub journal: Journal,
    opened: Opened,
    was_failing: bool,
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
        let seq_path =
            run_dir.join(format!("seq-{:08x}", crc32fast::hash(state_dir.as_os_str().as_encoded_bytes())));
        let given = text::read(&seq_path).ok().and_then(|(content, _)| content.trim().parse().ok());
        let seq = opened.last_seq.max(given.unwrap_or(0));
        losses.add(Stage::Journal, (seq - opened.last_seq).max(opened.is_torn.into()));
        let mut audit = Self {
            node: settings.node_name(),
            seq,
            seq_file: File::options().write(true).create(true).truncate(false).open(seq_path).ok(),
            stream: Stream::start(BufWriter::with_capacity(64 << 10, std::io::stdout()), losses.clone())?,
            journal,
            opened,
            was_failing: false,
            losses,
            next_gaps: BTreeMap::new(),
            sinks: Sinks::default(),
            runtime: start_runtime()?,
            metrics: Metrics::new().into(),
            cluster: None,
            silences: Silences::load(&state_dir),
        };
        audit.configure(settings);
        Ok(audit)
    }

    pub fn configure(&mut self, settings: &Settings) {
        self.journal.set_limits(settings.journal_limits());
        let Self { node, journal, losses, runtime, .. } = self;
        self.sinks.start(
            &settings.sinks(),
            &sinks::Context {
                node,
                seq: self.seq,
                state_dir: &settings.state_dir(),
                journal,
                losses,
                runtime,
            },
        );
    }

    /// Returns the open findings as their last records have them.
    pub fn open_findings(&self) -> Vec<Finding> {
        self.journal
            .open_findings()
            .iter()
            .filter_map(|entry| serde_json::from_slice(&entry.line).ok())
            .collect()
    }

    pub fn publish(&mut self, records: impl IntoIterator<Item = Body>) {
        let records = Vec::from_iter(records);
        if records.is_empty() {
            return;
        }
        if let Some(file) = &self.seq_file {
            let _ = file.write_all_at(format!("{:020}\n", self.seq + records.len() as u64).as_bytes(), 0);
        }
        let time =
            humantime::format_rfc3339_micros(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string();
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
                _ => {}
            }
            self.metrics.count(&body);
            self.seq += 1;
            let record = Record { schema: SCHEMA, seq: self.seq, time: &time, node: &self.node, body: &body };
            match record.to_line(&mut buffer) {
                Some(line) => {
                    self.journal.append(body.series(), Entry { seq: self.seq, line: line.clone() });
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
        let failure = self.journal.failure();
        let has_changed = failure.is_some() != self.was_failing;
        if has_changed {
            // Storing `is_some()` in each round compiles to a `setno` that QEMU gets wrong; see docs/development.md.
            self.was_failing = !self.was_failing;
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
        self.metrics.set_delivery(!self.was_failing, self.seq, self.sinks.progress());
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
                self.seq.saturating_sub(progress.cursor),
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
        let cluster = async {
            if let Some(cluster) = self.cluster {
                cluster.stop().await;
            }
        };
        let _ = tokio::join!(cluster, tokio::time::timeout(LAST_DELIVERY, self.sinks.reach(self.seq)));
        self.stream.finish();
    }
}
