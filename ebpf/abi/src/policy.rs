//! What the agent tells the programs, and how they decide. All-zero values refuse nothing.

use bytemuck::{Pod, Zeroable};

use crate::cpulist::Summary;

pub const MAX_WORKLOADS: u32 = 8192;
pub const MAX_DEVICES: u32 = 4096;
pub const MAX_GRANTS: u32 = 32768;
pub const MAX_PERMITTED: usize = 16;
pub const MAX_LEDGER_INODES: usize = 8;

/// The one value of the `CONTROL` map.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Control {
    /// The generation that was current before the agent read the ledger behind this policy.
    pub generation: u64,
    /// On `CLOCK_BOOTTIME`.
    pub lease_end_ns: u64,
    /// One bit for each of `ledger_inodes`, so that most writes need not search them.
    ledger_inode_filter: u64,
    /// Files whose modification in place makes the policy stale.
    ledger_inodes: [u64; MAX_LEDGER_INODES],
}

impl Control {
    /// Whether the policy may refuse anything.
    #[inline(always)]
    pub fn is_armed(&self, generation: u64, now_ns: u64) -> bool {
        self.generation == generation && now_ns < self.lease_end_ns
    }

    pub fn set_ledger_inodes(&mut self, inodes: impl IntoIterator<Item = u64>) {
        self.ledger_inode_filter = 0;
        self.ledger_inodes = [0; MAX_LEDGER_INODES];
        for (slot, inode) in self.ledger_inodes.iter_mut().zip(inodes) {
            *slot = inode;
            self.ledger_inode_filter |= 1 << (inode % 64);
        }
    }

    #[inline(always)]
    pub fn may_be_ledger(&self, inode: u64) -> bool {
        self.ledger_inode_filter >> (inode % 64) & 1 == 1 && contains(&self.ledger_inodes, inode)
    }
}

/// The value of the `WORKLOADS` map, whose key is a cgroup id.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Workload {
    pub cpus: SetRule,
    pub mems: SetRule,
    /// One of [`devices`].
    pub devices: u64,
    /// Not zero if its policy is from an API, whose changes the kernel cannot see. The orchestrator's
    /// writes to it are then never refused.
    pub spares_orchestrator: u32,
    /// Not zero if its own writes count as the orchestrator's.
    pub is_orchestrator: u32,
}

/// When a workload is refused the devices that it was not granted.
pub mod devices {
    pub const NEVER: u64 = 0;
    /// Once the kernel has seen it execute a program. Until then the runtime is building it.
    pub const ONCE_STARTED: u64 = 1;
    pub const ALWAYS: u64 = 2;
}

/// Which values one cpuset file accepts.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct SetRule {
    others: u64,
    /// Fingerprints of sets. A collision lets a bad value through, and never refuses a good one.
    permitted: [u64; MAX_PERMITTED],
}

impl SetRule {
    const ALLOW_OTHERS: u64 = 0;
    const REFUSE_OTHERS: u64 = 1;
    const REFUSE_PROTECTED: u64 = 2;

    /// Accepts the `permitted` fingerprints. With `only_protected`, it also accepts any other set
    /// that stays off the protected CPUs. A list that is empty or too long accepts everything.
    pub fn new(permitted: &[u64], only_protected: bool) -> Self {
        let mut rule = Self::zeroed();
        if let (Some(first), Some(_)) = (permitted.first(), rule.permitted.get(..permitted.len())) {
            rule.others = if only_protected { Self::REFUSE_PROTECTED } else { Self::REFUSE_OTHERS };
            rule.permitted.fill(*first);
            rule.permitted[..permitted.len()].copy_from_slice(permitted);
        }
        rule
    }

    #[inline(always)]
    pub fn can_refuse(&self) -> bool {
        self.others != Self::ALLOW_OTHERS
    }

