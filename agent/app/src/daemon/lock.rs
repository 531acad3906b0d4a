//! One agent to a node.

use std::fs::{self, File, TryLockError};
use std::io::Write;

use anyhow::{Context, Result, bail};

use super::{create_run_dir, run_file};

/// The kernel releases it when the process ends, however it ends.
pub struct Lock(#[expect(dead_code, reason = "held for its lock")] File);

pub fn acquire() -> Result<Lock> {
    let path = run_file("lock");
    create_run_dir()?;
    let file = File::options().create(true).append(true).open(&path);
    let mut file = file.with_context(|| format!("cannot open {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            bail!(
                "another agent runs on this node: {} holds {}",
                fs::read_to_string(&path)?.trim(),
                path.display()
            )
        }
        Err(TryLockError::Error(error)) => {
            return Err(error).context(format!("cannot lock {}", path.display()));
        }
    }
    file.set_len(0)?;
    // Only a courtesy to the next agent, and not worth failing for on a full disk.
    let _ = writeln!(file, "pid {} (allocguard {})", std::process::id(), env!("CARGO_PKG_VERSION"));
    Ok(Lock(file))
}
