//! `docs/rollout.md`, word for word, on two nodes.

use serde_json::{Value, json};

use crate::harness::{Cluster, Pod, Ran, SecondNode, dist, sh, try_sh, wait_for, wait_until};

scenarios![a_fleet_goes_from_audit_to_enforce[Node, Linked, Packages, Long]];

const PAGE: &str = include_str!("../../../../docs/rollout.md");
const OPERATORS_SHELL: &str = "cd /opt/dist; export HOME=/root KUBECONFIG=/etc/kubernetes/admin.conf PATH=$PATH:/opt NODE=lab2 POD=default/web-lab";

fn blocks(language: &'static str) -> impl Iterator<Item = &'static str> {
    PAGE.split("```").filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn as_operator(command: &str) -> Ran {
    try_sh(&format!("{OPERATORS_SHELL}; {command}"))
}

/// The page's commands that have not been run yet.
struct Reader(Box<dyn Iterator<Item = &'static str>>);

impl Reader {
    /// Runs the commands up to the first that contains `words`, which must exit with `code`. Returns its output.
    #[track_caller]
    fn follow_to(&mut self, words: &str, code: i32) -> String {
        for command in &mut self.0 {
            let (ran, is_it) = (as_operator(command), command.contains(words));
            println!("$ {command}\n{}\n{}", ran.stdout, ran.stderr);
            assert_eq!(ran.code, if is_it { code } else { 0 });
            if is_it {
                return ran.stdout.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
            }
        }
        panic!("the page has no further command with {words:?}");
    }
}

/// A container on the second node, by the number that its process sleeps for.
struct Sleeper<'a> {
    node: &'a SecondNode,
    pid: String,
}

impl<'a> Sleeper<'a> {
    fn start(cluster: &Cluster, node: &'a SecondNode, pod: Pod, seconds: u32) -> Self {
        let pod = pod.running(&format!("exec sleep {seconds}")).having("nodeName", json!(SecondNode::NAME));
        cluster.api.submit(&pod.for_the_scheduler(), json!({}), json!({}));
        let search = || node.try_sh(&format!("pgrep -fx 'sleep {seconds}'")).stdout;
        Self { node, pid: wait_for("the pod to run", || Some(search()).filter(|pid| !pid.is_empty())) }
    }

    fn affinity(&self) -> String {
        self.node.sh(&format!("sed -n 's/Cpus_allowed_list:.//p' /proc/{}/status", self.pid))
    }

    fn take_all_cpus(&self) -> Ran {
        let cgroup = format!("/sys/fs/cgroup$(cut -d : -f 3 /proc/{}/cgroup)", self.pid);
        self.node.try_sh(&format!("/bin/echo 0-3 >{cgroup}/cpuset.cpus"))
    }
}

fn wait_for_state(cluster: &Cluster, node: &str, what: &str, holds: impl Fn(&Value) -> bool) {
    let path = format!("/apis/allocguard.internal/v1/guardednodes/{node}");
    wait_until(&format!("{node} to be {what}"), || holds(&cluster.api.read(&path)["status"]));
}

fn is_armed_and_clean(state: &Value) -> bool {
    state["isArmed"] == true && state["findings"] == json!([]) && state["unchecked"].is_null()
}

fn a_fleet_goes_from_audit_to_enforce() {
    let cluster = Cluster::start();
    let second = SecondNode::join(&cluster);
    let dpdk = Sleeper::start(&cluster, &second, Pod::exclusive("dpdk", 2), 100_001);
    let web = Sleeper::start(&cluster, &second, Pod::shared("web"), 100_002);
    let (own, pool) = (dpdk.affinity(), web.affinity());
    assert!(own != pool && pool != "0-3");
    std::fs::write("/opt/dist/values.yaml", blocks("yaml").next().unwrap()).unwrap();
    sh(&format!(
        "tar -xzf /opt/dist/allocguard-{}-linux-amd64.tar.gz -C / --wildcards '*/bin/*'",
        dist::VERSION
    ));
    let mut page = Reader(Box::new(blocks("sh").flat_map(str::lines)));

    page.follow_to("helm test", 0);
    assert!(cluster.api.kubectl("-n allocguard logs allocguard.test").contains("nothing missing: 2"));
    assert!(page.follow_to("allocguard status", 0).contains("Nodes: 2 clean."));

    assert_eq!((web.take_all_cpus().code, &*web.affinity()), (0, "0-3"));
    wait_for_state(&cluster, "lab2", "broken", |state| state["open"]["critical"] == 1);
    let status = page.follow_to("allocguard status", 1);
    let lines = Vec::from_iter(status.lines());
    assert!(lines[1].starts_with("lab2 critical default audit no") && lines[2].starts_with("lab clean"));
    assert!(page.follow_to("findings", 1).contains("critical cpu-double-pin by /usr/bin/echo"));
    let story = page.follow_to("explain", 0);
    assert!(story.starts_with("On node lab2") && story.contains("default/dpdk-lab/main"));
    assert!(page.follow_to("events", 0).contains("cpu-double-pin"));
    assert!(page.follow_to("summary", 1).contains("default/web-lab/main cpu-double-pin"));
    assert!(page.follow_to("doctor", 0).contains("Nothing is missing on 2 of 2 nodes."));
    // The admission policy lets all of the agent's own writes through.
    assert!(cluster.api.events().contains("CpuDoublePin"));
    assert!(cluster.api.read("/api/v1/nodes/lab2").to_string().contains("CpuDoublePin"));

    sh(&format!(
        "{OPERATORS_SHELL}; kubectl allocguard events --follow --node lab2 --since 1h >/tmp/followed 2>&1 &"
    ));
    page.follow_to("rollout status", 0);
    assert!(page.follow_to("allocguard status", 0).contains("lab2 clean canary enforce yes"));
    assert_eq!(web.affinity(), pool);
    assert!(web.take_all_cpus().was_refused());

    assert!(page.follow_to("disarm", 0).contains("1 of 1 nodes have confirmed"));
    assert_eq!((web.take_all_cpus().code, &*web.affinity()), (0, "0-3"));
    page.follow_to("report", 0);
    assert!(sh("tar -xzOf /opt/dist/allocguard-report-lab2-*.tar.gz").contains("cpu-double-pin"));
    assert!(page.follow_to("allocguard arm", 0).contains("1 of 1 nodes have confirmed"));
    wait_until("the repair", || web.affinity() == pool);
    // It has gone on with the node's new pod.
    wait_until("the follower", || sh("cat /tmp/followed").contains("allocguard/disarmed"));
    sh("pkill -f '^[^ ]*kubectl-allocguard'");
    wait_until("its command on the node to end", || second.try_sh("pgrep -f '^allocguard events'").code == 1);

    page.follow_to("rollout status", 0);
    ["lab", "lab2"].into_iter().for_each(|node| wait_for_state(&cluster, node, "armed", is_armed_and_clean));
    assert!(page.follow_to("allocguard status", 0).contains("lab clean default enforce yes"));
    assert_eq!((page.0.next(), dpdk.affinity()), (None, own));

    // An agent that hangs has no chance to say so.
    second.sh("pkill -STOP -f '^[a-z/]*allocguard run'");
    wait_until("the hung agent to be noticed", || {
        let status = as_operator("kubectl allocguard status");
        status.code == 2 && status.stdout.contains("1 unknown, 1 clean")
    });
    second.sh("pkill -CONT -f '^[a-z/]*allocguard run'");

    assert_eq!(as_operator("helm uninstall allocguard -n allocguard").code, 0);
    wait_until("the programs to go", || dist::loaded_programs() == 0);
    assert_eq!((dist::traces(), web.take_all_cpus().code), (String::new(), 0));
}
