//! The rules: functions from what was promised and what is so, to faults.

pub mod config;
pub mod cpu;
pub mod device;
pub mod ledger;
pub mod numa;
pub mod plugin;
pub mod topology;
