//! The only code that changes the node.

pub mod access;
pub mod cpusets;
pub mod fence;
pub mod narrowed;
mod repairs;
mod units;

use std::fs::File;
use std::io::{self, Write as _};
use std::path::Path;

pub use self::repairs::{Repairs, Write};
use crate::host::cgroups;
use crate::host::sockets::Handle;

fn write(file: &Path, value: impl ToString) -> io::Result<()> {
    File::options().write(true).open(file)?.write_all(value.to_string().as_bytes())
}

/// Moves a process back, if it is still where it was seen to go.
pub fn move_back(pid: u32, from: &Path, to: &Path) -> bool {
    let is_in = |directory| cgroups::processes(directory).contains(&pid.cast_signed());
    is_in(from) && write(&to.join("cgroup.procs"), pid).is_ok() && is_in(to)
}

/// Ends each of the `others` while `kept` is still connected. Returns those that were ended.
pub fn end_duplicates(kept: Handle, others: impl Iterator<Item = Handle>) -> Vec<u64> {
    others.filter(|other| kept.is_connected() && other.shut_down()).map(|other| other.inode).collect()
}
