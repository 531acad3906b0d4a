//! The node guest: a real kubelet, containerd and systemd, with static pods.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::{Cgroup, Ran, is_v1, make_devices, replace_file, sh, try_sh, wait_for, wait_until};

const BUNDLES: &str = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";
const PLUGINS: &str = "/var/lib/kubelet/device-plugins";
const REBOOTS: &str = "/var/lib/reboots";

/// A static pod with one container, `main`, that sleeps.
pub struct Pod {
    pub(super) name: String,
    pub(super) spec: Value,
}

impl Pod {
    pub fn shared(name: &str) -> Self {
        let spec = json!({"hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": [Self::container("main", "exec sleep inf", None)]});
        Self { name: name.to_owned(), spec }
    }

    pub fn exclusive(name: &str, cpus: u32) -> Self {
        Self::shared(name).with("resources", json!({"limits": {"cpu": cpus, "memory": "64Mi"}}))
    }

    fn container(name: &str, script: &str, cpus: Option<&str>) -> Value {
        let limits = cpus.map_or(json!({}), |cpus| json!({"cpu": cpus, "memory": "64Mi"}));
        json!({"name": name, "image": "lab.test/busybox:1", "command": ["sh", "-c", script], "resources": {"limits": limits}})
    }

    /// Sets a field of the container.
    pub fn with(mut self, field: &str, value: Value) -> Self {
        self.spec["containers"][0][field] = value;
        self
    }

    pub fn running(self, script: &str) -> Self {
        self.with("command", json!(["sh", "-c", script]))
    }

    /// It has one CPU alone, and polls on it.
    pub fn polling(name: &str) -> Self {
        Self::exclusive(name, 1).running(&format!("({}) & exec sleep inf", super::SPIN))
    }

    /// It is killed only after this many seconds, since its process ignores the request to end.
    pub fn lingering(mut self, seconds: u32) -> Self {
        self.spec["terminationGracePeriodSeconds"] = json!(seconds);
        self
    }

    pub fn privileged(self) -> Self {
        self.with("securityContext", json!({"privileged": true}))
    }

    pub fn with_device(self) -> Self {
        self.with_resource("accel")
    }

    pub fn with_resource(self, kind: &str) -> Self {
        self.asking_for(&format!("lab.test/{kind}"))
    }

    pub fn asking_for(mut self, resource: &str) -> Self {
        self.spec["containers"][0]["resources"]["limits"][resource] = json!(1);
        self
    }

    /// Sets a field of the pod's spec.
    pub fn having(mut self, field: &str, value: Value) -> Self {
        self.spec[field] = value;
        self
    }

    /// The node never becomes ready, since it has no network plugin.
    pub fn for_the_scheduler(self) -> Self {
        self.having("tolerations", json!([{"operator": "Exists"}]))
    }

    /// An init container with one CPU, which `main` reuses, and a sidecar with a share of the pool.
    pub fn with_helpers(mut self, sidecar: bool) -> Self {
        let mut helpers = vec![Self::container("init", "true", Some("1"))];
        if sidecar {
            helpers.push(Self::container("sidecar", "exec sleep inf", Some("100m")));
            helpers[1]["restartPolicy"] = json!("Always");
        }
        self.spec["initContainers"] = helpers.into();
        self
    }

    /// Adds shared containers, `c0` and on.
    pub fn with_containers(mut self, count: usize) -> Self {
        let more = (0..count).map(|number| Self::container(&format!("c{number}"), "exec sleep inf", None));
        self.spec["containers"].as_array_mut().unwrap().extend(more);
        self
    }

    /// Mounts these host folders at the same paths, and the root at `/host`.
    pub fn mounting(mut self, folders: &[&str]) -> Self {
        let named = || folders.iter().enumerate().map(|(index, path)| (format!("v{index}"), path));
        self.spec["volumes"] =
            named().map(|(name, path)| json!({"name": name, "hostPath": {"path": path}})).collect();
        self.with(
            "volumeMounts",
            named().map(|(name, path)| json!({"name": name, "mountPath": if *path == "/" { "/host" } else { path }})).collect(),
        )
    }

