//! Each kind of file, as its owner writes it.

use serde_json::{Value, json};

use crate::{CPU_STATE, cpu_state, inspect, inspect_as_text};

#[test]
fn a_file_that_went_through_an_editor_reads_the_same() {
    let edited = format!("\u{feff}$ cat cpu_manager_state\n  {:#}\n", CPU_STATE.parse::<Value>().unwrap())
        .replace('\n', "\r\n");
    let (code, reports, _) = inspect(&[CPU_STATE, &edited]);
    assert_eq!(code, 0);
    for report in reports.as_array().unwrap() {
        assert_eq!(
            (&report["kind"], &report["checksum"], &report["shared_cpus"]),
            (&json!("cpu_manager_state"), &json!("valid"), &json!("0-1"))
        );
        assert_eq!(report["entries"][0], json!({"pod_uid": "pod", "container": "container1", "cpus": "4-6"}));
    }
}

#[test]
fn each_bad_file_is_named_with_its_cause_and_the_rest_is_shown() {
    let (code, reports, errors) =
        inspect(&["", &CPU_STATE[..50], "{\"a\": 1}", "hello", &CPU_STATE.replace("4-6", "4-7")]);
    assert_eq!(code, 1);
    for (index, (line, cause)) in
        errors.lines().zip(["empty", "cut off", "not a CPU", "neither", "checksum"]).enumerate()
    {
        assert!(line.contains(&format!("file{index}: ")) && line.contains(cause), "{line}");
    }
    assert_eq!((errors.lines().count(), &reports[4]["entries"][0]["cpus"]), (5, &json!("4-7")));
}

#[test]
fn both_layouts_of_the_device_checkpoint_are_decoded() {
    // Field 3 of the response: container path "/c", host path "/h", permissions "rw".
    let file = |ids: Value| {
        let entry = json!({"PodUID": "u", "ContainerName": "c", "ResourceName": "r", "DeviceIDs": ids, "AllocResp": "GgwKAi9jEgIvaBoCcnc="});
        json!({"Data": {"PodDeviceEntries": [entry], "RegisteredDevices": {"r": ["x"]}}, "Checksum": 1})
            .to_string()
    };
    let (_, reports, _) = inspect(&[&file(json!(["x"])), &file(json!({"0": ["x"], "1": ["x"]}))]);
    for (report, nodes) in reports.as_array().unwrap().iter().zip([json!([]), json!([0, 1])]) {
        let entry = &report["entries"][0];
        assert_eq!((&entry["device_ids"], &entry["numa_nodes"]), (&json!(["x"]), &nodes));
        assert_eq!(
            entry["device_nodes"],
            json!([{"container_path": "/c", "host_path": "/h", "permissions": "rw"}])
        );
    }
}

#[test]
fn a_claims_host_paths_come_from_the_cdi_spec_beside_it() {
    let claim = json!({"ClaimName": "c", "PodUIDs": {"u": {}}, "DriverState": {"d": {"Devices": [{"CDIDeviceIDs": ["a.b/c=0"]}]}}});
    let data = json!({"kind": "DRACheckpoint", "ClaimInfoStateList": [claim]}).to_string();
    let state = json!({"Checksum": crc32fast::hash(data.as_bytes()), "Data": data}).to_string();
    let alpha = r#"{"version":"v1","entries":[{"ClaimName":"c","PodUIDs":{"u":{}},"CDIDevices":{"d":["a.b/c=0"]}}],"checksum":7}"#;
    let spec = "cdiVersion: 0.5.0\nkind: a.b/c\ndevices:\n- name: 0\n  containerEdits: {deviceNodes: [{path: /dev/x, hostPath: /dev/x0}]}\n\
                containerEdits: {deviceNodes: [{path: /dev/ctl}]}\n";
    let (code, reports, _) = inspect(&[&state, alpha, spec]);
    assert_eq!(
        (code, &reports[0]["checksum"], &reports[2]["kind"]),
        (0, &json!("valid"), &json!("cdi_spec"))
    );
    for report in [&reports[0], &reports[1]] {
        assert_eq!(report["claims"][0]["devices"][0]["host_paths"], json!(["/dev/x0", "/dev/ctl"]));
    }
    let (code, _, errors) = inspect(&[&state.replace("c=0", "c=1"), &spec.replace("a.b/c", "c")]);
    assert!(
        code == 1 && errors.contains("file0: its checksum") && errors.contains("file1: its kind"),
        "{errors}"
    );
}

