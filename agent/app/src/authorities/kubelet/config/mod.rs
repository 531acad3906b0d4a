//! Following the kubelet's configuration: what is on disk, and what the running kubelet has made of it.

mod document;
mod files;
pub mod flag_file;
mod flags;
mod habits;
pub mod k3s;
mod launch;
mod running;
#[cfg(test)]
mod tests;
mod unit;
mod values;

use std::path::{Path, PathBuf};
use std::time::Duration;

use allocguard_core::model::{Actor, Config, Key, Time, Values};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::task::JoinSet;

pub use self::document::{Document, first_document};
pub use self::files::Files;
use self::flag_file::Variables;
pub use self::flags::Flags;
use self::habits::Habits;
use self::launch::{Launch, USUAL_UNIT};
use self::running::{Running, flag_values, values_of};
use super::discovery::KubeletProcess;
use crate::clients::kubernetes::Server;
use crate::host::clock;
use crate::host::watch::WatchedName;

/// A file that is written in place is empty or cut off for a moment.
const SETTLE: Duration = Duration::from_millis(500);
const MAX_WRITES: usize = 64;

/// What an agent passes on to the next, and to `check`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastKubelet {
    launch: Option<Launch>,
    /// The last kubelet's unit, also where that does not explain its flags.
    unit: Option<String>,
    /// The variables that a file of flags refers to, kept for while no kubelet runs.
    variables: Variables,
    pub running: Running,
}

/// A kubelet that has not come up yet, and may never.
struct Starting {
    started: Time,
    /// The values that stayed the same for as long as the kubelet may have been reading them.
    values: Values,
    files: Files,
}

#[derive(Default)]
pub struct Follower {
    pub last_kubelet: LastKubelet,
    /// The operator's word for where the file is, for when no kubelet shows it.
    named_file: Option<PathBuf>,
    seen: Option<Time>,
    starting: Option<Starting>,
    asked: JoinSet<anyhow::Result<Value>>,
    /// `None` if they are to be read anew.
    files: Option<Files>,
    changed_at: Time,
    looked_at: Time,
    /// The files' content as it was last read, while an editor may still be writing them.
    unsettled: Option<Option<Document>>,
    /// Each file that was written since the last settled reading, with its writer.
    writes: Vec<(String, Actor)>,
    on_disk: Config,
    /// The distribution's habits, as they were when the files were last read.
    pub habits: Habits,
    is_denied: bool,
    is_guess: bool,
    is_k3s: bool,
}

impl Follower {
    pub fn new(named_file: Option<PathBuf>) -> Self {
        Self { named_file, ..Self::default() }
    }

    pub fn note_write(&mut self, name: &str, writer: Actor) {
        self.writes.retain(|(earlier, _)| earlier != name);
        self.writes.drain(..self.writes.len().saturating_sub(MAX_WRITES));
        self.writes.push((name.to_owned(), writer));
    }

    pub fn watched(&self) -> Vec<WatchedName> {
        self.files.as_ref().map(Files::watched).unwrap_or_default()
    }

    pub fn is_settling(&self) -> bool {
        self.unsettled.is_some() || !self.asked.is_empty()
    }

    /// `up_at` is when a kubelet last got past its configuration and its checkpoints.
    pub fn look(
        &mut self,
        process: Option<&KubeletProcess>,
        up_at: Time,
        root: &Path,
        server: Option<&Server>,
    ) -> Config {
        if let Some(process) = process {
            self.follow_process(process, up_at, server);
        }
        if let Some(Ok(answer)) = self.asked.try_join_next() {
            match answer {
                Ok(own) => self.last_kubelet.running.values = values_of(&Document::from_value(own)),
                Err(error) => tracing::debug!("cannot ask the kubelet for its configuration: {error:#}"),
            }
        }
        self.read_files(process, root);
        let running = &self.last_kubelet.running;
        // k3s writes some of the files itself, between its start and its kubelet's.
        let was_read_by_k3s = || {
            self.is_k3s
                && self.starting.is_none()
                && self.changed_at < up_at
                && self.files.as_ref().is_some_and(|files| files.were_read(running.started, up_at))
        };
        let is_untried = running.started <= self.changed_at && !was_read_by_k3s();
        // A file that this kubelet has read is sound, whatever allocguard makes of it.
        let is_misread = self.on_disk.unreadable.is_some() && !is_untried;
        let on_disk = if is_misread { Config::default() } else { self.on_disk.clone() };
        // Flags that are known only from a process change with it, before it is up.
        let starting =
            self.starting.as_ref().filter(|_| matches!(self.last_kubelet.launch, Some(Launch::Same(..))));
        let mut running = running.values.clone();
        running.extend(starting.into_iter().flat_map(|starting| starting.values.clone()));
        Config { is_untried, running, ..on_disk }
    }

