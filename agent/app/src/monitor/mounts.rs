//! Comparing each start of a plugin with the mounts that it was promised.
//!
//! A live process shows its mounts. For one that exits at once there is what the kernel recorded with its failed
//! `bind`, or else its container's bundle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use allocguard_abi::mounts::PATH_BYTES;
use allocguard_core::engine::Input;
use allocguard_core::model::{Actor, CgroupId, Holder, Mount, MountCheck, Role, Time, Workload};

use super::Monitor;
use super::workloads::Known;
use crate::host::mounts::{self, SeenFolder, View};
use crate::host::{clock, processes};
use crate::kernel::{FailedBind, KernelEvent};

/// How long a start that lacks a mount has to get to its `bind`, so that the finding can name that too.
const WAIT_FOR_BIND: Duration = Duration::from_secs(3);
/// A task can start before its allocation can be read, as just after a restart of Nomad's client.
const WAIT_FOR_PROMISE: Duration = Duration::from_secs(120);
const MAX_WAITING: usize = 64;
const MAX_PROCESSES: usize = 8;

#[derive(Default)]
pub struct Mounts {
    waiting: Vec<Trace>,
    /// A bad start, and when it is reported without a `bind`.
    suspected: BTreeMap<Holder, (Time, MountCheck)>,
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

impl Monitor {
    fn workload(&self, id: CgroupId) -> Option<&Workload> {
        self.workloads.get(&id)?.workload.as_ref()
    }

    /// A container has a cgroup for each start, and another task keeps its one.
    fn start_of(&self, id: CgroupId, pid: Option<u32>) -> (CgroupId, u32) {
        let Some(workload) = self.workload(id).filter(|workload| workload.name.container_id.is_none()) else {
            return (id, 0);
        };
        if workload.role == Role::Pool {
            return (id, pid.unwrap_or(0));
        }
        (id, self.own_processes(id).into_iter().map(i32::cast_unsigned).chain(pid).min().unwrap_or(0))
    }

    fn keep_trace(&mut self, start: (CgroupId, u32), evidence: Evidence) {
        let Some(workload) = self.workload(start.0) else { return };
        let workload = self.authority.member_of(workload, start.1.cast_signed());
        let promised = self.authority.promised_mounts(&workload);
        let waiting = &mut self.mounts.waiting;
        if promised.as_ref().is_none_or(|sets| !sets.is_empty()) && waiting.len() < MAX_WAITING {
            waiting.push(Trace { at: clock::now(), workload, start, promised, evidence });
        }
    }

    pub(super) fn note_failed_bind(&mut self, event: &KernelEvent, bind: &FailedBind) {
        if let Some(id) = self.tree.workload(event.cgroup) {
            self.keep_trace(
                self.start_of(id, Some(event.actor.pid)),
                Evidence::Bind(bind.clone(), self.actor_of(event)),
            );
        }
    }

    /// Call this before the source forgets the container.
    pub(super) fn note_ended_container(&mut self, id: CgroupId) {
        let was_seen = self.workloads.get(&id).is_none_or(|known| known.mounts_seen);
        if let Some(given) = self.authority.given_mounts(&self.tree.path(id)).filter(|_| !was_seen) {
            self.keep_trace((id, 0), Evidence::Bundle(given.to_vec()));
        }
    }

