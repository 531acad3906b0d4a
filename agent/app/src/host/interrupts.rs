//! Device interrupts: what each is, where it is delivered, and how often it has come.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;

use allocguard_core::model::{CpuSet, Interrupt};

use super::files::names_in;
use super::{cpusets, folder};

/// The mask of all unbound workqueues.
pub const WORKQUEUES: &str = "/sys/devices/virtual/workqueue/cpumask";
/// The mask that an interrupt gets when a driver first asks for it.
pub const DEFAULT_MASK: &str = "/proc/irq/default_smp_affinity";
const PCI: &str = "/sys/bus/pci/devices";

pub fn all() -> impl Iterator<Item = u32> {
    let mut numbers: Vec<u32> = names_in("/proc/irq").iter().filter_map(|name| name.parse().ok()).collect();
    numbers.sort();
    numbers.into_iter()
}

pub fn affinity_file(number: u32) -> String {
    format!("/proc/irq/{number}/smp_affinity_list")
}

/// Where it may be delivered.
pub fn affinity(number: u32) -> Option<CpuSet> {
    cpusets::read_list(affinity_file(number))
}

/// Where it is delivered now.
pub fn destination(number: u32) -> Option<CpuSet> {
    let effective = cpusets::read_list(format!("/proc/irq/{number}/effective_affinity_list"));
    effective.filter(|cpus| !cpus.is_empty()).or_else(|| affinity(number))
}

/// The names of its handlers. `None` while it has none.
pub fn name(number: u32) -> Option<String> {
    Some(folder::read(&*format!("/sys/kernel/irq/{number}/actions"))?.trim().to_owned())
        .filter(|name| !name.is_empty())
}

/// By the CPU's number.
pub fn counts(number: u32) -> Option<Vec<u32>> {
    let text = folder::read(&*format!("/sys/kernel/irq/{number}/per_cpu_count"))?;
    text.trim().split(',').map(|count| count.parse().ok()).collect()
}

/// New kernels show it in the file's mode. All of them refuse to move such an interrupt before they read the value, so
/// a value that is no list tells the two refusals apart, and changes nothing.
fn is_movable(number: u32) -> bool {
    let path = affinity_file(number);
    let is_writable = std::fs::metadata(&path).is_ok_and(|file| file.permissions().mode() & 0o200 != 0);
    let takes_values =
        |mut file: File| file.write(b"x").is_err_and(|error| error.kind() == ErrorKind::InvalidInput);
    is_writable && File::options().write(true).open(path).map_or(true, takes_values)
}

/// Describes interrupts. Finding their PCI functions takes a pass over all of those, which is made once.
#[derive(Default)]
pub struct Catalogue(Option<BTreeMap<u32, Vec<String>>>);

impl Catalogue {
    pub fn describe(&mut self, number: u32) -> Option<Interrupt> {
        let name = name(number)?;
        let functions =
            self.0.get_or_insert_with(functions_by_interrupt).get(&number).cloned().unwrap_or_default();
        Some(Interrupt { number, name, is_movable: is_movable(number), functions })
    }
}

fn functions_by_interrupt() -> BTreeMap<u32, Vec<String>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for address in names_in(PCI) {
        let mut numbers = names_in(format!("{PCI}/{address}/msi_irqs"));
        if numbers.is_empty() {
            numbers.extend(folder::read(&*format!("{PCI}/{address}/irq")));
        }
        for number in
            numbers.iter().filter_map(|number| number.trim().parse().ok()).filter(|number| *number != 0)
        {
            all.entry(number).or_default().push(address.clone());
        }
    }
    all
}
