//! `cargo xtask setup`: the two things that a build needs besides Rust.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use allocguard_ebpf_build::{LINKER_VERSION, Toolchain};
use anyhow::{Context, Result, ensure};

use crate::packages::conda;
use crate::shell::{Run, cargo, step};

pub fn run() -> Result<()> {
    let toolchain = Toolchain::current()?;
    if !toolchain.has_source() {
        install_source(&toolchain)?;
    }
    if toolchain.linker().is_none() {
        install_linker(&toolchain)?;
    }
    Ok(())
}

fn install_source(toolchain: &Toolchain) -> Result<()> {
    step("Installing Rust's source (rust-src)");
    let rustup = Command::new("rustup").args(["component", "add", "rust-src"]).output();
    if rustup.is_ok() && toolchain.has_source() {
        return Ok(());
    }
    ensure!(
        toolchain.release == conda::RUST_SRC.version,
        "`rustup component add rust-src` failed. Put the source of Rust {} in {}",
        toolchain.release,
        toolchain.source_dir().display()
    );
    let source = conda::RUST_SRC.unpacked()?.join("lib/rustlib/src/rust");
    let destination = toolchain.source_dir();
    let partial = destination.with_extension("partial");
    fs::create_dir_all(&partial).with_context(|| format!("cannot create {}", partial.display()))?;
    Command::new("cp").arg("-RT").arg(source).arg(&partial).run()?;
    Ok(fs::rename(partial, destination)?)
}

/// Links bpf-linker against the compiler's own LLVM. That always reads the compiler's bitcode, and
/// needs no LLVM package, which most distributions carry in the wrong version.
fn install_linker(toolchain: &Toolchain) -> Result<()> {
    let root = toolchain.linker_root()?;
    step(format!("Building bpf-linker {LINKER_VERSION} into {}", root.display()));
    let llvm = compiler_llvm(toolchain)?;
    let lib = root.join("lib");
    if lib.exists() {
        fs::remove_dir_all(&lib)?;
    }
    fs::create_dir_all(&lib)?;
    symlink(&llvm, lib.join("libLLVM.so"))?;
    symlink(&llvm, lib.join(llvm.file_name().context("LLVM's path has no file name")?))?;
    cargo()
        .args(["install", "bpf-linker", "--version", LINKER_VERSION, "--locked", "--force", "--debug"])
        .args(["--no-default-features", "--features", &format!("llvm-{}", toolchain.llvm_major)])
        .arg("--root")
        .arg(&root)
        .env("LLVM_PREFIX", &root)
        .env_remove("CARGO_TARGET_DIR")
        .run()
}

fn compiler_llvm(toolchain: &Toolchain) -> Result<PathBuf> {
    let lib = toolchain.sysroot.join("lib");
    let mut files = fs::read_dir(&lib)?.flatten();
    let llvm = files.find(|file| file.file_name().to_string_lossy().starts_with("libLLVM.so."));
    llvm.map(|file| file.path()).with_context(|| {
        format!(
            "this Rust has no LLVM library in {}. Use a Rust from rustup, or put bpf-linker {LINKER_VERSION}, \
             built for LLVM {}, on PATH",
            lib.display(),
            toolchain.llvm_major
        )
    })
}
