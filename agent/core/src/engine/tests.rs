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
