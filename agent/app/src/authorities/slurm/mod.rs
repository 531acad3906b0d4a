//! Slurm, on cgroup v2. The node keeps no record of a job's cores, so the controller is asked.
//!
//! A controller serves thousands of nodes. So it is asked about a job once, and again only before a verdict on it.

mod answers;
mod hostlist;
mod inquiry;
mod ledger;
mod numbering;
mod programs;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allocguard_core::model::{Holder, Terms, Time, Workload, WorkloadName};
use anyhow::Result;
use async_trait::async_trait;

use self::answers::{Job, Sharing};
use self::inquiry::{Answer, Site};
use self::programs::Programs;
use super::devices::Resolver;
use super::secondary::Demand;
use super::{Authority, Kind, News, Pace, Reading, Recognition};
use crate::clients::{Asked, backoff};
use crate::host::cgroups::{self, Hierarchy};
use crate::host::clock;
use crate::host::watch::Watch;

pub const KIND: Kind = Kind {
    name: "slurm",
    title: "Slurm",
    covers: "jobs' cores and GRES devices, and slurmd's specialised cores",
    start: |surroundings| Ok(Box::new(Slurm::new(surroundings)?)),
    setting: |settings| settings.slurm,
    may_own: |path| place(path).is_some(),
    daemons: &DAEMONS,
    unchecked: |surroundings, standing| {
        let is_v1 = standing.is_followed && surroundings.hierarchy().is_ok_and(|hierarchy| hierarchy.is_v1());
        is_v1.then(|| "Slurm's jobs, which are followed only on cgroup v2".to_owned())
    },
    terms: Terms {
        overlaps_knowingly: true,
        plugs_devices: true,
        pins_at_creation: false,
        ..Kind::SECONDARY.terms
    },
    ..Kind::SECONDARY
};

const DAEMONS: [&str; 2] = ["slurmd", "slurmstepd"];
/// Debian puts the node's name in front.
const STEPS_SCOPE: &str = "slurmstepd.scope";
const LEAST_PAUSE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);
/// With nothing to ask, this often shows that the controller can still be read.
const HEARTBEAT: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
enum Place {
    Daemon,
    Job(u32),
    /// A job whose cgroup does not have its number.
    Opaque,
}

fn place(cgroup_path: &str) -> Option<Place> {
    let (above, leaf) = cgroup_path.strip_prefix("/system.slice")?.rsplit_once('/')?;
    match leaf {
        "slurmd.service" if above.is_empty() => Some(Place::Daemon),
        _ if ["system", "slurmd"].contains(&leaf)
            || !above.ends_with(STEPS_SCOPE)
            || above.rfind('/') != Some(0) =>
        {
            None
        }
        _ => Some(leaf.strip_prefix("job_").and_then(|id| id.parse().ok()).map_or(Place::Opaque, Place::Job)),
    }
}

/// A job's cgroup.
struct Followed {
    id: u32,
    workload: Workload,
    /// When it was asked about, and the answer. The job is `None` if the controller does not have it.
    answer: Option<(Time, Result<Option<Job>, String>)>,
    /// One of its steps has been seen on the CPUs that the answer stands for.
    is_borne_out: bool,
}

struct Slurm {
    /// By cgroup path.
    jobs: BTreeMap<String, Followed>,
    daemon: Option<Workload>,
    programs: Option<Programs>,
    site: Option<Arc<Site>>,
    partitions: BTreeMap<String, Sharing>,
    /// Why the last inquiry has failed.
    problem: Option<String>,
    inquiry: Asked<Result<Answer>>,
    /// When the last inquiry began, and when the next is due.
    asked_at: Option<Time>,
    due: Time,
    has_answered: bool,
    /// The ledger has all that the controller knew at this time.
    current_at: Time,
    /// The order of Slurm's CPU numbers has been seen to be right.
    is_numbering_borne_out: bool,
    /// A verdict waits, so the jobs that are not where they belong are asked about again.
    is_demanded: Cell<bool>,
    demand: Demand,
    hierarchy: Hierarchy,
    resolver: Resolver,
}

