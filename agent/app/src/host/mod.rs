//! Reading what is so on this machine.

pub mod cgroups;
pub mod clock;
pub mod container;
pub mod cpusets;
pub mod devices;
pub mod folder;
pub mod mounts;
pub mod names;
pub mod processes;
pub mod reach;
pub mod sockets;
