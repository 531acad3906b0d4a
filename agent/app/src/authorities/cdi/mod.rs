//! The Container Device Interface: spec files that turn a device's name into its nodes.

mod spec;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use allocguard_core::model::Time;
use anyhow::{Result, bail};

pub use self::spec::{Device, Node, Spec};
use crate::host::clock;
use crate::host::files::Stamp;
use crate::text;

/// The folders in which runtimes look for specs. A spec in a later one wins.
pub const DEFAULT_FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];

struct SpecFile {
    folder: usize,
    stamp: Stamp,
    spec: Result<Spec>,
}

pub struct Specs {
    folders: Vec<PathBuf>,
    files: BTreeMap<PathBuf, SpecFile>,
    /// When a file last came or went in each folder, as of the last refresh.
    changes: Vec<Option<SystemTime>>,
}

impl Specs {
    pub fn new(folders: Vec<PathBuf>) -> Self {
        Self { folders, files: BTreeMap::new(), changes: Vec::new() }
    }

    fn look_at_folders(&self) -> Vec<Option<SystemTime>> {
        self.folders.iter().map(|folder| fs::metadata(folder).ok()?.modified().ok()).collect()
    }

    /// When a spec was last added or removed.
    pub fn changed_at(&self) -> Time {
        self.changes.iter().flatten().copied().max().map_or(Time::ZERO, clock::from_date)
    }

    /// Whether a refresh would change nothing.
    pub fn are_unchanged(&self) -> bool {
        let is_same = |(path, known): (&PathBuf, &SpecFile)| {
            fs::metadata(path).is_ok_and(|file| Stamp::of(&file) == known.stamp)
        };
        self.look_at_folders() == self.changes && self.files.iter().all(is_same)
    }

    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.files.values().filter_map(|file| file.spec.as_ref().ok()).flat_map(|spec| &spec.devices)
    }

    /// The full name of this driver's device, if one of its specs has a device of just that name.
    pub fn name_for(&self, driver: &str, device: &str) -> Option<String> {
        let is_it = |full: &str| {
            let parts = full.split_once('/').zip(full.split_once('='));
            parts.is_some_and(|((vendor, _), (_, name))| vendor.ends_with(driver) && name == device)
        };
        self.devices().find(|one| is_it(&one.name)).map(|one| one.name.clone())
    }

    /// Parses only the files that have changed.
    pub fn refresh(&mut self) {
        self.changes = self.look_at_folders();
        let mut before = std::mem::take(&mut self.files);
        for (folder, directory) in self.folders.iter().enumerate() {
            for path in fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
                let is_spec =
                    path.extension().is_some_and(|extension| extension == "json" || extension == "yaml");
                let Some(file) = fs::metadata(&path).ok().filter(|_| is_spec) else { continue };
                let stamp = Stamp::of(&file);
                let read = || SpecFile { folder, stamp, spec: read(&path) };
                let file = before.remove(&path).filter(|known| known.stamp == stamp).unwrap_or_else(read);
                self.files.insert(path, file);
            }
        }
    }

    /// The device of this full name, and its file.
    pub fn resolve(&self, name: &str) -> Result<(&Path, &Device)> {
        let mut found: Vec<_> = (self.files.iter())
            .filter_map(|(path, file)| {
                let device = file.spec.as_ref().ok()?.devices.iter().find(|device| device.name == name)?;
                Some((file.folder, &**path, device))
            })
            .collect();
        found.sort_by_key(|(folder, ..)| std::cmp::Reverse(*folder));
        match found[..] {
            [(folder, one, _), (same, other, _), ..] if folder == same => {
                bail!("{name} is in both {} and {}", one.display(), other.display())
            }
            [(_, path, device), ..] => Ok((path, device)),
            [] => match self.files.iter().find_map(|(path, file)| Some((path, file.spec.as_ref().err()?))) {
                Some((path, error)) => {
                    bail!("no CDI spec has {name}, and {} cannot be used: {error:#}", path.display())
                }
                None => bail!("no CDI spec has {name}"),
            },
        }
    }
}

fn read(path: &Path) -> Result<Spec> {
    Spec::parse(&text::read_yaml(path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_later_folder_wins_and_a_clash_within_one_resolves_to_nothing() {
        let folders = [tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap()];
        let write = |folder: usize, file: &str, node: &str| {
            let spec = format!(
                "cdiVersion: 0.5.0\nkind: a.b/c\ndevices:\n- name: 0\n  containerEdits: {{deviceNodes: [{{path: {node}}}]}}\n\
                 containerEdits: {{deviceNodes: [{{path: /dev/ctl, hostPath: /host/ctl}}]}}"
            );
            fs::write(folders[folder].path().join(file), spec).unwrap();
        };
        let mut specs = Specs::new(folders.iter().map(|folder| folder.path().into()).collect());
        let mut paths = || {
            specs.refresh();
            specs
                .resolve("a.b/c=0")
                .map_or_else(|error| error.to_string(), |(_, device)| device.host_paths.join(" "))
        };
        fs::write(folders[0].path().join("broken.json"), "{\"kind\": ").unwrap();
        assert!(paths().contains("broken.json cannot be used: the file is cut off"));
        write(0, "z.yaml", "/dev/first");
        write(1, "ignored.bak", "/dev/ignored");
        assert_eq!(paths(), "/dev/first /host/ctl");
        write(1, "a.yaml", "/dev/second");
        assert_eq!(paths(), "/dev/second /host/ctl");
        write(1, "b.yaml", "/dev/third");
        assert!(paths().contains("is in both"));
    }
}
