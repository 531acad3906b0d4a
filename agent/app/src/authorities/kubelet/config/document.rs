//! The kubelet's configuration file, drop-ins and flags, merged as the kubelet merges them.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use allocguard_core::model::Unreadable;
use anyhow::{Result, bail};
use serde_json::{Map, Value};

use super::files::Files;
use super::flags::Flags;
use crate::text;

#[derive(Default)]
pub struct Document {
    pub flags: Flags,
    merged: Value,
    /// By the path of each key, the file that last set it.
    origins: BTreeMap<String, String>,
    pub unreadable: Option<Unreadable>,
    /// A file is closed to this user, which is no fault of the node.
    pub is_denied: bool,
    pub is_missing: bool,
}

/// Of several YAML documents the kubelet reads the first, and of a repeated key the last.
pub fn first_document(content: &str) -> Result<Option<Value>> {
    if let Ok(json) = text::parse_saved_json(content) {
        return Ok(Some(json));
    }
    let options =
        serde_saphyr::options! { duplicate_keys: serde_saphyr::options::DuplicateKeyPolicy::LastWins };
    match serde_saphyr::from_multiple_with_options(content, options) {
        Ok(documents) => Ok(documents.into_iter().next()),
        Err(error) => bail!("{}", text::yaml_error(&error, content)),
    }
}

pub fn parse(content: &str) -> Result<Map<String, Value>> {
    match first_document(content)? {
        Some(Value::Object(keys)) => Ok(keys),
        None | Some(Value::Null) => bail!("it is empty"),
        Some(_) => {
            let first = text::content_lines(content).next();
            let line = content.lines().position(|line| Some(line.trim()) == first).unwrap_or(0) + 1;
            bail!("it has no keys at line {line}")
        }
    }
}

impl Document {
    pub fn load(flags: Flags, working_dir: &Path, files: &mut Files) -> Self {
        let named = |flag| flags.get(flag).filter(|path| !path.is_empty()).map(|path| working_dir.join(path));
        let mut paths = Vec::from_iter(named("config"));
        paths.extend(named("config-dir").map(|folder| files.drop_ins(&folder, true)).unwrap_or_default());
        Self::merge_files(flags, &paths, files)
    }

    pub fn merge_files(flags: Flags, paths: &[PathBuf], files: &mut Files) -> Self {
        let mut document = Self { flags, ..Self::default() };
        for path in paths {
            let read = files.read_yaml(path).map_err(anyhow::Error::from);
            if let Err(error) = read.and_then(|content| document.add(&path.display().to_string(), &content)) {
                document.note_unreadable(path, &error);
            }
        }
        document
    }

    pub fn note_unreadable(&mut self, path: &Path, error: &anyhow::Error) {
        let failure = error.downcast_ref().map(std::io::Error::kind);
        self.is_denied |= failure == Some(ErrorKind::PermissionDenied);
        self.is_missing |= failure == Some(ErrorKind::NotFound);
        let (file, cause) = (path.display().to_string(), format!("{error:#}"));
        self.unreadable.get_or_insert(Unreadable { file, cause, writer: None });
    }

    pub fn add(&mut self, file: &str, content: &str) -> Result<()> {
        parse(content).map(|keys| self.add_keys(file, keys))
    }

    pub fn add_keys(&mut self, file: &str, keys: Map<String, Value>) {
        for (key, value) in &keys {
            let inner = value.as_object().into_iter().flatten().map(|(inner, _)| format!("{key}.{inner}"));
            self.origins.extend(inner.chain([key.clone()]).map(|path| (path, file.to_owned())));
        }
        json_patch::merge(&mut self.merged, &keys.into());
    }

    pub fn from_value(merged: Value) -> Self {
        Self { merged, ..Self::default() }
    }

    /// A key such as `kubeReserved.cpu`, with its file.
    pub fn get(&self, path: &str) -> Option<(&Value, Option<&String>)> {
        let value = match path.split_once('.') {
            Some((outer, inner)) => self.merged.get(outer)?.get(inner),
            None => self.merged.get(path),
        };
        Some((value?, self.origins.get(path)))
    }

    fn text(&self, flag: &str, key: &str) -> Option<&str> {
        self.flags.get(flag).or_else(|| self.get(key)?.0.as_str()).filter(|text| !text.is_empty())
    }

    pub fn reconcile_period(&self) -> Option<std::time::Duration> {
        humantime::parse_duration(self.text("cpu-manager-reconcile-period", "cpuManagerReconcilePeriod")?)
            .ok()
    }

    pub fn runtime_socket(&self) -> Option<PathBuf> {
        Some(
            self.text("container-runtime-endpoint", "containerRuntimeEndpoint")?
                .trim_start_matches("unix://")
                .into(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_kubelet_configurations() {
        let sample = "--kube-reserved=cpu=1,memory=1Gi --reserved-memory=0:memory=1Gi;1:memory=2Gi --eviction-hard=memory.available<5%\n\
            cpuManagerPolicy: static\ncpuManagerPolicyOptions: {full-pcpus-only: 'true'}\nreservedSystemCPUs: 0-1\n\
            cpuManagerReconcilePeriod: 1m5.5s\nsystemReserved: {cpu: 500m}\ncontainerRuntimeEndpoint: unix:///a\n\
            reservedMemory: [{numaNode: 0, limits: {memory: 1Gi}}]\n";
        crate::fuzz::text(&[sample], |text| {
            let (command, content) = text.split_once('\n').unwrap_or_default();
            let flags = Flags::parse(command.split(' ').map(|word| (word, None)));
            let merged = parse(content).unwrap_or_default().into();
            let document = Document { flags, merged, ..Document::default() };
            let (settings, period) = (document.settings(), document.reconcile_period());
            document.runtime_socket().is_some() && period.is_some() && !settings.is_empty()
        });
    }
}
