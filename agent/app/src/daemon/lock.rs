//! One agent to a node.

use std::fs::{self, File, TryLockError};
use std::io::Write;

use anyhow::{Context, Result};

use crate::host::run_dir::{create_run_dir, run_file};

/// The kernel releases it when the process ends, however it ends.
pub struct Lock(#[expect(dead_code, reason = "held for its lock")] File);

#[derive(Debug, thiserror::Error)]
#[error("another agent runs on this node: {holder} holds {}", run_file("lock").display())]
pub struct Held {
    holder: String,
}

/// It may have ended since.
pub fn last_holder() -> Option<u32> {
    fs::read_to_string(run_file("lock")).ok()?.split(' ').nth(1)?.parse().ok()
}

pub fn acquire() -> Result<Lock> {
    let path = run_file("lock");
    create_run_dir()?;
    let file = File::options().create(true).append(true).open(&path);
    let mut file = file.with_context(|| format!("cannot open {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            return Err(Held { holder: fs::read_to_string(&path)?.trim().to_owned() }.into());
        }
        Err(TryLockError::Error(error)) => {
            return Err(error).context(format!("cannot lock {}", path.display()));
        }
    }
    file.set_len(0)?;
    // Not worth failing for on a full disk.
    let _ = writeln!(file, "pid {} (allocguard {})", std::process::id(), env!("CARGO_PKG_VERSION"));
    Ok(Lock(file))
}
