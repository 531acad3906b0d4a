//! How far a CPU ledger can be believed when its authority keeps it in memory and saves it to a file, as the kubelet does.

use std::time::Duration;

use crate::model::{CpuLedger, CpuSet, Doubt, Holder, Part, Time};

/// One reading of the file, with all that bears on its trust.
pub struct SavedCpus {
    pub file: String,
    /// The pool and the entries.
    pub ledger: CpuLedger,
    pub modified: Time,
    /// CPUs that the file gives to whole groups.
    pub of_groups: CpuSet,
    /// The CPUs that have to be somewhere in the file.
    pub expected: CpuSet,
    pub answer: Answer,
    /// How long the file may differ from the authority's memory in the normal course of things.
    pub patience: Duration,
}

/// What the authority has said of its memory.
pub enum Answer {
    Given {
        /// The CPUs of holders that it no longer has.
        returning: CpuSet,
        /// How the file differs.
        disagreement: Option<String>,
    },
    /// It runs, and has yet to answer.
    Awaited,
    /// It runs, and has not answered. Its last answer stands.
    Withheld,
    /// It does not run.
    Absent,
}

/// Follows the file from one reading to the next.
#[derive(Default)]
pub struct Saves {
    last: Option<CpuLedger>,
    /// How often the file has been saved since `last`, or `None` if that could not be counted.
    count: Option<u64>,
    /// The file was changed by something other than a save, and the authority has not agreed since.
    was_edited: bool,
    /// The authority's memory has differed from the file since `last`.
    has_failed: bool,
    /// A save has failed, and since then none has worked and the authority has not said what it has.
    may_be_behind: bool,
    /// A save has failed since `last`.
    has_just_failed: bool,
    /// `last` differed from the reading before it, and the authority's answer to it is still to come.
    is_fresh: bool,
    returning: CpuSet,
    disagreement: Option<String>,
}

impl Saves {
    /// `count` is `None` if some saves may have been missed.
    pub fn note_saves(&mut self, count: Option<u64>) {
        self.count = self.count.zip(count).map(|(earlier, more)| earlier + more);
    }

    pub fn note_failed_save(&mut self) {
        (self.has_failed, self.has_just_failed) = (true, true);
    }

    /// Something other than the running authority has changed the file.
    pub fn note_edit(&mut self) {
        self.was_edited = true;
    }

    pub fn judge(&mut self, saved: SavedCpus, now: Time) -> Part<CpuLedger> {
        let SavedCpus { file, ledger: mut cpus, modified, of_groups, expected, answer, patience } = saved;
        let last = self.last.take();
        let is_new = last.as_ref().is_some_and(|last| !cpus.allocates_as(last));
        let has_been_saved = is_new || self.count.is_some_and(|count| count > 0);
        self.may_be_behind = matches!(answer, Answer::Awaited | Answer::Withheld)
            && (self.has_just_failed || (self.may_be_behind && !has_been_saved));
        self.has_just_failed = false;
        cpus.follow(&last.unwrap_or_default(), self.count.replace(0), modified);
        let accounted = CpuSet::union_of(cpus.exclusive.values().chain([&cpus.pool, &of_groups]));
        let lost = &expected - &accounted;
        // Between the two saves of one change, CPUs are nowhere. If that lasts, the second has failed.
        let may_be_half_saved = is_new || self.is_fresh;
        self.is_fresh = may_be_half_saved && matches!(answer, Answer::Awaited);
        (self.returning, self.disagreement) = match answer {
            Answer::Given { returning, disagreement } => {
                self.was_edited &= disagreement.is_some();
                (returning, disagreement)
            }
            Answer::Awaited | Answer::Withheld => {
                (&self.returning - &cpus.pool, self.disagreement.take().filter(|_| !is_new))
            }
            Answer::Absent => {
                self.was_edited = false;
                Default::default()
            }
        };
        cpus.returning.clone_from(&self.returning);
        let is_behind = self.disagreement.is_some() || (!lost.is_empty() && !may_be_half_saved);
        if std::mem::replace(&mut self.has_failed, is_behind || self.may_be_behind) || is_behind {
            // Until now the authority may have held pools that no file ever showed.
            (cpus.gaps, cpus.gap_ended) = (cpus.gaps + 1, now);
        }
        let cause = match self.disagreement.clone() {
            None if !lost.is_empty() => Some(format!("CPUs {lost} are neither in the pool nor in an entry")),
            None if accounted.is_empty() => Some("it lists no CPUs".to_owned()),
            None if self.was_edited => Some("it was edited, and the kubelet has not confirmed it".to_owned()),
            None if self.may_be_behind => {
                Some("a save has failed, and the kubelet has not confirmed it".to_owned())
            }
            cause => cause,
        };
        self.last = Some(cpus.clone());
        Part { value: Some(cpus), doubt: cause.map(|cause| Doubt { patience, ..Doubt::new(file, cause) }) }
    }
}

impl CpuLedger {
    /// Whether the pool and the entries are the same, whatever is known about gaps.
    fn allocates_as(&self, other: &Self) -> bool {
        self.pool == other.pool && self.exclusive == other.exclusive
    }

    /// Works out whether a pool was missed since `last`, given the number of `saves` in between, if known.
    /// Each save changes one entry or the pool, so two saves that changed no entry may hide a pool.
    /// So may too few saves, of which some must have failed.
    fn follow(&mut self, last: &Self, saves: Option<u64>, modified: Time) {
        let only_in = |left: &Self, right: &Self| {
            left.exclusive.keys().filter(|holder| !right.exclusive.contains_key(holder)).count()
        };
        let entry_saves = (only_in(last, self) + only_in(self, last)) as u64;
        // The save that dropped a returning entry may have failed before anyone looked.
        let was_returning = |(holder, cpus): &(&Holder, &CpuSet)| {
            cpus.intersects(&last.returning) && !self.exclusive.contains_key(holder)
        };
        let sure_saves = (entry_saves - last.exclusive.iter().filter(was_returning).count() as u64)
            .max(entry_saves.min(1));
        let has_gap =
            saves.map_or(!self.allocates_as(last), |saves| saves > sure_saves + 1 || saves < entry_saves);
        (self.gaps, self.gap_ended) =
            if has_gap { (last.gaps + 1, modified) } else { (last.gaps, last.gap_ended) };
    }
}