    fn follow_process(&mut self, process: &KubeletProcess, up_at: Time, server: Option<&Server>) {
        let started = process.started();
        if self.seen.replace(started) != Some(started) {
            self.asked = JoinSet::new();
            self.files = None;
            self.last_kubelet.unit = process.unit();
            self.last_kubelet.variables = process.variables_worth_keeping();
            // An earlier agent may have been unable to read the unit of this k3s.
            let is_newly_explained =
                self.last_kubelet.launch == Some(Launch::Embedded) && process.k3s_unit.is_some();
            if self.last_kubelet.running.started != started || is_newly_explained {
                let (document, files) = process.load();
                let values = match files.changed_at() < started {
                    _ if process.is_embedded => Values::new(),
                    true => values_of(&document),
                    false => flag_values(&document),
                };
                self.last_kubelet.launch = Some(Self::launch_of(process));
                self.starting = Some(Starting { started, values, files });
            }
        }
        let is_up = started < up_at;
        if let Some(starting) = self.starting.as_mut().filter(|starting| starting.files.have_changed()) {
            let (document, files) = process.load();
            if !is_up || files.changed_at() < up_at {
                let now = values_of(&document);
                starting.values.retain(|key, value| now.get(key) == Some(value));
            }
            starting.files = files;
        }
        if let Some(Starting { started, mut values, .. }) = self.starting.take_if(|_| is_up) {
            // Only now are the files that k3s writes in place.
            if process.k3s_unit.is_some() {
                let (document, files) = process.load();
                if files.were_read(started, up_at) {
                    values = values_of(&document);
                }
            }
            self.last_kubelet.running = self.last_kubelet.running.followed_by(started, values);
            if let Some(server) = server.filter(|_| !self.knows_running()) {
                self.asked.spawn(server.clone().kubelet_config());
            }
        }
    }

    /// A unit is believed only if it explains this kubelet's flags, or has been edited since and still has them all.
    fn launch_of(process: &KubeletProcess) -> Launch {
        let explains = |unit: &String| {
            let mut files = Files::as_seen_by(1);
            let flags = unit::flags(unit, &mut files);
            flags.is_some_and(|flags| {
                flags.means_the_same_as(&process.flags)
                    || (process.started() < files.changed_at() && flags.has_all_of(&process.flags))
            })
        };
        match (&process.flag_file, process.unit().filter(explains)) {
            _ if process.is_embedded => process.k3s_unit.clone().map_or(Launch::Embedded, Launch::K3s),
            (Some(file), _) => Launch::FlagFile(file.clone()),
            (None, Some(unit)) if process.working_dir == Path::new("/") || !process.has_relative_paths() => {
                Launch::Unit(unit)
            }
            _ => Launch::Same(process.flags.clone(), process.working_dir.clone()),
        }
    }

    fn knows_running(&self) -> bool {
        self.last_kubelet.running.values.len() == values::COUNT
    }

