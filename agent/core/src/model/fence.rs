//! Keeping the host's own work off exclusive CPUs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{CgroupId, CpuSet, Interrupt};

/// By PCI address, the exclusive CPUs of whoever was given that function.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FunctionOwners(pub BTreeMap<String, CpuSet>);

impl FunctionOwners {
    /// Those of `cpus` on which this interrupt has no business. A VFIO device that no ledger has may be anyone's own.
    pub fn foreign_part(&self, interrupt: &Interrupt, cpus: &CpuSet) -> CpuSet {
        let homes: Vec<_> = interrupt.functions.iter().filter_map(|function| self.0.get(function)).collect();
        if interrupt.is_vfio() && homes.is_empty() {
            CpuSet::default()
        } else {
            cpus - &CpuSet::union_of(homes)
        }
    }
}

/// With no CPUs, all that was set up is taken down.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FencePlan {
    pub cpus: CpuSet,
    /// The online CPUs that are nobody's alone.
    pub shared: CpuSet,
    pub functions: FunctionOwners,
    /// The owners whose CPUs nothing but their own `cpuset.cpus` can give to another, each with those CPUs.
    pub self_contained: Vec<(CgroupId, CpuSet)>,
}

/// What came of one attempt to bring the node in line with the plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FenceReport {
    pub changes: Vec<FenceChange>,
    /// What is not kept off, and why.
    pub gaps: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FenceChange {
    /// Such as "AllowedCPUs of system.slice".
    pub what: String,
    pub previous: String,
    pub value: String,
}
