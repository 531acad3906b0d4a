//! A made-up scheduler feeds the counters that the engine asks for, so the time that was really taken is known.

use std::collections::BTreeMap;

use super::*;

const STEP: Duration = Duration::from_millis(100);

/// One thread, by the share of its CPU that it gets and the share for which it waits.
#[derive(Clone)]
struct Thread {
    runner: Runner,
    cpu: u32,
    runs: f64,
    waits: f64,
    roams: bool,
}

fn own(cpu: u32, runs: f64, waits: f64) -> Thread {
    Thread { runner: Runner { workload: Some(A), ..Runner::default() }, cpu, runs, waits, roams: false }
}

fn service(runs: f64) -> Thread {
    let actor = Actor {
        pid: 7,
        name: "gzip".into(),
        cgroup: "/system.slice/backup.service".into(),
        ..Actor::default()
    };
    Thread { runner: Runner { actor, ..Runner::default() }, ..own(2, runs, 1.0 - runs) }
}

fn changed(mut thread: Thread, change: impl FnOnce(&mut Runner)) -> Thread {
    change(&mut thread.runner);
    thread
}

fn interrupt(name: &str, is_movable: bool, function: &str) -> Interrupt {
    Interrupt { number: 40, name: name.into(), is_movable, functions: vec![function.into()] }
}

struct Machine {
    node: Node,
    threads: Vec<Thread>,
    /// On CPU 2, with how often it comes in a second.
    storm: Option<(Interrupt, u64)>,
    /// What is the same in each reading.
    template: CpuTimes,
    idle: [Duration; 4],
    usage: Duration,
    in_interrupts: Duration,
    are_interrupts_soft: bool,
    /// What each thread has run and waited in this window.
    window: BTreeMap<usize, (Duration, Duration)>,
    began: Time,
    has_baseline: bool,
    looks: usize,
    dice: fastrand::Rng,
}

impl Machine {
    fn new(mode: Mode, threads: &[Thread]) -> Self {
        let (storm, template, idle, usage, in_interrupts, window, began, has_baseline, looks) =
            Default::default();
        let (node, threads, dice) = (Node::new(mode), threads.into(), fastrand::Rng::with_seed(1));
        let mut machine = Self {
            node,
            threads,
            storm,
            template,
            idle,
            usage,
            in_interrupts,
            window,
            began,
            has_baseline,
            looks,
            dice,
            are_interrupts_soft: false,
        };
        machine.run(30.0);
        machine
    }

    fn polling() -> Self {
        Self::new(Mode::Audit, &[own(2, 1.0, 0.0), own(3, 1.0, 0.0)])
    }

    /// The owner's thread on CPU 2 has to share it with this one.
    fn intrude(&mut self, intruder: Thread) -> &mut Self {
        self.threads = vec![own(2, 1.0 - intruder.runs, intruder.runs), own(3, 1.0, 0.0), intruder];
        self
    }

    fn run(&mut self, seconds: f64) -> &mut Self {
        for _ in 0..(seconds / STEP.as_secs_f64()).round() as u32 {
            self.node.now += STEP;
            self.idle.iter_mut().for_each(|idle| *idle += STEP);
            for (index, thread) in self.threads.iter().enumerate() {
                let (ran, sums) = (STEP.mul_f64(thread.runs), self.window.entry(index).or_default());
                *sums = (sums.0 + ran, sums.1 + STEP.mul_f64(thread.waits));
                self.idle[thread.cpu as usize] = self.idle[thread.cpu as usize].saturating_sub(ran);
                self.usage += if thread.runner.workload == Some(A) { ran } else { Duration::ZERO };
            }
            if self.template.are_interrupts_timed {
                self.in_interrupts += STEP / 5;
                self.usage -= STEP / 5;
            }
            if self.node.engine.next_cpu_times().is_some_and(|due| due <= self.node.now) {
                self.read();
            }
        }
        self
    }

