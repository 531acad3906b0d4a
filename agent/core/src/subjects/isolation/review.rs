//! A node's tuning, held against what is allocated on it.

use itertools::Itertools;

use super::holdings::{self, Holding};
use crate::known::Known;
use crate::model::Severity::{Info, Warning};
use crate::model::{CpuSet, Remark, Severity, Tuning};

const MOST_EXAMPLES: usize = 4;

fn remark(
    topic: &'static str,
    severity: Severity,
    cpus: CpuSet,
    message: String,
    remedy: &str,
) -> Option<Remark> {
    (!cpus.is_empty()).then(|| Remark { topic, severity, cpus, message, remedy: remedy.to_owned() })
}

/// Of named things that each reach some CPUs: a few of the names, and all the CPUs.
fn sum_up(all: impl Iterator<Item = (String, CpuSet)>) -> (String, CpuSet) {
    let (names, cpus): (Vec<_>, Vec<_>) = all.filter(|(_, cpus)| !cpus.is_empty()).unzip();
    let names = names.into_iter().unique().collect_vec();
    let mut list = names.iter().take(MOST_EXAMPLES).join(", ");
    list.extend((names.len() > MOST_EXAMPLES).then(|| format!(" and {} more", names.len() - MOST_EXAMPLES)));
    (list, CpuSet::union_of(&cpus))
}

/// What slows an owner now comes first, then what can at any time, and then what only costs microseconds.
pub fn review(known: &Known, tuning: &Tuning) -> Vec<Remark> {
    let holdings = holdings::find(known);
    let exclusive = &(&known.ledgers.exclusive & &known.online) - &known.ledgers.ignored;
    let of_owners = [throttled, piled_up, shared_cores].into_iter();
    let mut remarks: Vec<_> = of_owners
        .flat_map(|rule| holdings.iter().filter_map(move |holding| rule(known, tuning, holding)))
        .chain(host_work(known, tuning, &holdings, &exclusive).into_iter().flatten())
        .chain(boot_arguments(tuning, &exclusive).into_iter().flatten())
        .collect();
    remarks.sort_by_key(|one| std::cmp::Reverse(one.severity));
    remarks
}

fn throttled(known: &Known, tuning: &Tuning, holding: &Holding) -> Option<Remark> {
    let periods =
        holding.members.iter().filter_map(|id| tuning.owners.get(id)).map(|one| one.throttled_periods).max();
    let (periods, owner) = (periods.filter(|periods| *periods > 0)?, holding.owners(known).next()?.name());
    let message = format!(
        "A CFS quota has stopped {owner} in {periods} periods, though it has CPUs {} alone.",
        holding.cpus
    );
    let remedy = "Remove the quota. Kubernetes 1.33 sets none for exclusive CPUs; before that, set cpuCFSQuota: false.";
    remark("cfs-quota", Warning, holding.cpus.clone(), message, remedy)
}

fn piled_up(known: &Known, tuning: &Tuning, holding: &Holding) -> Option<Remark> {
    let unbalanced = &holding.cpus & &tuning.isolcpus;
    let threads =
        holding.members.iter().filter_map(|id| tuning.owners.get(id)).flat_map(|one| &one.thread_cpus);
    let (count, cpu) = (threads.clone().count(), threads.copied().all_equal_value().ok()?);
    let owner = holding
        .owners(known)
        .next()
        .filter(|_| count > 1 && unbalanced.len() > 1 && unbalanced.contains(cpu))?;
    let message = format!(
        "All {count} threads of {} are on CPU {cpu}. The scheduler does not balance CPUs {unbalanced}, which are in isolcpus.",
        owner.name()
    );
    remark(
        "isolcpus-unbalanced",
        Warning,
        unbalanced,
        message,
        "Pin each thread to a CPU, or take these CPUs out of isolcpus.",
    )
}

fn shared_cores(known: &Known, tuning: &Tuning, holding: &Holding) -> Option<Remark> {
    let cores =
        tuning.cores.iter().filter(|core| core.intersects(&holding.cpus) && !core.is_subset(&holding.cpus));
    let (cores, owner) = (CpuSet::union_of(cores), holding.owners(known).next()?.name());
    let (own, siblings) = (&cores & &holding.cpus, &cores - &holding.cpus);
    let message =
        format!("CPUs {own} of {owner} share their cores with CPUs {siblings}, which are not its own.");
    let remedy = "Ask for whole cores, as the kubelet's option full-pcpus-only demands, or turn SMT off.";
    remark("smt-siblings", Warning, own, message, remedy)
}

