//! `/proc/stat` for all of the made-up node's CPUs and interrupts.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Size;
use crate::bench::counting::{pass, undisturbed};

const STAT: &str = "/proc/stat";
/// The guest has files for these interrupts, so they are the busy ones.
const BUSY: std::ops::Range<usize> = 1..16;

pub struct Counters {
    size: Size,
    /// The kernel's own lines after those of the interrupts.
    rest: String,
    file: File,
}

impl Counters {
    pub fn cover(size: Size) -> Self {
        let real = fs::read_to_string(STAT).unwrap();
        let file = File::options().write(true).open(super::cover(STAT, "")).unwrap();
        let counters = Self { size, rest: real[real.find("ctxt").unwrap()..].to_owned(), file };
        counters.write(0);
        counters
    }

    /// The owners sleep, so their CPUs are idle. That runs ahead of the clock, or else the time since the last of these
    /// writes would look busy.
    fn write(&self, second: usize) {
        let idle = 100_000_000 + 2000 * second;
        let cpu = |number| format!("cpu{number} 12345678 1234 1234567 {idle} 12345 0 12345 0 0 0\n");
        let count =
            |number| format!(" {}", 10_000_000 + second * if BUSY.contains(&number) { 500 } else { 5 });
        let cpus: String = (0..self.size.cpus).map(cpu).collect();
        let counts: String = (0..self.size.interrupts).map(count).collect();
        let text = format!("cpu  0 0 0 0 0 0 0 0 0 0\n{cpus}intr 0{counts}\n{}", self.rest);
        undisturbed(|| self.file.write_all_at(text.as_bytes(), 0).unwrap());
    }

    pub fn advance_during(&self, work: impl FnOnce()) {
        const STEP: usize = 4;
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for second in (STEP..).step_by(STEP).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    self.write(second);
                    pass(1000 * STEP as u64);
                }
            });
            work();
            is_over.store(true, Ordering::Relaxed);
        });
    }
}

impl Drop for Counters {
    fn drop(&mut self) {
        nix::mount::umount2(STAT, nix::mount::MntFlags::MNT_DETACH).unwrap();
    }
}
