//! The guest has CPUs 0-1 on NUMA node 0 and CPUs 2-3 on node 1.

use crate::harness::{Agent, Node, Pod, check, make_devices, sh, wait_until};

scenarios![memory_and_devices_are_judged_by_the_policy_in_force[UsualNode, Long]];

fn memory_and_devices_are_judged_by_the_policy_in_force() {
    Node::configure("memoryManagerPolicy: Static\nreservedMemory: [{numaNode: 0, limits: {memory: 10Mi}}]");
    sh("rm /var/lib/kubelet/memory_manager_state");
    assert!(Node::try_restart());
    make_devices();
    Node::run_plugin("accel 1");
    let agent = Agent::start("--mode repair");
    let apart = Pod::exclusive("apart", 1).with_device().start();
    let mems = || apart.cgroup.read("cpuset.mems");
    assert_eq!([apart.cgroup.cpus(), mems()], ["1", "0"]);
    apart.cgroup.write("cpuset.mems", "0").unwrap();
    agent.expect_silence();
    apart.cgroup.write("cpuset.mems", "1").unwrap();
    agent.finding("mems-drift", &apart.name()).expect(&[("expected", "0"), ("action", "repaired")]);
    wait_until("the repair", || mems() == "0");

    // A kubelet that has yet to hear from the plugin lets the pod stay.
    Node::stop_plugin("accel");
    Node::configure("topologyManagerPolicy: single-numa-node");
    assert!(Node::try_restart());
    Pod::shared("web").start();
    Node::run_plugin("accel 1");
    let finding = agent.finding("numa-misaligned", &apart.name());
    finding.expect(&[
        ("observed", "CPUs 1 on node 0, memory on node 0, lab.test/accel on node 1"),
        ("action", "none"),
    ]);
    assert!(finding.text("message").contains("earlier policy, lately none"), "{finding:?}");
    assert_eq!(Pod::exclusive("together", 1).with_device().start().cgroup.read("cpuset.mems"), "1");
    assert_eq!(check("").1.len(), 1);
    apart.delete();
    agent.resolution(&finding);
    assert_eq!(agent.all(&[("rule", "numa-misaligned"), ("state", "open")]).len(), 1);
}
