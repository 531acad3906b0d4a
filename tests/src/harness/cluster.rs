//! The rest of a control plane, beside [`Api`]: the controller manager, the scheduler and Helm.

use serde_json::{Value, json};

use super::{Api, Node, Pod, dist, sh, wait_for, wait_until};

const ADMIN: &str = "--kubeconfig /etc/kubernetes/admin.conf";
const CONTROLLERS: &str = "daemonset,deployment,replicaset,resourceclaim-controller,job,serviceaccount,root-ca-cert-publisher,garbagecollector";
/// No kube-proxy runs, so the service's address leads nowhere.
const API_ADDRESS: [&str; 2] = ["KUBERNETES_SERVICE_HOST=127.0.0.1", "KUBERNETES_SERVICE_PORT=6443"];

pub struct Cluster {
    pub api: Api,
}

impl Cluster {
    /// With allocguard's image imported.
    pub fn start() -> Self {
        dist::unpack();
        sh(&format!("ctr --namespace k8s.io images import {}", dist::image()));
        Self::start_without_image()
    }

    pub fn start_without_image() -> Self {
        Self::with_cpu_policy("static")
    }

    pub fn with_cpu_policy(policy: &str) -> Self {
        // Logs and exec need the kubelet's server, and a node with an address. Both are on the loopback device.
        sh("busybox ip address add 192.0.2.1/32 dev lo");
        Node::configure(
            "enableServer: true\naddress: 127.0.0.1\nauthentication: {anonymous: {enabled: true}, webhook: {enabled: false}}",
        );
        let api =
            Api::start_with(policy, "--node-ip=192.0.2.1", "--kubelet-preferred-address-types Hostname");
        let common = format!("{ADMIN} --leader-elect=false --secure-port 0");
        sh(&format!(
            "systemd-run --unit lab-controllers /opt/kube-controller-manager {common} --controllers {CONTROLLERS} \
             --root-ca-file /etc/kubernetes/ca.crt && systemd-run --unit lab-scheduler /opt/kube-scheduler {common}"
        ));
        wait_until("the controllers", || {
            api.read("/api/v1/namespaces/default/serviceaccounts").to_string().contains("uid")
        });
        Self { api }
    }

    /// Makes a `DaemonSet` or a `Deployment` of this pod, in `default`.
    pub fn deploy(&self, kind: &str, pod: Pod) {
        let Pod { name, spec } = pod.for_the_scheduler();
        let labels = json!({"app": name});
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}});
        let path = format!("/apis/apps/v1/namespaces/default/{}s", kind.to_lowercase());
        self.api.create(&path, &json!({"metadata": {"name": name}, "spec": spec}));
    }

    pub fn helm(&self, arguments: &str) -> String {
        sh(&format!("HOME=/root /opt/helm {ADMIN} --namespace allocguard --timeout 10m {arguments}"))
    }

    /// `values` are as `--set` takes them.
    pub fn install_or_upgrade(&self, values: &str) {
        let chart = format!("/opt/dist/allocguard-{}.tgz", dist::VERSION);
        let address = API_ADDRESS.map(|variable| format!("env.{variable}")).join(",");
        self.helm(&format!(
            "upgrade --install --create-namespace --disable-openapi-validation allocguard {chart} --set 'minReadySeconds=1,{address}' --set '{values}'"
        ));
    }

    /// `verb` is `apply` or `delete`, and `name` a file of `deploy/kubernetes`.
    pub fn use_manifest(&self, verb: &str, name: &str) {
        let text = std::fs::read_to_string(format!("/opt/deploy/kubernetes/{name}")).unwrap();
        let variables = API_ADDRESS
            .map(|variable| format!("            - {{name: {}\"}}\n", variable.replace('=', ", value: \"")));
        let with_address = format!("          env:\n{}", variables.concat());
        let text = match text.contains("          env:\n") {
            true => text.replace("          env:\n", &with_address),
            false => text.replace("          args:", &(with_address + "          args:")),
        };
        std::fs::write("/tmp/manifest.yaml", text).unwrap();
        let flag = if verb == "delete" { "--wait=false" } else { "--validate=strict" };
        self.api.kubectl(&format!("{verb} {flag} -f /tmp/manifest.yaml"));
    }

    pub fn agent_pods(&self) -> Vec<Value> {
        let pods = self.api.read("/api/v1/namespaces/allocguard/pods?labelSelector=allocguard/pool");
        pods["items"].as_array().cloned().unwrap_or_default()
    }

    /// Waits until one pod is left, which is ready and has another name than `earlier`.
    pub fn ready_pod(&self, earlier: &Value) -> Value {
        wait_for("the agent's pod to be ready", || {
            std::thread::sleep(std::time::Duration::from_secs(1));
            let [pod] = <[Value; 1]>::try_from(self.agent_pods()).ok()?;
            let is_new = pod["metadata"]["name"] != earlier["metadata"]["name"];
            (is_new && pod["status"]["containerStatuses"][0]["ready"] == true).then_some(pod)
        })
    }

    pub fn kubectl_on(&self, pod: &Value, verb: &str, rest: &str) -> String {
        self.api.kubectl(&format!("--namespace allocguard {verb} {} {rest}", pod["metadata"]["name"]))
    }
}
