//! What only an API server can make a kubelet do.

use serde_json::json;

use crate::harness::{Agent, Api, Container, Node, Pod, check, wait_for, wait_until};

scenarios![ephemeral_containers_resizes_and_forced_deletions[UsualNode, Long]];

fn ephemeral_containers_resizes_and_forced_deletions() {
    let api = Api::start("static");
    let agent = Agent::start(&format!("--mode enforce {}", Api::AGENT));
    let web = api.run(&Pod::shared("web"));
    let debugger =
        json!({"name": "debugger", "image": "lab.test/busybox:1", "command": ["sh", "-c", "exec sleep inf"]});
    api.patch("web", "/ephemeralcontainers", json!({"spec": {"ephemeralContainers": [debugger]}}));
    let debugger = wait_for("the debugger", || Container::find_named("web", "debugger"));

    let sized = |memory| json!({"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": memory}, "requests": {"memory": memory}}}]}});
    let first = api.run(&Pod::exclusive("first", 2).lingering(30));
    Node::wait_for_pool(&web, &agent);
    assert_eq!(debugger.cgroup.cpus(), Node::pool(), "only allocguard moves it");
    api.patch("first", "/resize", sized("96Mi"));
    wait_until("the resize", || first.cgroup.read("memory.max") == (96 << 20).to_string());

    api.force_delete("first");
    let second = api.run(&Pod::exclusive("second", 3));
    wait_until("the first to go", || !first.cgroup.directory().exists());
    Node::wait_for_pool(&web, &agent);
    assert_eq!((&*second.cgroup.cpus(), check(Api::AGENT).0), ("1-3", 0));
    agent.expect_silence();
}
