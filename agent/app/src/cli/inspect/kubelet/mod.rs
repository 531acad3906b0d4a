//! A kubelet's configuration as a paste has it: whole or in part, and with what the kubelet would object to.

pub mod concerns;
pub mod flags;
pub mod keys;
pub mod start;
mod validation;
pub mod wrappers;

use std::path::Path;

use allocguard_core::model::Setting;
use serde::Serialize;
use serde_json::{Map, Value};

use self::concerns::{Concern, Effect};
use self::start::Start;
use self::wrappers::Trail;
use crate::authorities::kubelet::config::{Document, Flags};

pub const KIND: &str = "KubeletConfiguration";

/// Only a whole configuration leaves to the kubelet's defaults what it does not set.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Extent {
    Whole,
    DropIn,
    /// An excerpt, a patch, or what an installer merges with settings of its own.
    Part,
    Flags,
}

#[derive(Serialize)]
pub struct Configuration {
    pub extent: Extent,
    pub settings: Vec<Setting>,
    pub warnings: Vec<Concern>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Start>,
    #[serde(skip)]
    source: Source,
}

#[derive(Default)]
struct Source {
    file: String,
    keys: Map<String, Value>,
    flags: Vec<String>,
    /// It is what a kubelet said of itself, with flags and drop-ins already applied.
    is_running: bool,
}

/// Later keys override earlier ones, and flags override all keys.
fn merge(sources: &[&Source]) -> Document {
    let mut document = Document::default();
    let words =
        sources.iter().flat_map(|source| source.flags.iter().map(|word| (&**word, Some(&*source.file))));
    document.flags = Flags::parse(words);
    sources.iter().for_each(|source| document.add_keys(&source.file, source.keys.clone()));
    document
}

/// OpenShift's main file is `kubelet.conf`, so the ending alone does not tell.
fn is_drop_in(path: &Path) -> bool {
    let ends_in = |path: &Path, ending: &str| path.extension().is_some_and(|own| own == ending);
    let is_numbered =
        path.file_name().and_then(|name| name.as_encoded_bytes().first()).is_some_and(u8::is_ascii_digit);
    ends_in(path, "conf") && (is_numbered || path.ancestors().any(|folder| ends_in(folder, "d")))
}

pub fn is_state_mentioned(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    ["policyname", "defaultcpuset", "machinestate", "poddeviceentries", "dracheckpoint"]
        .iter()
        .any(|key| text.contains(key))
}

/// Whether the text names a checkpoint's field, or a key or a flag that bears on allocation.
pub fn is_mentioned(text: &str) -> bool {
    let lower = text.to_ascii_lowercase();
    let mut names = keys::OF_ALLOCATION.iter().chain(&flags::TELLING).chain(&["kubeletconfig"]);
    names.any(|name| lower.contains(&name.to_ascii_lowercase())) || is_state_mentioned(text)
}

impl Configuration {
    fn new(source: Source, extent: Extent, warnings: Vec<Concern>) -> Self {
        let mut settings: Vec<_> = merge(&[&source]).settings().into_values().collect();
        settings.retain(|setting| setting.file.is_some() || matches!(extent, Extent::Whole | Extent::DropIn));
        Self { extent, settings, warnings, start: None, source }
    }

    pub fn of_keys(path: &Path, keys: &Map<String, Value>, extent: Extent, trail: &Trail) -> Self {
        let extent = if extent == Extent::Whole && is_drop_in(path) { Extent::DropIn } else { extent };
        let (file, is_running) = (path.display().to_string(), trail.is_configz());
        let mut warnings = concerns::of_keys(keys, extent);
        if extent != Extent::Part && !is_running {
            warnings.extend(concerns::of_head(keys));
        }
        Self::new(Source { file, keys: keys.clone(), is_running, ..Source::default() }, extent, warnings)
    }

    /// `None` if none of the flags bears on allocation.
    pub fn of_flags(path: &Path, flags: Vec<String>) -> Option<Self> {
        if flags.is_empty() {
            return None;
        }
        let source = Source { file: path.display().to_string(), flags, ..Source::default() };
        let sets_eviction = merge(&[&source]).flags.get("eviction-hard").is_some();
        Some(Self::new(source, Extent::Flags, Vec::new()))
            .filter(|flags| sets_eviction || !flags.settings.is_empty())
    }

    /// The first thing in it that the kubelet would turn down, whatever else it is given.
    pub fn problem(&self) -> Option<String> {
        let flaw = |one: &Setting| Some(format!("{}: {}", one.spelling, one.flaw.as_ref()?));
        let rejected = || self.warnings.iter().find(|concern| concern.effect == Effect::Rejected);
        self.settings.iter().find_map(flaw).or_else(|| Some(rejected()?.text.clone()))
    }
}
