//! Debian 13 with chosen packages, and disks made of it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::dist::Arch;
use crate::packages::debian;
use crate::shell::{Run, as_root, cached, find_program, keyed, program, step};

/// A tar archive of the whole system. The `packages` are separated by commas.
pub fn install(packages: &str) -> Result<PathBuf> {
    let dir = cached(&keyed("debian-13", packages), |dir| {
        // This machine's own keyring may predate Debian 13. apt reads the copy as an unprivileged user.
        let keyrings = debian::unpacked("debian-archive-keyring", Arch::Amd64)?.join("usr/share/keyrings");
        let keyring = tempfile::Builder::new().suffix(".gpg").tempfile()?;
        fs::copy(keyrings.join("debian-archive-keyring.gpg"), keyring.path())?;
        step(format!("Installing Debian 13 for a guest, with mmdebstrap as root: {packages}"));
        let source =
            format!("deb [signed-by={}] http://{} trixie main", keyring.path().display(), debian::MIRROR);
        as_root("mmdebstrap")
            .args(["--variant=essential", "--format=tar", "--include", packages])
            .args(["--dpkgopt=path-exclude=/usr/share/doc/*", "--dpkgopt=path-exclude=/usr/share/locale/*"])
            .args(["trixie", "-", &source])
            .stdout(File::create(dir.join("root.tar"))?)
            .run()
    })?;
    Ok(dir.join("root.tar"))
}

/// Makes `disk` in `dir`, with the files of these archives.
pub fn make_disk(dir: &Path, archives: &[PathBuf]) -> Result<()> {
    step("Making a guest's disk");
    let root = tempfile::tempdir_in(dir)?;
    let script = r#"root=$1/root make=$2 disk=$3; shift 3; mkdir "$root"
        for archive; do tar -xf "$archive" -C "$root" || exit; done
        "$make" -q -t ext4 -d "$root" "$disk" 3G"#;
    program("fakeroot")
        .args(["sh", "-c", script, "sh"])
        .args([root.path(), &find_program("mke2fs").unwrap_or_else(|| "mke2fs".into()), &dir.join("disk")])
        .args(archives)
        .run()
}

/// What the benchmark compares allocguard with, and measures it by.
pub fn peers_disk() -> Result<PathBuf> {
    const PACKAGES: &str = "auditd,bpftrace,runc,linux-perf";
    Ok(cached(&keyed("peers-disk", PACKAGES), |dir| make_disk(dir, &[install(PACKAGES)?]))?.join("disk"))
}
