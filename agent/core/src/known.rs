//! What every subject may read. Only the engine changes it.

use std::sync::Arc;
use std::time::SystemTime;

use crate::ledger::CurrentLedger;
use crate::model::{CpuSet, Holder, Setup, Time, WorkloadName};
use crate::settings::Settings;
use crate::workloads::Workloads;

pub struct Known {
    pub settings: Settings,
    /// When the input that is being handled came.
    pub now: Time,
    /// Every event before this time has been handled.
    pub caught_up: Time,
    /// The date at [`Time::ZERO`].
    pub booted: SystemTime,
    pub online: CpuSet,
    pub memory_nodes: CpuSet,
    pub ledger: CurrentLedger,
    pub workloads: Workloads,
    pub setup: Setup,
    /// Since when an NRI plugin has been away. Nothing pins the containers that were created after that.
    pub plugin_away_since: Option<Time>,
}

impl Known {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            now: Time::ZERO,
            caught_up: Time::ZERO,
            booted: SystemTime::UNIX_EPOCH,
            online: CpuSet::default(),
            memory_nodes: CpuSet::default(),
            ledger: CurrentLedger::default(),
            workloads: Workloads::default(),
            setup: Setup::default(),
            plugin_away_since: None,
        }
    }

    /// Names a holder, also when it has no cgroup yet.
    pub fn name_of(&self, holder: &Holder) -> Arc<WorkloadName> {
        self.ledger.name_of(holder, &self.workloads)
    }
}
