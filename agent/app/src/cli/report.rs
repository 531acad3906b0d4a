//! `allocguard report`: one archive for a bug report, from which `check --from` can judge the node again.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::Serialize;

use super::check::{self, Recording};
use super::{Output, doctor};
use crate::audit::Silences;
use crate::audit::journal::{self, Entry, Series};
use crate::authorities::kubelet::checkpoint::Checkpoint;
use crate::daemon::client;
use crate::settings::Settings;
use crate::text;

const FOLDER: &str = "allocguard-report";
const RECORDING: &str = "scan.cbor";
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// How many records of each series go into a report.
const MOST_RECORDS: usize = 5000;
const MAX_UNPACKED_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// Where to write it, or - for stdout [default: allocguard-report-NODE-TIME.tar.gz]
    #[arg(value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    settings: Settings,
}

fn json(name: &str, value: &impl Serialize) -> Result<(String, Vec<u8>)> {
    Ok((name.to_owned(), text::inert_json(serde_json::to_string_pretty(value)? + "\n").into_bytes()))
}

/// A device plugin's answer can set any variable, so that checkpoint goes in decoded and without their values.
fn state_file(path: &Path) -> Option<Result<(String, Vec<u8>)>> {
    let (name, (content, _)) = (format!("state/{}", path.file_name()?.to_str()?), text::read(path).ok()?);
    if !path.ends_with("kubelet_internal_checkpoint") {
        return Some(Ok((name, content.into_bytes())));
    }
    let Ok(Checkpoint::Device(mut state)) = Checkpoint::parse(&content) else { return None };
    for response in state.entries.iter_mut().map(|entry| &mut entry.response) {
        response
            .env
            .values_mut()
            .chain(response.annotations.values_mut())
            .for_each(|value| *value = "(left out)".to_owned());
    }
    Some(json(&format!("{name}.json"), &state))
}

fn recent_records(settings: &Settings) -> Vec<u8> {
    let (_, state_dir) = (client::wait_for_journal(settings), settings.state_dir());
    let recent =
        |series| journal::newest_first(&state_dir, series, 0..=u64::MAX, u64::MAX, "").take(MOST_RECORDS);
    let mut all: Vec<_> = Series::BOTH.into_iter().flat_map(recent).collect();
    all.sort_by_key(|entry| entry.seq);
    all.dedup_by_key(|entry| entry.seq);
    Entry::join(&all)
}

fn pack<W: Write>(target: W, files: &[(String, Vec<u8>)]) -> Result<W> {
    let mut archive = tar::Builder::new(GzEncoder::new(target, Compression::default()));
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o600);
        header.set_size(content.len() as u64);
        header.set_mtime(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        archive.append_data(&mut header, Path::new(FOLDER).join(name), &content[..])?;
    }
    Ok(archive.into_inner()?.finish()?)
}

/// Only its owner can read it, and it replaces no other file.
pub fn create(path: &Path) -> Result<File> {
    Ok(File::options().write(true).create_new(true).mode(0o600).open(path)?)
}

pub fn usual_name(node: &str) -> PathBuf {
    let node =
        String::from_iter(node.chars().filter(|letter| letter.is_ascii_alphanumeric() || *letter == '-'));
    format!("{FOLDER}-{node}-{}.tar.gz", UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()).into()
}

pub async fn run(options: Options) -> Result<u8> {
    let settings = super::prepare(options.settings)?;
    let mut monitor = check::scan(&settings, true).await?;
    let silences = Silences::load(&settings.state_dir());
    let overview = monitor.overview(&silences, true);
    let recording = Recording::of(&mut monitor, &settings, &silences);
    let mut scan = Vec::new();
    ciborium::into_writer(&recording, &mut scan)?;
    let mut files = vec![
        ("version".to_owned(), format!("{VERSION}\n").into_bytes()),
        json("check.json", &recording.judge(&monitor.rounds.engine))?,
        json("status.json", &overview)?,
        json("kubelet-configuration.json", &monitor.rounds.engine.setup().config)?,
        json("doctor.json", &doctor::examine(&settings).await?)?,
        ("records.jsonl".to_owned(), recent_records(&settings)),
        (RECORDING.to_owned(), scan),
    ];
    files.extend(
        monitor
            .host
            .authorities
            .locate()
            .iter()
            .filter_map(|path| state_file(path))
            .collect::<Result<Vec<_>>>()?,
    );

    let path = options.file.unwrap_or_else(|| usual_name(&settings.node_name()));
    if path == Path::new("-") {
        return Ok(pack(std::io::stdout(), &files)?.flush().map(|()| 0)?);
    }
    let write = || anyhow::Ok(pack(create(&path)?, &files)?.sync_all()?);
    write().with_context(|| format!("cannot write {}", path.display()))?;
    let (file, names) = (path.display().to_string(), Vec::from_iter(files.iter().map(|(name, _)| name)));
    let text = format!(
        "Wrote {file}. It names workloads, processes and paths, and has no command line, variable or token."
    );
    options
        .output
        .print(&serde_json::json!({"file": file, "contents": names}), || text::inert(&text) + "\n")?;
    Ok(0)
}

pub fn read(path: &Path) -> Result<Recording> {
    let unpack = || {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let (mut archive, mut version) =
            (tar::Archive::new(GzDecoder::new(File::open(path)?).take(MAX_UNPACKED_BYTES)), String::new());
        for entry in archive.entries()? {
            let entry = entry
                .context("it is not an archive of `allocguard report`, or is larger than 256 MiB unpacked")?;
            if entry.path()?.ends_with("version") {
                entry.take(64).read_to_string(&mut version)?;
            } else if entry.path()?.ends_with(RECORDING) {
                let version = version.trim();
                let other = format!(
                    "its scan cannot be read; it is from allocguard {version}, and this is {VERSION}"
                );
                return ciborium::from_reader(entry).context(other);
            }
        }
        anyhow::bail!("it holds no {RECORDING}")
    };
    unpack().with_context(|| format!("cannot use {}", path.display()))
}
