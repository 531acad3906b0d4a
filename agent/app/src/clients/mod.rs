//! Talking to other programs on the node. Only the fields that allocguard reads are declared.

pub mod cri;
mod grpc;
pub mod kubernetes;
pub mod pod_resources;
pub mod systemd;
