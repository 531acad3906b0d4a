//! What a kubelet objects to in its settings once files and flags are merged, beyond what the agent's own rules know.

use std::collections::BTreeMap;

use allocguard_core::model::{Key, Setting, has_option};
use serde_json::Value;

use super::concerns::{Concern, Effect};
use crate::authorities::kubelet::config::Document;

const ALPHA_CPU_OPTIONS: [&str; 2] = ["align-by-socket", "distribute-cpus-across-cores"];
const CPU_OPTIONS: [&str; 4] = [
    "distribute-cpus-across-numa",
    "full-pcpus-only",
    "prefer-align-cpus-by-uncorecache",
    "strict-cpu-reservation",
];
const NUMA_LIMIT: &str = "max-allowable-numa-nodes";
const TOPOLOGY_OPTIONS: [&str; 2] = [NUMA_LIMIT, "prefer-closest-numa-nodes"];
const ALPHA_GATE: &str = "CPUManagerPolicyAlphaOptions";
const RESERVABLE: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pid"];
/// All that Go reads as true or false.
const SWITCHES: [&str; 12] =
    ["true", "True", "TRUE", "t", "T", "1", "false", "False", "FALSE", "f", "F", "0"];

pub struct Merged<'a> {
    pub document: &'a Document,
    /// A setting that is not known is left out.
    pub settings: &'a BTreeMap<Key, Setting>,
    pub is_running: bool,
}

fn of_option(name: &str, value: &Value, is_known: bool) -> Option<Concern> {
    if !is_known {
        let text =
            format!("the kubelet rejects the option {name:.60}, unless it is newer than 1.36 and knows it");
        return Some(Effect::Doubtful.because(text));
    }
    let (is_sound, wanted) = match (name, value.as_str()?) {
        (NUMA_LIMIT, value) => (value.parse().is_ok_and(|limit: u32| limit >= 8), "a number from 8 up"),
        (_, value) => (SWITCHES.contains(&value), "\"true\" or \"false\""),
    };
    (!is_sound).then(|| {
        Effect::Rejected.because(format!("the kubelet rejects the option {name}, which must be {wanted}"))
    })
}

impl Merged<'_> {
    fn value(&self, key: Key) -> Option<&str> {
        Some(&self.settings.get(&key)?.value)
    }

    fn is_set(&self, key: Key) -> bool {
        self.value(key).is_some_and(|value| !value.is_empty())
    }

    pub fn concerns(&self) -> Vec<Concern> {
        [self.of_cpu_options(), self.of_topology(), self.of_reserved_cpus(), self.of_reservations()].concat()
    }

    fn of_cpu_options(&self) -> Vec<Concern> {
        let (options, mut concerns) = (self.document.as_written(Key::CpuOptions), Vec::new());
        let has_gate =
            self.document.get(&format!("featureGates.{ALPHA_GATE}")).is_some_and(|(gate, _)| *gate == true);
        for (name, value) in options.as_object().into_iter().flatten() {
            let is_alpha = ALPHA_CPU_OPTIONS.contains(&&**name);
            concerns.extend(of_option(name, value, is_alpha || CPU_OPTIONS.contains(&&**name)));
            if is_alpha && !has_gate && !self.is_running {
                let text = format!(
                    "the kubelet rejects the option {name} while it is alpha, unless the feature gate {ALPHA_GATE} is on"
                );
                concerns.push(Effect::Doubtful.because(text));
            }
            // The agent's rule sees only the options that are on.
            if self.value(Key::CpuPolicy) == Some("none") && !self.is_set(Key::CpuOptions) {
                let text =
                    format!("the policy none takes no options, not even one that is off; remove {name:.60}");
                concerns.push(Effect::Rejected.because(text));
            }
        }
        let aligns =
            self.value(Key::CpuOptions).is_some_and(|options| has_option(options, "align-by-socket"));
        if aligns && self.value(Key::TopologyPolicy) == Some("single-numa-node") {
            concerns.push(
                Effect::Rejected.because(
                    "the kubelet rejects align-by-socket beside the topology policy single-numa-node",
                ),
            );
        }
        concerns
    }

    fn of_topology(&self) -> Vec<Concern> {
        if self.value(Key::TopologyPolicy) == Some("none") {
            let is_idle = self.is_set(Key::TopologyOptions) || self.value(Key::TopologyScope) == Some("pod");
            let text = "the topology manager's scope and options have no effect under its policy none";
            return Vec::from_iter(is_idle.then(|| Effect::Ignored.because(text)));
        }
        let options = self.document.as_written(Key::TopologyOptions);
        let options = options.as_object().into_iter().flatten();
        options
            .filter_map(|(name, value)| of_option(name, value, TOPOLOGY_OPTIONS.contains(&&**name)))
            .collect()
    }

    fn of_reserved_cpus(&self) -> Vec<Concern> {
        let mut concerns = Vec::new();
        let Some(cpus) = self
            .settings
            .get(&Key::ReservedCpus)
            .filter(|cpus| !cpus.value.is_empty() && cpus.flaw.is_none())
        else {
            return concerns;
        };
        let name = &cpus.spelling;
        for cgroup in ["kubeReservedCgroup", "systemReservedCgroup"] {
            if self.document.get(cgroup).is_some_and(|(path, _)| *path != "") {
                concerns.push(
                    Effect::Rejected
                        .because(format!("the kubelet rejects {name} beside {cgroup}; remove one of them")),
                );
            }
        }
        // A running kubelet shows the amount that it has worked out from the list.
        let amounts =
            [Key::KubeCpu, Key::SystemCpu].into_iter().filter(|key| self.is_set(*key) && !self.is_running);
        concerns.extend(amounts.filter_map(|key| self.settings.get(&key)).map(|amount| {
            Effect::Ignored.because(format!("the kubelet ignores {}, since {name} is set", amount.spelling))
        }));
        concerns
    }

    fn of_reservations(&self) -> Vec<Concern> {
        let unknown = |key: &str| {
            let resource = self
                .document
                .get(key)?
                .0
                .as_object()?
                .keys()
                .find(|name| !RESERVABLE.contains(&name.as_str()))?;
            let text = format!(
                "the kubelet rejects {resource:.60} in {key}, which takes only {}",
                RESERVABLE.join(", ")
            );
            Some(Effect::Rejected.because(text))
        };
        ["kubeReserved", "systemReserved"].into_iter().filter_map(unknown).collect()
    }
}
