//! Single Debian packages for the guests and the tests, whatever this machine's own distribution.
//!
//! The index arrives over TLS and carries each file's digest.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::dist::Arch;
use crate::shell::{Run, cached, program, step};

pub const MIRROR: &str = "deb.debian.org/debian";

/// The packages of one Debian suite.
pub struct Index(String);

impl Index {
    pub fn fetch(suite: &str, arch: Arch) -> Result<Self> {
        let file = tempfile::NamedTempFile::new()?;
        super::download(
            &format!("https://{MIRROR}/dists/{suite}/main/binary-{arch}/Packages.xz"),
            file.path(),
        )?;
        Ok(Self(program("xz").arg("-dc").arg(file.path()).read_text()?))
    }

    pub fn field(&self, package: &str, field: &str) -> Option<&str> {
        let heading = format!("Package: {package}\n");
        let stanza = self.0.split("\n\n").find(|stanza| stanza.starts_with(&heading))?;
        stanza.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(": "))
    }

    pub fn has(&self, package: &str) -> bool {
        self.field(package, "Version").is_some()
    }

    pub fn unpack(&self, package: &str, into: &Path) -> Result<()> {
        let field =
            |name| self.field(package, name).with_context(|| format!("Debian has no package {package}"));
        step(format!("Downloading {package} {} from Debian", field("Version")?));
        let deb = tempfile::NamedTempFile::new_in(into)?;
        super::download_checked(
            &format!("https://{MIRROR}/{}", field("Filename")?),
            field("SHA256")?,
            deb.path(),
        )?;
        program("dpkg-deb").arg("--extract").arg(deb.path()).arg(into).run()
    }
}

/// The folder with the files of one package of Debian 13.
pub fn unpacked(package: &str, arch: Arch) -> Result<PathBuf> {
    cached(&format!("{package}-{arch}"), |dir| Index::fetch("trixie", arch)?.unpack(package, dir))
}