    #[inline(always)]
    pub fn refuses(&self, value: Summary) -> bool {
        let applies = self.others == Self::REFUSE_OTHERS
            || (self.others == Self::REFUSE_PROTECTED && value.touches_protected);
        applies && !contains(&self.permitted, value.fingerprint)
    }
}

/// `slice::contains` is vectorised by hand, into more branches than the verifier likes.
#[inline(always)]
#[expect(clippy::manual_contains)]
fn contains<const N: usize>(values: &[u64; N], wanted: u64) -> bool {
    values.iter().any(|value| *value == wanted)
}

/// The key of the `DEVICES` map. `number` is in the kernel's own encoding.
#[inline(always)]
pub const fn device_key(is_block: bool, number: u32) -> u64 {
    (is_block as u64) << 32 | number as u64
}

#[inline(always)]
pub const fn device_number(major: u32, minor: u32) -> u32 {
    major << 20 | minor
}

/// Whether a [`device_key`] is a block device, and its major and minor numbers.
pub const fn split_device_key(key: u64) -> (bool, u32, u32) {
    (key >> 32 == 1, (key as u32) >> 20, key as u32 & 0xf_ffff)
}

/// Values of the `DEVICES` map. Opens are reported in both cases.
pub const DEVICE_WATCHED: u32 = 0;
pub const DEVICE_GUARDED: u32 = 1;

/// The key of the `GRANTS` map: this workload may open this guarded device.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Grant {
    pub cgroup: u64,
    pub device: u64,
}

/// A file, as the key of a map.
///
/// There is no device number, since `stat` and the kernel disagree about it on btrfs and overlayfs. For a ledger
/// file, a match on the wrong file system only suspends refusals until the agent has looked. A socket's refusal
/// rests on more than this key.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct FileKey {
    pub directory_inode: u64,
    /// The start of the name, padded with zero bytes, of which there is at least one.
    pub name: [u8; 48],
}

impl FileKey {
    /// Stands for the kubelet's temporary files: every name that starts with a dot.
    pub const TEMPORARY: &[u8] = b".";

    pub fn new(directory_inode: u64, name: &[u8]) -> Self {
        let mut key = Self { directory_inode, name: [0; 48] };
        key.name[..47].iter_mut().zip(name).for_each(|(slot, byte)| *slot = *byte);
        key
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(fingerprint: u64, touches_protected: bool) -> Summary {
        Summary { fingerprint, touches_protected }
    }

    #[test]
    fn zeroed_maps_refuse_nothing() {
        assert!(!Control::zeroed().is_armed(0, 0));
        assert!(!SetRule::zeroed().refuses(value(7, true)));
    }

    #[test]
    fn a_new_generation_or_the_end_of_the_lease_disarms() {
        let control = Control { generation: 4, lease_end_ns: 100, ..Control::zeroed() };
        assert!(control.is_armed(4, 99));
        assert!(!control.is_armed(5, 99));
        assert!(!control.is_armed(4, 100));
    }

    #[test]
    fn padding_does_not_permit_the_empty_set() {
        let rule = SetRule::new(&[7, 8], false);
        assert!(!rule.refuses(value(8, true)));
        assert!(rule.refuses(value(0, false)));
    }

    #[test]
    fn a_loose_rule_refuses_protected_cpus_only() {
        let rule = SetRule::new(&[7], true);
        assert!(!rule.refuses(value(9, false)));
        assert!(!rule.refuses(value(7, true)));
        assert!(rule.refuses(value(9, true)));
    }

    #[test]
    fn too_many_values_allow_all() {
        assert!(!SetRule::new(&[1; MAX_PERMITTED + 1], false).refuses(value(9, true)));
    }

    #[test]
    fn inodes_that_share_a_filter_bit_are_told_apart() {
        let mut control = Control::zeroed();
        control.set_ledger_inodes([5, 900]);
        assert!(control.may_be_ledger(900));
        assert!(!control.may_be_ledger(5 + 64));
    }
}