    pub(super) fn look_at_mounts(&mut self, mut touched: BTreeSet<CgroupId>) {
        let (now, mut checks) = (clock::now(), self.follow_traces());
        // A start that still runs gets a second look before it is reported.
        touched.extend(
            self.mounts.suspected.values().filter(|(due, _)| *due <= now).map(|(_, check)| check.start.0),
        );
        for check in touched.into_iter().flat_map(|id| self.check_cgroup(id)).collect::<Vec<_>>() {
            let is_own =
                |known: &&mut Known| known.workload.as_ref().is_some_and(|own| own.holder == check.holder);
            self.workloads.values_mut().filter(is_own).for_each(|known| known.mounts_seen = true);
            if check.missing.is_empty() {
                checks.push(check);
            } else if !self.engine.knows_bad_start(&check) {
                let due =
                    self.mounts.suspected.get(&check.holder).map_or(now + WAIT_FOR_BIND, |(due, _)| *due);
                self.mounts.suspected.insert(check.holder.clone(), (due, check));
            }
        }
        self.mounts.suspected.retain(|holder, _| checks.iter().all(|check| check.holder != *holder));
        checks.extend(
            self.mounts.suspected.extract_if(.., |_, (due, _)| *due <= now).map(|(_, (_, check))| check),
        );
        self.feed_all(checks.into_iter().map(|check| Input::Mounts(check.into())));
    }

    fn follow_traces(&mut self) -> Vec<MountCheck> {
        let mut checks = Vec::new();
        for mut trace in std::mem::take(&mut self.mounts.waiting) {
            let Some(promised) =
                trace.promised.take().or_else(|| self.authority.promised_mounts(&trace.workload))
            else {
                self.mounts
                    .waiting
                    .extend(Some(trace).filter(|trace| clock::now() < trace.at + WAIT_FOR_PROMISE));
                continue;
            };
            // A bundle that is in order says nothing of how the start went.
            let Some(missing) = trace.missing(&promised).filter(|missing| !missing.is_empty()) else {
                continue;
            };
            checks.push(MountCheck {
                name: self.authority.latest_name(&trace.workload),
                holder: trace.workload.holder,
                start: trace.start,
                missing,
                failed_bind: match trace.evidence {
                    Evidence::Bind(bind, actor) => Some((bind.path, actor)),
                    Evidence::Bundle(_) => None,
                },
            });
        }
        checks
    }

    fn check_cgroup(&self, id: CgroupId) -> Vec<MountCheck> {
        let Some(workload) = self.workload(id) else { return Vec::new() };
        if workload.role != Role::Pool {
            return Vec::from_iter(self.check_processes(workload, id, None));
        }
        let check = |pid| self.check_processes(&self.authority.member_of(workload, pid), id, Some(pid));
        self.authority.pooled_plugins().into_iter().filter_map(check).collect()
    }

    /// A mount is missing only if none of its processes has it. `only` is its process in a cgroup that it shares.
    fn check_processes(&self, workload: &Workload, id: CgroupId, only: Option<i32>) -> Option<MountCheck> {
        let promised = self.authority.promised_mounts(workload).filter(|sets| !sets.is_empty())?;
        let given = self.authority.given_mounts(&self.tree.path(id));
        // A sandbox's processes on the host, and one that has entered the host's namespace, show other mounts.
        let view = |pid: i32| {
            let is_inside = |view: &View| {
                given.is_none_or(|given| {
                    !mounts::shares_hosts_mounts(pid) && given.iter().any(|one| view.has(one))
                })
            };
            Some((pid, View::of(pid).filter(is_inside)?))
        };
        let pids = only.map_or_else(|| self.own_processes(id), |pid| vec![pid]);
        let pids = pids.into_iter().filter(|pid| processes::is_workload(*pid));
        let views: Vec<_> = pids.filter_map(view).take(MAX_PROCESSES).collect();
        let start = self.start_of(id, only.map(i32::cast_unsigned));
        let missing = missing(&promised, |mount| views.iter().all(|(_, view)| view.lacks(mount)));
        // An ending container's mounts are taken apart.
        let is_whole = !views.is_empty() && views.iter().all(|(pid, _)| View::of(*pid).is_some());
        let (holder, name) = (workload.holder.clone(), workload.name.clone());
        is_whole.then_some(MountCheck { holder, name, start, missing, failed_bind: None })
    }

    /// When a start that looks bad is to be reported.
    pub fn next_mount_verdict(&self) -> Option<Time> {
        self.mounts.suspected.values().map(|(due, _)| *due).min()
    }
}
