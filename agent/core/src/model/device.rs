//! Devices, and who was promised them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Actor, ContainerPath, Holder, HostPath, ResourceName, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DeviceKind {
    Char,
    Block,
}

/// What a device node leads to. Paths differ between the host and each container; numbers do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceNumber {
    pub kind: DeviceKind,
    pub major: u32,
    pub minor: u32,
}

impl fmt::Display for DeviceNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.kind == DeviceKind::Char { "char" } else { "block" };
        write!(f, "{kind} {}:{}", self.major, self.minor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Permissions {
    pub read: bool,
    pub write: bool,
}

impl Permissions {
    /// Reads letters of `rwm`. With no letter, all are granted.
    pub fn parse(letters: &str) -> Self {
        let has = |letter| letters.is_empty() || letters.contains(letter);
        Self { read: has('r'), write: has('w') }
    }

    pub fn covers(self, other: Self) -> bool {
        (self.read || !other.read) && (self.write || !other.write)
    }
}

impl Default for Permissions {
    fn default() -> Self {
        Self { read: true, write: true }
    }
}

impl fmt::Display for Permissions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.read { "r" } else { "" }, if self.write { "w" } else { "" })
    }
}

/// One node that comes with an allocation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceNode {
    pub host_path: HostPath,
    /// What the path leads to, or led to when it was last present.
    pub number: Option<DeviceNumber>,
    pub present: bool,
    /// Where the holder is to find it. `None` if it was not handed out, and only belongs to the same hardware.
    pub container_path: Option<ContainerPath>,
    /// The holder may rightly lack it, and must be able to open it only if it has it.
    pub optional: bool,
    pub permissions: Permissions,
    /// It is handed out in parts, as a time-sliced GPU is, so nobody has it alone.
    pub divided: bool,
    /// A file that gives this node another number, and that number.
    pub contradicted_by: Option<(String, DeviceNumber)>,
    /// The PCI addresses and GPU UUIDs behind it, as far as they are or were known.
    pub leads_to: Vec<String>,
}

impl DeviceNode {
    /// The IOMMU group, if this is a VFIO group's node.
    pub fn vfio_group(&self) -> Option<u32> {
        let name = self.host_path.rsplit_once("/vfio/")?.1;
        name.strip_prefix("noiommu-").unwrap_or(name).parse().ok()
    }
}

/// A PCI function or a GPU that an allocation names, as the host shows it now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    /// A PCI address, or a GPU's UUID.
    pub id: String,
    pub present: bool,
    pub driver: Option<String>,
    pub iommu_group: Option<u32>,
}

/// A time in which the device plugin had not given the current kubelet an allocation's devices as healthy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    pub from: Time,
    /// `None` while it lasts.
    pub until: Option<Time>,
    /// Concluded from files after the fact. A plugin that has since restarted leaves the same traces.
    pub inferred: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceAllocation {
    /// A holder with no member stands for the whole group.
    pub holder: Holder,
    /// The holder's namespace and pod, where they are known without a cgroup.
    pub pod: Option<(String, String)>,
    pub resource: ResourceName,
    /// The names that the authority gives to one holder at a time.
    pub ids: Vec<String>,
    /// If it is a part of what `ids` name: how many percent, by each measure.
    pub shares: BTreeMap<String, u32>,
    pub nodes: Vec<DeviceNode>,
    pub hardware: Vec<Hardware>,
    /// Why it may stand for more than `nodes` and `hardware` show.
    pub unchecked: Vec<String>,
    /// The runtime has looked the nodes up by itself, perhaps in files that have changed since.
    pub resolved_by_runtime: bool,
    /// The latest one.
    pub outage: Option<Outage>,
    /// Counts even while the holder does not run. The kubelet's entries do not: they outlive their pods.
    pub standing: bool,
}

impl DeviceAllocation {
    pub fn handed_out(&self) -> impl Iterator<Item = &DeviceNode> {
        self.nodes.iter().filter(|node| node.container_path.is_some())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceLedger {
    pub allocations: Vec<DeviceAllocation>,
    /// The nodes that the authority can hand out, whether or not it has, each with its resource.
    pub stock: Vec<(ResourceName, DeviceNode)>,
    /// When the allocations last changed.
    pub changed_at: Time,
}

/// One handed-out node, from where its holder stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeView {
    pub node: DeviceNode,
    pub inside: Inside,
    pub passage: Passage,
}

/// What a workload's own file system has for a node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inside {
    Unknown,
    Absent,
    Found(DeviceNumber),
}

/// What the device filters over a workload say to an open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Passage {
    Unknown,
    Allowed,
    /// The filter of this description denies it. That filter is the work of this process.
    Denied(String, Option<Box<Actor>>),
}
