//! Whether a kubelet would start from a configuration and checkpoints.

use serde_json::{Value, json};

use crate::{CPU_STATE, HEAD, PINNED, cpu_state, inspect, inspect_with, numbered, outline};

const STRICT: &str = "cpuManagerPolicyOptions: {strict-cpu-reservation: 'true'}\n";

/// The verdict on the first file, followed by its reasons.
fn verdict((code, reports, _): (i32, Value, String)) -> String {
    let start = &reports[0]["start"];
    assert!(code == 1 || start["verdict"] != "fails");
    format!("{} {}", start["verdict"].as_str().unwrap(), start["reasons"])
}

#[test]
fn a_configuration_is_held_against_its_cpu_checkpoint() {
    let pinned = format!("{HEAD}{PINNED}");
    let (strict, without_reserved) = (format!("{pinned}{STRICT}"), cpu_state("2-7", json!({})));
    let by_amount = format!("{HEAD}{STRICT}cpuManagerPolicy: static\nkubeReserved: {{cpu: 1500m}}\n");
    for (configuration, state, expected, reason) in [
        (&*pinned, CPU_STATE, "starts", ""),
        (&strict, &without_reserved, "starts", ""),
        (&by_amount, &without_reserved, "starts", ""),
        (&pinned, &cpu_state("0-1", json!({"a": {"c": "2"}, "b": {"c": "2"}})), "starts", ""),
        (HEAD, CPU_STATE, "fails", "its checkpoint has the policy static"),
        (&pinned.replace("0-1", "0-2"), CPU_STATE, "fails", "reserved CPUs 2 to a container"),
        (&strict, CPU_STATE, "fails", "strictly reserved CPUs 0-1"),
        (&pinned, &without_reserved, "fails", "lacks CPUs 0-1"),
        (&pinned, &CPU_STATE.replace("pod", "other"), "fails", "checksum of file1"),
        (&pinned, &cpu_state("0-2", json!({"a": {"c": "2"}})), "fails", "and the shared pool"),
        (&pinned, &cpu_state("0-1,4-5", json!({})), "unknown", "lacks CPUs 2-3"),
        (PINNED, CPU_STATE, "unknown", "only part"),
        ("cpuManagerPolicy: none\n", CPU_STATE, "fails", "has the policy static"),
    ] {
        let said = verdict(inspect(&[configuration, state]));
        assert!(said.starts_with(expected) && said.contains(reason), "{configuration}{state}: {said}");
    }
}

#[test]
fn the_online_cpus_settle_a_gap() {
    let (pinned, state) = (format!("{HEAD}{PINNED}"), cpu_state("0-1,4-5", json!({})));
    let on = |online| verdict(inspect_with(&["--online-cpus", online], &numbered(&[&pinned, &state])));
    assert_eq!(on("0-1,4-5"), "starts []");
    assert!(on("0-5").starts_with("fails [\"its checkpoint lacks CPUs 2-3"));
    assert!(on("0-1").starts_with("fails [\"its checkpoint has CPUs 4-5"));
}

#[test]
fn a_file_that_cannot_be_placed_leaves_it_open_and_a_device_checkpoint_does_not_matter() {
    let with = |third: &str| verdict(inspect(&[&format!("{HEAD}{PINNED}"), CPU_STATE, third]));
    assert!(with(&CPU_STATE[..30]).starts_with("unknown [\"file2 could not be read"));
    assert!(with(CPU_STATE).starts_with("unknown [\"file1 is one of several"));
    assert_eq!(
        with(r#"{"Data":{"PodDeviceEntries":null,"RegisteredDevices":{}},"Checksum":1}"#),
        "starts []"
    );
}

#[test]
fn drop_ins_and_flags_go_with_the_configuration() {
    let base = ("config.yaml".to_owned(), &*format!("{HEAD}cpuManagerPolicy: static\n"));
    let drop_in = ("20-cpus.conf".to_owned(), &*format!("{HEAD}reservedSystemCPUs: 0-1\n"));
    let (state, flags) =
        (("state".to_owned(), CPU_STATE), ("flags.env".to_owned(), "KUBELET_ARGS=--reserved-cpus=4"));
    let merged = inspect_with(&[], &[base.clone(), drop_in.clone(), state.clone()]);
    assert_eq!((merged.0, &merged.1[0]["start"]["with"]), (0, &json!(["20-cpus.conf", "state"])));
    assert_eq!((&*outline(&merged.1)[1], &*verdict(merged)), ("drop-in 0-1", "starts []"));
    assert!(
        verdict(inspect_with(&[], &[base, flags, drop_in, state])).contains("reserved CPUs 4 to a container")
    );
}

#[test]
fn a_memory_checkpoint_must_have_the_same_policy_and_reservation() {
    let table = |reserved: u64| json!({"memoryMap": {"memory": {"systemReserved": reserved}}});
    let data =
        json!({"policyName": "Static", "machineState": {"0": table(100 << 20), "1": table(0)}}).to_string();
    let checksum = const_fnv1a_hash::fnv1a_hash_str_32(&format!("(string){data}"));
    let state = json!({"data": data, "dataChecksum": checksum}).to_string();
    let on_node = |node: u32| {
        format!(
            "{HEAD}memoryManagerPolicy: Static\nreservedMemory:\n- {{numaNode: {node}, limits: {{memory: 100Mi}}}}\n"
        )
    };
    assert_eq!(verdict(inspect(&[&on_node(0), &state])), "starts []");
    assert!(verdict(inspect(&[&on_node(1), &state])).contains("has the earlier reservation"));
    assert!(verdict(inspect(&[HEAD, &state])).contains("has the policy Static"));
}
