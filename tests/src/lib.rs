//! Scenarios that run inside the guests, the demo and the benchmark. `cargo xtask test` carries them there.

pub mod bench;
pub mod demo;
pub mod dra_plugin;
pub mod grpc;
mod grpc_authority;
pub mod harness;
pub mod nri_plugin;
pub mod plugin_api;
pub mod scenarios;
