//! What every subject may read. Only the engine changes it.

use std::sync::Arc;
use std::time::SystemTime;

use crate::ledger::{CurrentLedger, Ledgers};
use crate::model::{AuthorityId, CpuSet, Holder, Role, Setup, Time, WorkloadName};
use crate::settings::Settings;
use crate::workloads::{Tracked, Workloads};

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
    pub ledgers: Ledgers,
    pub workloads: Workloads,
    pub setup: Setup,
    /// The authority whose `setup` that is.
    pub setup_by: AuthorityId,
    /// Since when an NRI plugin has been away. Nothing pins the containers that were created after that.
    pub plugin_away_since: Option<Time>,
    /// To how many device plugins the kubelet is connected, and when that was looked at.
    pub device_plugins: (usize, Time),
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
            ledgers: Ledgers::default(),
            workloads: Workloads::default(),
            setup: Setup::default(),
            setup_by: AuthorityId::default(),
            plugin_away_since: None,
            device_plugins: (0, Time::ZERO),
        }
    }

    /// The ledger by which this workload is judged.
    pub fn ledger_of(&self, tracked: &Tracked) -> &CurrentLedger {
        self.ledgers.get(tracked.judge)
    }

    /// Call this when an overlay has come, changed or gone.
    pub(crate) fn choose_judges(&mut self) {
        self.workloads
            .iter_mut()
            .for_each(|tracked| tracked.judge = self.ledgers.judge_of(&tracked.workload));
    }

    pub fn is_under_an_api(&self, tracked: &Tracked) -> bool {
        self.ledgers.is_under_an_api(self.ledger_of(tracked))
    }

    /// The exclusive CPUs of a pod's containers, if this sandbox works in their stead.
    pub fn sandboxs_cpus(&self, tracked: &Tracked) -> CpuSet {
        let group = &tracked.holder().group;
        let stands_in =
            tracked.workload.role == Role::Sandbox && !self.workloads.members(group).any(Tracked::is_judged);
        let entries = self.ledger_of(tracked).last_cpus().filter(|_| stands_in).into_iter();
        let entries = entries.flat_map(|cpus| cpus.exclusive.range(Holder::new(group, "")..));
        CpuSet::union_of(entries.take_while(|(holder, _)| holder.group == *group).map(|(_, cpus)| cpus))
    }

    /// Names a holder, also when it has no cgroup yet.
    pub fn name_of(&self, holder: &Holder) -> Arc<WorkloadName> {
        self.ledgers.name_of(holder, &self.workloads)
    }
}
