//! A ledger that a client on the node applies, as Nomad's does.

use super::*;

fn holder(group: &str) -> Holder {
    Holder::new(group, "main")
}

/// `a` has cores 2-3, and `s` is the pool's cgroup.
fn nomad(mode: Mode) -> Node {
    let mut node = Node::new(mode);
    let runner = TaskRunner { program: "nomad".into(), ..TaskRunner::default() };
    let api =
        ApiLedger { groups: ["a".into(), "s".into()].into(), runner: Some(runner), ..Default::default() };
    node.ledger = Ledger {
        terms: API_TERMS,
        api: Some(api),
        cpus: node.ledger.cpus,
        grace: IN_FLIGHT,
        ..Default::default()
    };
    node.read(0);
    node.read(30);
    node
}

impl Node {
    fn read(&mut self, seconds: u64) {
        self.wait(seconds);
        self.feed(Input::ApiRead(FIRST, self.now));
        self.wait(0);
    }

    fn list(&mut self, group: &str, task: Task) {
        let api = self.ledger.api.as_mut().unwrap();
        api.groups.insert(group.into());
        let name = WorkloadName { name: group.into(), ..Default::default() }.into();
        api.runner.as_mut().unwrap().tasks.insert(holder(group), Task { name, ..task });
        self.read(0);
    }

    fn cpus(&mut self) -> &mut CpuLedger {
        self.ledger.cpus.value.as_mut().unwrap()
    }

    fn count(&self, kind: EventKind) -> usize {
        self.effects
            .iter()
            .filter(|effect| matches!(effect, Effect::Event(event) if event.event == kind))
            .count()
    }
}

#[test]
fn the_clients_own_value_may_pass_and_anothers_may_not() {
    for (writer, seconds, findings) in [("nomad", 9, 0), ("nomad", 11, 1), ("echo", 0, 1)] {
        let mut node = nomad(Mode::Audit);
        node.write_as(writer, S, "0-3");
        node.read(seconds);
        node.write_as("nomad", S, "0-1");
        node.read(30);
        assert_eq!(node.opened(), [Rule::CpuDoublePin].repeat(findings), "{writer} for {seconds} s");
    }
}

#[test]
fn a_write_that_the_client_undoes_before_the_api_is_read_is_still_reported() {
    let mut node = nomad(Mode::Repair);
    node.write_as("echo", S, "0-3");
    node.write_as("nomad", S, "0-1");
    assert_eq!(node.opened(), []);
    node.read(1);
    assert_eq!((node.opened(), node.has_written()), (vec![Rule::CpuDoublePin], false));
}

#[test]
fn another_writers_empty_value_does_not_pass_either() {
    for (writer, repairs) in [("nomad", false), ("echo", true)] {
        let mut node = nomad(Mode::Repair);
        node.write_as(writer, S, "");
        node.read(0);
        assert_eq!(node.has_written(), repairs, "{writer}");
    }
}

#[test]
fn many_passing_states_are_no_fight() {
    let mut node = nomad(Mode::Enforce);
    for cpus in ["0-3", "0-1"].repeat(8) {
        node.write_as("nomad", S, cpus);
        node.read(1);
    }
    assert_eq!((node.opened(), node.has_written()), (vec![], false));
}

#[test]
fn the_time_for_a_passing_state_begins_when_the_client_is_back() {
    let mut node = nomad(Mode::Repair);
    node.write_as("nomad", S, "0-3");
    node.ledger.reconciler = Reconciler::UpSince(node.now + Duration::from_secs(8));
    node.read(17);
    assert!(!node.has_written());
    node.read(2);
    assert_eq!(node.obey(), ["0-1"]);
}

#[test]
fn a_repair_gives_the_pool_no_core_that_the_client_withholds() {
    let mut node = nomad(Mode::Repair);
    node.cpus().withheld = set("1");
    node.read(0);
    node.write_as("nomad", S, "0");
    node.read(30);
    assert_eq!(node.opened(), []);
    node.write_as("echo", S, "0-3");
    node.read(0);
    assert_eq!(node.obey(), ["0"]);
}

