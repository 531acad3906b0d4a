//! `cargo xtask dist`: all that is shipped. It needs no container engine.

pub mod binary;
pub mod chart;
mod host_packages;
mod image;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

pub use self::binary::Arch;
use crate::packages::host;
use crate::setup;
use crate::shell::{sha256, step, target_dir};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CHECKSUMS: &str = "SHA256SUMS";

#[derive(clap::Args)]
pub struct Options {
    /// Also build for this architecture, with Debian's cross compiler
    #[arg(long, value_name = "ARCH")]
    also: Option<Arch>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::run()?;
    let folder = release(options.also)?;
    print!("{}:\n{}", folder.display(), fs::read_to_string(folder.join(CHECKSUMS))?);
    Ok(())
}

/// Returns the folder with the artefacts.
pub fn release(also: Option<Arch>) -> Result<PathBuf> {
    let architectures = [Arch::native()?].into_iter().chain(also);
    let binaries =
        architectures.map(|arch| Ok((arch, binary::build(arch, false)?))).collect::<Result<Vec<_>>>()?;
    let folder = target_dir().join("dist");
    package(&binaries, &folder)?;
    Ok(folder)
}

/// The first binary must run here: it writes the manual page and the completions.
pub fn package(binaries: &[(Arch, PathBuf)], folder: &Path) -> Result<()> {
    step(format!("Packaging into {}", folder.display()));
    host::require(host::PACKAGING)?;
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    for (arch, path) in binaries {
        fs::copy(path, folder.join(format!("allocguard-linux-{arch}")))?;
        let binary = fs::read(path)?;
        fs::write(
            folder.join(format!("allocguard-{VERSION}-{arch}.oci.tar")),
            image::archive(&binary, *arch)?,
        )?;
        let files = host_packages::Files::gather(binary, &binaries[0].1)?;
        files.write_deb(*arch, &folder.join(format!("allocguard_{VERSION}_{arch}.deb")))?;
        fs::write(folder.join(format!("allocguard-{VERSION}-linux-{arch}.tar.gz")), files.tarball()?)?;
    }
    chart::package(folder)?;
    let mut names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    names.sort();
    let line =
        |name| Ok(format!("{}  {}\n", sha256(fs::read(folder.join(&name))?), Path::new(&name).display()));
    Ok(fs::write(folder.join(CHECKSUMS), names.into_iter().map(line).collect::<Result<String>>()?)?)
}
