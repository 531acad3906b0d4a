//! PCI functions, on VFIO and on a kernel driver.

use crate::harness::{Agent, FakeKubelet, Function, Grant, check, sh};

scenarios![
    vfio_is_followed_from_address_to_node[Iommu],
    unbinding_and_unplugging_name_who_did_it[Iommu],
    a_group_from_before_a_reboot_is_a_mismatch[Iommu],
    made_up_no_iommu_groups_and_per_device_nodes,
    a_function_with_no_node_is_checked_for_its_driver[Iommu],
    one_function_in_two_live_pods_is_a_conflict,
];

const A: &str = "lab/a/main";

/// As the SR-IOV plugin answers.
fn vfio(pod: &str, function: Function, group: &str) -> Grant {
    Grant::new(pod, function.0).node("/dev/vfio/vfio").node(&format!("/dev/vfio/{group}"))
}

fn vfio_is_followed_from_address_to_node() {
    let (kubelet, a, s) = FakeKubelet::start();
    let [own, spare] = Function::BOTH;
    Function::BOTH.iter().for_each(|function| function.bind("vfio-pci"));
    kubelet.grant(&[Grant::new("a", "vf0").env("PCIDEVICE_LAB_TEST_ACCEL", own.0)], &[spare.0]);
    let agent = Agent::start("--mode enforce");
    let node = format!("/dev/vfio/{}", own.group());
    assert_eq!(a.open_device(&node).code, 0);
    assert_eq!((s.open_device("/dev/vfio/vfio").code, check("").0), (0, 0));
    agent.expect_silence();

    let listing =
        sh("allocguard inspect --on-node /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint");
    assert!(s.open_device(&node).was_refused() && listing.contains(&node));
    agent.finding("device-foreign", "lab/s/main").expect(&[("other.name", A)]);
    assert_eq!(s.open_device(&format!("/dev/vfio/{}", spare.group())).code, 0);
    agent.record(&[("rule", "device-foreign"), ("other", ""), ("action", "none")]);
}

fn unbinding_and_unplugging_name_who_did_it() {
    let (kubelet, _a, _s) = FakeKubelet::start();
    let [own, other] = Function::BOTH;
    Function::BOTH.iter().for_each(|function| function.bind("vfio-pci"));
    kubelet.grant(&[vfio("a", own, &own.group())], &[]);
    let agent = Agent::start("");
    other.unbind();
    agent.record(&[("coverage.device-unbinds.status", "proven")]);
    assert_eq!(check("").0, 0);

    own.unbind();
    let finding = agent.finding("device-missing", A);
    finding.expect(&[("expected", own.0), ("observed", "no driver"), ("actor.name", "echo")]);
    own.bind("vfio-pci");
    agent.resolution(&finding);
    std::fs::write(own.directory().join("remove"), "1").unwrap();
    agent.record(&[("rule", "device-missing"), ("observed", "absent"), ("actor.name", "scenarios")]);
    assert_eq!(agent.rules_fired(), ["device-missing"; 2]);
}

fn a_group_from_before_a_reboot_is_a_mismatch() {
    let (kubelet, _a, _s) = FakeKubelet::start();
    let [own, other] = Function::BOTH;
    own.bind("vfio-pci");
    kubelet.grant(&[vfio("a", own, &other.group())], &[]);
    let expect_mismatch = |words: &str| {
        let (code, findings) = check("");
        assert!(
            code == 1 && findings.len() == 1 && findings[0].text("message").contains(words),
            "{findings:?}"
        );
        let groups = [other, own].map(|function| format!("IOMMU group {}", function.group()));
        findings[0].expect(&[
            ("rule", "device-mismatch"),
            ("expected", &groups[0]),
            ("observed", &groups[1]),
        ]);
    };
    expect_mismatch("does not exist; recreate the pod");
    other.bind("vfio-pci");
    expect_mismatch(&format!("another device, {}", other.0));

    kubelet.grant(&[vfio("a", own, &own.group())], &[]);
    assert_eq!(check("").0, 0);
    let node = format!("/dev/vfio/{}", own.group());
    sh(&format!("mv {node} /dev/right && mknod {node} c 4 60"));
    let findings = check("").1;
    sh(&format!("mv /dev/right {node}"));
    assert!(findings[0].text("message").contains("/sys/class/vfio/"), "{findings:?}");
}

