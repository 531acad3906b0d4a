//! Finding what is the kubelet's inside another program's document.
//!
//! Installers nest the kubelet's own keys under names of their choosing, so those keys are looked for, at any depth.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value};

use super::{Extent, KIND, flags, is_mentioned, keys};
use crate::text;

/// `kubectl apply` keeps a copy of the whole object there.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// What stands under these is the kubelet's, also when none of it bears on allocation.
const HOLDERS: [&str; 4] = ["kubeletconfig", "kubeletConfig", "kubeletExtraConfig", "extraConfig"];
const MAX_STEP_CHARS: usize = 60;

pub enum Wrapped<'a> {
    Keys(&'a Map<String, Value>, Extent),
    Flags(Vec<String>),
    Checkpoint(&'a Value),
    /// A string that may hold a file.
    Text(String),
}

/// The keys and list positions that lead to a value.
#[derive(Clone, Default, PartialEq)]
pub struct Trail(Vec<String>);

impl Trail {
    fn step_back(&self, steps: usize) -> &str {
        self.0.iter().rev().nth(steps).map_or("", String::as_str)
    }

    pub fn is_configz(&self) -> bool {
        self.step_back(0) == "kubeletconfig"
    }

    /// Whether a file that stands here reaches the kubelet as it is. Elsewhere it may be a patch or a drop-in.
    fn holds_whole_files(&self) -> bool {
        self.0.is_empty() || ["items", "data", "stringData"].contains(&self.step_back(1))
    }
}

impl fmt::Display for Trail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("."))
    }
}

fn extent(keys: &Map<String, Value>, trail: &Trail) -> Option<Extent> {
    let names_kind = |(key, value): (&String, &Value)| {
        key.eq_ignore_ascii_case("kind") && value.as_str().is_some_and(|kind| kind.eq_ignore_ascii_case(KIND))
    };
    // A schema or a state file has some of the same names, with values of other types.
    let is_setting = |(key, value): (&String, &Value)| match keys::in_any_case(key) {
        Some((name, shape)) if keys::OF_ALLOCATION.contains(&name) => {
            value.is_object() == (shape == keys::Shape::TextMap)
        }
        Some(_) => HOLDERS.contains(&trail.step_back(0)),
        None => false,
    };
    let (has_kind, has_settings) = (keys.iter().any(names_kind), keys.iter().any(is_setting));
    // A patch names its target by kind too.
    let is_target = trail.step_back(0) == "target" || keys.contains_key("patch");
    if (has_kind && trail.holds_whole_files()) || (has_settings && trail.is_configz()) {
        Some(Extent::Whole)
    } else {
        (has_settings || (has_kind && !is_target)).then_some(Extent::Part)
    }
}

/// Secrets, Ignition's URLs and user data have their files in Base64.
fn readable(value: &str) -> Option<String> {
    if is_mentioned(value) || value.contains("--kubelet-extra-args") {
        return Some(value.to_owned());
    }
    let encoded = value.rsplit(";base64,").next()?.trim();
    Some(text::lossy(BASE64_STANDARD.decode(encoded).ok()?)).filter(|decoded| is_mentioned(decoded))
}

fn walk<'a>(value: &'a Value, trail: &mut Trail, found: &mut Vec<(Trail, Wrapped<'a>)>) {
    let children: Vec<(String, &Value)> = match value {
        _ if flags::are_under(trail.step_back(1), trail.step_back(0)) => {
            return found.push((trail.clone(), Wrapped::Flags(flags::of_value(value))));
        }
        Value::String(value) => {
            return found.extend(readable(value).map(|text| (trail.clone(), Wrapped::Text(text))));
        }
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        Value::Object(keys) => {
            let is_state = |key: &String| {
                ["defaultCpuSet", "machineState"].iter().any(|own| own.eq_ignore_ascii_case(key))
            };
            if keys.keys().any(is_state) {
                return found.push((trail.clone(), Wrapped::Checkpoint(value)));
            }
            if let Some(extent) = extent(keys, trail) {
                found.push((trail.clone(), Wrapped::Keys(keys, extent)));
                if extent == Extent::Whole {
                    return;
                }
            }
            let others =
                keys.iter().filter(|(key, _)| *key != LAST_APPLIED && keys::in_any_case(key).is_none());
            others.map(|(key, value)| (key.chars().take(MAX_STEP_CHARS).collect(), value)).collect()
        }
        _ => return,
    };
    for (step, child) in children {
        trail.0.push(step);
        walk(child, trail, found);
        trail.0.pop();
    }
}

/// `trail` leads to the document itself.
pub fn find<'a>(document: &'a Value, trail: &Trail) -> Vec<(Trail, Wrapped<'a>)> {
    let mut found = Vec::new();
    walk(document, &mut trail.clone(), &mut found);
    found
}