#[test]
fn a_task_that_is_not_on_record_is_left_alone() {
    let mut node = nomad(Mode::Enforce);
    node.give_gpu(&["a"]);
    node.start(OTHER, "lost", "main", "3");
    node.read(30);
    node.open_gpu(OTHER);
    assert_eq!((node.opened(), node.has_written(), node.refuses_devices(OTHER)), (vec![], false, false));
    node.list("lost", Task::default());
    node.read(11);
    assert_eq!((node.obey(), node.refuses_devices(OTHER)), (vec!["0-1".to_owned()], true));
}

#[test]
fn a_core_on_record_for_two_running_tasks_is_a_conflict() {
    for (is_running, findings) in [(false, vec![]), (true, vec![Rule::LedgerConflict])] {
        let mut node = nomad(Mode::Enforce);
        node.cpus().exclusive.insert(holder("b"), set("3"));
        node.list("b", Task { is_running, ..Task::default() });
        assert_eq!((node.opened(), node.has_written()), (findings, false));
    }
}

#[test]
fn a_task_is_unchecked_only_once_its_record_has_had_time_to_follow() {
    let mut node = nomad(Mode::Audit);
    node.list("b", Task { is_running: true, ..Task::default() });
    node.read(9);
    assert_eq!((node.count(EventKind::TaskUnchecked), node.engine.undecided()), (0, vec!["b".to_owned()]));
    node.read(2);
    node.read(30);
    assert_eq!((node.count(EventKind::TaskUnchecked), node.engine.unchecked_tasks().count()), (1, 1));
}

#[test]
fn one_socket_path_for_two_tasks_is_foreseen() {
    let mut node = nomad(Mode::Audit);
    for (group, path, findings) in
        [("b", "/b", vec![]), ("c", "/c", vec![]), ("d", "/b", vec![Rule::SocketCollision])]
    {
        node.list(group, Task { socket: Some(path.into()), ..Task::default() });
        assert_eq!(node.opened(), findings);
    }
}

#[test]
fn a_start_on_an_unhealthy_device_is_reported_and_never_held() {
    let mut node = nomad(Mode::Enforce);
    node.list("b", Task::default());
    node.give_gpu(&["a", "b"]);
    let outage = Some(Outage { from: node.now, until: None, inferred: false });
    node.ledger.devices.value.as_mut().unwrap().allocations.iter_mut().for_each(|one| one.outage = outage);
    node.read(1);
    assert_eq!(node.opened(), []);
    node.start(OTHER, "b", "main", "0-1");
    node.read(1);
    assert_eq!(node.opened(), [Rule::DeviceNotReady]);
    assert!(!node.effects.iter().any(|effect| matches!(effect, Effect::Policy(PolicyChange::Holds(_)))));
}

#[test]
fn a_crash_loop_without_mounts_is_one_finding_that_a_good_start_ends() {
    let mut node = nomad(Mode::Audit);
    node.list("b", Task::default());
    for (start, missing) in [(7, 0), (8, 1), (8, 1), (9, 1), (10, 0)] {
        assert_eq!(node.findings(State::Resolved), []);
        let (name, missing) = (Default::default(), vec![Mount::default(); missing]);
        let check = MountCheck {
            holder: holder("b"),
            name,
            start: (CgroupId(start), 0),
            missing,
            is_of_live_process: false,
            failed_bind: None,
        };
        node.feed(Input::Mounts(check.into()));
        node.read(15);
    }
    let last = node
        .effects
        .iter()
        .rev()
        .find_map(|effect| if let Effect::Finding(last) = effect { Some(last) } else { None });
    assert_eq!(last.map(|last| (last.state, last.count)), Some((State::Resolved, 2)));
    assert_eq!(node.opened(), [Rule::MountMissing]);
}
