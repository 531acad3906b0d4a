//! Programs that must be installed on this machine.

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, as_root, find_program, step};

/// A program, and the Debian or Ubuntu package that holds it.
type Tool = (&'static str, &'static str);

pub const DOWNLOAD: &[Tool] = &[
    ("curl", "curl"),
    ("update-ca-certificates", "ca-certificates"),
    ("unzip", "unzip"),
    ("zstd", "zstd"),
    ("xz", "xz-utils"),
    ("bzip2", "bzip2"),
];

pub const LAB: &[Tool] = &[
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("mmdebstrap", "mmdebstrap"),
    ("dpkg-deb", "dpkg"),
    ("mke2fs", "e2fsprogs"),
    ("fakeroot", "fakeroot"),
    ("depmod", "kmod"),
    ("openssl", "openssl"),
];

pub const ARM64_GUESTS: &[Tool] = &[("qemu-system-aarch64", "qemu-system-arm")];

/// libFuzzer is C++.
pub const FUZZING: &[Tool] = &[("c++", "g++")];

pub const PACKAGING: &[Tool] = &[("dpkg-deb", "dpkg")];

/// Each brings its C library.
pub const CROSS_ARM64: &[Tool] = &[("aarch64-linux-gnu-gcc", "crossbuild-essential-arm64")];
pub const CROSS_AMD64: &[Tool] = &[("x86_64-linux-gnu-gcc", "crossbuild-essential-amd64")];

/// Installs whichever of `tools` are missing.
pub fn require(tools: &[Tool]) -> Result<()> {
    let has_apt = find_program("apt-get").is_some();
    let missing: Vec<_> = tools
        .iter()
        // Other systems manage their certificates under other names.
        .filter(|(_, package)| has_apt || *package != "ca-certificates")
        .filter(|(program, _)| find_program(program).is_none())
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let programs: Vec<_> = missing.iter().map(|(program, _)| *program).collect();
    let packages: Vec<_> = missing.iter().map(|(_, package)| *package).collect();
    let advice =
        format!("install these programs: {} (in Debian: {})", programs.join(", "), packages.join(" "));
    ensure!(has_apt, "this system has no apt-get; {advice}");

    step(format!("Installing with apt-get: {}", packages.join(" ")));
    // One broken third-party repository fails the update, though the lists that matter arrive.
    as_root("apt-get").args(["update", "-qq"]).status().context(advice.clone())?;
    as_root("env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "--no-install-recommends"])
        .args(packages)
        .run()
        .context(advice)
}
