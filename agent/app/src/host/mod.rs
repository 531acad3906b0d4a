//! Reading what is so on this machine, and the agent's own files there.

pub mod bpf;
pub mod cgroups;
pub mod clock;
pub mod container;
pub mod cpusets;
pub mod devices;
pub mod files;
pub mod folder;
pub mod mounts;
pub mod names;
pub mod placing;
pub mod processes;
pub mod reach;
pub mod route;
pub mod run_dir;
pub mod sockets;
pub mod switch;
pub mod watch;