    fn read_files(&mut self, process: Option<&KubeletProcess>, root: &Path) {
        let now = clock::now();
        let has_changed = self.files.as_ref().is_some_and(Files::have_changed);
        if has_changed || self.files.is_none() {
            let launch = self.last_kubelet.launch.clone();
            // A kubelet in a container has files of its own, which go with it.
            let is_own = matches!(launch, Some(Launch::Same(..) | Launch::FlagFile(_)));
            let mut files = Files::as_seen_by(process.filter(|_| is_own).map_or(1, |process| process.pid));
            let launch = launch.or(self.named_file.clone().map(Launch::Guess));
            let launch = launch.unwrap_or_else(|| Launch::without_a_kubelet(root, &mut files));
            let document = launch
                .load(process.map_or(&self.last_kubelet.variables, |process| &process.variables), &mut files);
            let unit = launch.unit().or(self.last_kubelet.unit.as_deref()).unwrap_or(USUAL_UNIT);
            self.habits = Habits::read(unit, &mut Files::as_seen_by(1));
            self.is_k3s = matches!(launch, Launch::K3s(_));
            let is_missing = document.as_ref().is_some_and(|document| document.is_missing);
            // Before the first kubelet, the file may have yet to be made.
            if !(is_missing && process.is_none() && (is_own || self.last_kubelet.launch.is_none())) {
                self.unsettled = Some(document);
            }
            // A deletion leaves no date, and a folder that is moved into place has an old one.
            let is_undated = is_missing || (has_changed && files.changed_at() < self.looked_at);
            self.changed_at = if is_undated { now } else { files.changed_at() };
            // Before the first kubelet, some of a unit's flags may have yet to be made.
            self.is_guess = self.last_kubelet.launch.is_none();
            self.files = Some(files);
        }
        self.looked_at = now;
        if let Some(document) = self.unsettled.take_if(|_| self.changed_at + SETTLE <= clock::now()) {
            self.adopt(document);
        }
    }

    fn adopt(&mut self, document: Option<Document>) {
        let (before, writes) = (std::mem::take(&mut self.on_disk), std::mem::take(&mut self.writes));
        self.is_denied = document.as_ref().is_some_and(|document| document.is_denied);
        let Some(document) = document.filter(|_| !self.is_denied) else { return };
        let writer = |file: Option<&String>| {
            let own =
                writes.iter().find(|(name, _)| file.is_some_and(|file| Path::new(file).ends_with(name)));
            own.or(writes.last()).map(|(_, writer)| writer.clone())
        };
        if let Some(mut bad) = document.unreadable.clone() {
            bad.writer = writer(Some(&bad.file)).or(before.unreadable.and_then(|earlier| earlier.writer));
            return self.on_disk =
                Config { unreadable: Some(bad), on_disk: before.on_disk, ..Config::default() };
        }
        let mut settings = document.settings();
        settings.retain(|_, setting| !self.is_guess || setting.file.is_some());
        // k3s picks the cgroup driver anew at each start, and does not always write it down.
        settings.retain(|key, _| !self.is_k3s || *key != Key::CgroupDriver);
        for (key, setting) in &mut settings {
            let same = before
                .on_disk
                .get(key)
                .filter(|earlier| (&earlier.value, &earlier.flaw) == (&setting.value, &setting.flaw));
            setting.writer =
                same.map_or_else(|| writer(setting.file.as_ref()), |earlier| earlier.writer.clone());
        }
        let memory_totals = document.memory_totals().filter(|_| !self.is_guess);
        self.on_disk = Config { on_disk: settings, memory_totals, ..Config::default() };
    }

    /// Each with its subject.
    pub fn unchecked(&self) -> impl Iterator<Item = (String, String)> {
        let on_disk = match &self.last_kubelet.launch {
            _ if self.is_denied => Some("the kubelet's configuration, which only root can read"),
            Some(Launch::Embedded) => Some(
                "the kubelet's configuration, since k3s hides its options and no systemd unit shows them",
            ),
            _ => None,
        };
        let running = "what the running kubelet was started with, beyond its flags and checkpoints, since no file is known \
                       to be as it read it; its next restart ends that";
        let running = match self.last_kubelet.launch {
            Some(Launch::Embedded) => {
                "the topology policy, since neither k3s's files nor the kubelet's /configz tell it"
            }
            _ => running,
        };
        let is_unknown =
            !self.last_kubelet.running.started.is_zero() && !self.knows_running() && !self.is_settling();
        [("config-on-disk", on_disk), ("running-config", is_unknown.then_some(running))]
            .into_iter()
            .filter_map(|(subject, why)| Some((subject.to_owned(), why?.to_owned())))
    }
}
