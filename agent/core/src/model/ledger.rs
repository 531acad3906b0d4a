//! What an authority has promised, and how far that can be trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    CpuSet, DeviceAllocation, DeviceLedger, GroupId, Holder, Overlay, PodName, ResourceName, TaskRunner,
    Time, WorkloadName,
};

/// Tells the authorities of a node apart. The core gives the number no other meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AuthorityId(pub u8);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// What the settings call the authority.
    #[serde(default)]
    pub name: String,
    /// What a sentence calls the authority, such as "the kubelet".
    pub title: String,
    pub terms: Terms,
    pub cpus: Part<CpuLedger>,
    pub mems: Part<BTreeMap<Holder, CpuSet>>,
    pub devices: Part<DeviceLedger>,
    pub roster: Option<Roster>,
    pub reconciler: Reconciler,
    /// How long the authority may take to bring a cgroup in line with a change. With none, each change is a fault at first.
    pub grace: Duration,
    /// Given if part of it comes from an API, whose changes the kernel cannot see.
    pub api: Option<ApiLedger>,
    /// What else places containers, where the authority's own files show that.
    pub other_placer: Option<String>,
    /// Given by an authority that runs no workloads of its own.
    pub overlay: Option<Overlay>,
    /// Nothing is refused or repaired by this ledger, whatever the mode, and it takes nothing from the others.
    #[serde(default)]
    pub is_only_watched: bool,
}

/// An authority's habits, which decide what counts as legitimate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// Anyone's script may apply the ledger. Otherwise only the authority and its runtime do, and a stranger has no grace.
    pub is_applied_by_anyone: bool,
    /// A workload keeps its exclusive CPUs for as long as it runs, so an entry that goes is a fault of the ledger.
    pub entries_are_for_life: bool,
    /// A workload has its CPUs from its start. Otherwise its first value may take the whole grace.
    pub pins_at_creation: bool,
    /// Its containers pass through NRI, where a plugin can place them in its stead.
    pub is_open_to_nri: bool,
    /// Nothing tells of a change to its record, so that is read whenever a workload starts, ends or is moved.
    pub is_read_on_demand: bool,
    /// It knows of all its pins, so one on another workload's exclusive CPUs is meant.
    pub overlaps_knowingly: bool,
    /// It can move a workload to other memory nodes and not record that.
    pub moves_memory_unrecorded: bool,
    /// A running workload can have a right to a device before its record can be read.
    pub plugs_devices: bool,
}

impl Terms {
    pub const NONE: Self = Self {
        is_applied_by_anyone: false,
        entries_are_for_life: false,
        pins_at_creation: false,
        is_open_to_nri: false,
        is_read_on_demand: false,
        overlaps_knowingly: false,
        moves_memory_unrecorded: false,
        plugs_devices: false,
    };
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ApiLedger {
    /// The live groups that the API has.
    pub groups: BTreeSet<GroupId>,
    /// The groups that are the orchestrator's own agents, whose writes count as the orchestrator's.
    pub agents: BTreeSet<GroupId>,
    /// By group, the one for which it holds its CPUs in reserve. Both may name the same ones.
    #[serde(default)]
    pub reservations: BTreeMap<GroupId, GroupId>,
    pub disputes: Vec<Dispute>,
    /// The authority that the operator has ranked first, whose word the rest of the ledger then is.
    pub winner: Option<String>,
    pub runner: Option<TaskRunner>,
    /// The groups whose own record of CPUs cannot be read. The other groups stay guarded.
    pub unreadable_cpus: BTreeMap<GroupId, Doubt>,
    /// The groups whose own record of devices cannot be read.
    pub unreadable_devices: BTreeMap<GroupId, Doubt>,
}

/// Two authorities place one workload differently.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dispute {
    pub holder: Holder,
    /// Each authority, and its CPUs. `None` is its shared pool.
    pub claims: [(String, Option<CpuSet>); 2],
    /// All the CPUs that either authority gives to the workload's group alone.
    pub cpus: CpuSet,
}

/// Where a workload may run, if neither the pool nor an exclusive entry says all of that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limit {
    /// It is promised all of these.
    pub least: CpuSet,
    /// This can include CPUs that are exclusive to others, who lend them.
    pub most: CpuSet,
    /// The authority may also have put it on these and not recorded that. Nobody else may.
    pub unrecorded: CpuSet,
    /// What a repair gives it, if it has had nothing within `most`.
    pub usual: CpuSet,
}

