//! Builds the kernel programs, which the agent embeds.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::Result;
use object::build::elf::{Builder, SectionData};
use object::elf::SHT_STRTAB;

fn main() -> Result<()> {
    for input in ["../../ebpf/abi", "../../ebpf/programs", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    // Every profile shares one build of the programs, in the folder that cargo marks as its own.
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = out_dir.ancestors().take(6).filter(|dir| dir.join("CACHEDIR.TAG").exists()).last();
    let programs_dir = target_dir.unwrap_or(&out_dir).join("programs");
    let object = allocguard_ebpf_build::build(&env::var("CARGO_CFG_TARGET_ARCH")?, &programs_dir)?;
    Ok(fs::write(out_dir.join("programs.o"), without_dwarf(&fs::read(object)?)?)?)
}

/// The linker has made BTF of it. It is most of the file, and would stay in the agent's memory.
fn without_dwarf(object: &[u8]) -> Result<Vec<u8>> {
    let (mut elf, mut stripped) = (Builder::read(object)?, Vec::new());
    for section in &mut elf.sections {
        section.delete = section.name.starts_with(b".debug_") || section.name.starts_with(b".rel.debug_");
    }
    // LLVM keeps the sections' names among the symbols', and this writer needs a table for each.
    let names = elf.sections.add();
    (names.name, names.sh_type, names.data) = (".shstrtab".into(), SHT_STRTAB, SectionData::SectionString);
    elf.write(&mut stripped)?;
    Ok(stripped)
}
