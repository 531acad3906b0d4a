//! Plugins' socket files: who binds and removes them, and refusing to remove one that has a listener.

use allocguard_abi::event::{counter, kind};
use allocguard_abi::policy::FileKey;
use allocguard_abi::socket::{Claim, MAX_FOLDERS, MAX_GUARDS, SocketGuard};
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::{fentry, fexit, lsm, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::{FEntryContext, FExitContext, LsmContext};

use crate::kernel::{
    Address, cgroup_node, current_task, file_type, folder_of, layout, node_id, node_parent, now_ns,
};
use crate::maps::{self, COUNTERS, MAX_NESTING};
use crate::{events, ledger};

const ALLOW: i32 = 0;
const REFUSE: i32 = -1;
const ADDRESS_IN_USE: i32 = -98;
const SOCKET: u32 = 0o140_000;

/// By inode number alone. The agent drops what comes from another file system's folder.
#[map]
static SOCKET_FOLDERS: HashMap<u64, u32> = HashMap::with_max_entries(MAX_FOLDERS, BPF_F_NO_PREALLOC);

#[map]
static SOCKET_GUARDS: HashMap<FileKey, SocketGuard> =
    HashMap::with_max_entries(MAX_GUARDS, BPF_F_NO_PREALLOC);

/// The sockets that claims rest on. The agent adds one before it makes sure that it is open.
#[map]
static OPEN_SOCKETS: HashMap<u64, u32> = HashMap::with_max_entries(MAX_GUARDS, BPF_F_NO_PREALLOC);

#[inline(always)]
pub fn inode_of(socket: Address) -> u64 {
    socket.follow(layout!(socket_file)).follow(layout!(file_inode)).u64(layout!(inode_ino))
}

#[inline(always)]
pub fn stands(claim: Claim) -> bool {
    OPEN_SOCKETS.get_ptr(claim.socket).is_some()
        && now_ns() < claim.until_ns
        && COUNTERS.get(counter::DISARMED) == Some(&0)
}

#[fentry(function = "unix_release")]
fn listener_closed(context: FEntryContext) -> i32 {
    end_claims(&context)
}

#[inline(always)]
pub fn end_claims(context: &FEntryContext) -> i32 {
    let _ = OPEN_SOCKETS.remove(inode_of(Address(context.arg(0))));
    0
}

#[fexit(function = "unix_bind")]
fn socket_bound(context: FExitContext) -> i32 {
    let (path, returned) = (Address(context.arg(1)).at(2), context.arg::<i32>(3));
    let dentry = Address(context.arg(0)).follow(layout!(socket_sk)).follow(layout!(unix_sock_dentry));
    // These two can appear in a folder that did not exist a moment ago.
    let is_watched = || {
        SOCKET_FOLDERS.get_ptr(folder_of(dentry)).is_some()
            || [*b"nri.sock", *b"csi.sock"]
                .map(u64::from_ne_bytes)
                .contains(&dentry.follow(layout!(dentry_name)).u64(0))
    };
    if path.bytes() != [0] && (returned == ADDRESS_IN_USE || (returned == 0 && is_watched())) {
        events::send(kind::SOCKET_BOUND, 0, 0, |event| {
            path.copy_string(&mut event.text);
            events::set_result(event, returned);
        });
    }
    0
}

#[fentry(function = "security_inode_unlink")]
fn socket_unlinked(context: FEntryContext) -> i32 {
    report_removal(Address(context.arg(1)), false);
    0
}

#[fentry(function = "security_inode_rename")]
fn socket_renamed(context: FEntryContext) -> i32 {
    report_removal(Address(context.arg(1)), false);
    report_removal(Address(context.arg(3)), false);
    0
}

#[inline(always)]
fn socket_file(dentry: Address) -> Option<u64> {
    let inode = dentry.follow(layout!(dentry_inode));
    (file_type(inode) == SOCKET).then(|| inode.u64(layout!(inode_ino)))
}

#[inline(always)]
fn report_removal(dentry: Address, is_refused: bool) {
    let Some(file) = socket_file(dentry) else { return };
    let folder = folder_of(dentry);
    if SOCKET_FOLDERS.get_ptr(folder).is_some() {
        events::send(kind::SOCKET_REMOVED, 0, file, |event| {
            event.origin = folder;
            if is_refused {
                events::set_refused(event);
            }
        });
    }
}

#[lsm(hook = "inode_unlink")]
fn unlink_guard(context: LsmContext) -> i32 {
    judge_removal(Address(context.arg(1))).unwrap_or(ALLOW)
}

#[lsm(hook = "inode_rename")]
fn rename_guard(context: LsmContext) -> i32 {
    let (moved, replaced) = (Address(context.arg(1)), Address(context.arg(3)));
    judge_removal(moved).or_else(|| judge_removal(replaced)).unwrap_or(ALLOW)
}

#[inline(always)]
fn judge_removal(dentry: Address) -> Option<i32> {
    let file = socket_file(dentry)?;
    // SAFETY: the memory stays mapped while the program runs, and any bits are a valid `SocketGuard`.
    let guard = *unsafe { SOCKET_GUARDS.get(ledger::key_of(dentry)) }?;
    let mut node = cgroup_node(current_task());
    if guard.file != file
        || !stands(guard.claim)
        || (guard.spares_host != 0 && maps::enclosing_workload(node).is_none())
    {
        return None;
    }
    for _ in 0..MAX_NESTING {
        if node_id(node) == guard.owner {
            return None;
        }
        node = node_parent(node);
    }
    report_removal(dentry, true);
    Some(REFUSE)
}
