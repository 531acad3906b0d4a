//! CPUs under a kubelet, or under an API beside it.

use super::*;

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
fn a_listed_pod_without_its_entry_has_lost_it() {
    let mut node = Node::new(Mode::Enforce);
    node.allocate("0-3", &[], &["a", "s"]);
    assert_eq!((node.opened(), node.has_written()), (vec![Rule::EntitlementLost], false));
}

#[test]
fn an_owner_whose_entry_has_gone_since_the_last_look_is_looked_at_again() {
    for (running, expected) in [(false, vec![]), (true, vec![Rule::EntitlementLost])] {
        let mut node = Node::new(Mode::Audit);
        node.ledger.roster = None;
        node.wait(30);
        node.effects.clear();
        node.ledger.cpus = Part::trusted(CpuLedger { pool: set("0-3"), ..CpuLedger::default() });
        node.feed(Input::Ledger(FIRST, node.ledger.clone().into()));
        node.feed(Input::Tick);
        assert_eq!(node.opened(), []);
        assert!(node.effects.contains(&Effect::Observe(A, node.now)));
        let state = node.engine.known.workloads.get(A).unwrap().state.clone();
        node.feed(Input::Observed(A, CgroupState { at: node.now, running, ..state }));
        node.feed(Input::Tick);
        assert_eq!(node.opened(), expected);
    }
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
    node.engine.known.settings.narrow_early = true;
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
    let cpus = CpusetFile::new(set("0"), set("0"));
    node.feed(Input::Observed(
        S,
        CgroupState { at: node.now, running: true, cpus, ..CgroupState::default() },
    ));
    node.feed(Input::Unconfirmed(FIRST, node.now));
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
    node.feed(Input::Ledger(FIRST, node.ledger.clone().into()));
    node.write(S, "1");
    node.wait(0);
    let Some(Effect::Finding(finding)) = node.effects.iter().find(|one| matches!(one, Effect::Finding(_)))
    else {
        panic!("no finding")
    };
    assert_eq!((finding.fault.action, finding.fault.actor.is_some()), (Action::WouldRefuse, true));
}

/// Has a read of `S` show `cpus`, and a stranger's write of them come `delay` later. Returns the action of each finding that names the writer.
fn actions_for_a_write_after_its_result(
    mut node: Node,
    previous: &str,
    cpus: &str,
    delay: Duration,
) -> Vec<Action> {
    let state = node.engine.known.workloads.get(S).unwrap().state.clone();
    let file = CpusetFile::new(set(cpus), set(cpus));
    node.feed(Input::Observed(S, CgroupState { at: node.now, cpus: file, ..state }));
    node.feed(Input::Tick);
    node.now += delay;
    node.feed_write_over(Some(previous), "script", S, cpus);
    node.observe(S, cpus);
    node.wait(0);
    let named = node.engine.open_findings().filter(|found| found.fault.actor.is_some());
    named.map(|found| found.fault.action).collect()
}

#[test]
fn a_write_whose_result_was_read_before_its_event_came_is_a_change() {
    let actions = |previous, delay| {
        actions_for_a_write_after_its_result(Node::new(Mode::Audit), previous, "0-3", delay)
    };
    assert_eq!(actions("0-1", Duration::ZERO), [Action::WouldRefuse]);
    // The kernel lets anyone write again what is there.
    assert_eq!(actions("0-3", Duration::ZERO), [Action::WouldRepair]);
    assert_eq!(actions("0-1", Duration::from_secs(5)), [Action::WouldRepair], "the change had no event");
}

#[test]
fn a_strangers_earlier_pool_is_reported_though_it_was_read_before_its_event_came() {
    for (previous, findings) in [("0-1", 1), ("0", 0)] {
        let mut node = Node::new(Mode::Audit);
        node.allocate("0", &[("a", "2-3"), ("b", "1")], &["a", "b", "s"]);
        node.write(S, "0");
        node.allocate("0-1", &[("a", "2-3")], &["a", "s"]);
        node.write(S, "0-1");
        assert_eq!(actions_for_a_write_after_its_result(node, previous, "0", Duration::ZERO).len(), findings);
    }
}

#[test]
fn an_excused_write_is_blamed_only_if_the_ledger_never_bears_it_out() {
    for is_borne_out in [false, true] {
        let mut node = Node::new(Mode::Audit);
        let cpus = node.ledger.cpus.value.as_mut().unwrap();
        (cpus.gaps, cpus.gap_ended) = (1, node.now);
        node.wait(0);
        node.write(S, "0");
        if is_borne_out {
            node.allocate("0", &[("a", "2-3"), ("b", "1")], &["a", "b", "s"]);
            node.wait(3600);
            node.allocate("0-1", &[("a", "2-3")], &["a", "s"]);
        }
        assert_eq!(node.opened(), []);
        node.wait(21);
        node.wait(0);
        let open: Vec<_> = node
            .engine
            .open_findings()
            .map(|found| (found.fault.rule, found.fault.actor.is_some()))
            .collect();
        assert_eq!(open, [(Rule::CpuDrift, !is_borne_out)]);
    }
}

