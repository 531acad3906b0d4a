//! The settings that bear on allocation, each brought to one spelling.

use std::collections::BTreeMap;

use allocguard_core::model::{CpuSet, Key, Quantity, Setting};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::document::Document;

#[derive(Clone, Copy)]
enum Kind {
    /// The first is the default.
    OneOf(&'static [&'static str]),
    Cpus,
    Amount,
    Options,
    MemoryByNode,
}

pub const COUNT: usize = 13;
/// Each setting that is compared, with its key in a file and the flag that overrides that.
const SETTINGS: [(Key, &str, &str, Kind); COUNT] = [
    (Key::CpuPolicy, "cpuManagerPolicy", "cpu-manager-policy", Kind::OneOf(&["none", "static"])),
    (Key::CpuOptions, "cpuManagerPolicyOptions", "cpu-manager-policy-options", Kind::Options),
    (Key::ReservedCpus, "reservedSystemCPUs", "reserved-cpus", Kind::Cpus),
    (Key::KubeCpu, "kubeReserved.cpu", "kube-reserved", Kind::Amount),
    (Key::SystemCpu, "systemReserved.cpu", "system-reserved", Kind::Amount),
    (Key::KubeMemory, "kubeReserved.memory", "kube-reserved", Kind::Amount),
    (Key::SystemMemory, "systemReserved.memory", "system-reserved", Kind::Amount),
    (Key::MemoryPolicy, "memoryManagerPolicy", "memory-manager-policy", Kind::OneOf(&["None", "Static"])),
    (Key::ReservedMemory, "reservedMemory", "reserved-memory", Kind::MemoryByNode),
    (
        Key::TopologyPolicy,
        "topologyManagerPolicy",
        "topology-manager-policy",
        Kind::OneOf(&TOPOLOGY_POLICIES),
    ),
    (
        Key::TopologyScope,
        "topologyManagerScope",
        "topology-manager-scope",
        Kind::OneOf(&["container", "pod"]),
    ),
    (Key::TopologyOptions, "topologyManagerPolicyOptions", "topology-manager-policy-options", Kind::Options),
    (Key::CgroupDriver, "cgroupDriver", "cgroup-driver", Kind::OneOf(&["cgroupfs", "systemd"])),
];
const TOPOLOGY_POLICIES: [&str; 4] = ["none", "best-effort", "restricted", "single-numa-node"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reservation {
    #[serde(default)]
    numa_node: u32,
    #[serde(default)]
    limits: BTreeMap<String, Quantity>,
}

/// A flag's `a=1,b=2`, as a file would have it.
fn pairs(text: &str) -> Value {
    let pairs = text.split([',', ';']).filter_map(|pair| pair.split_once(['=', '<']));
    pairs.map(|(name, value)| (name.trim(), value.trim())).collect()
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn reservations(value: &Value) -> Result<BTreeMap<(u32, String), Quantity>> {
    let all = Option::<Vec<Reservation>>::deserialize(value)?.into_iter().flatten();
    Ok(all
        .flat_map(|one| one.limits.into_iter().map(move |(kind, amount)| ((one.numa_node, kind), amount)))
        .collect())
}

impl Kind {
    fn read_flag(self, text: &str, key: &str) -> Value {
        let reservation = |part: &str| {
            let (node, limits) = part.split_once(':')?;
            Some(json!({"numaNode": node.trim().parse::<u32>().ok()?, "limits": pairs(limits)}))
        };
        match self {
            Self::OneOf(_) | Self::Cpus => text.into(),
            Self::Amount => {
                key.split_once('.').and_then(|(_, inner)| pairs(text).get(inner).cloned()).unwrap_or_default()
            }
            Self::Options => pairs(text),
            Self::MemoryByNode => text.split(';').filter_map(reservation).collect(),
        }
    }

    fn spell(self, value: &Value) -> Result<String> {
        let text = plain(value);
        Ok(match self {
            Self::OneOf(names) if text.is_empty() => names.first().copied().unwrap_or_default().to_owned(),
            Self::OneOf(names) => {
                ensure!(names.contains(&&*text), "the kubelet knows only {}", names.join(", "));
                text
            }
            _ if text.is_empty() => text,
            Self::Cpus => text.parse::<CpuSet>()?.to_string(),
            Self::Amount => Some(text.parse::<Quantity>()?)
                .filter(|amount| !amount.is_zero())
                .iter()
                .map(Quantity::to_string)
                .collect(),
            Self::Options => {
                let option = |(name, value): (&String, &Value)| match (&**name, &*plain(value)) {
                    ("max-allowable-numa-nodes", "8")
                    | (_, "false" | "False" | "FALSE" | "f" | "F" | "0") => None,
                    (_, "True" | "TRUE" | "t" | "T" | "1") => Some(format!("{name}=true")),
                    (_, value) => Some(format!("{name}={value}")),
                };
                let mut options: Vec<_> =
                    value.as_object().context("it must be a map")?.iter().filter_map(option).collect();
                options.sort();
                options.join(",")
            }
            Self::MemoryByNode => {
                let all = reservations(value)?
                    .into_iter()
                    .map(|((node, kind), amount)| format!("{node}:{kind}={amount}"));
                all.collect::<Vec<_>>().join(";")
            }
        })
    }
}

/// The kubelet takes these only as strings, which YAML does not make of a bare `0` or `true`.
fn unquoted(value: &Value) -> Option<String> {
    let is_bare = |value: &&Value| value.is_number() || value.is_boolean();
    let bare = value.as_object().into_iter().flat_map(|map| map.values()).chain([value]).find(is_bare)?;
    Some(format!("the kubelet takes only a string there; write \"{bare}\" with the quotes"))
}

fn is_loose_list(value: &Value) -> bool {
    let list = value.as_str().filter(|list| !list.is_empty());
    list.is_some_and(|list| {
        list.split(',').any(|range| range.is_empty() || range.contains(char::is_whitespace))
    })
}

impl Document {
    /// Returns a setting's value, the key or flag that gave it, and the file that has that.
    fn written(&self, key: &str, flag: &str, kind: Kind) -> (Value, String, Option<String>) {
        if let Some(text) = self.flags.get(flag) {
            let inner = key.split_once('.').map(|(_, inner)| format!(" {inner}")).unwrap_or_default();
            return (
                kind.read_flag(text, key),
                format!("--{flag}{inner}"),
                Some(self.flags.file_of(flag).to_owned()),
            );
        }
        let (value, file) = self.get(key).unzip();
        (value.cloned().unwrap_or_default(), key.to_owned(), file.flatten().cloned())
    }

    /// A setting's value before it is brought to one spelling, which drops some of what the kubelet checks.
    pub fn as_written(&self, wanted: Key) -> Value {
        let setting = SETTINGS.into_iter().find(|(name, ..)| *name == wanted);
        setting.map(|(_, key, flag, kind)| self.written(key, flag, kind).0).unwrap_or_default()
    }

    pub fn settings(&self) -> BTreeMap<Key, Setting> {
        let setting = |(name, key, flag, kind): (Key, _, _, Kind)| {
            let (written, spelling, file) = self.written(key, flag, kind);
            let (value, flaw) = match kind.spell(&written) {
                Ok(value) if matches!(kind, Kind::Cpus) && is_loose_list(&written) => {
                    let flaw =
                        format!("the kubelet rejects a space or a spare comma there; write \"{value}\"");
                    (value, Some(flaw))
                }
                Ok(value) => (value, unquoted(&written)),
                Err(error) => (plain(&written), Some(format!("{error:#}; correct it"))),
            };
            (name, Setting { spelling, value, file, flaw, writer: None })
        };
        SETTINGS.map(setting).into()
    }

    /// All of `reservedMemory`, and the hard eviction threshold. `None` if that is a share, or open to doubt.
    pub fn memory_totals(&self) -> Option<(Quantity, Quantity)> {
        let reserved =
            reservations(&self.written("reservedMemory", "reserved-memory", Kind::MemoryByNode).0).ok()?;
        let reserved =
            reserved.into_iter().filter(|((_, kind), _)| kind == "memory").map(|(_, amount)| amount);
        let eviction = match self.written("evictionHard", "eviction-hard", Kind::Options).0 {
            Value::Null => Quantity::from(100 << 20),
            thresholds => thresholds.get("memory.available")?.as_str()?.parse().ok()?,
        };
        Some((reserved.sum(), eviction))
    }
}
