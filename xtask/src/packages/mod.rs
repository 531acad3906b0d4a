//! Getting programs by package name: for this machine from apt, for guests from Debian and conda-forge.

pub mod conda;
pub mod debian;
pub mod host;

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell::{Run, program, sha256};

fn download(url: &str, to: &Path) -> Result<()> {
    host::require(host::DOWNLOAD)?;
    let flags = ["--fail", "--location", "--silent", "--show-error", "--retry", "5", "--output"];
    program("curl").args(flags).arg(to).arg(url).run()
}

fn download_checked(url: &str, expected: &str, to: &Path) -> Result<()> {
    download(url, to)?;
    let found = sha256(fs::read(to)?);
    ensure!(found == expected, "{url} has SHA-256 {found}, expected {expected}");
    Ok(())
}
