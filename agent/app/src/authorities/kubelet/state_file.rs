//! One of the kubelet's state files, followed over time.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allocguard_core::model::{Doubt, Part, Time};

use super::checkpoint::Checkpoint;
use crate::host::clock;
use crate::text;

/// Operators delete these files just before they restart the kubelet, which writes them anew.
const PATIENCE_FOR_MISSING: Duration = Duration::from_secs(10);

pub struct StateFile<T> {
    /// It has promised something, so its absence is no longer "nothing is allocated".
    pub expected: bool,
    pub exists: bool,
    pub modified: Time,
    date: Option<SystemTime>,
    /// The last content and what it says. The kubelet saves one file at a time, and parsing is costly.
    last: Option<(String, Part<Arc<T>>)>,
}

impl<T> Default for StateFile<T> {
    fn default() -> Self {
        Self { expected: false, exists: false, modified: Time::ZERO, date: None, last: None }
    }
}

impl<T> StateFile<T> {
    /// `pick` takes out the kind of checkpoint that belongs at `path`.
    pub fn read(&mut self, path: &Path, pick: impl FnOnce(Checkpoint) -> Option<T>) -> Part<Arc<T>> {
        let doubt = |cause: &dyn std::fmt::Display| Doubt::new(path.display(), format!("{cause:#}"));
        let read = text::read(path);
        self.exists = !read.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let (content, metadata) = match read {
            Ok(read) => read,
            Err(error) if self.exists => return Part::unreadable(doubt(&error)),
            Err(_) if self.expected => {
                return Part::unreadable(Doubt { patience: PATIENCE_FOR_MISSING, ..doubt(&"it is missing") });
            }
            Err(_) => return Part::default(),
        };
        // The conversion jitters, and a file that has not changed must not seem to have.
        if std::mem::replace(&mut self.date, metadata.modified().ok()) != self.date {
            self.modified = clock::modified(&metadata);
        }
        if let Some((_, part)) = self.last.as_ref().filter(|(last, _)| *last == content) {
            return part.clone();
        }
        let part = match Checkpoint::parse(&content) {
            Err(error) => Part::unreadable(doubt(&error)),
            Ok(checkpoint) => match (checkpoint.checksum().problem(), pick(checkpoint)) {
                (Some(problem), _) => Part::unreadable(doubt(&problem)),
                (None, Some(value)) => Part::trusted(value.into()),
                (None, None) => Part::unreadable(doubt(&"it holds another kind of checkpoint")),
            },
        };
        self.last = Some((content, part.clone()));
        part
    }
}
