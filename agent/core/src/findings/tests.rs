//! Findings over their lives.

use super::*;

#[test]
fn a_lasting_fault_is_revised_when_its_facts_change_and_no_sooner_than_the_pause() {
    let mut findings = Findings::new("x".into());
    let mut observe = |second, value: &str| {
        let fault = Fault::new(Rule::CpuOffline, format!("at {second}")).comparing("1-3", value);
        findings.set(Scope::Ledger, vec![fault], Time::from_secs(second));
        let changes = findings.take_changes(Time::from_secs(second));
        assert_eq!(findings.open().next().unwrap().fault.observed.as_deref(), Some(value));
        Vec::from_iter(changes.iter().map(|one| format!("{} {} {}", one.id, one.revision, one.fault.message)))
    };
    assert_eq!(observe(0, "1-2"), ["x-1 0 at 0"]);
    assert!(observe(30, "1-2").is_empty());
    assert_eq!(observe(31, "1"), ["x-1 1 at 31"]);
    assert!([observe(32, "2"), observe(33, "1"), observe(50, "1")].concat().is_empty());
    assert_eq!(observe(51, "2"), ["x-1 2 at 51"]);
    assert!(observe(52, "3").is_empty());
    assert_eq!(findings.take_changes(Time::from_secs(61))[0].fault.observed.as_deref(), Some("3"));
}

#[test]
fn a_revision_forgets_neither_the_actor_nor_what_would_be_done_nor_a_refusal() {
    let (mut findings, at) = (Findings::new("x".into()), Time::from_secs);
    let fault = |value| Fault::new(Rule::CpuDrift, String::new()).comparing("1-3", value);
    let first = fault("1").by(Some(&Actor { pid: 7, ..Actor::default() })).with_action(Action::WouldRepair);
    findings.set(Scope::Ledger, vec![first], at(0));
    findings.set(Scope::Ledger, vec![fault("2")], at(20));
    let revised = findings.take_changes(at(20)).pop().unwrap().fault;
    assert_eq!(
        (revised.observed.unwrap(), revised.actor.unwrap().pid, revised.action),
        ("2".into(), 7, Action::WouldRepair)
    );

    findings.strike(Scope::Ledger, fault("0").with_action(Action::Refused), 1, at(21));
    findings.set(Scope::Ledger, vec![fault("2")], at(22));
    findings.set(Scope::Ledger, Vec::new(), at(23));
    let [refusal, last] = &findings.take_changes(at(40))[..] else {
        panic!("more than those two was recorded")
    };
    assert_eq!((refusal.state, refusal.fault.action), (State::Open, Action::Refused));
    assert_eq!((last.state, last.fault.action), (State::Resolved, Action::Refused));
}

fn write_by(program: &str, pid: u32, value: &str) -> Fault {
    let actor = Actor { pid, executable: program.into(), ..Actor::default() };
    Fault::new(Rule::CpuDrift, String::new()).comparing("1-3", value).by(Some(&actor))
}

#[test]
fn each_writer_and_value_is_recorded_once_up_to_the_bound() {
    let (mut findings, at) = (Findings::new("x".into()), Time::from_secs);
    let mut records = |second, fault| {
        findings.strike(Scope::Ledger, fault, 1, at(second));
        findings.set(Scope::Ledger, vec![write_by("a", 1, "0")], at(second));
        findings.take_changes(at(second)).len()
    };
    let writes = [("a", 1, "0"), ("b", 2, "0"), ("a", 3, "0"), ("a", 3, "1"), ("b", 4, "0")];
    assert_eq!(
        writes.map(|(program, pid, value)| records(0, write_by(program, pid, value))),
        [1, 1, 0, 1, 0]
    );
    let flood: usize = (0..100).map(|number| records(1, write_by(&format!("w{number}"), 9, "0"))).sum();
    assert_eq!(flood, entry::MOST_ACTS - 3);
    assert_eq!(records(2, write_by("c", 9, "0").with_action(Action::Refused)), 1, "a new action always is");
    assert_eq!(records(700, write_by("d", 9, "0")), 1);
}

#[test]
fn the_duration_and_the_counts_go_on_from_an_earlier_run() {
    let (mut first, mut second, at) = (Findings::new("x".into()), Findings::new("y".into()), Time::from_secs);
    let fault = || write_by("a", 1, "0").with_action(Action::WouldRefuse);
    for _ in 0..3 {
        first.strike(Scope::Ledger, fault(), 1, at(10));
    }
    first.set(Scope::Ledger, vec![fault()], at(10));
    first.strike(Scope::Brake, fault().with_action(Action::Refused), 1, at(10));
    first.take_changes(at(10));
    first.record_last_words(at(11));
    let mut records = first.take_changes(at(11));
    assert_eq!(records.pop().unwrap().ended_by, Some(Ending::Refusal));
    second.booted += at(100);
    second.carry(records, at(5));
    second.set(Scope::Ledger, vec![fault()], at(5));
    second.strike(Scope::Ledger, fault().with_action(Action::Repaired), 1, at(20));
    second.set(Scope::Ledger, Vec::new(), at(20));
    let last = second.take_changes(at(60)).pop().unwrap();
    assert_eq!((&*last.id, last.count, last.duration_ms), ("x-1", 4, Some(110_000)));
    assert_eq!(
        (last.since.unwrap(), last.ended_by),
        ("1970-01-01T00:00:10.000Z".into(), Some(Ending::Repair))
    );
    assert_eq!(last.actions, [(Action::WouldRefuse, 3), (Action::Repaired, 1)].into());
}

#[test]
fn a_workload_that_keeps_restarting_is_one_actor() {
    let mut findings = Findings::new("x".into());
    let records = [("/a", "/a"), ("/b", "/b"), ("/b", "/outside")].map(|(own, actors)| {
        let name = crate::model::WorkloadName { cgroup: Some(own.into()), ..Default::default() };
        let actor = Actor { cgroup: actors.into(), ..Actor::default() };
        let fault = Fault::new(Rule::MountMissing, String::new()).of(&name.into()).by(Some(&actor));
        findings.strike(Scope::Mounts, fault, 1, Time::ZERO);
        findings.take_changes(Time::ZERO).len()
    });
    assert_eq!(records, [1, 0, 1]);
}
