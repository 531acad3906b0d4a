//! What the agent tells the programs, and how they decide. All-zero values refuse nothing.

use bytemuck::{Pod, Zeroable};

use crate::cpulist::Summary;

pub const MAX_WORKLOADS: u32 = 8192;
pub const MAX_POOLS: u32 = 512;
pub const MAX_DEVICES: u32 = 4096;
pub const MAX_GRANTS: u32 = 32768;
pub const MAX_PERMITTED: usize = 16;

/// The one value of the `CONTROL` map.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Control {
    /// The generation that was current before the agent read the ledger behind this policy.
    pub generation: u64,
    /// On `CLOCK_BOOTTIME`.
    pub lease_end_ns: u64,
}

impl Control {
    /// Whether the policy may refuse anything.
    #[inline(always)]
    pub fn is_armed(&self, generation: u64, now_ns: u64) -> bool {
        self.generation == generation && now_ns < self.lease_end_ns
    }
}

/// The value of the `WORKLOADS` map, whose key is a cgroup id.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Workload {
    pub cpus: SetRule,
    /// If not 0, the key in the `POOLS` map of the rule that takes the place of `cpus`.
    pub pool: u64,
    pub mems: SetRule,
    /// One of [`devices`].
    pub devices: u64,
    /// The cgroup inside it where its runtime keeps the processes, or 0. The same rules hold there.
    pub leaf: u64,
    /// Not zero if its own writes count as the orchestrator's.
    pub is_orchestrator: u64,
}

/// When a workload is refused the devices that it was not granted.
pub mod devices {
    pub const NEVER: u64 = 0;
    /// Once the kernel has seen it execute a program. Until then the runtime is building it.
    pub const ONCE_STARTED: u64 = 1;
    pub const ALWAYS: u64 = 2;
}

/// A set that may be written until a time on `CLOCK_BOOTTIME`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Permit {
    /// A collision lets a bad value through, and never refuses a good one.
    pub fingerprint: u64,
    pub until_ns: u64,
}

impl Permit {
    #[inline(always)]
    fn covers(&self, value: Summary, now_ns: u64) -> bool {
        self.fingerprint == value.fingerprint && now_ns < self.until_ns
    }
}

/// Which values one cpuset file accepts.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct SetRule {
    others: u64,
    permitted: [Permit; MAX_PERMITTED],
    /// What the runtime and systemd may write again, though no one else may.
    pub stored: Permit,
    /// Until then they may write anything.
    pub spared_until_ns: u64,
    /// Until then an earlier limit still holds, so only CPUs that were exclusive all along are refused.
    pub lenient_until_ns: u64,
}

impl SetRule {
    const ALLOW_OTHERS: u64 = 0;
    const REFUSE_OTHERS: u64 = 1;
    const REFUSE_PROTECTED: u64 = 2;

    /// Accepts the `permitted` sets. With `only_protected`, it also accepts any other set that stays off the
    /// protected CPUs. A list that is empty or too long accepts everything.
    pub fn new(permitted: &[Permit], only_protected: bool) -> Self {
        let mut rule = Self::zeroed();
        if let Some(slots) = rule.permitted.get_mut(..permitted.len()).filter(|slots| !slots.is_empty()) {
            slots.copy_from_slice(permitted);
            rule.others = if only_protected { Self::REFUSE_PROTECTED } else { Self::REFUSE_OTHERS };
        }
        rule
    }

    #[inline(always)]
    pub fn can_refuse(&self) -> bool {
        self.others != Self::ALLOW_OTHERS
    }

    #[inline(always)]
    pub fn is_lenient(&self, now_ns: u64) -> bool {
        now_ns < self.lenient_until_ns
    }

    /// For a writer that does not act for the orchestrator.
    #[inline(always)]
    pub fn refuses(&self, value: Summary, now_ns: u64) -> bool {
        let applies = self.can_refuse()
            && (value.touches_protected || (self.others == Self::REFUSE_OTHERS && !self.is_lenient(now_ns)));
        applies && !self.permitted.iter().any(|permit| permit.covers(value, now_ns))
    }

    /// Whether the orchestrator's writers may write a value that [`Self::refuses`] keeps from others.
    #[inline(always)]
    pub fn spares_orchestrator(&self, value: Summary, now_ns: u64) -> bool {
        now_ns < self.spared_until_ns || self.stored.covers(value, now_ns)
    }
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

    fn lasting(fingerprint: u64) -> Permit {
        Permit { fingerprint, until_ns: u64::MAX }
    }

    #[test]
    fn zeroed_maps_refuse_nothing() {
        assert!(!Control::zeroed().is_armed(0, 0));
        assert!(!SetRule::zeroed().refuses(value(7, true), 0));
    }

    #[test]
    fn a_new_generation_or_the_end_of_the_lease_disarms() {
        let control = Control { generation: 4, lease_end_ns: 100 };
        assert!(control.is_armed(4, 99));
        assert!(!control.is_armed(5, 99));
        assert!(!control.is_armed(4, 100));
    }

    #[test]
    fn padding_does_not_permit_the_empty_set() {
        let rule = SetRule::new(&[7, 8].map(lasting), false);
        assert!(!rule.refuses(value(8, true), 0));
        assert!(rule.refuses(value(0, false), 0) && !rule.spares_orchestrator(value(0, false), 0));
    }

    #[test]
    fn a_loose_rule_refuses_protected_cpus_only() {
        let rule = SetRule::new(&[lasting(7)], true);
        assert!(!rule.refuses(value(9, false), 0));
        assert!(!rule.refuses(value(7, true), 0));
        assert!(rule.refuses(value(9, true), 0));
    }

    #[test]
    fn too_many_values_allow_all() {
        assert!(!SetRule::new(&[lasting(1); MAX_PERMITTED + 1], false).refuses(value(9, true), 0));
    }

    #[test]
    fn each_grace_ends_by_the_clock() {
        let mut rule = SetRule::new(&[lasting(7), Permit { fingerprint: 8, until_ns: 100 }], false);
        (rule.stored, rule.spared_until_ns) = (lasting(6), 50);
        assert_eq!([99, 100].map(|now| rule.refuses(value(8, true), now)), [false, true]);
        assert_eq!([49, 50].map(|now| rule.spares_orchestrator(value(9, true), now)), [true, false]);
        assert!(rule.refuses(value(6, true), 100) && rule.spares_orchestrator(value(6, true), 100));
        rule.lenient_until_ns = 70;
        assert_eq!([69, 70].map(|now| rule.refuses(value(9, false), now)), [false, true]);
    }
}
