//! Telling a bad record from a receiver that calls everything bad, as one behind a wrong URL does.
//!
//! A witness is a later record that the receiver takes out of turn. A record is given up only if it is turned down
//! after that, so a receiver that takes nothing loses nothing.

use std::collections::BTreeSet;

use crate::audit::journal::Entry;

/// Each costs a request and a search in the journal.
const STRETCHES_PER_TRY: usize = 4;

#[derive(Default)]
pub struct Witnesses {
    /// The `seq` of each that is ahead of the cursor. They are not sent again.
    taken: BTreeSet<u64>,
    /// The last one, while the receiver has done nothing since but turn records down.
    fresh: Option<u64>,
    /// The search goes on this many doublings ahead.
    doublings: u32,
}

impl Witnesses {
    /// Returns the records to try next, nearest first. Taking one from each stretch of twice the length gets past
    /// any run of bad records in few requests, and taking it by chance leaves none untried for ever.
    pub fn candidates(&mut self, suspect: u64, newest: u64) -> Vec<u64> {
        let mut found = Vec::new();
        for _ in 0..STRETCHES_PER_TRY {
            let length = 2u64.saturating_pow(self.doublings);
            let first = suspect.saturating_add(length).min(newest);
            let last = first.saturating_add(length - 1).min(newest);
            found.push(fastrand::u64(first..=last));
            self.doublings += 1;
            if last == newest {
                found.push(newest);
                self.doublings = 0;
                break;
            }
        }
        found.dedup();
        found.retain(|seq| *seq > suspect);
        found
    }

    pub fn add(&mut self, seq: u64) {
        self.taken.insert(seq);
        self.fresh = Some(seq);
    }

    pub fn speak_against(&self, suspect: u64) -> bool {
        self.fresh.is_some_and(|witness| witness > suspect)
    }

    /// After any other answer the receiver may have changed, so the next suspect needs a new witness.
    pub fn expire(&mut self) {
        self.fresh = None;
    }

    pub fn leave_out(&self, part: &[Entry]) -> Vec<Entry> {
        part.iter().filter(|entry| !self.taken.contains(&entry.seq)).cloned().collect()
    }

    pub fn pass(&mut self, cursor: u64) {
        self.taken.retain(|seq| *seq > cursor);
        self.doublings = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_begins_with_the_next_record_and_soon_reaches_the_newest() {
        let mut witnesses = Witnesses::default();
        assert_eq!((witnesses.candidates(7, 7), witnesses.candidates(7, 8)), (vec![], vec![8]));
        let tried: Vec<_> = (0..5).flat_map(|_| witnesses.candidates(7, 1_000_000)).collect();
        assert!(tried.is_sorted() && tried.len() <= 21, "{tried:?}");
        assert_eq!(
            (tried[0], tried[tried.len() - 1], witnesses.candidates(7, 1_000_000)[0]),
            (8, 1_000_000, 8)
        );
    }
}
