//! Reading Nomad: finding it, its tokens and TLS, and what happens when it cannot be read.

use serde_json::{Value, json};

use crate::harness::{
    Agent, Cgroup, FakeKubelet, Job, Nomad, check, is_refused, is_v1, replace_file, sh, try_sh, wait_until,
};

scenarios![
    a_record_that_cannot_be_read_is_stale[UsualNomad, Long],
    a_task_outside_its_cgroup_is_unchecked[Nomad, Long],
    an_early_agent_finds_a_client_with_tls[UsualNomad, Long],
    a_kubelet_beside_it_is_guarded_too[UsualNomad],
];

fn a_record_that_cannot_be_read_is_stale() {
    let db = Job::new("db", "raw_exec").cores(1).in_namespace("team").start();
    let (pool, _) = Nomad::pool_of(&Job::new("web", "raw_exec").start());
    let (right, token) = (pool.cpus(), Nomad::issue_token());
    let agent = Nomad::agent("--mode repair");
    let outage = |cause: &str, begin: &dyn Fn(), end: &dyn Fn()| {
        let opened = || agent.all(&[("rule", "ledger-unusable"), ("state", "open")]);
        let earlier = opened().len();
        begin();
        wait_until("the finding", || opened().len() > earlier);
        let finding = opened().pop().unwrap();
        assert!(finding.text("observed").contains(cause), "{finding:?}");
        pool.set_cpus("0-3").unwrap();
        agent.catch_up();
        assert_eq!(pool.cpus(), "0-3");
        end();
        pool.wait_for_cpus(&right);
        agent.resolution(&finding);
    };
    let revoke =
        || drop(Nomad::send("DELETE", &format!("acl/token/{}", token.text("AccessorID")), &Value::Null));
    outage("403", &revoke, &|| drop(Nomad::issue_token()));
    // A changed policy wakes no query, and a new allocation does.
    let hide = || {
        Nomad::set_policy(&Nomad::LEAST_POLICY.replace('*', "default"));
        Job::new("other", "raw_exec").start();
    };
    outage(&db.allocation, &hide, &|| Nomad::set_policy(Nomad::LEAST_POLICY));
    outage("/v1/", &|| Nomad::stop("server"), &|| Nomad::start("server"));
    let rules = agent.rules_fired();
    assert!(rules.iter().all(|rule| ["ledger-unusable", "cpu-double-pin"].contains(&&**rule)), "{rules:?}");

    let everything = agent.log() + &agent.get("/metrics") + &format!("{:?}", agent.all(&[]));
    let secrets = [token.text("SecretID"), sh(&format!("cat {}", Nomad::TOKEN_FILE))];
    assert!(secrets.iter().all(|secret| !everything.contains(secret)));
    let through_server =
        format!("NOMAD_ADDR=http://127.0.0.1:5646 NOMAD_TOKEN={} allocguard check", secrets[1]);
    assert!(sh(&through_server).contains(&Nomad::node_id()));

    let saved = Nomad::get(&format!("node/{}/allocations", Nomad::node_id()));
    std::fs::write("/tmp/saved.json", saved.to_string()).unwrap();
    let row = format!("{} team/db/g/main raw_exec run, running - {}", db.allocation, db.cgroup.cpus());
    assert!(sh("allocguard inspect /tmp/saved.json | tr -s ' '").contains(&row));
}

fn a_task_outside_its_cgroup_is_unchecked() {
    let agent = Nomad::agent("--mode enforce");
    let owner = Job::new("db", "exec").cores(1).start();
    let job = Job::new("apart", "raw_exec");
    let task = match (Nomad::is_old(), is_v1()) {
        (false, false) => {
            sh("mkdir /sys/fs/cgroup/apart");
            job.with("Config.cgroup_v2_override", json!("apart")).start()
        }
        (true, true) => job.start(),
        _ => {
            let task = job.start();
            // Nomad 1.6 has the task's executor in its cgroup too.
            let executor =
                if is_v1() { String::new() } else { task.cgroup.read("cgroup.procs").replace('\n', " ") };
            sh(&format!(
                "for pid in {} {executor}; do echo $pid > /sys/fs/cgroup/{}cgroup.procs; done",
                task.pid,
                if is_v1() { "cpuset/" } else { "" }
            ));
            task
        }
    };
    agent.record(&[("event", "task-unchecked"), ("workload.name", &task.name)]);
    let ran = try_sh(&format!("allocguard check {}", Nomad::AGENT));
    assert!(ran.code == 2 && ran.stdout.contains(&task.name) && !ran.stdout.contains(&owner.name), "{ran:?}");
    agent.expect_silence();
}

