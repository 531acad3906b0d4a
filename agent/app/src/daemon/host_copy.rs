//! A copy of the binary on the host, so that `disarm` and `unload` are at hand when the container is not.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Where it is to be, if anywhere.
pub fn path() -> Option<PathBuf> {
    std::env::var_os("ALLOCGUARD_HOST_COPY").map(PathBuf::from).filter(|path| path.is_absolute())
}

/// The rename leaves no moment at which there is no whole binary.
pub fn write(path: &Path) -> Result<()> {
    let partial = path.with_added_extension("new");
    let copy = || {
        fs::create_dir_all(path.with_file_name(""))?;
        fs::copy("/proc/self/exe", &partial)?;
        fs::File::open(&partial)?.sync_all()?;
        fs::rename(&partial, path)
    };
    copy()
        .inspect_err(|_| drop(fs::remove_file(&partial)))
        .with_context(|| format!("cannot copy the binary to {}", path.display()))
}
