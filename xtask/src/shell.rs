//! Running other programs, and building cached results.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

/// Prints what is about to happen.
pub fn step(what: impl fmt::Display) {
    eprintln!("==> {what}");
}

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Renews what stands between two lines with this `mark` in a page of the docs.
pub fn write_between(page: impl AsRef<Path>, mark: &str, renew: impl FnOnce(&str) -> String) -> Result<()> {
    let page = workspace().join(page);
    let text = fs::read_to_string(&page)?;
    let [before, old, after] = text.split(mark).collect::<Vec<_>>()[..] else {
        anyhow::bail!("{} needs the line {mark:?} before and after its table", page.display())
    };
    Ok(fs::write(page, [before, &format!("\n{}\n", renew(old)), after].join(mark))?)
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace());
    // These describe xtask. ring's build script follows them, and would run again after each plain `cargo`.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Finds a program, also in the `sbin` folders that ordinary users lack on `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
}

pub fn program(name: &str) -> Command {
    Command::new(find_program(name).unwrap_or_else(|| name.into()))
}

/// `name` as root: directly, or through sudo.
pub fn as_root(name: &str) -> Command {
    if nix::unistd::geteuid().is_root() {
        return program(name);
    }
    let mut sudo = Command::new("sudo");
    sudo.args(["--preserve-env=http_proxy,https_proxy", name]);
    sudo
}

pub trait Run {
    /// Runs to the end, and fails unless the exit status is zero.
    fn run(&mut self) -> Result<()>;
    /// The same, returning standard output.
    fn read(&mut self) -> Result<Vec<u8>>;

    fn read_text(&mut self) -> Result<String> {
        Ok(String::from_utf8(self.read()?)?)
    }
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run {:?}", self.get_program()))?;
        ensure!(status.success(), "{self:?} failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<Vec<u8>> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot run {:?}", self.get_program()))?;
        ensure!(output.status.success(), "{self:?} failed ({})", output.status);
        Ok(output.stdout)
    }
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A cache name that changes with `recipe`.
pub fn keyed(name: &str, recipe: impl fmt::Debug) -> String {
    format!("{name}-{}", &sha256(format!("{recipe:?}"))[..12])
}

/// The cache folder `name`, filled by `make` the first time. An interrupted `make` leaves no entry.
pub fn cached(name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = allocguard_ebpf_build::cache_dir()?;
    let done = cache.join(name);
    if done.is_dir() {
        return Ok(done);
    }
    let partial = cache.join(format!("{name}.partial"));
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let lock = File::create(cache.join(format!(".{name}.lock")))?;
    lock.lock()?;
    if !done.is_dir() {
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        fs::create_dir(&partial)?;
        make(&partial)?;
        fs::rename(&partial, &done)?;
    }
    Ok(done)
}
