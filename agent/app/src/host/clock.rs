//! Time since boot, which neither steps nor pauses.

use std::fs::Metadata;

use allocguard_core::model::Time;
use nix::time::{ClockId, clock_gettime};

pub fn now() -> Time {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map(Time::from).unwrap_or_default()
}

/// When a file was last modified. A time in the future counts as now.
pub fn modified(metadata: &Metadata) -> Time {
    now().saturating_sub(metadata.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default())
}
