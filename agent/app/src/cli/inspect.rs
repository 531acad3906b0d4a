//! `allocguard inspect`: state files as tables or JSON, on any machine.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::Serialize;

use super::{FOUND, Output};
use crate::sources::file::LedgerFile;
use crate::sources::kubelet::checkpoint::{
    Checkpoint, Checksum, CpuState, DeviceEntry, DeviceState, MemoryState,
};
use crate::text::{self, inert, table};

#[derive(clap::Args)]
pub struct Options {
    /// Kubelet checkpoints or ledger files; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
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
    #[serde(untagged)]
    Checkpoint(Checkpoint),
}

pub fn run(options: &Options) -> Result<u8> {
    let reports: Vec<_> = options.files.iter().map(|path| examine(path)).collect();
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
                Content::LedgerFile(_) => None,
            };
            Report { file, error: error.map(str::to_owned), content: Some(content) }
        }
    }
}

fn read(path: &Path) -> io::Result<String> {
    match path.to_str() {
        Some("-" | "/dev/stdin") => text::read_stream(io::stdin()),
        // What a shell makes of `<(ssh node cat ...)`.
        Some(name) if name.starts_with("/dev/fd/") => text::read_stream(File::open(path)?),
        _ => Ok(text::read(path)?.0),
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
    if text::content_lines(content).any(lists_workloads)
        || (is_json && content.contains("\"workloads\"") && !content.to_lowercase().contains("checksum"))
    {
        LedgerFile::parse(path, content).map(Content::LedgerFile)
    } else if is_json || content.trim().is_empty() {
        Checkpoint::parse(json).map(Content::Checkpoint)
    } else {
        bail!("it is neither a checkpoint of the kubelet nor a ledger file")
    }
}

impl Report {
    fn text(&self) -> Option<String> {
        let (title, body) = match self.content.as_ref()? {
            Content::Checkpoint(Checkpoint::Cpu(state)) => cpu_text(state),
            Content::Checkpoint(Checkpoint::Memory(state)) => memory_text(state),
            Content::Checkpoint(Checkpoint::Device(state)) => device_text(state),
            Content::LedgerFile(file) => ledger_text(file),
        };
        Some(format!("{}\n{body}", inert(&format!("{}: {title}", self.file))))
    }
}

fn tabulate<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let dash = |cell: String| if cell.is_empty() { "-".to_owned() } else { cell };
    let rows: Vec<Vec<String>> =
        [heading.map(str::to_owned)].into_iter().chain(rows).map(|row| row.map(dash).into()).collect();
    if rows.len() == 1 { "No entries.\n".to_owned() } else { table(&rows) }
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn verdict(checksum: Checksum) -> &'static str {
    match checksum {
        Checksum::Valid => "checksum valid",
        Checksum::Unchecked => "no checksum",
        Checksum::Invalid => "checksum WRONG",
    }
}

fn cpu_text(state: &CpuState) -> (String, String) {
    let pool = ["(shared pool)".to_owned(), String::new(), state.shared_cpus.to_string()];
    let pods =
        state.pod_cpus.iter().map(|(uid, cpus)| [uid.clone(), "(whole pod)".to_owned(), cpus.to_string()]);
    let entries = state.entries.iter().map(|entry| {
        [
            joined(&entry.pod_uid),
            joined(entry.container.iter().chain(&entry.container_id)),
            entry.cpus.to_string(),
        ]
    });
    let title =
        format!("cpu_manager_state v{}, policy {}, {}", state.version, state.policy, verdict(state.checksum));
    (title, tabulate(["POD UID", "CONTAINER", "CPUS"], [pool].into_iter().chain(pods).chain(entries)))
}

fn memory_text(state: &MemoryState) -> (String, String) {
    let rows = state.entries.iter().map(|entry| {
        let bytes = joined(entry.bytes.iter().map(|(kind, bytes)| format!("{kind} {bytes}")));
        [entry.pod_uid.clone(), entry.container.clone(), entry.mems.to_string(), bytes]
    });
    let title = format!(
        "memory_manager_state v{}, policy {}, {}",
        state.version,
        state.policy,
        verdict(state.checksum)
    );
    (title, tabulate(["POD UID", "CONTAINER", "NODES", "BYTES"], rows))
}

fn device_text(state: &DeviceState) -> (String, String) {
    let block = |entry: &DeviceEntry| {
        let response = &entry.response;
        let rows = [
            ("  devices", joined(&entry.device_ids)),
            ("  NUMA nodes", joined(&entry.numa_nodes)),
            (
                "  nodes",
                joined(
                    response
                        .device_nodes
                        .iter()
                        .map(|node| format!("{} ({})", node.host_path, node.permissions)),
                ),
            ),
            ("  CDI", joined(response.cdi_devices.iter().map(|device| &device.name))),
            (
                "  mounts",
                joined(
                    response
                        .mounts
                        .iter()
                        .map(|mount| format!("{} on {}", mount.host_path, mount.container_path)),
                ),
            ),
            ("  env", joined(response.env.iter().map(|(name, value)| format!("{name}={value}")))),
            (
                "  annotations",
                joined(response.annotations.iter().map(|(name, value)| format!("{name}={value}"))),
            ),
        ];
        let rows: Vec<_> = rows
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| vec![name.to_owned(), value])
            .collect();
        inert(&format!("pod {}, container {}: {}", entry.pod_uid, entry.container, entry.resource))
            + "\n"
            + &table(&rows)
    };
    let registered =
        state.registered.iter().map(|(resource, ids)| [resource.clone(), ids.len().to_string(), joined(ids)]);
    let body = state.entries.iter().map(block).collect::<String>()
        + &tabulate(["REGISTERED", "HEALTHY", "IDS"], registered);
    (format!("kubelet_internal_checkpoint, {}", verdict(state.checksum)), body)
}

fn ledger_text(file: &LedgerFile) -> (String, String) {
    let rows = file.workloads.iter().map(|entry| {
        let cpus = entry.cpus.as_ref().map_or_else(|| "(shared)".to_owned(), ToString::to_string);
        [
            entry.name().to_owned(),
            joined(entry.unit.iter().chain(&entry.cgroup)),
            cpus,
            joined(&entry.mems),
            joined(&entry.devices),
        ]
    });
    let pool = file
        .shared_cpus
        .as_ref()
        .map_or_else(|| "all that are not exclusive".to_owned(), ToString::to_string);
    (
        format!("ledger file, shared CPUs {pool}"),
        tabulate(["WORKLOAD", "UNIT OR CGROUP", "CPUS", "NODES", "DEVICES"], rows),
    )
}
