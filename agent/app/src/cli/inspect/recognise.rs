//! Telling what each part of a paste is.

use std::path::Path;

use anyhow::{Error, Result, anyhow, ensure};
use serde_json::Value;

use super::kubelet::concerns::{self, Concern};
use super::kubelet::wrappers::{self, Trail, Wrapped};
use super::kubelet::{self, Configuration, Extent, flags};
use super::paste::json::Part;
use super::paste::{Excerpt, blocks, json, yaml};
use super::pods::Object;
use super::{Content, nomad};
use crate::authorities::cdi::Spec;
use crate::authorities::file::LedgerFile;
use crate::authorities::kubelet::checkpoint::Checkpoint;
use crate::authorities::kubelet::config::first_document;
use crate::text;

const MAX_LINES: usize = 1_000_000;
const MAX_FOUND: usize = 100;
/// How often a file may stand as a string inside another.
const MAX_NESTING: usize = 4;

pub struct Found {
    pub line: usize,
    pub within: String,
    pub content: Result<Content>,
}

/// Where the text that is being searched stands in the paste.
#[derive(Default)]
struct Place {
    /// The line of the outermost document around it.
    line: Option<usize>,
    trail: Trail,
    nesting: usize,
    is_abridged: bool,
}

struct Search<'a> {
    path: &'a Path,
    found: Vec<Found>,
    /// What the first thing of another kind is. That matters only if nothing else is found.
    stranger: Option<Error>,
}

/// Returns at least one thing, or else why there is none.
pub fn all(path: &Path, pasted: &str) -> Result<Vec<Found>> {
    ensure!(!pasted.trim().is_empty(), "the file is empty");
    ensure!(pasted.lines().nth(MAX_LINES).is_none(), "it has more than {MAX_LINES} lines");
    let mut search = Search { path, found: Vec::new(), stranger: None };
    search.text(pasted, &Place::default())?;
    if !search.found.is_empty() {
        return Ok(search.found);
    }
    let mention =
        || pasted.lines().position(|line| !line.trim_start().starts_with('#') && kubelet::is_mentioned(line));
    Err(search.stranger.unwrap_or_else(|| match mention() {
        Some(index) => anyhow!(
            "line {} speaks of the kubelet's configuration or state, but nothing that bears on allocation \
             could be read from it; give the YAML, the JSON or the flags as the node has them",
            index + 1
        ),
        None => anyhow!(
            "it is neither a checkpoint or configuration of the kubelet, a CDI spec, a pod, an answer of Nomad's nor a ledger file"
        ),
    }))
}

fn is_cdi_spec(content: &str) -> bool {
    text::content_lines(content).any(|line| line.contains("cdiVersion")) && !content.contains("apiVersion")
}

fn lists_workloads(line: &str) -> bool {
    let after = line.trim_start_matches(['[', ' ', '"']).strip_prefix("workload");
    after.is_some_and(|after| {
        after
            .trim_start_matches(char::is_alphanumeric)
            .trim_start_matches(['"', ' '])
            .starts_with([':', '=', ']'])
    })
}

/// `grep` leaves only some lines of a JSON object.
fn parse_yaml(content: &str) -> Result<Value> {
    let members =
        || text::parse_saved_json(&format!("{{{}}}", content.trim_end().trim_end_matches(','))).ok();
    members().map_or_else(|| Ok(first_document(content)?.unwrap_or_default()), Ok)
}

/// What begins as JSON may be YAML with braces, unless it is a checkpoint.
fn parse_json(content: &str) -> Result<Value> {
    text::parse_saved_json(content).or_else(|error| {
        let may_be_yaml = !kubelet::is_state_mentioned(content);
        may_be_yaml.then(|| first_document(content).ok()?).flatten().ok_or(error)
    })
}