#[test]
fn a_saved_pod_shows_koordinators_allocations() {
    let pod = r#"apiVersion: v1
kind: Pod
metadata:
  name: train
  namespace: ml
  labels: {koordinator.sh/qosClass: LSR}
  annotations:
    scheduling.koordinator.sh/resource-status: '{"cpuset": "9,2-3"}'
    scheduling.koordinator.sh/device-allocated: |
      {"gpu": [{"minor": 1, "resources": {"kubernetes.io/gpu-core": "50", "kubernetes.io/gpu-memory": "8Gi"}}],
       "rdma": [{"minor": 0, "extension": {"vfs": [{"minor": -1, "busID": "0000:5e:00.3"}]}}]}
"#;
    let (code, reports, errors) = inspect(&[pod, &pod.replace("9,2-3", "two"), &pod.replace("Pod", "Node")]);
    let found = &reports[0]["pods"][0];
    assert_eq!((code, &found["qos_class"], &found["cpus"]), (1, &json!("LSR"), &json!("2-3,9")));
    assert_eq!(found["devices"][0]["shares"], json!({"gpu-core": 50}));
    assert_eq!(found["devices"][1]["virtual_functions"], json!(["0000:5e:00.3"]));
    assert!(
        errors.contains("file1: pod ml/train: its annotation")
            && errors.contains("file2: it is a Kubernetes object")
    );
    assert_eq!(reports[1]["pods"][0]["devices"], found["devices"]);
}

#[test]
fn nomads_answers_are_decoded_without_the_jobs_secrets() {
    let task = json!({"Name": "t", "Driver": "docker", "Env": {"PASSWORD": "hunter2"}, "Lifecycle": null,
        "CSIPluginConfig": {"ID": "ebs", "Type": "node", "MountDir": "/csi"}});
    let given = json!({"Cpu": {"ReservedCores": [3, 2]}, "Devices": [{"Vendor": "v", "DeviceIDs": ["x"]}]});
    let one = json!({"ID": "a", "JobID": "j", "TaskGroup": "g", "ClientStatus": "running", "TaskStates": null,
        "AllocatedResources": {"Tasks": {"t": given}},
        "Job": {"TaskGroups": [{"Name": "other", "Tasks": null}, {"Name": "g", "Tasks": [task]}]}});
    let node = json!({"ID": "n", "NodeResources": {"Cpu": {"ReservableCpuCores": [0, 1, 2]}, "Devices": null},
        "ReservedResources": {"Cpu": {"ReservedCpuCores": [0]}}});
    let stored = json!({"Allocations": {"a": {"Alloc": one}}});
    let (code, reports, _) = inspect(
        &[json!([one]), one, stored, node].map(|file| file.to_string()).each_ref().map(|file| &**file),
    );
    assert_eq!((code, &reports[3]["cores"]), (0, &json!("1-2")));
    for report in &reports.as_array().unwrap()[..3] {
        let task = &report["allocations"][0]["tasks"][0];
        assert_eq!(
            [&task["cores"], &task["devices"][0]["ids"][0], &task["csi_plugin"]["id"]],
            ["2-3", "x", "ebs"]
        );
    }
    assert!(!reports.to_string().contains("hunter2"));
}

#[test]
fn a_list_of_nomads_has_unknown_cores_and_not_none() {
    let mut one = json!({"ID": "a", "JobID": "j", "TaskGroup": "g", "ClientStatus": "running", "TaskStates": {"web": {"State": "dead"}}});
    let bare = json!([one]).to_string();
    one["AllocatedResources"] = json!({"Tasks": {"web": {"Cpu": {"ReservedCores": null}}}});
    let (code, reports, _) = inspect(&[&bare, &json!([one]).to_string()]);
    let task = |file: usize| {
        ["name", "state", "cores", "devices"]
            .map(|field| reports[file]["allocations"][0]["tasks"][0][field].clone())
    };
    assert_eq!(
        (code, json!(task(0)), json!(task(1))),
        (0, json!(["web", "dead", null, null]), json!(["web", "dead", "", []]))
    );
    assert_eq!(inspect_as_text(&[&bare]).matches("unknown").count(), 2);
}

#[test]
fn a_cpu_with_two_owners_is_an_error() {
    let ledger = |pool: &str, second: &str| {
        format!("shared_cpus: {pool}\nworkloads:\n- {{unit: a, cpus: 2-3}}\n- {{unit: b, cpus: {second}}}\n")
    };
    let whole_pod = json!({"policyName": "static", "defaultCpuSet": "0", "entries": {"a": {"c": "1"}, "b": {"c": "2"}}, "podEntries": {"a": {"cpuSet": "1-2"}}});
    for (file, cause) in [
        (cpu_state("0-1", json!({"a": {"c": "2-3"}, "b": {"c": "3-4"}})), "CPUs 3 to both b/c and a/c"),
        (cpu_state("0-2", json!({"a": {"c": "2-3"}})), "CPUs 2 to both a/c and the shared pool"),
        (whole_pod.to_string(), "CPUs 2 to both b/c and a"),
        (ledger("0-1", "3-4"), "CPUs 3 to both b.service and a.service"),
        (ledger("0-1,4", "4"), "CPUs 4 to both b.service and the shared pool"),
    ] {
        let (code, reports, errors) = inspect(&[&file]);
        assert!(code == 1 && errors.contains(cause) && reports[0]["kind"].is_string(), "{file}: {errors}");
    }
    let reused_in_one_pod = cpu_state("0-1", json!({"a": {"init": "2", "app": "2-3"}}));
    assert_eq!(inspect(&[&reused_in_one_pod, &ledger("0-1", "4")]).0, 0);
}
