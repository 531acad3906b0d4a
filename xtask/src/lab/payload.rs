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
use crate::packages::host;
use crate::shell::{Run, cargo, step, target_dir, workspace};

const BINARIES: [&str; 8] = [
    "allocguard",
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
    cargo_for(Arch::Amd64, subcommand)
}

fn cargo_for(arch: Arch, subcommand: &str) -> Command {
    let mut cargo = cargo();
    cargo.args([subcommand, "--locked", "--profile=guest", "--workspace"]).args([
        "--exclude=xtask",
        "--exclude=allocguard-programs",
        "--exclude=allocguard-ebpf-build",
    ]);
    arch.aim(&mut cargo, &[]);
    cargo
}

/// Each binary by its name in the guest.
type Binaries = Vec<(&'static str, PathBuf)>;

fn built(target_dir: &Path, arch: Arch, names: &[&'static str]) -> Binaries {
    names.iter().map(|name| (*name, target_dir.join(arch.target()).join("guest").join(name))).collect()
}

pub struct Payload {
    disk: NamedTempFile,
}

impl Payload {
    pub fn build() -> Result<Self> {
        Self::pack(Self::build_only(&BINARIES)?)
    }

    pub fn for_the_demo() -> Result<Self> {
        Self::pack(Self::build_only(&["allocguard", "scenarios", "device-plugin"])?)
    }

    pub fn for_arm64() -> Result<Self> {
        step("Building allocguard and the scenarios for the arm64 guests");
        Arch::Arm64.require_compiler()?;
        host::require(host::ARM64_GUESTS)?;
        // In one folder, this and the native build would each make the other's macros stale.
        let folder = target_dir().join("arm64");
        cargo_for(Arch::Arm64, "build").arg("--target-dir").arg(&folder).run()?;
        Self::pack(built(&folder, Arch::Arm64, &BINARIES))
    }

    /// What [`Self::build`] has built, and the last release beside it.
    pub fn with_release() -> Result<Self> {
        let release = ("allocguard-released", released::binary()?);
        Self::pack([built(&target_dir(), Arch::Amd64, &BINARIES), vec![release]].concat())
    }

    pub fn with_agent(agent: &Path) -> Result<Self> {
        Self::pack([Self::build_only(&BINARIES[1..])?, vec![("allocguard", agent.to_owned())]].concat())
    }

    fn build_only(names: &[&'static str]) -> Result<Binaries> {
        step("Building what runs in the guests");
        guest_cargo("build").args(names.iter().map(|name| format!("--bin={name}"))).run()?;
        Ok(built(&target_dir(), Arch::Amd64, names))
    }

    fn pack(binaries: Binaries) -> Result<Self> {
        let disk = NamedTempFile::new_in(target_dir())?;
        let mut tar = tar::Builder::new(disk.as_file());
        for (name, path) in binaries {
            add_file(&mut tar, name, 0o755, &fs::read(path)?)?;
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
        target_dir().join(Arch::Amd64.target()).join("guest").join(name)
    }

    pub fn disk(&self) -> &Path {
        self.disk.path()
    }
}
