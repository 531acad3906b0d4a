//! Scenarios that run inside the guests, and the demo. `cargo xtask test` carries them there.

pub mod demo;
pub mod harness;
pub mod plugin_api;
pub mod scenarios;
