//! The engine's picture of the node, for people and for metrics.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Engine;
use super::brake::Matter;
use crate::model::{Action, CpuSet, Sockets, Time, WorkloadName};

/// A running workload.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WorkloadView {
    pub name: Arc<WorkloadName>,
    /// What it was promised alone.
    pub exclusive_cpus: CpuSet,
    pub promised_mems: CpuSet,
    /// Where it can run.
    pub cpus: CpuSet,
    pub mems: CpuSet,
    /// Those of `cpus` that another holds exclusively.
    pub intrudes_on: CpuSet,
}

impl Engine {
    pub fn workload_views(&self) -> Vec<WorkloadView> {
        let running =
            self.node.workloads.iter().filter(|(_, tracked)| tracked.is_judged() || tracked.state.is_at_work);
        let views = running.map(|(cgroup, tracked)| {
            let (holder, state) = (&tracked.workload.holder, &tracked.state);
            let mems = self.ledger.mems.value.as_ref().and_then(|mems| mems.get(holder));
            WorkloadView {
                name: tracked.name().clone(),
                exclusive_cpus: self.own_cpus(holder).cloned().unwrap_or_default(),
                promised_mems: mems.cloned().unwrap_or_default(),
                cpus: state.cpus.effective.clone(),
                mems: state.mems.effective.clone(),
                intrudes_on: CpuSet::union_of(
                    self.victims(*cgroup, &state.cpus.effective).iter().map(|(_, cpus)| cpus),
                ),
            }
        });
        views.collect()
    }

    pub fn sockets(&self) -> &Sockets {
        &self.plugins.sockets
    }

    /// Each part of the ledger, and whether it can be believed.
    pub fn ledger_parts(&self) -> impl Iterator<Item = (&'static str, bool)> + use<> {
        let ledger = &self.ledger;
        let cpus = ledger.cpus.doubt.is_none() && !self.promises.contradictory;
        [("cpus", cpus), ("memory", ledger.mems.doubt.is_none()), ("devices", ledger.devices.doubt.is_none())]
            .into_iter()
    }

    /// When the authority last stood behind the ledger.
    pub fn confirmed_at(&self) -> Option<Time> {
        self.confirmed_at.max(self.reconfirmed_at)
    }

    /// How often each was taken in this run.
    pub fn actions(&self) -> &BTreeMap<Action, u64> {
        &self.findings.actions
    }

    /// The parts of the ledger for which the action limit was reached.
    pub fn held_by_the_brake(&self) -> Vec<&'static str> {
        self.brake.held().map(Matter::name).collect()
    }
}
