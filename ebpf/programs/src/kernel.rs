//! Reading the kernel's structures, at offsets that the agent found in its BTF.

use core::mem::MaybeUninit;

use allocguard_abi::layout::Layout;
use aya_ebpf::helpers::generated;

/// Frozen before any program loads, so the verifier treats each field as a constant.
#[unsafe(no_mangle)]
// SAFETY: `Layout` is plain integers.
pub static LAYOUT: Layout = unsafe { core::mem::zeroed() };

/// One field of [`LAYOUT`].
macro_rules! layout {
    ($($field:tt)+) => { $crate::kernel::unfolded(&$crate::kernel::LAYOUT.$($field)+) };
}
pub(crate) use layout;

/// Reads `value` without letting the compiler assume that it is still zero.
#[inline(always)]
pub fn unfolded(value: &u32) -> u32 {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(value) }
}

/// The address of some kernel structure. A failed read gives zero, so chains of reads need no checks.
#[derive(Clone, Copy, PartialEq)]
pub struct Address(pub u64);

impl Address {
    #[inline(always)]
    pub fn at(self, offset: u32) -> Self {
        Self(self.0.wrapping_add(offset.into()))
    }

    #[inline(always)]
    pub fn follow(self, offset: u32) -> Self {
        Self(self.u64(offset))
    }

    #[inline(always)]
    pub fn u64(self, offset: u32) -> u64 {
        self.read(offset)
    }

    #[inline(always)]
    pub fn u32(self, offset: u32) -> u32 {
        self.read(offset)
    }

    /// The result is not checked: a branch for each read would multiply the verifier's work.
    #[inline(always)]
    fn read<T: Default + Into<u64>>(self, offset: u32) -> T {
        let mut value = T::default();
        // SAFETY: the helper checks the source, and fills `value`, an integer, with what is there or zeroes.
        unsafe {
            generated::bpf_probe_read_kernel(
                (&raw mut value).cast(),
                size_of::<T>() as u32,
                self.at(offset).0 as _,
            )
        };
        value
    }

    /// The bytes at this address, or zeroes.
    #[inline(always)]
    pub fn bytes<const N: usize>(self) -> [u8; N] {
        // Zeroing them first would be a loop over each byte.
        let mut bytes = MaybeUninit::<[u8; N]>::uninit();
        // SAFETY: the helper checks the source, and fills all of `bytes` with what is there or zeroes.
        unsafe {
            generated::bpf_probe_read_kernel(bytes.as_mut_ptr().cast(), N as u32, self.0 as _);
            bytes.assume_init()
        }
    }

    /// Copies the string at this address, cut to fit. Returns its length with the terminator.
    #[inline(always)]
    pub fn copy_string(self, into: &mut [u8]) -> u64 {
        // SAFETY: the helper checks the source, and writes no more than the length given.
        let length = unsafe {
            generated::bpf_probe_read_kernel_str(into.as_mut_ptr().cast(), into.len() as u32, self.0 as _)
        };
        length.max(0) as u64
    }

    /// A plain load, far cheaper than a helper call.
    ///
    /// # Safety
    /// `self` must be a pointer that the verifier has a type for, with a `T` at `offset`.
    #[inline(always)]
    pub unsafe fn load<T: Copy>(self, offset: u32) -> T {
        // SAFETY: the caller's promise, which the verifier checks.
        unsafe { (self.at(offset).0 as *const T).read() }
    }
}

#[inline(always)]
pub fn current_task() -> Address {
    // SAFETY: the helper takes no arguments.
    Address(unsafe { generated::bpf_get_current_task() })
}

/// What one of the current task's descriptors stands for.
#[inline(always)]
pub fn file_of(descriptor: u32) -> Address {
    let table = current_task().follow(layout!(task_files)).follow(layout!(files_fdt));
    table.follow(layout!(fdtable_fd)).follow(descriptor.wrapping_mul(8))
}

/// The bits of an inode's mode that give its kind.
#[inline(always)]
pub fn file_type(inode: Address) -> u32 {
    u32::from(u16::from_ne_bytes(inode.at(layout!(inode_mode)).bytes())) & 0o170_000
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { generated::bpf_ktime_get_boot_ns() }
}

/// The kernfs node of the task's cgroup, in the hierarchy that has the cpuset controller.
#[inline(always)]
pub fn cgroup_node(task: Address) -> Address {
    let set = task.follow(layout!(task_cgroups));
    let cgroup = if layout!(cpuset_hierarchy) == 0 {
        set.follow(layout!(css_set_dfl_cgrp))
    } else {
        // cpuset is the first controller in the array.
        set.follow(layout!(css_set_subsys)).follow(layout!(css_cgroup))
    };
    cgroup.follow(layout!(cgroup_kn))
}

/// A node's id, which user space sees as its inode number.
#[inline(always)]
pub fn node_id(node: Address) -> u64 {
    node.u64(layout!(kernfs_id))
}

#[inline(always)]
pub fn node_parent(node: Address) -> Address {
    node.follow(layout!(kernfs_parent))
}

/// The inode number of the folder that a file is in.
#[inline(always)]
pub fn folder_of(dentry: Address) -> u64 {
    dentry.follow(layout!(dentry_parent)).follow(layout!(dentry_inode)).u64(layout!(inode_ino))
}