    pub fn submit(&self) {
        let manifest =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": self.name}, "spec": self.spec});
        replace_file(&format!("/etc/kubernetes/manifests/{}.json", self.name), &manifest.to_string());
    }

    pub fn start(&self) -> Container {
        self.submit();
        Container::wait_for(&self.name)
    }
}

/// A pod's running `main` container.
pub struct Container {
    /// As the API names it.
    pub(super) pod: String,
    pub id: String,
    pub pid: u32,
    /// Where its process is, which under crun is inside `scope`.
    pub cgroup: Cgroup,
    pub scope: Cgroup,
}

impl Container {
    pub fn wait_for(pod: &str) -> Self {
        wait_for(&format!("pod {pod} to run"), || Self::find(pod))
    }

    pub fn find(pod: &str) -> Option<Self> {
        Self::find_named(pod, "main")
    }

    /// The one of a DaemonSet or a Deployment of this name.
    pub fn wait_for_one_of(controller: &str) -> Self {
        wait_for(&format!("a pod of {controller} to run"), || {
            Self::find_by(&format!("{controller}-"), "main")
        })
    }

    pub fn find_named(pod: &str, container: &str) -> Option<Self> {
        Self::find_by(&format!(r#"{pod}-lab""#), container)
    }

    fn find_by(start_of_pod: &str, container: &str) -> Option<Self> {
        fs::read_dir(BUNDLES).ok()?.flatten().find_map(|bundle| {
            let config = fs::read_to_string(bundle.path().join("config.json")).ok()?;
            let named = |start: &str| config.find(&format!(r#"sandbox-name":"{start}"#));
            let rest = &config[named(start_of_pod)
                .filter(|_| config.contains(&format!(r#"container-name":"{container}""#)))?..];
            let pod = rest.split('"').nth(2)?;
            let pid: u32 = fs::read_to_string(bundle.path().join("init.pid")).ok()?.parse().ok()?;
            fs::read_to_string(format!("/proc/{pid}/comm"))
                .ok()
                .filter(|name| ["sleep\n", "device-plugin\n", "csi-plugin\n"].contains(&name.as_str()))?;
            let memberships = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
            let path = memberships
                .lines()
                .find_map(|line| line.split_once(if is_v1() { ":cpuset:" } else { "0::" }))?
                .1;
            let [cgroup, scope] =
                [path, path.strip_suffix("/container").unwrap_or(path)].map(Cgroup::existing);
            Some(Self { pod: pod.to_owned(), id: bundle.file_name().into_string().ok()?, pid, cgroup, scope })
        })
    }

    /// As records name it. The kubelet adds the node's name to a static pod's.
    pub fn name(&self) -> String {
        format!("default/{}/main", self.pod)
    }

    fn again(&self) -> Option<Self> {
        Self::find_by(&format!(r#"{}""#, self.pod), "main")
    }

    /// Where its process can run, by the scheduler's word.
    pub fn affinity(&self) -> String {
        super::affinity(self.pid)
    }

    #[track_caller]
    pub fn wait_for_cpus(&self, cpus: &str) {
        wait_until(&format!("{} to run on CPUs {cpus}", self.name()), || self.affinity() == cpus);
    }

    /// Makes the call that `crictl update --cpuset-cpus` makes. Returns whether it succeeded.
    pub fn update_as_crictl(&self, cpus: &str) -> bool {
        crate::grpc::update_container("/run/containerd/containerd.sock", &self.id, cpus).is_ok()
    }

    pub fn unit(&self) -> &str {
        self.scope.path.rsplit('/').next().unwrap()
    }

    /// Older systemd applies a scope's stored values at each reload, and newer only when one of them changes.
    pub fn reload_unit(&self, new_weight: u32) {
        sh(&format!(
            "systemctl daemon-reload && systemctl set-property --runtime {} CPUWeight={new_weight}",
            self.unit()
        ));
    }

    /// The kubelet updates each new shared container once, which makes the runtime apply all of its settings again.
    pub fn wait_for_first_update(&self) {
        let search = format!(
            "journalctl --unit containerd | grep -q 'UpdateContainerResources for.*{}.*successfully'",
            self.id
        );
        wait_until("the kubelet's first update", || try_sh(&search).code == 0);
    }

    pub fn exec(&self, command: &str) -> Ran {
        static EXECS: AtomicU32 = AtomicU32::new(0);
        let exec = EXECS.fetch_add(1, Ordering::Relaxed);
        try_sh(&format!("ctr --namespace k8s.io task exec --exec-id e{exec} {} {command}", self.id))
    }

    pub fn open_device(&self, path: &str) -> Ran {
        self.exec(&format!("dd if={path} count=0"))
    }

    /// The host's node for the device that this container was given.
    pub fn host_device(&self) -> String {
        let minor: u32 = sh(&format!("stat -c %Lr /proc/{}/root/dev/accel", self.pid)).parse().unwrap();
        format!("/dev/lab/accel{}", minor - 60)
    }

    /// Kills it, and returns what the kubelet starts in its place.
    pub fn crash(self) -> Self {
        sh(&format!("kill -9 {}", self.pid));
        wait_for("the container to restart", || self.again().filter(|new| new.id != self.id))
    }

    /// Kills all of its pod's processes, the sandbox's first.
    pub fn kill_pod(&self) {
        let pod = self.scope.directory().parent().unwrap().display().to_string();
        try_sh(&format!("kill -9 $(find {pod} -name cgroup.procs | xargs cat | sort -n)"));
        wait_until("the container to end", || self.again().is_none_or(|found| found.id != self.id));
    }

    pub fn delete(self) {
        fs::remove_file(format!("/etc/kubernetes/manifests/{}.json", self.pod.trim_end_matches("-lab")))
            .unwrap();
        wait_until("the container to go", || !self.cgroup.directory().exists());
        // Kubelet 1.23 keeps the CPUs of the pod that it admitted last, until it admits another.
        if Node::is_old() {
            Pod::shared("after").with("env", json!([{"name": "AFTER", "value": self.id}])).submit();
        }
    }
}

pub struct Node;

impl Node {
    pub const CONFIG: &str = "/etc/kubernetes/kubelet.yaml";

    /// Returns whether the kubelet came up, as opposed to ending.
    pub fn try_restart() -> bool {
        sh(&format!(
            "systemctl stop kubelet; systemctl reset-failed; rm -f {PLUGINS}/kubelet.sock; systemctl start kubelet"
        ));
        wait_for("the kubelet to come up or end", || {
            let is_up = fs::exists(format!("{PLUGINS}/kubelet.sock")).unwrap();
            let has_ended =
                sh("systemctl show kubelet -p NRestarts -p SubState") != "NRestarts=0\nSubState=running";
            (is_up || has_ended).then_some(is_up)
        })
    }

    /// Adds these lines to the kubelet's file, in which the last of a repeated key counts.
    pub fn configure(lines: &str) {
        replace_file(Self::CONFIG, &format!("{}{lines}\n", fs::read_to_string(Self::CONFIG).unwrap()));
    }

    pub fn leave_cpus_alone() {
        sh(&format!(
            "sed -i 's/Policy: static/Policy: none/' {} && rm /var/lib/kubelet/cpu_manager_state",
            Self::CONFIG
        ));
        assert!(Self::try_restart());
    }

    /// Starts the device plugin, as a pod, and waits until the kubelet has its devices.
    pub fn start_device_plugin() -> Container {
        make_devices();
        let pod = Pod::shared("plugin").privileged().running("exec /usr/local/bin/device-plugin accel");
        let plugin = pod.mounting(&[PLUGINS, "/usr/local/bin"]).start();
        wait_until("the plugin to register", || Self::checkpoint().contains("accel1"));
        plugin
    }

    fn checkpoint() -> String {
        fs::read_to_string(format!("{PLUGINS}/kubelet_internal_checkpoint")).unwrap_or_default()
    }

    /// Runs `device-plugin` on the host, and waits until the kubelet has saved its list anew.
    pub fn run_plugin(arguments: &str) {
        let kind = arguments.split(' ').next().unwrap();
        let command =
            format!("systemd-run --collect --unit plugin-{kind} /usr/local/bin/device-plugin {arguments}");
        Self::register_by(&command, kind);
    }

    /// Returns once the plugin is back. Until then the kubelet would turn away a pod with a device.
    pub fn restart_under_plugin() {
        sh("systemctl stop kubelet && systemctl restart containerd");
        Self::register_by("systemctl start kubelet", "accel");
    }

    fn register_by(command: &str, kind: &str) {
        let saved = || {
            fs::metadata(format!("{PLUGINS}/kubelet_internal_checkpoint"))
                .and_then(|file| file.modified())
                .ok()
        };
        let before = saved();
        sh(command);
        wait_until("the plugin to register", || {
            saved() != before && Self::checkpoint().contains(&format!("{kind}1"))
        });
    }

    pub fn stop_plugin(kind: &str) {
        sh(&format!("systemctl stop plugin-{kind}"));
    }

    /// Makes the nodes in `/dev/lab`, now and at each boot.
    pub fn install_devices() {
        make_devices();
        let nodes = "d /dev/lab\nc /dev/lab/accel0 0600 - - - 4:60\nc /dev/lab/accel1 0600 - - - 4:61\n";
        fs::write("/etc/tmpfiles.d/lab.conf", nodes).unwrap();
    }

    /// How often [`Self::reboot`] has been called.
    pub fn reboots() -> usize {
        fs::read(REBOOTS).map_or(0, |marks| marks.len())
    }

    /// When the scenario returns, the guest is reset as by a power cut, and the scenario runs again.
    pub fn reboot() {
        fs::write(REBOOTS, ".".repeat(Self::reboots() + 1)).unwrap();
        sh(
            "cd /etc/systemd/system; [ ! -e kubelet.service ] || ln -sf ../kubelet.service multi-user.target.wants/",
        );
        println!("@@reboot");
    }

    /// Until then, a shared container may rightly be given an earlier pool. A kubelet that has just started lists
    /// no pods, as if it had released their CPUs.
    pub fn wait_out_grace() {
        let age =
            |name| fs::metadata(format!("/var/lib/kubelet/{name}")).ok()?.modified().ok()?.elapsed().ok();
        let is_older = |name, seconds| age(name).is_some_and(|age| age.as_secs() > seconds);
        wait_until("the grace to end", || {
            is_older("cpu_manager_state", 30) && is_older("pod-resources/kubelet.sock", 45)
        });
    }

    /// The shared pool, by the kubelet's checkpoint.
    pub fn pool() -> String {
        let state: Value =
            serde_json::from_str(&fs::read_to_string("/var/lib/kubelet/cpu_manager_state").unwrap()).unwrap();
        state["defaultCpuSet"].as_str().unwrap().to_owned()
    }

    /// Whether it runs kubelet 1.23, which has no sidecars either.
    pub fn is_old() -> bool {
        fs::read_to_string("/proc/cmdline").unwrap().contains("lab.kubelet=1.23")
    }

    /// Waits until the kubelet's own update has reached this container.
    pub fn wait_for_pool(container: &Container, agent: &super::Agent) {
        let pool = Self::pool();
        let write =
            [("event", "cpuset-write"), ("workload.container_id", &container.id), ("observed", &pool)];
        wait_until("the kubelet's update", || {
            agent
                .all(&write[..2])
                .iter()
                .rfind(|last| last.text("file") == "cpuset.cpus")
                .is_some_and(|last| last.matches(&write))
        });
    }
}
