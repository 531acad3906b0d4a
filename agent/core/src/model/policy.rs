//! What the kernel is to watch and refuse.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{CgroupId, CpuSet, DeviceNumber, Time};

/// Which values one cpuset file accepts. With nothing permitted, it accepts all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SetGuard {
    /// Without the ignored CPUs.
    pub permitted: BTreeSet<CpuSet>,
    /// Other values are refused only if they hold a protected CPU.
    pub only_protected: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DeviceGuard {
    #[default]
    Off,
    /// From its first own program on, which the kernel sees before the agent does.
    OnceStarted,
    On,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guard {
    pub cpus: SetGuard,
    pub mems: SetGuard,
    pub devices: DeviceGuard,
    pub granted: BTreeSet<DeviceNumber>,
    /// The orchestrator, the runtime and systemd may write anything to it.
    pub spares_orchestrator: bool,
    /// Its own writes count as the orchestrator's.
    pub is_orchestrator: bool,
}

/// Applied in the order given, these never pass through a state that refuses something legitimate.
#[derive(Clone, Debug, PartialEq)]
pub enum PolicyChange {
    /// Stop refusing.
    Disarm,
    Masks {
        protected: CpuSet,
        ignored: CpuSet,
    },
    /// `None` forgets the cgroup.
    Workload(CgroupId, Option<Guard>),
    /// The devices to watch, and whether a foreign open of each is refused.
    Devices(BTreeMap<DeviceNumber, bool>),
    /// The pods that may not start, by UID, and until when. This holds whether or not the policy is armed.
    Holds(BTreeMap<Arc<str>, Time>),
    /// Refuse, for as long as the kernel's generation is this one, and renew the lease.
    Arm(u64),
}
