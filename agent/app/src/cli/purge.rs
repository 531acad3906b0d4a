//! `allocguard purge`: what a stopped agent has left on this node goes.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};

use super::{print, switch};
use crate::audit::{self, Cluster, Metrics};
use crate::clients::kubernetes::Server;
use crate::daemon::{host_copy, http, succession};
use crate::host::run_dir::RUN_DIR;
use crate::repair::{fence, narrowed};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Options {
    /// Keep the journal, the silences and the sinks' cursors
    #[arg(long, env = "ALLOCGUARD_KEEP_JOURNAL", value_parser = clap::builder::BoolishValueParser::new())]
    keep_journal: bool,
    /// Afterwards answer /readyz until stopped, as a DaemonSet's pod must
    #[arg(long)]
    stay: bool,
    #[command(flatten)]
    settings: Settings,
}

fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
        .with_context(|| format!("cannot remove {}", path.display()))
}

/// The folder may be one that others use too, so it goes only if nothing else is in it.
fn remove_own(folder: &Path, names: &[impl AsRef<Path>]) -> Result<()> {
    names.iter().try_for_each(|name| remove(&folder.join(name)))?;
    if folder.file_name().is_some_and(|name| name.to_string_lossy().contains("allocguard")) {
        let _ = fs::remove_dir(folder);
    }
    Ok(())
}

pub async fn run(options: Options) -> Result<u8> {
    // A configuration on which the agent cannot start must not keep it from being removed.
    let settings = options.settings.load_what_is_valid();
    switch::require_root()?;
    let lock = succession::take_node().context("stop the agent first")?;
    switch::remove_all(&switch::pinned_programs()?)?;
    fence::ensure_gone(&fence::take_down().await?)?;
    narrowed::undo(&settings).await?.ensure_whole()?;
    if !options.keep_journal {
        remove_own(&settings.state_dir(), &audit::STATE_ENTRIES)?;
    }
    if let Some((copy, name)) = host_copy::path().as_ref().and_then(|copy| Some((copy, copy.file_name()?))) {
        remove_own(&copy.with_file_name(""), &[name])?;
    }
    remove(Path::new(RUN_DIR))?;
    drop(lock);
    if settings.report_to_cluster != Some(false)
        && let Some(server) = Server::find(settings.kubeconfig.as_deref(), &settings.node_name())?
    {
        Cluster::clear_node(server).await.context("cannot remove the node's condition or taint")?;
    }
    print("allocguard has been purged from this node.\n")?;
    if options.stay {
        http::serve(http::bind(settings.listen()).await?, Metrics::new().into()).await;
    }
    Ok(0)
}
