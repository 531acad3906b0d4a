//! Dynamic resource allocation, with the real API server, scheduler and kubelet, and a small driver.

use serde_json::json;

use crate::harness::{Agent, Api, Cluster, Container, Node, Pod, check, sh, wait_until};

scenarios![claims_admin_access_and_unallocated_devices[UsualNode, Long]];

const RESOURCES: &str = "/apis/resource.k8s.io/v1";

fn start_driver() {
    sh("systemd-run --collect --unit dra-driver /usr/local/bin/dra-driver");
}

fn claim(api: &Api, name: &str, is_admin: bool) {
    let mut exactly = json!({"deviceClassName": "card"});
    if is_admin {
        (exactly["adminAccess"], exactly["allocationMode"]) = (json!(true), json!("All"));
    }
    let spec = json!({"devices": {"requests": [{"name": "card", "exactly": exactly}]}});
    api.create(
        &format!("{RESOURCES}/namespaces/default/resourceclaims"),
        &json!({"metadata": {"name": name}, "spec": spec}),
    );
}

fn run(api: &Api, pod: &str, claim: &str) -> Container {
    let claims = json!([{"name": "card", "resourceClaimName": claim}]);
    let pod = Pod::shared(pod).with("resources", json!({"claims": [{"name": "card"}]}));
    api.run(&pod.having("resourceClaims", claims).for_the_scheduler())
}

fn claims_admin_access_and_unallocated_devices() {
    Node::install_devices();
    let api = Cluster::start_without_image().api;
    let agent = Agent::start(&format!("--mode enforce {}", Api::AGENT));
    api.create(&format!("{RESOURCES}/deviceclasses"), &json!({"metadata": {"name": "card"}, "spec": {}}));
    api.kubectl("label namespace default resource.kubernetes.io/admin-access=true");
    start_driver();
    let intruder = api.run(&Pod::shared("intruder").privileged());
    claim(&api, "work", false);
    claim(&api, "admin", true);
    let [owner, partner, monitor] =
        [("owner", "work"), ("partner", "work"), ("monitor", "admin")].map(|(pod, of)| run(&api, pod, of));
    let [own, free] = match owner.exec("test -c /dev/lab/accel0").code {
        0 => ["/dev/lab/accel0", "/dev/lab/accel1"],
        _ => ["/dev/lab/accel1", "/dev/lab/accel0"],
    };
    let use_devices = || {
        assert_eq!(
            [(&owner, own), (&monitor, own), (&monitor, free)].map(|(pod, node)| pod.open_device(node).code),
            [0; 3]
        )
    };
    use_devices();
    assert_eq!(partner.open_device(own).code, 0);
    agent.expect_silence();
    agent.expect_refusal(|| intruder.open_device(own).was_refused());
    agent.resolution(&agent.finding("device-foreign", &intruder.name()));
    api.delete(partner);

    sh("systemctl stop dra-driver");
    use_devices();
    start_driver();
    assert!(Node::try_restart());
    use_devices();
    let listing = || sh(&format!("allocguard check --devices {} | tr -s ' '", Api::AGENT));
    wait_until("the slice to be back", || listing().contains(free));
    assert_eq!(check(Api::AGENT).0, 0);
    assert!(sh("allocguard status | tr -s ' \n' ' '").contains("default/monitor-lab: others' devices"));
    // The driver may have been away for longer than it is given.
    assert_eq!(
        Vec::from_iter(agent.rules_fired().iter().filter(|rule| *rule != "plugin-lost")),
        ["device-foreign"]
    );

    // Admin access has made no second owner, and no first.
    agent.expect_refusal(|| intruder.open_device(own).was_refused());
    agent.record(&[("rule", "device-foreign"), ("other.pod", "owner-lab"), ("action", "refused")]);
    assert_eq!(intruder.open_device(free).code, 0);
    let unallocated = agent.record(&[("rule", "device-foreign"), ("other", ""), ("severity", "warning")]);
    assert!(unallocated.text("message").contains(free));

    sh("rm /etc/cdi/*");
    agent.record(&[("rule", "device-missing"), ("workload.pod", "owner-lab"), ("observed", "no CDI spec")]);
    agent.expect_refusal(|| intruder.open_device(own).was_refused());
}
