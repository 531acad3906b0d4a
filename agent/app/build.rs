//! Builds the kernel programs, which the agent embeds.

use std::env;
use std::path::PathBuf;

use anyhow::Result;

fn main() -> Result<()> {
    for input in ["../../ebpf/abi", "../../ebpf/programs", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    // Every profile shares one build of the programs, in the folder that cargo marks as its own.
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = out_dir.ancestors().take(6).filter(|dir| dir.join("CACHEDIR.TAG").exists()).last();
    let programs_dir = target_dir.unwrap_or(&out_dir).join("programs");
    let object = allocguard_ebpf_build::build(&env::var("CARGO_CFG_TARGET_ARCH")?, &programs_dir)?;
    std::fs::copy(object, out_dir.join("programs.o"))?;
    Ok(())
}
