//! Configuration, alignment and the published topology.

use super::*;

impl Node {
    fn set_up(&mut self, setup: &Setup, seconds: u64) -> Vec<Fault> {
        self.feed(Input::Setup(FIRST, setup.clone().into()));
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

/// A kubelet that has started from these values, and its checkpoint's pool and all of its CPUs.
fn unedited(values: &[(Key, &str)], pool: &str, all: &str) -> Setup {
    let mut setup = edited(values);
    let config = &mut setup.config;
    config.running = config.on_disk.iter().map(|(key, setting)| (*key, setting.value.clone())).collect();
    (config.is_untried, config.saved_cpus) = (false, Some((set(pool), set(all))));
    setup
}

const STRICT: (Key, &str) = (Key::CpuOptions, "strict-cpu-reservation=true");
const BY_AMOUNT: [(Key, &str); 3] =
    [(Key::ReservedCpus, ""), (Key::KubeCpu, "700m"), (Key::SystemCpu, "500m")];

#[test]
fn a_checkpoint_that_the_kubelet_will_reject_needs_no_edit() {
    let strict_amount = [&BY_AMOUNT[..], &[STRICT]].concat();
    for (values, pool, all, cause) in [
        (&[][..], "0-1", "0-3", ""),
        (&[], "0-1,4", "0-4", "has CPUs 4, which are not online; bring them online, or drain"),
        (&[], "0", "0,2-3", "lacks CPUs 1"),
        (&[], "1", "0-3", "gives the reserved CPUs 0 to a container"),
        (&[STRICT], "1", "1-3", ""),
        (&[STRICT], "1", "1-2", "lacks CPUs 3"),
        (&[STRICT], "0-1", "0-3", "strictly reserved CPUs 0"),
        (&[STRICT], "", "1-3", "no CPU left"),
        (&BY_AMOUNT, "0-1", "0-3", ""),
        (&BY_AMOUNT, "0-1", "0-2", "lacks CPUs 3"),
        (&BY_AMOUNT, "0", "0-3", "a reservation of 1200m"),
        (&strict_amount, "1", "1,3", ""),
        (&strict_amount, "1", "1", "a reservation of 1200m"),
    ] {
        let mut setup = unedited(values, pool, all);
        match &judged(&setup)[..] {
            [] => assert_eq!(cause, ""),
            [fault] if !cause.is_empty() && fault.message.contains(cause) => {
                assert_eq!((fault.rule, fault.severity), (Rule::ConfigDrift, Severity::Critical));
            }
            faults => panic!("{cause}: {faults:?}"),
        }
        setup.config.discarded.push(Key::CpuPolicy);
        assert_eq!(judged(&setup), [], "the unit deletes it");
    }
}

#[test]
fn cpus_between_two_saves_and_an_unknown_reservation_spoil_no_checkpoint() {
    let strict_amount = [&BY_AMOUNT[..], &[STRICT]].concat();
    for (values, pool, all) in [(&[][..], "0", "0,2-3"), (&[STRICT], "", "2-3"), (&strict_amount, "3", "3")] {
        let mut setup = unedited(values, pool, all);
        setup.config.cpus_in_transit = set("1");
        assert_eq!(judged(&setup), [], "{values:?}");
    }
    let mut restarted = unedited(&[], "0-1,4", "0-4");
    restarted.config.online = Some(set("0-4"));
    assert_eq!(judged(&restarted), [], "the engine has yet to hear of the new CPU");
    let mut unknown = unedited(&[], "1", "1-3");
    (unknown.config.on_disk, unknown.config.running) = Default::default();
    assert_eq!(judged(&unknown), []);
}

#[test]
fn a_rejection_lasts_while_a_cpu_is_offline() {
    for (setup, online, advice) in [
        (unedited(&[], "0-1", "0-3"), "0,2-3", "bring them online"),
        (unedited(&[STRICT], "1", "1-3"), "1-3", "bring 0 online"),
    ] {
        let mut node = Node::new(Mode::Audit);
        node.feed(Input::Online(set(online)));
        let [fault] = &node.set_up(&setup, 1)[..] else { panic!("{online}") };
        assert!(fault.severity == Severity::Critical && fault.message.contains(advice), "{fault:?}");
        node.feed(Input::Online(set("0-3")));
        assert_eq!(node.set_up(&setup, 1), []);
    }
}

#[test]
fn on_openshift_an_edit_awaits_a_reboot() {
    let openshift = |edits: &[(Key, &str)], all: &str| {
        let mut setup = edited(edits);
        setup.config.is_partitioned = true;
        setup.config.discarded_at_boot = vec![Key::CpuPolicy, Key::MemoryPolicy];
        setup.config.saved_cpus = Some((set("1"), set(all)));
        judged(&setup)
    };
    assert_eq!(openshift(&[], "1-3"), []);
    for edit in [
        (Key::CpuPolicy, "none"),
        (Key::CpuOptions, "full-pcpus-only=true"),
        (Key::ReservedCpus, "0-1"),
        (Key::MemoryPolicy, "None"),
        (Key::ReservedMemory, "b"),
    ] {
        let [fault] = &openshift(&[edit], "1-3")[..] else { panic!("{edit:?}") };
        assert!(fault.severity == Severity::Warning && fault.message.contains("reboot"), "{fault:?}");
    }
    for faults in [openshift(&[(Key::ReservedCpus, "")], "1-3"), openshift(&[], "1-4")] {
        assert!(matches!(&faults[..], [fault] if fault.severity == Severity::Critical), "{faults:?}");
    }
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
        let request =
            Request { exclusive_cpus, devices: devices.iter().map(|name| (*name).into()).collect() };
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
