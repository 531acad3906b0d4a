//! Comparing each start of a plugin with the mounts that it was promised.
//!
//! A live process shows its mounts. For one that exits at once there is what the kernel recorded with its failed
//! `bind`, or else its container's bundle.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use allocguard_abi::mounts::PATH_BYTES;
use allocguard_core::model::{Actor, CgroupId, Mount, MountCheck, Role, Time, Workload};

use crate::authorities::Authorities;
use crate::host::mounts::{self, SeenFolder, View};
use crate::host::{clock, processes};
use crate::kernel::{FailedBind, KernelEvent};
use crate::workloads::Inventory;

/// A task can start before its allocation can be read, as just after a restart of Nomad's client.
const WAIT_FOR_PROMISE: Duration = Duration::from_secs(120);
const MAX_WAITING: usize = 64;
const MAX_PROCESSES: usize = 8;

#[derive(Default)]
pub struct MountScan {
    waiting: Vec<Trace>,
}

/// What is left of a start whose process may be gone.
struct Trace {
    at: Time,
    workload: Workload,
    start: (CgroupId, u32),
    promised: Option<Vec<Vec<Mount>>>,
    evidence: Evidence,
}

enum Evidence {
    Bind(FailedBind, Actor),
    Bundle(Vec<Mount>),
}

/// What the first set lacks, unless some set lacks nothing.
fn missing(promised: &[Vec<Mount>], lacks: impl Fn(&Mount) -> bool) -> Vec<Mount> {
    let is_kept = promised.iter().any(|set| !set.iter().any(&lacks));
    promised.iter().take(1).flatten().filter(|mount| !is_kept && lacks(mount)).cloned().collect()
}

impl Trace {
    /// `None` if the evidence says nothing about these mounts.
    fn missing(&self, promised: &[Vec<Mount>]) -> Option<Vec<Mount>> {
        match &self.evidence {
            Evidence::Bundle(given) => {
                Some(missing(promised, |mount| given.iter().all(|one| one.destination != mount.destination)))
            }
            Evidence::Bind(bind, _) => {
                // Containers usually run in their root, and a path that is meant otherwise matches no mount.
                let path = Path::new("/").join(&bind.path);
                let is_exact = bind.path.starts_with('/') && bind.path.len() < PATH_BYTES - 1;
                let lacks = |mount: &Mount| match SeenFolder::on_host(&mount.source)
                    .and_then(|one| one.fingerprint())
                {
                    Some(print) if bind.is_complete => !bind.mounts.contains(&print),
                    known => known.is_some() && is_exact && path.parent() == Some(&mount.destination),
                };
                Some(missing(promised, lacks))
                    .filter(|all| all.iter().any(|mount| path.starts_with(&mount.destination)))
            }
        }
    }
}

/// A container has a cgroup for each start, and another task keeps its one.
fn start_of(inventory: &Inventory, id: CgroupId, pid: Option<u32>) -> (CgroupId, u32) {
    let Some(workload) = inventory.workload(id).filter(|workload| workload.name.container_id.is_none())
    else {
        return (id, 0);
    };
    if workload.role == Role::Pool {
        return (id, pid.unwrap_or(0));
    }
    (id, inventory.own_processes(id).into_iter().map(i32::cast_unsigned).chain(pid).min().unwrap_or(0))
}

fn promised_mounts(authorities: &Authorities, workload: &Workload) -> Option<Vec<Vec<Mount>>> {
    authorities.get(workload.authority)?.promised_mounts(workload)
}

fn given_mounts<'a>(
    inventory: &Inventory,
    authorities: &'a Authorities,
    id: CgroupId,
) -> Option<&'a [Mount]> {
    authorities.get(inventory.workload(id)?.authority)?.given_mounts(&inventory.tree.path(id))
}

impl MountScan {
    fn keep_trace(
        &mut self,
        inventory: &Inventory,
        authorities: &Authorities,
        start: (CgroupId, u32),
        evidence: Evidence,
    ) {
        let Some(workload) = inventory.workload(start.0) else { return };
        let workload = authorities.member_of(workload, start.1.cast_signed());
        let promised = promised_mounts(authorities, &workload);
        if promised.as_ref().is_none_or(|sets| !sets.is_empty()) && self.waiting.len() < MAX_WAITING {
            self.waiting.push(Trace { at: clock::now(), workload, start, promised, evidence });
        }
    }

    pub fn note_failed_bind(
        &mut self,
        inventory: &Inventory,
        authorities: &Authorities,
        event: &KernelEvent,
        bind: &FailedBind,
    ) {
        if let Some(id) = inventory.tree.workload(event.cgroup) {
            let evidence = Evidence::Bind(bind.clone(), inventory.actor_of(event));
            self.keep_trace(inventory, authorities, start_of(inventory, id, Some(event.actor.pid)), evidence);
        }
    }

