//! A kubelet's settings inside the documents of those who install it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use crate::{HEAD, PINNED, assert_reads, indented, inspect};

#[test]
fn a_whole_configuration_is_unwrapped() {
    let file = format!("{HEAD}{PINNED}");
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"kubelet": file}});
    let mut applied = map.clone();
    applied["metadata"] =
        json!({"annotations": {"kubectl.kubernetes.io/last-applied-configuration": map.to_string()}});
    let other = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {}, "data": {"ClusterConfiguration": "a: b"}});
    let list =
        json!({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": [other, applied]}).to_string();
    assert_eq!(inspect(&[&list]).1[0]["within"], "items.1.data.kubelet");
    for paste in [
        list,
        format!("apiVersion: kubeadm.k8s.io/v1beta3\nkind: ClusterConfiguration\n---\n{file}---\nkind: KubeProxyConfiguration\n"),
        format!("kind: ConfigMap\napiVersion: v1\ndata:\n  config.yaml: |-\n{}", indented("    ", &file)),
        format!("Name:  kubelet-config\n\nData\n====\nkubelet:\n----\n{file}\nBinaryData\n====\n\nEvents:  <none>\n"),
        json!({"apiVersion": "v1", "kind": "Secret", "data": {"config": BASE64_STANDARD.encode(&file)}}).to_string(),
        json!({"kubeletconfig": {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0-1", "port": 1}}).to_string(),
        json!(file).to_string(),
        "{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration,\n cpuManagerPolicy: static, reservedSystemCPUs: 0-1}".to_owned(),
    ] {
        assert_reads(&paste, &["whole static 0-1"]);
    }
}

#[test]
fn what_an_installer_merges_with_its_own_settings_is_a_part() {
    let at = |depth: usize| indented(&" ".repeat(depth), PINNED);
    let node_config = format!(
        "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  kubelet:\n    config:\n{}",
        at(6)
    );
    let mime = format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"//\"\n\n--//\nContent-Type: application/node.eks.aws\n\n{node_config}--//--\n"
    );
    let url = format!("data:text/plain;base64,{}", BASE64_STANDARD.encode(format!("{HEAD}{PINNED}")));
    for paste in [
        format!("apiVersion: machineconfiguration.openshift.io/v1\nkind: KubeletConfig\nmetadata: {{name: a}}\nspec:\n  kubeletConfig:\n{}", at(4)),
        json!({"apiVersion": "a/v1", "kind": "MachineConfig", "spec": {"files": [{"contents": {"source": url}}]}}).to_string(),
        format!("version: v1alpha1\nmachine:\n  kubelet:\n    extraConfig:\n{}", at(6)),
        format!("- op: add\n  path: /machine/kubelet/extraConfig\n  value:\n{}", at(4)),
        format!("apiVersion: karpenter.k8s.aws/v1\nkind: EC2NodeClass\nspec:\n  userData: |\n{}", indented("    ", &mime)),
        format!("kind: Cluster\napiVersion: kind.x-k8s.io/v1alpha4\nkubeadmConfigPatches:\n- |\n  kind: KubeletConfiguration\n{}", at(2)),
        format!("kind: InstanceGroup\nspec:\n  kubelet:\n    anonymousAuth: false\n{}", at(4)),
        json!({"UserData": mime}).to_string(),
        node_config,
        mime,
    ] {
        assert_reads(&paste, &["part static 0-1"]);
    }
}

#[test]
fn flags_are_read_where_they_are_passed_and_not_where_they_are_spoken_of() {
    for paste in [
        "token: secret\nkubelet-arg:\n- cpu-manager-policy=static\n- \"--reserved-cpus=0-1\"\n",
        "nodeRegistration:\n  kubeletExtraArgs:\n  - {name: cpu-manager-policy, value: static}\n  - {name: reserved-cpus, value: 0-1}\n",
        "machine:\n  kubelet:\n    extraArgs: {cpu-manager-policy: static, reserved-cpus: 0-1}\n",
        "KUBELET_EXTRA_ARGS=\"--cpu-manager-policy=static --reserved-cpus=0-1\"\n",
        "root 812 1 /usr/bin/kubelet --v=2 --cpu-manager-policy static \\\n  --reserved-cpus=0-1\n",
        "$ k3s server --kubelet-arg cpu-manager-policy=static --kubelet-arg=reserved-cpus=0-1\n",
        "/etc/eks/bootstrap.sh a --kubelet-extra-args '--cpu-manager-policy=static --reserved-cpus=0-1'\n",
    ] {
        assert_reads(paste, &["flags static 0-1"]);
    }
    assert_reads(
        &format!("I once gave it --cpu-manager-policy=none too.\n\n{HEAD}{PINNED}"),
        &["whole static 0-1"],
    );
}

#[test]
fn a_schema_of_the_keys_is_no_configuration() {
    let (code, _, errors) =
        inspect(&["apiVersion: a/v1\nkind: Schema\nproperties:\n  cpuManagerPolicy: {type: string}\n"]);
    assert!(code == 1 && errors.contains("kind \"Schema\""), "{errors}");
}