impl Search<'_> {
    fn add(&mut self, line: usize, trail: &Trail, content: Result<Content>) -> Result<()> {
        ensure!(
            self.found.len() < MAX_FOUND,
            "it holds more than {MAX_FOUND} files; give only those that matter"
        );
        self.found.push(Found { line, within: trail.to_string(), content });
        Ok(())
    }

    fn text(&mut self, pasted: &str, place: &Place) -> Result<()> {
        for block in blocks::split(pasted)? {
            if let Some(content) = (place.nesting == 0).then(|| self.ledger_or_spec(&block)).flatten() {
                self.add(block.line, &place.trail, content)?;
                continue;
            }
            for part in json::split(&block)? {
                match part {
                    Part::Json(excerpt) => self.json(&excerpt, place)?,
                    Part::Text(excerpt) => self.yaml_and_prose(&excerpt, place)?,
                }
            }
        }
        Ok(())
    }

    /// People check these files before they put them to use, so no line of one is passed over as prose.
    fn ledger_or_spec(&self, block: &Excerpt) -> Option<Result<Content>> {
        let first = text::content_lines(&block.text).find(|line| !line.starts_with("//"))?;
        let content = if first.starts_with('{') {
            return None;
        } else if is_cdi_spec(&block.text) {
            block.parse(Spec::parse).map(Content::CdiSpec)
        } else if text::content_lines(&block.text).any(lists_workloads) {
            block.parse(|content| LedgerFile::parse(self.path, content)).map(Content::LedgerFile)
        } else {
            return None;
        };
        let may_be_another = block.text.contains("apiVersion") || kubelet::is_mentioned(&block.text);
        (content.is_ok() || !may_be_another).then_some(content)
    }

    fn json(&mut self, excerpt: &Excerpt, place: &Place) -> Result<()> {
        let (json, line) = (&*excerpt.text, place.line.unwrap_or(excerpt.line));
        let (object, has_checksum) = (Object::of(json), json.to_lowercase().contains("checksum\""));
        let checkpoint = |json: &str| Checkpoint::parse(json).map(Content::Checkpoint);
        if object.is_none()
            && has_checksum
            && let Ok(content) = checkpoint(json)
        {
            return self.add(line, &place.trail, Ok(content));
        }
        let content = match &object {
            _ if place.nesting > 0 => None,
            Some(object) => object.has_pods().then(|| excerpt.parse(|json| object.pods(json))),
            None if nomad::is_answer(json) => Some(excerpt.parse(nomad::parse)),
            None if is_cdi_spec(json) => Some(excerpt.parse(Spec::parse).map(Content::CdiSpec)),
            None if !has_checksum
                && (json.contains("\"workloads\"") || text::content_lines(json).any(lists_workloads)) =>
            {
                Some(excerpt.parse(|json| LedgerFile::parse(self.path, json)).map(Content::LedgerFile))
            }
            None => None,
        };
        if let Some(content) = content {
            return self.add(line, &place.trail, content);
        }
        if !self.unwrap(excerpt, parse_json, place, Vec::new())?
            && place.nesting == 0
            && self.stranger.is_none()
        {
            match object.map_or_else(|| excerpt.parse(checkpoint), |object| Err(other_kind(&object))) {
                Err(error) => self.stranger = Some(error),
                content => self.add(line, &place.trail, content)?,
            }
        }
        Ok(())
    }

    fn yaml_and_prose(&mut self, excerpt: &Excerpt, place: &Place) -> Result<()> {
        let (documents, prose) = yaml::split(excerpt)?;
        if let Some(flags) = Configuration::of_flags(self.path, flags::of_commands(&prose)) {
            self.add(
                place.line.unwrap_or(excerpt.line),
                &place.trail,
                Ok(Content::KubeletConfiguration(flags)),
            )?;
        }
        let mut follows_configuration = false;
        for document in documents {
            let excerpt = &document.excerpt;
            let object = Object::of(&excerpt.text).filter(|_| place.nesting == 0);
            if let Some(object) = object.as_ref().filter(|object| object.has_pods()) {
                self.add(excerpt.line, &place.trail, excerpt.parse(|yaml| object.pods(yaml)))?;
                continue;
            }
            let skipped = document.skipped_line.map(concerns::of_skipped_line);
            let unread = (document.is_later && follows_configuration).then(concerns::of_later_document);
            let is_abridged = place.is_abridged || document.is_abridged;
            let place = Place { is_abridged, trail: place.trail.clone(), ..*place };
            let has_any =
                self.unwrap(excerpt, parse_yaml, &place, skipped.into_iter().chain(unread).collect())?;
            follows_configuration =
                has_any && object.as_ref().is_some_and(|object| object.kind == kubelet::KIND);
            if let Some(object) = object.filter(|_| !has_any) {
                self.stranger.get_or_insert_with(|| other_kind(&object));
            }
        }
        Ok(())
    }

    /// Adds all that a document holds of the kubelet's, and returns whether there was any.
    fn unwrap(
        &mut self,
        excerpt: &Excerpt,
        parse: fn(&str) -> Result<Value>,
        place: &Place,
        remarks: Vec<Concern>,
    ) -> Result<bool> {
        let (before, line) = (self.found.len(), place.line.unwrap_or(excerpt.line));
        let is_wanted = kubelet::is_mentioned(&excerpt.text)
            || (place.nesting == 0 && excerpt.text.contains("apiVersion"));
        let value = match if is_wanted { excerpt.parse(parse) } else { parse(&excerpt.text) } {
            Ok(value) => value,
            Err(error) if is_wanted => return self.add(line, &place.trail, Err(error)).map(|()| true),
            Err(_) => return Ok(false),
        };
        for (trail, wrapped) in wrappers::find(&value, &place.trail) {
            let configuration = match wrapped {
                Wrapped::Keys(keys, extent) => {
                    let extent = if place.is_abridged { Extent::Part } else { extent };
                    let mut configuration = Configuration::of_keys(self.path, keys, extent, &trail);
                    let repeated =
                        (trail == place.trail).then(|| concerns::of_repeated_key(excerpt)).flatten();
                    configuration.warnings.extend(remarks.iter().cloned().chain(repeated));
                    Some(configuration)
                }
                Wrapped::Flags(words) => Configuration::of_flags(self.path, words),
                Wrapped::Checkpoint(fields) => {
                    self.add(line, &trail, Checkpoint::parse(&fields.to_string()).map(Content::Checkpoint))?;
                    continue;
                }
                Wrapped::Text(text) if place.nesting < MAX_NESTING => {
                    self.text(
                        &text,
                        &Place { line: Some(line), trail, nesting: place.nesting + 1, ..*place },
                    )?;
                    continue;
                }
                Wrapped::Text(_) => None,
            };
            if let Some(configuration) = configuration {
                self.add(line, &trail, Ok(Content::KubeletConfiguration(configuration)))?;
            }
        }
        Ok(self.found.len() > before)
    }
}

fn other_kind(object: &Object) -> Error {
    anyhow!(
        "it is a Kubernetes object of kind {:?}, which is not a pod and has none of the kubelet's settings for allocation",
        object.kind
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_pastes() {
        let samples = [
            "é@b:~$ cat a\n{\"policyName\":\"static\",\"defaultCpuSet\":\"0\",\n\"checksum\":0}é@b:~$ cat <<END\n> kubeReserved: {cpu: 1}\nEND\n",
            "It is:\n```yaml\n---\nkind: ConfigMap\ndata:\n  a: |\n    kind: KubeletConfiguration\n    ...\n    syncFrequency: 1m\n```\nWhy?",
            "kubelet-arg:\n- reserved-cpus=0\n\nAnd so\n❯ kubelet --cpu-manager-policy static \\\n --kube-reserved=cpu=1\nsee {\"kubeletconfig\":{\"maxPods\":1}}",
        ];
        crate::fuzz::text(&samples, |text| {
            all(Path::new("paste"), text).is_ok_and(|found| found.iter().all(|one| one.content.is_ok()))
        });
    }
}
