//! Reserved cores, in each of Nomad's layouts.

use std::path::Path;

use allocguard_core::model::CpuSet;
use serde_json::json;

use crate::harness::{Cgroup, Job, Nomad, Task, check, is_refused, is_v1, sh, try_sh, wait_until};

scenarios![
    placement_updates_a_restart_and_a_drain_are_silent[Nomad, Long],
    a_widened_pool_is_reported_repaired_and_refused[Nomad],
    a_core_that_nomad_frees_under_its_next_owner_is_taken_back[NewNomad, Long],
    docker_update_is_blamed_on_its_client[UsualNomad, Long],
    a_node_with_many_tasks_is_patrolled[UsualNomad, Long],
    cores_given_to_two_allocations_are_a_conflict[OldNomad],
    an_update_in_place_that_moves_only_the_record[OldNomad],
];

fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn pool_without(owners: &[&Task]) -> String {
    owners.iter().fold(set("0-3"), |pool, owner| &pool - &set(&owner.cores())).to_string()
}

/// Before 1.7, on cgroup v1, a raw_exec task joins no cpuset.
fn placed_drivers() -> Vec<&'static str> {
    ["docker", "exec", "raw_exec"]
        .into_iter()
        .filter(|driver| !(Nomad::is_old() && is_v1() && *driver == "raw_exec"))
        .collect()
}

fn placement_updates_a_restart_and_a_drain_are_silent() {
    let agent = Nomad::agent("--mode enforce");
    let shared =
        placed_drivers().into_iter().fold(Job::new("web", "docker"), |job, driver| job.and(driver, driver));
    let web = shared.start();
    let job = |driver: &str| Job::new(driver, driver).cores(1);
    let jobs: Vec<_> = placed_drivers().into_iter().map(job).collect();
    Job::submit_all(&jobs);
    let owners: Vec<_> = jobs.iter().map(|job| job.task("main")).collect();
    web.cgroup.wait_for_cpus(&pool_without(&owners.iter().collect::<Vec<_>>()));
    assert_eq!(check(Nomad::AGENT).0, 0);

    jobs[1].stop();
    if !Nomad::is_old() {
        // This client can free an ended allocation's core under its next owner, in an update or at a restart.
        jobs[0].stop();
        wait_until("the client to forget the ended allocations", || {
            Nomad::send("PUT", "system/gc", &json!({}));
            owners[..2].iter().all(|task| !Path::new("/var/lib/nomad/alloc").join(&task.allocation).exists())
        });
    }
    // A prestart task's core stays out of the pool after it has ended.
    let updated = job("docker").and("init", "exec").cores(1).lifecycle("prestart", false).running("true");
    updated.submit();
    wait_until("the update", || updated.allocation().text("ID") != owners[0].allocation);
    updated.task("main");
    shared.update_in_place();
    Nomad::restart_client();
    assert_eq!(check(Nomad::AGENT).0, 0);
    updated.task("main").kill();
    updated.task("main");
    // In a drain, the record of a Docker task can trail its end for longer than that is waited for.
    assert_eq!(agent.all(&[("event", "task-unchecked")]).len(), 0);

    Nomad::send("PUT", &format!("node/{}/drain", Nomad::node_id()), &json!({"DrainSpec": {"Deadline": -1}}));
    wait_until("the drain", || {
        let all = Nomad::get(&format!("node/{}/allocations", Nomad::node_id()));
        // On cgroup v1 a restarting client can fail allocations, when the kernel turns down its own writes.
        all.as_array()
            .unwrap()
            .iter()
            .all(|one| one["ClientStatus"] == "complete" || (is_v1() && one["ClientStatus"] == "failed"))
    });
    Nomad::send("PUT", "system/gc", &json!({}));
    assert_eq!(check(Nomad::AGENT).0, 0);
    agent.expect_silence();
}

