//! Every decision that allocguard makes, with no I/O and no clock of its own.
//!
//! [`model`] names the things, [`rules`] judges them, and [`engine`] remembers what has happened and
//! turns inputs into effects. `run`, `check` and the simulation all drive the same engine.

#![forbid(unsafe_code)]
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

pub mod engine;
pub mod model;
pub mod rules;
