//! Where the next kubelet will get its flags from.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::document::Document;
use super::files::Files;
use super::flag_file::{self, Variables};
use super::flags::Flags;
use super::{k3s, unit};

pub const USUAL_UNIT: &str = "kubelet.service";
const K3S_UNITS: [&str; 2] = ["k3s.service", "k3s-agent.service"];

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
    /// The systemd unit of k3s, by name.
    K3s(String),
    /// The kubelet is part of a k3s whose options no unit shows.
    Embedded,
}

impl Launch {
    /// On a node where no kubelet has been seen. kubeadm puts the file in the kubelet's root.
    pub fn without_a_kubelet(root: &Path, files: &mut Files) -> Self {
        if unit::flags(USUAL_UNIT, files).is_some() {
            return Self::Unit(USUAL_UNIT.to_owned());
        }
        let k3s = K3S_UNITS.into_iter().find(|name| k3s::of_unit(name, files).is_some());
        k3s.map_or_else(|| Self::Guess(root.join("config.yaml")), |name| Self::K3s(name.to_owned()))
    }

    pub fn unit(&self) -> Option<&str> {
        if let Self::Unit(name) | Self::K3s(name) = self { Some(name) } else { None }
    }

    /// `None` if there is nothing to read.
    pub fn load(&self, variables: &Variables, files: &mut Files) -> Option<Document> {
        let root = Path::new("/");
        Some(match self {
            Self::Unit(name) => Document::load(unit::flags(name, files)?, root, files),
            Self::FlagFile(path) => Document::load(flag_file::read(path, variables, files)?, root, files),
            Self::Same(flags, working_dir) => Document::load(flags.clone(), working_dir, files),
            Self::Guess(path) => {
                files.read(path).ok()?;
                Document::load(Flags::default().with_default("config", path.to_str()?), root, files)
            }
            Self::K3s(name) => k3s::of_unit(name, files)?,
            Self::Embedded => return None,
        })
    }
}
