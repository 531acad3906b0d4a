//! Cpuset writes in `audit`, and their refusal in `enforce`.

use nix::sys::signal::Signal;

use crate::harness::{Agent, Bench, Cgroup, check, is_refused, sh};

scenarios![
    a_double_pin_names_both_workloads_and_a_writer_that_has_exited[AlsoArm64],
    drift_of_cpus_and_of_memory_nodes,
    a_write_that_bears_on_a_workload_and_every_move_is_an_event,
    a_workload_may_arrange_itself_inside_its_set,
    enforce_refuses_by_value_and_not_by_writer[AlsoArm64],
    lost_events_are_counted_and_cause_a_rescan,
    cpus_shared_on_purpose_and_milder_modes,
    an_inherited_affinity_is_an_advisory[NewKernel],
    host_tasks_and_interrupts_are_listed_on_request,
];

fn a_double_pin_names_both_workloads_and_a_writer_that_has_exited() {
    let bench = Bench::start();
    let agent = Agent::start("");
    assert_eq!(check("").0, 0);
    let tuner = Cgroup::create("/tuner");
    // The name is as awkward as a name can be.
    sh("cp /bin/busybox /tmp/busybox\\\"$(printf '\\033')");
    agent.signal(Signal::SIGSTOP);
    tuner.run(&format!("/tmp/busybox\\\"? echo 0-3 > {}; true", bench.s.file("cpuset.cpus")));
    agent.signal(Signal::SIGCONT);

    let finding = agent.finding("cpu-double-pin", "S");
    finding.expect(&[
        ("other.name", "A"),
        ("expected", "0-1"),
        ("observed", "0-3"),
        ("severity", "critical"),
        ("action", "would-refuse"),
    ]);
    finding.expect(&[
        ("actor.executable", "/tmp/busybox\"\x1b"),
        ("actor.parent", "sh"),
        ("actor.cgroup", "/tuner"),
    ]);
    assert_eq!(bench.s.cpus(), "0-3", "audit changes nothing");
    let (code, findings) = check("");
    assert_eq!((code, findings.len()), (1, 1));

    bench.s.set_cpus("0-2").unwrap();
    bench.s.set_cpus("0-1").unwrap();
    agent.resolution(&finding).expect(&[("count", "2")]);
    assert_eq!(agent.rules_fired(), ["cpu-double-pin"]);
}

fn drift_of_cpus_and_of_memory_nodes() {
    let bench = Bench::start();
    let agent = Agent::start("");
    bench.s.write("cpuset.mems", "0").unwrap();
    bench.a.set_cpus("3,2").unwrap();
    agent.expect_silence();

    bench.a.set_cpus("1-3").unwrap();
    agent.finding("cpu-drift", "A").expect(&[("expected", "2-3"), ("observed", "1-3")]);
    bench.a.write("cpuset.mems", "0-1").unwrap();
    agent.finding("mems-drift", "A").expect(&[
        ("expected", "1"),
        ("observed", "0-1"),
        ("actor.name", "scenarios"),
    ]);
}

fn a_write_that_bears_on_a_workload_and_every_move_is_an_event() {
    let mut bench = Bench::start();
    let agent = Agent::start("");
    let other = Cgroup::create("/other");
    other.set_cpus("2 3\n").unwrap();
    agent.record(&[("event", "cpuset-write"), ("cgroup", "/other"), ("observed", "2-3"), ("errno", "0")]);
    bench.a.set_cpus("nonsense").unwrap_err();
    agent.record(&[("workload.name", "A"), ("observed", "nonsense"), ("errno", "22")]);
    let pid = bench.a.spawn("exec sleep inf");
    agent.record(&[("event", "task-move"), ("workload.name", "A"), ("observed", &pid.to_string())]);
    agent.expect_silence();
}

fn a_workload_may_arrange_itself_inside_its_set() {
    let mut bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    bench.a.end_process();
    let mut nested = Cgroup::running("/lab/a/worker", "3");
    nested.spawn("taskset -p 8 $$ > /dev/null && exec sleep inf");
    nested.set_cpus("2").unwrap();
    assert_eq!(nested.open_device(Bench::CHAR_DEVICE).code, 0);
    assert_eq!(check("").1.len(), 0);
    agent.expect_silence();
}