    /// Call this before the authority forgets the container.
    pub fn note_ended_container(&mut self, inventory: &Inventory, authorities: &Authorities, id: CgroupId) {
        let was_seen = inventory.workloads.get(&id).is_none_or(|record| record.mounts_seen);
        if let Some(given) = given_mounts(inventory, authorities, id).filter(|_| !was_seen) {
            self.keep_trace(inventory, authorities, (id, 0), Evidence::Bundle(given.to_vec()));
        }
    }

    /// Checks the starts that have left a trace, and then the `touched` workloads.
    pub fn look(
        &mut self,
        inventory: &mut Inventory,
        authorities: &Authorities,
        touched: &BTreeSet<CgroupId>,
    ) -> Vec<MountCheck> {
        let mut checks: Vec<_> =
            touched.iter().flat_map(|id| check_cgroup(inventory, authorities, *id)).collect();
        for check in &checks {
            let own =
                inventory.workloads.values_mut().filter(|record| record.workload.holder == check.holder);
            own.for_each(|record| record.mounts_seen = true);
        }
        checks.splice(..0, self.follow_traces(authorities));
        checks
    }

    fn follow_traces(&mut self, authorities: &Authorities) -> Vec<MountCheck> {
        let mut checks = Vec::new();
        for mut trace in std::mem::take(&mut self.waiting) {
            let Some(promised) =
                trace.promised.take().or_else(|| promised_mounts(authorities, &trace.workload))
            else {
                self.waiting.extend(Some(trace).filter(|trace| clock::now() < trace.at + WAIT_FOR_PROMISE));
                continue;
            };
            // A bundle that is in order says nothing of how the start went.
            let missing = trace.missing(&promised).filter(|missing| !missing.is_empty());
            let Some((missing, authority)) = missing.zip(authorities.get(trace.workload.authority)) else {
                continue;
            };
            checks.push(MountCheck {
                name: authority.latest_name(&trace.workload),
                holder: trace.workload.holder,
                start: trace.start,
                missing,
                is_of_live_process: false,
                failed_bind: match trace.evidence {
                    Evidence::Bind(bind, actor) => Some((bind.path, actor)),
                    Evidence::Bundle(_) => None,
                },
            });
        }
        checks
    }
}

fn check_cgroup(inventory: &Inventory, authorities: &Authorities, id: CgroupId) -> Vec<MountCheck> {
    let Some(workload) = inventory.workload(id) else { return Vec::new() };
    if workload.role != Role::Pool {
        return Vec::from_iter(check_processes(inventory, authorities, workload, id, None));
    }
    let check =
        |pid| check_processes(inventory, authorities, &authorities.member_of(workload, pid), id, Some(pid));
    authorities
        .get(workload.authority)
        .into_iter()
        .flat_map(|own| own.pooled_plugins())
        .filter_map(check)
        .collect()
}

/// A mount is missing only if none of its processes has it. `only` is its process in a cgroup that it shares.
fn check_processes(
    inventory: &Inventory,
    authorities: &Authorities,
    workload: &Workload,
    id: CgroupId,
    only: Option<i32>,
) -> Option<MountCheck> {
    let promised = promised_mounts(authorities, workload).filter(|sets| !sets.is_empty())?;
    let given = given_mounts(inventory, authorities, id);
    // A sandbox's processes on the host, and one that has entered the host's namespace, show other mounts.
    let view = |pid: i32| {
        let is_inside = |view: &View| {
            given.is_none_or(|given| {
                !mounts::shares_hosts_mounts(pid) && given.iter().any(|one| view.has(one))
            })
        };
        Some((pid, View::of(pid).filter(is_inside)?))
    };
    let pids = only.map_or_else(|| inventory.own_processes(id), |pid| vec![pid]);
    let pids = pids.into_iter().filter(|pid| processes::is_workload(*pid));
    let views: Vec<_> = pids.filter_map(view).take(MAX_PROCESSES).collect();
    let start = start_of(inventory, id, only.map(i32::cast_unsigned));
    let missing = missing(&promised, |mount| views.iter().all(|(_, view)| view.lacks(mount)));
    // An ending container's mounts are taken apart.
    let is_whole = !views.is_empty() && views.iter().all(|(pid, _)| View::of(*pid).is_some());
    let (holder, name) = (workload.holder.clone(), workload.name.clone());
    is_whole.then_some(MountCheck {
        holder,
        name,
        start,
        missing,
        is_of_live_process: true,
        failed_bind: None,
    })
}
