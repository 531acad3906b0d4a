//! Runs that the kernel leaves out. It enters a tracing program only once at a time on each CPU, so while a task is
//! preempted inside one, every other task on that CPU passes the hook unseen. The kernel counts these.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use crate::host::bpf;

/// The one program that makes an event of each run. The others mostly run for calls of no interest.
const CPUSET_WRITES: &str = "cpuset_written";

#[derive(Default)]
pub struct Skips {
    /// Each with the count that was last handed out.
    programs: BTreeMap<&'static str, (OwnedFd, u64)>,
    writes_reported: u64,
}

fn rise(program: &OwnedFd, known: &mut u64) -> u64 {
    let total = bpf::skipped_runs(program.as_fd()).unwrap_or(*known);
    total.saturating_sub(std::mem::replace(known, total))
}

impl Skips {
    pub(super) fn follow(&mut self, name: &'static str, program: OwnedFd) {
        self.programs.insert(name, (program, 0));
    }

    /// How many cpuset writes went unseen since the last call.
    pub(super) fn take_writes(&mut self) -> u64 {
        self.programs.get(CPUSET_WRITES).map_or(0, |(program, _)| rise(program, &mut self.writes_reported))
    }

    /// Returns how many runs of each program were skipped since the last call.
    pub fn take_all(&mut self) -> Vec<(&'static str, u64)> {
        self.programs.iter_mut().map(|(name, (program, known))| (*name, rise(program, known))).collect()
    }
}
