//! The operator's off switch. It is made of files, so that it works with no agent.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::files::replace_file;
use super::run_dir::{create_run_dir, run_file};

const LASTING_MARKER: &str = "/etc/allocguard/disarmed";
const BOOT_ARGUMENT: &str = "allocguard.disarm";

fn marker() -> PathBuf {
    run_file("disarmed")
}

/// It holds the label's key.
fn label_marker() -> PathBuf {
    run_file("disarmed-by-label")
}

/// The files whose changes an agent must notice.
pub fn files() -> [PathBuf; 3] {
    [marker(), label_marker(), LASTING_MARKER.into()]
}

pub fn reason_disarmed() -> Option<String> {
    let booted_so = fs::read_to_string("/proc/cmdline").is_ok_and(|line| {
        line.split_whitespace()
            .any(|word| word.strip_prefix(BOOT_ARGUMENT).is_some_and(|rest| ["", "=1"].contains(&rest)))
    });
    if booted_so {
        Some(format!("the boot argument {BOOT_ARGUMENT}"))
    } else if Path::new(LASTING_MARKER).exists() {
        Some(format!("the file {LASTING_MARKER}"))
    } else if let Ok(key) = fs::read_to_string(label_marker()) {
        Some(format!("the node label {key}"))
    } else {
        marker().exists().then(|| "`allocguard disarm`".to_owned())
    }
}

/// Touches nothing unless it is a change: a touch would reset the action limit.
pub fn set_disarmed_by_label(key: Option<&str>) -> Result<()> {
    let marker = label_marker();
    match key {
        _ if fs::read_to_string(&marker).ok().as_deref() == key => Ok(()),
        Some(key) => replace_file(&marker, key.as_bytes()),
        None => fs::remove_file(&marker).with_context(|| format!("cannot remove {}", marker.display())),
    }
}

/// Either way the marker changes, which also tells an agent to reset its action limit.
pub fn set_disarmed(disarmed: bool) -> Result<()> {
    create_run_dir()?;
    let changed =
        File::create(marker()).and_then(|_| if disarmed { Ok(()) } else { fs::remove_file(marker()) });
    changed
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
        .with_context(|| format!("cannot change {}", marker().display()))
}
