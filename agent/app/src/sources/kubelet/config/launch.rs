//! Where the next kubelet will get its flags from.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::document::Document;
use super::files::Files;
use super::flags::Flags;
use super::unit;

const USUAL_UNIT: &str = "kubelet.service";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Launch {
    /// A systemd unit, by name.
    Unit(String),
    /// A file of flags, as MicroK8s has.
    FlagFile(PathBuf),
    /// By something that is not understood, and so presumably as before. With the working directory.
    Same(Flags, PathBuf),
    /// Not known. Only what this configuration file says counts, since a flag may stand in for each default.
    Guess(PathBuf),
    /// k3s makes its kubelet's settings in memory.
    Embedded,
}

impl Launch {
    /// On a node where no kubelet has been seen. kubeadm puts the file in the kubelet's root.
    pub fn without_a_kubelet(root: &Path, files: &mut Files) -> Self {
        match unit::flags(USUAL_UNIT, files) {
            Some(_) => Self::Unit(USUAL_UNIT.to_owned()),
            None => Self::Guess(root.join("config.yaml")),
        }
    }

    /// `None` if there is nothing to read.
    pub fn load(&self, files: &mut Files) -> Option<Document> {
        let root = Path::new("/");
        Some(match self {
            Self::Unit(name) => Document::load(unit::flags(name, files)?, root, files),
            Self::FlagFile(path) => Document::load(read_flag_file(path, files)?, root, files),
            Self::Same(flags, working_dir) => Document::load(flags.clone(), working_dir, files),
            Self::Guess(path) => {
                files.read(path).ok()?;
                Document::load(Flags::default().with_default("config", path.to_str()?), root, files)
            }
            Self::Embedded => return None,
        })
    }
}

pub fn read_flag_file(path: &Path, files: &mut Files) -> Option<Flags> {
    let content = files.read(path).ok()?;
    let words = crate::text::content_lines(&content).flat_map(str::split_whitespace);
    Some(Flags::parse(words.map(|word| (word, path.to_str()))))
}
