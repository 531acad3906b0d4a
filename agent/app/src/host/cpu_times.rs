//! How long each CPU has been idle, how often each interrupt has come, and how long a cgroup has run.
//!
//! `/proc/schedstat` and `/proc/interrupts` tell more, but each takes the kernel millions of instructions to print on a
//! large machine.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use allocguard_core::model::{CpuSet, CpuTime};

use super::cgroups::Hierarchy;
use super::folder::{self, Folder};

/// `USER_HZ` is 100 on every architecture that the agent runs on.
pub const CLOCK_TICK: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Totals {
    /// By the CPU's number.
    pub cpus: Vec<Option<CpuTime>>,
    /// By the interrupt's number, on all CPUs together.
    pub interrupts: Vec<u64>,
    /// Without `CONFIG_IRQ_TIME_ACCOUNTING` the kernel's time in interrupts stays 0, since no tick falls inside one.
    pub are_interrupts_timed: bool,
}

pub fn from_ticks(ticks: u64) -> Duration {
    Duration::from_millis(ticks.saturating_mul(CLOCK_TICK.as_millis() as u64))
}

/// `buffer` is kept from one call to the next, so that the file comes in one read.
pub fn read(buffer: &mut String) -> Option<Totals> {
    buffer.clear();
    File::open("/proc/stat").ok()?.read_to_string(buffer).ok()?;
    Some(parse(buffer))
}

/// There are thousands, and this takes a third of the instructions of `split` and `parse`.
fn numbers(text: &str) -> impl Iterator<Item = u64> {
    let mut bytes = text.bytes();
    std::iter::from_fn(move || {
        let first = bytes.find(u8::is_ascii_digit)?;
        let digits = bytes.by_ref().take_while(u8::is_ascii_digit);
        Some(digits.fold(u64::from(first - b'0'), |sum, digit| {
            sum.wrapping_mul(10).wrapping_add(u64::from(digit - b'0'))
        }))
    })
}

fn parse(text: &str) -> Totals {
    let mut totals = Totals::default();
    for line in text.lines() {
        if let Some(counts) = line.strip_prefix("intr ") {
            totals.interrupts = numbers(counts).skip(1).collect();
        } else if let Some(rest) = line.strip_prefix("cpu").filter(|rest| !rest.starts_with(' ')) {
            let mut fields = numbers(rest);
            let [cpu, user, nice, system, idle, iowait, hard, soft] =
                std::array::from_fn(|_| fields.next().unwrap_or(0));
            let sum = |parts: &[u64]| from_ticks(parts.iter().copied().fold(0, u64::saturating_add));
            let time = CpuTime {
                idle: sum(&[idle, iowait]),
                working: sum(&[user, nice, system]),
                interrupts: sum(&[hard, soft]),
                hard_interrupts: sum(&[hard]),
            };
            totals.are_interrupts_timed |= hard > 0;
            if cpu < CpuSet::LIMIT.into() {
                totals.cpus.resize(cpu as usize, None);
                totals.cpus.push(Some(time));
            }
        }
    }
    totals
}

/// A value of a cgroup's `cpu.stat`.
pub fn statistic(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

impl Hierarchy {
    /// How long a cgroup and all below it have run. `folder` is its own, if that is open.
    pub fn usage(&self, path: &str, folder: Option<&Folder>) -> Option<Duration> {
        if self.is_v1() {
            let file = self.accounting.as_ref()?.join(path.trim_start_matches('/')).join("cpuacct.usage");
            return folder::read(&file)?.trim().parse().ok().map(Duration::from_nanos);
        }
        let text = folder.map_or_else(
            || folder::read(&self.directory(path).join("cpu.stat")),
            |own| own.read_often("cpu.stat"),
        );
        statistic(&text?, "usage_usec").map(Duration::from_micros)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "cpu  9 0 9 9 9 0 9 0 0 0\ncpu0 1 2 3 40 5 0 7 0 0 0\ncpu2 0 0 0 1 0 3 0 0 0 0\nintr 12 0 10 2\nctxt 5\n";

    #[test]
    fn an_offline_cpu_leaves_a_hole() {
        let (totals, millis) = (parse(SAMPLE), Duration::from_millis);
        let first = CpuTime {
            idle: millis(450),
            working: millis(60),
            interrupts: millis(70),
            hard_interrupts: millis(0),
        };
        assert_eq!(totals.cpus[..2], [Some(first), None]);
        assert_eq!(
            (totals.cpus.len(), totals.interrupts, totals.are_interrupts_timed),
            (3, vec![0, 10, 2], true)
        );
    }

    #[test]
    fn fuzz_cpu_times() {
        crate::fuzz::bytes(&[SAMPLE.as_bytes()], |bytes| {
            !parse(&String::from_utf8_lossy(bytes)).cpus.is_empty()
        });
    }
}