/// The client does not note whose a reserved core is, so an allocation that ends frees its successor's.
fn a_core_that_nomad_frees_under_its_next_owner_is_taken_back() {
    let job = Job::new("db", "raw_exec").cores(1).with("KillTimeout", json!(30_000_000_000_u64));
    let job = job.running("trap '' INT TERM; exec /bin/busybox sleep inf");
    let (web, first) = (Job::new("web", "exec").start(), job.start());
    let ((pool, pool_name), right) = (Nomad::pool_of(&web), pool_without(&[&first]));
    let agent = Nomad::agent("--mode enforce");

    // The allocation of a renamed group does not wait for the old one to end.
    let mut renamed = Nomad::get("job/db");
    renamed["TaskGroups"][0]["Name"] = json!("renamed");
    Nomad::send("PUT", "jobs", &json!({"Job": renamed}));
    wait_until("the update", || job.allocation().text("ID") != first.allocation);
    let second = job.task("main");
    assert_eq!((second.cores(), pool.cpus()), (first.cores(), right.clone()));
    agent.expect_silence();

    first.kill();
    agent.finding("cpu-double-pin", &pool_name).expect(&[
        ("other.allocation", &second.allocation),
        ("observed", "0-3"),
        ("actor.name", "nomad"),
        ("action", "repaired"),
    ]);
    assert_eq!(web.cgroup.effective_cpus(), right);
    assert_eq!(check(Nomad::AGENT).0, 0);
}

fn a_node_with_many_tasks_is_patrolled() {
    let web = Job::new("web", "exec").start();
    // The cgroups that ended tasks have left count as workloads too.
    let left =
        |number| format!("/nomad.slice/share.slice/{number:08x}-0000-0000-0000-000000000000.main.scope");
    // There are so many that no task's turn comes before a wait has given up.
    let _left: Vec<_> = (0..100).map(|number| Cgroup::create(&left(number))).collect();
    let agent = Nomad::agent("--mode enforce --plugin-grace 5m");
    let plugin = Job::new("plugin", "exec").csi("", "").start();
    plugin.wait_until_healthy();
    let jobs = [Job::new("db", "docker").cores(1), Job::new("queue", "exec").cores(1)];
    jobs[1].start();
    let db = jobs[0].start();
    jobs[1].stop();
    web.cgroup.wait_for_cpus(&pool_without(&[&db]));
    assert_eq!(agent.all(&[("event", "task-unchecked")]).len(), 0);
    agent.expect_silence();

    sh(&format!("nsenter -t {} -m /bin/busybox umount -l /local/csi", plugin.pid));
    agent.finding("mount-missing", &plugin.name);

    agent.skip_hooks("cpuset_");
    db.cgroup.set_cpus("0-3").unwrap();
    agent.record(&[("workload.name", &db.name), ("action", "repaired"), ("actor", "")]);
    assert_eq!(db.cgroup.effective_cpus(), db.cores());
}

fn a_widened_pool_is_reported_repaired_and_refused() {
    let (shared, reserved) =
        (Job::new("web", "exec").and("box", "docker"), Job::new("db", "docker").cores(1));
    let (web, db, container) = (shared.submit().task("main"), reserved.start(), shared.task("box"));
    let ((pool, pool_name), right) = (Nomad::pool_of(&web), pool_without(&[&db]));
    container.cgroup.wait_for_cpus(&right);

    let agent = Nomad::agent("");
    agent.expect_silence();
    pool.set_cpus("0-3").unwrap();
    let finding = agent.finding("cpu-double-pin", &pool_name);
    finding.expect(&[
        ("other.name", &db.name),
        ("observed", "0-3"),
        ("expected", &right),
        ("actor.name", "scenarios"),
    ]);
    finding.expect(&[
        ("other.namespace", "default"),
        ("other.job", "db"),
        ("other.group", "g"),
        ("other.task", "main"),
    ]);
    finding.expect(&[("other.allocation", &db.allocation), ("other.cgroup", &db.cgroup.path)]);
    let (code, found) = check(Nomad::AGENT);
    assert!(code == 1 && found.iter().any(|one| one.matches(&[("workload.name", &pool_name)])), "{found:?}");
    agent.stop();

    // This agent finds the damage, and then sees more done.
    let agent = Nomad::agent("--mode repair");
    if Nomad::is_old() && is_v1() {
        // That Nomad may have rewritten its pool meanwhile.
        pool.set_cpus("0-3").unwrap();
    }
    agent.finding("cpu-double-pin", &pool_name).expect(&[("action", "repaired")]);
    assert_eq!(web.cgroup.effective_cpus(), right);
    container.cgroup.wait_for_cpus(&right);
    let own = db.cgroup.cpus();
    // A cgroup v1 cpuset cannot leave its parent's.
    agent.catch_up();
    let before = agent.repairs();
    if db.cgroup.set_cpus(&right).is_ok() {
        agent.finding("cpu-drift", &db.name).expect(&[("expected", &own)]);
        // Nomad 1.6 rewrites a Docker task's cpuset each second, and may be the first to.
        for _ in 0..if Nomad::is_old() { 3 } else { 0 } {
            agent.catch_up();
            if agent.repairs() == before {
                db.cgroup.set_cpus(&right).unwrap();
                db.cgroup.wait_for_cpus(&own);
            }
        }
        wait_until("a repair of the agent's own", || agent.repairs() > before);
        assert_eq!(db.cgroup.cpus(), own);
    }
    if pool.path != web.cgroup.path {
        web.cgroup.set_cpus(&right[..1]).unwrap();
        agent.finding("cpu-drift", &web.name).expect(&[("action", "repaired"), ("expected", &right)]);
        assert_eq!([web.cgroup.effective_cpus(), pool.cpus()], [&*right; 2]);
    }
    agent.stop();

    let agent = Nomad::agent("--mode enforce");
    agent.expect_refusal(|| is_refused(pool.set_cpus("0-3")));
    agent.finding("cpu-double-pin", &pool_name).expect(&[("action", "refused"), ("other.name", &db.name)]);
    assert!(is_refused(container.cgroup.set_cpus("0-3")));
    // Nomad gives the core back before its record says so.
    reserved.stop();
    [&web, &container].iter().for_each(|task| task.cgroup.wait_for_cpus("0-3"));
    assert_eq!(check(Nomad::AGENT).0, 0);
    assert!(agent.all(&[("type", "finding")]).iter().all(|one| one.text("action") == "refused"));
    assert!(
        !agent.log().contains("outlast a reload") && try_sh("ls -d /sys/fs/cgroup/share.slice").code != 0
    );
}

