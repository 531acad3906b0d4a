//! The chart and `kubectl allocguard`, against a real API server.

mod chart;
mod plugin;

use std::os::unix::fs::PermissionsExt;

use allocguard_tests::harness::{LocalApi, wait_until};
use serde_json::Value;

use crate::{Host, Running};

const CHECKPOINT: &str = "kubelet/cpu_manager_state";

/// A real agent with its pod's token. Of its kubelet there is only the folder.
struct Member {
    host: Host,
    agent: Option<Running>,
}

impl Member {
    fn start(api: &LocalApi, address: &str, node: &str, settings: &str) -> Self {
        api.add_node_with_pod(node);
        let host = Host::new(address, "");
        let (root, listen) = (host.path("kubelet"), &host.address);
        std::fs::create_dir(&root).unwrap();
        std::fs::set_permissions(&root, PermissionsExt::from_mode(0o755)).unwrap();
        host.write("kubeconfig", &api.kubeconfig(&api.token_of(node)));
        host.write(
            "config.toml",
            &format!(
                "node_name = '{node}'\nkubelet_root = {root:?}\ndevice_plugin_dir = {root:?}\nkubeconfig = 'kubeconfig'\n\
                 state_dir = 'state'\nlisten = '{listen}'\n{settings}"
            ),
        );
        let mut member = Self { host, agent: None };
        member.host.write(CHECKPOINT, r#"{"policyName":"none","defaultCpuSet":"","checksum":1353318690}"#);
        member.set_policy("none");
        let mut command = member.host.command("run");
        command.env("ALLOCGUARD_POD", format!("allocguard/agent-{node}"));
        member.agent = Some(member.host.start_agent_by(command));
        wait_for_state(api, node, "published", |state| state["mode"] == "audit");
        member
    }

    /// Any policy but `none` would fail the kubelet's next start, which is a critical finding.
    fn set_policy(&self, policy: &str) {
        self.host
            .write("kubelet/config.yaml", &format!("kind: KubeletConfiguration\ncpuManagerPolicy: {policy}"));
    }
}

#[track_caller]
fn wait_for_state(api: &LocalApi, node: &str, what: &str, holds: impl Fn(&Value) -> bool) {
    wait_until(&format!("{node} to be {what}"), || {
        let found = api.try_call("viewer", "GET", &format!("{}/{node}", LocalApi::STATES), &Value::Null);
        found.stdout.parse().is_ok_and(|object: Value| holds(&object["status"]))
    });
}
