//! Keeping host processes and interrupts off exclusive CPUs, by the host's own settings.
//!
//! Nothing here limits a workload's cgroup or one above it. So a fence that a dead agent has left can keep the host off
//! CPUs that are free again, but never keeps a workload off any.

mod pass;
mod pins;
mod posts;
mod site;

use std::collections::BTreeSet;
use std::time::Duration;

use allocguard_core::model::{CgroupId, CpuSet, FencePlan, FenceReport, Time};
use anyhow::{Result, ensure};
use tokio::task::JoinSet;

use self::site::Site;
use crate::authorities::Authorities;
use crate::host::cgroups::Hierarchy;
use crate::host::clock;
use crate::workloads::Inventory;

/// So that a program that keeps moving something back cannot keep the agent busy.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// A service fails to start if the CPUs of its `CPUAffinity` are taken away before it has asked for them.
const START_OF_A_UNIT: Duration = Duration::from_secs(2);
/// A restarted irqbalance has forgotten its ban, and nothing tells of that.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Fence {
    /// Only the agent of a node may put one up or take one down.
    pub is_on: bool,
    plan: FencePlan,
    /// The cgroups whose units are fenced one by one.
    open: BTreeSet<CgroupId>,
    /// The new cgroups in those, each with when its unit has had the time to start.
    starting: Vec<(CgroupId, Time)>,
    due: Option<Time>,
    began_at: Time,
    /// One at a time. systemd is slow to answer, so it runs beside the main loop.
    pass: JoinSet<FenceReport>,
}

impl Fence {
    pub fn follow(&mut self, plan: FencePlan) {
        let is_idle = plan.cpus.is_empty() && self.plan.cpus.is_empty() && !posts::exist();
        self.plan = plan;
        if self.is_on && !is_idle {
            self.due = Some(Time::ZERO);
        }
    }

    pub fn note_new_cgroup(&mut self, cgroup: CgroupId, parent: CgroupId) {
        if self.open.contains(&parent) {
            let started = clock::now() + START_OF_A_UNIT;
            self.starting.push((cgroup, started));
            self.due = self.due.map(|due| due.min(started));
        }
    }

    pub fn note_steering(&mut self, cpus: Option<&CpuSet>) {
        if cpus.unwrap_or(&self.plan.cpus).intersects(&self.plan.cpus) {
            self.renew_soon();
        }
    }

    fn renew_soon(&mut self) {
        self.due = self.due.map(|due| due.min(self.began_at + LEAST_PAUSE));
    }

    pub fn due(&self) -> Option<Time> {
        self.due.filter(|_| self.pass.is_empty())
    }

    /// Begins a pass if one is due.
    pub fn advance(&mut self, inventory: &Inventory, authorities: &Authorities) {
        let now = clock::now();
        if self.due().is_some_and(|due| due <= now) {
            let mut site;
            (site, self.open) = Site::survey(inventory, &self.plan, authorities);
            self.starting.retain(|(_, started)| now < *started);
            site.starting =
                self.starting.iter().map(|(id, _)| inventory.tree.path(*id).to_string()).collect();
            let next = self
                .starting
                .first()
                .map_or(now + LONGEST_PAUSE, |(_, started)| (now + LEAST_PAUSE).max(*started));
            (self.began_at, self.due) = (now, (!self.plan.cpus.is_empty()).then_some(next));
            self.pass.spawn(pass::run(site));
        }
    }

    pub async fn next_report(&mut self) -> FenceReport {
        let report = match self.pass.join_next().await {
            Some(report) => report.unwrap_or_default(),
            None => std::future::pending().await,
        };
        if !report.gaps.is_empty() {
            self.due.get_or_insert(self.began_at + LONGEST_PAUSE);
        }
        report
    }

    /// Returns once no pass is under way, and begins no other.
    pub async fn halt(&mut self) -> Option<FenceReport> {
        (self.is_on, self.due) = (false, None);
        self.pass.join_next().await?.ok()
    }
}

/// Puts back all that any agent has changed. The report's gaps are what could not be.
pub async fn take_down() -> Result<FenceReport> {
    if !posts::exist() {
        return Ok(FenceReport::default());
    }
    Ok(pass::run(Site::bare(Hierarchy::find()?)).await)
}

pub fn ensure_gone(report: &FenceReport) -> Result<()> {
    ensure!(
        report.gaps.is_empty(),
        "part of the fence still stands: {}. Run `allocguard disarm` again later",
        report.gaps.join("; ")
    );
    Ok(())
}
