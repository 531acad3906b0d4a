//! Stands in for the plugins that place containers through NRI. It keeps their records, and saves those when they do.
//! CPU 0 is reserved.
//!
//! - `dra` is the DRA driver for CPUs, with CPUs 2 and 3 as its devices.
//! - `topology-aware` and `balloons` give a CPU and memory node 1 to each container that asks for one whole CPU.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, thread};

use allocguard_core::model::CpuSet;
use allocguard_tests::dra_plugin::{self, Driver};
use allocguard_tests::harness::{NRI_SOCKET, replace_file};
use allocguard_tests::nri_plugin::{
    CREATE_CONTAINER_EVENT, STOP_CONTAINER_EVENT, field, serve, subscription,
};
use prost::Message;
use serde_json::{Value, json};

const CACHE: &str = "/var/lib/nri-resource-policy/cache";
const STOPPED: i32 = 4;
const SHARES_PER_CPU: u64 = 1024;

/// Of `Synchronize`, and with one of each, of the calls about one container.
#[derive(Message)]
struct Call {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<Pod>,
    #[prost(message, repeated, tag = "2")]
    containers: Vec<Container>,
}

#[derive(Message)]
struct Pod {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(btree_map = "string, string", tag = "6")]
    annotations: BTreeMap<String, String>,
}

#[derive(Message)]
struct Container {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    pod: String,
    #[prost(int32, tag = "4")]
    state: i32,
    #[prost(string, repeated, tag = "8")]
    variables: Vec<String>,
    #[prost(message, optional, tag = "11")]
    linux: Option<Linux>,
}

#[derive(Message)]
struct Linux {
    #[prost(message, optional, tag = "3")]
    resources: Option<Resources>,
}

#[derive(Message)]
struct Resources {
    #[prost(message, optional, tag = "2")]
    cpu: Option<Cpu>,
}

#[derive(Message)]
struct Cpu {
    #[prost(message, optional, tag = "1")]
    shares: Option<u64>,
}

struct CpuDriver;

fn spec_of(claim_uid: &str) -> String {
    format!("/var/run/cdi/dra.k8s.io-cpu_claim-{claim_uid}.json")
}

impl Driver for CpuDriver {
    const NAME: &str = "dra.cpu";
    const DEVICES: [&str; 2] = ["cpu2", "cpu3"];

    fn prepare(claim_uid: &str, devices: &[&str]) -> Vec<String> {
        let variable = format!("DRA_CPUSET_{claim_uid}={}", devices.join(",").replace("cpu", ""));
        let device = json!({"name": format!("claim-{claim_uid}"), "containerEdits": {"env": [variable]}});
        let spec = json!({"cdiVersion": "0.8.0", "kind": "dra.k8s.io/cpu", "devices": [device]});
        replace_file(&spec_of(claim_uid), &spec.to_string());
        vec![format!("dra.k8s.io/cpu=claim-{claim_uid}"); devices.len()]
    }

    fn unprepare(claim_uid: &str) {
        let _ = fs::remove_file(spec_of(claim_uid));
    }
}

struct Placed {
    pod: String,
    own: Option<CpuSet>,
    /// What the runtime was last told.
    cpus: CpuSet,
}

struct Placer {
    kind: String,
    annotations: BTreeMap<String, BTreeMap<String, String>>,
    containers: BTreeMap<String, Placed>,
}

impl Placer {
    fn pool(&self) -> CpuSet {
        &"1-3".parse::<CpuSet>().unwrap()
            - &CpuSet::union_of(self.containers.values().flat_map(|one| &one.own))
    }