fn an_early_agent_finds_a_client_with_tls() {
    let db = Job::new("db", "raw_exec").cores(1).start();
    let (pool, pool_name) = Nomad::pool_of(&Job::new("web", "raw_exec").start());
    let token = Nomad::issue_token().text("SecretID");
    Nomad::stop("client");
    sh("cd /etc/nomad && nomad tls ca create && nomad tls cert create -client && nomad tls cert create -cli");
    let tls = r#"tls {
        http = true
        verify_https_client = true
        ca_file = "/etc/nomad/nomad-agent-ca.pem"
        cert_file = "/etc/nomad/global-client-nomad.pem"
        key_file = "/etc/nomad/global-client-nomad-key.pem"
    }"#;
    std::fs::write("/etc/nomad/client/tls.hcl", tls).unwrap();
    let own = format!(
        "NOMAD_TOKEN={token} NOMAD_CLIENT_CERT=/etc/nomad/global-cli-nomad.pem NOMAD_CLIENT_KEY=/etc/nomad/global-cli-nomad-key.pem"
    );
    let trusting = format!("{own} NOMAD_CACERT=/etc/nomad/nomad-agent-ca.pem");
    let agent = Agent::start_with(&format!("{trusting} exec allocguard run --mode repair"));
    assert!(agent.record(&[("status", "ready")]).text("message").ends_with("allocations from Docker."));
    Nomad::start("client");
    wait_until("the client to be found", || agent.log().contains("found Nomad"));
    agent.wait_for_sockets();
    pool.set_cpus("0-3").unwrap();
    agent.finding("cpu-double-pin", &pool_name).expect(&[("action", "repaired"), ("other.name", &db.name)]);

    sh("mkdir /tmp/authorities && cp /etc/nomad/nomad-agent-ca.pem /tmp/authorities");
    for (variables, outcome) in [
        (format!("{trusting} NOMAD_TLS_SERVER_NAME=client.global.nomad"), "Findings: 0"),
        (format!("{own} NOMAD_CAPATH=/tmp/authorities NOMAD_ADDR=https://localhost:4746"), "Findings: 0"),
        (format!("{own} NOMAD_SKIP_VERIFY=true"), "Findings: 0"),
        (format!("{trusting} NOMAD_TLS_SERVER_NAME=other.nomad"), "not valid for name"),
        (format!("NOMAD_TOKEN={token}"), "HTTPS server"),
    ] {
        let ran = try_sh(&format!("{variables} allocguard check"));
        assert!(ran.stdout.contains(outcome), "{outcome}: {ran:?}");
    }
    let switched_off = try_sh(&format!("{trusting} allocguard check --nomad false"));
    assert!(switched_off.code == 0 && switched_off.stdout.contains("Source: Docker."), "{switched_off:?}");
}

/// Files stand in for the kubelet.
fn a_kubelet_beside_it_is_guarded_too() {
    let db = Job::new("db", "raw_exec").cores(1).start();
    let (pool, token) = (Cgroup::existing("/nomad.slice/share.slice"), Nomad::issue_token());
    let (rest, mut kubelet) = (pool.cpus(), FakeKubelet::default());
    sh("mkdir -p /var/lib/kubelet");
    kubelet.save("0-3", &[]);
    let pod = kubelet.container("s", "main", "0-3");
    let agent = Nomad::agent("--mode enforce --kubelet-root /var/lib/kubelet");
    let conflict = agent.finding("ledger-conflict", &db.name);
    conflict.expect(&[("other.name", "lab/s/main"), ("observed", &db.cores())]);
    assert_eq!((pod.affinity(), db.cgroup.cpus()), ("0-3".to_owned(), db.cores()), "nobody is moved");
    let alone = format!("{} --kubelet-root /var/lib/kubelet --nomad", Nomad::AGENT);
    assert_eq!(["true", "false"].map(|value| check(&format!("{alone} {value}")).0), [0, 0]);

    Cgroup::existing("/kubepods").set_cpus(&rest).unwrap();
    agent.resolution(&conflict);
    assert_eq!(agent.rules_fired(), ["ledger-conflict"]);

    // A doubt about either leaves the other's workloads guarded.
    replace_file(FakeKubelet::STATE, "{");
    let unusable = agent.record(&[("rule", "ledger-unusable")]);
    agent.expect_refusal(|| is_refused(pool.set_cpus("0-3")));
    kubelet.save("0-3", &[]);
    agent.resolution(&unusable);
    Nomad::send("DELETE", &format!("acl/token/{}", token.text("AccessorID")), &Value::Null);
    wait_until("the doubt", || agent.metric(r#"allocguard_ledger_trusted{part="cpus"}"#) == Some(0));
    agent.expect_refusal(|| is_refused(pod.set_cpus(&rest[..1])));
    pool.set_cpus("0-3").unwrap();
}
