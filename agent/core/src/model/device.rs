//! Devices, and who was promised them.

use std::fmt;

use super::Holder;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceKind {
    Char,
    Block,
}

/// What a device node leads to. Paths differ between the host and each container; numbers do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

/// One node that comes with an allocation.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceNode {
    pub host_path: String,
    /// What the path leads to, or led to when it was last present.
    pub number: Option<DeviceNumber>,
    pub present: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceAllocation {
    pub holder: Holder,
    /// Such as `nvidia.com/gpu`.
    pub resource: String,
    pub nodes: Vec<DeviceNode>,
    /// Counts even while the holder does not run. The kubelet's entries do not: they outlive their pods.
    pub standing: bool,
}
