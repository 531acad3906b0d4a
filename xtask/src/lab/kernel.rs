//! Stock Debian kernels, with the few modules that guests use.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::dist::Arch;
use crate::packages::debian::Index;
use crate::shell::{Run, cached, keyed, program};

const MODULES: [&str; 10] = [
    "virtio_pci",
    "virtio_blk",
    "virtio_net",
    "crc32c",
    "ext4",
    "overlay",
    "brd",
    "vfio-pci",
    "vfio_iommu_type1",
    "pci-stub",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kernel {
    pub series: &'static str,
    suite: &'static str,
    /// Used for as long as Debian's mirrors carry it, and then the suite's current kernel is.
    release: &'static str,
}

impl Kernel {
    pub const V5_10: Self = Self { series: "5.10", suite: "bullseye", release: "5.10.0-32-amd64" };
    pub const V6_1: Self = Self { series: "6.1", suite: "bookworm", release: "6.1.0-50-amd64" };
    pub const V6_12: Self = Self { series: "6.12", suite: "trixie", release: "6.12.117+deb13-amd64" };
    pub const REAL_TIME: Self = Self { series: "6.12-rt", release: "6.12.117+deb13-rt-amd64", ..Self::V6_12 };
    pub const NEWEST: Self = Self { series: "7.3", suite: "trixie-backports", release: "7.3.4+deb13-amd64" };
    pub const ARM64: Self = Self { series: "6.12-arm64", release: "6.12.117+deb13-arm64", ..Self::V6_12 };
    /// It cannot attach programs to its functions.
    pub const OLD_ARM64: Self = Self { series: "6.1-arm64", release: "6.1.0-50-arm64", ..Self::V6_1 };

    pub fn arch(&self) -> Arch {
        if self.release.ends_with("arm64") { Arch::Arm64 } else { Arch::Amd64 }
    }

    /// A folder with `vmlinuz`, and `modules/` numbered in the order of loading.
    pub fn files(&self) -> Result<PathBuf> {
        cached(&keyed(&format!("linux-{}", self.series), (self, MODULES)), |dir| {
            let index = Index::fetch(self.suite, self.arch())?;
            let release = self.available_release(&index)?;
            let root = tempfile::tempdir_in(dir)?;
            for part in ["image", "binary", "base", "modules"] {
                let package = format!("linux-{part}-{release}");
                if index.has(&package) {
                    index.unpack(&package, root.path())?;
                }
            }
            if !root.path().join("lib").exists() {
                symlink("usr/lib", root.path().join("lib"))?;
            }
            let image = [format!("boot/vmlinuz-{release}"), format!("lib/modules/{release}/vmlinuz")]
                .map(|path| root.path().join(path))
                .into_iter()
                .find(|path| path.is_file());
            fs::copy(image.context("the kernel package holds no vmlinuz")?, dir.join("vmlinuz"))?;
            copy_modules(root.path(), release, &dir.join("modules"))
        })
    }

    fn available_release<'a>(&self, index: &'a Index) -> Result<&'a str> {
        if index.has(&format!("linux-image-{}", self.release)) {
            return Ok(self.release);
        }
        let flavour = if *self == Self::REAL_TIME { "rt-" } else { "" };
        let depends =
            index.field(&format!("linux-image-{flavour}{}", self.arch()), "Depends").unwrap_or_default();
        let current = depends.split([',', ' ']).find_map(|word| word.strip_prefix("linux-image-"));
        current.with_context(|| format!("Debian {} has no kernel", self.suite))
    }
}

fn copy_modules(root: &Path, release: &str, to: &Path) -> Result<()> {
    program("depmod").arg("--basedir").arg(root).arg(release).run()?;
    let mut files: Vec<String> = Vec::new();
    for module in MODULES {
        // A name that this kernel has built in, or does not need, lists no file.
        let plan = program("modprobe")
            .args(["--config=/dev/null", "--show-depends", "--set-version", release, "--dirname"])
            .arg(root)
            .arg(module)
            .output()?;
        for line in String::from_utf8(plan.stdout)?.lines() {
            let file = line.strip_prefix("insmod ").map(|file| file.trim().to_owned());
            files.extend(file.filter(|file| !files.contains(file)));
        }
    }
    fs::create_dir(to)?;
    for (position, file) in files.iter().enumerate() {
        let name = file.rsplit('/').next().unwrap_or_default().trim_end_matches(".xz");
        let plain = program("xz").args(["--decompress", "--stdout", "--force", file]).read()?;
        fs::write(to.join(format!("{position:02}-{name}")), plain)?;
    }
    Ok(())
}
