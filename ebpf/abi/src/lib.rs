//! What the agent and the kernel programs agree on, and the pure logic that the programs run.
//!
//! Everything here also compiles for the host, where it is tested.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod cpulist;
pub mod event;
pub mod hold;
pub mod isolation;
pub mod layout;
pub mod mounts;
pub mod policy;
pub mod socket;
pub mod witness;
pub mod writer;

/// Raised whenever a field of an event moves or a counter changes its meaning: those maps outlive the agent, and the
/// next one reads them.
pub const VERSION: u32 = 3;
