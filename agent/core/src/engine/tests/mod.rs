//! Legitimate states that need a roster or a long wait, each beside the fault that it resembles.

mod authorities;
mod client;
mod cpus;
mod devices;
mod isolation;
mod pools;
mod secondary;
mod setup;

use std::time::Duration;

use super::*;
use crate::model::*;

const FIRST: AuthorityId = AuthorityId(0);
const KUBELETS_TERMS: Terms =
    Terms { entries_are_for_life: true, pins_at_creation: true, is_open_to_nri: true, ..Terms::NONE };
const API_TERMS: Terms = Terms { pins_at_creation: false, ..KUBELETS_TERMS };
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
        let ledger = Ledger { terms: KUBELETS_TERMS, grace: Duration::from_secs(20), ..Ledger::default() };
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
        self.feed(Input::Ledger(FIRST, self.ledger.clone().into()));
        self.feed(Input::Confirmed { authority: FIRST, at: self.now, generation: Some(0) });
        let states: Vec<_> = self
            .engine
            .known
            .workloads
            .iter()
            .map(|tracked| (tracked.cgroup, tracked.state.clone()))
            .collect();
        self.feed(Input::CaughtUp(self.now));
        for (cgroup, state) in states {
            self.feed(Input::Observed(cgroup, CgroupState { at: self.now, ..state }));
        }
        self.feed(Input::Tick);
        if self.engine.next_tick() == Some(Time::ZERO) {
            self.feed(Input::Tick);
        }
    }

    fn allocate(&mut self, pool: &str, entries: &[(&str, &str)], listed: &[&str]) {
        let exclusive = entries.iter().map(|(pod, cpus)| (Holder::new(pod, "main"), set(cpus))).collect();
        self.ledger.cpus = Part::trusted(CpuLedger { pool: set(pool), exclusive, ..CpuLedger::default() });
        let members =
            |pod: &str| [("main".to_owned(), entries.iter().any(|(holder, _)| *holder == pod))].into();
        self.ledger.roster = Some(Roster {
            pods: listed.iter().map(|pod| (("n".into(), pod.to_string()), members(pod))).collect(),
            devices: None,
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
        let cpus = CpusetFile::new(set(cpus), set(cpus));
        self.feed(Input::Observed(
            cgroup,
            CgroupState { at: self.now, running: true, cpus, ..CgroupState::default() },
        ));
        self.wait(0);
    }

    fn observe_mems(&mut self, cgroup: CgroupId, nodes: &str) {
        let mems = CpusetFile::new(set(nodes), set(nodes));
        let state = self.engine.known.workloads.get(cgroup).unwrap().state.clone();
        self.feed(Input::Observed(cgroup, CgroupState { mems, ..state }));
        self.wait(0);
    }

    fn write(&mut self, cgroup: CgroupId, cpus: &str) {
        self.write_as("", cgroup, cpus);
    }

    fn write_as(&mut self, writer: &str, cgroup: CgroupId, cpus: &str) {
        self.feed_write(writer, cgroup, cpus);
        self.observe(cgroup, cpus);
    }

    fn feed_write(&mut self, writer: &str, cgroup: CgroupId, cpus: &str) {
        self.feed_write_over(None, writer, cgroup, cpus);
    }

    fn feed_write_over(&mut self, previous: Option<&str>, writer: &str, cgroup: CgroupId, cpus: &str) {
        let (at, workload, value) = (self.now, Some(cgroup), Some(set(cpus)));
        let origin = match writer {
            "" | "nomad" => Origin::Orchestrator,
            "systemd" => Origin::Runtime,
            _ => Origin::Stranger,
        };
        let ((cgroup_path, text), actor) =
            (Default::default(), Actor { name: writer.into(), ..Actor::default() });
        self.feed(Input::Write(
            CpusetWrite {
                repeat: None,
                at,
                cgroup,
                cgroup_path,
                workload,
                resource: Resource::Cpus,
                text,
                value,
                outcome: Outcome::Done,
                actor,
                origin,
                is_outer: false,
                previous: previous.map(set),
                is_near_workloads: false,
                is_past_judging: false,
            }
            .into(),
        ));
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
            is_filtered: false,
            is_past_judging: false,
            actor: Actor::default(),
        }));
        self.wait(0);
    }

    fn findings(&self, state: State) -> Vec<Rule> {
        let findings = self
            .effects
            .iter()
            .filter_map(|effect| if let Effect::Finding(finding) = effect { Some(finding) } else { None });
        findings
            .filter(|finding| finding.state == state && (state == State::Resolved || finding.revision == 0))
            .map(|finding| finding.fault.rule)
            .collect()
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
            let cpus = CpusetFile::new(value.clone(), value);
            let state = CgroupState { at: self.now, running: true, cpus, ..CgroupState::default() };
            self.feed(Input::Wrote { cgroup, resource, state: Some(state), obstacle: None });
            self.wait(0);
        }
        values
    }

    fn cpu_guard(&self, cgroup: CgroupId) -> Option<&SetGuard> {
        match &self.engine.policy.guards.get(&cgroup)?.cpus {
            CpuGuard::Own(guard) => Some(guard),
            CpuGuard::Pool(id) => self.engine.policy.pools.get(id),
        }
    }

    fn refuses_devices(&self, cgroup: CgroupId) -> bool {
        self.engine.policy.guards[&cgroup].devices == DeviceGuard::On
    }
}