fn enforce_refuses_by_value_and_not_by_writer() {
    let bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    bench.s.set_cpus("0").unwrap();
    bench.s.set_cpus("1 0\n").unwrap();
    bench.a.set_cpus("2-3").unwrap();
    Cgroup::create("/unknown").set_cpus("0-3").unwrap();
    agent.expect_silence();

    assert!(is_refused(bench.s.set_cpus("0-3")));
    assert!(is_refused(bench.a.set_cpus("2")));
    assert!(is_refused(bench.a.write("cpuset.mems", "0")));
    assert_eq!([bench.s.cpus(), bench.a.cpus()], ["0-1", "2-3"]);
    agent.finding("cpu-double-pin", "S").expect(&[
        ("action", "refused"),
        ("observed", "0-3"),
        ("other.name", "A"),
    ]);
    let drift = agent.finding("cpu-drift", "A");
    agent.finding("mems-drift", "A").expect(&[("action", "refused")]);
    agent.resolution(&drift);
}

fn lost_events_are_counted_and_cause_a_rescan() {
    const WRITES: usize = 2500;
    let bench = Bench::start();
    let noisy = Cgroup::create("/noisy");
    let agent = Agent::start("--log-all-writes true");
    agent.signal(Signal::SIGSTOP);
    (0..WRITES).for_each(|_| noisy.set_cpus("1").unwrap());
    (0..WRITES).for_each(|_| bench.s.set_cpus("0-1").unwrap());
    bench.s.set_cpus("0-3").unwrap();
    bench.a.write("cpuset.mems", "0").unwrap();
    agent.signal(Signal::SIGCONT);

    agent.finding("cpu-double-pin", "S").expect(&[("actor", "")]);
    // The others' floods have left room for it.
    agent.finding("mems-drift", "A").expect(&[("actor.name", "scenarios")]);
    let lost: usize = agent.record(&[("type", "gap"), ("stage", "kernel")]).text("count").parse().unwrap();
    let delivered = |cgroup| agent.all(&[("event", "cpuset-write"), ("cgroup", cgroup)]).len();
    assert_eq!(lost + delivered("/noisy") + delivered("/lab/s"), 2 * WRITES + 1);
}

fn cpus_shared_on_purpose_and_milder_modes() {
    let bench = Bench::start();
    sh(
        "printf 'shared_cpus = 1\\n[[override]]\\nsubject = \"memory\"\\nmode = \"audit\"\\n' >> /etc/allocguard/config.toml",
    );
    let agent = Agent::start("--mode enforce");
    bench.a.set_cpus("1-3").unwrap();
    agent.expect_silence();
    assert!(is_refused(bench.a.set_cpus("0-3")));
    bench.a.write("cpuset.mems", "0").unwrap();
    agent.finding("mems-drift", "A").expect(&[("action", "would-refuse")]);
}

fn an_inherited_affinity_is_an_advisory() {
    let mut bench = Bench::start();
    bench.s.end_process();
    bench.a.end_process();
    let agent = Agent::start("--mode enforce");
    bench.a.spawn("taskset -p 4 $$ > /dev/null && exec sleep inf");
    let enter = format!("echo $$ > {} && exec /bin/sleep inf", bench.s.file("cgroup.procs"));
    bench.s.adopt(std::process::Command::new("taskset").args(["1", "sh", "-c", &enter]));
    agent.finding("affinity-narrowed", "S").expect(&[
        ("severity", "info"),
        ("expected", "0-1"),
        ("observed", "0"),
        ("action", "none"),
    ]);
    assert_eq!(agent.rules_fired(), ["affinity-narrowed"], "A pinned itself, which is its own business");
}

fn host_tasks_and_interrupts_are_listed_on_request() {
    let _bench = Bench::start();
    sh("echo 3 > /proc/irq/4/smp_affinity_list; echo 0 > /proc/irq/3/smp_affinity_list");
    assert!(sh("allocguard check").contains("interrupts are not checked"));
    let listing =
        sh("allocguard check --isolation --output json").parse::<serde_json::Value>().unwrap()["isolation"]
            .to_string();
    let has = |entry| listing.contains(entry);
    assert!(
        has(r#""cpus":"3","id":4,"kind":"irq","name":"ttyS0""#)
            && has(r#""cpus":"2-3","id":1,"kind":"task""#),
        "{listing}"
    );
    assert!(!listing.contains("ttyS1") && !listing.contains("sleep"), "{listing}");
}
