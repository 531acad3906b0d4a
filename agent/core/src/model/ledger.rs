//! What the authority has promised, and how far that can be trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Client, CpuSet, DeviceAllocation, DeviceLedger, Holder, Time, WorkloadName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub cpus: Part<CpuLedger>,
    pub mems: Part<BTreeMap<Holder, CpuSet>>,
    pub devices: Part<DeviceLedger>,
    pub roster: Option<Roster>,
    pub reconciler: Reconciler,
    /// How long the authority may take to bring a cgroup in line with a change.
    pub grace: Duration,
    /// Given if part of it comes from an API, whose changes the kernel cannot see.
    pub api: Option<ApiLedger>,
    /// What else places containers, where the authority's own files show that.
    pub other_placer: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ApiLedger {
    /// The live groups that the API has.
    pub groups: BTreeSet<Arc<str>>,
    /// Those of them that are the orchestrator's own agents.
    pub agents: BTreeSet<Arc<str>>,
    pub disputes: Vec<Dispute>,
    /// The authority that the operator has ranked first, whose word the rest of the ledger then is.
    pub winner: Option<String>,
    pub client: Option<Client>,
}

/// Two authorities place one workload differently.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dispute {
    pub holder: Holder,
    /// Each authority, and its CPUs. `None` is its shared pool.
    pub claims: [(String, Option<CpuSet>); 2],
    /// All that either gives to the workload's group alone.
    pub cpus: CpuSet,
}

/// Where one group without CPUs of its own may run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    /// This can include CPUs that are exclusive to others, who lend them.
    pub most: CpuSet,
    /// What a repair gives it, if it has had nothing within `most`.
    pub usual: CpuSet,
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
        Self { file: file.to_string(), cause: cause.to_string(), patience: Duration::from_secs(3) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CpuLedger {
    pub pool: CpuSet,
    /// A shared workload may run on any part of the pool. The kubelet always gives all of it.
    pub pool_is_a_limit: bool,
    pub exclusive: BTreeMap<Holder, CpuSet>,
    /// By group, what takes the place of the pool.
    pub limits: BTreeMap<Arc<str>, Limit>,
    /// CPUs of departed holders. The pool in the authority's memory may hold them already.
    pub returning: CpuSet,
    /// CPUs of the pool that the authority may still keep out of it.
    pub withheld: CpuSet,
    /// Rises whenever the authority may have held a pool that was never read.
    pub gaps: u64,
    /// When the last gap ended.
    pub gap_ended: Time,
}

impl CpuLedger {
    /// Whether the pool and the entries are the same, whatever is known about gaps.
    pub fn allocates_as(&self, other: &Self) -> bool {
        self.pool == other.pool && self.exclusive == other.exclusive
    }

    /// Works out whether a pool was missed since `last`, given the number of `saves` in between, if known.
    /// Each save changes one entry or the pool, so two saves that changed no entry may hide a pool.
    /// So may too few saves, of which some must have failed.
    pub fn follow(&mut self, last: &Self, saves: Option<u64>, modified: Time) {
        let only_in = |left: &Self, right: &Self| {
            left.exclusive.keys().filter(|holder| !right.exclusive.contains_key(holder)).count()
        };
        let entry_saves = (only_in(last, self) + only_in(self, last)) as u64;
        // The save that dropped a returning entry may have failed before anyone looked.
        let was_returning = |(holder, cpus): &(&Holder, &CpuSet)| {
            cpus.intersects(&last.returning) && !self.exclusive.contains_key(holder)
        };
        let sure_saves = (entry_saves - last.exclusive.iter().filter(was_returning).count() as u64)
            .max(entry_saves.min(1));
        let has_gap =
            saves.map_or(!self.allocates_as(last), |saves| saves > sure_saves + 1 || saves < entry_saves);
        (self.gaps, self.gap_ended) =
            if has_gap { (last.gaps + 1, modified) } else { (last.gaps, last.gap_ended) };
    }

    /// A save has failed, so until `now` the authority may have held pools that no file ever showed.
    pub fn note_failed_save(&mut self, now: Time) {
        (self.gaps, self.gap_ended) = (self.gaps + 1, now);
    }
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
    pub pods: BTreeMap<(String, String), BTreeMap<String, bool>>,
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
    /// Those of this workload's pod.
    pub fn containers_of(&self, name: &WorkloadName) -> Option<&BTreeMap<String, bool>> {
        self.pods.get(&(name.namespace.clone()?, name.pod.clone()?))
    }

    pub fn listing(&self, name: &WorkloadName) -> Listing {
        let (Some(_), Some(container)) = (&name.pod, &name.container) else { return Listing::Unknown };
        match self.containers_of(name).map(|containers| containers.get(container)) {
            Some(Some(has_cpus)) => Listing::Listed { has_cpus: *has_cpus },
            Some(None) => Listing::PodOnly,
            None => Listing::Departed,
        }
    }
}
