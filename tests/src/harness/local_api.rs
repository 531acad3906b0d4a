//! A real kube-apiserver and etcd on this machine's loopback, with the chart installed. No kubelet runs, so the
//! tests write the nodes and the pods.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::tools::{Running, free_address, tool};
use super::{Ran, run, sh, wait_until};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/helm/allocguard");
const PODS: &str = "/api/v1/namespaces/allocguard/pods";
/// Each one's token is its name.
const USERS: &str = "admin,admin,1,system:masters\nviewer,viewer,2\noperator,operator,3\n";
const ACCESS: &str = "access.viewers[0].kind=User,access.viewers[0].name=viewer,\
    access.operators[0].kind=User,access.operators[0].name=operator";

pub struct LocalApi {
    url: String,
    _servers: [Running; 2],
    dir: TempDir,
}

impl LocalApi {
    pub const STATES: &str = "/apis/allocguard.internal/v1/guardednodes";

    /// `host` is an address on loopback, `agent` the binary, and `values` are as Helm's `--set` takes them.
    pub fn start(host: &str, agent: &Path, values: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
        symlink(agent.canonicalize().unwrap(), dir.path().join("kubectl-allocguard")).unwrap();
        fs::write(dir.path().join("tokens"), USERS).unwrap();
        let new_key = "openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -x509";
        sh(&format!(
            "cd {:?} && {new_key} -subj /CN=ca -keyout ca.key -out ca.crt && {new_key} -subj /CN=api -keyout api.key \
             -out api.crt -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:{host} -addext basicConstraints=CA:FALSE",
            dir.path()
        ));
        let [store, peers, address] = std::array::from_fn(|_| free_address(host));
        let serve = |name, arguments: String| {
            let (mut server, log) = (tool(name), File::create(dir.path().join(name)).unwrap());
            server.args(arguments.split_whitespace()).env_clear().current_dir(&dir).stderr(log);
            Running(server.spawn().unwrap())
        };
        let store_flags = format!(
            "--unsafe-no-fsync --listen-client-urls http://{store} --advertise-client-urls http://{store} \
             --listen-peer-urls http://{peers}"
        );
        let flags = format!(
            "--etcd-servers http://{store} --bind-address {} --advertise-address 192.0.2.1 \
             --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 --allow-privileged \
             --tls-cert-file api.crt --tls-private-key-file api.key --token-auth-file tokens --authorization-mode RBAC \
             --service-account-key-file api.crt --service-account-signing-key-file api.key --service-account-issuer lab",
            address.replace(':', " --secure-port ")
        );
        let _servers = [serve("etcd", store_flags), serve("kube-apiserver", flags)];
        let api = Self { url: format!("https://{address}"), _servers, dir };
        wait_until("the API server", || api.try_call("admin", "GET", "/readyz", &Value::Null).code == 0);
        api.install(values);
        api
    }

    pub fn install(&self, values: &str) {
        let arguments =
            ["upgrade", "--install", "--create-namespace", "--namespace=allocguard", "allocguard", CHART];
        let ran =
            run(self.as_user("admin", tool("helm")).args(arguments).args(["--set", ACCESS, "--set", values]));
        assert_eq!(ran.code, 0, "{ran:?}");
        wait_until("the roles", || self.try_call("viewer", "GET", Self::STATES, &Value::Null).code == 0);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn kubeconfig(&self, token: &str) -> String {
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": self.url, "certificate-authority": self.path("ca.crt")}}],
            "users": [{"name": "user", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "user"}}],
        })
        .to_string()
    }

    pub fn as_user(&self, user: &str, mut program: Command) -> Command {
        fs::write(self.path(user), self.kubeconfig(user)).unwrap();
        let search_path = format!("{}:/usr/bin:/bin", self.dir.path().display());
        program
            .env_clear()
            .env("KUBECONFIG", self.path(user))
            .env("HOME", self.dir.path())
            .env("PATH", search_path);
        program
    }

    /// It finds the plugin.
    pub fn kubectl(&self, user: &str, arguments: &str) -> Command {
        let mut kubectl = self.as_user(user, tool("kubectl"));
        kubectl.args(arguments.split(' ')).current_dir(&self.dir);
        kubectl
    }

    pub fn try_call(&self, token: &str, method: &str, path: &str, body: &Value) -> Ran {
        let kind = match method {
            "PATCH" if path.starts_with("/api/") => "strategic-merge-patch+json",
            "PATCH" => "merge-patch+json",
            _ => "json",
        };
        let mut curl = Command::new("curl");
        curl.args([
            "-sS",
            "--fail-with-body",
            "--noproxy",
            "*",
            "-X",
            method,
            &format!("{}{path}", self.url),
        ])
        .args([
            "-H",
            &format!("Authorization: Bearer {token}"),
            "-H",
            &format!("Content-Type: application/{kind}"),
        ])
        .args((!body.is_null()).then(|| ["--data-raw".to_owned(), body.to_string()]).into_iter().flatten());
        run(curl.arg("--cacert").arg(self.path("ca.crt")))
    }

    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let ran = self.try_call("admin", method, path, &body);
        assert_eq!(ran.code, 0, "{method} {path}: {ran:?}");
        ran.stdout.parse().unwrap()
    }

    pub fn read(&self, path: &str) -> Value {
        self.call("GET", path, Value::Null)
    }

    pub fn add_node(&self, name: &str) {
        let ready = json!({"type": "Ready", "status": "True"});
        self.call(
            "POST",
            "/api/v1/nodes",
            json!({"metadata": {"name": name}, "status": {"conditions": [ready]}}),
        );
    }

    /// A node, with a ready pod of the chart's DaemonSet that is named `agent-NODE`.
    pub fn add_node_with_pod(&self, name: &str) {
        self.add_node(name);
        let mut pod =
            self.read("/apis/apps/v1/namespaces/allocguard/daemonsets/allocguard")["spec"]["template"].take();
        (pod["metadata"]["name"], pod["spec"]["nodeName"]) = (json!(format!("agent-{name}")), json!(name));
        self.call("POST", PODS, pod);
        self.set_pod_ready(name, true);
    }

    pub fn set_pod_ready(&self, node: &str, is_ready: bool) {
        let container = json!({"name": "allocguard", "ready": is_ready, "state": {"running": {}}});
        let status = json!({"status": {"phase": "Running", "containerStatuses": [container]}});
        self.call("PATCH", &format!("{PODS}/agent-{node}/status"), status);
    }

    /// The token that the kubelet would give to that node's agent.
    pub fn token_of(&self, node: &str) -> String {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "name": format!("agent-{node}")});
        let path = "/api/v1/namespaces/allocguard/serviceaccounts/allocguard/token";
        self.call("POST", path, json!({"spec": {"boundObjectRef": pod}}))["status"]["token"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Writes what a clean node's agent would, with these fields in place of its own.
    pub fn publish(&self, node: &str, fields: Value) {
        let mut status = json!({
            "version": "0.1.0", "pod": format!("allocguard/agent-{node}"), "pool": "default", "mode": "audit",
            "heartbeat": sh("date -u +%FT%TZ"),
        });
        status.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap());
        let metadata = json!({"name": node, "labels": {"allocguard/pool": status["pool"]}});
        let object = json!({"apiVersion": "allocguard.internal/v1", "kind": "GuardedNode", "metadata": metadata, "status": status});
        self.call("POST", Self::STATES, object);
    }
}
