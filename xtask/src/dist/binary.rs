//! The static release binary.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::packages::host;
use crate::shell::{Run, cargo, step, target_dir};

/// By the names that Debian and OCI share.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Amd64 { "amd64" } else { "arm64" })
    }
}

impl Arch {
    pub fn native() -> Result<Self> {
        match std::env::consts::ARCH {
            "x86_64" => Ok(Self::Amd64),
            "aarch64" => Ok(Self::Arm64),
            other => bail!("allocguard does not run on {other}"),
        }
    }
}

/// With symbols and frame pointers if it is `for_profiling`.
pub fn build(arch: Arch, for_profiling: bool) -> Result<PathBuf> {
    step(format!("Building the release binary for {arch}"));
    let (cpu, cross_tools) = match arch {
        Arch::Amd64 => ("x86_64", host::CROSS_AMD64),
        Arch::Arm64 => ("aarch64", host::CROSS_ARM64),
    };
    let target = format!("{cpu}-unknown-linux-gnu");
    let mut flags = vec!["-Ctarget-feature=+crt-static".to_owned()];
    let mut cargo = cargo();
    cargo.args(["build", "--locked", "--profile=shipped", "--package=allocguard", "--target", &target]);
    if for_profiling {
        flags.push("-Cforce-frame-pointers=yes".to_owned());
        cargo.env("CARGO_PROFILE_SHIPPED_STRIP", "false");
    }
    if arch != Arch::native()? {
        host::require(cross_tools)?;
        flags.push(format!("-Clinker={cpu}-linux-gnu-gcc"));
        // The kernel programs need Rust's source anyway, so this spares a download.
        cargo.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
    }
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")).run()?;
    Ok(target_dir().join(target).join("shipped/allocguard"))
}