/// This version's scheduler overlooks the cores of poststart tasks.
fn cores_given_to_two_allocations_are_a_conflict() {
    let agent = Nomad::agent("--mode enforce");
    let control = Job::new("control", "exec").cores(1).and("init", "exec").cores(1);
    let control = control.lifecycle("prestart", false).running("true");
    control.start();
    assert_eq!(check(Nomad::AGENT).0, 0);
    control.stop();
    agent.expect_silence();

    let first = Job::new("first", "exec").cores(1).and("side", "exec").cores(1).lifecycle("poststart", true);
    let (sidecar, rival_job) = (first.submit().task("side"), Job::new("rival", "exec").cores(1));
    let rival = rival_job.start();
    assert_eq!(sidecar.cores(), rival.cores());
    let conflict = agent.record(&[("rule", "ledger-conflict"), ("observed", &rival.cores())]);
    assert!(
        [&sidecar, &rival].iter().all(|task| conflict.text("message").contains(&task.name)),
        "{conflict:?}"
    );
    assert_eq!(check(Nomad::AGENT).0, 1);
    assert!(agent.all(&[("type", "finding")]).iter().all(|one| one.text("action") == "none"));
    rival_job.stop();
    agent.resolution(&conflict);
}

/// This version's scheduler chooses cores anew for such an update, and takes the lowest free ones.
fn an_update_in_place_that_moves_only_the_record() {
    let (lower, job) = (Job::new("lower", "exec").cores(1), Job::new("db", "exec").cores(1));
    lower.start();
    let (db, web) = (job.start(), Job::new("web", "exec").start());
    let agent = Nomad::agent("--mode enforce");
    lower.stop();
    let (first, pool) = (db.cores(), pool_without(&[&db]));
    web.cgroup.wait_for_cpus(&pool);
    let placed = db.cgroup.cpus();
    job.update_in_place();
    wait_until("the record to change", || db.cores() != first);
    agent
        .finding("ledger-conflict", &db.name)
        .expect(&[("observed", &format!("CPUs {first} by its client"))]);
    let (code, found) = check(Nomad::AGENT);
    assert!(code == 1 && found.len() == 1 && found[0].text("rule") == "ledger-conflict", "{found:?}");
    assert_eq!((db.cgroup.cpus(), web.cgroup.effective_cpus()), (placed, pool));
    assert_eq!(agent.rules_fired(), ["ledger-conflict"]);
}

fn docker_update_is_blamed_on_its_client() {
    let (owner, agent) = (Job::new("db", "docker").cores(1).start(), Nomad::agent(""));
    agent.expect_silence();
    let others = pool_without(&[&owner]);
    assert_eq!(try_sh(&format!("docker update --cpuset-cpus {others} $(docker ps -q)")).code, 0);
    agent.record(&[("state", "open"), ("observed", &others), ("actor.caller.executable", "/usr/bin/docker")]);
}
