//! Faults of devices.

pub mod access;
pub mod health;
mod shared;
pub mod start;

pub use self::shared::is_shared;