    /// As coarse as the kernel's.
    fn read(&mut self) {
        let (at, window) = (self.node.now, std::mem::take(&mut self.window));
        let length = at - std::mem::replace(&mut self.began, at);
        let coarse = |time: Duration| Duration::from_millis(time.as_millis() as u64 / 10 * 10);
        let interrupts = |cpu| if cpu == 2 { self.in_interrupts } else { Duration::ZERO };
        let cpus = (0..4).map(|cpu| {
            Some(CpuTime {
                idle: coarse(self.idle[cpu]),
                working: at,
                interrupts: interrupts(cpu),
                hard_interrupts: if self.are_interrupts_soft { Duration::ZERO } else { interrupts(cpu) },
            })
        });
        let storm =
            self.storm.iter().map(|(one, rate)| (2, one.clone(), rate * length.as_millis() as u64 / 1000));
        let threads = || window.iter().filter_map(|(index, sums)| Some((self.threads.get(*index)?, *sums)));
        let stays = threads().map(|(one, (ran, _))| Stays {
            runner: one.runner.clone(),
            cpu: one.cpu,
            ran,
            count: 3,
            longest: ran / 2,
        });
        let stays = self.template.stays.as_ref().map(|_| stays.collect());
        let times = CpuTimes {
            at,
            cpus: cpus.collect(),
            interrupts: storm.collect(),
            stays,
            ..self.template.clone()
        };
        let run = |(one, (ran, waited)): (&Thread, _)| ThreadRun {
            runner: one.runner.clone(),
            cpu: one.cpu,
            ran,
            waited,
            affinity: set("0-3"),
            has_stayed: !one.roams,
            was_runnable: one.runs + one.waits > 0.99,
            ..ThreadRun::default()
        };
        let runs: Vec<_> = threads().filter(|_| self.has_baseline).map(run).collect();
        let usage = self.usage.saturating_sub(Duration::from_micros(self.dice.u64(..8000)));
        let mut step = |input| self.node.engine.step(input, at);
        step(Input::CpuTimes(times.into()));
        let mut effects = step(Input::Usage(vec![Some(usage)]));
        self.has_baseline = matches!(effects[..], [Effect::ReadThreads(..)]);
        if self.has_baseline {
            (effects, self.looks) = (step(Input::Threads(runs)), self.looks + 1);
        }
        effects.extend(step(Input::Tick));
        self.node.effects.extend(effects);
    }

    fn stolen(&self, kind: Option<IntruderKind>) -> f64 {
        let all = self
            .node
            .effects
            .iter()
            .flat_map(|effect| if let Effect::Stolen(all) = effect { &all[..] } else { &[] });
        all.filter(|one| kind.is_none_or(|kind| kind == one.1)).map(|one| one.2.as_secs_f64()).sum()
    }

    fn faults(&self) -> Vec<&Fault> {
        self.node
            .engine
            .lasting_findings()
            .map(|one| &one.fault)
            .filter(|one| one.rule == Rule::CpuIntruded)
            .collect()
    }

    fn severities(&self) -> Vec<Severity> {
        self.faults().iter().map(|fault| fault.severity).collect()
    }
}

#[test]
fn an_owner_that_is_alone_loses_nothing_and_no_thread_is_read() {
    let crowded = [own(2, 0.5, 0.5), own(2, 0.5, 0.5), own(3, 0.33, 0.0)];
    for mut machine in [Machine::polling(), Machine::new(Mode::Audit, &crowded)] {
        machine.run(3600.0);
        assert_eq!((machine.stolen(None), machine.looks), (0.0, 0));
    }
}

#[test]
fn a_busy_intruder_is_named_within_fifteen_seconds_whenever_it_comes() {
    for (tenths, share) in (0..100).step_by(3).flat_map(|tenths| [(tenths, 0.15), (tenths, 0.95)]) {
        let mut machine = Machine::polling();
        machine.run(f64::from(tenths) / 10.0).intrude(service(share)).run(15.0);
        let faults = machine.faults();
        assert!(
            faults.len() == 1 && faults[0].message.starts_with("gzip in backup.service kept a"),
            "{tenths} {share}"
        );
    }
}

#[test]
fn the_time_adds_up_and_the_finding_ends_with_the_intrusion() {
    let mut machine = Machine::polling();
    machine.intrude(service(0.3)).run(60.0);
    assert_eq!(machine.severities(), [Severity::Info]);
    machine.intrude(service(0.0)).run(15.0);
    assert!(machine.faults().is_empty());
    assert!((machine.stolen(None) - 18.0).abs() < 0.2 && machine.stolen(Some(IntruderKind::Host)) > 14.0);
    let looks = machine.run(30.0).looks;
    assert_eq!(machine.run(60.0).looks, looks);
}

