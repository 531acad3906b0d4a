//! A real kube-apiserver and etcd in the node guest, on loopback, with the kubelet as their one node.

use std::fs;
use std::net::TcpStream;
use std::path::Path;

use serde_json::{Value, json};

use super::{Container, Pod, sh, try_sh, wait_until};

const SERVER: &str = "https://127.0.0.1:6443";
const PODS: &str = "/api/v1/namespaces/default/pods";
const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
const TOPOLOGY: &str = "topology.node.k8s.io";
const WITHOUT_CONTROLLERS: &str = "--disable-admission-plugins ServiceAccount";

pub struct Api;

fn write_kubeconfig(user: &str) {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": {"server": SERVER, "certificate-authority": "ca.crt"}}],
        "users": [{"name": user, "user": {"token": user}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
    });
    fs::write(format!("/etc/kubernetes/{user}.conf"), config.to_string()).unwrap();
}

impl Api {
    /// The agent's setting. Its user has only the documented rights.
    pub const AGENT: &str = "--kubeconfig /etc/kubernetes/agent.conf";

    /// Restarts the kubelet with this CPU policy, once the server is up.
    pub fn start(cpu_policy: &str) -> Self {
        Self::start_with(cpu_policy, "", WITHOUT_CONTROLLERS)
    }

