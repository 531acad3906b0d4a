//! Pauses that grow, and that differ from node to node so that a fleet does not call a server in step.

use std::time::Duration;

const FIRST: Duration = Duration::from_secs(1);

/// Returns a pause between half of `most` and all of it.
pub fn jittered(most: Duration) -> Duration {
    most.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub fn reset(&mut self) {
        self.0 = Duration::ZERO;
    }

    pub fn next(&mut self, longest: Duration) -> Duration {
        self.0 = (2 * self.0).max(FIRST).min(longest);
        jittered(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest_and_differ() {
        let mut backoff = Backoff::default();
        let pauses =
            [1, 2, 4, 5, 5].map(|most| (f64::from(most), backoff.next(Duration::from_secs(5)).as_secs_f64()));
        assert!(pauses.iter().all(|(most, pause)| (most / 2.0..=*most).contains(pause)), "{pauses:?}");
        assert_ne!(pauses[3], pauses[4]);
    }
}
