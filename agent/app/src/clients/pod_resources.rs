//! The kubelet's PodResources API, v1: its allocations as it has them in memory.

use std::path::Path;

use anyhow::Result;
use prost::Message;

use super::grpc;

#[derive(Message)]
struct ListReply {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<Pod>,
}

#[derive(Clone, Message)]
pub struct Pod {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<Container>,
}

#[derive(Clone, Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<Devices>,
    #[prost(uint64, repeated, tag = "3")]
    pub cpu_ids: Vec<u64>,
}

#[derive(Clone, Message)]
pub struct Devices {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(string, repeated, tag = "2")]
    pub ids: Vec<String>,
    #[prost(message, optional, tag = "3")]
    pub near: Option<Near>,
}

#[derive(Clone, Message)]
pub struct Near {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<NumaNode>,
}

#[derive(Clone, Message)]
pub struct NumaNode {
    #[prost(int64, tag = "1")]
    pub id: i64,
}

#[derive(Message)]
pub struct Memory {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    #[prost(message, optional, tag = "3")]
    pub near: Option<Near>,
}

#[derive(Message)]
pub struct Allocatable {
    /// Those that their plugins report healthy to this kubelet.
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Devices>,
    #[prost(uint64, repeated, tag = "2")]
    pub cpu_ids: Vec<u64>,
    /// Only under the static memory policy.
    #[prost(message, repeated, tag = "3")]
    pub memory: Vec<Memory>,
}

pub async fn list(socket: &Path) -> Result<Vec<Pod>> {
    Ok(grpc::call::<_, ListReply>(socket, "/v1.PodResourcesLister/List", ()).await?.pods)
}

/// What the kubelet may hand out, whether or not it has.
pub async fn allocatable(socket: &Path) -> Result<Allocatable> {
    grpc::call(socket, "/v1.PodResourcesLister/GetAllocatableResources", ()).await
}
