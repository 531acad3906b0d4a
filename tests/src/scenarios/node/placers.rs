//! The DRA driver for CPUs and the NRI resource policies, as stand-ins beside the real kubelet and containerd.

use std::fs;

use allocguard_core::model::CpuSet;
use serde_json::json;

use crate::harness::{
    Agent, Api, Cgroup, Cluster, Container, Engine, Host, Node, Pod, Spinner, check, is_refused,
    replace_file, sh, try_sh, wait_until,
};

scenarios![
    a_policys_faults_are_found_repaired_and_refused[UsualNode],
    topology_awares_life_is_silent[UsualNode, Long],
    balloons_life_is_silent_and_an_outsider_is_not[UsualNode, Long],
    a_claims_faults_are_found_repaired_and_refused[UsualNode, Long],
    the_cpu_drivers_life_is_silent[UsualNode, Long],
    docker_beside_a_kubelet_is_only_watched[UsualNode, Long],
];

const CACHE: &str = "/var/lib/nri-resource-policy/cache";
const RESOURCES: &str = "/apis/resource.k8s.io/v1";

/// Under its upstream's name. Returns once it has placed the containers that there are.
fn start_placer(kind: &str) {
    let program =
        if kind == "dra" { "/opt/dracpu".to_owned() } else { format!("/opt/nri-resource-policy-{kind}") };
    sh(&format!(
        "systemctl stop placer; rm -f /tmp/placer {program}; cp /usr/local/bin/cpu-placer {program} && \
         systemd-run --collect --unit placer --property StandardOutput=append:/tmp/placer {program} {kind}"
    ));
    wait_until("the plugin", || {
        fs::read_to_string("/tmp/placer").is_ok_and(|log| log.contains("Synchronize"))
    });
}

/// The last step has an outsider's write refused, which shows that the workloads were guarded.
#[track_caller]
fn expect_guarded_silence(agent: &Agent, arguments: &str, shared: &Container) {
    Node::wait_out_grace();
    assert_eq!(check(arguments).0, 0, "{}", try_sh(&format!("allocguard check {arguments}")).stdout);
    agent.expect_silence();
    agent.expect_refusal(|| is_refused(shared.cgroup.set_cpus("0-3")));
}

/// `owner` has one CPU alone, and `web` shares.
fn faults(name: &str, arguments: &str, owner: &Container, web: &Container) {
    let (own, pool) = (owner.affinity(), web.affinity());
    let agent = Agent::start(&format!("--mode enforce {arguments}"));
    agent.expect_silence();
    assert!(Host::says("status").contains(&format!("in audit until it is named with --{name} true")));
    assert!(Host::says(&format!("doctor {arguments}")).contains(&format!("ok {name} ")));
    web.cgroup.set_cpus("1-3").unwrap();
    let finding = agent.finding("cpu-double-pin", &web.name());
    finding.expect(&[("other.name", &owner.name()), ("actor.name", "scenarios"), ("expected", &pool)]);
    assert_eq!((check(arguments).0, &*web.affinity()), (1, "1-3"));
    agent.stop();

    let agent = Agent::start(&format!("--mode repair --{name} true {arguments}"));
    agent.finding("cpu-double-pin", &web.name()).expect(&[("action", "repaired")]);
    assert_eq!(web.affinity(), pool);
    assert!(owner.update_as_crictl("1"));
    agent.record(&[("rule", "cpu-drift"), ("workload.name", &owner.name()), ("action", "repaired")]);
    owner.wait_for_cpus(&own);
    agent.stop();

    let agent = Agent::start(&format!("--mode enforce --{name} true {arguments}"));
    agent.expect_refusal(|| is_refused(web.cgroup.set_cpus("1-3")));
    agent.expect_refusal(|| is_refused(owner.cgroup.set_cpus("1")));
    // A container that comes while the plugin is away gets all CPUs.
    sh("systemctl stop placer");
    let late = Pod::shared("late").start();
    agent.record(&[("rule", "cpu-double-pin"), ("workload.name", &late.name()), ("action", "repaired")]);
    assert!(!late.affinity().parse::<CpuSet>().unwrap().intersects(&own.parse().unwrap()));
    agent.stop();
}

fn a_policys_faults_are_found_repaired_and_refused() {
    Node::leave_cpus_alone();
    start_placer("topology-aware");
    let (web, db) = (Pod::shared("web").start(), Pod::exclusive("db", 1).start());
    assert_eq!([web.affinity(), db.affinity()], ["1-2", "3"]);
    faults("nri-policy", "", &db, &web);

    let agent = Agent::start("--mode repair --nri-policy true");
    db.cgroup.write("cpuset.mems", "0").unwrap();
    agent.finding("mems-drift", &db.name()).expect(&[("action", "repaired")]);
    assert_eq!(db.cgroup.read("cpuset.mems.effective"), "1");
    replace_file(CACHE, "{");
    assert!(agent.record(&[("rule", "ledger-unusable")]).text("message").contains(CACHE));
}

fn topology_awares_life_is_silent() {
    Node::leave_cpus_alone();
    let agent = Agent::start("--mode enforce --nri-policy true --plugin-grace 5m");
    let web = Pod::shared("web").start();
    start_placer("topology-aware");
    let [db, other] = ["db", "other"].map(|name| Pod::exclusive(name, 1).start());
    web.wait_for_cpus("1");
    // The cache goes on saying that `web` is on CPU 1.
    other.delete();
    web.wait_for_cpus("1-2");
    assert_eq!(check("").0, 0);
    let db = db.crash();
    start_placer("topology-aware");
    db.wait_for_cpus("1");
    sh("systemctl restart containerd");
    assert!(Node::try_restart());
    Pod::shared("late").start().wait_for_cpus("2-3");
    expect_guarded_silence(&agent, "", &web);
}

