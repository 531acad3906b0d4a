//! Several authorities on one node.

use super::*;

pub const SECOND: AuthorityId = AuthorityId(1);

impl Node {
    pub fn read_second(&mut self, ledger: &Ledger) {
        self.feed(Input::Ledger(SECOND, ledger.clone().into()));
        self.feed(Input::Confirmed { authority: SECOND, at: self.now, generation: Some(0) });
        self.feed(Input::ApiRead(SECOND, self.now));
        self.wait(0);
    }

    pub fn guards_cpus_of(&self, cgroup: CgroupId) -> bool {
        self.cpu_guard(cgroup).is_some_and(|guard| !guard.permitted.is_empty())
    }
}

/// A second authority runs `OTHER`, alone on these CPUs.
fn beside(mode: Mode, cpus: &str) -> (Node, Ledger) {
    let mut node = Node::new(mode);
    node.feed(Input::Online(set("0-5")));
    let exclusive = [(Holder::new("task", "main"), set(cpus))].into();
    let cpu_ledger = CpuLedger { pool: set("5"), exclusive, ..CpuLedger::default() };
    let ledger = Ledger { cpus: Part::trusted(cpu_ledger), grace: IN_FLIGHT, ..Ledger::default() };
    node.read_second(&ledger);
    let workload = Workload { authority: SECOND, ..node.workload("task", "main", cpus) };
    node.feed(Input::Workload(OTHER, workload.into()));
    node.observe(OTHER, cpus);
    (node, ledger)
}

/// An overlay that has each of these pods, with its rank and its own CPUs if it has any.
fn overlay(pods: &[(&str, Rank, &str)]) -> Ledger {
    let claim = |(pod, rank, cpus): &(&str, Rank, &str)| {
        let (barred, usual, avoided) = Default::default();
        let cpus = match *cpus {
            "" => ClaimedCpus::Shared { barred, may_borrow: false, usual, avoided },
            cpus => ClaimedCpus::Exclusive { cpus: set(cpus), is_lent: false },
        };
        (
            (*pod).into(),
            Claim { members: vec!["main".into()], passing_members: Vec::new(), cpus, rank: *rank },
        )
    };
    let overlay = Overlay { base: FIRST, claims: pods.iter().map(claim).collect(), ..Overlay::default() };
    let api = ApiLedger { groups: overlay.claims.keys().cloned().collect(), ..ApiLedger::default() };
    Ledger { terms: API_TERMS, api: Some(api), overlay: Some(overlay), ..Ledger::default() }
}

#[test]
fn cpus_that_both_give_out_are_one_conflict_and_nobody_is_moved() {
    for (cpus, findings) in [("4", 0), ("1", 1), ("3", 1)] {
        let (mut node, _) = beside(Mode::Repair, cpus);
        node.wait(60);
        assert_eq!(
            (node.opened(), node.has_written()),
            ([Rule::LedgerConflict].repeat(findings), false),
            "{cpus}"
        );
    }
}

#[test]
fn a_write_onto_the_others_owner_is_a_double_pin() {
    let (mut node, _) = beside(Mode::Repair, "4");
    node.write_as("echo", S, "0-1,4");
    assert_eq!((node.obey(), node.opened()), (vec!["0-1".to_owned()], vec![Rule::CpuDoublePin]));
}

#[test]
fn no_repair_moves_a_workload_onto_cpus_that_both_give_out() {
    let (mut node, _) = beside(Mode::Repair, "1");
    node.start(CgroupId(4), "s", "second", "0-1");
    node.write_as("echo", S, "0");
    node.wait(1);
    assert!(node.opened().contains(&Rule::CpuDrift) && !node.has_written());
}

#[test]
fn a_doubt_or_a_silence_of_one_leaves_the_other_guarded() {
    let (mut node, mut ledger) = beside(Mode::Enforce, "4");
    let guarded = |node: &Node| [A, OTHER].map(|cgroup| node.guards_cpus_of(cgroup));
    assert_eq!(guarded(&node), [true, true]);
    node.feed(Input::Unconfirmed(FIRST, node.now));
    node.feed(Input::Tick);
    assert_eq!(guarded(&node), [false, true]);
    ledger.cpus = Part::unreadable(Doubt::new("record", "no answer"));
    node.read_second(&ledger);
    assert_eq!(guarded(&node), [true, false]);
    assert!(!node.effects.contains(&Effect::Policy(PolicyChange::Disarm)));
}

#[test]
fn an_overlay_in_doubt_leaves_the_bases_own_pods_guarded() {
    let mut node = Node::new(Mode::Enforce);
    let mut ledger = overlay(&[("a", Rank::YieldsToLedger, ""), ("s", Rank::Overrides, "")]);
    node.read_second(&ledger);
    assert_eq!([A, S].map(|cgroup| node.guards_cpus_of(cgroup)), [true, true]);
    ledger.cpus.doubt = Some(Doubt::new("record", "no answer"));
    node.read_second(&ledger);
    assert_eq!([A, S].map(|cgroup| node.guards_cpus_of(cgroup)), [true, false]);
    node.allocate("0", &[("a", "2-3"), ("new", "1")], &["a", "s", "new"]);
    assert_eq!(*node.engine.exclusive_cpus(), set("1-3"));
}

#[test]
fn an_authority_that_moves_running_workloads_is_followed_in_that() {
    let (mut node, mut ledger) = beside(Mode::Repair, "4");
    for (pool, own) in [("4", Some("5")), ("4-5", None)] {
        let exclusive = own.iter().map(|own| (Holder::new("task", "main"), set(own))).collect();
        ledger.cpus = Part::trusted(CpuLedger { pool: set(pool), exclusive, ..CpuLedger::default() });
        node.read_second(&ledger);
        node.write(OTHER, own.unwrap_or(pool));
        node.wait(60);
    }
    assert_eq!((node.opened(), node.has_written()), (vec![], false));
}

#[test]
fn one_pods_claim_does_not_end_the_guarding_of_the_others() {
    let mut node = Node::new(Mode::Repair);
    node.start(OTHER, "greedy", "main", "0-1");
    let plain = |pod| (pod, Rank::YieldsToLedger, "");
    node.read_second(&overlay(&[plain("a"), plain("s"), ("greedy", Rank::Overrides, "0-3")]));
    node.wait(11);
    assert_eq!((node.opened(), node.has_written()), (vec![Rule::LedgerConflict], false));
    node.write_as("echo", S, "0-3");
    assert_eq!(node.obey(), ["0-1"]);
}

#[test]
fn an_unreadable_claim_is_a_doubt_about_that_pod_alone() {
    let mut node = Node::new(Mode::Enforce);
    node.ledger.cpus = Part::default();
    node.read_second(&overlay(&[("a", Rank::Overrides, "2-3"), ("s", Rank::Overrides, "")]));
    let mut ledger = overlay(&[("a", Rank::Overrides, ""), ("s", Rank::Overrides, "")]);
    ledger.api.as_mut().unwrap().unreadable_cpus.insert("a".into(), Doubt::new("a", "it is no JSON"));
    node.read_second(&ledger);
    node.wait(60);
    assert_eq!([A, S].map(|cgroup| node.guards_cpus_of(cgroup)), [false, true]);
    assert_eq!(node.opened(), [Rule::LedgerUnusable]);
    node.write_as("echo", S, "0-3");
    node.read_second(&ledger);
    assert_eq!(node.obey(), ["0-1"], "the pod keeps the CPUs that it last had");
}
