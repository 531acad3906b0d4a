//! What a kubelet would ignore or reject in a configuration.

use crate::{HEAD, PINNED, inspect, inspect_as_text, outline};

#[test]
fn a_miscased_key_is_ignored_and_so_nothing_is_reserved() {
    let file = format!("{HEAD}cpuManagerPolicy: static\nReservedSystemCPUs: 2-3\n");
    let (code, reports, _) = inspect(&[&file]);
    assert_eq!((code, outline(&reports)), (1, vec!["whole static".to_owned()]));
    let shown = inspect_as_text(&[&file]);
    for said in
        ["ignores ReservedSystemCPUs; write reservedSystemCPUs", "will not start", "needs reserved CPUs"]
    {
        assert!(shown.contains(said), "{shown}");
    }
}

#[test]
fn what_is_ignored_or_in_doubt_is_a_warning() {
    for (lines, warning) in [
        ("topologyMangerPolicy: restricted", "write topologyManagerPolicy"),
        ("memory-manager-policy: Static", "write memoryManagerPolicy"),
        ("\n\u{200b}maxPods: 9 # as before", "ignores \\u{200b}maxPods; write maxPods"),
        ("colour: blue", "ignores colour"),
        ("logging:\n  topologyManagerScope: pod", "no effect under logging"),
        ("cpuManagerPolicy: static", "cpuManagerPolicy stands again at line 5"),
        ("kubeReserved: {cpu: 500m}", "ignores kubeReserved.cpu"),
        ("topologyManagerScope: pod", "no effect under its policy none"),
        ("cpuManagerPolicyOptions: {full-pcpu-only: 'true'}", "option full-pcpu-only"),
        ("cpuManagerPolicyOptions: {align-by-socket: 'true'}", "CPUManagerPolicyAlphaOptions"),
        ("and further down\nmaxPods: 9", "line 5 was skipped"),
        (&format!("---\n{HEAD}"), "only the first document"),
    ] {
        let (code, reports, errors) = inspect(&[&format!("{HEAD}{PINNED}{lines}\n")]);
        let warnings = reports.as_array().unwrap().last().unwrap()["warnings"].as_array().unwrap();
        assert_eq!((code, warnings.len()), (0, 1), "{lines}: {warnings:?} {errors}");
        assert!(warnings[0].as_str().unwrap().contains(warning), "{lines}: {warnings:?}");
    }
}

#[test]
fn what_is_rejected_is_an_error() {
    let pinned = |lines: &str| format!("{HEAD}{PINNED}{lines}\n");
    for (file, cause) in [
        (pinned("maxPods: '110'"), "maxPods, which must be a number"),
        (pinned("cpuManagerReconcilePeriod: 5 s"), "must be a duration"),
        (pinned("kubeReserved: cpu=1"), "kubeReserved, which must be a map"),
        (pinned("featureGates: {A: 'true'}"), "feature gate A"),
        (pinned("systemReserved: {Memory: 1Gi}"), "Memory in systemReserved"),
        (pinned("systemReservedCgroup: /system.slice"), "beside systemReservedCgroup"),
        (pinned("cpuManagerPolicyOptions: {full-pcpus-only: 'yes'}"), "option full-pcpus-only"),
        (
            pinned(
                "cpuManagerPolicyOptions: {align-by-socket: 'true'}\ntopologyManagerPolicy: single-numa-node",
            ),
            "align-by-socket beside",
        ),
        (
            pinned(
                "topologyManagerPolicy: restricted\ntopologyManagerPolicyOptions: {max-allowable-numa-nodes: '4'}",
            ),
            "from 8 up",
        ),
        (pinned("memoryManagerPolicy: Static"), "reservedMemory adds up to 0"),
        (pinned("memoryManagerPolicy: static"), "knows only None, Static"),
        (pinned("").replace("0-1", "0, 1"), "a space"),
        (pinned("").replace("v1beta1", "v1"), "its apiVersion"),
        (format!("{HEAD}cpuManagerPolicyOptions: {{full-pcpus-only: 'false'}}\n"), "takes no options"),
    ] {
        let (code, reports, errors) = inspect(&[&file]);
        assert!(
            code == 1 && errors.contains(cause) && reports[0]["start"]["verdict"] == "fails",
            "{file}{errors}"
        );
    }
}

#[test]
fn a_sound_file_draws_no_objection() {
    let rest = "syncFrequency: 1m30.5s\nfileCheckFrequency: 0s\nfailSwapOn: no\nclusterDNS: [10.0.0.10]\nstaticPodPath:\n\
        memoryThrottlingFactor: 0.9\nevictionHard: {memory.available: 5%}\nkubeReservedCgroup: ''\n\
        featureGates: {CPUManagerPolicyAlphaOptions: true}\ncpuManagerPolicyOptions:\n  align-by-socket: \"true\" # ~/a $ b\n";
    crate::assert_reads(&format!("{HEAD}{PINNED}{rest}"), &["whole static align-by-socket=true 0-1"]);
}
