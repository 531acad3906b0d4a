//! From the controller's answers to the ledger, as far as the node's cgroups bear them out.

use std::collections::BTreeSet;
use std::time::Duration;

use allocguard_core::model::{CpuSet, Doubt, Part, Resource, Time, Workload};
use itertools::Itertools;

use super::answers::{Allocation, Job, Sharing};
use super::inquiry::Site;
use super::{Followed, Slurm};
use crate::authorities::Reading;
use crate::authorities::devices::{Handout, Resolver};
use crate::authorities::secondary::Promises;
use crate::host::cgroups::{self, Hierarchy};
use crate::host::{clock, cpusets};

/// Long enough for the controller to restart, and for slurmd to start.
const PATIENCE: Duration = Duration::from_secs(30);
const WRITERS: [&str; 1] = ["slurm"];

fn doubt(about: &str, cause: impl ToString) -> Doubt {
    Doubt { patience: PATIENCE, ..Doubt::new(format!("Slurm's record of {about}"), cause) }
}

impl Followed {
    fn job(&self) -> Option<&Job> {
        self.answer.as_ref()?.1.as_ref().ok()?.as_ref()
    }

    fn allocation(&self) -> Option<&Allocation> {
        self.job()?.allocation.as_ref()
    }

    fn asked_at(&self) -> Time {
        self.answer.as_ref().map_or(Time::ZERO, |(at, _)| *at)
    }

    fn doubt(&self, cause: impl ToString) -> Doubt {
        doubt(&format!("job {}", self.id), cause)
    }
}

/// The CPUs that slurmstepd has given the job's steps. It writes those after the job's own.
fn witness(hierarchy: &Hierarchy, cgroup_path: &str) -> CpuSet {
    let steps = cgroups::children(&hierarchy.directory(cgroup_path));
    let sets: Vec<_> =
        steps.iter().map(|step| hierarchy.configured(&step.join("user"), Resource::Cpus)).collect();
    CpuSet::union_of(&sets)
}

/// A job that has a share of a device, or is on its way out, may use any of that kind.
fn give_gres(site: &Site, job: &Job, workload: &Workload, resolver: &mut Resolver, promises: &mut Promises) {
    for (name, devices) in &site.gres {
        let given = job.allocation.as_ref().map(|allocation| allocation.gres.get(name));
        let (files, borrowed): (Vec<_>, _) = match given {
            Some(None) => continue,
            Some(Some(indexes)) if !devices.is_shared => (
                indexes.iter().filter_map(|index| devices.files.get(index as usize)).flatten().collect(),
                false,
            ),
            _ => (devices.files.iter().flatten().collect(), true),
        };
        let nodes = files.into_iter().map(|file| [&**file, file, "rw"]).collect();
        promises.give(
            &workload.holder,
            name,
            resolver.resolve(&Handout { nodes, borrowed, ..Handout::default() }),
            true,
        );
    }
}

impl Slurm {
    pub(super) fn take_reading(&mut self) -> Reading {
        let (mut promises, began_at) = (Promises::begin(), clock::now());
        self.resolver.begin_pass();
        self.drop_outdated_answers();
        let site = self.site.clone().filter(|_| self.problem.is_none());
        if let Some(site) = &site {
            self.promise_to_jobs(site, &mut promises);
            self.promise_to_daemon(site, &mut promises);
            for (name, devices) in &site.gres {
                let host_nodes = devices.files.iter().flatten().map(String::as_str).collect();
                let found = self.resolver.resolve(&Handout { host_nodes, ..Handout::default() });
                promises
                    .devices
                    .stock
                    .extend(found.nodes.into_iter().map(|node| (name.as_str().into(), node)));
            }
            let oldest = self.misplaced_jobs().map(|(_, asked_at)| asked_at).fold(began_at, Time::min);
            self.current_at = self.current_at.max(oldest);
        }
        let mut reading = Reading { api_read_at: Some(self.current_at), ..promises.applied_by(&WRITERS) };
        reading.ledger.grace = PATIENCE;
        if let Some(problem) = site.as_ref().and_then(|site| site.gres_problem.as_ref()) {
            reading.ledger.devices = Part::unreadable(doubt("this node's GRES", problem));
        }
        if site.is_none() {
            let doubt = doubt("this node", self.problem.as_deref().unwrap_or("it has not answered yet"));
            (reading.ledger.cpus, reading.ledger.devices) =
                (Part::unreadable(doubt.clone()), Part::unreadable(doubt));
        }
        reading
    }

    /// The jobs whose cgroup differs from the answer about them, each with the time of that.
    pub(super) fn misplaced_jobs(&self) -> impl Iterator<Item = (u32, Time)> {
        let is_misplaced = |(path, job): &(&String, &Followed)| {
            let cpus =
                self.site.as_ref().zip(job.allocation()).map(|(site, own)| site.kernels_cpus(&own.cpus));
            let written = || self.hierarchy.configured(&self.hierarchy.directory(path), Resource::Cpus);
            job.is_borne_out && cpus.is_some_and(|cpus| cpus != written())
        };
        self.jobs.iter().filter(is_misplaced).map(|(_, job)| (job.id, job.asked_at()))
    }

