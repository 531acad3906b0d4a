//! Reading what is so on the node, one file for each kind of look. Nothing here judges or changes anything.

pub mod cpusets;
pub mod devices;
pub mod glance;
pub mod isolation;
pub mod machine;
pub mod mounts;
pub mod sockets;
pub mod unseen;