#[test]
fn what_is_under_the_threshold_or_unwanted_is_counted_and_is_no_finding() {
    let mut machine = Machine::polling();
    assert!(machine.intrude(service(0.045)).run(100.0).faults().is_empty() && machine.stolen(None) > 4.0);
    // The owner's threads on CPU 3 wait for each other, which is no doing of the service's on CPU 2.
    let mut machine = Machine::new(Mode::Audit, &[own(3, 0.5, 0.5), own(3, 0.5, 0.5), service(1.0)]);
    assert!(machine.run(60.0).faults().is_empty() && machine.stolen(Some(IntruderKind::Host)) > 60.0);
}

#[test]
fn an_owner_that_never_gets_its_cpu_has_waited_all_the_time() {
    let starved = Thread { waits: 1.0, ..own(2, 0.0, 0.0) };
    assert_eq!(Machine::new(Mode::Audit, &[starved, service(1.0)]).faults().len(), 1);
}

#[test]
fn a_thread_that_has_been_elsewhere_is_blamed_only_if_it_was_at_work_here() {
    for (waits, count) in [(0.0, 0), (0.7, 1)] {
        let mut machine = Machine::polling();
        machine.intrude(Thread { roams: true, waits, ..service(0.3) }).run(30.0);
        assert_eq!(machine.faults().len(), count);
        assert!(machine.stolen(None) > 7.0);
    }
}

#[test]
fn severity_goes_by_who_it_is_and_by_what_the_operator_has_set_apart() {
    let severities = |thread, set_apart| {
        let mut machine = Machine::polling();
        machine.template.set_apart = set(set_apart);
        machine.intrude(thread).run(20.0).severities()
    };
    assert_eq!(severities(service(0.3), "3"), [Severity::Info]);
    assert_eq!(severities(service(0.3), "2"), [Severity::Warning]);
    assert_eq!(severities(changed(service(0.3), |one| one.workload = Some(S)), ""), [Severity::Warning]);
    assert_eq!(severities(changed(service(0.3), |one| one.is_kernel = true), "2"), []);
}

#[test]
fn a_sidecar_is_no_intruder_and_nor_is_a_pod_that_has_yet_to_be_moved() {
    let mut machine = Machine::polling();
    machine.node.start(OTHER, "a", "sidecar", "0-1");
    machine.intrude(changed(service(0.3), |one| one.workload = Some(OTHER))).run(60.0);
    assert!(machine.faults().is_empty() && machine.stolen(None) < 4.0);

    machine.node.ledger.reconciler = Reconciler::Down;
    machine.node.wait(0);
    assert!(
        machine.intrude(changed(service(0.3), |one| one.workload = Some(S))).run(60.0).faults().is_empty()
    );
    machine.node.ledger.reconciler = Reconciler::UpSince(machine.node.now);
    machine.node.wait(0);
    assert!(machine.run(20.0).faults().is_empty());
    assert_eq!(machine.run(15.0).faults().len(), 1);
}

#[test]
fn only_a_movable_interrupt_of_someone_elses_device_is_a_finding() {
    const OWN: &str = "0000:3b:02.0";
    for (interrupt, count) in [
        (interrupt("eth0-rx-1", true, "0000:01:00.0"), 1),
        (interrupt("nvme0q3", false, "0000:01:00.0"), 0),
        (interrupt("iavf-net1-rx-0", true, OWN), 0),
        (interrupt("vfio-msix[0](0000:01:00.0)", true, "0000:01:00.0"), 0),
    ] {
        for are_interrupts_timed in [false, true] {
            let mut machine = Machine::polling();
            let hardware = vec![Hardware { id: OWN.into(), present: true, ..Hardware::default() }];
            let allocation =
                DeviceAllocation { holder: Holder::new("a", "main"), hardware, ..Default::default() };
            machine.node.ledger.devices =
                Part::trusted(DeviceLedger { allocations: vec![allocation], ..Default::default() });
            machine.node.wait(0);
            (machine.storm, machine.template.are_interrupts_timed) =
                (Some((interrupt.clone(), 50_000)), are_interrupts_timed);
            assert_eq!(machine.run(30.0).faults().len(), count, "{interrupt:?}");
            let (all, known) = (machine.stolen(None), machine.stolen(Some(IntruderKind::Interrupt)));
            assert!(known > 2.0 && all - known < 0.1 && machine.looks == 0, "{all} {known}");
        }
    }
}

#[test]
fn soft_interrupts_are_not_held_against_a_device() {
    let mut machine = Machine::polling();
    (machine.template.are_interrupts_timed, machine.are_interrupts_soft) = (true, true);
    machine.storm = Some((interrupt("eth0-rx-1", true, "0000:01:00.0"), 5000));
    assert!(machine.run(30.0).faults().is_empty() && machine.stolen(Some(IntruderKind::Interrupt)) > 4.0);
}

