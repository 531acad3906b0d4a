//! Every decision that allocguard makes, with no I/O and no clock of its own.
//!
//! The [`engine`] takes inputs into what is `known`: the `ledger`, the `workloads` and the machine. The `subjects` read
//! that, and put what is wrong and what would mend it into `decisions`, through `findings` and the gate of `safety`.
//! [`rounds`] decides what to look at and when, and feeds the engine. `run`, `check` and the simulation all make the
//! same rounds.

#![forbid(unsafe_code)]
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod decisions;
pub mod engine;
mod findings;
mod known;
mod ledger;
mod messages;
pub mod model;
mod policy;
pub mod rounds;
mod safety;
mod settings;
mod subjects;
mod workloads;

pub use self::ledger::rules::{Contradiction, contradictions};
pub use self::subjects::config::obstacles_to_start;
pub use self::subjects::cpu::widening;
