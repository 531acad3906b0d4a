//! The static release binary.

use std::fmt;
use std::path::PathBuf;
use std::process::Command;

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

    /// As compilers and QEMU call it.
    pub fn cpu(self) -> &'static str {
        if self == Self::Amd64 { "x86_64" } else { "aarch64" }
    }

    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.cpu())
    }

    /// Has `cargo` build static binaries for it, with these flags for rustc.
    pub fn aim(self, cargo: &mut Command, flags: &[&str]) {
        let linker = format!("-Clinker={}-linux-gnu-gcc", self.cpu());
        let mut flags = [&["-Ctarget-feature=+crt-static"], flags].concat();
        if self.is_foreign() {
            flags.push(&linker);
            // The kernel programs need Rust's source anyway, so this spares a download.
            cargo.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
        }
        cargo.args(["--target", &self.target()]).env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    }

    pub fn require_compiler(self) -> Result<()> {
        let tools = if self == Self::Amd64 { host::CROSS_AMD64 } else { host::CROSS_ARM64 };
        if self.is_foreign() { host::require(tools) } else { Ok(()) }
    }

    fn is_foreign(self) -> bool {
        self.cpu() != std::env::consts::ARCH
    }
}

/// With symbols and frame pointers if it is `for_profiling`.
pub fn build(arch: Arch, for_profiling: bool) -> Result<PathBuf> {
    step(format!("Building the release binary for {arch}"));
    arch.require_compiler()?;
    let mut cargo = cargo();
    cargo.args(["build", "--locked", "--profile=shipped", "--package=allocguard"]);
    arch.aim(&mut cargo, for_profiling.then_some("-Cforce-frame-pointers=yes").as_slice());
    cargo.envs(for_profiling.then_some(("CARGO_PROFILE_SHIPPED_STRIP", "false"))).run()?;
    Ok(target_dir().join(arch.target()).join("shipped/allocguard"))
}
