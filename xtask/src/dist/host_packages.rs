//! The `.deb`, and a tarball of the same files.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::{Arch, VERSION};
use crate::archive::{add_file, add_link, gzip};
use crate::shell::{Run, program, workspace};

const CONFIG: &str = "etc/allocguard/config.toml";
const BINARY: &str = "bin/allocguard";
/// A link to the binary, by which kubectl finds it.
const PLUGIN: &str = "bin/kubectl-allocguard";

pub struct Files {
    /// By their paths under `/usr` or `/usr/local`.
    under_prefix: Vec<(&'static str, Vec<u8>)>,
    config: Vec<u8>,
}

fn shipped(path: &str) -> Result<Vec<u8>> {
    Ok(fs::read(workspace().join(path))?)
}

fn mode_of(path: &str) -> u32 {
    if path.ends_with(BINARY) || path.starts_with("DEBIAN/p") { 0o755 } else { 0o644 }
}

impl Files {
    pub fn gather(binary: Vec<u8>, runnable: &Path) -> Result<Self> {
        let printed = |arguments: &[&str]| Command::new(runnable).args(arguments).read();
        let under_prefix = vec![
            (BINARY, binary),
            ("lib/systemd/system/allocguard.service", shipped("deploy/systemd/allocguard.service")?),
            ("share/man/man1/allocguard.1.gz", gzip(&printed(&["man"])?)?),
            ("share/bash-completion/completions/allocguard", printed(&["completions", "bash"])?),
            ("share/zsh/vendor-completions/_allocguard", printed(&["completions", "zsh"])?),
            ("share/fish/vendor_completions.d/allocguard.fish", printed(&["completions", "fish"])?),
            ("share/doc/allocguard/copyright", shipped("LICENSE")?),
        ];
        Ok(Self { under_prefix, config: shipped("deploy/config.toml")? })
    }

    /// To be unpacked in `/`. It lists no folder and no live configuration, so it changes neither.
    pub fn tarball(&self) -> Result<Vec<u8>> {
        let mut tar = tar::Builder::new(Vec::new());
        for (path, content) in &self.under_prefix {
            let path = format!("usr/local/{}", path.replace("zsh/vendor-completions", "zsh/site-functions"));
            add_file(&mut tar, &path, mode_of(&path), content)?;
        }
        add_link(&mut tar, &format!("usr/local/{PLUGIN}"), "allocguard")?;
        add_file(&mut tar, &format!("{CONFIG}.example"), 0o644, &self.config)?;
        gzip(&tar.into_inner()?)
    }

    pub fn write_deb(&self, arch: Arch, deb: &Path) -> Result<()> {
        let root = tempfile::tempdir()?;
        let put = |path: &str, content: &[u8]| {
            let file = root.path().join(path);
            fs::create_dir_all(file.with_file_name(""))?;
            fs::write(&file, content)?;
            fs::set_permissions(&file, Permissions::from_mode(mode_of(path)))?;
            // Whatever the umask.
            let mut folders = file.ancestors().skip(1).take_while(|folder| folder.starts_with(root.path()));
            folders.try_for_each(|folder| fs::set_permissions(folder, Permissions::from_mode(0o755)))
        };
        for (path, content) in &self.under_prefix {
            put(&format!("usr/{path}"), content)?;
        }
        symlink("allocguard", root.path().join("usr").join(PLUGIN))?;
        put(CONFIG, &self.config)?;
        for script in ["postinst", "prerm", "postrm"] {
            put(&format!("DEBIAN/{script}"), &shipped(&format!("deploy/debian/{script}"))?)?;
        }
        let size = self.under_prefix.iter().map(|(_, content)| content.len().div_ceil(1024)).sum::<usize>();
        let control = String::from_utf8(shipped("deploy/debian/control")?)?;
        let control = format!("{control}Version: {VERSION}\nArchitecture: {arch}\nInstalled-Size: {size}\n");
        put("DEBIAN/control", control.as_bytes())?;
        put("DEBIAN/conffiles", format!("/{CONFIG}\n").as_bytes())?;
        // Ubuntu's default is zstd, which Debian 11 cannot unpack.
        let flags = ["--root-owner-group", "-Zgzip", "-z6", "--build"];
        program("dpkg-deb")
            .args(flags)
            .arg(root.path())
            .arg(deb)
            .env("SOURCE_DATE_EPOCH", "1")
            .read()
            .map(drop)
    }
}
