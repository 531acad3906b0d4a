//! The first file system of every guest, and all that a small guest has.

use std::fs::{self, File};
use std::io::Cursor;
use std::path::PathBuf;

use anyhow::Result;
use cpio::NewcBuilder;

use super::Kernel;
use crate::dist::Arch;
use crate::packages::debian;
use crate::shell::{cached, keyed};

const INIT: &str = include_str!("../../guest/init");
pub const COMMAND_SERVER: &str = include_str!("../../guest/lab-commands");

pub fn busybox(arch: Arch) -> Result<PathBuf> {
    Ok(debian::unpacked("busybox-static", arch)?.join("usr/bin/busybox"))
}

pub fn build(kernel: Kernel) -> Result<PathBuf> {
    let kernel_files = kernel.files()?;
    let dir = cached(&keyed("initramfs", (&kernel_files, INIT, COMMAND_SERVER)), |dir| {
        let folder = |name: &str| (NewcBuilder::new(name).mode(0o040_755), Cursor::new(Vec::new()));
        let file =
            |name: &str, content: Vec<u8>| (NewcBuilder::new(name).mode(0o100_755), Cursor::new(content));
        let mut entries = vec![
            folder("bin"),
            folder("modules"),
            file("init", INIT.into()),
            file("bin/lab-commands", COMMAND_SERVER.into()),
            file("bin/busybox", fs::read(busybox(kernel.arch())?)?),
        ];
        for module in fs::read_dir(kernel_files.join("modules"))? {
            let module = module?;
            entries
                .push(file(&format!("modules/{}", module.file_name().display()), fs::read(module.path())?));
        }
        cpio::write_cpio(entries.into_iter(), File::create(dir.join("initramfs"))?)?;
        Ok(())
    })?;
    Ok(dir.join("initramfs"))
}
