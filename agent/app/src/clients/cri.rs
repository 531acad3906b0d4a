//! The container runtime's CRI, v1. Only calls that read are made.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use prost::Message;
use tonic::Code;

use super::grpc;

#[derive(Message)]
struct ById {
    #[prost(string, tag = "1")]
    id: String,
}

#[derive(Message)]
struct ContainerReply {
    #[prost(message, optional, tag = "1")]
    status: Option<Container>,
}

#[derive(Message)]
pub struct Container {
    /// In nanoseconds since 1970.
    #[prost(uint64, tag = "4")]
    pub created_at: u64,
    #[prost(btree_map = "string, string", tag = "12")]
    pub labels: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "14")]
    pub mounts: Vec<Mount>,
    #[prost(message, optional, tag = "16")]
    resources: Option<Resources>,
}

#[derive(Message)]
pub struct Mount {
    #[prost(string, tag = "2")]
    pub host_path: String,
}

#[derive(Message)]
struct Resources {
    #[prost(message, optional, tag = "1")]
    linux: Option<LinuxResources>,
}

#[derive(Message)]
struct LinuxResources {
    #[prost(string, tag = "6")]
    cpuset_cpus: String,
}

#[derive(Message)]
struct SandboxReply {
    #[prost(message, optional, tag = "1")]
    status: Option<Sandbox>,
}

#[derive(Message)]
pub struct Sandbox {
    #[prost(uint64, tag = "4")]
    pub created_at: u64,
    #[prost(btree_map = "string, string", tag = "7")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Message)]
struct ConfigReply {
    /// It holds the cgroup driver.
    #[prost(message, optional, tag = "1")]
    linux: Option<()>,
}

impl Container {
    /// What the kubelet last sent for it, where the runtime tells.
    pub fn cpus(&self) -> Option<&str> {
        Some(&self.resources.as_ref()?.linux.as_ref()?.cpuset_cpus)
    }
}

pub async fn container(socket: &Path, id: &str) -> Result<Container> {
    let reply: ContainerReply =
        grpc::call(socket, "/runtime.v1.RuntimeService/ContainerStatus", ById { id: id.into() }).await?;
    Ok(reply.status.unwrap_or_default())
}

pub async fn sandbox(socket: &Path, id: &str) -> Result<Sandbox> {
    let reply: SandboxReply =
        grpc::call(socket, "/runtime.v1.RuntimeService/PodSandboxStatus", ById { id: id.into() }).await?;
    Ok(reply.status.unwrap_or_default())
}

/// Any gRPC answer will do, also that of a runtime too old for this version of the API.
pub async fn is_up(socket: &Path) -> bool {
    let reply = grpc::call::<_, ()>(socket, "/runtime.v1.RuntimeService/Version", ()).await;
    reply.map_or_else(|error| grpc::code_of(&error) == Some(Code::Unimplemented), |()| true)
}

/// Whether it tells the kubelet which cgroup driver to use. `None` if it cannot be asked now.
pub async fn names_cgroup_driver(socket: &Path) -> Option<bool> {
    match grpc::call::<_, ConfigReply>(socket, "/runtime.v1.RuntimeService/RuntimeConfig", ()).await {
        Ok(reply) => Some(reply.linux.is_some()),
        Err(error) => (grpc::code_of(&error) == Some(Code::Unimplemented)).then_some(false),
    }
}
