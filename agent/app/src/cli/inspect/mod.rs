//! `allocguard inspect`: state files as tables or JSON, on any machine.

mod nomad;
mod tables;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use allocguard_core::model::Setting;
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{FOUND, Output};
use crate::authorities::cdi::{self, Spec};
use crate::authorities::devices::{Handout, Resolver};
use crate::authorities::file::LedgerFile;
use crate::authorities::koordinator::Allocation;
use crate::authorities::kubelet::checkpoint::Checkpoint;
use crate::authorities::kubelet::config::Document;
use crate::clients::kubernetes::Pod;
use crate::text;

#[derive(clap::Args)]
pub struct Options {
    /// Kubelet checkpoints and configuration, CDI specs, saved pods, saved answers of Nomad's API or ledger files; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The files are this machine's: look CDI names, PCI addresses and GPU UUIDs up on it
    #[arg(long)]
    on_node: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    file: String,
    #[serde(flatten)]
    content: Option<Content>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Content {
    LedgerFile(LedgerFile),
    CdiSpec(Spec),
    KubeletConfiguration {
        settings: Vec<Setting>,
    },
    KoordinatorPods {
        pods: Vec<Allocation>,
    },
    NomadAllocations {
        allocations: Vec<crate::clients::nomad::Allocation>,
    },
    NomadNode(crate::clients::nomad::Node),
    #[serde(untagged)]
    Checkpoint(Checkpoint),
}

pub fn run(options: &Options) -> Result<u8> {
    let mut reports: Vec<_> = options.files.iter().map(|path| examine(path)).collect();
    add_host_paths(&mut reports, options.on_node);
    options
        .output
        .print(&reports, || reports.iter().filter_map(Report::text).collect::<Vec<_>>().join("\n"))?;
    let errors: Vec<_> = reports
        .iter()
        .filter_map(|report| Some(format!("{}: {}", report.file, report.error.as_ref()?)))
        .collect();
    errors.iter().for_each(|error| super::complain(error));
    Ok(if errors.is_empty() { 0 } else { FOUND })
}

/// A CDI name is looked up in the specs that were given with the checkpoint, of which a later one wins.
fn add_host_paths(reports: &mut [Report], on_node: bool) {
    let mut by_name = BTreeMap::new();
    for report in &*reports {
        if let Some(Content::CdiSpec(spec)) = &report.content {
            by_name
                .extend(spec.devices.iter().map(|device| (device.name.clone(), device.host_paths.clone())));
        }
    }
    let mut resolver = on_node.then(|| Resolver::new(cdi::DEFAULT_FOLDERS.map(PathBuf::from).into()));
    let mut paths_of = |handout: Handout| {
        let mut paths: Vec<String> = handout.nodes.iter().map(|[path, ..]| (*path).to_owned()).collect();
        paths.extend(handout.cdi_names.iter().filter_map(|name| by_name.get(*name)).flatten().cloned());
        paths.extend(
            resolver
                .iter_mut()
                .flat_map(|here| here.resolve(&handout).nodes)
                .map(|node| node.host_path.to_string()),
        );
        let mut seen = std::collections::BTreeSet::new();
        paths.retain(|path| !path.is_empty() && seen.insert(path.clone()));
        paths
    };
    for report in reports {
        match &mut report.content {
            Some(Content::Checkpoint(Checkpoint::Device(state))) => {
                state.entries.iter_mut().for_each(|entry| entry.host_paths = paths_of(entry.handout()));
            }
            Some(Content::Checkpoint(Checkpoint::Dra(state))) => {
                let devices = state.claims.iter_mut().flat_map(|claim| &mut claim.devices);
                devices.for_each(|device| device.host_paths = paths_of(device.handout()));
            }
            _ => {}
        }
    }
}

fn examine(path: &Path) -> Report {
    let file = path.display().to_string();
    match read(path).map_err(anyhow::Error::from).and_then(|content| recognise(path, &content)) {
        Err(error) => Report { file, content: None, error: Some(format!("{error:#}")) },
        Ok(content) => {
            let error = match &content {
                Content::Checkpoint(Checkpoint::Device(state)) if state.problem().is_some() => {
                    state.problem()
                }
                Content::Checkpoint(checkpoint) => checkpoint.checksum().problem(),
                Content::KoordinatorPods { pods } => {
                    pods.iter().find_map(|pod| pod.cpu_problem.as_deref().or(pod.device_problem.as_deref()))
                }
                _ => None,
            };
            let flaw = |one: &Setting| Some(format!("{}: {}", one.spelling, one.flaw.as_ref()?));
            let error = match &content {
                Content::KubeletConfiguration { settings } => settings.iter().find_map(flaw),
                _ => error.map(str::to_owned),
            };
            Report { file, error, content: Some(content) }
        }
    }
}

fn read(path: &Path) -> io::Result<String> {
    match path.to_str() {
        Some("-" | "/dev/stdin") => text::read_pasted(io::stdin()),
        // What a shell makes of `<(ssh node cat ...)`.
        Some(name) if name.starts_with("/dev/fd/") => text::read_pasted(File::open(path)?),
        _ => Ok(text::read_typed(path)?.0),
    }
}

fn recognise(path: &Path, content: &str) -> Result<Content> {
    // A pasted file often begins with the command that printed it.
    let is_preamble = |line: &&str| {
        line.trim().is_empty() || ["#", "//", "$ "].iter().any(|start| line.trim_start().starts_with(start))
    };
    let json = &content[content.split_inclusive('\n').take_while(is_preamble).map(str::len).sum()..];
    let is_json = json.trim_start().starts_with('{');
    let lists_workloads = |line: &str| line.trim_start_matches(['[', ' ', '"']).starts_with("workload");
    if let Some(found) = nomad::recognise(json) {
        found
    } else if text::content_lines(content)
        .any(|line| line.contains("kind") && line.contains("KubeletConfiguration"))
    {
        let mut document = Document::default();
        document.add(&path.display().to_string(), content)?;
        Ok(Content::KubeletConfiguration { settings: document.settings().into_values().collect() })
    } else if content.contains("apiVersion") && content.contains("metadata") {
        pods(json, is_json)
    } else if text::content_lines(content).any(|line| line.contains("cdiVersion")) {
        Spec::parse(json).map(Content::CdiSpec)
    } else if text::content_lines(content).any(lists_workloads)
        || (is_json && content.contains("\"workloads\"") && !content.to_lowercase().contains("checksum"))
    {
        LedgerFile::parse(path, content).map(Content::LedgerFile)
    } else if is_json || content.trim().is_empty() {
        Checkpoint::parse(json).map(Content::Checkpoint)
    } else {
        bail!(
            "it is neither a checkpoint or configuration of the kubelet, a CDI spec, a pod, an answer of Nomad's nor a ledger file"
        )
    }
}

/// One pod or a list of them, as `kubectl get` prints it.
fn pods(content: &str, is_json: bool) -> Result<Content> {
    #[derive(Deserialize)]
    struct Saved {
        kind: String,
        items: Option<Vec<Pod>>,
    }
    let saved: Saved = if is_json { text::parse_json(content)? } else { text::parse_yaml(content)? };
    let pods = match &*saved.kind {
        "Pod" => vec![if is_json { text::parse_json(content)? } else { text::parse_yaml(content)? }],
        "List" | "PodList" => saved.items.unwrap_or_default(),
        other => bail!("it is a Kubernetes object of kind {other:?}, and not a pod"),
    };
    Ok(Content::KoordinatorPods { pods: pods.iter().map(Allocation::of).collect() })
}
