//! Claims on workloads that another authority runs, as Koordinator's are on the kubelet's pods.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{AuthorityId, CpuSet, GroupId, MemberName, Time};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overlay {
    /// The authority that runs the workloads.
    pub base: AuthorityId,
    /// Parts of the names of a plugin that places every container in the base's stead. With any, the ledger's own CPUs
    /// and memory nodes take the place of the base's, and there are no claims.
    #[serde(default)]
    pub placer: Vec<String>,
    /// Each live group has a claim.
    pub claims: BTreeMap<GroupId, Claim>,
    /// Whose word the operator wants followed where the two disagree.
    pub precedence: Option<Precedence>,
    /// The pools before this time are not known, so shared workloads may still be on one of them.
    pub known_since: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Precedence {
    Overlay,
    Base,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    /// The containers that run for as long as the group does.
    pub members: Vec<MemberName>,
    /// The init and ephemeral containers. The base may place these otherwise without a dispute.
    pub passing_members: Vec<MemberName>,
    pub cpus: ClaimedCpus,
    pub rank: Rank,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ClaimedCpus {
    Exclusive {
        cpus: CpuSet,
        /// Groups that `may_borrow` can run on these CPUs too.
        is_lent: bool,
    },
    /// The group may run on any CPU that nobody holds, apart from the `barred` ones.
    Shared {
        barred: CpuSet,
        may_borrow: bool,
        /// Where the authority would put the group, as far as that is known.
        usual: CpuSet,
        /// The group may run on these, but the authority would not put it there.
        avoided: CpuSet,
    },
}

/// How a claim stands to what the base has promised the same group.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rank {
    /// The overlay places the group, whatever the base has recorded.
    Overrides,
    /// The overlay places the group, unless the base has given it CPUs of its own.
    YieldsToEntry,
    /// The overlay places the group only if the base promises no CPUs at all.
    YieldsToLedger,
}
