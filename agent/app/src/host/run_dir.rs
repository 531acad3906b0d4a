//! Files that last until the next boot, such as what an agent leaves for the next one. Losing those is safe.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::files::make_folder;
use crate::text;

pub const RUN_DIR: &str = "/run/allocguard";

pub fn run_file(name: &str) -> PathBuf {
    Path::new(RUN_DIR).join(name)
}

pub fn create_run_dir() -> Result<()> {
    make_folder(Path::new(RUN_DIR))
}

pub fn load<T: DeserializeOwned + Default>(name: &str) -> T {
    text::read(&run_file(name))
        .ok()
        .and_then(|(content, _)| serde_json::from_str(&content).ok())
        .unwrap_or_default()
}

pub fn save(name: &str, value: &impl Serialize) -> Result<()> {
    let file = run_file(name);
    let temporary = file.with_extension("new");
    let saved =
        fs::write(&temporary, serde_json::to_vec(value)?).and_then(|()| fs::rename(&temporary, &file));
    saved.with_context(|| format!("cannot write {}", file.display()))
}
