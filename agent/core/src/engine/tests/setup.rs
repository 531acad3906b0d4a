//! Configuration, alignment and the published topology.

use super::*;

impl Node {
    fn set_up(&mut self, setup: &Setup, seconds: u64) -> Vec<Fault> {
        self.feed(Input::Setup(setup.clone().into()));
        self.wait(0);
        self.wait(seconds);
        self.engine.lasting_findings().map(|finding| finding.fault.clone()).collect()
    }
}

fn judged(setup: &Setup) -> Vec<Fault> {
    Node::new(Mode::Enforce).set_up(setup, 1)
}

fn edited(edits: &[(Key, &str)]) -> Setup {
    let unset = [Key::CpuOptions, Key::KubeCpu, Key::SystemCpu, Key::KubeMemory].map(|key| (key, ""));
    let given = [
        (Key::CpuPolicy, "static"),
        (Key::ReservedCpus, "0"),
        (Key::MemoryPolicy, "Static"),
        (Key::ReservedMemory, "a"),
    ];
    let running: Values =
        unset.into_iter().chain(given).map(|(key, value)| (key, value.to_owned())).collect();
    let values = running.iter().map(|(key, value)| (*key, &**value)).chain(edits.iter().copied());
    let setting = |(key, value): (Key, &str)| {
        (key, Setting { spelling: format!("{key:?}"), value: value.into(), ..Setting::default() })
    };
    let saved = |policy: &str| Some(SavedPolicy { file: "state".into(), policy: policy.into() });
    let config = Config {
        on_disk: values.map(setting).collect(),
        is_untried: true,
        cpu_checkpoint: saved("static"),
        memory_checkpoint: saved("Static"),
        saved_cpus: Some((set("0-1"), set("0-3"))),
        memory_totals: Some((100.into(), 100.into())),
        running,
        ..Config::default()
    };
    Setup { config, ..Setup::default() }
}

#[test]
fn only_some_edits_fail_the_next_restart() {
    for (edit, advice) in [
        ((Key::ReservedCpus, "0-1"), "restart the kubelet"),
        ((Key::ReservedCpus, "0-2"), "delete state"),
        ((Key::ReservedCpus, "7"), "are online"),
        ((Key::ReservedCpus, ""), "needs reserved CPUs"),
        ((Key::CpuOptions, "full-pcpus-only=true"), "restart the kubelet"),
        ((Key::CpuOptions, "strict-cpu-reservation=true"), "delete state"),
        ((Key::CpuPolicy, "none"), "delete state"),
        ((Key::MemoryPolicy, "None"), "delete state"),
        ((Key::ReservedMemory, "b"), "delete state"),
        ((Key::KubeMemory, "5"), "make them equal"),
    ] {
        let [fault] = &judged(&edited(&[edit]))[..] else { panic!("{edit:?}") };
        assert!(
            fault.message.starts_with(&format!("{:?}", edit.0)) && fault.message.contains(advice),
            "{fault:?}"
        );
        assert_eq!(fault.severity == Severity::Critical, advice != "restart the kubelet");
    }
    assert_eq!(judged(&edited(&[(Key::KubeCpu, "2")])), [], "reservedSystemCPUs overrides it");
    let mut openshift = edited(&[(Key::CpuPolicy, "none")]);
    openshift.config.discarded.push(Key::CpuPolicy);
    assert_eq!(judged(&openshift)[0].severity, Severity::Warning);
    openshift.config.running.clear();
    assert_eq!(judged(&openshift), [], "after its reboot, and before its kubelet");
}

fn two_zones(policy: &str, scope: &str) -> Setup {
    let zone = |cpus| Zone {
        cpus: set(cpus),
        allocatable: [("cpu".into(), 2), ("gpu".into(), 1), ("memory".into(), 8)].into(),
    };
    Setup {
        policy: TopologyPolicy::new(policy, scope),
        zones: [(0, zone("0-1")), (1, zone("2-3"))].into(),
        ..edited(&[])
    }
}

fn placed(cpus: &str, (mems, bytes): (&str, u64), gpus: &[&str]) -> Placed {
    let devices =
        gpus.iter().enumerate().map(|(id, near)| (("gpu".to_owned(), id.to_string()), set(near))).collect();
    Placed {
        cpus: set(cpus),
        mems: set(mems),
        bytes: [("memory".into(), bytes)].into(),
        devices,
        predates_policy: false,
    }
}

#[test]
fn each_policy_promises_its_own_alignment() {
    let none = ("", 0);
    for (own, fired) in [
        (placed("2-3", ("1", 4), &["1"]), ""),
        (placed("2-3", none, &["0-1"]), ""),
        (placed("", none, &["0-1", "1"]), ""),
        (placed("2-3", none, &["0"]), "restricted single-numa-node"),
        (placed("2-3", ("0", 4), &[]), "restricted single-numa-node"),
        (placed("1-2", none, &[]), "restricted single-numa-node"),
        (placed("", ("0-1", 8), &[]), "restricted single-numa-node"),
        (placed("", ("0-1", 9), &[]), "single-numa-node"),
        (placed("1-3", none, &["0"]), "single-numa-node"),
        (placed("", none, &["0", "1"]), "single-numa-node"),
    ] {
        let fires = |policy: &&str| {
            !judged(&Setup {
                placed: [(Holder::new("a", "main"), own.clone())].into(),
                ..two_zones(policy, "container")
            })
            .is_empty()
        };
        let policies: Vec<_> =
            ["", "none", "best-effort", "restricted", "single-numa-node"].into_iter().filter(fires).collect();
        assert_eq!(policies.join(" "), fired, "{own:?}");
    }
}

