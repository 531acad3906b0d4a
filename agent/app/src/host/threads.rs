//! The scheduler's counters for one thread.

use std::time::Duration;

use procfs::FromRead;
use procfs::process::Stat;

use super::folder;

const PF_KTHREAD: u32 = 0x0020_0000;
const PF_NO_SETAFFINITY: u32 = 0x0400_0000;

pub fn is_kernels(flags: u32) -> bool {
    flags & PF_KTHREAD != 0
}

/// Whether the kernel keeps it on its CPUs.
pub fn is_bound(flags: u32) -> bool {
    flags & PF_NO_SETAFFINITY != 0
}

/// Directly under `/proc`, a thread's number gives the sums of its whole process.
fn read(thread: i32, name: &str) -> Option<String> {
    folder::read(&*format!("/proc/{thread}/task/{thread}/{name}"))
}

/// Where the tick is off, this also brings the time of a running thread, and of its cgroup, up to date. That takes the
/// lock of its CPU's queue, as the kernel itself does each second, and sends no interrupt.
pub fn stat(thread: i32) -> Option<Stat> {
    Stat::from_read(read(thread, "stat")?.as_bytes()).ok()
}

/// How long it has run, and how long it has waited for a CPU.
pub fn times(thread: i32) -> Option<[Duration; 2]> {
    let text = read(thread, "schedstat")?;
    let mut numbers = text.split(' ').map(|number| number.parse().ok().map(Duration::from_nanos));
    Some([numbers.next()??, numbers.next()??])
}

/// `None` on a kernel before 6.15 that lacks `CONFIG_SCHED_DEBUG`.
pub fn migrations(thread: i32) -> Option<u64> {
    // The thread's name comes first, and could imitate the line.
    let text = read(thread, "sched")?;
    text.lines()
        .rev()
        .find_map(|line| line.strip_prefix("se.nr_migrations ")?.rsplit(' ').next()?.parse().ok())
}

pub fn process_of(thread: i32) -> Option<u32> {
    read(thread, "status")?.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())
}
