//! Giving out `seq`, so that no number is given twice, whatever became of the last run.
//!
//! `/run` has the last number given, which serves until a reboot. For after one, a file beside the journal has a limit
//! that is far ahead while an agent runs, and the true last number once it has stopped. That file is overwritten in
//! place, which a full disk still allows.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use allocguard_core::model::Time;
use anyhow::Result;
use tokio::runtime::Handle;

use super::journal::{self, Opened};
use crate::text;

const LIMIT_FILE: &str = "seq";
/// A limit is a multiple of this, and is moved on when half of it is left.
const STRIDE: u64 = 1_000_000_000;
/// No run loses this many records, so a hole of this size is a jump.
pub const LEAST_JUMP: u64 = STRIDE / 2;
const NOTE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Numbering {
    pub last: u64,
    /// In `/run`: the last number given, and the one up to which the journal's gaps count all its holes.
    given: Option<File>,
    settled: Option<File>,
    last_settled: (u64, Time),
    state_dir: PathBuf,
    limit: u64,
}

/// What became of the numbers between the journal's and this run's.
#[derive(Debug, Default, PartialEq)]
pub struct Loss {
    /// Records that are known to be missing, and that no gap counts.
    pub records: u64,
    /// Numbers that were passed over, since nobody knows which of them were given.
    pub skipped: u64,
    /// The last agent did not stop by itself.
    pub was_cut_off: bool,
}

#[derive(Clone, Copy)]
enum Limit {
    /// The limit, and a hash of the boot's id.
    Running(u64, u64),
    /// The last number given, and the settled one.
    Stopped(u64, u64),
}

impl Limit {
    fn read(state_dir: &Path) -> Option<Self> {
        let (content, _) = text::read(&journal::folder(state_dir).join(LIMIT_FILE)).ok()?;
        match content.split_whitespace().collect::<Vec<_>>()[..] {
            ["running", limit, boot] => Some(Self::Running(limit.parse().ok()?, boot.parse().ok()?)),
            ["stopped", last, settled] => Some(Self::Stopped(last.parse().ok()?, settled.parse().ok()?)),
            _ => None,
        }
    }

    fn write(self, state_dir: &Path) -> Result<()> {
        let line = match self {
            Self::Running(limit, boot) => format!("running {limit:020} {boot:020}\n"),
            Self::Stopped(last, settled) => format!("stopped {last:020} {settled:020}\n"),
        };
        journal::overwrite(state_dir, LIMIT_FILE, line.as_bytes())
    }
}

fn read_number(path: &Path) -> Option<u64> {
    text::read(path).ok()?.0.trim().parse().ok()
}

fn write_number(file: Option<&File>, number: u64) {
    let _ = file.map(|file| file.write_all_at(format!("{number:020}\n").as_bytes(), 0));
}

fn this_boot() -> u64 {
    crc32fast::hash(&std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()).into()
}

fn limit_after(last: u64) -> u64 {
    (last.saturating_add(LEAST_JUMP) / STRIDE + 1).saturating_mul(STRIDE)
}

impl Numbering {
    pub fn start(state_dir: &Path, run_dir: &Path, journal: &Opened) -> (Self, Loss) {
        let tag = crc32fast::hash(state_dir.as_os_str().as_encoded_bytes());
        let [given_path, settled_path] =
            ["seq", "settled"].map(|name| run_dir.join(format!("{name}-{tag:08x}")));
        let (earlier, boot) = (Limit::read(state_dir), this_boot());
        // An agent that is not root has no folder that a reboot empties.
        let is_of_another_boot = matches!(earlier, Some(Limit::Running(_, own)) if own != boot);
        let given = read_number(&given_path).filter(|_| run_dir != state_dir || !is_of_another_boot);
        let (known, settled) = match (given, earlier) {
            (Some(given), _) => (given, read_number(&settled_path)),
            (None, Some(Limit::Stopped(last, settled))) if last >= journal.last_seq => (last, Some(settled)),
            _ => (journal.last_seq + u64::from(journal.is_torn), None),
        };
        let (known, settled) = (known.max(journal.last_seq), settled.unwrap_or(journal.last_seq));
        let mut last = match (given, earlier) {
            (None, Some(Limit::Running(limit, _))) => known.max(limit),
            _ => known,
        };
        let mut limit = limit_after(last);
        if Limit::Running(limit, boot).write(state_dir).is_err() {
            limit = match earlier {
                Some(Limit::Running(limit, _)) if last + LEAST_JUMP < limit => limit,
                // Nothing will remember this run, so it takes numbers that only the clock leads to.
                _ => {
                    last = last.max(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() * 1_000_000);
                    last
                }
            };
        }
        let loss = Loss {
            records: known
                .saturating_sub(settled)
                .saturating_sub(journal::accounted_after(state_dir, settled)),
            skipped: last - known,
            was_cut_off: matches!(earlier, Some(Limit::Running(..))),
        };
        let open = |path| File::options().write(true).create(true).truncate(false).open(path).ok();
        let numbering = Self {
            last,
            given: open(given_path),
            settled: open(settled_path),
            last_settled: (settled, Time::ZERO),
            state_dir: state_dir.to_owned(),
            limit,
        };
        write_number(numbering.settled.as_ref(), settled);
        (numbering, loss)
    }

