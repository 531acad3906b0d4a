//! Who is connected to the container runtime or to systemd. Both write cpusets before they reply, so whoever asked for a
//! write is among these.

use allocguard_abi::event::{TEXT_LEN, kind};
use allocguard_abi::writer;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::{fentry, fexit, map};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::{FEntryContext, FExitContext};

use crate::kernel::{Address, current_task, layout};
use crate::{events, socket};

/// The inodes of the connections whose end is to be told.
#[map]
static CALLS: LruHashMap<u64, u32> = LruHashMap::with_max_entries(1024, 0);

#[fexit(function = "unix_stream_connect")]
fn runtime_called(context: FExitContext) -> i32 {
    if context.arg::<i32>(4) != 0 {
        return 0;
    }
    let client = Address(context.arg(0));
    let file =
        client.follow(layout!(socket_sk)).follow(layout!(unix_sock_peer)).follow(layout!(unix_sock_dentry));
    let name_of = |dentry: Address| dentry.follow(layout!(dentry_name)).u64(0);
    let name = name_of(file);
    let is_runtime = writer::is_runtime_socket(name);
    if !is_runtime && !writer::is_systemd_socket(name, || name_of(file.follow(layout!(dentry_parent)))) {
        return 0;
    }
    let connection = socket::inode_of(client);
    let _ = CALLS.insert(connection, 0, 0);
    events::send(kind::RUNTIME_CALLED, 0, connection, |event| {
        event.kind = if is_runtime { kind::RUNTIME_CALLED } else { kind::SYSTEMD_CALLED };
        let memory = current_task().follow(layout!(task_mm));
        let start = memory.u64(layout!(mm_arg_start));
        event.origin = memory.u64(layout!(mm_arg_end)).wrapping_sub(start).min(TEXT_LEN as u64 - 1);
        // Reloaded and masked, so that the verifier sees the bound. The helper writes no more than that.
        // SAFETY: the reference is valid, and the helper checks the source.
        unsafe {
            let length = (&raw const event.origin).read_volatile() as u32 & (TEXT_LEN as u32 - 1);
            generated::bpf_probe_read_user(event.text.as_mut_ptr().cast(), length, start as _);
        }
    });
    0
}

#[fentry(function = "unix_release")]
fn call_ended(context: FEntryContext) -> i32 {
    let connection = socket::inode_of(Address(context.arg(0)));
    if CALLS.get_ptr(connection).is_some() {
        let _ = CALLS.remove(connection);
        events::send(kind::CALL_ENDED, 0, connection, |_| {});
    }
    0
}
