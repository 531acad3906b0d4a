//! Legitimate states that need a roster or a long wait, each beside the fault that it resembles.

use std::time::Duration;

use super::*;
use crate::model::*;

const A: CgroupId = CgroupId(1);
const S: CgroupId = CgroupId(2);
const OTHER: CgroupId = CgroupId(3);
const GPU: DeviceNumber = DeviceNumber { kind: DeviceKind::Char, major: 195, minor: 0 };

fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// A node without early narrowing, where pod `a` holds CPUs 2-3 and pod `s` shares 0-1.
struct Node {
    engine: Engine,
    ledger: Ledger,
    now: Time,
    effects: Vec<Effect>,
}

impl Node {
    fn new(mode: Mode) -> Self {
        let settings = Settings {
            modes: Modes { default: mode, overrides: Vec::new() },
            narrow_early: false,
            ..Settings::default()
        };
        let ledger = Ledger { grace: Duration::from_secs(20), ..Ledger::default() };
        let mut node =
            Self { engine: Engine::new(settings), ledger, now: Time::from_secs(100), effects: Vec::new() };
        node.feed(Input::Online(set("0-3")));
        node.allocate("0-1", &[("a", "2-3")], &["a", "s"]);
        node.start(A, "a", "main", "2-3");
        node.start(S, "s", "main", "0-1");
        node.wait(30);
        node
    }

    fn feed(&mut self, input: Input) {
        self.now += Duration::from_millis(1);
        self.effects.extend(self.engine.step(input, self.now));
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.feed(Input::Ledger(self.ledger.clone().into()));
        self.feed(Input::Confirmed { at: self.now, generation: Some(0) });
        let states: Vec<_> =
            self.engine.node.workloads.iter().map(|(id, tracked)| (*id, tracked.state.clone())).collect();
        self.feed(Input::CaughtUp(self.now));
        for (cgroup, state) in states {
            self.feed(Input::Observed(cgroup, CgroupState { at: self.now, ..state }));
        }
        self.feed(Input::Tick);
    }

    fn allocate(&mut self, pool: &str, entries: &[(&str, &str)], listed: &[&str]) {
        let exclusive = entries.iter().map(|(pod, cpus)| (Holder::new(pod, "main"), set(cpus))).collect();
        self.ledger.cpus = Part::trusted(CpuLedger { pool: set(pool), exclusive, ..CpuLedger::default() });
        let members =
            |pod: &str| [("main".to_owned(), entries.iter().any(|(holder, _)| *holder == pod))].into();
        self.ledger.roster = Some(Roster {
            pods: listed.iter().map(|pod| (("n".into(), pod.to_string()), members(pod))).collect(),
        });
        self.wait(0);
    }

    fn workload(&self, pod: &str, container: &str, cpus: &str) -> Workload {
        let name = WorkloadName {
            name: pod.into(),
            namespace: Some("n".into()),
            pod: Some(pod.into()),
            container: Some(container.into()),
            ..Default::default()
        };
        Workload {
            initial_cpus: Some(set(cpus)),
            created_at: self.now,
            ..Workload::new(Holder::new(pod, container), name)
        }
    }

    fn start(&mut self, cgroup: CgroupId, pod: &str, container: &str, cpus: &str) {
        self.feed(Input::Workload(cgroup, self.workload(pod, container, cpus).into()));
        self.observe(cgroup, cpus);
    }

    fn observe(&mut self, cgroup: CgroupId, cpus: &str) {
        let cpus = CpusetFile { configured: set(cpus), effective: set(cpus) };
        self.feed(Input::Observed(
            cgroup,
            CgroupState { at: self.now, running: true, cpus, ..CgroupState::default() },
        ));
        self.wait(0);
    }

    fn write(&mut self, cgroup: CgroupId, cpus: &str) {
        let (at, workload, value) = (self.now, Some(cgroup), Some(set(cpus)));
        let (cgroup_path, text, actor) = Default::default();
        self.feed(Input::Write(
            CpusetWrite {
                at,
                cgroup,
                cgroup_path,
                workload,
                resource: Resource::Cpus,
                text,
                value,
                outcome: Outcome::Done,
                actor,
            }
            .into(),
        ));
        self.observe(cgroup, cpus);
    }

    fn give_gpu(&mut self, pods: &[&str]) {
        let nodes = vec![DeviceNode {
            host_path: "/dev/nvidia0".into(),
            number: Some(GPU),
            present: true,
            ..Default::default()
        }];
        let allocation = |pod: &&str| DeviceAllocation {
            holder: Holder::new(pod, "main"),
            resource: "gpu".into(),
            nodes: nodes.clone(),
            ..Default::default()
        };
        self.ledger.devices = Part::trusted(DeviceLedger {
            allocations: pods.iter().map(allocation).collect(),
            ..Default::default()
        });
        self.wait(0);
    }

