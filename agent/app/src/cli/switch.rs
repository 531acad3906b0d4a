//! `allocguard disarm`, `arm` and `unload`. None needs an agent, an API server or a valid configuration.

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::Output;
use crate::audit::Silences;
use crate::host::switch;
use crate::kernel::pins::{self, Pinned};
use crate::repair::fence;
use crate::repair::narrowed::{self, Undone};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    state: &'static str,
    /// Sets of pinned programs that were affected.
    programs: usize,
    /// Cgroups that were given back the CPUs which their orchestrator last sent.
    restored: usize,
    /// Cgroups for which that could not be done yet.
    kept: usize,
    /// Settings of the host that a fence had changed, and that were put back.
    unfenced: usize,
}

pub fn require_root() -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "this command needs root");
    Ok(())
}

pub fn pinned_programs() -> Result<Vec<Pinned>> {
    require_root()?;
    pins::all()
}

/// Each is tried, even if another fails.
pub fn remove_all(pinned: &[Pinned]) -> Result<()> {
    pinned.iter().map(Pinned::remove).fold(Ok(()), Result::and)
}

/// An agent that runs takes care of whatever is kept.
async fn undo_narrowing() -> Result<Undone> {
    let mut undone = narrowed::undo(&Settings::default().load_what_is_valid()).await?;
    undone.kept.retain(|_| !agent_runs());
    Ok(undone)
}

fn agent_runs() -> bool {
    crate::daemon::lock::acquire().is_err()
}

pub async fn disarm(options: Options) -> Result<u8> {
    let pinned = pinned_programs()?;
    // Each step is taken even if the other fails.
    let marked = switch::set_disarmed(true);
    pinned.iter().map(|programs| programs.set_disarmed(true)).fold(marked, Result::and)?;
    let (fence, undone) = (fence::take_down().await?, undo_narrowing().await?);
    let report = Report {
        state: "disarmed",
        programs: pinned.len(),
        restored: undone.restored,
        kept: undone.kept.len(),
        unfenced: fence.changes.len(),
    };
    options.output.print(&report, || {
        "Refusals and repairs are suspended until `allocguard arm` or a reboot.\n".to_owned()
    })?;
    undone.ensure_whole().and(fence::ensure_gone(&fence)).map(|()| 0)
}

pub fn arm(options: &Options) -> Result<u8> {
    let pinned = pinned_programs()?;
    switch::set_disarmed(false)?;
    if let Some(reason) = switch::reason_disarmed() {
        bail!("the node stays disarmed by {reason}");
    }
    if let Some(silence) = Silences::load(&Settings::default().load_what_is_valid().state_dir()).maintenance()
    {
        bail!("the node stays in maintenance until {}; see `allocguard maintenance --end`", silence.until);
    }
    pinned.iter().try_for_each(|programs| programs.set_disarmed(false))?;
    let report = Report { state: "armed", programs: pinned.len(), restored: 0, kept: 0, unfenced: 0 };
    options.output.print(&report, || {
        "Refusals and repairs are resumed, as far as the agent's mode has them.\n".to_owned()
    })?;
    Ok(0)
}

pub async fn unload(options: Options) -> Result<u8> {
    let pinned = pinned_programs()?;
    remove_all(&pinned)?;
    // An agent that goes on running would still repair, and would narrow again.
    let agent_runs = agent_runs();
    if agent_runs {
        switch::set_disarmed(true)?;
    }
    let (fence, undone) = (fence::take_down().await?, undo_narrowing().await?);
    let report = Report {
        state: "unloaded",
        programs: pinned.len(),
        restored: undone.restored,
        kept: undone.kept.len(),
        unfenced: fence.changes.len(),
    };
    let note = if agent_runs { " The running agent is disarmed until `allocguard arm`." } else { "" };
    options.output.print(&report, || format!("Nothing of allocguard is left in the kernel.{note}\n"))?;
    undone.ensure_whole().and(fence::ensure_gone(&fence)).map(|()| 0)
}
