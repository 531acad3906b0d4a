//! Knowing, without the agent, that the policy is out of date.
//!
//! Each hook raises the generation inside the system call that changes a ledger file. Whoever made the
//! change cannot act on it before refusals are suspended. Where a hook is skipped, the witnesses show the change.

use allocguard_abi::event::{counter, kind};
use allocguard_abi::policy::FileKey;
use allocguard_abi::witness::MAX_WITNESSES;
use aya_ebpf::macros::{fentry, fexit, lsm, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::{FEntryContext, FExitContext, LsmContext};

use crate::kernel::{Address, folder_of, layout, now_ns};
use crate::maps::{self, CONTROL, COUNTERS};
use crate::{events, witness};

#[map]
static LEDGER_FILES: HashMap<FileKey, u32> = HashMap::with_max_entries(2 * MAX_WITNESSES, 0);

/// Ask this before reading the policy. The agent arms last, so what is read afterwards is current.
#[inline(always)]
pub fn policy_is_current() -> bool {
    match (CONTROL.get(0), COUNTERS.get(counter::GENERATION), COUNTERS.get(counter::DISARMED)) {
        (Some(control), Some(generation), Some(0)) => control.is_armed(*generation, now_ns()),
        _ => false,
    }
}

#[inline(always)]
pub fn generation() -> u64 {
    // SAFETY: an array map's values are aligned and live as long as the program.
    COUNTERS.get_ptr(counter::GENERATION).map_or(0, |counter| unsafe { counter.read_volatile() })
}

/// The same as [`policy_is_current`], by a look at the files too. That is too dear for anything but a refusal, which must then read the
/// policy once more.
#[inline(always)]
pub fn policy_is_borne_out() -> bool {
    witness::hear_witnesses() != 0 && policy_is_current()
}

#[inline(always)]
pub fn key_of(dentry: Address) -> FileKey {
    let mut key = FileKey { directory_inode: folder_of(dentry), name: [0; 48] };
    dentry.follow(layout!(dentry_name)).copy_string(&mut key.name);
    key
}

#[inline(always)]
fn is_ledger(dentry: Address) -> bool {
    LEDGER_FILES.get_ptr(key_of(dentry)).is_some()
}

#[inline(always)]
pub fn make_stale_if(touched: bool) -> i32 {
    if touched {
        maps::increment(counter::GENERATION);
        events::send(kind::LEDGER_TOUCHED, 0, 0, |_| {});
    }
    0
}

/// The new content has just become visible under the ledger's name.
#[fexit(function = "d_move")]
fn ledger_replaced(context: FExitContext) -> i32 {
    make_stale_if(is_ledger(Address(context.arg(0))))
}

/// Covers a ledger that is moved away or exchanged, which [`ledger_replaced`] cannot see.
#[fentry(function = "security_inode_rename")]
fn ledger_renamed(context: FEntryContext) -> i32 {
    make_stale_if(is_ledger(Address(context.arg(1))) || is_ledger(Address(context.arg(3))))
}

#[fentry(function = "security_inode_unlink")]
fn ledger_deleted(context: FEntryContext) -> i32 {
    make_stale_if(is_ledger(Address(context.arg(1))))
}

/// The kubelet has changed its mind and starts to save. If that fails it carries on from memory.
#[fentry(function = "security_inode_create")]
fn ledger_saving(context: FEntryContext) -> i32 {
    make_stale_if(begins_a_save(Address(context.arg(1))))
}

/// A save that cannot even make its file leaves no trace for a witness, so a second program stands by.
#[lsm(hook = "inode_create")]
fn ledger_creating(context: LsmContext) -> i32 {
    make_stale_if(begins_a_save(Address(context.arg(1))));
    // An earlier program's refusal must stand.
    context.arg(3)
}

#[inline(always)]
fn begins_a_save(dentry: Address) -> bool {
    let mut key = key_of(dentry);
    if key.name[0] == b'.' && LEDGER_FILES.get_ptr(key).is_none() {
        key.name = [0; 48];
        key.name[0] = b'.';
    }
    LEDGER_FILES.get_ptr(key).is_some()
}