#[test]
fn the_scope_decides_whether_containers_may_sit_apart() {
    let old = Placed { predates_policy: true, ..placed("1", ("", 0), &[]) };
    let apart = |scope, pod| Setup {
        placed: [
            (Holder::new(pod, "main"), placed("2", ("", 0), &[])),
            (Holder::new(pod, "side"), old.clone()),
        ]
        .into(),
        earlier_policy: Some(TopologyPolicy::new("none", "container")),
        ..two_zones("single-numa-node", scope)
    };
    assert_eq!([judged(&apart("container", "a")), judged(&apart("pod", "ended"))], [[], []]);
    let [fault] = &judged(&apart("pod", "a"))[..] else { panic!() };
    assert!(
        fault.message.starts_with("n/a has CPUs 1-2 on node 0-1")
            && fault.message.contains("earlier policy, lately none")
    );
    assert_eq!(fault.action, Action::None);
}

#[test]
fn the_published_topology_may_lag_by_a_period_that_an_outage_does_not_count_towards() {
    let cpus = |capacity: u64, allocatable: u64| {
        [(
            "cpu".to_owned(),
            Amounts { capacity: Some(capacity.into()), allocatable: Some(allocatable.into()) },
        )]
        .into()
    };
    let right = Published {
        policy: TopologyPolicy::new("restricted", ""),
        zones: [(0, cpus(2, 2)), (1, cpus(2, 2))].into(),
    };
    let with = |published| Setup { published, ..two_zones("restricted", "pod") };
    for (wrong, what) in [
        (
            Published { policy: TopologyPolicy::new("restricted", "container"), ..right.clone() },
            "topologyManagerScope",
        ),
        (Published { zones: [(0, cpus(2, 2))].into(), ..right.clone() }, "the zones"),
        (
            Published { zones: [(0, cpus(2, 2)), (1, cpus(4, 4))].into(), ..right.clone() },
            "capacity of cpu in node-1",
        ),
        (
            Published { zones: [(0, cpus(2, 1)), (1, cpus(2, 2))].into(), ..right.clone() },
            "allocatable amount of cpu in node-0",
        ),
    ] {
        let mut node = Node::new(Mode::Audit);
        for (published, seconds) in
            [(Some(&right), 500), (Some(&wrong), 60), (None, 1), (None, 60), (Some(&wrong), 60)]
        {
            assert_eq!(node.set_up(&with(published.cloned()), seconds), []);
        }
        let [fault] = &node.set_up(&with(Some(wrong)), 20)[..] else { panic!("{what}") };
        assert!(fault.message.contains(what), "{fault:?}");
        assert_eq!(node.set_up(&with(Some(right.clone())), 0), []);
    }
}

#[test]
fn only_a_rejection_after_a_change_is_tied_to_it() {
    let mut node = Node::new(Mode::Audit);
    let rejection = |uid: &str| Rejection {
        uid: uid.into(),
        pod: node.workload(uid, "", "").name,
        cause: RejectionCause::Topology,
    };
    let mut setup = Setup { rejected: vec![rejection("before"), rejection("after")], ..Setup::default() };
    assert_eq!(node.set_up(&setup, 1), []);
    let [from, to] = ["pod", "container"].map(|scope| TopologyPolicy::new("restricted", scope));
    setup.shift = Some(PolicyShift { from, to, at: node.now, earlier_rejections: ["before".into()].into() });
    let found: Vec<_> = node
        .set_up(&setup, 1)
        .iter()
        .map(|fault| (fault.rule, fault.workload.as_ref().map(|pod| pod.name.clone())))
        .collect();
    assert_eq!(found, [(Rule::TopologyStale, Some("after".into())), (Rule::TopologyChanged, None)]);
    assert_eq!(node.engine.integrity(), Integrity::Intact);
    assert_eq!(node.set_up(&setup, 24 * 3600), []);
}

#[test]
fn a_spec_entitles_a_container_that_never_had_an_entry() {
    let asking = |pod, exclusive_cpus, devices: &[&str]| {
        let request = Request { exclusive_cpus, devices: devices.iter().map(ToString::to_string).collect() };
        judged(&Setup { requests: [(Holder::new(pod, "main"), request)].into(), ..Setup::default() })
    };
    assert_eq!([asking("a", 2, &[]), asking("s", 0, &[]), asking("not-started", 1, &["gpu"])], [[], [], []]);
    for (faults, expected) in [(asking("s", 1, &[]), "1 exclusive CPUs"), (asking("s", 0, &["gpu"]), "gpu")] {
        let [fault] = &faults[..] else { panic!("{faults:?}") };
        assert_eq!(
            (fault.rule, fault.severity, fault.expected.as_deref()),
            (Rule::EntitlementLost, Severity::Critical, Some(expected))
        );
    }
}

#[test]
fn a_finding_keeps_its_id_in_the_next_run_or_is_resolved_there() {
    let both = edited(&[(Key::ReservedCpus, "0-1"), (Key::CpuOptions, "full-pcpus-only=true")]);
    let mut first = Node::new(Mode::Audit);
    first.set_up(&both, 1);
    let open: Vec<_> = first
        .engine
        .open_findings()
        .map(|one| Finding { id: format!("old {:?}", one.fault.observed), ..one.clone() })
        .collect();
    let mut next = Node::new(Mode::Audit);
    next.feed(Input::Carried(open));
    next.set_up(&edited(&[(Key::ReservedCpus, "0-1")]), 60);
    let found = next.effects.iter().filter_map(|effect| {
        if let Effect::Finding(one) = effect { Some((&*one.id, one.state)) } else { None }
    });
    assert!(
        found.eq([
            ("old Some(\"0-1\")", State::Open),
            ("old Some(\"full-pcpus-only=true\")", State::Resolved)
        ])
    );
}
