//! The node guest with Nomad: a real server, a real client and Docker, with ACLs on.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::{Agent, Cgroup, Record, is_v1, sh, try_sh, wait_for, wait_until};

const SERVER: &str = "127.0.0.1:5646";
const MANAGEMENT_TOKEN: &str = "00000000-0000-4000-8000-000000000000";
const SECOND: u64 = 1_000_000_000;
const SLEEP: &str = "exec /bin/busybox sleep inf";

/// A job with one group, `g`. Each method that changes a task changes the last one.
pub struct Job {
    id: String,
    namespace: &'static str,
    tasks: Vec<Value>,
}

impl Job {
    /// With one task, `main`, that sleeps.
    pub fn new(id: &str, driver: &str) -> Self {
        Self { id: id.to_owned(), namespace: "default", tasks: Vec::new() }.and("main", driver)
    }

    pub fn and(mut self, task: &str, driver: &str) -> Self {
        let mut config = json!({"command": "/bin/busybox"});
        if driver == "docker" {
            config = json!({"command": "/bin/busybox", "image": "lab.test/busybox:1", "network_mode": "host",
                "volumes": ["/usr/local/bin:/usr/local/bin"]});
        }
        self.tasks.push(json!({
            "Name": task, "Driver": driver, "Config": config, "KillTimeout": SECOND, "LogConfig": {"Disabled": true},
            "Resources": {"CPU": 20, "MemoryMB": 64},
        }));
        self.running(SLEEP).run_by("nobody", "65534")
    }

    /// Neither the image nor the chroot has a list of users, which only a new Nomad does without.
    fn run_by(self, name: &str, id: &str) -> Self {
        match self.tasks.last().unwrap()["Driver"] == "exec" {
            true => self.with("User", json!(if Nomad::is_old() { id } else { name })),
            false => self,
        }
    }

    /// `path` has dots between its keys.
    pub fn with(mut self, path: &str, value: Value) -> Self {
        *path.split('.').fold(self.tasks.last_mut().unwrap(), |above, key| &mut above[key]) = value;
        self
    }

    pub fn running(self, script: &str) -> Self {
        self.with("Config.args", json!(["sh", "-c", script]))
    }

    pub fn cores(self, count: u32) -> Self {
        self.with("Resources", json!({"Cores": count, "MemoryMB": 64}))
    }

    pub fn device(self, kind: &str) -> Self {
        self.with("Resources.Devices", json!([{"Name": format!("lab/{kind}"), "Count": 1}]))
    }

    pub fn lifecycle(self, hook: &str, sidecar: bool) -> Self {
        self.with("Lifecycle", json!({"Hook": hook, "Sidecar": sidecar}))
    }

    /// A CSI node plugin, which runs after `preamble`.
    pub fn csi(self, preamble: &str, arguments: &str) -> Self {
        self.running(&format!("{preamble} exec /usr/local/bin/csi-plugin {arguments}"))
            .run_by("root", "0")
            .with("CSIPluginConfig", json!({"ID": "lab", "Type": "node", "HealthTimeout": 600 * SECOND}))
    }

    pub fn in_namespace(self, namespace: &'static str) -> Self {
        Nomad::send("PUT", "namespace", &json!({"Name": namespace}));
        Self { namespace, ..self }
    }

    pub fn submit(&self) -> &Self {
        self.submit_with_priority(50)
    }

    /// Submits a change for which no task is restarted.
    pub fn update_in_place(&self) {
        self.submit_with_priority(60);
        wait_until("the update", || self.allocation().text("JobVersion") != "0");
    }