fn balloons_life_is_silent_and_an_outsider_is_not() {
    let api = Api::start("none");
    start_placer("balloons");
    let agent = Agent::start("--mode enforce --nri-policy true");
    let (web, other) = (api.run(&Pod::shared("web")), api.run(&Pod::exclusive("other", 1)));
    api.submit(&Pod::exclusive("db", 1), json!({}), json!({"allocguard.exclusive": "true"}));
    let db = Container::wait_for("db");
    assert_eq!([&web, &db, &other].map(Container::affinity), ["1", "2", "3"]);
    api.delete(other);
    web.wait_for_cpus("1,3");
    assert_eq!(check("").0, 0);
    agent.expect_silence();
    let _ = web.cgroup.set_cpus("1-3");
    agent.finding("cpu-double-pin", &web.name()).expect(&[("other.name", &db.name())]);
    web.wait_for_cpus("1,3");
}

fn start_cpu_driver() -> Api {
    let api = Cluster::with_cpu_policy("none").api;
    api.create(&format!("{RESOURCES}/deviceclasses"), &json!({"metadata": {"name": "dra.cpu"}, "spec": {}}));
    start_placer("dra");
    api
}

fn run_with_a_claim(api: &Api, name: &str) -> Container {
    let spec = json!({"devices": {"requests": [{"name": "cpu", "exactly": {"deviceClassName": "dra.cpu"}}]}});
    api.create(
        &format!("{RESOURCES}/namespaces/default/resourceclaims"),
        &json!({"metadata": {"name": name}, "spec": spec}),
    );
    let pod = Pod::shared(name).with("resources", json!({"claims": [{"name": "cpu"}]})).with_containers(1);
    api.run(
        &pod.having("resourceClaims", json!([{"name": "cpu", "resourceClaimName": name}]))
            .for_the_scheduler(),
    )
}

fn a_claims_faults_are_found_repaired_and_refused() {
    let api = start_cpu_driver();
    let (web, db) = (api.run(&Pod::shared("web")), run_with_a_claim(&api, "db"));
    faults("dra-cpu", Api::AGENT, &db, &web);

    // A pod can set the driver's variable, and gains nothing by it.
    let agent = Agent::start(&format!("--dra-cpu true {}", Api::AGENT));
    let variable = sh("grep --no-filename --only-matching 'DRA_CPUSET_[^\"]*' /var/run/cdi/*");
    let (name, value) = variable.split_once('=').unwrap();
    let forger = api.run(&Pod::shared("forger").with("env", json!([{"name": name, "value": value}])));
    agent.finding("cpu-double-pin", &forger.name()).expect(&[("other.name", &db.name())]);
    sh("rm /var/run/cdi/*");
    assert!(agent.record(&[("rule", "ledger-unusable")]).text("message").contains("dra.k8s.io-cpu_claim-"));
}

fn the_cpu_drivers_life_is_silent() {
    let api = start_cpu_driver();
    let agent = Agent::start(&format!("--mode enforce --dra-cpu true --plugin-grace 5m {}", Api::AGENT));
    let web = api.run(&Pod::shared("web"));
    let [db, other] = ["db", "other"].map(|name| run_with_a_claim(&api, name));
    web.wait_for_cpus("1");
    let freed = other.affinity();
    api.delete(other);
    web.wait_for_cpus(if freed == "2" { "1-2" } else { "1,3" });
    let db = db.crash();
    start_placer("dra");
    assert!(Node::try_restart());
    let late = api.run(&Pod::shared("late"));
    assert!(late.affinity() == web.affinity() && db.affinity() != freed);
    expect_guarded_silence(&agent, Api::AGENT, &web);
}

fn docker_beside_a_kubelet_is_only_watched() {
    // A process's name alone shows no plugin.
    let _named = ["dracpu", "nri-resource-po"]
        .map(|name| Spinner::running(&Cgroup::existing(""), name, "0", "sleep inf; true"));
    let (db, agent) = (Pod::exclusive("db", 1).start(), Agent::start("--mode enforce"));
    fs::create_dir_all("/etc/docker").unwrap();
    fs::write("/etc/docker/daemon.json", r#"{"bridge": "none", "iptables": false, "ip6tables": false}"#)
        .unwrap();
    sh(
        "rm -r /etc/systemd/system/docker.s*.d && systemctl daemon-reload && systemctl start docker && docker load --input /opt/busybox-image.tar",
    );
    let engine = Engine::DOCKER;
    let (web, _) = (engine.run("web", "--cpuset-cpus 0"), engine.run("free", ""));
    assert_eq!(check("").0, 0);
    agent.expect_silence();

    let rival = engine.run("rival", &format!("--cpuset-cpus {}", db.affinity()));
    agent.finding("ledger-conflict", &db.name()).expect(&[("other.name", "docker/rival")]);
    web.set_cpus("3").unwrap();
    agent.finding("cpu-drift", "docker/web");
    agent.expect_refusal(|| is_refused(db.cgroup.set_cpus("0")));
    let own = db.affinity();
    assert!(db.update_as_crictl("0") || db.affinity() == own);
    db.wait_for_cpus(&own);
    assert_eq!([web.affinity(), rival.affinity()], ["3", &own]);
}
