//! Faults of devices.

pub mod access;
pub mod health;
pub mod start;
