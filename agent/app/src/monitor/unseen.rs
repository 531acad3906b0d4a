//! What the hooks have missed: runs that the kernel skipped, and cpusets that changed with no event.

use std::time::Duration;

use allocguard_core::model::{CgroupId, Resource, Time};

use super::Monitor;
use crate::kernel::{Capability, capability_of};

/// A writer can lose its CPU between the change and the hook.
const EVENT_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Unseen {
    /// Each with when the old value was last read, and when the new one first.
    changes: Vec<(CgroupId, Resource, Time, Time)>,
    /// When something last happened that changes cpusets with no event, or that was counted already.
    pub explained_at: Time,
}

impl Unseen {
    pub fn note(&mut self, cgroup: CgroupId, resource: Resource, (since, seen): (Time, Time)) {
        self.changes.push((cgroup, resource, since, seen));
    }
}

impl Monitor {
    /// Call this once all events before `now` have been taken in.
    pub(super) fn count_unseen_changes(&mut self, now: Time) {
        let has_hook = self.kernel.as_ref().is_some_and(|kernel| kernel.has_proven(Capability::CpusetWrites));
        let due = self.unseen.changes.extract_if(.., |(.., seen)| *seen + EVENT_DELAY <= now);
        let unexplained = due.filter(|(cgroup, resource, since, _)| {
            let has_no_event =
                self.workloads.get(cgroup).is_some_and(|known| known.written_at[*resource as usize] < *since);
            has_hook && has_no_event && self.unseen.explained_at < *since
        });
        self.lost_events += unexplained.count() as u64;
    }

    /// Looks at whatever a skipped program would have told of.
    pub(super) fn make_up_for_skips(&mut self) {
        let skips = self.kernel.as_mut().map(|kernel| kernel.skips.take_all()).unwrap_or_default();
        for capability in
            skips.iter().filter(|(_, count)| *count > 0).filter_map(|(name, _)| capability_of(name))
        {
            match capability {
                Capability::CgroupEvents | Capability::TaskMoves | Capability::DeviceDenials => {
                    self.schedule.scan_next()
                }
                Capability::CharDeviceOpens | Capability::BlockDeviceOpens | Capability::PassedDevices => {
                    self.next_descriptor_scan = Time::ZERO;
                }
                Capability::LedgerSignal | Capability::ConfigWrites | Capability::DeviceUnbinds => {
                    self.request_ledger()
                }
                Capability::SocketEvents | Capability::NriRegistrations => self.plugins.search_all(),
                _ => {}
            }
        }
        self.skips.extend(skips);
    }
}