    fn open_gpu(&mut self, cgroup: CgroupId) {
        self.feed(Input::Open(DeviceOpen {
            at: self.now,
            workload: Some(cgroup),
            device: GPU,
            outcome: Outcome::Done,
            actor: Actor::default(),
        }));
        self.wait(0);
    }

    fn findings(&self, state: State) -> Vec<Rule> {
        let findings = self
            .effects
            .iter()
            .filter_map(|effect| if let Effect::Finding(finding) = effect { Some(finding) } else { None });
        findings.filter(|finding| finding.state == state).map(|finding| finding.fault.rule).collect()
    }

    fn opened(&self) -> Vec<Rule> {
        self.findings(State::Open)
    }

    fn has_written(&self) -> bool {
        self.effects.iter().any(|effect| matches!(effect, Effect::Write { .. }))
    }

    /// Carries out the writes that were asked for, and those that follow from them. Returns their values.
    fn obey(&mut self) -> Vec<String> {
        let mut values = Vec::new();
        while let Some(at) = self.effects.iter().position(|effect| matches!(effect, Effect::Write { .. })) {
            let Effect::Write { cgroup, resource, value, .. } = self.effects.remove(at) else { panic!() };
            values.push(value.to_string());
            assert!(values.len() < 20, "it never stops writing: {values:?}");
            let cpus = CpusetFile { configured: value.clone(), effective: value };
            let state = CgroupState { at: self.now, running: true, cpus, ..CgroupState::default() };
            self.feed(Input::Wrote { cgroup, resource, state: Some(state) });
            self.wait(0);
        }
        values
    }

    fn refuses_devices(&self, cgroup: CgroupId) -> bool {
        self.engine.node.workloads[&cgroup].guard.as_ref().unwrap().devices == DeviceGuard::On
    }
}

#[test]
fn the_kubelets_window_is_an_event_until_it_outlasts_two_periods() {
    for (lag, findings) in [(19, vec![]), (21, vec![Rule::CpuDoublePin])] {
        let mut node = Node::new(Mode::Audit);
        node.allocate("0", &[("a", "2-3"), ("b", "1")], &["a", "b", "s"]);
        node.start(OTHER, "b", "main", "1");
        assert_eq!(node.engine.undecided(), ["s"], "`check` must wait for the verdict");
        node.wait(lag);
        node.write(S, "0");
        assert_eq!(node.opened(), findings);
        let window = node
            .effects
            .iter()
            .find_map(|effect| if let Effect::Event(event) = effect { event.duration_ms } else { None });
        assert_eq!(window.map(|length| length / 1000), Some(lag));
    }
}

