//! Looking at the ledger's own files, just before a refusal.

use allocguard_abi::event::counter;
use allocguard_abi::witness::{END, MAX_WITNESSES, Witness, mix};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;

use crate::kernel::{Address, file_of, layout};
use crate::{ledger, maps};

/// Something is mounted on it, in some namespace. Linux 6.15 moved that flag by one bit, and neither neighbour changes in normal use.
const MOUNTED: u32 = 0b11 << 15;
const NEWEST_MOUNTS: u32 = 64;
/// Two short loops cost the verifier far less than one long one.
const MOUNTS_AT_ONCE: u32 = 8;
const READ_ONLY_MOUNT: u32 = 0x40;
const READ_ONLY_DISK: u32 = 1;
/// The top bit only says that someone has asked for the time.
const NANOSECONDS: u32 = u32::MAX >> 1;

#[map]
static WITNESSES: Array<Witness> = Array::with_max_entries(MAX_WITNESSES, 0);

#[inline(always)]
fn stamp(witness: &Witness) -> u64 {
    let (dentry, mount) = (Address(witness.dentry), Address(witness.mount));
    let inode = dentry.follow(layout!(dentry_inode));
    let mut stamp = mix(inode.0, inode.u64(layout!(inode_ino)));
    stamp = mix(stamp, dentry.u64(layout!(dentry_parent)));
    stamp = mix(stamp, dentry.u64(layout!(dentry_name_hash)));
    stamp = mix(stamp, dentry.u64(layout!(dentry_hashed)).min(1));
    stamp = mix(stamp, mount.u64(layout!(mount_parent)));
    stamp = mix(stamp, mount.u64(layout!(mount_mountpoint)));
    if witness.covers_content == 0 {
        return stamp;
    }
    stamp = mix(stamp, (mount.at(layout!(mount_mnt)).u32(layout!(vfsmount_flags)) & READ_ONLY_MOUNT).into());
    stamp =
        mix(stamp, (inode.follow(layout!(inode_sb)).u32(layout!(super_block_flags)) & READ_ONLY_DISK).into());
    stamp = mix(stamp, inode.u64(layout!(inode_ctime_sec)));
    stamp = mix(stamp, (inode.u32(layout!(inode_ctime_nsec)) & NANOSECONDS).into());
    stamp = mix(stamp, inode.u64(layout!(inode_size)));
    // The time is set before the data is copied, so an edit is over only when its file is closed.
    mix(stamp, inode.u32(layout!(inode_writecount)).into())
}

/// Whether something has been mounted over it, where the agent saw it. That would be among its mount's newest children.
#[inline(always)]
fn is_covered(witness: &Witness) -> bool {
    if Address(witness.dentry).u32(layout!(dentry_flags)) & MOUNTED == 0 {
        return false;
    }
    let children = Address(witness.mount).at(layout!(mount_mounts)).0;
    let mut link = children;
    for _ in 0..NEWEST_MOUNTS / MOUNTS_AT_ONCE {
        link = search_mounts(link, children, witness.dentry);
        if link <= FOUND {
            break;
        }
    }
    link == FOUND
}

const NOT_FOUND: u64 = 0;
const FOUND: u64 = 1;

/// Looks for one on `dentry` among a few of the `children` before `link`. Returns the answer, or the link to go on from.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn search_mounts(mut link: u64, children: u64, dentry: u64) -> u64 {
    for _ in 0..MOUNTS_AT_ONCE {
        link = Address(link).u64(size_of::<u64>() as u32);
        if link == children {
            return NOT_FOUND;
        }
        if Address(link.wrapping_sub(layout!(mount_child).into())).u64(layout!(mount_mountpoint)) == dentry {
            return FOUND;
        }
    }
    link
}

const HOLDS: u64 = 0;
const DIFFERS: u64 = 1;
const PAST_THE_LAST: u64 = 2;

// Exported functions are verified once each, not once per call.

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn hear_witness(slot: u64) -> u64 {
    match WITNESSES.get(slot as u32).filter(|witness| witness.dentry != 0) {
        Some(witness) if stamp(witness) == witness.stamp && !is_covered(witness) => HOLDS,
        Some(_) => DIFFERS,
        None => PAST_THE_LAST,
    }
}

/// Returns 1 if all are as they were. Otherwise it makes the policy stale, and tells the agent.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn hear_witnesses() -> u64 {
    let first = (0..MAX_WITNESSES).map(|slot| hear_witness(slot.into())).find(|answer| *answer != HOLDS);
    ledger::make_stale_if(first == Some(DIFFERS));
    (first != Some(DIFFERS)).into()
}

/// It is never attached. The agent runs it, with a slot, a descriptor of its own and whether the content counts.
/// A slot past the last asks for [`hear_witnesses`], whose answer then shows in the generation.
#[raw_tracepoint]
fn ledger_witnessed(context: RawTracePointContext) -> i32 {
    let (slot, descriptor, covers_content): (u64, u64, u64) =
        (context.arg(0), context.arg(1), context.arg(2));
    let Some(known) = WITNESSES.get_ptr_mut(slot as u32) else { return hear_witnesses() as i32 };
    let mut new = Witness { dentry: 0, mount: 0, covers_content, stamp: 0 };
    if descriptor != END {
        let file = file_of(descriptor as u32);
        new.dentry = file.u64(layout!(file_dentry));
        new.mount = file.u64(layout!(file_mount)).wrapping_sub(layout!(mount_mnt).into());
        new.stamp = stamp(&new);
    }
    // SAFETY: an array map's values are aligned and live as long as the program, and only the agent writes them.
    unsafe {
        if ((*known).dentry, (*known).mount, (*known).stamp) != (new.dentry, new.mount, new.stamp) {
            // First, or the old policy would refuse on the word of the new witness.
            maps::increment(counter::GENERATION);
            known.write_volatile(new);
        }
    }
    0
}
