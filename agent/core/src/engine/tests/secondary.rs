//! Authorities whose pins need not be exclusive, beside a kubelet.

use super::authorities::SECOND;
use super::*;

const WEB: CgroupId = OTHER;
const DB: CgroupId = CgroupId(4);

struct Docker {
    node: Node,
    ledger: Ledger,
}

impl Docker {
    /// It has CPUs 4-7 to itself. `db` has 6-7 alone, and `web` is pinned to `webs`, unless that is empty.
    fn beside_a_kubelet(mode: Mode, is_only_watched: bool, webs: &str) -> Self {
        let mut node = Node::new(mode);
        node.feed(Input::Online(set("0-7")));
        let pins = (!webs.is_empty()).then(|| (Holder::new("web", ""), Limit::exactly(&set(webs))));
        let exclusive = [(Holder::new("db", ""), set("6-7"))].into();
        let cpus = CpuLedger {
            exclusive,
            pins: pins.into_iter().collect(),
            has_no_pool: true,
            ..CpuLedger::default()
        };
        let runner =
            TaskRunner { program: "docker".into(), helpers: vec!["systemd".into()], ..TaskRunner::default() };
        let ledger = Ledger {
            name: "docker".into(),
            terms: Terms { is_read_on_demand: true, pins_at_creation: true, ..Terms::NONE },
            cpus: Part::trusted(cpus),
            api: Some(ApiLedger {
                groups: ["web".into(), "db".into()].into(),
                runner: Some(runner),
                ..ApiLedger::default()
            }),
            is_only_watched,
            ..Ledger::default()
        };
        node.read_second(&ledger);
        for (cgroup, name, cpus) in
            [(DB, "db", "6-7"), (WEB, "web", if webs.is_empty() { "0-7" } else { webs })]
        {
            let own = WorkloadName {
                name: name.into(),
                authority: Some("docker".into()),
                ..WorkloadName::default()
            };
            let workload = Workload { authority: SECOND, ..Workload::new(Holder::new(name, ""), own) };
            node.feed(Input::Workload(cgroup, workload.into()));
            node.observe(cgroup, cpus);
        }
        let mut docker = Self { node, ledger };
        docker.wait(30);
        docker
    }

    fn wait(&mut self, seconds: u64) {
        self.node.wait(seconds);
        self.node.read_second(&self.ledger);
    }

    fn give_gpu_to_web(&mut self) {
        self.node.give_gpu(&["a"]);
        self.ledger.devices = self.node.ledger.devices.clone();
        self.ledger.devices.value.as_mut().unwrap().allocations[0].holder = Holder::new("web", "");
        self.wait(30);
    }
}

#[test]
fn only_a_pin_on_anothers_exclusive_cpus_is_a_conflict() {
    for (webs, findings) in [("", 0), ("4-5", 0), ("0-1", 0), ("5-6", 1), ("3-4", 1)] {
        let Docker { node, .. } = Docker::beside_a_kubelet(Mode::Enforce, false, webs);
        assert_eq!(
            (node.opened(), node.has_written()),
            ([Rule::LedgerConflict].repeat(findings), false),
            "{webs}"
        );
    }
}

#[test]
fn one_that_is_only_watched_is_reported_and_left_alone() {
    for is_only_watched in [true, false] {
        let mut docker = Docker::beside_a_kubelet(Mode::Enforce, is_only_watched, "4");
        assert_eq!(docker.node.guards_cpus_of(WEB), !is_only_watched);
        docker.node.write_as("echo", WEB, "4-6");
        docker.wait(0);
        let repairs = if is_only_watched { vec![] } else { vec!["4".to_owned()] };
        assert_eq!((docker.node.obey(), docker.node.opened()), (repairs, vec![Rule::CpuDoublePin]));
    }
}

#[test]
fn one_that_is_only_watched_suspends_none_of_the_kubelets_guarding() {
    let mut docker = Docker::beside_a_kubelet(Mode::Enforce, true, "1-3");
    docker.give_gpu_to_web();
    assert_eq!(docker.node.opened(), [Rule::LedgerConflict; 2]);
    docker.ledger.cpus = Part::unreadable(Doubt::new("file", "cause"));
    docker.wait(30);
    assert!(docker.node.guards_cpus_of(A) && docker.node.guards_cpus_of(S) && docker.node.refuses_devices(S));
    docker.node.write_as("echo", A, "2");
    assert_eq!(docker.node.obey(), ["2-3"]);
}

#[test]
fn one_that_is_only_watched_takes_no_part_of_the_fence_down() {
    for own in ["3-4", "0-1,4-7"] {
        let mut docker = Docker::beside_a_kubelet(Mode::Repair, true, "");
        docker.node.engine.known.settings.fence = true;
        docker.ledger.cpus.value.as_mut().unwrap().exclusive.insert(Holder::new("db", ""), set(own));
        docker.node.observe(DB, own);
        docker.wait(0);
        assert_eq!(docker.node.engine.fenced_cpus(), set("2-3"), "{own}");
    }
}

#[test]
fn a_write_for_the_engine_waits_for_its_record() {
    for (recorded, findings) in [("5", 0), ("4", 1)] {
        let mut docker = Docker::beside_a_kubelet(Mode::Audit, false, "4");
        docker.node.effects.clear();
        docker.node.write_as("systemd", WEB, "5");
        assert!(docker.node.effects.iter().any(|effect| matches!(effect, Effect::ReadApi(SECOND))));
        docker.wait(9);
        docker
            .ledger
            .cpus
            .value
            .as_mut()
            .unwrap()
            .pins
            .insert(Holder::new("web", ""), Limit::exactly(&set(recorded)));
        docker.wait(0);
        docker.wait(30);
        assert_eq!(docker.node.opened(), [Rule::CpuDrift].repeat(findings), "{recorded}");
    }
}

#[test]
fn a_plugin_that_places_containers_beside_the_static_policy_is_a_conflict() {
    let mut node = Node::new(Mode::Enforce);
    let overlay = Overlay { base: FIRST, placer: vec!["dra.cpu".into()], ..Overlay::default() };
    let api = ApiLedger { groups: ["a".into(), "s".into()].into(), ..ApiLedger::default() };
    let cpus = Part::trusted(CpuLedger { has_no_pool: true, ..CpuLedger::default() });
    let ledger = Ledger { cpus, api: Some(api), overlay: Some(overlay), ..Ledger::default() };
    for _ in 0..3 {
        node.read_second(&ledger);
        node.wait(30);
    }
    assert_eq!((node.opened(), node.has_written()), (vec![Rule::LedgerConflict], false));
}