#[test]
fn a_repair_keeps_what_the_ledger_has_no_say_over() {
    let mut node = Node::new(Mode::Repair);
    let known = &mut node.engine.known;
    known.settings.shared_cpus = set("1");
    known.ledgers.sum_up(&known.online, &known.settings.shared_cpus);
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
fn an_api_ledger_is_read_again_before_each_repair() {
    let mut node = Node::new(Mode::Enforce);
    node.ledger.terms = API_TERMS;
    node.ledger.api = Some(ApiLedger { groups: ["a".into(), "s".into()].into(), ..Default::default() });
    node.feed(Input::ApiRead(FIRST, node.now));
    node.wait(1);
    node.write(S, "0-3");
    assert!(!node.has_written() && node.effects.contains(&Effect::ReadApi(FIRST)));
    node.feed(Input::ApiRead(FIRST, node.now));
    node.wait(0);
    assert_eq!(node.obey(), ["0-1"]);

    let guard = |node: &Node| node.cpu_guard(OTHER).map(|guard| guard.spared_until == Time::MAX);
    node.start(OTHER, "unheard-of", "main", "0-1");
    assert_eq!(guard(&node), None);
    node.feed(Input::ApiRead(FIRST, node.now));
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
        (node.opened(), node.has_written(), node.engine.unchecked_cpusets().next().is_some()),
        (vec![], false, true)
    );
}

