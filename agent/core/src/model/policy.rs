//! What the kernel is to watch and refuse.

use std::collections::{BTreeMap, BTreeSet};

use super::{CgroupId, CpuSet, DeviceNumber, GroupId, Time};

/// Which values one cpuset file accepts. With nothing permitted, it accepts all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SetGuard {
    /// Each with the time until which it is, and without the ignored CPUs.
    pub permitted: BTreeMap<CpuSet, Time>,
    /// Other values are refused only if they hold a protected CPU.
    pub only_protected: bool,
    /// Until then the same goes by the lenient mask, since an earlier limit still holds.
    pub lenient_until: Time,
    /// What the runtime and systemd have stored, and may write again.
    pub stored: Option<CpuSet>,
    /// Until then the orchestrator, the runtime and systemd may write anything.
    pub spared_until: Time,
}

/// Names a pool entry. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolId(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub enum CpuGuard {
    Own(SetGuard),
    /// The guard of this pool entry, which can change without the workload's.
    Pool(PoolId),
}

impl Default for CpuGuard {
    fn default() -> Self {
        Self::Own(SetGuard::default())
    }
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
    pub cpus: CpuGuard,
    pub mems: SetGuard,
    pub devices: DeviceGuard,
    pub granted: BTreeSet<DeviceNumber>,
    /// The cgroup inside it where its runtime keeps the processes.
    pub leaf: Option<CgroupId>,
    /// Its own writes count as the orchestrator's.
    pub is_orchestrator: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Masks {
    /// Exclusive CPUs that no shared workload may be given.
    pub protected: CpuSet,
    /// The protected CPUs that no earlier limit includes either.
    pub lenient: CpuSet,
    pub ignored: CpuSet,
}

/// Applied in the order given, these never pass through a state that refuses something legitimate.
#[derive(Clone, Debug, PartialEq)]
pub enum PolicyChange {
    /// Stop refusing, and forget all workloads, pools and devices. The whole policy follows.
    Reset,
    /// Stop refusing.
    Disarm,
    Masks(Masks),
    /// `None` forgets the entry, after which any workload that refers to it is refused no CPUs.
    Pool(PoolId, Option<SetGuard>),
    /// `None` forgets the cgroup.
    Workload(CgroupId, Option<Guard>),
    /// The devices to watch, and whether a foreign open of each is refused.
    Devices(BTreeMap<DeviceNumber, bool>),
    /// The pods that may not start, by UID, and until when. This holds whether or not the policy is armed.
    Holds(BTreeMap<GroupId, Time>),
    /// Refuse, for as long as the kernel's generation is this one, and renew the lease.
    Arm(u64),
}