    fn submit_with_priority(&self, priority: u32) -> &Self {
        let restarts =
            json!({"Attempts": 100, "Delay": 2 * SECOND, "Interval": 1800 * SECOND, "Mode": "fail"});
        let quickly = json!({"MaxParallel": 1, "MinHealthyTime": 1, "HealthCheck": "task_states"});
        let group = json!({"Name": "g", "Tasks": self.tasks, "RestartPolicy": restarts, "Update": quickly,
            "EphemeralDisk": {"SizeMB": 150}});
        let job = json!({"ID": self.id, "Namespace": self.namespace, "Priority": priority, "Datacenters": ["dc1"], "TaskGroups": [group]});
        Nomad::send("PUT", "jobs", &json!({"Job": job}));
        self
    }

    pub fn submit_all(jobs: &[Self]) {
        for job in jobs {
            job.submit();
        }
    }

    pub fn start(&self) -> Task {
        self.submit().task("main")
    }

    /// The one that is to run, once there is one.
    pub fn allocation(&self) -> Record {
        wait_for(&format!("job {} to be placed", self.id), || {
            let all = Nomad::get(&format!(
                "job/{}/allocations?namespace={}&resources=true",
                self.id, self.namespace
            ));
            let mut all = all.as_array()?.iter().cloned().map(Record);
            all.find(|one| one.text("DesiredStatus") == "run" && one.text("ClientStatus") != "complete")
        })
    }

    /// Waits until both the node and the record have it running.
    pub fn task(&self, name: &str) -> Task {
        wait_for(&format!("task {name} of job {} to run", self.id), || {
            let record = self.allocation();
            assert_ne!(record.text("ClientStatus"), "failed", "{}", record.text("TaskStates"));
            let is_running = record.text(&format!("TaskStates.{name}.State")) == "running";
            Task::find(format!("{}/{}/g/{name}", self.namespace, self.id), record.text("ID"), name)
                .filter(|_| is_running)
        })
    }

    pub fn stop(&self) {
        let id = self.allocation().text("ID");
        Nomad::send("DELETE", &format!("job/{}?namespace={}", self.id, self.namespace), &Value::Null);
        wait_until("the allocation to end", || {
            Nomad::get(&format!("allocation/{id}?namespace={}", self.namespace))["ClientStatus"] == "complete"
        });
    }
}

pub struct Task {
    /// As records name it.
    pub name: String,
    pub allocation: String,
    pub pid: u32,
    /// The one that its process is really in.
    pub cgroup: Cgroup,
}

impl Task {
    fn find(name: String, allocation: String, task: &str) -> Option<Self> {
        let marks = [format!("NOMAD_ALLOC_ID={allocation}\0"), format!("NOMAD_TASK_NAME={task}\0")];
        let read = |pid: u32, file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let pids = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let pid = pids
            .filter(|pid| ["busybox\n", "csi-plugin\n"].contains(&&*read(*pid, "comm")))
            .find(|pid| marks.iter().all(|mark| read(*pid, "environ").contains(mark)))?;
        let memberships = read(pid, "cgroup");
        let path =
            memberships.lines().find_map(|line| line.split_once(if is_v1() { ":cpuset:" } else { "0::" }))?.1;
        Some(Self {
            name: format!("{name}/{}", &allocation[..8]),
            cgroup: Cgroup::existing(path),
            allocation,
            pid,
        })
    }

    /// Its reserved cores, by the record.
    pub fn cores(&self) -> String {
        let task = self.name.rsplit('/').nth(1).unwrap();
        let allocation = Nomad::get(&format!("allocation/{}", self.allocation));
        let cores = &allocation["AllocatedResources"]["Tasks"][task]["Cpu"]["ReservedCores"];
        cores.to_string().trim_matches(['[', ']']).to_owned()
    }

    pub fn device_id(&self) -> String {
        let allocation = Nomad::get(&format!("allocation/{}", self.allocation));
        allocation["AllocatedResources"]["Tasks"]["main"]["Devices"][0]["DeviceIDs"][0]
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub fn kill(&self) {
        sh(&format!("kill -9 {}", self.pid));
        wait_until("the task to end", || fs::read_link(format!("/proc/{}/exe", self.pid)).is_err());
    }

    pub fn wait_until_healthy(&self) {
        wait_until("Nomad to reach the plugin", || {
            Nomad::get(&format!("allocation/{}", self.allocation))
                .to_string()
                .contains("Plugin became healthy")
        });
    }
}

pub struct Nomad;

impl Nomad {
    pub const TOKEN_FILE: &str = "/etc/allocguard-token";
    pub const AGENT: &str = "--nomad-token-file /etc/allocguard-token";
    pub const LEAST_POLICY: &str = include_str!("../../../deploy/nomad/policy.hcl");

