//! Compiles the kernel programs with the stable toolchain that builds the agent.
//!
//! Shared by the agent's `build.rs` and by `cargo xtask`, so that both find the same linker.

#![forbid(unsafe_code)]

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

/// The bpf-linker release that `cargo xtask setup` installs.
pub const LINKER_VERSION: &str = "0.13.0";

const PACKAGE: &str = "allocguard-programs";
const TARGET: &str = "bpfel-unknown-none";

/// Where downloads, tools and guest images are kept, outside the checkout.
pub fn cache_dir() -> Result<PathBuf> {
    let from = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    from("ALLOCGUARD_BUILD_CACHE")
        .or_else(|| Some(from("XDG_CACHE_HOME")?.join("allocguard")))
        .or_else(|| Some(from("HOME")?.join(".cache/allocguard")))
        .context("no place for the build cache: set HOME or ALLOCGUARD_BUILD_CACHE")
}

/// The Rust compiler in use.
pub struct Toolchain {
    pub release: String,
    pub llvm_major: String,
    pub sysroot: PathBuf,
}

impl Toolchain {
    pub fn current() -> Result<Self> {
        let version = rustc(&["-vV"])?;
        let field = |name: &str| {
            let value = version.lines().find_map(|line| line.strip_prefix(name));
            value.with_context(|| format!("`rustc -vV` printed no `{name}` line"))
        };
        Ok(Self {
            release: field("release: ")?.to_owned(),
            llvm_major: field("LLVM version: ")?.chars().take_while(char::is_ascii_digit).collect(),
            sysroot: rustc(&["--print", "sysroot"])?.trim().into(),
        })
    }

    /// Where rustup puts the `rust-src` component. `core` is built from it for the BPF target.
    pub fn source_dir(&self) -> PathBuf {
        self.sysroot.join("lib/rustlib/src/rust")
    }

    pub fn has_source(&self) -> bool {
        self.source_dir().join("library/core").is_dir()
    }

    /// The linker reads the compiler's bitcode, so each compiler release has its own.
    pub fn linker_root(&self) -> Result<PathBuf> {
        Ok(cache_dir()?.join(format!("bpf-linker-{LINKER_VERSION}-rust-{}", self.release)))
    }

    /// The cached linker, or else one on `PATH`.
    pub fn linker(&self) -> Option<PathBuf> {
        let cached = self.linker_root().ok().map(|root| root.join("bin"));
        let path = env::var_os("PATH").unwrap_or_default();
        cached.into_iter().chain(env::split_paths(&path)).map(|dir| dir.join("bpf-linker")).find(|linker| {
            Command::new(linker).arg("--version").output().is_ok_and(|run| run.status.success())
        })
    }
}

fn rustc(args: &[&str]) -> Result<String> {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let output = Command::new(rustc).args(args).output().context("cannot run rustc")?;
    ensure!(output.status.success(), "rustc failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// `cargo SUBCOMMAND` for the programs, which are to run on a machine of architecture `arch`.
pub fn cargo(subcommand: &str, arch: &str, target_dir: &Path) -> Result<Command> {
    let toolchain = Toolchain::current()?;
    let (true, Some(linker)) = (toolchain.has_source(), toolchain.linker()) else {
        bail!(
            "building the kernel programs needs Rust's source and bpf-linker {LINKER_VERSION}. Run `cargo xtask \
             setup` in a checkout, or run `rustup component add rust-src` and put a bpf-linker built for LLVM {} \
             on PATH",
            toolchain.llvm_major
        );
    };
    let rustflags = [
        format!("-Clinker={}", linker.display()),
        "-Clink-arg=--btf".to_owned(),
        format!("--cfg=bpf_target_arch=\"{arch}\""),
    ];
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../programs"))
        .args([subcommand, "--package", PACKAGE, "--profile=ebpf", "--target", TARGET, "-Zbuild-std=core"])
        .arg("--target-dir")
        .arg(target_dir)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f"))
        // Under `cargo clippy` this names clippy, which would then lint instead of build.
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    Ok(cargo)
}

/// Builds the programs and returns the path of the object file.
pub fn build(arch: &str, target_dir: &Path) -> Result<PathBuf> {
    let status = cargo("build", arch, target_dir)?.status().context("cannot run cargo")?;
    ensure!(status.success(), "the kernel programs did not build");
    Ok(target_dir.join(TARGET).join("ebpf").join(PACKAGE))
}