impl Limit {
    pub fn exactly(cpus: &CpuSet) -> Self {
        Self { least: cpus.clone(), ..Self::within(cpus.clone()) }
    }

    pub fn within(cpus: CpuSet) -> Self {
        Self { most: cpus.clone(), usual: cpus, ..Self::default() }
    }
}

impl Ledger {
    /// The device allocations, in doubt or not.
    pub fn allocations(&self) -> &[DeviceAllocation] {
        self.devices.value.as_ref().map_or(&[], |devices| &devices.allocations)
    }
}

/// One subject of a ledger. With neither a value nor a doubt, nothing of the kind is promised.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part<T> {
    pub value: Option<T>,
    pub doubt: Option<Doubt>,
}

impl<T> Default for Part<T> {
    fn default() -> Self {
        Self { value: None, doubt: None }
    }
}

impl<T> Part<T> {
    pub fn trusted(value: T) -> Self {
        Self { value: Some(value), doubt: None }
    }

    pub fn unreadable(doubt: Doubt) -> Self {
        Self { value: None, doubt: Some(doubt) }
    }

    /// The value, if judgements may rest on it.
    pub fn usable(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.doubt.is_none())
    }
}

/// Why a part cannot be used. Action stops at once; the finding waits for `patience`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Doubt {
    pub file: String,
    pub cause: String,
    /// How long this state can last in the normal course of a save.
    pub patience: Duration,
}

impl Doubt {
    pub fn new(file: impl ToString, cause: impl ToString) -> Self {
        Self {
            file: file.to_string(),
            cause: super::abridged(&cause.to_string()),
            patience: Duration::from_secs(3),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CpuLedger {
    pub pool: CpuSet,
    /// A shared workload may run on any part of the pool. The kubelet always gives all of it.
    pub pool_is_a_limit: bool,
    pub exclusive: BTreeMap<Holder, CpuSet>,
    /// For the groups that are listed here, a limit takes the place of the pool.
    pub limits: BTreeMap<GroupId, Limit>,
    /// The same for single holders. One that has an exclusive entry too runs on more than that.
    #[serde(default)]
    pub pins: BTreeMap<Holder, Limit>,
    /// A workload with neither an entry nor a pin is promised nothing, and may run anywhere as a host process may.
    #[serde(default)]
    pub has_no_pool: bool,
    /// CPUs of departed holders. The pool in the authority's memory may hold them already.
    pub returning: CpuSet,
    /// CPUs of the pool that the authority may still keep out of it.
    pub withheld: CpuSet,
    /// Rises whenever the authority may have held a pool that was never read.
    pub gaps: u64,
    /// When the last gap ended.
    pub gap_ended: Time,
}

/// Whether anything is there to apply the ledger's changes. Grace periods wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reconciler {
    UpSince(Time),
    Down,
}

impl Default for Reconciler {
    fn default() -> Self {
        Self::UpSince(Time::ZERO)
    }
}

/// The containers that the authority looks after, by namespace and pod, and whether each has CPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    pub pods: BTreeMap<PodName, BTreeMap<String, bool>>,
    /// Each container's resources with devices. This is given only while the ledger's own record of them is gone.
    #[serde(default)]
    pub devices: Option<BTreeSet<(PodName, String, ResourceName)>>,
}

/// What a roster says about one container.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listing {
    /// There is no roster, or only one older than the container.
    Unknown,
    Listed {
        has_cpus: bool,
    },
    /// An init or ephemeral container of a listed pod.
    PodOnly,
    /// Its pod was deleted, and it has yet to be killed.
    Departed,
}

impl Roster {
    /// Returns the containers of this workload's pod.
    pub fn containers_of(&self, name: &WorkloadName) -> Option<&BTreeMap<String, bool>> {
        self.pods.get(&name.pod_name()?)
    }

    pub fn listing(&self, name: &WorkloadName) -> Listing {
        name.pod_name().map_or(Listing::Unknown, |pod| self.listing_in(&pod, name.container.as_ref()))
    }

    pub fn listing_in(&self, pod: &PodName, container: Option<&String>) -> Listing {
        let Some(container) = container else { return Listing::Unknown };
        match self.pods.get(pod).map(|containers| containers.get(container)) {
            Some(Some(has_cpus)) => Listing::Listed { has_cpus: *has_cpus },
            Some(None) => Listing::PodOnly,
            None => Listing::Departed,
        }
    }
}