/// No Debian kernel is built with either.
fn made_up_no_iommu_groups_and_per_device_nodes() {
    let (kubelet, a, s) = FakeKubelet::start();
    let [own, other] = Function::BOTH;
    Function::make_up_sysfs();
    for (number, function) in (0..).zip(Function::BOTH) {
        function.make_up("vfio-pci", "vfio-dev", &format!("/dev/vfio/devices/vfio{number}"), 50 + number);
        function.make_up_group(number);
    }
    kubelet.grant(&[vfio("a", own, "noiommu-0")], &[]);
    let agent = Agent::start("--mode enforce");
    let nodes = ["/dev/vfio/noiommu-0", "/dev/vfio/devices/vfio0"];
    assert_eq!(nodes.map(|node| a.open_device(node).code), [0, 0]);
    agent.expect_silence();
    assert_eq!(nodes.map(|node| s.open_device(node).was_refused()), [true, true]);

    other.make_up_group(0);
    own.make_up_group(1);
    assert!(agent.finding("device-mismatch", A).text("message").contains(other.0));
    kubelet.grant(&[Grant::new("a", own.0).node("/dev/vfio/devices/vfio1")], &[]);
    check("").1[0].expect(&[("rule", "device-mismatch"), ("expected", own.0), ("observed", other.0)]);
}

fn a_function_with_no_node_is_checked_for_its_driver() {
    let (mut kubelet, _a, s) = FakeKubelet::start();
    let [own, self_managed] = Function::BOTH;
    Function::BOTH.iter().for_each(|function| function.bind("pci-stub"));
    let _licensed = kubelet.container("b", "main", "0-1");
    kubelet.grant(
        &[
            Grant::new("a", own.0),
            Grant::new("s", self_managed.0),
            Grant::new("b", "seat7").of("lab.test/licence"),
        ],
        &[],
    );
    let agent = Agent::start("");
    agent.record(&[("event", "device-unchecked"), ("workload.name", "lab/b/main")]);
    assert!(sh("allocguard check").contains("not checked: lab.test/licence of lab/b/main"));
    assert_eq!(s.run(&self_managed.unbind_command()).code, 0);

    own.unbind();
    agent.finding("device-missing", A).expect(&[("actor.name", "echo")]);
    own.bind("vfio-pci");
    agent.finding("device-mismatch", A).expect(&[("expected", "pci-stub"), ("observed", "vfio-pci")]);
    assert_eq!(
        agent.rules_fired(),
        ["device-missing", "device-mismatch"],
        "S may do as it likes with its own"
    );
}

fn one_function_in_two_live_pods_is_a_conflict() {
    let (kubelet, _a, _s) = FakeKubelet::start();
    let [function, _] = Function::BOTH;
    function.bind("pci-stub");
    let given = |pod| Grant::new(pod, function.0);
    let by_plugin = |pod, resource| Grant::accel(pod, "accel0").of(resource);
    for (grants, conflicts) in [
        ([given("a"), given("ended")], 0),
        ([by_plugin("a", "lab.test/one"), by_plugin("s", "lab.test/two")], 0),
        ([by_plugin("a", "lab.test/one"), by_plugin("s", "lab.test/one")], 1),
        ([given("a"), given("s")], 1),
        ([given("s"), given("a").of("lab.test/other")], 1),
    ] {
        kubelet.grant(&grants, &[]);
        let findings = check("").1;
        assert_eq!(findings.len(), conflicts, "{findings:?}");
        for finding in findings {
            finding.expect(&[
                ("rule", "ledger-conflict"),
                ("workload.name", A),
                ("other.name", "lab/s/main"),
            ]);
        }
    }
}
