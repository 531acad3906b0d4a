//! What a kubelet would ignore or reject as it decodes one file.
//!
//! It matches keys by case. For an unknown or a repeated one it only logs a line, but a value of the wrong type ends it.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use super::{Extent, KIND, keys};
use crate::cli::inspect::paste::Excerpt;

const API_VERSION: &str = "kubelet.config.k8s.io/v1beta1";

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Ignored,
    /// Whether the kubelet starts depends on its version, or on what the paste does not show.
    Doubtful,
    Rejected,
}

#[derive(Clone)]
pub struct Concern {
    pub effect: Effect,
    pub text: String,
}

impl Effect {
    pub fn because(self, text: impl Into<String>) -> Concern {
        Concern { effect: self, text: text.into() }
    }
}

impl Serialize for Concern {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

fn of_unknown_key(key: &str, extent: Extent) -> Option<Concern> {
    // A key may be unknown for a letter that cannot be seen.
    let (meant, key) = (keys::meant_by(key), &*key.escape_debug().to_string());
    // Drop-ins, and some installers, go through a decoder that disregards case.
    if let Some(meant) = meant.filter(|meant| extent != Extent::Whole && meant.eq_ignore_ascii_case(key)) {
        let text = format!("{key} is not shown, since the kubelet spells it {meant} and may ignore it");
        let is_own = extent == Extent::DropIn || keys::OF_ALLOCATION.contains(&meant);
        return is_own.then(|| Effect::Doubtful.because(text));
    }
    let is_of_a_manager =
        ["cpuManager", "memoryManager", "topologyManager"].iter().any(|name| key.starts_with(name));
    match (meant, extent) {
        // An installer has keys of its own beside the kubelet's.
        (Some(meant), Extent::Part) if !keys::OF_ALLOCATION.contains(&meant) => None,
        (None, Extent::Part) => is_of_a_manager.then(|| {
            Effect::Doubtful.because(format!("{key:.60} is not shown, since it is no key of the kubelet's"))
        }),
        (Some(meant), _) => {
            Some(Effect::Ignored.because(format!("the kubelet ignores {key:.60}; write {meant}")))
        }
        (None, _) => Some(Effect::Ignored.because(format!(
            "the kubelet ignores {key:.60}, unless it is newer than 1.37 and knows that key"
        ))),
    }
}

/// The first setting that stands somewhere below this value.
fn buried_setting(value: &Value) -> Option<&String> {
    let keys = value.as_object()?;
    keys.keys()
        .find(|key| keys::OF_ALLOCATION.contains(&key.as_str()))
        .or_else(|| keys.values().find_map(buried_setting))
}

pub fn of_keys(keys: &Map<String, Value>, extent: Extent) -> Vec<Concern> {
    let mut concerns = Vec::new();
    for (key, value) in keys {
        match keys::in_any_case(key).filter(|(own, _)| own == key) {
            None => concerns.extend(of_unknown_key(key, extent)),
            Some((own, _)) if extent == Extent::Part && !keys::OF_ALLOCATION.contains(&own) => {}
            Some((_, shape)) if shape.fits(value) => {}
            Some((_, shape)) => {
                concerns.push(
                    Effect::Rejected
                        .because(format!("the kubelet rejects {key}, which must be {}", shape.description())),
                );
            }
        }
        if let Some(buried) = buried_setting(value).filter(|_| extent != Extent::Part) {
            let text = format!("{buried} has no effect under {key:.60}; move it to the top level");
            concerns.push(Effect::Ignored.because(text));
        }
    }
    let gates = keys.get("featureGates").and_then(Value::as_object).into_iter().flatten();
    let bad_gates = gates.filter(|(_, value)| extent != Extent::Part && !keys::Shape::Switch.fits(value));
    concerns.extend(bad_gates.map(|(gate, _)| {
        Effect::Rejected.because(format!(
            "the kubelet rejects the feature gate {gate:.60}, which must be {}",
            keys::Shape::Switch.description()
        ))
    }));
    concerns
}

pub fn of_head(keys: &Map<String, Value>) -> Vec<Concern> {
    let concern = |(key, wanted): (&str, &str)| match keys
        .iter()
        .find(|(own, _)| own.eq_ignore_ascii_case(key))
    {
        Some((_, value)) if value == wanted => None,
        Some(_) => Some(Effect::Rejected.because(format!("the kubelet rejects its {key}; write {wanted}"))),
        None => Some(
            Effect::Doubtful
                .because(format!("the kubelet rejects a file that lacks the line {key}: {wanted}")),
        ),
    };
    [("apiVersion", API_VERSION), ("kind", KIND)].into_iter().filter_map(concern).collect()
}

pub fn of_repeated_key(excerpt: &Excerpt) -> Option<Concern> {
    let error = serde_saphyr::from_str::<Value>(&excerpt.text).err()?;
    let serde_saphyr::Error::DuplicateMappingKey { key, location } = error.without_snippet() else {
        return None;
    };
    let (key, line) = (key.as_deref().unwrap_or("a key"), excerpt.line as u64 + location.line() - 1);
    Some(
        Effect::Ignored.because(format!(
            "{key:.60} stands again at line {line}, and the kubelet takes only its last value"
        )),
    )
}

pub fn of_skipped_line(line: usize) -> Concern {
    Effect::Doubtful.because(format!(
        "line {line} was skipped as prose; the kubelet may reject a file that really has it"
    ))
}

pub fn of_later_document() -> Concern {
    Effect::Doubtful.because("the kubelet reads only the first document of a file, and this is a later one")
}