    fn ask(method: &str, path: &str, body: &Value) -> Result<Value, String> {
        let (body, mut reply) =
            (if body.is_null() { String::new() } else { body.to_string() }, String::new());
        let head = format!("X-Nomad-Token: {MANAGEMENT_TOKEN}\r\nContent-Length: {}", body.len());
        let request = format!("{method} /v1/{path} HTTP/1.0\r\n{head}\r\n\r\n{body}");
        TcpStream::connect(SERVER)
            .and_then(|mut server| {
                server.write_all(request.as_bytes()).and_then(|()| server.read_to_string(&mut reply))
            })
            .map_err(|error| error.to_string())?;
        match reply.split_once("\r\n\r\n") {
            Some((head, body)) if head.contains(" 200 ") => {
                Ok(serde_json::from_str(body).unwrap_or_default())
            }
            _ => Err(reply),
        }
    }

    #[track_caller]
    pub fn send(method: &str, path: &str, body: &Value) -> Value {
        Self::ask(method, path, body).unwrap()
    }

    #[track_caller]
    pub fn get(path: &str) -> Value {
        Self::send("GET", path, &Value::Null)
    }

    pub fn node_id() -> String {
        fs::read_to_string("/var/lib/nomad/client/client-id").unwrap()
    }

    pub fn is_old() -> bool {
        fs::read_to_string("/proc/cmdline").unwrap().contains("lab.nomad=1.6")
    }

    pub fn set_policy(rules: &str) {
        Self::send("PUT", "acl/policy/allocguard", &json!({"Name": "allocguard", "Rules": rules}));
    }

    /// Makes a token with the documented policy, and puts its secret into [`Self::TOKEN_FILE`].
    pub fn issue_token() -> Record {
        Self::set_policy(Self::LEAST_POLICY);
        let token =
            Record(Self::send("PUT", "acl/token", &json!({"Type": "client", "Policies": ["allocguard"]})));
        super::replace_file(Self::TOKEN_FILE, &(token.text("SecretID") + "\n"));
        token
    }

    pub fn agent(arguments: &str) -> Agent {
        if !fs::exists(Self::TOKEN_FILE).unwrap() {
            Self::issue_token();
        }
        Agent::start(&format!("{} {arguments}", Self::AGENT))
    }

    /// `role` is `server` or `client`. Tasks go on running.
    pub fn stop(role: &str) {
        sh(&format!("systemctl stop nomad@{role}"));
    }

    pub fn start(role: &str) {
        sh(&format!("systemctl start nomad@{role}"));
        let is_started = format!(
            "journalctl _SYSTEMD_INVOCATION_ID=$(systemctl show --value -p InvocationID nomad@{role}) | grep -q -e 'registration complete' -e 'leadership acquired'"
        );
        wait_until("Nomad to start", || try_sh(&is_started).code == 0);
    }

    pub fn restart_client() {
        Self::stop("client");
        Self::start("client");
    }

    /// The cgroup that places this shared task, and its name in records.
    pub fn pool_of(task: &Task) -> (Cgroup, String) {
        match task.cgroup.path.rsplit_once('/').unwrap().0 {
            _ if is_v1() => (Cgroup::existing(&task.cgroup.path), task.cgroup.path[1..].to_owned()),
            above if above.ends_with("share.slice") => (Cgroup::existing(above), above[1..].to_owned()),
            _ => (Cgroup::existing(&task.cgroup.path), task.name.clone()),
        }
    }
}
