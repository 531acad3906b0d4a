//! Opens of managed devices, matched by number: all are reported, and foreign ones can be refused.
//! Also what takes a device from its owner: a filter's denial, and an unbind.

use allocguard_abi::event::kind;
use allocguard_abi::policy::{
    DEVICE_GUARDED, Grant, MAX_DEVICES, MAX_GRANTS, device_key, device_number, devices,
};
use aya_ebpf::bindings::{BPF_DEVCG_ACC_READ, BPF_DEVCG_ACC_WRITE, BPF_DEVCG_DEV_BLOCK, BPF_F_NO_PREALLOC};
use aya_ebpf::macros::{cgroup_device, fentry, fexit, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::{DeviceContext, FEntryContext, FExitContext};

use crate::kernel::{Address, cgroup_node, current_task, file_type, layout, node_id};
use crate::{cgroup, events, ledger, maps};

const ALLOW: i32 = 1;
const REFUSE: i32 = 0;
const BLOCK_DEVICE: u32 = 0o060_000;

#[map]
static DEVICES: HashMap<u64, u32> = HashMap::with_max_entries(MAX_DEVICES, 0);

#[map]
static GRANTS: HashMap<Grant, u32> = HashMap::with_max_entries(MAX_GRANTS, BPF_F_NO_PREALLOC);

#[fexit(function = "chrdev_open")]
fn char_opened(context: FExitContext) -> i32 {
    report_open(&context, false)
}

#[fexit(function = "blkdev_open")]
fn block_opened(context: FExitContext) -> i32 {
    report_open(&context, true)
}

#[inline(always)]
fn report_open(context: &FExitContext, is_block: bool) -> i32 {
    let device = device_key(is_block, Address(context.arg(0)).u32(layout!(inode_rdev)));
    let returned = context.arg(2);
    if DEVICES.get_ptr(device).is_some() {
        let cgroup = node_id(cgroup_node(current_task()));
        events::send(kind::DEVICE_OPEN, cgroup, device, |event| events::set_result(event, returned));
    }
    0
}

/// A descriptor that comes over a socket, or is taken from another process, passes no open.
#[fentry(function = "security_file_receive")]
fn device_received(context: FEntryContext) -> i32 {
    let inode = Address(context.arg(0)).follow(layout!(file_inode));
    let device = device_key(file_type(inode) == BLOCK_DEVICE, inode.u32(layout!(inode_rdev)));
    if DEVICES.get_ptr(device).is_some() {
        events::send(kind::DEVICE_RECEIVED, node_id(cgroup_node(current_task())), device, |_| {});
    }
    0
}

/// Every filter's verdict passes here. No driver has major 0, so that one is always reported, for the trial.
#[fexit(function = "devcgroup_check_permission")]
fn device_denied(context: FExitContext) -> i32 {
    let (is_block, major) = (context.arg::<u32>(0) & BPF_DEVCG_DEV_BLOCK != 0, context.arg(1));
    let (access, returned) =
        (context.arg::<u32>(3) & (BPF_DEVCG_ACC_READ | BPF_DEVCG_ACC_WRITE), context.arg(4));
    let device = device_key(is_block, device_number(major, context.arg(2)));
    if (returned != 0 || major == 0) && access != 0 && DEVICES.get_ptr(device).is_some() {
        events::send(kind::DEVICE_DENIED, node_id(cgroup_node(current_task())), device, |event| {
            event.origin = access.into();
            events::set_result(event, returned);
        });
    }
    0
}

/// Unbinding and hot-unplugging a PCI function both come here, in the task that asked for them.
#[fentry(function = "pci_device_remove")]
fn device_unbound(context: FEntryContext) -> i32 {
    let name = Address(context.arg(0)).follow(layout!(device_name));
    events::send(kind::DEVICE_UNBOUND, 0, 0, |event| {
        name.copy_string(&mut event.text);
    });
    0
}

/// Attached to the root cgroup, beside the runtime's own filters, so it binds privileged pods too.
#[cgroup_device]
fn device_guard(context: DeviceContext) -> i32 {
    // SAFETY: the kernel passes a valid context. Each field is loaded whole, as the verifier demands.
    let (request, major, minor) = unsafe {
        let request = context.device;
        (
            (&raw const (*request).access_type).read_volatile(),
            (&raw const (*request).major).read_volatile(),
            (&raw const (*request).minor).read_volatile(),
        )
    };
    // `mknod` is never refused: runc makes every node of a privileged container.
    if request >> 16 & (BPF_DEVCG_ACC_READ | BPF_DEVCG_ACC_WRITE) == 0 {
        return ALLOW;
    }
    let device = device_key(request & BPF_DEVCG_DEV_BLOCK != 0, device_number(major, minor));
    if !is_guarded(device) || !ledger::policy_is_current() {
        return ALLOW;
    }
    let node = cgroup_node(current_task());
    let own_cgroup = node_id(node);
    let Some(workload) = maps::enclosing_workload(node) else { return ALLOW };
    if !is_foreign(workload, own_cgroup, device)
        || !ledger::policy_is_borne_out()
        || !is_foreign(workload, own_cgroup, device)
    {
        return ALLOW;
    }
    events::send(kind::DEVICE_OPEN, own_cgroup, device, events::set_refused);
    REFUSE
}

#[inline(always)]
fn is_guarded(device: u64) -> bool {
    // SAFETY: the map is preallocated, and any bits are a valid integer.
    unsafe { DEVICES.get(device) }.is_some_and(|flag| *flag == DEVICE_GUARDED)
}

#[inline(always)]
fn is_foreign(workload: u64, own_cgroup: u64, device: u64) -> bool {
    let guarded = match maps::workload(workload).map(|workload| workload.devices) {
        Some(devices::ALWAYS) => true,
        Some(devices::ONCE_STARTED) => cgroup::has_started(own_cgroup),
        _ => false,
    };
    guarded && GRANTS.get_ptr(Grant { cgroup: workload, device }).is_none() && is_guarded(device)
}
