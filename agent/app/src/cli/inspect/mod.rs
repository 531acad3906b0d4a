//! `allocguard inspect`: state files as tables or JSON, on any machine, in whatever a person has pasted them.

mod double_owners;
mod host_paths;
mod kubelet;
mod nomad;
mod paste;
mod pods;
mod recognise;
mod tables;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use allocguard_core::model::CpuSet;
use anyhow::Result;
use serde::Serialize;

use self::kubelet::Configuration;
use self::recognise::Found;
use super::{FOUND, Output};
use crate::authorities::cdi::Spec;
use crate::authorities::file::LedgerFile;
use crate::authorities::koordinator::Allocation;
use crate::authorities::kubelet::checkpoint::Checkpoint;
use crate::host::cpusets;
use crate::text;

#[derive(clap::Args)]
pub struct Options {
    /// Kubelet checkpoints and configuration, CDI specs, saved pods, saved answers of Nomad's API or ledger files; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The files are this machine's: look CDI names, PCI addresses, GPU UUIDs and the online CPUs up on it
    #[arg(long)]
    on_node: bool,
    /// The node's online CPUs, such as 0-63, for telling whether its kubelet would start
    #[arg(long, value_name = "LIST")]
    online_cpus: Option<CpuSet>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    file: String,
    /// Where it begins, in a file that holds several things.
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<usize>,
    /// The keys that lead to it, in a document that wraps it.
    #[serde(skip_serializing_if = "String::is_empty")]
    within: String,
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
    KubeletConfiguration(Configuration),
    KoordinatorPods {
        pods: Vec<Allocation>,
    },
    NomadAllocations {
        allocations: Vec<nomad::Saved>,
    },
    NomadNode(crate::clients::nomad::Node),
    #[serde(untagged)]
    Checkpoint(Checkpoint),
}

pub fn run(options: &Options) -> Result<u8> {
    let mut reports: Vec<_> = options.files.iter().flat_map(|path| examine(path)).collect();
    host_paths::add(&mut reports, options.on_node);
    let online = options.online_cpus.clone().or_else(|| options.on_node.then(cpusets::online_cpus)?);
    kubelet::start::judge(&mut reports, online.as_ref());
    options
        .output
        .print(&reports, || reports.iter().filter_map(Report::text).collect::<Vec<_>>().join("\n"))?;
    let errors: Vec<_> = reports
        .iter()
        .filter_map(|report| Some(format!("{}: {}", report.place(), report.error.as_ref()?)))
        .collect();
    errors.iter().for_each(|error| super::complain(error));
    Ok(if errors.is_empty() { 0 } else { FOUND })
}

/// Returns at least one report.
fn examine(path: &Path) -> Vec<Report> {
    let found = read(path).map_err(anyhow::Error::from).and_then(|pasted| recognise::all(path, &pasted));
    let found =
        found.unwrap_or_else(|error| vec![Found { line: 1, within: String::new(), content: Err(error) }]);
    let are_several = found.len() > 1;
    let report = |Found { line, within, content }| {
        let error = content.as_ref().map_or_else(|error| Some(format!("{error:#}")), Content::problem);
        let error = error.as_deref().map(allocguard_core::model::abridged);
        let (file, line) = (path.display().to_string(), are_several.then_some(line));
        Report { file, line, within, content: content.ok(), error }
    };
    found.into_iter().map(report).collect()
}

fn read(path: &Path) -> io::Result<String> {
    match path.to_str() {
        Some("-" | "/dev/stdin") => text::read_pasted(io::stdin()),
        // What a shell makes of `<(ssh node cat ...)`.
        Some(name) if name.starts_with("/dev/fd/") => text::read_pasted(File::open(path)?),
        _ => Ok(text::read_typed(path)?.0),
    }
}

impl Report {
    fn place(&self) -> String {
        let line = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        let within = if self.within.is_empty() { "" } else { ", in " };
        format!("{}{line}{within}{}", self.file, self.within)
    }
}

impl Content {
    /// What is wrong with it, although it can be shown.
    fn problem(&self) -> Option<String> {
        match self {
            Self::Checkpoint(checkpoint) => {
                let own = match checkpoint {
                    Checkpoint::Cpu(state) => double_owners::in_checkpoint(state),
                    Checkpoint::Device(state) => {
                        return state.problem().or(state.checksum.problem()).map(Into::into);
                    }
                    Checkpoint::Memory(_) | Checkpoint::Dra(_) => None,
                };
                let damage = checkpoint.checksum().problem().map(str::to_owned);
                damage.into_iter().chain(own).reduce(|damage, own| format!("{damage}; {own}"))
            }
            Self::LedgerFile(file) => double_owners::in_ledger_file(file),
            Self::KoordinatorPods { pods } => {
                pods.iter().find_map(|pod| pod.cpu_problem.clone().or_else(|| pod.device_problem.clone()))
            }
            Self::KubeletConfiguration(configuration) => configuration.problem(),
            Self::CdiSpec(_) | Self::NomadAllocations { .. } | Self::NomadNode(_) => None,
        }
    }
}