    /// Call this before so many more numbers are given.
    pub fn announce(&mut self, count: u64, runtime: &Handle) {
        write_number(self.given.as_ref(), self.last + count);
        if self.limit <= self.last + LEAST_JUMP {
            self.renew_limit(runtime);
        }
    }

    /// Call this when the disk recovers, since it may lack the limit.
    pub fn renew_limit(&mut self, runtime: &Handle) {
        self.limit = limit_after(self.last);
        let (limit, state_dir) = (Limit::Running(self.limit, this_boot()), self.state_dir.clone());
        runtime.spawn_blocking(move || limit.write(&state_dir));
    }

    /// Notes that up to `seq`, the journal's gaps count all its holes. The next run counts from there.
    pub fn settle(&mut self, seq: u64, now: Time) {
        if self.last_settled.0 < seq && self.last_settled.1 + NOTE_INTERVAL <= now {
            self.last_settled = (seq, now);
            write_number(self.settled.as_ref(), seq);
        }
    }

    /// Returns what lets the next run go on with the very next number. It waits for the disk.
    pub fn release(self) -> impl FnOnce() + Send {
        move || drop(Limit::Stopped(self.last, self.last_settled.0).write(&self.state_dir))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::audit::journal::{Entry, Journal, Limits, Series};

    /// One run that gives out so many numbers, of which the journal gets those that are `stored`.
    fn run(node: &Path, count: u64, stored: fn(u64) -> bool, stops: bool) -> (u64, Loss) {
        let (state_dir, run_dir) = (node.join("state"), node.join("run"));
        let limits = Limits { bytes: 1 << 20, age: Duration::MAX };
        fs::create_dir_all(&run_dir).unwrap();
        let (journal, opened) = Journal::open(&state_dir, limits, Default::default()).unwrap();
        let (mut numbering, loss) = Numbering::start(&state_dir, &run_dir, &opened);
        let (first, runtime) =
            (numbering.last + 1, tokio::runtime::Builder::new_current_thread().build().unwrap());
        numbering.announce(count, runtime.handle());
        for seq in (first..first + count).filter(|seq| stored(seq - first)) {
            let gap = format!(
                r#","type":"gap","stage":"journal","count":{},"skipped":{}"#,
                loss.records, loss.skipped
            );
            let line = format!("{{\"seq\":{seq}{}}}\n", if seq == first { &gap } else { "" });
            journal.append(Series::Findings, Entry { seq, line: line.into_bytes().into() });
        }
        numbering.last += count;
        journal.finish(&opened);
        stops.then(|| numbering.release()());
        (first, loss)
    }

    #[test]
    fn no_number_is_given_twice_and_each_hole_is_counted_once() {
        let dir = tempfile::tempdir().unwrap();
        let (node, loss) =
            (dir.path(), |records, skipped, was_cut_off| Loss { records, skipped, was_cut_off });
        let reboot = || fs::remove_dir_all(node.join("run")).unwrap();
        assert_eq!(run(node, 10, |index| [0, 1, 5].contains(&index), false), (1, Loss::default()));
        assert_eq!(run(node, 10, |_| false, false), (11, loss(7, 0, true)), "killed, with holes inside");
        assert_eq!(run(node, 10, |index| index < 4, true), (21, loss(17, 0, true)), "its gap was lost too");
        reboot();
        assert_eq!(
            run(node, 10, |index| index < 9, false),
            (31, loss(6, 0, false)),
            "stopped on a full disk"
        );
        reboot();
        assert_eq!(run(node, 1, |_| true, true), (STRIDE + 1, loss(0, STRIDE - 39, true)), "a power cut");
        assert_eq!(run(node, 1, |_| true, true), (STRIDE + 2, Loss::default()));
    }

    #[test]
    fn with_nowhere_to_write_the_clock_keeps_runs_apart() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("state"), "in the way").unwrap();
        let (first, loss) = run(dir.path(), 1, |_| true, true);
        assert!(first > 1 << 50 && first < 1 << 53 && loss.skipped == first - 1, "{first}");
    }
}
