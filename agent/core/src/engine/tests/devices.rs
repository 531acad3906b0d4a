//! Devices under a kubelet.

use super::*;

#[test]
fn a_force_deleted_pod_keeps_its_cpus_and_devices_until_it_is_killed() {
    let mut node = Node::new(Mode::Enforce);
    node.give_gpu(&["a"]);
    node.allocate("0-1", &[("b", "2-3")], &["b", "s"]);
    node.start(OTHER, "b", "main", "2-3");
    node.give_gpu(&["b"]);
    node.wait(60);
    node.open_gpu(A);
    assert_eq!((node.opened(), node.has_written()), (vec![], false));
    node.open_gpu(S);
    assert_eq!(node.opened(), [Rule::DeviceForeign]);
}

#[test]
fn a_listed_pod_whose_device_entry_is_gone_has_lost_it() {
    let mut node = Node::new(Mode::Enforce);
    node.give_gpu(&["a"]);
    node.wait(5);
    assert_eq!(node.opened(), []);
    node.give_gpu(&[]);
    node.wait(1);
    assert_eq!(node.opened(), [Rule::EntitlementLost]);
}

#[test]
fn a_device_with_several_holders_is_watched_and_never_guarded() {
    let mut node = Node::new(Mode::Enforce);
    let guarded =
        |node: &Node| node.engine.subjects.devices.managed().get(&GPU).map(|device| device.is_exclusive());
    node.give_gpu(&["a", "ended"]);
    assert_eq!(guarded(&node), Some(true));
    node.give_gpu(&["a", "s"]);
    node.open_gpu(S);
    assert_eq!((guarded(&node), node.opened()), (Some(false), vec![]));
}

#[test]
fn an_init_container_is_not_refused_before_its_pod_is_known() {
    let mut node = Node::new(Mode::Enforce);
    node.give_gpu(&["a"]);
    node.allocate("0-1", &[("a", "2-3")], &["a", "plugin", "s"]);
    node.start(OTHER, "plugin", "init", "0-1");
    node.start(CgroupId(4), "s", "debugger", "0-1");
    assert_eq!([OTHER, CgroupId(4), S].map(|cgroup| node.refuses_devices(cgroup)), [false, true, true]);
}

#[test]
fn one_reload_that_revokes_many_devices_is_no_sign_of_a_wrong_ledger() {
    for (inside, held) in [(Inside::Found(GPU), vec![]), (Inside::Unknown, vec!["devices"])] {
        let mut node = Node::new(Mode::Repair);
        let cgroups = (10..25).map(CgroupId);
        cgroups.clone().for_each(|cgroup| node.start(cgroup, "s", "main", "0-1"));
        let gpu = DeviceNode { number: Some(GPU), ..Default::default() };
        let view = NodeView { node: gpu, inside, passage: Passage::Denied(String::new(), None), shut: None };
        for _ in 0..2 {
            cgroups.clone().for_each(|cgroup| node.feed(Input::Inspected(cgroup, vec![view.clone()])));
            node.wait(1);
        }
        let restores = node.effects.iter().any(|effect| matches!(effect, Effect::RestoreAccess(..)));
        assert_eq!((restores, node.engine.held_by_the_brake()), (held.is_empty(), held));
    }
}

#[test]
fn the_node_is_unknown_while_a_running_owners_devices_cannot_be_seen() {
    let mut node = Node::new(Mode::Audit);
    node.give_gpu(&["a"]);
    let look = |inside| {
        let gpu = DeviceNode { number: Some(GPU), ..Default::default() };
        Input::Inspected(A, vec![NodeView { node: gpu, inside, passage: Passage::Allowed, shut: None }])
    };
    for (input, is_unknown) in [
        (look(Inside::Unknown), true),
        (look(Inside::Found(GPU)), false),
        (look(Inside::Unknown), true),
        (Input::Gone(A), false),
    ] {
        node.feed(input);
        let why = node.engine.why_unknown();
        assert_eq!(why.map(|why| why.ends_with("its /dev cannot be seen.")), is_unknown.then_some(true));
    }
}

#[test]
fn a_node_that_a_cdi_spec_has_gained_is_not_missing() {
    let mut node = Node::new(Mode::Audit);
    node.give_gpu(&["a"]);
    let allocation = &mut node.ledger.devices.value.as_mut().unwrap().allocations[0];
    allocation.resolved_by_runtime = true;
    allocation.nodes[0].container_path = Some("/dev/nvidia0".into());
    allocation
        .nodes
        .push(DeviceNode { number: Some(DeviceNumber { minor: 9, ..GPU }), ..allocation.nodes[0].clone() });
    node.wait(0);
    let optional =
        |node: &Node| node.engine.nodes_to_inspect(A).iter().map(|one| one.optional).collect::<Vec<_>>();
    assert_eq!(optional(&node), [false, false], "the runtime has not applied the spec at all");
    node.feed(Input::Workload(
        A,
        Workload { initial_devices: vec![GPU], ..node.workload("a", "main", "2-3") }.into(),
    ));
    assert_eq!(optional(&node), [false, true]);
}

