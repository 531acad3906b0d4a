//! How the node is tuned, for the review.

use std::path::Path;

use allocguard_core::engine::Engine;
use allocguard_core::model::{CgroupId, CpuSet, OwnerTuning, Tuning};

use crate::clients::irqbalance;
use crate::host::files::names_in;
use crate::host::interrupts::{self, Catalogue};
use crate::host::reach::Reach;
use crate::host::{cgroups, cpu_times, cpusets, folder, masks, processes, threads};
use crate::workloads::Inventory;

const INTERFACES: &str = "/sys/class/net";

/// Also returns what could not be read.
pub async fn read(inventory: &Inventory, engine: &Engine, reach: &[Reach]) -> (Tuning, Option<String>) {
    let mut catalogue = Catalogue::default();
    let interrupts = reach.iter().filter(|one| one.kind == "irq").filter_map(|one| {
        let interrupt = catalogue.describe(one.id.cast_unsigned())?;
        // The kernel picks one CPU of a managed interrupt's mask, and keeps to it.
        let cpus =
            if interrupt.is_movable { one.cpus.clone() } else { interrupts::destination(interrupt.number)? };
        Some((interrupt, cpus))
    });
    let is_host_process = |one: &&Reach| !one.is_kernels && one.id.cast_unsigned() != std::process::id();
    let owners = inventory.workloads.keys().filter(|id| engine.exclusive_cpus_of(**id).is_some());
    let ban = match irqbalance::find() {
        Some(pid) => irqbalance::ban(pid).await.map(Some),
        None => Ok(None),
    };
    let unread = ban.as_ref().err().map(|error| format!("irqbalance's ban, since {error:#}"));
    let tuning = Tuning {
        isolcpus: cpusets::isolcpus(),
        nohz_full: cpusets::nohz_full(),
        rcu_offloaded: rcu_offloaded(),
        cores: cpusets::cores(engine.online_cpus()),
        host_processes: reach
            .iter()
            .filter(is_host_process)
            .map(|one| (one.name.clone(), one.cpus.clone()))
            .collect(),
        interrupts: interrupts.collect(),
        irqbalance_ban: ban.unwrap_or_default(),
        workqueues: masks::read(interrupts::WORKQUEUES).unwrap_or_default(),
        packet_steering: names_in(INTERFACES)
            .into_iter()
            .map(|name| (name.clone(), steering_of(&name)))
            .collect(),
        owners: owners.map(|id| (*id, of_owner(inventory, *id))).collect(),
    };
    (tuning, unread)
}

/// Each such CPU has a thread that runs its callbacks.
fn rcu_offloaded() -> CpuSet {
    let threads = processes::named(|name| name.starts_with("rcuop/") || name.starts_with("rcuos/"));
    let cpus = threads.filter_map(|thread| thread.stat().ok()?.comm.split_once('/')?.1.parse().ok());
    &CpuSet::from_members(cpus).unwrap_or_default() | &cpusets::nohz_full()
}

fn steering_of(interface: &str) -> CpuSet {
    let queues = format!("{INTERFACES}/{interface}/queues");
    let masks: Vec<_> = names_in(&queues)
        .iter()
        .filter_map(|queue| masks::read(&format!("{queues}/{queue}/rps_cpus")))
        .collect();
    CpuSet::union_of(&masks)
}

fn of_owner(inventory: &Inventory, id: CgroupId) -> OwnerTuning {
    let (hierarchy, threads) = (&inventory.hierarchy, cgroups::threads(&inventory.directory(id)));
    let root = if hierarchy.is_v1() { hierarchy.quotas.as_ref() } else { Some(&hierarchy.root) };
    let inner = inventory.workloads.get(&id).and_then(|record| record.leaf).unwrap_or(id);
    let path = inventory.tree.path(inner);
    let throttled = |cgroup: &Path| {
        let directory = root?.join(cgroup);
        let quota = folder::read(&directory.join("cpu.max"))
            .or_else(|| folder::read(&directory.join("cpu.cfs_quota_us")))?;
        let is_set = quota.starts_with(|first: char| first.is_ascii_digit());
        cpu_times::statistic(&folder::read(&directory.join("cpu.stat")).filter(|_| is_set)?, "nr_throttled")
    };
    OwnerTuning {
        throttled_periods: Path::new(path.trim_start_matches('/'))
            .ancestors()
            .filter_map(throttled)
            .max()
            .unwrap_or(0),
        thread_cpus: threads
            .into_iter()
            .filter_map(|thread| threads::stat(thread)?.processor)
            .map(i32::cast_unsigned)
            .collect(),
    }
}
