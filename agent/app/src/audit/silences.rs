//! Findings that an operator knows of, and maintenance. Both outlast a restart, and both expire.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use allocguard_core::model::{Finding, Rule, names};
use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use crate::host::files::{make_folder, replace_file};
use crate::text;

pub const FILE: &str = "silences.json";
const FORMAT: u32 = 1;
const MAX_SILENCES: usize = 256;

/// It covers the findings that match all that it gives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Silence {
    pub id: String,
    /// A finding's `key`.
    pub key: Option<String>,
    pub rule: Option<Rule>,
    pub workload: Option<String>,
    /// Refusals and repairs are suspended too.
    pub maintenance: bool,
    pub reason: String,
    /// In RFC 3339.
    pub until: String,
    /// Who asked for it.
    pub by: String,
}

impl Silence {
    pub const MAINTENANCE: &str = "maintenance";

    fn has_expired(&self) -> bool {
        humantime::parse_rfc3339(&self.until).ok().is_none_or(|until| until <= SystemTime::now())
    }

    pub fn covers(&self, Finding { key, fault, .. }: &Finding) -> bool {
        let is_named =
            |pattern: &String| fault.workload.as_ref().is_some_and(|workload| names(pattern, &workload.name));
        self.key.as_ref().is_none_or(|own| own == key)
            && self.rule.is_none_or(|rule| rule == fault.rule)
            && self.workload.as_ref().is_none_or(is_named)
    }

    pub fn describe(&self) -> String {
        let rule = self.rule.map_or("every finding".to_owned(), |rule| rule.to_string());
        let what = match (&self.workload, self.key.is_some()) {
            _ if self.maintenance => "Maintenance".to_owned(),
            (Some(workload), _) => format!("Silence {} of {rule} for {workload}", self.id),
            (None, true) => format!("Silence {} of one {rule}", self.id),
            (None, false) => format!("Silence {} of {rule}", self.id),
        };
        format!("{what} until {}, by {}: {}", self.until, self.by, self.reason)
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    silences: Vec<Silence>,
}

pub struct Silences {
    path: PathBuf,
    all: Vec<Silence>,
    /// Counts the saves, so that one that was overtaken writes nothing.
    version: u64,
    written: Arc<Mutex<u64>>,
}

impl Silences {
    /// A file that cannot be read silences nothing.
    pub fn load(state_dir: &Path) -> Self {
        let path = state_dir.join(FILE);
        let read = || match text::read_typed(&path) {
            Err(error) if [ErrorKind::NotFound, ErrorKind::PermissionDenied].contains(&error.kind()) => {
                Ok(Vec::new())
            }
            content => {
                let Saved { format, silences } = text::parse_json(&content?.0)?;
                ensure!(format == FORMAT, "it has format {format}, and this release knows only {FORMAT}");
                Ok(silences)
            }
        };
        let all = read().inspect_err(|error| tracing::warn!("cannot use {}: {error:#}", path.display()));
        Self { all: all.unwrap_or_default(), path, version: 0, written: Arc::default() }
    }

    pub fn in_force(&self) -> impl Iterator<Item = &Silence> {
        self.all.iter().filter(|silence| !silence.has_expired())
    }

    pub fn covering(&self, finding: &Finding) -> Option<&Silence> {
        self.in_force().find(|silence| silence.covers(finding))
    }

    pub fn maintenance(&self) -> Option<&Silence> {
        self.in_force().find(|silence| silence.maintenance)
    }

    /// It takes the place of one with the same id.
    pub fn add(&mut self, silence: Silence) -> Result<()> {
        self.all.retain(|other| other.id != silence.id);
        ensure!(self.all.len() < MAX_SILENCES, "there are {MAX_SILENCES} silences already");
        self.all.push(silence);
        Ok(())
    }

    pub fn end(&mut self, id: &str) -> Result<Silence> {
        let position = self.all.iter().position(|silence| silence.id == id);
        Ok(self.all.remove(
            position
                .with_context(|| format!("no {id:?} is in force; `allocguard status` lists the silences"))?,
        ))
    }

    pub fn take_expired(&mut self) -> Vec<Silence> {
        self.all.extract_if(.., |silence| silence.has_expired()).collect()
    }

    /// Saves on a thread of its own, since a disk can hang.
    pub fn save(&mut self, runtime: &Handle) -> JoinHandle<Result<()>> {
        self.version += 1;
        let (path, version, written) = (self.path.clone(), self.version, self.written.clone());
        let saved = Saved { format: FORMAT, silences: self.all.clone() };
        runtime.spawn_blocking(move || {
            let mut written = written.lock().unwrap_or_else(PoisonError::into_inner);
            if *written < version {
                path.parent().map_or(Ok(()), make_folder)?;
                replace_file(&path, &serde_json::to_vec(&saved)?)?;
                *written = version;
            }
            Ok(())
        })
    }
}
