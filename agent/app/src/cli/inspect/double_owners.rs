//! CPUs that one file gives to two owners.

use allocguard_core::model::{CpuLedger, CpuSet, Holder};
use allocguard_core::{Contradiction, contradictions};

use crate::authorities::file::LedgerFile;
use crate::authorities::kubelet::checkpoint::{CpuEntry, CpuState};

const MAX_NAMED: usize = 3;

/// A file does not tell which of its owners run, so all count.
fn find(pool: CpuSet, exclusive: impl Iterator<Item = (Holder, CpuSet)>) -> Vec<Contradiction> {
    contradictions(&CpuLedger { pool, exclusive: exclusive.collect(), ..CpuLedger::default() }, |_| true)
}

fn of_checkpoint(state: &CpuState) -> Vec<Contradiction> {
    let of_container = |entry: &CpuEntry| {
        let group = entry.pod_uid.as_deref().or(entry.container_id.as_deref()).unwrap_or_default();
        (Holder::new(group, entry.container.as_deref().unwrap_or_default()), entry.cpus.clone())
    };
    let of_pods = state.pod_cpus.iter().map(|(uid, cpus)| (Holder::new(uid, ""), cpus.clone()));
    find(state.shared_cpus.clone(), state.entries.iter().map(of_container).chain(of_pods))
}

fn describe(found: &[Contradiction]) -> Option<String> {
    let name =
        |holder: &Holder| format!("{}/{}", holder.group, holder.member).trim_end_matches('/').to_owned();
    let one = |Contradiction { holder, other, cpus }: &Contradiction| {
        let other = other.as_ref().map_or_else(|| "the shared pool".to_owned(), name);
        format!("CPUs {cpus} to both {} and {other}", name(holder))
    };
    let named = found.iter().take(MAX_NAMED).map(one).reduce(|all, next| format!("{all}, and {next}"))?;
    Some(match found.len().saturating_sub(MAX_NAMED) {
        0 => format!("it gives {named}"),
        more => format!("it gives {named}, and has {more} more such overlaps"),
    })
}

pub fn in_checkpoint(state: &CpuState) -> Option<String> {
    describe(&of_checkpoint(state))
}

/// Only those with the shared pool, which are all that a starting kubelet looks for.
pub fn in_checkpoints_pool(state: &CpuState) -> Option<String> {
    describe(&Vec::from_iter(of_checkpoint(state).into_iter().filter(|found| found.other.is_none())))
}

pub fn in_ledger_file(file: &LedgerFile) -> Option<String> {
    let exclusive = file.workloads.iter().filter_map(|entry| Some((entry.holder(), entry.cpus.clone()?)));
    describe(&find(file.shared_cpus.clone().unwrap_or_default(), exclusive))
}