fn workload(name: &str, job: Option<u32>, cgroup_path: &str) -> Workload {
    let name = WorkloadName {
        name: format!("{}/{name}", KIND.name),
        authority: Some(KIND.name.to_owned()),
        job: job.map(|id| id.to_string()),
        cgroup: Some(cgroup_path.to_owned()),
        ..WorkloadName::default()
    };
    Workload::new(Holder::new(&name.name, ""), name)
}

impl Slurm {
    fn new(surroundings: &super::Surroundings) -> Result<Self> {
        let (jobs, daemon, programs, site, partitions, problem, inquiry, asked_at) = Default::default();
        let (due, has_answered, current_at, is_numbering_borne_out, is_demanded, demand) = Default::default();
        Ok(Self {
            jobs,
            daemon,
            programs,
            site,
            partitions,
            problem,
            inquiry,
            asked_at,
            due,
            has_answered,
            current_at,
            is_numbering_borne_out,
            is_demanded,
            demand,
            hierarchy: surroundings.hierarchy()?,
            resolver: Resolver::new(Vec::new()),
        })
    }

    /// A new slurmd may have a new configuration. Jobs run on without one, and are asked about as before.
    fn find_programs(&mut self) {
        if self.programs.as_ref().is_none_or(|known| !known.is_of_a_live_daemon())
            && let Some(found) =
                Programs::find().filter(|found| self.programs.is_none() || found.is_of_a_live_daemon())
        {
            (self.programs, self.site, self.due) = (Some(found), None, Time::ZERO);
        }
    }

    /// Jobs run on while slurmd is down.
    fn has_jobs_yet_to_be_named(&self) -> bool {
        let units = cgroups::children(&self.hierarchy.directory("/system.slice")).into_iter();
        let scopes = units.filter(|unit| unit.to_string_lossy().ends_with(STEPS_SCOPE));
        let mut paths =
            scopes.flat_map(|scope| cgroups::children(&scope)).map(|job| self.hierarchy.path_at(&job));
        paths.any(|path| place(&path).is_some() && self.hierarchy.is_populated(&path))
    }

    fn unasked_jobs(&self) -> impl Iterator<Item = u32> {
        let unasked =
            self.jobs.iter().filter(|(path, job)| job.answer.is_none() && self.hierarchy.is_populated(path));
        unasked.map(|(_, job)| job.id)
    }

    /// Begins an inquiry if one is due, or else brings the next forward as far as there is something to ask.
    fn inquire(&mut self) {
        if self.inquiry.is_pending() || self.take_answer() {
            return;
        }
        let (now, mut wanted) = (clock::now(), Vec::from_iter(self.unasked_jobs()));
        if self.is_demanded.get() {
            wanted.extend(self.misplaced_jobs().map(|(id, _)| id));
            self.is_demanded.set(!wanted.is_empty());
        }
        if !wanted.is_empty() && self.problem.is_none() {
            self.due = self.due.min(self.asked_at.unwrap_or_default() + LEAST_PAUSE);
        }
        if self.due <= now {
            self.inquiry = Asked::new(inquiry::ask(self.programs.clone(), self.site.clone(), wanted));
            (self.asked_at, self.due) = (Some(now), now + HEARTBEAT);
            self.is_demanded.set(false);
        }
    }

    /// Returns whether one had come.
    fn take_answer(&mut self) -> bool {
        let Some(answer) = self.inquiry.take() else { return false };
        self.has_answered = true;
        match answer {
            Ok(Answer { site, partitions, jobs }) => {
                // It is of the earlier slurmd if a new one has come meanwhile.
                let is_current = self.due != Time::ZERO;
                (self.site, self.partitions, self.problem) = (is_current.then_some(site), partitions, None);
                for job in self.jobs.values_mut() {
                    let new =
                        jobs.get(&job.id).cloned().map(|answer| (self.asked_at.unwrap_or_default(), answer));
                    job.answer = new.or(job.answer.take());
                }
            }
            Err(error) => {
                self.due = clock::now() + RETRY + backoff::jittered(RETRY);
                self.problem = Some(format!("{error:#}"));
            }
        }
        self.demand.make();
        true
    }
}

