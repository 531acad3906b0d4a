//! An allocation, cut down to what allocguard reads. The whole has its job, and with that the job's secrets.

use std::collections::BTreeMap;

use allocguard_core::model::CpuSet;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::or_default;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Whole")]
pub struct Allocation {
    pub id: String,
    pub namespace: String,
    pub job: String,
    pub group: String,
    pub desired_status: String,
    pub client_status: String,
    pub tasks: Vec<Task>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Task {
    pub name: String,
    pub driver: String,
    /// `pending`, `running` or `dead`.
    pub state: String,
    /// `prestart`, `poststart` or `poststop`.
    pub lifecycle: Option<String>,
    pub is_sidecar: bool,
    pub cores: CpuSet,
    pub devices: Vec<Devices>,
    pub csi_plugin: Option<CsiPlugin>,
    /// The job asks its driver for device nodes, beside those of device plugins.
    #[serde(skip)]
    pub has_own_devices: bool,
    /// The job's own `CSI_ENDPOINT`.
    #[serde(skip)]
    pub csi_endpoint: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all(deserialize = "PascalCase"))]
pub struct Devices {
    pub vendor: String,
    pub r#type: String,
    pub name: String,
    #[serde(rename(deserialize = "DeviceIDs"), deserialize_with = "or_default")]
    pub ids: Vec<String>,
}

impl Devices {
    pub fn resource(&self) -> String {
        format!("{}/{}/{}", self.vendor, self.r#type, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all(deserialize = "PascalCase"))]
pub struct CsiPlugin {
    #[serde(rename(deserialize = "ID"))]
    pub id: String,
    pub r#type: String,
    pub mount_dir: String,
    pub stage_publish_base_dir: String,
}

impl Allocation {
    /// It holds what it was given until its client says that it has ended, or the servers give it up.
    pub fn is_live(&self) -> bool {
        !["complete", "failed", "lost"].contains(&&*self.client_status)
    }

    pub fn is_leaving(&self) -> bool {
        ["stop", "evict"].contains(&&*self.desired_status)
    }

    pub fn task(&self, name: &str) -> Option<&Task> {
        self.tasks.iter().find(|task| task.name == name)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Whole {
    #[serde(rename = "ID")]
    id: String,
    namespace: Option<String>,
    #[serde(rename = "JobID")]
    job_id: String,
    task_group: String,
    desired_status: Option<String>,
    client_status: String,
    job: Option<Job>,
    allocated_resources: Option<Resources>,
    task_states: Option<BTreeMap<String, Option<TaskState>>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Job {
    task_groups: Option<Vec<Group>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Group {
    name: String,
    tasks: Option<Vec<Spec>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Spec {
    name: String,
    driver: Option<String>,
    config: Option<Config>,
    env: Option<Env>,
    lifecycle: Option<Lifecycle>,
    #[serde(rename = "CSIPluginConfig")]
    csi_plugin: Option<CsiPlugin>,
}

#[derive(Deserialize)]
struct Config {
    devices: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Env {
    #[serde(rename = "CSI_ENDPOINT")]
    csi_endpoint: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Lifecycle {
    hook: String,
    sidecar: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Resources {
    tasks: Option<BTreeMap<String, Option<Given>>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Given {
    cpu: Option<Cpu>,
    devices: Option<Vec<Devices>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Cpu {
    reserved_cores: Option<Vec<u64>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaskState {
    state: Option<String>,
}

impl TryFrom<Whole> for Allocation {
    type Error = String;

    fn try_from(whole: Whole) -> Result<Self, String> {
        let groups = whole.job.unwrap_or_default().task_groups.unwrap_or_default();
        let own = groups.into_iter().find(|group| group.name == whole.task_group);
        let mut specs = own.and_then(|group| group.tasks).unwrap_or_default();
        let mut given = whole.allocated_resources.unwrap_or_default().tasks.unwrap_or_default();
        for name in given.keys() {
            if specs.iter().all(|spec| spec.name != *name) {
                specs.push(Spec { name: name.clone(), ..Spec::default() });
            }
        }
        let mut states = whole.task_states.unwrap_or_default();
        let task = |spec: Spec| {
            let Given { cpu, devices } = given.remove(&spec.name).flatten().unwrap_or_default();
            let cores = CpuSet::from_members(cpu.and_then(|cpu| cpu.reserved_cores).unwrap_or_default());
            let state = states.remove(&spec.name).flatten().and_then(|known| known.state);
            Ok(Task {
                cores: cores.map_err(|error| format!("the cores of allocation {}: {error}", whole.id))?,
                devices: devices.unwrap_or_default(),
                state: state.unwrap_or_else(|| "pending".to_owned()),
                is_sidecar: spec.lifecycle.as_ref().is_some_and(|lifecycle| lifecycle.sidecar),
                lifecycle: spec.lifecycle.map(|lifecycle| lifecycle.hook),
                has_own_devices: spec.config.is_some_and(|config| config.devices.is_some()),
                csi_endpoint: spec.env.and_then(|env| env.csi_endpoint),
                csi_plugin: spec.csi_plugin,
                driver: spec.driver.unwrap_or_default(),
                name: spec.name,
            })
        };
        Ok(Self {
            tasks: specs.into_iter().map(task).collect::<Result<_, String>>()?,
            id: whole.id,
            namespace: whole.namespace.unwrap_or_else(|| "default".to_owned()),
            job: whole.job_id,
            group: whole.task_group,
            desired_status: whole.desired_status.unwrap_or_else(|| "run".to_owned()),
            client_status: whole.client_status,
        })
    }
}