#[test]
fn two_functions_of_one_iommu_group_cannot_serve_two_pods() {
    for (second_group, findings) in [(8, vec![]), (7, vec![Rule::LedgerConflict])] {
        let mut node = Node::new(Mode::Audit);
        let allocation = |(pod, group): (&str, u32)| DeviceAllocation {
            holder: Holder::new(pod, "main"),
            ids: vec![pod.into()],
            nodes: vec![DeviceNode {
                host_path: format!("/dev/vfio/{group}").into(),
                present: true,
                ..Default::default()
            }],
            ..Default::default()
        };
        let allocations = [("a", 7), ("s", second_group)].map(allocation).into();
        node.ledger.devices = Part::trusted(DeviceLedger { allocations, ..Default::default() });
        node.wait(0);
        node.wait(1);
        assert_eq!(node.opened(), findings);
    }
}

#[test]
fn a_gpu_that_two_authorities_give_out_is_a_conflict_and_shares_that_fit_are_not() {
    for (second_share, findings) in
        [(Some(50), vec![]), (Some(51), vec![Rule::LedgerConflict]), (None, vec![Rule::LedgerConflict])]
    {
        let mut node = Node::new(Mode::Audit);
        node.give_gpu(&["a", "s"]);
        let allocations = &mut node.ledger.devices.value.as_mut().unwrap().allocations;
        for (allocation, share) in allocations.iter_mut().zip([Some(50), second_share]) {
            allocation.shares.extend(share.map(|percent| ("core".to_owned(), percent)));
            allocation.ids.extend(share.map(|_| "gpu 0".to_owned()));
        }
        node.wait(0);
        node.wait(1);
        assert_eq!(node.opened(), findings);
    }
}

#[test]
fn an_empty_list_is_a_plugins_word_only_if_it_was_seen_connected_after_the_save() {
    for (is_connected, is_seen_after, expected) in [(true, true, 1), (true, false, 0), (false, true, 0)] {
        let mut node = Node::new(Mode::Audit);
        node.give_gpu(&["a"]);
        let look = |node: &mut Node| {
            let plugin =
                Listener { kind: SocketKind::DevicePlugin, is_reachable: true, ..Listener::default() };
            let listeners = Vec::from_iter(is_connected.then_some(plugin));
            node.feed(Input::Sockets(Sockets { at: node.now, listeners, ..Sockets::default() }));
        };
        look(&mut node);
        let unhealthy = Unhealthy { ids: vec!["0".into()], plugins_needed: 1, at: node.now };
        node.ledger.devices.value.as_mut().unwrap().allocations[0].unhealthy = Some(unhealthy);
        node.wait(1);
        if is_seen_after {
            look(&mut node);
        }
        (0..3).for_each(|_| node.wait(1));
        assert_eq!(node.opened(), vec![Rule::DeviceUnhealthy; expected]);
    }
}

#[test]
fn a_pod_is_an_observer_only_for_as_long_as_its_spec_may_make_it_one() {
    let (plumbing, may_open) =
        (Some("/dev".into()), |node: &Node| node.engine.policy.guards[&OTHER].granted.contains(&GPU));
    let mut node = Node::new(Mode::Enforce);
    let mut setup = Setup { follows_pods: true, ..Setup::default() };
    node.feed(Input::Setup(FIRST, setup.clone().into()));
    node.give_gpu(&["a"]);
    let nature = PodNature { agent: None, plumbing };
    node.feed(Input::Workload(
        OTHER,
        Workload { nature: nature.clone(), ..node.workload("b", "main", "0-1") }.into(),
    ));
    node.allocate("0-1", &[("a", "2-3")], &["a", "b", "s"]);
    node.observe(OTHER, "0-1");
    node.open_gpu(OTHER);
    assert!(may_open(&node) && node.opened().is_empty(), "the watch has yet to bring its spec");

    node.wait(40);
    for agent in [Some(NodeAgent::DaemonSet), None] {
        setup.pods.insert("b".into(), PodNature { agent, ..nature.clone() });
        node.feed(Input::Setup(FIRST, setup.clone().into()));
        node.feed(Input::Tick);
        assert_eq!(may_open(&node), agent.is_some());
    }
}
