//! A new pool is one change, however many workloads share it.

use super::*;

fn pod(number: u64) -> String {
    format!("p{number}")
}

impl Node {
    /// So many more pods share the pool `0-1`, and have come to rest.
    fn crowded(pods: u64) -> Self {
        let mut node = Self::new(Mode::Enforce);
        for number in 100..100 + pods {
            let containers = [("main".to_owned(), false)].into();
            node.ledger.roster.as_mut().unwrap().pods.insert(("n".into(), pod(number)), containers);
            let workload = node.workload(&pod(number), "main", "0-1");
            let state = node.engine.known.workloads.get(S).unwrap().state.clone();
            node.feed(Input::Workload(CgroupId(number), workload.into()));
            node.feed(Input::Observed(CgroupId(number), state));
        }
        node.wait(0);
        node.wait(30);
        node.effects.clear();
        node
    }

    /// A pod that has yet to start gets CPU 1. No cgroup is looked at.
    fn shrink_pool(&mut self) {
        let cpus = self.ledger.cpus.value.as_mut().unwrap();
        cpus.pool = set("0");
        cpus.exclusive.insert(Holder::new("b", "main"), set("1"));
        self.feed(Input::Ledger(FIRST, self.ledger.clone().into()));
        self.feed(Input::Confirmed { authority: FIRST, at: self.now, generation: Some(1) });
    }

    fn tick_after(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.feed(Input::CaughtUp(self.now));
        self.feed(Input::Tick);
    }

    fn permitted(&self, cgroup: CgroupId) -> Vec<(String, bool)> {
        let permits = self.cpu_guard(cgroup).unwrap().permitted.iter();
        permits.map(|(value, until)| (value.to_string(), *until == Time::MAX)).collect()
    }
}

#[test]
fn a_new_pool_takes_the_same_steps_for_25_pods_as_for_2500() {
    let steps = [25, 2500].map(|pods| {
        let mut node = Node::crowded(pods);
        node.shrink_pool();
        assert_eq!(node.engine.out.worklist.awake().count(), 0);
        node.tick_after(0);
        assert_eq!(node.permitted(CgroupId(99 + pods)), [("0".into(), true), ("0-1".into(), false)]);
        let is_pool = |effect: &&Effect| matches!(effect, Effect::Policy(PolicyChange::Pool(_, Some(_))));
        (node.effects.len(), node.effects.iter().filter(is_pool).count())
    });
    // The masks, the pool and the new generation.
    assert_eq!(steps, [(3, 1); 2]);
}

#[test]
fn a_member_that_has_got_the_new_pool_loses_the_old_one_before_the_others_do() {
    let mut node = Node::crowded(2);
    node.shrink_pool();
    node.tick_after(0);
    node.write(S, "0");
    node.wait(5);
    assert_eq!(node.permitted(S), [("0".into(), true)]);
    assert_eq!(node.permitted(CgroupId(100)).len(), 2);
    assert_eq!(node.opened(), []);
}

#[test]
fn each_member_that_never_gets_the_new_pool_is_looked_at_when_the_grace_ends() {
    let mut node = Node::crowded(2);
    node.shrink_pool();
    let looks = |node: &Node| node.effects.iter().filter(|one| matches!(one, Effect::Observe(..))).count();
    node.tick_after(19);
    assert_eq!(looks(&node), 0);
    node.tick_after(1);
    assert_eq!(looks(&node), 3);
    node.wait(0);
    node.wait(0);
    assert_eq!(node.obey(), ["0"; 3]);
}

#[test]
fn the_kernel_is_armed_before_the_members_are_narrowed() {
    let mut node = Node::crowded(2);
    node.engine.known.settings.narrow_early = true;
    node.shrink_pool();
    node.tick_after(0);
    assert!(node.effects.contains(&Effect::Policy(PolicyChange::Arm(1))) && !node.has_written());
    node.tick_after(0);
    assert_eq!(node.obey(), ["0"; 3]);
}

#[test]
fn a_member_whose_namespace_is_only_audited_is_not_guarded_by_the_others_entry() {
    let mut node = Node::crowded(0);
    let overrides = vec![Override {
        subject: None,
        rule: None,
        workload: None,
        namespace: Some("lab".into()),
        mode: Mode::Audit,
    }];
    node.engine.out.safety = crate::safety::Safety::new(Modes { default: Mode::Enforce, overrides });
    let mut workload = node.workload("lab", "main", "0-1");
    workload.name = WorkloadName { namespace: Some("lab".into()), ..(*workload.name).clone() }.into();
    let roster = &mut node.ledger.roster.as_mut().unwrap().pods;
    roster.insert(("lab".into(), "lab".into()), [("main".to_owned(), false)].into());
    node.feed(Input::Workload(OTHER, workload.into()));
    node.observe(OTHER, "0-1");
    node.wait(30);
    assert_eq!(node.engine.out.worklist.awake().count(), 0);
    assert_eq!([S, OTHER].map(|cgroup| node.permitted(cgroup).len()), [1, 0]);
}

#[test]
fn a_pool_that_shrinks_and_grows_again_rewrites_no_workloads_entry() {
    let mut node = Node::crowded(25);
    let sound = node.ledger.clone();
    for round in 0..4 {
        node.effects.clear();
        if round % 2 == 0 {
            node.shrink_pool();
        } else {
            node.ledger = sound.clone();
            node.feed(Input::Ledger(FIRST, sound.clone().into()));
            node.feed(Input::Confirmed { authority: FIRST, at: node.now, generation: Some(2) });
        }
        node.tick_after(0);
        let is_entry = |effect: &&Effect| matches!(effect, Effect::Policy(PolicyChange::Workload(..)));
        assert_eq!(node.effects.iter().filter(is_entry).count(), 0, "round {round}");
        node.wait(3);
        for cgroup in (100..125).map(CgroupId).chain([S]) {
            node.write_as("bench", cgroup, if round % 2 == 0 { "0" } else { "0-1" });
        }
        node.wait(5);
        // Patrols do not read a container that is as it was.
        (0..6).for_each(|_| node.tick_after(5));
    }
}
