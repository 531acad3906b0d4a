//! What the vendors' own software does on a healthy node, each beside a pod that has no such business.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{Agent, FakeKubelet, Function, Gpus, Grant, check, sh, write_cdi_devices};

scenarios![
    a_probe_that_the_pods_own_filter_denies_is_no_finding,
    the_mofed_switch_lends_every_adapter,
    a_grant_of_all_cards_makes_no_owner,
    an_imex_daemon_leaves_the_gpus_guarded,
    without_an_api_only_a_static_pod_is_surely_an_observer,
];

fn gpu(pod: &str, index: usize) -> Grant {
    Grant::new(pod, Gpus::UUIDS[index]).of("nvidia.com/gpu").env("NVIDIA_VISIBLE_DEVICES", Gpus::UUIDS[index])
}

fn make_cards() {
    sh("mkdir /dev/dri && mknod /dev/dri/renderD128 c 4 50 && mknod /dev/dri/renderD129 c 4 51");
}

fn card(pod: &str, number: u32) -> Grant {
    Grant::new(pod, &format!("card{number}-0"))
        .of("gpu.intel.com/i915")
        .node(&format!("/dev/dri/renderD{}", 128 + number))
}

fn status() -> String {
    sh("allocguard status | tr -s ' \n' ' '")
}

fn a_probe_that_the_pods_own_filter_denies_is_no_finding() {
    let (mut kubelet, a, s) = FakeKubelet::start();
    make_cards();
    let privileged = kubelet.container("b", "main", "0-1");
    kubelet.grant(&[card("a", 0), card("s", 1)], &[]);
    a.allow_only_terminals(&[50]);
    s.allow_only_terminals(&[51]);
    let agent = Agent::start("--mode enforce");
    assert!(
        a.open_device("/dev/dri/renderD129").was_refused()
            && s.open_device("/dev/dri/renderD128").was_refused()
    );
    assert_eq!(a.open_device("/dev/dri/renderD128").code, 0);
    agent.expect_silence();

    let rules = json!({"linux": {"resources": {"devices": [{"allow": false, "access": "rwm"}]}}});
    let job = kubelet.container_with("job", rules);
    job.allow_only_terminals(&[]);
    agent.catch_up();
    agent.signal(Signal::SIGSTOP);
    assert!(job.open_device("/dev/dri/renderD128").was_refused());
    drop(job);
    agent.signal(Signal::SIGCONT);
    agent.expect_silence();

    assert!(privileged.open_device("/dev/dri/renderD128").was_refused());
    agent.finding("device-foreign", "lab/b/main").expect(&[("action", "refused"), ("severity", "critical")]);
}

fn the_mofed_switch_lends_every_adapter() {
    let (mut kubelet, a, s) = FakeKubelet::start();
    Gpus::install();
    sh(
        "mkdir /dev/infiniband && cd /dev/infiniband && mknod uverbs0 c 4 50 && mknod uverbs1 c 4 51 && mknod umad0 c 4 52",
    );
    let adapters = ["/dev/infiniband/uverbs0", "/dev/infiniband/uverbs1"];
    write_cdi_devices("k8s.device-plugin.nvidia.com/mofed", &[("all", &adapters)]);
    let other = kubelet.container("b", "main", "0-1");
    let rdma =
        || Grant::new("s", "uverbs0").of("lab.test/rdma").node(adapters[0]).node("/dev/infiniband/umad0");
    let by_name = gpu("a", 0).cdi("k8s.device-plugin.nvidia.com/mofed=all");
    for switched in [gpu("a", 0).env("NVIDIA_MOFED", "enabled"), by_name] {
        kubelet.grant(&[rdma(), switched], &[]);
        let agent = Agent::start("--mode enforce");
        assert_eq!(adapters.map(|node| a.open_device(node).code), [0, 0]);
        assert_eq!([s.open_device(adapters[0]).code, other.open_device(adapters[1]).code], [0, 0]);
        agent.expect_silence();
        assert!(
            other.open_device(adapters[0]).was_refused()
                && a.open_device("/dev/infiniband/umad0").was_refused()
        );
        agent.finding("device-foreign", "lab/b/main").expect(&[("other.name", "lab/s/main")]);
        agent.stop();
        Agent::forget_earlier_runs();
    }
    sh("rm /dev/infiniband/uverbs1");
    assert_eq!(check("").0, 0, "an adapter that was only lent is not missed");
}

