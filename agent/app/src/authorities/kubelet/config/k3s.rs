//! What k3s gives the kubelet that is part of it. It overwrites its command line, so only files tell.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use super::document::{self, Document};
use super::files::Files;
use super::flags::Flags;
use super::unit::{self, Sourced};
use crate::text;

const CONFIG_FILE: &str = "/etc/rancher/k3s/config.yaml";
const DATA_DIR: &str = "/var/lib/rancher/k3s";
/// In the data directory, from k3s 1.32. Each start writes the three below into it.
const DROP_INS: &str = "agent/etc/kubelet.conf.d";
const DEFAULTS: &str = "00-k3s-defaults.conf";
const CONFIG_COPY: &str = "10-cli-config.conf";
const CONFIG_DIR_COPY: &str = "20-cli-config-dir";
/// What an earlier k3s passes as a flag, which then overrides the kubelet's file.
const EVICTION: &str = "imagefs.available<5%,nodefs.available<5%";

/// k3s's own options, each with all of its values.
#[derive(Default)]
struct Options(BTreeMap<String, Vec<Sourced>>);

impl Options {
    fn of_command(words: &[Sourced]) -> Self {
        let (mut options, mut words) = (Self::default(), words.iter().peekable());
        while let Some((word, file)) = words.next() {
            let Some(option) = word.strip_prefix('-').map(|option| option.trim_start_matches('-')) else {
                continue;
            };
            let (name, value) = option.split_once('=').unwrap_or_else(|| {
                let is_value = |(next, _): &&Sourced| option == "kubelet-arg" || !next.starts_with('-');
                (option, words.next_if(is_value).map_or("", |(next, _)| next))
            });
            options.0.entry(name.to_owned()).or_default().push((value.to_owned(), file.clone()));
        }
        options
    }

    /// A key replaces that of an earlier file, unless it ends in a plus.
    fn add_file(&mut self, path: &Path, content: &str) -> Result<()> {
        if text::content_lines(content).next().is_none() {
            return Ok(());
        }
        for (key, value) in document::parse(content)? {
            let values = self.0.entry(key.trim_end_matches('+').to_owned()).or_default();
            if !key.ends_with('+') {
                values.clear();
            }
            let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
            values.extend(
                items
                    .iter()
                    .filter_map(Value::as_str)
                    .map(|item| (item.to_owned(), path.display().to_string())),
            );
        }
        Ok(())
    }

    fn last(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| Some(&*self.0.get(*name)?.last()?.0)).filter(|value| !value.is_empty())
    }

    fn kubelet_flags(&self) -> impl Iterator<Item = Sourced> {
        self.0.get("kubelet-arg").into_iter().flatten().map(|(argument, file)| {
            // A sign after the name adds the value to k3s's own.
            let (name, value) = argument.split_once('=').unwrap_or((argument, "true"));
            (format!("--{}={value}", name.trim_matches(['-', '+'])), file.clone())
        })
    }
}

/// `None` if the unit does not run k3s itself, or if k3s takes its settings from where they cannot be read.
pub fn of_unit(name: &str, files: &mut Files) -> Option<Document> {
    let unit = unit::read(name, files)?;
    let command = unit
        .command("k3s")
        .filter(|words| words.iter().any(|(word, _)| word == "server" || word == "agent"))?;
    load(
        &Options::of_command(&command),
        unit.variable("K3S_CONFIG_FILE"),
        unit.variable("K3S_DATA_DIR"),
        files,
    )
}

/// Reads k3s's usual files. Options on its command line are unknown here, and are taken to be none.
pub fn of_usual_files(files: &mut Files) -> Option<Document> {
    load(&Options::default(), None, None, files)
}

fn load(
    command: &Options,
    config_file: Option<&str>,
    data_dir: Option<&str>,
    files: &mut Files,
) -> Option<Document> {
    let config_file = config_file.or(command.last(&["config", "c"])).unwrap_or(CONFIG_FILE);
    let config_file = Some(Path::new(config_file)).filter(|path| path.is_absolute())?;
    let is_yaml = |path: &PathBuf| {
        path.extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml"))
    };
    let drop_ins = files.list(&config_file.with_added_extension("d")).into_iter().filter(is_yaml);
    let (mut stored, mut failure) = (Options::default(), None);
    for path in [config_file.to_owned()].into_iter().chain(drop_ins) {
        let added = match files.read_yaml(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            read => read.map_err(anyhow::Error::from).and_then(|content| stored.add_file(&path, &content)),
        };
        failure = failure.or(added.err().map(|error| (path, error)));
    }

    let option = |names: &[&str]| command.last(names).or(stored.last(names));
    let words: Vec<_> = stored.kubelet_flags().chain(command.kubelet_flags()).collect();
    let mut flags = Flags::parse(words.iter().map(|(word, file)| (&**word, Some(&**file))));
    if let Some(endpoint) = option(&["container-runtime-endpoint"]) {
        flags = flags.with_default("container-runtime-endpoint", endpoint);
    }
    let folder = Path::new(option(&["data-dir", "d"]).or(data_dir).unwrap_or(DATA_DIR)).join(DROP_INS);
    let [config, config_dir] = ["config", "config-dir"]
        .map(|name| flags.take(name).filter(|path| !path.is_empty()).map(PathBuf::from));
    if [&config, &config_dir].into_iter().flatten().chain([&folder]).any(|path| path.is_relative()) {
        return None;
    }
    files.note_filled_late(&folder);
    let present = files.drop_ins(&folder, true);
    let paths = if present.contains(&folder.join(DEFAULTS)) {
        with_fresh_copies(&folder, present, config, config_dir, files)
    } else {
        flags = flags.with_default("eviction-hard", EVICTION);
        config.into_iter().chain(config_dir.iter().flat_map(|folder| files.drop_ins(folder, true))).collect()
    };
    let mut document = Document::merge_files(flags, &paths, files);
    if let Some((path, error)) = failure {
        // What the file holds is not known, and that includes flags.
        document.flags = Flags::default();
        document.note_unreadable(&path, &error);
    }
    Some(document)
}

/// The drop-ins as the next start will leave them, with each original in the place of its copy. k3s deletes no copy.
fn with_fresh_copies(
    folder: &Path,
    present: Vec<PathBuf>,
    config: Option<PathBuf>,
    config_dir: Option<PathBuf>,
    files: &mut Files,
) -> Vec<PathBuf> {
    let mut by_place: BTreeMap<_, _> = present.into_iter().map(|path| (path.clone(), path)).collect();
    let is_copied = |path: &PathBuf| !path.starts_with(folder);
    by_place.extend(config.filter(is_copied).map(|original| (folder.join(CONFIG_COPY), original)));
    if let Some(originals) = config_dir.filter(is_copied) {
        let placed = |original: PathBuf| {
            Some((folder.join(CONFIG_DIR_COPY).join(original.strip_prefix(&originals).ok()?), original))
        };
        by_place.extend(files.drop_ins(&originals, true).into_iter().filter_map(placed));
    }
    by_place.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_k3s_options() {
        let sample = "k3s server -d /a --kubelet-arg --root-dir=/b --kubelet-arg=v+=2\nkubelet-arg+: [config=/c]\ndebug: true\n";
        crate::fuzz::text(&[sample], |text| {
            let (command, content) = text.split_once('\n').unwrap_or_default();
            let words: Vec<_> = command.split(' ').map(|word| (word.to_owned(), String::new())).collect();
            let mut options = Options::of_command(&words);
            options.add_file(Path::new("/"), content).is_ok() && options.kubelet_flags().count() > 0
        });
    }
}
