//! conda-forge packages, fixed by file name and digest. None needs its dependencies, so no solver is used.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{Run, cached, program, step};

const CHANNEL: &str = "https://conda.anaconda.org/conda-forge";

#[derive(Debug)]
pub struct Package {
    name: &'static str,
    pub version: &'static str,
    platform: &'static str,
    /// The file name after the version: build string and format.
    suffix: &'static str,
    sha256: &'static str,
}

pub const RUST_SRC: Package = Package {
    name: "rust-src",
    version: "1.95.0",
    platform: "noarch",
    suffix: "unix_1.conda",
    sha256: "a7b1e29ef7ed01394b4df8a74dc26a75b51107cad1a9a3140b784ae12e78c97e",
};

pub const CARGO_DENY: Package = Package {
    name: "cargo-deny",
    version: "0.19.0",
    platform: "linux-64",
    suffix: "hb17b654_0.conda",
    sha256: "2fde7b941f0dbffabd1bbf73bd28bc7f68b122b3aa096fb8da26feca76000ce8",
};

pub const KUBELET_NEW: Package = Package {
    name: "kubernetes-node",
    version: "1.34.3",
    platform: "linux-64",
    suffix: "h6950dcc_0.conda",
    sha256: "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
};

pub const CONTROL_PLANE: Package = Package {
    name: "kubernetes-server",
    version: "1.34.3",
    platform: "linux-64",
    suffix: "h6950dcc_0.conda",
    sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
};

pub const KUBECTL: Package = Package {
    name: "kubernetes-client",
    version: "1.34.3",
    platform: "linux-64",
    suffix: "h6950dcc_0.conda",
    sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
};

pub const HELM: Package = Package {
    name: "kubernetes-helm",
    version: "3.19.0",
    platform: "linux-64",
    suffix: "h519d9b9_0.conda",
    sha256: "fe3c66055645592d83f85603ad03392cb1df5fa205786f6b3dd5e8548009a899",
};

pub const KUBELET_OLD: Package = Package {
    name: "kubernetes-node",
    version: "1.23.5",
    platform: "linux-64",
    suffix: "h77c71de_0.tar.bz2",
    sha256: "d3547492c55f455bafb2af1458eb218bd78e74f5475b4667028760b4a983710d",
};

pub const NOMAD_NEW: Package = Package {
    name: "nomad",
    version: "1.11.3",
    platform: "linux-64",
    suffix: "h7c397b8_0.conda",
    sha256: "c74ba7ce3b5a9c420276cadcc49cd996f628b513d950450cf798ddc1852f7dc1",
};

/// The last one with the earlier cgroup layouts.
pub const NOMAD_OLD: Package = Package {
    name: "nomad",
    version: "1.6.3",
    platform: "linux-64",
    suffix: "hd590300_0.conda",
    sha256: "5abd4e6f56ea301eaef82a34a4ec148cae0e0fc3377b5e12ea7086834061596f",
};

impl Package {
    /// The folder with the package's files.
    pub fn unpacked(&self) -> Result<PathBuf> {
        let Self { name, version, platform, suffix, sha256 } = self;
        cached(&format!("{name}-{version}"), |dir| {
            step(format!("Downloading {name} {version} from conda-forge"));
            let work = tempfile::tempdir_in(dir)?;
            let mut archive = work.path().join(suffix);
            super::download_checked(
                &format!("{CHANNEL}/{platform}/{name}-{version}-{suffix}"),
                sha256,
                &archive,
            )?;
            if suffix.ends_with(".conda") {
                let inner = work.path().join("files.tar.zst");
                fs::write(&inner, program("unzip").arg("-p").arg(&archive).arg("pkg-*").read()?)?;
                archive = inner;
            }
            program("tar").args(["--no-same-owner", "-xf"]).arg(archive).arg("-C").arg(dir).run()
        })
    }
}