#[test]
fn grace_stands_still_during_an_outage() {
    let mut node = Node::new(Mode::Audit);
    node.ledger.reconciler = Reconciler::Down;
    node.allocate("0-3", &[], &["s"]);
    node.wait(3600);
    node.ledger.reconciler = Reconciler::UpSince(node.now);
    node.wait(19);
    assert_eq!(node.opened(), []);
    node.wait(2);
    node.wait(0);
    assert_eq!(node.opened(), [Rule::CpuDrift]);
}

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
fn a_listed_pod_without_its_entry_has_lost_it() {
    let mut node = Node::new(Mode::Enforce);
    node.allocate("0-3", &[], &["a", "s"]);
    assert_eq!((node.opened(), node.has_written()), (vec![Rule::EntitlementLost], false));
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
fn an_ephemeral_container_keeps_the_pool_that_it_began_with() {
    let mut node = Node::new(Mode::Audit);
    node.start(OTHER, "s", "debugger", "0-1");
    node.allocate("0", &[("a", "2-3"), ("b", "1")], &["a", "b", "s"]);
    node.write(S, "0");
    node.wait(3600);
    node.write(OTHER, "0-1");
    assert_eq!(node.opened(), []);
    node.write(OTHER, "0-2");
    assert_eq!(node.opened(), [Rule::CpuDoublePin]);
}

#[test]
fn a_resized_container_may_hold_either_set_for_a_while() {
    let mut node = Node::new(Mode::Enforce);
    node.allocate("0", &[("a", "1-3")], &["a", "s"]);
    node.write(S, "0");
    node.write(A, "2-3");
    node.wait(10);
    node.write(A, "1-3");
    node.wait(60);
    assert_eq!((node.opened(), node.has_written()), (vec![], false));
}

#[test]
fn a_self_placed_pod_must_only_keep_off_exclusive_cpus() {
    let mut node = Node::new(Mode::Audit);
    node.feed(Input::Workload(
        OTHER,
        Workload { role: Role::SelfPlaced, ..node.workload("s", "managed", "0") }.into(),
    ));
    node.observe(OTHER, "0");
    node.wait(60);
    assert_eq!(node.opened(), []);
    node.write(OTHER, "0,2");
    assert_eq!(node.opened(), [Rule::CpuDoublePin]);
}

#[test]
fn without_a_cpu_policy_anyone_may_set_cpusets() {
    let mut node = Node::new(Mode::Enforce);
    node.ledger.cpus = Part::default();
    node.wait(0);
    node.write(S, "2");
    node.wait(60);
    assert_eq!((node.opened(), node.has_written()), (vec![], false));
}

#[test]
fn a_half_finished_save_is_a_finding_only_if_it_stays() {
    for (length, findings) in [(1, vec![]), (5, vec![Rule::LedgerUnusable])] {
        let mut node = Node::new(Mode::Enforce);
        node.ledger.cpus.doubt = Some(Doubt::new("file", "CPUs belong to nobody"));
        node.wait(0);
        node.wait(length);
        assert_eq!(node.opened(), findings);
    }
}

#[test]
fn a_flapping_fault_is_one_finding() {
    let mut node = Node::new(Mode::Audit);
    for _ in 0..4 {
        node.write(S, "0-3");
        node.write(S, "0-1");
        node.wait(2);
    }
    node.wait(5);
    assert_eq!([node.opened(), node.findings(State::Resolved)], [[Rule::CpuDoublePin]; 2]);
}

#[test]
fn a_device_with_several_holders_is_watched_and_never_guarded() {
    let mut node = Node::new(Mode::Enforce);
    let guarded = |node: &Node| node.engine.devices.managed.get(&GPU).map(|device| device.is_exclusive());
    node.give_gpu(&["a", "ended"]);
    assert_eq!(guarded(&node), Some(true));
    node.give_gpu(&["a", "s"]);
    node.open_gpu(S);
    assert_eq!((guarded(&node), node.opened()), (Some(false), vec![]));
}

#[test]
fn a_repair_is_not_undone_when_early_narrowing_is_off() {
    let mut node = Node::new(Mode::Repair);
    node.allocate("0", &[("a", "2-3"), ("b", "1")], &["a", "b", "s"]);
    node.wait(21);
    node.wait(0);
    assert_eq!(node.obey(), ["0"]);
    node.feed(Input::Disarmed(true));
    node.wait(0);
    assert_eq!(node.obey(), ["0-1"]);
}

#[test]
fn a_reload_may_undo_the_narrowing_of_an_ephemeral_container() {
    let mut node = Node::new(Mode::Repair);
    node.engine.settings.narrow_early = true;
    node.start(OTHER, "s", "debugger", "0-1");
    node.allocate("0", &[("a", "2-3"), ("b", "1")], &["a", "b", "s"]);
    assert_eq!(node.obey(), ["0", "0"]);
    node.write(S, "0");
    node.wait(60);
    node.write(OTHER, "0-1");
    assert_eq!((node.obey(), node.opened()), (vec!["0".to_owned()], vec![]));
}

#[test]
fn the_grace_lasts_while_a_slow_pass_goes_on() {
    let mut node = Node::new(Mode::Audit);
    let others = (10..25).map(CgroupId);
    others.clone().for_each(|cgroup| node.start(cgroup, "s", "main", "0-1"));
    node.allocate("0-3", &[], &["s"]);
    for cgroup in others {
        node.wait(2);
        node.write(cgroup, "0-3");
    }
    assert_eq!(node.opened(), []);
    node.wait(4);
    node.wait(0);
    assert_eq!(node.opened(), [Rule::CpuDrift], "the pass has ended, and left one out");
}

#[test]
fn a_silent_kubelet_confirms_nothing() {
    let mut node = Node::new(Mode::Repair);
    let cpus = CpusetFile { configured: set("0"), effective: set("0") };
    node.feed(Input::Observed(
        S,
        CgroupState { at: node.now, running: true, cpus, ..CgroupState::default() },
    ));
    node.feed(Input::Unconfirmed(node.now));
    node.feed(Input::Tick);
    assert!(!node.has_written());
    node.wait(0);
    assert_eq!(node.obey(), ["0-1"]);
}

#[test]
fn a_gap_of_long_ago_excuses_no_write() {
    let mut node = Node::new(Mode::Audit);
    let cpus = node.ledger.cpus.value.as_mut().unwrap();
    (cpus.gaps, cpus.gap_ended) = (1, Time::from_secs(5));
    node.feed(Input::Ledger(node.ledger.clone().into()));
    node.write(S, "1");
    node.wait(0);
    let Some(Effect::Finding(finding)) = node.effects.iter().find(|one| matches!(one, Effect::Finding(_)))
    else {
        panic!("no finding")
    };
    assert_eq!((finding.fault.action, finding.fault.actor.is_some()), (Action::WouldRefuse, true));
}

#[test]
fn a_repair_keeps_what_the_ledger_has_no_say_over() {
    let mut node = Node::new(Mode::Repair);
    (node.engine.settings.shared_cpus, node.engine.node.ignored) = (set("1"), set("1"));
    node.write(A, "1-3");
    node.write(A, "0");
    assert_eq!(node.obey(), ["1-3"]);

    let managed = Workload { role: Role::SelfPlaced, ..node.workload("s", "main", "0") };
    node.feed(Input::Workload(OTHER, managed.into()));
    node.observe(OTHER, "0");
    node.write(OTHER, "0-3");
    assert_eq!(node.obey(), ["0"]);
}

#[test]
fn a_guaranteed_container_that_was_only_ever_seen_on_the_pool_is_pointed_out() {
    let mut node = Node::new(Mode::Enforce);
    node.allocate("0-1", &[("a", "2-3")], &["a", "b", "s"]);
    node.feed(Input::Workload(
        OTHER,
        Workload { whole_cpus: Some(1), ..node.workload("b", "main", "0-1") }.into(),
    ));
    node.observe(OTHER, "0-1");
    let open: Vec<_> =
        node.engine.open_findings().map(|found| (found.fault.rule, found.fault.severity)).collect();
    assert_eq!(open, [(Rule::EntitlementLost, Severity::Info)]);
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
    for (inside, mode) in [(Inside::Found(GPU), Mode::Repair), (Inside::Unknown, Mode::Audit)] {
        let mut node = Node::new(Mode::Repair);
        let cgroups = (10..25).map(CgroupId);
        cgroups.clone().for_each(|cgroup| node.start(cgroup, "s", "main", "0-1"));
        let gpu = DeviceNode { number: Some(GPU), ..Default::default() };
        let view = NodeView { node: gpu, inside, passage: Passage::Denied(String::new(), None) };
        for _ in 0..2 {
            cgroups.clone().for_each(|cgroup| node.feed(Input::Inspected(cgroup, vec![view.clone()])));
            node.wait(1);
        }
        assert_eq!(node.engine.mode(), mode);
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
                host_path: format!("/dev/vfio/{group}"),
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
fn an_api_ledger_is_read_again_before_each_repair() {
    let mut node = Node::new(Mode::Enforce);
    node.ledger.api = Some(ApiLedger { groups: ["a".into(), "s".into()].into(), ..Default::default() });
    node.feed(Input::ApiRead(node.now));
    node.wait(1);
    node.write(S, "0-3");
    assert!(!node.has_written() && node.effects.contains(&Effect::ReadApi));
    node.feed(Input::ApiRead(node.now));
    node.wait(0);
    assert_eq!(node.obey(), ["0-1"]);

    let guard = |node: &Node| {
        node.engine.node.workloads[&OTHER].guard.as_ref().map(|guard| guard.spares_orchestrator)
    };
    node.start(OTHER, "unheard-of", "main", "0-1");
    assert_eq!(guard(&node), None);
    node.feed(Input::ApiRead(node.now));
    node.wait(0);
    assert_eq!(guard(&node), Some(true));
}

#[test]
fn cpus_that_another_driver_places_are_not_judged() {
    let mut node = Node::new(Mode::Enforce);
    node.ledger.other_placer = Some("a DRA driver places containers".into());
    node.wait(0);
    node.write(S, "0-3");
    node.wait(60);
    assert_eq!(
        (node.opened(), node.has_written(), node.engine.unchecked_cpusets().is_some()),
        (vec![], false, true)
    );
}

#[test]
fn a_write_that_a_scan_sees_first_still_has_its_writer() {
    let mut node = Node::new(Mode::Audit);
    let cpus = CpusetFile { configured: set("0-3"), effective: set("0-3") };
    node.feed(Input::Observed(
        S,
        CgroupState { at: node.now, running: true, cpus, ..CgroupState::default() },
    ));
    node.feed(Input::Tick);
    node.write(S, "0-3");
    let opened = |effect: &Effect| matches!(effect, Effect::Finding(found) if found.fault.actor.is_some());
    assert!(node.effects.iter().any(opened));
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
fn a_write_that_is_ahead_of_the_watch_on_an_api_is_no_fault() {
    let mut node = Node::new(Mode::Enforce);
    node.ledger.api = Some(ApiLedger { groups: ["a".into(), "s".into()].into(), ..Default::default() });
    node.wait(1);
    node.write(A, "3");
    node.feed(Input::ApiRead(node.now));
    node.allocate("0-2", &[("a", "3")], &["a", "s"]);
    assert_eq!((node.opened(), node.has_written()), (vec![], false));
}
