//! Pauses that grow, and that differ from node to node so that a fleet does not call a server in step.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Returns a pause between half of `most` and all of it.
pub fn jittered(most: Duration) -> Duration {
    most.mul_f64(0.5 + fastrand::f64() / 2.0)
}

pub struct Backoff(ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Self {
        Self(ExponentialBuilder::new().with_max_delay(Duration::from_secs(3600)).without_max_times().build())
    }
}

impl Backoff {
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    /// The jitter is added here, since backon's own would go past `longest`.
    pub fn next(&mut self, longest: Duration) -> Duration {
        jittered(self.0.next().map_or(longest, |pause| pause.min(longest)))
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