fn a_grant_of_all_cards_makes_no_owner() {
    let (mut kubelet, a, s) = FakeKubelet::start();
    make_cards();
    let (monitor, cards) =
        (kubelet.container("m", "main", "0-1"), ["/dev/dri/renderD128", "/dev/dri/renderD129"]);
    let all = Grant::new("m", "all").of("gpu.intel.com/monitoring").node(cards[0]).node(cards[1]);
    kubelet.grant(&[card("a", 0), all], &[]);
    let agent = Agent::start("--mode enforce");
    assert_eq!(cards.map(|node| monitor.open_device(node).code), [0, 0]);
    assert_eq!([a.open_device(cards[0]).code, s.open_device(cards[1]).code], [0, 0]);
    agent.record(&[("event", "device-open"), ("workload.name", "lab/m/main"), ("file", cards[0])]);
    agent.expect_silence();
    assert!(status().contains("lab/m: others' devices, which come with its gpu.intel.com/monitoring"));

    assert!(s.open_device(cards[0]).was_refused());
    agent.finding("device-foreign", "lab/s/main").expect(&[("other.name", "lab/a/main")]);
}

fn an_imex_daemon_leaves_the_gpus_guarded() {
    let (mut kubelet, a, s) = FakeKubelet::start();
    Gpus::install();
    let channel = "/dev/nvidia-caps-imex-channels/channel0";
    sh(&format!("mkdir /dev/nvidia-caps-imex-channels && mknod {channel} c 4 50"));
    let everything = ["/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia-caps/nvidia-cap12"];
    write_cdi_devices("k8s.compute-domain.nvidia.com/device", &[("all", &everything)]);
    let daemon = kubelet.container("imex", "main", "0-1");
    kubelet.claim(&["imex"], "k8s.compute-domain.nvidia.com/device=all");
    kubelet.grant(&[gpu("a", 0), Grant::new("a", "channel0").of("lab.test/imex").node(channel)], &[]);
    let agent = Agent::start("--mode enforce");
    assert_eq!(everything.map(|node| daemon.open_device(node).code), [0; 3]);
    assert_eq!(["/dev/nvidia1", channel].map(|node| a.open_device(node).code), [0, 0]);
    agent.expect_silence();

    assert!(s.open_device("/dev/nvidia1").was_refused());
    assert_eq!(s.open_device(channel).code, 0);
    agent.record(&[
        ("rule", "device-foreign"),
        ("observed", &format!("{channel} (char 4:50)")),
        ("action", "none"),
    ]);
}

fn without_an_api_only_a_static_pod_is_surely_an_observer() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    Gpus::install();
    Function::make_up_sysfs();
    Function::BOTH[0].make_up("vfio-pci", "vfio-dev", "/dev/vfio/devices/vfio0", 50);
    let [monitor, unknown, greedy] =
        ["static", "b", "c"].map(|pod| kubelet.container_with(pod, json!({"mounts": [{"source": "/dev"}]})));
    let others = ["/dev/vfio/devices/vfio0", "/dev/ram0"];
    kubelet.grant(&[gpu("a", 0), gpu("c", 1), Grant::new("s", Function::BOTH[0].0).node(others[1])], &[]);
    let agent = Agent::start("--mode enforce");
    assert_eq!(monitor.open_device("/dev/nvidia1").code, 0);
    agent.record(&[("event", "device-open"), ("workload.name", "lab/static/main")]);
    agent.expect_silence();
    assert!(status().contains("lab/static: any GPU: a static pod that mounts /dev"));
    assert_eq!(check("").0, 0);

    assert_eq!(unknown.open_device("/dev/nvidia1").code, 0);
    agent.finding("device-foreign", "lab/b/main").expect(&[("severity", "warning"), ("action", "none")]);
    assert_eq!(others.map(|node| monitor.open_device(node).was_refused()), [true, true]);
    assert_eq!([&greedy, &s].map(|pod| pod.open_device("/dev/nvidia1").was_refused()), [true, true]);
    agent.stop();

    let _agent = Agent::start("--mode enforce --observers false");
    assert_eq!([&monitor, &unknown].map(|pod| pod.open_device("/dev/nvidia1").was_refused()), [true, true]);
}
