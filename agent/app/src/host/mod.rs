//! Reading what is so on this machine, and the agent's own files there.

pub mod bpf;
pub mod cgroups;
pub mod clock;
pub mod container;
pub mod cpu_times;
pub mod cpusets;
pub mod devices;
pub mod files;
pub mod folder;
pub mod interrupts;
pub mod masks;
pub mod mounts;
pub mod names;
pub mod placing;
pub mod processes;
pub mod reach;
pub mod route;
pub mod run_dir;
pub mod sockets;
pub mod switch;
pub mod threads;
pub mod watch;
