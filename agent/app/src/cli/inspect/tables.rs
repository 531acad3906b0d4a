//! Each kind of file, for people.

use allocguard_core::model::Setting;

use super::kubelet::start::{Start, Verdict};
use super::kubelet::{Configuration, Extent};
use super::nomad::Saved;
use super::{Content, Report};
use crate::authorities::cdi::Spec;
use crate::authorities::file::LedgerFile;
use crate::authorities::koordinator::Allocation;
use crate::authorities::kubelet::checkpoint::{
    Checkpoint, Checksum, CpuState, DeviceEntry, DeviceState, DraState, MemoryState,
};
use crate::clients::nomad;
use crate::text::joined;
use crate::text::{inert, table, tabulate};

impl Report {
    pub fn text(&self) -> Option<String> {
        let (title, body) = match self.content.as_ref()? {
            Content::Checkpoint(Checkpoint::Cpu(state)) => cpu_text(state),
            Content::Checkpoint(Checkpoint::Memory(state)) => memory_text(state),
            Content::Checkpoint(Checkpoint::Device(state)) => device_text(state),
            Content::Checkpoint(Checkpoint::Dra(state)) => dra_text(state),
            Content::KubeletConfiguration(configuration) => config_text(configuration),
            Content::CdiSpec(spec) => cdi_text(spec),
            Content::KoordinatorPods { pods } => pods_text(pods),
            Content::NomadAllocations { allocations } => allocations_text(allocations),
            Content::NomadNode(node) => node_text(node),
            Content::LedgerFile(file) => ledger_text(file),
        };
        Some(format!("{}\n{body}", inert(&format!("{}: {title}", self.place()))))
    }
}

fn verdict(checksum: Checksum) -> &'static str {
    match checksum {
        Checksum::Valid => "checksum valid",
        Checksum::Unchecked => "no checksum",
        Checksum::Invalid => "checksum WRONG",
    }
}

fn config_text(configuration: &Configuration) -> (String, String) {
    let row = |one: &Setting| {
        [
            one.spelling.clone(),
            one.value.clone(),
            if one.file.is_some() { "the file" } else { "default" }.to_owned(),
        ]
    };
    let Configuration { extent, settings, warnings, start, .. } = configuration;
    let shown = settings.iter().filter(|one| one.file.is_some() || *extent == Extent::Whole);
    let title = match extent {
        Extent::Whole => "kubelet configuration",
        Extent::DropIn => "drop-in of a kubelet configuration; what it leaves out is not known",
        Extent::Part => "part of a kubelet configuration; what it leaves out is not known",
        Extent::Flags => "kubelet flags; what they leave out is not known",
    };
    let warnings = warnings.iter().map(|warning| format!("Warning: {}.", warning.text));
    let remarks = warnings.chain(start.iter().flat_map(start_lines)).map(|line| inert(&line) + "\n");
    (title.to_owned(), tabulate(["KEY", "VALUE", "FROM"], shown.map(row)) + &remarks.collect::<String>())
}

fn start_lines(start: &Start) -> Vec<String> {
    let verdict = match start.verdict {
        Verdict::Starts => "This kubelet would start",
        Verdict::Fails => "This kubelet will not start",
        Verdict::Unknown => "It is not known whether this kubelet would start",
    };
    let with =
        if start.with.is_empty() { String::new() } else { format!(" with {}", start.with.join(" and ")) };
    let reasons = start.reasons.iter().map(|reason| format!("  Reason: {reason}."));
    let assumptions = start.assumptions.iter().map(|assumption| format!("  Assumed: {assumption}."));
    [format!("{verdict}{with}.")].into_iter().chain(reasons).chain(assumptions).collect()
}

fn cpu_text(state: &CpuState) -> (String, String) {
    let pool = ["(shared pool)".to_owned(), String::new(), state.shared_cpus.to_string()];
    let pods =
        state.pod_cpus.iter().map(|(uid, cpus)| [uid.clone(), "(whole pod)".to_owned(), cpus.to_string()]);
    let entries = state.entries.iter().map(|entry| {
        [
            joined(&entry.pod_uid),
            joined(entry.container.iter().chain(&entry.container_id)),
            entry.cpus.to_string(),
        ]
    });
    let title =
        format!("cpu_manager_state v{}, policy {}, {}", state.version, state.policy, verdict(state.checksum));
    (title, tabulate(["POD UID", "CONTAINER", "CPUS"], [pool].into_iter().chain(pods).chain(entries)))
}

fn memory_text(state: &MemoryState) -> (String, String) {
    let rows = state.entries.iter().map(|entry| {
        let bytes = joined(entry.bytes.iter().map(|(kind, bytes)| format!("{kind} {bytes}")));
        [entry.pod_uid.clone(), entry.container.clone(), entry.mems.to_string(), bytes]
    });
    let title = format!(
        "memory_manager_state v{}, policy {}, {}",
        state.version,
        state.policy,
        verdict(state.checksum)
    );
    (title, tabulate(["POD UID", "CONTAINER", "NODES", "BYTES"], rows))
}