#[async_trait(?Send)]
impl Authority for Slurm {
    fn describe(&self) -> Result<String> {
        Ok(KIND.title.to_owned()
            + &self.site.as_ref().map(|site| format!(", node {}", site.node)).unwrap_or_default())
    }

    fn read(&mut self, _watch: &mut Watch, _pace: Pace) -> Reading {
        self.take_answer();
        self.find_programs();
        let reading = self.take_reading();
        self.inquire();
        reading
    }

    fn recognise(&mut self, cgroup_path: &str, _may_ask: bool) -> Recognition {
        match place(cgroup_path).filter(|_| !self.hierarchy.is_v1()) {
            None => Recognition::NotAWorkload,
            Some(Place::Opaque) => Recognition::Unnamed,
            // Prologs and health checks run there.
            Some(Place::Daemon) => {
                let new = || Workload { manages_devices: true, ..workload("slurmd", None, cgroup_path) };
                Some(self.daemon.get_or_insert_with(new).clone()).into()
            }
            Some(Place::Job(id)) => {
                let workload = workload(&id.to_string(), Some(id), cgroup_path);
                let new = Followed { id, workload: workload.clone(), answer: None, is_borne_out: false };
                self.jobs.entry(cgroup_path.to_owned()).or_insert(new);
                Some(workload).into()
            }
        }
    }

    /// A step's cpuset comes a moment after its job's, and with no event that has the ledger read.
    fn is_as_last_read(&mut self) -> bool {
        !self.has_a_new_witness() && self.unasked_jobs().next().is_none() && self.resolver.is_host_unchanged()
    }

    fn has_answered(&self) -> bool {
        self.has_answered
            && (self.problem.is_some() || (self.site.is_some() && self.unasked_jobs().next().is_none()))
    }

    async fn news(&mut self) -> News {
        loop {
            let (is_pending, pause) = (self.inquiry.is_pending(), self.due.saturating_sub(clock::now()));
            if !is_pending {
                self.take_answer();
            }
            tokio::select! {
                news = self.demand.news() => return news,
                () = self.inquiry.arrival() => {}
                () = tokio::time::sleep(pause), if !is_pending => self.inquire(),
            }
        }
    }

    fn read_afresh(&self) {
        self.is_demanded.set(true);
        self.demand.make();
    }

    fn is_absent(&mut self) -> bool {
        self.find_programs();
        let has_daemon =
            self.daemon.is_some() || self.programs.as_ref().is_some_and(Programs::is_of_a_live_daemon);
        self.jobs.is_empty() && !has_daemon && !self.has_jobs_yet_to_be_named()
    }

    fn forget(&mut self, cgroup_path: &str) {
        self.jobs.remove(cgroup_path);
        self.daemon.take_if(|_| place(cgroup_path) == Some(Place::Daemon));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_jobs_own_cgroup_is_a_workload() {
        let cases = [
            ("slurmd.service", Some(Place::Daemon)),
            ("slurmstepd.scope/job_7", Some(Place::Job(7))),
            ("n1_slurmstepd.scope/job_7", Some(Place::Job(7))),
            ("slurmstepd.scope/sEKNKTV3WPV500", Some(Place::Opaque)),
            ("slurmstepd.scope/job_7/step_0", None),
            ("slurmstepd.scope/system", None),
            ("slurmstepd.scope/slurmd", None),
            ("slurmstepd.scope", None),
            ("docker-0a.scope/system.slice/slurmstepd.scope/job_7", None),
        ];
        for (below, expected) in cases {
            assert_eq!(place(&format!("/system.slice/{below}")), expected, "{below}");
        }
    }
}
