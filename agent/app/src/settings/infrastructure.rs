//! Pods that may open any device. They are known by namespace and name, never by what they run.

use anyhow::{Result, bail, ensure};

/// Ready-made declarations: the name, the namespaces that the operator is installed in, and its node agents.
const OPERATORS: [(&str, &[&str], &[&str]); 2] = [
    (
        "@nvidia-gpu-operator",
        &["gpu-operator", "nvidia-gpu-operator", "gpu-operator-resources"],
        &["nvidia-*", "gpu-feature-discovery-*"],
    ),
    (
        "@sriov-network-operator",
        &["sriov-network-operator", "openshift-sriov-network-operator", "nvidia-network-operator"],
        &["sriov-*"],
    ),
];

pub fn validate(pattern: &str) -> Result<()> {
    if pattern.starts_with('@') && OPERATORS.iter().all(|(name, ..)| *name != pattern) {
        bail!("infrastructure {pattern:?} is not one of {}", OPERATORS.map(|(name, ..)| name).join(" and "));
    }
    ensure!(
        pattern.contains(['/', '@']),
        "infrastructure pattern {pattern:?} is not of the form NAMESPACE/POD"
    );
    Ok(())
}

pub fn matches(pattern: &str, namespace: &str, pod: &str) -> bool {
    let fits = |pattern: &str, text: &str| {
        pattern.strip_suffix('*').map_or(pattern == text, |start| text.starts_with(start))
    };
    match OPERATORS.iter().find(|(name, ..)| *name == pattern) {
        Some((_, namespaces, pods)) => {
            namespaces.contains(&namespace) && pods.iter().any(|own| fits(own, pod))
        }
        None => fits(pattern, &format!("{namespace}/{pod}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operator_is_its_own_pods_in_its_own_namespaces() {
        assert!(matches("@nvidia-gpu-operator", "gpu-operator", "nvidia-dcgm-exporter-7wgq2"));
        assert!(!matches("@nvidia-gpu-operator", "default", "nvidia-dcgm-exporter-7wgq2"));
        assert!(!matches("@nvidia-gpu-operator", "gpu-operator", "training"));
        assert!(matches(
            "@sriov-network-operator",
            "openshift-sriov-network-operator",
            "sriov-network-config-daemon-x"
        ));
        assert!(validate("@nvidia").is_err() && validate("@sriov-network-operator").is_ok());
    }
}
