//! Who ran on an exclusive CPU, who steered work there, and how the node is tuned.

use std::fs;

use serde_json::Value;

use crate::harness::{
    Agent, Bench, Cgroup, Record, Spinner, expect_valid, intruders, sh, wait_for, wait_until,
};

scenarios!(
    burners_beside_a_sleeping_owner_are_named_and_are_no_finding,
    an_owners_threads_are_no_intruders_and_a_host_process_is[CgroupV2],
    a_trace_names_the_briefest_intruder_and_one_that_stays,
    steering_onto_an_exclusive_cpu_is_recorded_with_its_writer,
    the_review_ranks_an_untuned_nodes_shortcomings[CgroupV2],
    isolated_cpus_are_reviewed_and_measured_without_a_tick[Isolated, NewKernel],
);

fn root() -> Cgroup {
    Cgroup::existing("")
}

fn review() -> Vec<Record> {
    let report: Value = sh("allocguard check --isolation --output json").parse().unwrap();
    report["review"].as_array().unwrap().iter().cloned().map(Record).collect()
}

fn topics() -> Vec<String> {
    review().iter().map(|remark| remark.text("topic")).collect()
}

fn burners_beside_a_sleeping_owner_are_named_and_are_no_finding() {
    let _bench = Bench::start();
    let burners = ["one", "two", "three", "four"].map(|name| Spinner::start(&root(), name, "2"));
    let expect_named = || {
        // The threads are read a moment after the window begins, and that moment is unattributed.
        let all: Vec<_> =
            intruders("cpu 2").into_iter().filter(|one| one.text("kind") != "unattributed").collect();
        for burner in &burners {
            let found = all.iter().take(4).find(|one| one.text("pid") == burner.pid().to_string());
            found.unwrap_or_else(|| panic!("{all:#?}")).expect(&[("kind", "host"), ("cpus", "2")]);
        }
    };
    expect_named();
    let agent = Agent::start("");
    expect_named();
    assert!(intruders("cpu 3").iter().all(|one| one.text("name") != "one"));
    for command in ["explain workload A", "status --all", "top --once"] {
        let text = sh(&format!("allocguard {command}"));
        assert!(text.contains(" three"), "{text}");
    }
    agent.measure_for(4);
    assert!(agent.stolen("2", "host") > 3.0, "{}", agent.get("/metrics"));
    agent.expect_silence();
}

fn an_owners_threads_are_no_intruders_and_a_host_process_is() {
    let mut bench = Bench::start();
    bench.a.end_process();
    let inner = Cgroup::create("/lab/a/inner");
    let agent = Agent::start("");
    let _own = ["a", "b", "c"].map(|name| Spinner::start(&inner, name, "2"));
    let visitors = intruders("workload A");
    assert!(visitors.iter().all(|one| one.text("kind") != "workload"), "{visitors:#?}");
    agent.measure_for(5);
    agent.expect_silence();

    let service = Cgroup::create("/backup.service");
    let hog = Spinner::start(&service, "gzip", "2");
    let finding = agent.record(&[("rule", "cpu-intruded")]);
    finding.expect(&[
        ("severity", "info"),
        ("other.name", "A"),
        ("workload", ""),
        ("actor.pid", &hog.pid().to_string()),
        ("actor.cgroup", "/backup.service"),
        ("observed", "2"),
    ]);
    assert!(finding.text("message").starts_with("gzip in backup.service kept A waiting"), "{finding:?}");
    assert!(finding.number("stolen_ms") <= crate::harness::run_time(hog.pid()).as_millis() as f64);
    expect_valid(std::slice::from_ref(&finding));
    drop(hog);
    agent.resolution(&finding);
    assert_eq!(agent.rules_fired(), ["cpu-intruded"]);
}

fn a_trace_names_the_briefest_intruder_and_one_that_stays() {
    let bench = Bench::start();
    let agent = Agent::start("--trace-intruders true");
    agent.record(&[("coverage.switch-tracing.status", "proven")]);
    intruders("cpu 3");
    bench.a.run("taskset -c 3 /bin/basename own");
    (0..5).for_each(|_| drop(sh("taskset -c 3 /bin/dirname brief")));
    let named = |name: &str| intruders("cpu 3").into_iter().find(|one| one.text("name") == name);
    let brief = wait_for("five visits", || named("dirname").filter(|one| one.number("count") >= 5.0));
    assert!(
        0.0 < brief.number("longest_us") && brief.number("longest_us") < brief.number("total_us"),
        "{brief:?}"
    );
    assert!(named("basename").is_none());

    let hog = Spinner::start(&root(), "hog", "3");
    let seen = wait_for("two seconds of it", || named("hog").filter(|one| one.number("total_us") > 2e6));
    let (pid, ran) = (hog.pid(), crate::harness::run_time(hog.pid()));
    seen.expect(&[("pid", &pid.to_string()), ("kind", "host")]);
    assert!(
        seen.number("total_us") < 1.25 * ran.as_micros() as f64,
        "a stay is counted twice: {seen:?} in {ran:?}"
    );
    agent.expect_silence();
}

