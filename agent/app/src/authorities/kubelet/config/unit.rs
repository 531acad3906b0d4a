//! What a systemd unit would run, by its files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::files::Files;
use super::flags::Flags;
use crate::clients::systemd::UNIT_FOLDERS;

/// A value, and the file that it stands in.
pub type Sourced = (String, String);

/// `NAME=value` lines, with those that end in a backslash joined to the next.
fn assignments(content: &str) -> Vec<(String, String)> {
    // systemd skips a byte order mark, and ends a line at a lone carriage return too.
    let content = content.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines = content.split(['\n', '\r']).map(str::trim_ascii);
    let lines: Vec<_> = lines.filter(|line| !line.starts_with(['#', ';'])).collect();
    let joined = lines.join("\n").replace("\\\n", " ");
    let pairs = joined.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (name.trim_ascii().to_owned(), value.trim_ascii().to_owned())).collect()
}

/// In an environment file, a quoted value can also span lines.
fn variables(content: &str) -> Vec<(String, String)> {
    let content = content.replace("\\\n", "").replace("\\\r", "").replace('\r', "\n");
    let (mut found, mut rest) = (Vec::new(), &*content);
    while !rest.is_empty() {
        let (line, mut next) = rest.split_once('\n').unwrap_or((rest, ""));
        if let Some((name, value)) =
            line.split_once('=').filter(|_| !line.trim_start().starts_with(['#', ';']))
        {
            let mut value = value.trim().to_owned();
            while value.starts_with(['"', '\'']) && shlex::split(&value).is_none() && !next.is_empty() {
                let more;
                (more, next) = next.split_once('\n').unwrap_or((next, ""));
                value = format!("{value} {more}");
            }
            let unquoted = value.starts_with(['"', '\'']).then(|| words(&value).join(" "));
            found.push((name.trim().to_owned(), unquoted.unwrap_or(value)));
        }
        rest = next;
    }
    found
}

fn words(text: &str) -> Vec<String> {
    shlex::split(text).unwrap_or_else(|| text.split_whitespace().map(str::to_owned).collect())
}

/// `$NAME` alone is any number of words, and `${NAME}` is part of one.
fn expand(word: &str, file: &str, environment: &BTreeMap<String, Sourced>) -> Vec<Sourced> {
    if let Some(name) = word.strip_prefix('$').filter(|name| !name.starts_with('{')) {
        let all =
            |(value, file): &Sourced| words(value).into_iter().map(|word| (word, file.clone())).collect();
        return environment.get(name).map(all).unwrap_or_default();
    }
    let mut parts = word.split("${");
    let (mut text, mut file) = (parts.next().unwrap_or_default().to_owned(), file);
    for (name, after) in parts.filter_map(|part| part.split_once('}')) {
        if let Some((value, own)) = environment.get(name) {
            text += value;
            file = own;
        }
        text += after;
    }
    vec![(text, file.to_owned())]
}

pub struct Unit {
    /// The lines that each setting of the unit has.
    lists: BTreeMap<String, Vec<Sourced>>,
    environment: BTreeMap<String, Sourced>,
}

impl Unit {
    /// The words of `ExecStart`, from the first that names `program`.
    pub fn command(&self, program: &str) -> Option<Vec<Sourced>> {
        let (command, file) = self.lists.get("ExecStart")?.last()?;
        let mut command: Vec<_> =
            words(command).iter().flat_map(|word| expand(word, file, &self.environment)).collect();
        let start =
            command.iter().position(|(word, _)| !word.contains('=') && Path::new(word).ends_with(program))?;
        Some(command.split_off(start))
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        Some(&*self.environment.get(name)?.0).filter(|value| !value.is_empty())
    }

    pub fn lines(&self, setting: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.lists.get(setting).into_iter().flatten().map(|(line, _)| &**line)
    }
}

/// `None` if there is no such unit, or if its command does not name a kubelet.
pub fn flags(unit: &str, files: &mut Files) -> Option<Flags> {
    let command = read(unit, files)?.command("kubelet")?;
    Some(Flags::parse(command.iter().map(|(word, file)| (&**word, Some(&**file)))))
}

pub fn read(unit: &str, files: &mut Files) -> Option<Unit> {
    let mut read = |path: PathBuf| Some((files.read(&path).ok()?, path.display().to_string()));
    let main = UNIT_FOLDERS.iter().find_map(|folder| read(Path::new(folder).join(unit)))?;
    let drop_ins = UNIT_FOLDERS
        .iter()
        .rev()
        .flat_map(|folder| files.drop_ins(&Path::new(folder).join(format!("{unit}.d")), false));
    let drop_ins: BTreeMap<_, _> =
        drop_ins.map(|path| (path.file_name().map(ToOwned::to_owned), path)).collect();
    let drop_ins =
        drop_ins.into_values().filter_map(|path| Some((files.read(&path).ok()?, path.display().to_string())));

    let mut lists = BTreeMap::<String, Vec<Sourced>>::new();
    for (content, file) in [main].into_iter().chain(drop_ins) {
        for (name, value) in assignments(&content) {
            let list = lists.entry(name).or_default();
            if value.is_empty() { list.clear() } else { list.push((value, file.clone())) }
        }
    }
    let mut environment = BTreeMap::new();
    for (line, file) in lists.get("Environment").into_iter().flatten() {
        let pair = |word: String| {
            word.split_once('=').map(|(name, value)| (name.to_owned(), (value.to_owned(), file.clone())))
        };
        environment.extend(words(line).into_iter().filter_map(pair));
    }
    for (path, _) in lists.get("EnvironmentFile").into_iter().flatten() {
        let path = path.trim_start_matches('-');
        let found = variables(&files.read(Path::new(path)).unwrap_or_default());
        environment.extend(found.into_iter().map(|(name, value)| (name, (value, path.to_owned()))));
    }
    Some(Unit { lists, environment })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_units_and_flags() {
        let sample = "# a\nA=\"--config=/a \\\n --reserved-cpus 1\"\nB='--kubelet-arg=root-dir=/b\n-v'\nExecStart=kubelet $A x${B}y\n";
        crate::fuzz::text(&[sample], |text| {
            let environment =
                variables(text).into_iter().map(|(name, value)| (name, (value, String::new()))).collect();
            let command = assignments(text).into_iter().flat_map(|(_, line)| words(&line));
            let command: Vec<_> = command.flat_map(|word| expand(&word, "", &environment)).collect();
            Flags::parse(command.iter().map(|(word, _)| (&**word, None))).get("config").is_some()
        });
    }
}
