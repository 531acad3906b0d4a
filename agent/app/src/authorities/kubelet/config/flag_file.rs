//! MicroK8s's file of flags, in which kubelite fills in variables from its environment.

use std::collections::BTreeMap;
use std::path::Path;

use super::files::Files;
use super::flags::Flags;
use crate::text;

pub type Variables = BTreeMap<String, String>;

/// Replaces `$NAME` and `${NAME}`. A variable that is not set is empty.
fn expand<'a>(word: &str, variable: &impl Fn(&str) -> Option<&'a String>) -> String {
    let mut parts = word.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let end =
            part.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').unwrap_or(part.len());
        match part.strip_prefix('{').and_then(|braced| braced.split_once('}')).unwrap_or(part.split_at(end)) {
            ("", _) => expanded.extend(["$", part]),
            (name, after) => expanded.extend([variable(name).map_or("", String::as_str), after]),
        }
    }
    expanded
}

fn parse<'a>(path: &Path, content: &str, variable: impl Fn(&str) -> Option<&'a String>) -> Flags {
    let words = text::content_lines(content).flat_map(str::split_whitespace);
    let words: Vec<_> = words.map(|word| expand(&word.replace(['"', '\''], ""), &variable)).collect();
    Flags::parse(words.iter().map(|word| (&**word, path.to_str())))
}

pub fn read(path: &Path, variables: &Variables, files: &mut Files) -> Option<Flags> {
    Some(parse(path, &files.read(path).ok()?, |name| variables.get(name)))
}

/// The snap's folders, and the variables that bear on a flag that allocguard reads. Another may hold a secret.
pub fn worth_keeping(path: &Path, variables: &Variables, files: &mut Files) -> Variables {
    let content = files.read(path).unwrap_or_default();
    let without =
        |left_out: &str| parse(path, &content, |name| variables.get(name).filter(|_| name != left_out));
    let is_kept = |name: &str| {
        ["SNAP", "SNAP_COMMON", "SNAP_DATA"].contains(&name)
            || (content.contains(name) && without(name) != without(""))
    };
    variables
        .iter()
        .filter(|(name, _)| is_kept(name))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_flag_files() {
        let value = "/a".to_owned();
        crate::fuzz::text(&["# a\n--root-dir=${A}/b\n--config \"$A/é$\"\n"], |text| {
            parse(Path::new("/"), text, |_| Some(&value)).get("config").is_some()
        });
    }
}
