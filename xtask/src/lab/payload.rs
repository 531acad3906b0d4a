//! The binaries under test. They reach a guest as a tar archive on a disk of their own.

use std::fs;
use std::io::{Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

use super::released;
use crate::archive::add_file;
use crate::dist::{self, Arch};
use crate::shell::{Run, cargo, step, target_dir, workspace};

pub(super) const TARGET: &str = "x86_64-unknown-linux-gnu";
const HELPERS: [&str; 7] = [
    "scenarios",
    "device-plugin",
    "dra-driver",
    "cpu-placer",
    "socket-plugin",
    "csi-plugin",
    "nomad-device-plugin",
];
/// Fixed, because a saved guest remembers the size of its disks.
const DISK_SIZE: u64 = 256 << 20;
/// Where a second archive begins, which only the scenarios that install something unpack.
const PACKAGES_AT: u64 = 128 << 20;

/// `cargo SUBCOMMAND` for static binaries. Unit tests use it too, so that dependencies are built once.
pub fn guest_cargo(subcommand: &str) -> Command {
    let mut cargo = cargo();
    cargo
        .args([subcommand, "--locked", "--profile=guest", "--target", TARGET])
        .args([
            "--workspace",
            "--exclude=xtask",
            "--exclude=allocguard-programs",
            "--exclude=allocguard-ebpf-build",
        ])
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    cargo
}

pub struct Payload {
    disk: NamedTempFile,
}

impl Payload {
    pub fn build() -> Result<Self> {
        step("Building allocguard and the scenarios for the guests");
        guest_cargo("build").run()?;
        Self::pack(&[("allocguard", &Self::binary("allocguard"))])
    }

    /// What [`Self::build`] has built, and the last release beside it.
    pub fn with_release() -> Result<Self> {
        Self::pack(&[
            ("allocguard", &Self::binary("allocguard")),
            ("allocguard-released", &released::binary()?),
        ])
    }

    pub fn with_agent(agent: &Path) -> Result<Self> {
        step("Building the scenarios for the guests");
        guest_cargo("build").args(HELPERS.map(|name| format!("--bin={name}"))).run()?;
        Self::pack(&[("allocguard", agent)])
    }

    fn pack(agents: &[(&str, &Path)]) -> Result<Self> {
        let disk = NamedTempFile::new_in(target_dir())?;
        let mut tar = tar::Builder::new(disk.as_file());
        for (name, agent) in agents {
            add_file(&mut tar, name, 0o755, &fs::read(agent)?)?;
        }
        for name in HELPERS {
            add_file(&mut tar, name, 0o755, &fs::read(Self::binary(name))?)?;
        }
        let file = tar.into_inner()?;
        ensure!(file.metadata()?.len() <= PACKAGES_AT, "the binaries have outgrown the payload disk");
        file.set_len(DISK_SIZE)?;
        Ok(Self { disk })
    }

    /// Adds `dist/` and `deploy/`. The packages hold the release binary, or else the one that is built already.
    pub fn add_packages(&self, is_release: bool) -> Result<()> {
        let mut folder = target_dir().join("guest-dist");
        if is_release {
            folder = dist::release(None)?;
        } else {
            dist::package(&[(Arch::Amd64, Self::binary("allocguard"))], &folder)?;
        }
        let mut disk = self.disk.as_file();
        disk.seek(SeekFrom::Start(PACKAGES_AT))?;
        let mut tar = tar::Builder::new(disk);
        tar.append_dir_all("dist", folder)?;
        tar.append_dir_all("deploy", workspace().join("deploy"))?;
        ensure!(
            tar.into_inner()?.metadata()?.len() == DISK_SIZE,
            "the packages have outgrown the payload disk"
        );
        Ok(())
    }

    pub fn binary(name: &str) -> PathBuf {
        target_dir().join(TARGET).join("guest").join(name)
    }

    pub fn disk(&self) -> &Path {
        self.disk.path()
    }
}