    pub(super) fn has_a_new_witness(&self) -> bool {
        let mut waiting = self.jobs.iter().filter(|(_, job)| !job.is_borne_out && job.allocation().is_some());
        waiting.any(|(path, _)| !witness(&self.hierarchy, path).is_empty())
    }

    /// A job that is requeued can come back to its cgroup. One whose device has gone to a later job may be over.
    fn drop_outdated_answers(&mut self) {
        let is_whole = |name: &String| {
            self.site.iter().any(|site| site.gres.get(name).is_some_and(|own| !own.is_shared))
        };
        let collide = |one: &Followed, other: &Followed| {
            let Some((own, theirs)) = one.allocation().zip(other.allocation()) else { return false };
            let is_theirs = |(name, indexes): (&String, &CpuSet)| {
                is_whole(name) && theirs.gres.get(name).is_some_and(|others| others.intersects(indexes))
            };
            one.asked_at() != other.asked_at() && own.gres.iter().any(is_theirs)
        };
        let pairs = self.jobs.values().array_combinations().filter(|[one, other]| collide(one, other));
        let colliding: BTreeSet<_> = pairs.flatten().map(|job| job.id).collect();
        for (path, job) in &mut self.jobs {
            if colliding.contains(&job.id) || !self.hierarchy.is_populated(path) {
                (job.answer, job.is_borne_out) = (None, false);
            }
        }
    }

    fn promise_to_jobs(&mut self, site: &Site, promises: &mut Promises) {
        let (mut seen, mut twice) = (CpuSet::default(), CpuSet::default());
        for cpus in self.jobs.values().filter_map(|job| Some(&job.allocation()?.cpus)) {
            (twice, seen) = (&twice | &(&seen & cpus), &seen | cpus);
        }
        for (path, followed) in &mut self.jobs {
            let Workload { holder, name, .. } = &followed.workload;
            promises.list(&holder.group);
            let job = match &followed.answer {
                Some((_, Ok(Some(job)))) => job,
                Some((_, Ok(None))) => {
                    promises.leave_unchecked(
                        holder,
                        name,
                        "which runs here though the controller does not have it".to_owned(),
                    );
                    continue;
                }
                Some((_, Err(error))) => {
                    promises.doubt(&holder.group, followed.doubt(error));
                    continue;
                }
                None if self.hierarchy.is_populated(path) => {
                    promises.doubt(&holder.group, followed.doubt("the controller has not answered yet"));
                    continue;
                }
                None => continue,
            };
            give_gres(site, job, &followed.workload, &mut self.resolver, promises);
            let Some(allocation) = &job.allocation else {
                if job.is_running {
                    promises.leave_unchecked(
                        holder,
                        name,
                        format!("which the controller does not have on node {}", site.node),
                    );
                }
                continue;
            };
            let cpus = site.kernels_cpus(&allocation.cpus);
            if !followed.is_borne_out {
                let steps = witness(&self.hierarchy, path);
                followed.is_borne_out = !steps.is_empty() && steps.is_subset(&cpus);
                if !site.confines_cores {
                    promises.leave_unchecked(
                        holder,
                        name,
                        "whose cores are in no cpuset without task/cgroup and ConstrainCores".to_owned(),
                    );
                } else if steps.is_empty() {
                    promises.leave_unchecked(holder, name, "none of whose steps has a cpuset".to_owned());
                } else if !followed.is_borne_out {
                    let cause = format!(
                        "its CPU_IDs={} would be CPUs {cpus}, but its steps were given {steps}",
                        allocation.cpus
                    );
                    promises.doubt(&holder.group, followed.doubt(cause));
                }
            }
            let may_be_joined = match self.partitions.get(&job.partition) {
                Some(Sharing::Never) => false,
                Some(Sharing::OnRequest) => job.asks_to_share,
                Some(Sharing::Always) | None => true,
            };
            if followed.is_borne_out {
                // A suspended job keeps its cpuset while another runs there.
                promises.pin(
                    holder,
                    &cpus,
                    job.is_running && !may_be_joined && !allocation.cpus.intersects(&twice),
                );
                self.is_numbering_borne_out = true;
            }
        }
    }

    fn promise_to_daemon(&mut self, site: &Site, promises: &mut Promises) {
        let Some(Workload { holder, name, .. }) = &self.daemon else { return };
        promises.list(&holder.group);
        let specialised = site.kernels_cpus(&site.specialised);
        if specialised.is_empty() || !site.confines_cores {
            return;
        }
        let others = || &cpusets::online_cpus().unwrap_or_default() - &specialised;
        let cpus = if site.is_daemon_off_spec { others() } else { specialised.clone() };
        let directory = self.hierarchy.directory(name.cgroup.as_deref().unwrap_or_default());
        self.is_numbering_borne_out |=
            specialised == site.specialised || self.hierarchy.configured(&directory, Resource::Cpus) == cpus;
        if self.is_numbering_borne_out {
            promises.pin(holder, &cpus, false);
        }
    }
}