fn host_work(
    known: &Known,
    tuning: &Tuning,
    holdings: &[Holding],
    exclusive: &CpuSet,
) -> [Option<Remark>; 6] {
    let functions = holdings::function_owners(known, holdings.iter());
    let interrupts = |is_movable| {
        let chosen = tuning.interrupts.iter().filter(|(one, _)| one.is_movable == is_movable);
        sum_up(chosen.map(|(one, cpus)| {
            (format!("{} ({})", one.number, one.name), functions.foreign_part(one, &(cpus & exclusive)))
        }))
    };
    let reaching = |(name, cpus): (&String, &CpuSet)| (name.clone(), cpus & exclusive);
    let processes = sum_up(tuning.host_processes.iter().map(|(name, cpus)| reaching((name, cpus))));
    let (movable, managed) = (interrupts(true), interrupts(false));
    let packets = sum_up(tuning.packet_steering.iter().map(reaching));
    let unbanned = tuning.irqbalance_ban.as_ref().map(|ban| exclusive - ban).unwrap_or_default();
    let (workqueues, free) = (&tuning.workqueues & exclusive, &known.online - exclusive);
    let ban = tuning.irqbalance_ban.as_ref().map(|ban| ban | exclusive).unwrap_or_default();
    let about = |topic, severity, (names, cpus): (String, CpuSet), what: &str, remedy: &str| {
        remark(topic, severity, cpus.clone(), format!("{what} CPUs {cpus}: {names}."), remedy)
    };
    let fence_or = |other_way: String| match free.is_empty() {
        true => "Keep a CPU for the host, since all are exclusive.".to_owned(),
        false => format!("Set fence = true, or {other_way}."),
    };
    [
        about(
            "host-processes",
            Warning,
            processes,
            "Host processes can run on",
            &fence_or(format!(
                "give AllowedCPUs={free} to init.scope and to each unit or slice that has no workload inside"
            )),
        ),
        about(
            "interrupt-affinity",
            Warning,
            movable,
            "Movable interrupts can be delivered to",
            &fence_or(format!("boot with irqaffinity={free}")),
        ),
        remark(
            "irqbalance",
            Warning,
            unbanned.clone(),
            format!("irqbalance may move interrupts to CPUs {unbanned}."),
            &format!("Set fence = true, or give it IRQBALANCE_BANNED_CPULIST={ban}."),
        ),
        about(
            "packet-steering",
            Warning,
            packets,
            "Received packets are steered to",
            "Take these CPUs out of each queue's rps_cpus.",
        ),
        remark(
            "workqueues",
            Info,
            workqueues.clone(),
            format!("The kernel's unbound workqueues can run on CPUs {workqueues}."),
            "Set fence = true, or take these CPUs out of /sys/devices/virtual/workqueue/cpumask.",
        ),
        about(
            "managed-interrupts",
            Info,
            managed,
            "Interrupts that only the kernel can move are bound to",
            "Add managed_irq to isolcpus. They still come for I/O that is sent from these CPUs.",
        ),
    ]
}

fn boot_arguments(tuning: &Tuning, exclusive: &CpuSet) -> [Option<Remark>; 3] {
    let lacking = |topic, covered: &CpuSet, consequence: &str, condition: &str| {
        let cpus = exclusive - covered;
        let remedy =
            format!("{condition} add the CPUs that can become exclusive to the boot argument {topic}.");
        remark(topic, Info, cpus.clone(), format!("CPUs {cpus} {consequence}."), &remedy)
    };
    [
        lacking(
            "nohz_full",
            &tuning.nohz_full,
            "take the timer tick while their owner runs",
            "For an owner that polls,",
        ),
        lacking("rcu_nocbs", &tuning.rcu_offloaded, "run their own RCU callbacks", "If microseconds matter,"),
        lacking(
            "isolcpus",
            &tuning.isolcpus,
            "are load-balanced, so the scheduler can move tasks and kernel threads there",
            "If each owner pins its threads,",
        ),
    ]
}
