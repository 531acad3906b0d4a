//! What the secondary authorities have in common. Those are the ones that a node can have without anybody meaning
//! them to be guarded, as it has Docker beside a kubelet.
//!
//! Their records are not watched, since a change to a watched file suspends all of the node's refusals. They are read
//! when a workload starts, ends or is moved, and again before each verdict.

pub mod containers;
mod exclusive;
mod promises;
mod saved;

use std::fmt;
use std::path::Path;
use std::time::Duration;

use allocguard_core::model::Terms;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

pub use self::exclusive::{Exclusive, KEY as EXCLUSIVE_KEY};
pub use self::promises::{Promises, cpu_list, is_connected, laid_over_the_kubelet};
pub use self::saved::Saved;
use super::{Kind, News};
use crate::host::folder;

/// From a change of the record to the write that applies it.
const GRACE: Duration = Duration::from_secs(10);

impl Kind {
    /// Write `..Kind::SECONDARY` for the fields that do not apply. It is started to find out whether it is absent.
    pub const SECONDARY: Self = Self {
        is_secondary: true,
        runs_here: |_| true,
        terms: Terms { is_read_on_demand: true, pins_at_creation: true, ..Terms::NONE },
        ..Self::USUAL
    };
}

/// What is checked of one of them, for `status` and `doctor`.
#[derive(Serialize, Deserialize)]
pub struct Coverage {
    pub name: String,
    pub covers: String,
    /// It stays in `audit`, whatever the mode.
    pub is_only_watched: bool,
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.covers)?;
        if self.is_only_watched {
            write!(f, "; in audit until it is named with --{} true", self.name)
        } else {
            Ok(())
        }
    }
}

/// The engine's wish for a new reading.
#[derive(Default)]
pub struct Demand(Notify);

impl Demand {
    pub fn make(&self) {
        self.0.notify_one();
    }

    pub async fn news(&self) -> News {
        self.0.notified().await;
        News::Wanted
    }
}

/// Whether a pid file names a process of this name. A daemon that was killed leaves its file behind.
pub fn daemon_runs(pid_file: &str, name: &str) -> bool {
    let pid = folder::read(Path::new(pid_file)).and_then(|pid| pid.trim().parse::<u32>().ok());
    pid.and_then(|pid| folder::read(&*format!("/proc/{pid}/comm"))).is_some_and(|own| own.trim_end() == name)
}