fn steering_onto_an_exclusive_cpu_is_recorded_with_its_writer() {
    let _bench = Bench::start();
    let agent = Agent::start("");
    for (file, harmless, harmful) in [
        ("/proc/irq/4/smp_affinity_list", "0", "1-2"),
        ("/sys/devices/virtual/workqueue/cpumask", "3", "6"),
        ("/sys/devices/virtual/workqueue/writeback/cpumask", "3", "00000006"),
        ("/sys/class/net/lo/queues/rx-0/rps_cpus", "1", "6"),
    ] {
        let before = fs::read_to_string(file).unwrap();
        sh(&format!(
            "for mask in {harmless} {harmful} {harmful} nonsense; do echo $mask | tee {file}; done; true"
        ));
        agent.catch_up();
        let records = agent.all(&[("event", "work-steered"), ("file", file)]);
        fs::write(file, before).unwrap();
        assert_eq!(records.len(), 1, "{file}: {records:#?}");
        records[0].expect(&[("observed", "1-2"), ("actor.parent", "sh")]);
        expect_valid(&records);
    }
    agent.record(&[("coverage.interrupt-moves.status", "proven")]);
    agent.expect_silence();
}

fn the_review_ranks_an_untuned_nodes_shortcomings() {
    let bench = Bench::start();
    sh("echo 0 > /proc/irq/3/smp_affinity_list; echo 3 > /proc/irq/4/smp_affinity_list");
    let usual = [
        "host-processes",
        "interrupt-affinity",
        "workqueues",
        "managed-interrupts",
        "nohz_full",
        "rcu_nocbs",
        "isolcpus",
    ];
    assert_eq!(topics(), usual);
    let [processes, movable, managed] = [0, 1, 3].map(|rank| review()[rank].text("message"));
    assert!(processes.contains("CPUs 2-3: init") && !processes.contains("kthreadd"), "{processes}");
    assert!(movable.contains("4 (ttyS0)") && !movable.contains("ttyS1"), "{movable}");
    assert!(managed.contains("virtio0-req") && !managed.contains("ttyS"), "{managed}");

    [root(), Cgroup::existing("/lab")]
        .iter()
        .for_each(|above| above.write("cgroup.subtree_control", "+cpu").unwrap());
    bench.a.write("cpu.max", "1000000 100000").unwrap();
    let _own = Spinner::start(&bench.a, "own", "2");
    assert_eq!(topics(), usual, "a quota that is never reached");
    bench.a.write("cpu.max", "20000 100000").unwrap();
    wait_until("the quota to bite", || !bench.a.read("cpu.stat").contains("nr_throttled 0"));
    sh("echo 8 > /sys/class/net/lo/queues/rx-0/rps_cpus");
    let (all, text) = (review(), sh("allocguard check --isolation"));
    sh("echo 0 > /sys/class/net/lo/queues/rx-0/rps_cpus");
    [Cgroup::existing("/lab"), root()]
        .iter()
        .for_each(|above| above.write("cgroup.subtree_control", "-cpu").unwrap());
    all[0].expect(&[("topic", "cfs-quota"), ("severity", "warning"), ("cpus", "2-3")]);
    all[3].expect(&[("topic", "packet-steering"), ("cpus", "3")]);
    assert!(
        text.starts_with("1. warning cfs-quota: ") && text.matches("Remedy: ").count() == all.len(),
        "{text}"
    );
}

fn isolated_cpus_are_reviewed_and_measured_without_a_tick() {
    let mut bench = Bench::start();
    let agent = Agent::start("");
    bench.a.end_process();
    let first = Spinner::start(&bench.a, "first", "2");
    let second = Spinner::start(&bench.a, "second", "2");
    let remarks = topics();
    assert_eq!(remarks[0], "isolcpus-unbalanced");
    assert!(
        !["nohz_full", "rcu_nocbs", "isolcpus", "host-processes"]
            .iter()
            .any(|one| remarks.contains(&(*one).into())),
        "{remarks:?}"
    );
    sh(&format!("taskset -p 8 {}", second.pid()));
    assert!(!topics().contains(&"isolcpus-unbalanced".to_owned()));
    drop(second);

    agent.measure_for(5);
    let _hog = Spinner::start(&root(), "hog", "2");
    agent.record(&[("rule", "cpu-intruded"), ("severity", "warning"), ("actor.name", "hog")]);
    drop(first);
}