#[test]
fn no_more_is_called_measured_than_is_remembered() {
    let mut machine = Machine::polling();
    machine.intrude(service(0.3)).run(30.0).intrude(service(0.0)).run(1000.0);
    let solitude = machine.node.engine.solitudes().remove(0);
    assert_eq!((solitude.measured_ms, solitude.intrusions), (900_000, Vec::new()));
}

#[test]
fn a_new_agent_leaves_a_fence_alone_while_the_ledger_is_in_doubt() {
    for (fence, plans) in [(true, 0), (false, 1)] {
        let modes = Modes { default: Mode::Repair, overrides: Vec::new() };
        let mut engine = Engine::new(Settings { modes, fence, ..Settings::default() });
        let ledger =
            Ledger { cpus: Part::unreadable(Doubt::new("file", "it is empty")), ..Ledger::default() };
        engine.step(Input::Ledger(FIRST, ledger.into()), Time::ZERO);
        let effects = engine.step(Input::Tick, Time::ZERO);
        assert_eq!(effects.iter().filter(|effect| matches!(effect, Effect::Fence(_))).count(), plans);
    }
}

#[test]
fn a_traced_burst_is_a_finding_only_if_the_owner_polls() {
    for (load, count) in [(1.0, 1), (0.1, 0)] {
        let mut machine = Machine::new(Mode::Audit, &[own(2, load, 0.0), service(0.0)]);
        machine.template.stays = Some(Vec::new());
        machine.run(1.0).threads = vec![own(2, load / 2.0, 0.0), service(0.5)];
        machine.run(2.0).threads = vec![own(2, load, 0.0), service(0.0)];
        assert_eq!(machine.run(8.0).faults().len(), count);
        assert!((machine.stolen(Some(IntruderKind::Host)) - 1.0).abs() < 0.01);
    }
}

fn fenced(mode: Mode) -> Node {
    let mut node = Node::new(mode);
    node.engine.known.settings.fence = true;
    node.wait(0);
    node
}

#[test]
fn the_fence_follows_the_mode_and_the_switch_and_stands_still_in_a_doubt() {
    assert_eq!(fenced(Mode::Audit).engine.fenced_cpus(), set(""));
    let mut node = fenced(Mode::Repair);
    assert_eq!(node.engine.fenced_cpus(), set("2-3"));
    for (is_disarmed, cpus) in [(true, ""), (false, "2-3")] {
        node.feed(Input::Disarmed(is_disarmed));
        node.wait(0);
        assert_eq!(node.engine.fenced_cpus(), set(cpus));
    }
    node.allocate("0", &[("a", "2-3"), ("b", "1-2")], &["a", "b", "s"]);
    node.start(OTHER, "b", "main", "1-2");
    assert_eq!(node.engine.fenced_cpus(), set("2-3"));
    node.allocate("0", &[("a", "2-3"), ("b", "1")], &["a", "b", "s"]);
    assert_eq!(node.engine.fenced_cpus(), set("1-3"));
    node.feed(Input::Gone(A));
    node.wait(0);
    assert_eq!(node.engine.fenced_cpus(), set("1"));
}

#[test]
fn a_tuned_node_has_no_remarks_and_a_shared_core_has_one() {
    let (node, own) = (Node::new(Mode::Audit), set("2-3"));
    let tuned = Tuning {
        isolcpus: own.clone(),
        nohz_full: own.clone(),
        rcu_offloaded: own.clone(),
        cores: vec![set("0-1"), own.clone()],
        host_processes: vec![("sshd".into(), set("0-1"))],
        interrupts: vec![(interrupt("vfio-msix[0]", true, "0000:01:00.0"), own.clone())],
        irqbalance_ban: Some(set("1-3")),
        owners: [(A, OwnerTuning { throttled_periods: 0, thread_cpus: vec![2, 2, 3] })].into(),
        ..Tuning::default()
    };
    assert_eq!(node.engine.review(&tuned), []);
    let remarks = node.engine.review(&Tuning {
        cores: vec![set("0,2"), set("1"), set("3")],
        irqbalance_ban: Some(set("1-2")),
        ..tuned
    });
    assert_eq!(
        Vec::from_iter(remarks.iter().map(|one| (one.topic, one.cpus.list()))),
        [("smt-siblings", "2".into()), ("irqbalance", "3".into())]
    );
    assert!(remarks[1].remedy.ends_with("CPULIST=1-3."));
}