    fn mems(&self, placed: &Placed) -> &'static str {
        match placed.own {
            _ if self.kind == "dra" => "",
            Some(_) => "1",
            None => "0-1",
        }
    }

    /// A policy that starts chooses other CPUs than it has before, as it may.
    fn admit(&mut self, container: Container, is_starting: bool) {
        let claimed = |variable: &String| {
            let (uid, cpus) = variable.strip_prefix("DRA_CPUSET_")?.split_once('=')?;
            fs::exists(spec_of(uid)).unwrap().then(|| cpus.parse().unwrap())
        };
        let shares = container.linux.and_then(|linux| linux.resources?.cpu?.shares);
        let own = match &*self.kind {
            "dra" => container.variables.iter().find_map(claimed),
            _ if shares != Some(SHARES_PER_CPU) => None,
            _ if is_starting => self.pool().iter().next().map(CpuSet::only),
            _ => self.pool().last().map(CpuSet::only),
        };
        self.containers.insert(container.id, Placed { pod: container.pod, own, cpus: CpuSet::default() });
    }

    /// Returns the containers that this has moved.
    fn place_all(&mut self) -> Vec<String> {
        let pool = self.pool();
        let is_moved = |placed: &mut Placed| {
            let cpus = placed.own.as_ref().unwrap_or(&pool);
            std::mem::replace(&mut placed.cpus, cpus.clone()) != *cpus
        };
        self.containers.iter_mut().filter_map(|(id, placed)| is_moved(placed).then(|| id.clone())).collect()
    }

    fn save(&self) {
        let container = |placed: &Placed| {
            let cpu = json!({"cpus": placed.cpus.list(), "mems": self.mems(placed)});
            json!({"Ctr": {"pod_sandbox_id": placed.pod, "linux": {"resources": {"cpu": cpu}}}})
        };
        let grant = |placed: &Placed| json!({"Exclusive": placed.own.clone().unwrap_or_default().list(), "Part": 0, "CPUType": 0});
        let each = |entry: &dyn Fn(&Placed) -> Value| {
            Value::from_iter(self.containers.iter().map(|(id, one)| (id, entry(one))))
        };
        let pods = self.annotations.iter().map(|(id, own)| (id, json!({"Pod": {"annotations": own}})));
        let entries = if self.kind == "balloons" {
            json!({})
        } else {
            json!({"allocations": each(&grant).to_string()})
        };
        let cache = json!({"Version": "1", "PolicyName": self.kind, "Pods": Value::from_iter(pods),
            "Containers": each(&container), "PolicyJSON": entries});
        if self.kind != "dra" {
            replace_file(CACHE, &cache.to_string());
        }
    }

    fn resources(&self, id: &str) -> Vec<u8> {
        let placed = &self.containers[id];
        field(2, &[field(6, placed.cpus.list().as_bytes()), field(7, self.mems(placed).as_bytes())].concat())
    }

    fn answer(&mut self, method: &str, payload: &[u8]) -> Vec<u8> {
        if method == "Configure" {
            return subscription(&[CREATE_CONTAINER_EVENT, STOP_CONTAINER_EVENT]);
        }
        let Call { pods, containers } = Call::decode(payload).unwrap_or_default();
        self.annotations.extend(pods.into_iter().map(|pod| (pod.id, pod.annotations)));
        let created = (method == "CreateContainer").then(|| containers[0].id.clone());
        if method == "Synchronize" {
            self.containers.clear();
        }
        for container in containers {
            match method == "StopContainer" || container.state == STOPPED {
                true => drop(self.containers.remove(&container.id)),
                false => self.admit(container, created.is_none()),
            }
        }
        // Topology-aware saves a release before it moves the others, and balloons saves none.
        if method == "StopContainer" && self.kind == "topology-aware" {
            self.save();
        }
        let moved = self.place_all();
        if method != "StopContainer" {
            self.save();
        }
        let reply = |id: &String| match &created {
            Some(new) if new == id => field(1, &field(6, &field(2, &self.resources(id)))),
            _ => {
                let update = [field(1, id.as_bytes()), field(2, &field(1, &self.resources(id)))].concat();
                field(if created.is_some() { 2 } else { 1 }, &update)
            }
        };
        moved.iter().flat_map(reply).collect()
    }
}

fn main() {
    let kind = std::env::args().nth(1).unwrap();
    let name = if kind == "dra" { "00-dra.cpu" } else { "90-resource-manager" };
    fs::create_dir_all(if kind == "dra" { "/var/run/cdi" } else { CACHE.trim_end_matches("cache") }).unwrap();
    if kind == "dra" {
        thread::spawn(dra_plugin::run::<CpuDriver>);
    }
    let mut placer = Placer { kind, annotations: BTreeMap::new(), containers: BTreeMap::new() };
    loop {
        let _ = UnixStream::connect(NRI_SOCKET)
            .and_then(|socket| serve(socket, name, |method, payload| placer.answer(method, payload)));
        thread::sleep(Duration::from_millis(500));
    }
}