fn device_text(state: &DeviceState) -> (String, String) {
    let block = |entry: &DeviceEntry| {
        let response = &entry.response;
        let rows = [
            ("  devices", joined(&entry.device_ids)),
            ("  NUMA nodes", joined(&entry.numa_nodes)),
            (
                "  nodes",
                joined(
                    response
                        .device_nodes
                        .iter()
                        .map(|node| format!("{} ({})", node.host_path, node.permissions)),
                ),
            ),
            ("  CDI", joined(entry.handout().cdi_names)),
            ("  host paths", joined(&entry.host_paths)),
            (
                "  mounts",
                joined(
                    response
                        .mounts
                        .iter()
                        .map(|mount| format!("{} on {}", mount.host_path, mount.container_path)),
                ),
            ),
            ("  env", joined(response.env.iter().map(|(name, value)| format!("{name}={value}")))),
            (
                "  annotations",
                joined(response.annotations.iter().map(|(name, value)| format!("{name}={value}"))),
            ),
        ];
        let rows: Vec<_> = rows
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| vec![name.to_owned(), value])
            .collect();
        inert(&format!("pod {}, container {}: {}", entry.pod_uid, entry.container, entry.resource))
            + "\n"
            + &table(&rows)
    };
    let registered =
        state.registered.iter().map(|(resource, ids)| [resource.clone(), ids.len().to_string(), joined(ids)]);
    let body = state.entries.iter().map(block).collect::<String>()
        + &tabulate(["REGISTERED", "HEALTHY", "IDS"], registered);
    (format!("kubelet_internal_checkpoint, {}", verdict(state.checksum)), body)
}

fn ledger_text(file: &LedgerFile) -> (String, String) {
    let rows = file.workloads.iter().map(|entry| {
        let cpus = entry.cpus.as_ref().map_or_else(|| "(shared)".to_owned(), ToString::to_string);
        [
            entry.name().to_owned(),
            joined(entry.unit.iter().chain(&entry.cgroup)),
            cpus,
            joined(&entry.mems),
            joined(&entry.devices),
        ]
    });
    let pool = file
        .shared_cpus
        .as_ref()
        .map_or_else(|| "all that are not exclusive".to_owned(), ToString::to_string);
    (
        format!("ledger file, shared CPUs {pool}"),
        tabulate(["WORKLOAD", "UNIT OR CGROUP", "CPUS", "NODES", "DEVICES"], rows),
    )
}

fn dra_text(state: &DraState) -> (String, String) {
    let rows = state.claims.iter().flat_map(|claim| {
        claim.devices.iter().map(move |device| {
            [
                format!("{}/{}", claim.namespace, claim.name),
                joined(&claim.pod_uids),
                [&*device.driver, &device.pool, &device.name].join("/").trim_end_matches('/').to_owned(),
                joined(&device.cdi_devices),
                joined(&device.host_paths),
            ]
        })
    });
    (
        format!("dra_manager_state, {}", verdict(state.checksum)),
        tabulate(["CLAIM", "POD UIDS", "DEVICE", "CDI", "HOST PATHS"], rows),
    )
}

fn cdi_text(spec: &Spec) -> (String, String) {
    let rows = spec.devices.iter().map(|device| [device.name.clone(), joined(&device.host_paths)]);
    (format!("CDI spec {}", spec.version), tabulate(["DEVICE", "HOST PATHS"], rows))
}

fn pods_text(pods: &[Allocation]) -> (String, String) {
    let row = |pod: &Allocation| {
        let devices = pod.devices.iter().map(|device| {
            let shares = device.shares.iter().map(|(measure, percent)| format!("{measure} {percent}%"));
            let parts = if device.virtual_functions.is_empty() {
                joined(shares)
            } else {
                joined(&device.virtual_functions)
            };
            format!("{} {} ({parts})", device.r#type, device.minor)
        });
        let name = format!("{}/{}", pod.namespace, pod.name);
        [name, joined(&pod.qos_class), joined(&pod.cpus), joined(&pod.numa_nodes), joined(devices)]
    };
    (
        "Koordinator's allocations".to_owned(),
        tabulate(["POD", "CLASS", "CPUS", "NUMA NODES", "DEVICES"], pods.iter().map(row)),
    )
}

fn allocations_text(allocations: &[Saved]) -> (String, String) {
    let row = |Saved { allocation: one, has_resources }: &Saved, task: &nomad::Task| {
        let if_known = |cell: String| if *has_resources { cell } else { "unknown".to_owned() };
        let sidecar = if task.is_sidecar { " sidecar" } else { "" };
        [
            one.id.clone(),
            [&*one.namespace, &one.job, &one.group, &task.name].join("/"),
            task.driver.clone(),
            format!("{}, {}", one.desired_status, one.client_status),
            joined(task.lifecycle.iter().map(|hook| format!("{hook}{sidecar}"))),
            if_known(task.cores.to_string()),
            if_known(joined(
                task.devices
                    .iter()
                    .map(|devices| format!("{} ({})", devices.resource(), joined(&devices.ids))),
            )),
            joined(task.csi_plugin.iter().map(|plugin| format!("{} {}", plugin.r#type, plugin.id))),
        ]
    };
    let nameless = nomad::Task::default();
    let rows = allocations.iter().flat_map(|one| {
        let tasks = &one.allocation.tasks;
        tasks.iter().chain(tasks.is_empty().then_some(&nameless)).map(move |task| row(one, task))
    });
    let heading = ["ALLOCATION", "TASK", "DRIVER", "STATUS", "LIFECYCLE", "CORES", "DEVICES", "CSI PLUGIN"];
    ("Nomad's allocations".to_owned(), tabulate(heading, rows))
}

fn node_text(node: &nomad::Node) -> (String, String) {
    let row = |one: &nomad::Instance| {
        [one.resource.clone(), one.id.clone(), one.is_healthy.to_string(), joined(&one.pci_bus_id)]
    };
    let cores = if node.cores.is_empty() { "not stated".to_owned() } else { node.cores.to_string() };
    (
        format!("node {} of Nomad {}, reservable cores {cores}", node.id, node.version),
        tabulate(["DEVICE", "ID", "HEALTHY", "PCI BUS"], node.devices.iter().map(row)),
    )
}
