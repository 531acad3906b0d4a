//! Devices that a real device plugin gives to tasks.

use crate::harness::{Gpus, Job, Nomad, check, make_devices, sh, wait_until};

scenarios![devices_by_id_and_by_bundle[UsualNomad, Long]];

fn healthy_devices() -> usize {
    let node = Nomad::get(&format!("node/{}", Nomad::node_id()));
    node["NodeResources"]["Devices"].to_string().matches(r#""Healthy":true"#).count()
}

fn devices_by_id_and_by_bundle() {
    make_devices();
    Gpus::install();
    sh(
        "mkdir -p /var/lib/nomad/plugins && cp /usr/local/bin/nomad-device-plugin /var/lib/nomad/plugins/lab-devices",
    );
    std::fs::write("/etc/nomad/client/devices.hcl", "plugin \"lab-devices\" {}\n").unwrap();
    Nomad::restart_client();
    wait_until("the devices", || healthy_devices() == 4);

    let agent = Nomad::agent("--mode enforce");
    let jobs = [
        Job::new("accel", "docker").device("accel"),
        Job::new("gpu", "raw_exec").device("gpu"),
        Job::new("other", "raw_exec"),
    ];
    Job::submit_all(&jobs);
    let [accel, gpu, other] = jobs.each_ref().map(|job| job.task("main"));
    let accel_node = format!("/dev/lab/{}", accel.device_id());
    let gpu_node = if gpu.device_id() == Gpus::UUIDS[0] { "/dev/nvidia1" } else { "/dev/nvidia0" };
    assert_eq!([accel.cgroup.open_device(&accel_node).code, gpu.cgroup.open_device(gpu_node).code], [0, 0]);
    assert_eq!(check(Nomad::AGENT).0, 0);
    agent.expect_silence();
    for (node, owner) in [(&*accel_node, &accel), (gpu_node, &gpu)] {
        agent.expect_refusal(|| other.cgroup.open_device(node).was_refused());
        agent.record(&[
            ("rule", "device-foreign"),
            ("workload.name", &other.name),
            ("other.name", &owner.name),
        ]);
    }
    let explained = sh(&format!("allocguard explain alloc {}", &accel.allocation[..8]));
    assert!(
        [&*accel.name, "Devices       /dev/tty6", &other.name].iter().all(|part| explained.contains(part)),
        "{explained}"
    );

    // A client forgets its plugin's answer when it restarts, and the task's next container has no node.
    Nomad::restart_client();
    accel.kill();
    let finding = agent.finding("device-missing", &accel.name);
    assert!(finding.text("message").contains("/dev/accel"), "{finding:?}");
    Gpus::remove(usize::from(gpu_node == "/dev/nvidia0"));
    agent.finding("device-missing", &gpu.name);
}
