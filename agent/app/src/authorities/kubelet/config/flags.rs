//! The kubelet's command line.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Only these and the lists are kept: another flag may hold a secret.
const READ: [&str; 12] = [
    "cgroup-driver",
    "config",
    "config-dir",
    "container-runtime-endpoint",
    "cpu-manager-policy",
    "cpu-manager-reconcile-period",
    "kubelet-args-file",
    "memory-manager-policy",
    "reserved-cpus",
    "root-dir",
    "topology-manager-policy",
    "topology-manager-scope",
];
/// Given more than once, these add up.
const LISTS: [&str; 6] = [
    "cpu-manager-policy-options",
    "topology-manager-policy-options",
    "eviction-hard",
    "kube-reserved",
    "system-reserved",
    "reserved-memory",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flags {
    values: BTreeMap<String, String>,
    /// The file that each stands in, where it was read from one.
    #[serde(skip)]
    files: BTreeMap<String, String>,
}

impl Flags {
    /// Reads `--name=value` and `--name value`.
    pub fn parse<'a>(words: impl IntoIterator<Item = (&'a str, Option<&'a str>)>) -> Self {
        let (mut flags, mut words) = (Self::default(), words.into_iter().peekable());
        while let Some((word, file)) = words.next() {
            let Some(flag) = word.strip_prefix("--") else { continue };
            let (name, value) = flag.split_once('=').unwrap_or_else(|| {
                (flag, words.next_if(|(next, _)| !next.starts_with("--")).map_or("", |(next, _)| next))
            });
            let (name, value) = (name.trim_start_matches('-').replace('_', "-"), value.trim_matches('"'));
            let is_list = LISTS.contains(&&*name);
            if is_list || READ.contains(&&*name) {
                let earlier = flags
                    .get(&name)
                    .filter(|_| is_list)
                    .map(|earlier| format!("{earlier};"))
                    .unwrap_or_default();
                flags.files.extend(file.map(|file| (name.clone(), file.to_owned())));
                flags.values.insert(name, earlier + value);
            }
        }
        flags
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub fn file_of(&self, name: &str) -> &str {
        self.files.get(name).map_or("the command line", String::as_str)
    }

    pub fn with_default(mut self, name: &str, value: &str) -> Self {
        self.values.entry(name.to_owned()).or_insert_with(|| value.to_owned());
        self
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        self.values.remove(name)
    }

    pub fn has_all_of(&self, other: &Self) -> bool {
        other.values.keys().all(|name| self.values.contains_key(name))
    }

    pub fn means_the_same_as(&self, other: &Self) -> bool {
        self.values == other.values
    }
}
