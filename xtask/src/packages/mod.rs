//! Getting programs by package name: for this machine from apt, for guests from Debian and conda-forge.

pub mod conda;
pub mod debian;
pub mod host;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::dist::Arch;
use crate::shell::{Run, cached, keyed, program, sha256};

/// Names [`test_tools`] to the tests.
pub const TOOLS_VARIABLE: &str = "ALLOCGUARD_TEST_TOOLS";

/// The folder with the programs that tests run on this machine. Debian 12's need a C library no newer than Ubuntu 22.04's.
pub fn test_tools() -> Result<PathBuf> {
    const DEBIAN: [&str; 7] =
        ["prometheus", "webhook", "rsyslog", "rsyslog-openssl", "libestr0", "libfastjson4", "etcd-server"];
    const CONDA: [(conda::Package, &str); 3] =
        [(conda::CONTROL_PLANE, "kube-apiserver"), (conda::KUBECTL, "kubectl"), (conda::HELM, "helm")];
    let programs: Vec<_> =
        CONDA.iter().map(|(package, name)| Ok((package.unpacked()?, name))).collect::<Result<_>>()?;
    let dir = cached(&keyed("test-tools", (DEBIAN, &programs)), |dir| {
        let index = debian::Index::fetch("bookworm", Arch::Amd64)?;
        DEBIAN.iter().try_for_each(|package| index.unpack(package, dir))?;
        for (folder, name) in &programs {
            symlink(folder.join("bin").join(name), dir.join("usr/bin").join(name))?;
        }
        Ok(())
    })?;
    Ok(dir.join("usr/bin"))
}

fn download(url: &str, to: &Path) -> Result<()> {
    host::require(host::DOWNLOAD)?;
    let flags = ["--fail", "--location", "--silent", "--show-error", "--retry", "5", "--output"];
    program("curl").args(flags).arg(to).arg(url).run()
}

fn download_checked(url: &str, expected: &str, to: &Path) -> Result<()> {
    download(url, to)?;
    let found = sha256(fs::read(to)?);
    ensure!(found == expected, "{url} has SHA-256 {found}, expected {expected}");
    Ok(())
}
