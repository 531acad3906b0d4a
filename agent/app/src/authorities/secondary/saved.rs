//! A file that another program saves, parsed again only when it has changed.

use std::fs;
use std::path::PathBuf;

use allocguard_core::model::{Doubt, Time};
use anyhow::Result;

use crate::host::clock;
use crate::host::files::Stamp;
use crate::text;

pub struct Saved<T> {
    path: PathBuf,
    parse: fn(&str) -> Result<T>,
    stamp: Option<Stamp>,
    /// The last version that could be read.
    pub value: Option<T>,
    /// Why the present version cannot.
    problem: Option<String>,
    pub changed_at: Time,
}

impl<T> Saved<T> {
    pub fn read(path: PathBuf, parse: fn(&str) -> Result<T>) -> Self {
        let mut saved = Self { path, parse, stamp: None, value: None, problem: None, changed_at: Time::ZERO };
        saved.load();
        saved
    }

    pub fn is_current(&self) -> bool {
        self.stamp_now() == self.stamp
    }

    pub fn refresh(&mut self) {
        // A file can also be unreadable for a passing cause, such as a lack of descriptors.
        if self.problem.is_some() || !self.is_current() {
            self.load();
        }
    }

    pub fn doubt(&self) -> Option<Doubt> {
        Some(Doubt::new(self.path.display(), self.problem.as_ref()?))
    }

    fn stamp_now(&self) -> Option<Stamp> {
        fs::metadata(&self.path).ok().as_ref().map(Stamp::of)
    }

    /// The stamp is taken first, so a save in the middle shows as a change.
    fn load(&mut self) {
        self.stamp = self.stamp_now();
        let read = text::read(&self.path).map_err(anyhow::Error::from);
        match read.and_then(|(content, metadata)| Ok(((self.parse)(&content)?, clock::modified(&metadata)))) {
            Ok((value, at)) => (self.value, self.changed_at, self.problem) = (Some(value), at, None),
            Err(error) => self.problem = Some(format!("{error:#}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_missing_or_huge_file_is_a_doubt_and_keeps_the_last_value() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("record");
        fs::write(&path, "[1]").unwrap();
        let mut saved = Saved::<Vec<u8>>::read(path.clone(), text::parse_json);
        let mut after = |change: &dyn Fn()| {
            assert!(saved.is_current());
            change();
            assert!(!saved.is_current());
            saved.refresh();
            (saved.value.clone().unwrap(), saved.doubt().map(|doubt| doubt.cause).unwrap_or_default())
        };
        let write = |content| fs::write(&path, content).unwrap();
        assert_eq!(after(&|| write("[1, 2]")), (vec![1, 2], String::new()));
        assert_eq!(after(&|| write("")), (vec![1, 2], "the file is empty".into()));
        let grow = || fs::File::create(&path).unwrap().set_len(17 << 20).unwrap();
        assert!(after(&grow).1.contains("limit of 16 MiB"));
        assert!(after(&|| fs::remove_file(&path).unwrap()).1.contains("No such file"));
        assert_eq!(after(&|| write("[3]")), (vec![3], String::new()));
    }
}
