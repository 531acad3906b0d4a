//! The last release, built from the repository's history for the scenarios that upgrade from it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::payload::guest_cargo;
use crate::dist::Arch;
use crate::shell::{Run, cached, step, target_dir, workspace};

const COMMIT: &str = "11c9f31";

pub fn binary() -> Result<PathBuf> {
    let folder = cached(&format!("released-{COMMIT}"), |folder| {
        step(format!("Building the last release, {COMMIT}"));
        let archive = Command::new("git").args(["archive", COMMIT]).current_dir(workspace()).read();
        let archive =
            archive.context("the last release is not in this clone; try `git fetch --unshallow`")?;
        let (source, mut archive) = (tempfile::tempdir()?, tar::Archive::new(&archive[..]));
        // Cargo goes by dates, and must not take another release's build for this one's.
        archive.set_preserve_mtime(false);
        archive.unpack(&source)?;
        let built = target_dir().join("released");
        guest_cargo("build")
            .arg("--bin=allocguard")
            .current_dir(&source)
            .env("CARGO_TARGET_DIR", &built)
            .run()?;
        Ok(fs::copy(built.join(Arch::Amd64.target()).join("guest/allocguard"), folder.join("allocguard"))
            .map(drop)?)
    })?;
    Ok(folder.join("allocguard"))
}