#[test]
fn a_write_that_a_scan_sees_first_still_has_its_writer() {
    let mut node = Node::new(Mode::Audit);
    let cpus = CpusetFile::new(set("0-3"), set("0-3"));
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
fn a_write_that_is_ahead_of_the_watch_on_an_api_is_no_fault() {
    let mut node = Node::new(Mode::Enforce);
    node.ledger.terms = API_TERMS;
    node.ledger.api = Some(ApiLedger { groups: ["a".into(), "s".into()].into(), ..Default::default() });
    node.wait(1);
    node.write(A, "3");
    node.feed(Input::ApiRead(FIRST, node.now));
    node.allocate("0-2", &[("a", "3")], &["a", "s"]);
    assert_eq!((node.opened(), node.has_written()), (vec![], false));
}

#[test]
fn memory_nodes_may_be_cleared_where_that_changes_nothing() {
    let mut node = Node::new(Mode::Enforce);
    node.ledger.mems = Part::trusted([(Holder::new("a", "main"), set("0"))].into());
    for (nodes, may_be_cleared) in [("0", true), ("0-1", false)] {
        node.feed(Input::MemoryNodes(set(nodes)));
        node.wait(0);
        node.observe_mems(A, "0");
        let guard = &node.engine.policy.guards[&A];
        assert_eq!(guard.mems.permitted.contains_key(&set("")), may_be_cleared);
    }
}

#[test]
fn a_write_is_unjudged_until_a_record_tells_of_it() {
    let mut node = Node::new(Mode::Audit);
    node.feed_write("", A, "2-3");
    assert_eq!(node.engine.unjudged_writes(), 0);

    node.feed_write("", S, "0");
    node.feed_write("", S, "0");
    assert_eq!((node.engine.unjudged_writes(), node.opened()), (2, vec![]));

    node.observe(S, "0");
    node.wait(0);
    assert_eq!((node.engine.unjudged_writes(), node.opened()), (0, vec![Rule::CpuDrift]));
}

#[test]
fn a_brake_that_refusals_pulled_waits_for_the_orchestrator_to_try_again() {
    let mut node = Node::new(Mode::Enforce);
    node.engine.known.settings.action_limit = 0;
    node.engine.out.safety.brake.count_refusal(
        (FIRST, Resource::Cpus.into()),
        S,
        node.now,
        node.now + node.ledger.grace,
    );
    node.wait(0);
    node.wait(19);
    assert_eq!(node.engine.held_by_the_brake(), ["CPUs"]);
    node.wait(2);
    assert!(node.engine.held_by_the_brake().is_empty());
}

#[test]
fn a_kubelet_that_lists_no_pods_excuses_its_own_writers_alone() {
    for (writer, findings) in [("systemd", vec![]), ("echo", vec![Rule::CpuDoublePin])] {
        let mut node = Node::new(Mode::Audit);
        node.ledger.cpus.value.as_mut().unwrap().returning = set("2-3");
        node.wait(0);
        node.write_as(writer, S, "0-3");
        assert_eq!(node.opened(), findings);
    }
}

#[test]
fn a_stranger_who_empties_the_file_has_no_grace_either() {
    let mut node = Node::new(Mode::Audit);
    let cpus = node.ledger.cpus.value.as_mut().unwrap();
    (cpus.gaps, cpus.gap_ended) = (cpus.gaps + 1, node.now);
    node.ledger.cpus.value.as_mut().unwrap().returning = set("2-3");
    node.wait(0);
    node.feed_write("echo", S, "");
    let cpus = CpusetFile::new(set(""), set("0-3"));
    node.feed(Input::Observed(
        S,
        CgroupState { at: node.now, running: true, cpus, ..CgroupState::default() },
    ));
    // The verdict waits for a round that has caught up with that reading.
    node.wait(0);
    node.wait(0);
    let found = &node.engine.open_findings().next().unwrap().fault;
    assert_eq!((found.rule, &*found.actor.as_ref().unwrap().name), (Rule::CpuDoublePin, "echo"));
}

#[test]
fn a_sandbox_that_works_for_an_exclusive_pod_owns_its_cpus_and_must_keep_to_them() {
    for (cpus, findings) in [("1", vec![]), ("0-1", vec![Rule::CpuDrift]), ("0-3", vec![Rule::CpuDoublePin])]
    {
        let mut node = Node::new(Mode::Audit);
        node.allocate("0", &[("a", "2-3"), ("b", "1")], &["a", "b", "s"]);
        node.write(S, "0");
        node.feed(Input::Workload(
            OTHER,
            Workload { role: Role::Sandbox, ..node.workload("b", "", "") }.into(),
        ));
        let cpus = CpusetFile::new(set(""), set(cpus));
        node.feed(Input::Observed(
            OTHER,
            CgroupState { running: true, is_at_work: true, cpus, ..CgroupState::default() },
        ));
        node.wait(30);
        assert_eq!(node.opened(), findings);
        node.write_as("echo", S, "0-1");
        assert_eq!(node.opened().last(), Some(&Rule::CpuDoublePin));
    }
}

#[test]
fn an_owner_that_grew_and_shrank_within_one_round_is_waited_for() {
    let mut node = Node::new(Mode::Repair);
    node.engine.known.settings.narrow_early = true;
    node.allocate("0", &[("a", "1-3")], &["a", "s"]);
    assert_eq!(node.obey(), ["0"]);
    let cpus = node.ledger.cpus.value.as_mut().unwrap();
    (cpus.pool, cpus.exclusive) = (set("0-1"), [(Holder::new("a", "main"), set("2-3"))].into());
    node.feed(Input::Ledger(FIRST, node.ledger.clone().into()));
    node.write(A, "1-3");
    assert!(!node.has_written());
    node.write(A, "2-3");
    assert_eq!(node.obey(), ["0-1"]);
}

#[test]
fn a_value_that_came_with_no_event_is_not_blamed_on_the_writer_before() {
    let mut node = Node::new(Mode::Audit);
    node.write_as("runc", S, "0-1");
    node.observe(S, "0-3");
    node.wait(1);
    let actor = |effect: &Effect| {
        if let Effect::Finding(one) = effect { Some(one.fault.actor.clone()) } else { None }
    };
    assert_eq!(Vec::from_iter(node.effects.iter().filter_map(actor)), [None]);
}

#[test]
fn a_workload_that_is_back_on_its_pool_stays_narrowed_only_after_lost_events() {
    for has_losses in [false, true] {
        let mut node = Node::new(Mode::Repair);
        node.engine.known.settings.narrow_early = true;
        node.allocate("0", &[("a", "2-3"), ("b", "1")], &["a", "b", "s"]);
        assert_eq!(node.obey(), ["0"]);
        // The kubelet may have sent that value too, and would then send nothing when the pool returns to it.
        has_losses.then_some(Input::EventsLost).into_iter().for_each(|input| node.feed(input));
        node.allocate("0-1", &[("a", "2-3")], &["a", "s"]);
        assert_eq!(node.obey(), ["0-1"]);
        assert_eq!(node.engine.narrowed().count(), usize::from(has_losses));
    }
}

#[test]
fn an_inherited_narrowing_counts_by_whichever_value_is_in_place() {
    for (saved, is_narrowed) in [(["0-1", "0"], true), (["0", "0-1"], true), (["0", "1"], false)] {
        let mut node = Node::new(Mode::Repair);
        saved.into_iter().for_each(|cpus| node.feed(Input::Narrowed(S, set(cpus))));
        assert_eq!(Vec::from_iter(node.engine.narrowed()) == [(S, &set("0-1"))], is_narrowed, "{saved:?}");
    }
}
