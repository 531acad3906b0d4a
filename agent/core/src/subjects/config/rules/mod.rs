//! Faults of the node's set-up.

pub mod admission;
pub mod drift;
pub mod numa;
pub mod topology;
