//! `cargo xtask build-ebpf`.

use std::env::consts::ARCH;

use anyhow::Result;

use crate::{setup, shell};

pub fn run() -> Result<()> {
    setup::run()?;
    let object = allocguard_ebpf_build::build(ARCH, &shell::target_dir().join("programs"))?;
    println!("{}", object.display());
    Ok(())
}