    pub(super) fn start_with(cpu_policy: &str, kubelet_flags: &str, server_flags: &str) -> Self {
        sh(
            "systemctl stop kubelet && systemd-run --unit lab-etcd etcd --data-dir /run/etcd --unsafe-no-fsync --log-level error",
        );
        fs::write("/etc/kubernetes/tokens", "admin,admin,1,system:masters\nagent,agent,2\n").unwrap();
        let new_key = "openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        sh(&format!(
            "cd /etc/kubernetes && {new_key} -x509 -subj /CN=ca -keyout ca.key -out ca.crt && \
             {new_key} -x509 -subj /CN=lab -keyout api.key -out api.crt -CA ca.crt -CAkey ca.key \
             -addext subjectAltName=IP:127.0.0.1,IP:10.0.0.1 -addext basicConstraints=CA:FALSE"
        ));
        Self::start_server_with(server_flags);
        let rule = |group, resource, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
        let rules = [
            rule("", "pods", &["list", "watch"]),
            rule(TOPOLOGY, "noderesourcetopologies", &["list", "watch"]),
            rule("resource.k8s.io", "resourceslices", &["list", "watch"]),
            rule("resource.k8s.io", "resourceclaims", &["get"]),
            rule("", "events", &["create", "patch"]),
            rule("", "nodes/status", &["patch"]),
        ];
        Self::call(
            "POST",
            "/apis/rbac.authorization.k8s.io/v1/clusterroles",
            &json!({"metadata": {"name": "agent"}, "rules": rules}),
        );
        Self.admit_agent();
        ["admin", "agent"].into_iter().for_each(write_kubeconfig);
        fs::write(
            "/etc/kubernetes/flags",
            format!("FLAGS=--kubeconfig=/etc/kubernetes/admin.conf {kubelet_flags}"),
        )
        .unwrap();
        sh(&format!(
            "sed -i 's/Policy: static/Policy: {cpu_policy}/' /etc/kubernetes/kubelet.yaml && rm /var/lib/kubelet/cpu_manager_state && systemctl start kubelet"
        ));
        Self
    }

    pub fn start_server() {
        Self::start_server_with(WITHOUT_CONTROLLERS);
    }

    fn start_server_with(flags: &str) {
        sh(&format!(
            "cd /etc/kubernetes && systemd-run --collect --same-dir --unit lab-api /opt/kube-apiserver \
            --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 192.0.2.1 \
            --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 \
            --tls-cert-file api.crt --tls-private-key-file api.key --token-auth-file tokens --authorization-mode RBAC \
            --service-account-key-file api.crt --service-account-signing-key-file api.key --service-account-issuer lab \
            --enable-priority-and-fairness=false --allow-privileged {flags}"
        ));
        // Under emulation each stage takes a while.
        for path in ["/version", "/api/v1/namespaces/default", "/readyz"] {
            wait_until(&format!("the API server's {path}"), || {
                assert!(
                    Path::new("/sys/fs/cgroup/system.slice/lab-api.service").exists(),
                    "the API server has ended"
                );
                TcpStream::connect("127.0.0.1:6443").is_ok()
                    && Self::try_call("GET", path, &Value::Null).code == 0
            });
        }
    }

    pub fn signal_server(&self, signal: &str) {
        sh(&format!("systemctl kill --signal {signal} lab-api"));
    }

    fn try_call(method: &str, path: &str, body: &Value) -> super::Ran {
        // The DRA driver makes calls too.
        let request = format!("/tmp/request-{}", nix::unistd::gettid());
        fs::write(&request, body.to_string()).unwrap();
        let kind = if method == "PATCH" { "strategic-merge-patch+json" } else { "json" };
        let data = if body.is_null() { String::new() } else { format!("--data-binary @{request}") };
        try_sh(&format!(
            "curl -sS --fail-with-body --cacert /etc/kubernetes/ca.crt -H 'Authorization: Bearer admin' \
             -H 'Content-Type: application/{kind}' -X {method} {data} '{SERVER}{path}'"
        ))
    }

    #[track_caller]
    fn call(method: &str, path: &str, body: &Value) -> String {
        let ran = Self::try_call(method, path, body);
        assert_eq!(ran.code, 0, "{method} {path}: {ran:?}");
        ran.stdout
    }

    pub fn read(&self, path: &str) -> Value {
        Self::call("GET", path, &Value::Null).parse().unwrap()
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) {
        Self::call("POST", path, object);
    }

    pub fn try_create(&self, path: &str, object: &Value) {
        Self::try_call("POST", path, object);
    }

    /// A null takes a label away.
    pub fn label_node(&self, labels: Value) {
        Self::call("PATCH", "/api/v1/nodes/lab", &json!({"metadata": {"labels": labels}}));
    }

    pub fn admit_agent(&self) {
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "agent"});
        let subjects = [json!({"kind": "User", "name": "agent"})];
        Self::call(
            "POST",
            BINDINGS,
            &json!({"metadata": {"name": "agent"}, "roleRef": role, "subjects": subjects}),
        );
    }

    pub fn forbid_agent(&self) {
        Self::call("DELETE", &format!("{BINDINGS}/agent"), &Value::Null);
    }

    /// Binds the pod to the node, unless it is for the scheduler. It gets these labels and annotations. Its name is as a static pod's would be.
    pub fn submit(&self, pod: &Pod, labels: Value, annotations: Value) {
        let mut spec = pod.spec.clone();
        if spec["tolerations"].is_null() {
            spec["nodeName"] = json!("lab");
        }
        let metadata =
            json!({"name": format!("{}-lab", pod.name), "labels": labels, "annotations": annotations});
        Self::call("POST", PODS, &json!({"metadata": metadata, "spec": spec}));
    }

    pub fn run(&self, pod: &Pod) -> Container {
        self.submit(pod, json!({}), json!({}));
        Container::wait_for(&pod.name)
    }

    pub fn get(&self, pod: &str) -> String {
        Self::call("GET", &format!("{PODS}/{pod}-lab"), &Value::Null)
    }

    /// `part` is empty, or names a subresource with its slash.
    pub fn patch(&self, pod: &str, part: &str, change: Value) {
        Self::call("PATCH", &format!("{PODS}/{pod}-lab{part}"), &change);
    }

    /// Returns once its container has gone.
    pub fn delete(&self, container: Container) {
        Self::call("DELETE", &format!("{PODS}/{}", container.pod), &Value::Null);
        wait_until("the container to go", || !container.cgroup.directory().exists());
    }

    pub fn force_delete(&self, pod: &str) {
        Self::call("DELETE", &format!("{PODS}/{pod}-lab?gracePeriodSeconds=0"), &Value::Null);
    }

    pub fn kubectl(&self, arguments: &str) -> String {
        sh(&format!("/opt/kubectl --kubeconfig /etc/kubernetes/admin.conf {arguments}"))
    }

    /// The status and the reason of allocguard's condition.
    pub fn condition(&self) -> String {
        let node = self.read("/api/v1/nodes/lab");
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        let own = conditions.find(|one| one["type"] == "AllocationsIntact").unwrap_or(&Value::Null);
        format!("{} {}", own["status"], own["reason"]).replace('"', "")
    }

    pub fn events(&self) -> String {
        Self::call("GET", "/api/v1/events?pretty=false&fieldSelector=source%3Dallocguard", &Value::Null)
    }

    /// Defines NodeResourceTopology in this one version.
    pub fn define_topology(&self, version: &str) {
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "metadata": {
                "name": format!("noderesourcetopologies.{TOPOLOGY}"),
                "annotations": {"api-approved.kubernetes.io": "unapproved, a test's own"},
            },
            "spec": {
                "group": TOPOLOGY, "scope": "Cluster",
                "names": {"plural": "noderesourcetopologies", "kind": "NodeResourceTopology"},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        });
        Self::call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
        let path = format!("/apis/{TOPOLOGY}/{version}/noderesourcetopologies");
        wait_until("the new kind to be served", || Self::try_call("GET", &path, &Value::Null).code == 0);
    }

    /// Makes or replaces the node's object, as an exporter does.
    pub fn publish_topology(&self, version: &str, mut object: Value) {
        let all = format!("/apis/{TOPOLOGY}/{version}/noderesourcetopologies");
        (object["apiVersion"], object["kind"]) =
            (json!(format!("{TOPOLOGY}/{version}")), json!("NodeResourceTopology"));
        object["metadata"]["name"] = json!("lab");
        let earlier = Self::try_call("GET", &format!("{all}/lab"), &Value::Null);
        if earlier.code != 0 {
            return drop(Self::call("POST", &all, &object));
        }
        object["metadata"]["resourceVersion"] =
            earlier.stdout.parse::<Value>().unwrap()["metadata"]["resourceVersion"].take();
        Self::call("PUT", &format!("{all}/lab"), &object);
    }
}
